"""Grouping rows by one column, for a chart: by category, or by bands of its values."""

from __future__ import annotations

from numbers import Real

import numpy as np
import pandas as pd

from dagnorm._common.arrays import Floats
from dagnorm._common.wording import format_number
from dagnorm.io.tables.categories import factorize_spellings, spelling
from dagnorm.io.tables.dates import in_days
from dagnorm.report.canvas import equal_parts, name_text
from dagnorm.report.outcomes import Rows

MISSING = "(missing)"


def as_numbers(column: pd.Series, kind: str) -> Floats | None:
    """Return a column as floats, unless it is better shown as categories."""
    if kind == "category":
        return None
    values = in_days(column) if column.dtype.kind == "M" else column.to_numpy(float)
    return values if len(np.unique(values[~np.isnan(values)])) > 2 else None


def categories(column: pd.Series) -> list[tuple[str, Rows]]:
    """Return each category with its rows, the commonest first."""
    codes, texts = factorize_spellings(column)
    rows_of = pd.Series(codes).groupby(codes).indices
    found = [(texts[code] or MISSING, rows) for code, rows in rows_of.items()]
    return sorted(found, key=lambda level: -len(level[1]))


def bands(column: pd.Series, values: Floats, most: int) -> list[tuple[str, Rows]]:
    """Return rising bands of about equal size, named as in "18 to 25", and the missing rows."""
    known = np.flatnonzero(~np.isnan(values))
    found = []
    for part in equal_parts(values[known], 1, most):
        rows = known[part]
        ends = column.iloc[rows].min(), column.iloc[rows].max()
        texts = dict.fromkeys(cell_text(end, digits=3) for end in ends)
        found.append((" to ".join(texts), rows))
    if len(known) < len(values):
        found.append((MISSING, np.flatnonzero(np.isnan(values))))
    return found


def cell_text(cell: object, digits: int = 4) -> str:
    """Write a cell briefly. A small whole number may be a year, and gets no comma."""
    if isinstance(cell, Real) and not isinstance(cell, bool) and not np.isnan(value := float(cell)):
        is_small_and_whole = value % 1 == 0 and abs(value) < 1e4
        return f"{value:.0f}" if is_small_and_whole else format_number(value, digits)
    return name_text((spelling(cell) or MISSING).removesuffix(" 00:00:00"), 20)
