"""Rows that come in groups, such as the visits of patients."""

from __future__ import annotations

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

_KEPT_HASHES = 4096


@dataclass(frozen=True, eq=False)
class Groups:
    """Each row's group as its position among the ``names``, and the ``column`` that gave them."""

    codes: NDArray[np.intp]
    names: tuple[str, ...]
    column: str | None = None

    def one_row_of_each(self, seed: int) -> NDArray[np.intp]:
        """Draw a row from each group. If the groups are independent, so are these rows."""
        shuffled = np.random.default_rng(seed).permutation(len(self.codes))
        return np.sort(shuffled[np.unique(self.codes[shuffled], return_index=True)[1]])

    @property
    def are_counted(self) -> bool:
        """Whether the names only count the groups, from 0 or 1, and so identify none of them."""
        names = set(self.names)
        return any(names == set(map(str, range(first, first + len(names)))) for first in (0, 1))


@dataclass(frozen=True)
class KnownGroups:
    """What a model remembers of the groups that trained it: their column, and some hashes."""

    column: str | None = None
    hashes: tuple[int, ...] = ()
    counted: bool = False

    @classmethod
    def of(cls, groups: Groups, rows: NDArray[np.bool_]) -> KnownGroups:
        hashes = sorted(_hash(groups.names[code]) for code in np.unique(groups.codes[rows]))
        return cls(groups.column, tuple(hashes[:_KEPT_HASHES]), groups.are_counted)

    def among(self, groups: Groups) -> bool:
        """Tell whether some of these groups trained the model."""
        if self.counted and groups.are_counted:
            return False
        return not set(self.hashes).isdisjoint(map(_hash, groups.names))


def _hash(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="replace"), digest_size=6).digest())
