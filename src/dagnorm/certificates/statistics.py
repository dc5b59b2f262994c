"""All that a certificate needs from the rows, in constant space."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.certificates.setting import Setting
from dagnorm.certificates.tallies import (
    Additive,
    Bets,
    Histogram,
    Margins,
    Moments,
    RowCounts,
    exact_sum,
)
from dagnorm.errors import DagnormError

ROW = np.dtype(
    [
        ("mark", np.uint64),
        ("label", np.float64),
        ("error", np.float64),
        ("raw_label", np.float64),
        ("raw_error", np.float64),
        ("margin", np.float64),
        ("binary", np.bool_),
        ("clipped_input", np.bool_),
        ("clipped_label", np.bool_),
        ("unseen_class", np.bool_),
    ],
    align=True,
)
"""What is kept of a row until it is summed.

The error is absolute and lies in [0, 1], as a regression label does, and the loss is its square.
The raw ones are in the label's units, and are not clipped.
"""

_ERROR_BINS, _LABEL_BINS = 1536, 384


@dataclass(frozen=True)
class Unclipped(Additive):
    """Sums of raw errors, and of raw labels less a fixed centre."""

    errors: Fraction | float = 0
    squared_errors: Fraction | float = 0
    labels: Fraction | float = 0
    squared_labels: Fraction | float = 0

    @classmethod
    def of(cls, rows: NDArray[Any], centre: float) -> Unclipped:
        with np.errstate(over="ignore"):
            errors, labels = rows["raw_error"], rows["raw_label"] - centre
            return cls(*map(exact_sum, (errors, errors * errors, labels, labels * labels)))


@dataclass(frozen=True)
class Sums(Additive):
    """The totals over some rows. Those that the setting has no use for stay empty."""

    n: int = 0
    binary_labels: int = 0
    clipped_inputs: int = 0
    clipped_labels: int = 0
    unseen_classes: int = 0
    rows: RowCounts = field(default_factory=RowCounts)
    loss: Moments = field(default_factory=Moments)
    error: Moments = field(default_factory=Moments)
    label: Moments = field(default_factory=Moments)
    loss_bets: Bets = field(default_factory=Bets)
    error_bets: Bets = field(default_factory=Bets)
    unclipped: Unclipped = field(default_factory=Unclipped)
    raw_errors: Histogram = field(default_factory=Histogram)
    raw_labels: Histogram = field(default_factory=Histogram)
    classes: Counter[float] = field(default_factory=Counter)
    base_margins: Margins = field(default_factory=Margins)
    depth_margins: Margins = field(default_factory=Margins)

    @classmethod
    def of(cls, rows: NDArray[Any], setting: Setting) -> Sums:
        """Sum an array of `ROW`."""
        errors = np.ascontiguousarray(rows["error"])
        losses, scale = errors * errors, setting.y_range
        more: dict[str, Any] = {}
        if setting.task == "regression":
            more["error"], more["label"] = Moments.of(errors, 1), Moments.of(rows["label"], 4)
            more["loss_bets"] = Bets.of(losses)
            more["unclipped"] = Unclipped.of(rows, scale.low if scale.bounded else 0.0)
            if setting.sample == "holdout":
                more["error_bets"] = Bets.of(errors)
                more["raw_errors"] = Histogram.of(rows["raw_error"], _ERROR_BINS)
                more["raw_labels"] = Histogram.of(rows["raw_label"], _LABEL_BINS)
        else:
            classes, counts = np.unique(rows["label"], return_counts=True)
            more["classes"] = Counter(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
            if setting.norms is not None:
                more["base_margins"] = Margins.of(rows["margin"], setting.norms.at_base)
                more["depth_margins"] = Margins.of(rows["margin"], setting.norms.at_1)
        return cls(
            n=len(rows),
            binary_labels=int(rows["binary"].sum()),
            clipped_inputs=int(rows["clipped_input"].sum()),
            clipped_labels=int(rows["clipped_label"].sum()),
            unseen_classes=int(rows["unseen_class"].sum()),
            rows=RowCounts.of(rows["mark"]),
            loss=Moments.of(losses, 2),
            **more,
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
    doubts: frozenset[str] = frozenset()
    """Reasons why these rows support no guarantee."""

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
            self.doubts | other.doubts,
        )

    def __radd__(self, other: int) -> Statistics:
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Statistics({self.setting.task}, sample={self.setting.sample!r}, n={self.n})"
