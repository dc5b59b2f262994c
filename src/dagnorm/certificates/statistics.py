"""All that a certificate needs from the rows, in constant space."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

from dagnorm._common.errors import DagnormError
from dagnorm.certificates.copy_detector import RowSummary
from dagnorm.certificates.eligibility import RowFacts
from dagnorm.certificates.setting import Setting
from dagnorm.certificates.tallies import Additive, Bets, Histogram, Margins, Moments


@dataclass(frozen=True)
class Sums(Additive):
    """The totals over some rows. Those that the setting has no use for stay empty.

    ``error`` is absolute, and ``loss`` is its square. Like ``label`` they are clipped and on the
    unit scale. What is ``raw`` is in the label's units and is not clipped.

    The counters have a key for each class: its position among the model's classes or −1, or the
    label itself where the model's classes are not known.
    """

    n: int = 0
    clipped_inputs: int = 0
    loss: Moments = field(default_factory=Moments)
    # Regression
    binary_labels: int = 0
    clipped_labels: int = 0
    error: Moments = field(default_factory=Moments)
    label: Moments = field(default_factory=Moments)
    loss_bets: Bets = field(default_factory=Bets)
    error_bets: Bets = field(default_factory=Bets)
    raw_error_sum: Fraction | float = 0
    raw_error_squares: Fraction | float = 0
    raw_label_sum: Fraction | float = 0
    raw_label_squares: Fraction | float = 0
    raw_errors: Histogram = field(default_factory=Histogram)
    raw_labels: Histogram = field(default_factory=Histogram)
    # Classification
    unseen_classes: int = 0
    labelled: Counter[Any] = field(default_factory=Counter)
    predicted: Counter[Any] = field(default_factory=Counter)
    right: Counter[Any] = field(default_factory=Counter)
    class_0_scores: Histogram = field(default_factory=Histogram)
    class_1_scores: Histogram = field(default_factory=Histogram)
    base_margins: Margins = field(default_factory=Margins)
    depth_margins: Margins = field(default_factory=Margins)


@dataclass(frozen=True, repr=False)
class Statistics:
    """What `collect` keeps of one model on some rows: a few kilobytes, and picklable.

    ``a + b`` and ``sum(shards)`` merge the statistics of separate rows, in any order. Read it
    through ``n`` and `conclude`; the other fields are internal.
    """

    setting: Setting
    sums: Sums
    rows: RowSummary = field(default_factory=RowSummary)
    facts: RowFacts = field(default_factory=RowFacts)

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
        if self.rows.overlaps(other.rows):
            raise DagnormError(
                "These statistics count the same rows twice, which would void the certificate. "
                "Give each shard rows of its own, and merge it once."
            )
        rows, facts = self.rows + other.rows, self.facts | other.facts
        return Statistics(self.setting, self.sums + other.sums, rows, facts)

    def __radd__(self, other: int) -> Statistics:
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Statistics({self.setting.task}, sample={self.setting.sample!r}, n={self.n})"
