"""A file's column as numbers, categories or dates."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError, notify
from dagnorm.tables.cells import Kind, respellings, typeless
from dagnorm.tables.dates import Datetimes, from_numbers, like_dates, parse_dates
from dagnorm.tables.grid import Grid
from dagnorm.tables.header import fold
from dagnorm.tables.judging import MAX_CATEGORIES, named_as_date, named_as_id
from dagnorm.tables.numbers import MISSING, TRUTH, Numbers, certain, read_numbers
from dagnorm.wording import argument, listed, shown

_FEW = 12  # distinct values, up to which a mix of numbers and words may be categories


def evident(grid: Grid, column: int) -> str | None:
    """Tell dates and free text from the type or the top of a column, to spare reading it all."""
    if _is_dated(grid.columns[column]):
        return "date"
    if len(grid.lines) > 5000 and read_numbers(top := grid.top(column, 2000), 0).words.mean() > 0.9:
        texts = top.distinct(0)[1]
        return "date" if like_dates(texts) else "text" if len(texts) > MAX_CATEGORIES else None
    return None


def infer(grid: Grid, column: int, numbers: Numbers) -> Kind:
    """Judge a column. One with a stray word is numeric, and reading it then names the line."""
    cells, name, values = grid.columns[column], grid.names[column], numbers.values
    gaps, words = np.isnan(values), np.count_nonzero(numbers.words)
    count = len(values) - np.count_nonzero(gaps)
    if pa.types.is_dictionary(cells.type):
        return "category"
    if words and not count:
        texts = [text for text in grid.distinct(column)[1][:200] if text.lower() not in MISSING]
        return "date" if like_dates(texts) else "category"
    if not words and named_as_date(name) and from_numbers(values) is not None:
        return "date"
    if not count or (not words and not numbers.unit and (values[:50] % 1 > 0).any()):
        return "number"
    distinct = len(pd.unique(values[~gaps][: None if words or named_as_id(name) else 50_000]))
    if not words:  # keys such as shop_id, labels such as 4WD, codes such as 01, counts and "None"
        keys = named_as_id(name) and 2 * distinct <= count and not name.startswith("Unnamed")
        few = min(_FEW, count / 2) if numbers.unit.istitle() else 0
        labels = numbers.unit.isalpha() and distinct <= max(few, 2)
        odd = r"^0\d+$" + "|^None$" * (distinct <= _FEW)
        coded = "string" in str(cells.type) and pc.any(pc.match_substring_regex(cells, odd)).as_py()
        return "category" if keys or labels or coded else "number"
    kinds = len(pc.unique(cells.filter(numbers.words)))
    names = kinds > _FEW and 10 * words > count
    classes = distinct <= _FEW and (words > count or words >= max(3, count / 50))
    if not (names or classes) and (count >= words or distinct > kinds):
        return "number"
    if count > words:
        notify(f"{grid.file}: {shown(name)} mixes numbers and words, and is read as categories.")
    return "category"


def as_numbers(grid: Grid, column: int, numbers: Numbers, remedy: str = "") -> Floats:
    values = certain(grid, column, numbers, remedy)
    if numbers.unit not in ("", TRUTH):
        how = "as fractions, 50% as 0.5" if numbers.unit == "%" else f"without {numbers.unit!r}"
        notify(f"{grid.file}: read the numbers in {shown(grid.names[column])} {how}.")
    _notice_gaps(grid, column, np.isnan(values), "number")
    return values


def as_dates(grid: Grid, column: int) -> Datetimes:
    cells, name = grid.columns[column], shown(grid.names[column])
    if not read_numbers(grid.top(column, 50), 0).words.any() and not _is_dated(cells):
        numbers = read_numbers(grid, column)
        if not numbers.words.any() and (moments := from_numbers(numbers.values)) is not None:
            return moments
    elif _is_dated(cells) or re.match(r"\d{4}-", str(cells[0])):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return cells.cast(pa.timestamp("us"), safe=False).to_numpy().copy()
    codes, texts = grid.distinct(column)
    moments, doubt = parse_dates(texts, grid.options.dayfirst)
    if doubt is not None:
        raise DagnormError(
            f"{grid.where(int((codes == texts.index(doubt)).argmax()))}: the day and month of "
            f"{shown(doubt)} in {name} could be either way round. Say which with "
            f"{argument('dayfirst', True)} or {argument('dayfirst', False)}. If these are no "
            f"dates, pass {argument('categorical', [grid.names[column]])}."
        )
    unread = (np.isnat(moments) & [text.lower() not in MISSING for text in texts])[codes]
    if 5 * unread.sum() > len(unread):
        row = int(unread.argmax())
        raise DagnormError(
            f"{grid.where(row)}: {shown(cells[row])} in {name} is not a date like the others. "
            "Write the dates as 2024-01-31."
        )
    _notice_gaps(grid, column, np.isnat(moments)[codes], "date")
    return moments[codes]


def as_categories(grid: Grid, column: int, known: Sequence[str] = ()) -> pd.Categorical:
    """Read text, in which only an empty cell is missing. ``TRUE`` is a known ``True``."""
    codes, texts = grid.distinct(column)
    if pa.types.is_floating(grid.columns[column].type):
        texts = ["" if text == "nan" else text for text in texts]
    where = f"{grid.file}: in {shown(grid.names[column])}"
    if respelt := respellings(filter(None, texts), known, _loosely):
        notify(f"{where}, {listed(list(respelt))} read as {listed(list(respelt.values()))}.")
    levels = pd.Categorical([respelt.get(text, text) or None for text in texts])
    alike: dict[str, list[str]] = {}
    for level in () if known or len(texts) > 1000 else levels.categories:
        alike.setdefault(_loosely(level), []).append(level)
    if twins := next((same for same in alike.values() if len(same) > 1), None):
        notify(f"{where}, {listed(twins)} are different categories. Check the spelling.")
    return pd.Categorical.from_codes(levels.codes[codes], dtype=levels.dtype, validate=False)


def _is_dated(cells: Any) -> bool:
    return pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)


def _loosely(text: str) -> str:
    return typeless(re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", fold(text).rstrip(".") or text))


def _notice_gaps(grid: Grid, column: int, gaps: Any, what: str) -> None:
    rows = np.flatnonzero(gaps)
    cells = grid.columns[column].take(rows).to_pylist() if len(rows) else []
    marked = [i for i, cell in enumerate(cells) if str(cell or "") not in ("", "NA", "NaN", "nan")]
    if marked:
        notify(
            f"{grid.where(rows[marked[0]])}: read {shown(cells[marked[0]])} in "
            f"{shown(grid.names[column])} as a missing {what} ({len(marked):,} in all)."
        )
