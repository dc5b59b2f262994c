"""All that a certificate needs from the rows, in constant space.

Sums are whole numbers of 2^−62. They add without rounding, so neither the number of rows nor
their order nor their division into shards changes a digit.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.bounds.sharper import radius
from dagnorm.certificates.setting import Setting
from dagnorm.errors import DagnormError
from dagnorm.magnitude import Magnitude, Magnitudes

ROW = np.dtype(
    [
        ("mark", np.uint64),
        ("label", np.float64),
        ("loss", np.float64),
        ("margin", np.float64),
        ("binary", np.bool_),
        ("clipped_input", np.bool_),
        ("clipped_label", np.bool_),
    ],
    align=True,
)
"""What is kept of a row until it is summed. The loss, and a regression label, lie in [0, 1]."""

_HALF_BITS = 31
_ONE = 1 << 2 * _HALF_BITS
# A margin bound is vacuous past Q = √n, so this grid serves any n below 1e16.
_RADII = np.array([radius(j) for j in range(475)])


def _exact_sums(values: NDArray[np.float64], groups: Any = None) -> list[int]:
    """Add values in [0, 1], each rounded down to a multiple of 2^−62, by group."""
    whole = (values * _ONE).astype(np.int64)
    groups = np.zeros(len(whole), np.intp) if groups is None else groups
    sums = np.zeros((2, groups.max() + 1), np.int64)
    np.add.at(sums[0], groups, whole >> _HALF_BITS)
    np.add.at(sums[1], groups, whole & (1 << _HALF_BITS) - 1)
    return [(high << _HALF_BITS) + low for high, low in sums.T.tolist()]


def _by_index(values: list[int]) -> Counter[int]:
    return Counter({index: value for index, value in enumerate(values) if value})


class _Additive:
    def __add__(self, other: Any) -> Any:
        return type(self)(*(a + b for a, b in zip(*map(_values, (self, other)), strict=True)))


def _values(record: Any) -> list[Any]:
    return [getattr(record, item.name) for item in fields(record)]


@dataclass(frozen=True)
class Moments(_Additive):
    """The sum of values in [0, 1], and the sum of their squares."""

    first: int = 0
    second: int = 0

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> Moments:
        return cls(*_exact_sums(values), *_exact_sums(values * values))

    def mean(self, n: int) -> float:
        return self.first / (n * _ONE)

    def variance(self, n: int) -> float:
        """The unbiased sample variance."""
        return float((self.second - Fraction(self.first**2, n * _ONE)) / ((n - 1) * _ONE))


@dataclass(frozen=True)
class Margins(_Additive):
    """Margins as shares r of a norm P, grouped so that γ can be chosen after one pass.

    The best γ for the grid point ``Q_j`` is ``P/Q_j``, where a row's loss is ``1 − r Q_j`` until
    that reaches 0. A row's group is the first j at which it does.
    """

    counts: Counter[int] = field(default_factory=Counter)
    sums: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, margins: NDArray[np.float64], norm: Magnitude) -> Margins:
        shares = np.zeros_like(margins)
        if norm:
            usable = np.where(np.isfinite(margins), margins, 0)
            shares = np.asarray(Magnitudes(usable) * (1 / norm)).clip(max=1)
        groups = np.searchsorted(-1 / _RADII, -shares)
        return cls(_by_index(np.bincount(groups).tolist()), _by_index(_exact_sums(shares, groups)))

    def ramp_losses(self, n: int) -> list[float]:
        """Return ``mean clip(1 − m/γ, 0, 1)`` at ``γ = P/Q_j``, for each j."""
        rows, shares, losses = n, sum(self.sums.values()), []
        for j, level in enumerate(_RADII.tolist()):
            rows, shares = rows - self.counts[j], shares - self.sums[j]
            losses.append(max(rows - level * (shares / _ONE), 0) / n)
        return losses


@dataclass(frozen=True)
class Sums(_Additive):
    """The totals over some rows."""

    n: int = 0
    binary_labels: int = 0
    clipped_inputs: int = 0
    clipped_labels: int = 0
    loss: Moments = Moments()
    label: Moments = Moments()
    classes: Counter[int] = field(default_factory=Counter)
    base_margins: Margins = field(default_factory=Margins)
    depth_margins: Margins = field(default_factory=Margins)

    @classmethod
    def of(cls, rows: NDArray[Any], setting: Setting) -> Sums:
        """Sum an array of `ROW`."""
        by_task: dict[str, Any] = {}
        if setting.task == "regression":
            by_task["label"] = Moments.of(rows["label"])
        else:
            by_task["classes"] = _by_index(np.bincount(rows["label"].astype(np.intp)).tolist())
            if setting.norms is not None:
                by_task["base_margins"] = Margins.of(rows["margin"], setting.norms.at_base)
                by_task["depth_margins"] = Margins.of(rows["margin"], setting.norms.at_1)
        return cls(
            n=len(rows),
            binary_labels=int(rows["binary"].sum()),
            clipped_inputs=int(rows["clipped_input"].sum()),
            clipped_labels=int(rows["clipped_label"].sum()),
            loss=Moments.of(rows["loss"]),
            **by_task,
        )


@dataclass(frozen=True, repr=False)
class Statistics:
    """What `collect` keeps of one model on some rows: a few kilobytes, and picklable.

    ``a + b`` and ``sum(shards)`` merge the statistics of separate rows, in any order. Read it
    through ``n`` and `conclude`; the other fields are internal.
    """

    setting: Setting
    sums: Sums
    shard_marks: frozenset[int]
    remarks: frozenset[str]

    @property
    def n(self) -> int:
        """The number of rows."""
        return self.sums.n

    def __add__(self, other: Statistics) -> Statistics:
        if not isinstance(other, Statistics):
            return NotImplemented
        for item in fields(Setting):
            if getattr(self.setting, item.name) != getattr(other.setting, item.name):
                raise DagnormError(
                    f"These statistics differ in their {item.name}, so they cannot be merged. "
                    "Collect every shard with the same model and the same arguments."
                )
        if self.shard_marks & other.shard_marks:
            raise DagnormError(
                "These statistics count the same rows twice, which would void the certificate. "
                "Give each shard rows of its own, and merge it once."
            )
        return Statistics(
            self.setting,
            self.sums + other.sums,
            self.shard_marks | other.shard_marks,
            self.remarks | other.remarks,
        )

    def __radd__(self, other: int) -> Statistics:
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Statistics({self.setting.task}, sample={self.setting.sample!r}, n={self.n})"
