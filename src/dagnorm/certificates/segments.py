"""A certificate for each segment of the rows, such as each region.

Given which rows fall in which segment, a segment's rows are independent draws from it. Each of K
segments gets δ/K, so their certificates hold together.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.errors import DagnormError, suggestion
from dagnorm._common.wording import argument, quote_text
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.records import level_text, worst_total

Rows = NDArray[np.intp]

MOST_SEGMENTS = 1000
MISSING = "(missing)"


@dataclass(frozen=True, eq=False)
class Segments:
    """Each row's segment as its position among the ``levels``, and the ``column`` that gave it."""

    codes: Rows
    levels: tuple[Hashable, ...]
    column: str | None

    @classmethod
    def read(cls, by: Any, X: Any, rows: int) -> Segments:
        """Read the argument ``by``: the name of a column of ``X``, or a label for each row."""
        import pandas as pd

        from dagnorm.io.tables.frames import as_vector, check_same_order

        if np.isscalar(by):
            by = _column(X, by)
        check_same_order(X, by=by)
        labels = as_vector(by, argument("by"), rows)
        codes, found = pd.factorize(labels, use_na_sentinel=False)
        if len(found) > MOST_SEGMENTS:
            raise DagnormError(
                f"{argument('by')} gives {len(found):,} segments, past the limit of "
                f"{MOST_SEGMENTS:,}. Use a column with fewer values, or put its values in bands."
            )
        # Levels that read alike, such as 1 and "1", or a blank and NaN, form one segment.
        levels = [MISSING if pd.isna(it) is True or it == "" else it for it in found.tolist()]
        merged, _ = pd.factorize(np.array([level_text(level) for level in levels], object))
        _, firsts = np.unique(merged, return_index=True)
        name = labels.name if isinstance(labels.name, str) else None
        return cls(merged[codes], tuple(levels[first] for first in firsts), name)

    def take(self, rows: Rows) -> Segments:
        """Keep these rows, and the levels that they have."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Segments(codes, tuple(self.levels[code] for code in used), self.column)

    def split(self, start: int = 0, count: int | None = None) -> Iterator[tuple[int, Rows]]:
        """Yield each segment among ``count`` rows from ``start`` on, and its rows among those."""
        codes = self.codes[start:][:count]
        order = np.argsort(codes, kind="stable")
        present, firsts = np.unique(codes[order], return_index=True)
        return zip(present.tolist(), np.split(order, firsts[1:]), strict=True)

    def share_of(self, delta: float) -> float:
        """Return each segment's δ."""
        return delta / len(self.levels)

    def attach(self, whole: Certificate, parts: Sequence[Certificate]) -> Certificate:
        """Return the ``whole`` certificate with one of the ``parts`` for each level."""
        named = []
        for level, part in zip(self.levels, parts, strict=True):
            scope = f"in the segment {quote_text(level_text(level))} {part.scope or ''}"
            named.append((level, replace(part, scope=scope.strip())))
        named.sort(key=lambda pair: _badness(pair[1]), reverse=True)
        return replace(whole, segments=dict(named), segmented_by=self.column)


def check_not_labels(column: str | None, target: str | None) -> None:
    """Refuse segments by the label, in each of which even a perfect model's total is off."""
    if column is not None and column == target:
        raise DagnormError(
            f"{argument('by')} names the labels, {quote_text(target)}. Choose a column that is "
            "known before the outcome."
        )


def _column(X: Any, name: object) -> Any:
    if not hasattr(X, "columns"):
        raise DagnormError(
            f"by is {name!r}, but X is no DataFrame and has no such column. Pass a label for each "
            "row."
        )
    if name not in X.columns:
        hint = suggestion(str(name), map(str, X.columns)) or " Or pass a label for each row."
        raise DagnormError(f"by is {name!r}, which is not a column of X.{hint}")
    return X[name]


def _badness(part: Certificate) -> tuple[bool, bool, float, float]:
    """Rank by failure, then by a total that is far off and surely biased, then by the error."""
    total, bias = worst_total(part.totals), 0.0
    if total is not None and total.outcome in ("broken", "within chance"):
        bias = max(total.least_bias, 0.0)
    is_broken = total is not None and total.outcome == "broken"
    error = part.empirical_risk if part.measured is None else part.measured.mae
    return is_broken, not part.has_too_few_rows, bias, error
