"""Rows that come in groups, such as the visits of patients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from dagnorm._common.arrays import Floats, Mask

_KEPT_HASHES, _KEPT_PAIRS = 4096, 512
_BY_CHANCE = 0.002  # the probability that new groups agree with the stored signs


@dataclass(frozen=True, eq=False)
class Groups:
    """Each row's group as its position among the ``names``, and the ``column`` that gave them."""

    codes: NDArray[np.intp]
    names: tuple[str, ...]
    column: str | None = None

    def pair_signs(self, predictions: Floats) -> NDArray[np.intp] | None:
        """Compare the mean predictions of the first and second group, the third and fourth, etc.

        Return None unless the names are the whole numbers from 0 or 1 up.
        """
        names = set(self.names)
        if not any(names == set(map(str, range(first, first + len(names)))) for first in (0, 1)):
            return None
        means = np.bincount(self.codes, predictions[:, 0]) / np.bincount(self.codes)
        by_number = np.argsort([int(name) for name in self.names])
        pairs = min(len(names) // 2, _KEPT_PAIRS)
        means = means[by_number[: 2 * pairs]]
        return np.sign(means[::2] - means[1::2]).astype(np.intp)


@dataclass(frozen=True)
class KnownGroups:
    """What a model remembers of the groups that trained it: their column, and some hashes.

    Names such as 1, 2, 3 may be customers, or may only count the groups of each table afresh. The
    ``signs`` from `Groups.pair_signs` tell which: groups that the model can recognise by their
    columns get their predictions in the same order again. That order also tells about a group's
    columns, so a model file leaves it out, and a loaded model goes by the names alone.
    """

    column: str | None = None
    hashes: Sequence[int] = ()
    signs: Sequence[int] | None = None

    @classmethod
    def of(cls, groups: Groups, trained: Mask, predictions: Floats) -> KnownGroups:
        hashes = sorted(_hash(groups.names[code]) for code in np.unique(groups.codes[trained]))
        signs = groups.pair_signs(predictions)
        return cls(groups.column, hashes[:_KEPT_HASHES], None if signs is None else signs.tolist())

    def among(self, groups: Groups, predictions: Floats) -> bool:
        """Tell whether some of these groups trained the model."""
        if self.signs is None or (signs := groups.pair_signs(predictions)) is None:
            return not set(self.hashes).isdisjoint(map(_hash, groups.names))
        products = signs[: len(self.signs)] * self.signs[: len(signs)]
        # A sign test: for new groups, each pair would disagree with probability 1/2.
        return bool(bdtr((products < 0).sum(), np.count_nonzero(products), 0.5) < _BY_CHANCE)


def _hash(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="replace"), digest_size=6).digest())
