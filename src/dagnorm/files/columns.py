"""What a table's column is: numbers, categories, or nothing to learn from."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from dagnorm.errors import notify
from dagnorm.files.grid import Grid, fold, listed, shown
from dagnorm.files.numbers import MISSING, Numbers

Kind = Literal["numeric", "category", "an ID", "a date or time", "free text or an ID", "empty"]

MAX_CATEGORIES = 1000
_FEW = 12  # distinct values, up to which a mix of numbers and words may be categories

_MONTH = r"(?:jan|feb|mar|mär|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|[+-]\d\d:?(?:\d\d)?)?"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?(?:\d\d){1,2}|(?:19|20)\d\d[-/][01]\d"
    rf"|(?:\d\d?(?:st|nd|rd|th|\.)?[ -]?)?{_MONTH},?[ -]\d{{2,4}}|\d\d?[ -]{_MONTH}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}}|\d{{4}}年\d\d?月\d\d?日"
)
_DATE = re.compile(rf"(?:[a-z]{{3,9}},? )?(?:{_DAY})(?:(?:t|,? ){_TIME})?|{_TIME}", re.IGNORECASE)
_ID_NAME = re.compile(r"(?:.* )?(?:id|uuid|guid)|id .*|row ?(?:names?|id)|unnamed \d+")
_COUNTER_NAME = re.compile(r"(?:row |serial |case |record |order )?(?:no|nr|number|index|idx)|row|")


def infer(grid: Grid, column: int, numbers: Numbers) -> Kind:
    """Judge a column. One with a stray word is numeric, and reading it then names the line."""
    cells, name = grid.columns[column], grid.names[column]
    if name in grid.categorical:
        return "category"
    parsed = ~np.isnan(numbers.values)
    count, words = int(parsed.sum()), int(numbers.words.sum())
    distinct = len(pd.unique(numbers.values[parsed]))
    if not words and not count:
        return "empty"
    if not words and (distinct > _FEW or not (cells[~parsed] == "None").any()):
        return _numeric_kind(grid, column, numbers, distinct)
    if count:
        kinds = len(set(cells[numbers.words].tolist()))
        names = kinds > _FEW and 10 * words > count
        classes = distinct <= _FEW and (words > count or words >= max(3, count / 50) or not words)
        if not (names or classes) and (count >= words or distinct > kinds):
            return "numeric"
    kind = _text_kind(grid, column)
    if kind == "category" and count > words:
        notify(f"{grid.file}: {shown(name)} mixes numbers and words, and is read as categories.")
    return kind


def _numeric_kind(grid: Grid, column: int, numbers: Numbers, distinct: int) -> Kind:
    """Distinct whole numbers make no ID, for prices are such: that takes a name or a count."""
    values = numbers.values[~np.isnan(numbers.values)]
    name = _spoken(grid.names[column])
    if re.search(r"\b(?:date|datetime|timestamp|datum)\b", name) and _like_dates(values):
        return "a date or time"
    if numbers.unit or (values != np.floor(values)).any():
        return "numeric"
    if _ID_NAME.fullmatch(name):
        if 2 * distinct > len(values) or distinct > MAX_CATEGORIES:
            return "an ID"
        return "numeric" if name.startswith("unnamed") else "category"
    steps = np.diff(values)
    counts_rows = len(values) >= 20 and values[0] in (0, 1) and (steps == 1).all()
    if (counts_rows and len(grid.names) > 2) or (
        _COUNTER_NAME.fullmatch(name) and (steps > 0).all()
    ):
        return "an ID"
    cells = grid.columns[column]
    padded = cells[np.strings.startswith(cells, "0")]
    if (np.strings.isdigit(padded) & (np.strings.str_len(padded) > 1)).any():  # codes, such as 01
        return _text_kind(grid, column)
    return "numeric"


def _like_dates(values: np.ndarray) -> bool:
    """Spreadsheet day numbers from 1954 to 2064, dates written 20240131, or Unix times."""
    low, high = values.min(), values.max()
    return bool((low > 20_000 and high < 60_000) or low > 1.9e7)


def _text_kind(grid: Grid, column: int) -> Kind:
    codes, texts = grid.distinct(column)
    distinct, filled = list(filter(None, texts)), np.count_nonzero(grid.columns[column] != "")
    sample = [text for text in distinct[:200] if text.lower() not in MISSING]
    if 5 * sum(bool(_DATE.fullmatch(text)) for text in sample) > 4 * len(sample):
        return "a date or time"
    unique = len(distinct) == len(codes) > 4 or len(distinct) > max(20, filled / 2)
    return "free text or an ID" if unique or len(distinct) > MAX_CATEGORIES else "category"


def _spoken(name: str) -> str:
    """Split ``customerID`` and ``customer_id`` alike into lower-case words."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def categories(grid: Grid, column: int, known: Sequence[str] | None) -> pd.Categorical:
    """Read a column as text, in which only an empty cell is missing.

    A value that differs from one ``known`` category only as ``TRUE`` does from ``True``, or
    ``1.0`` from ``1``, is that category.
    """
    codes, texts = grid.distinct(column)
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    spellings: dict[str, list[str]] = {}
    for text in dict.fromkeys(texts if known is None else known):
        spellings.setdefault(_loosely(text), []).append(text)
    where = f"{grid.file}: in {shown(grid.names[column])}"
    if known is None:
        if alike := next((same for same in spellings.values() if len(same) > 1), None):
            notify(f"{where}, {listed(alike)} are different categories. Check the spelling.")
    else:
        respelt = {
            text: same[0]
            for text in filter(None, texts)
            if len(same := spellings.get(_loosely(text), [])) == 1 and same[0] != text
        }
        if respelt:
            notify(f"{where}, {listed(list(respelt))} read as {listed(list(respelt.values()))}.")
        texts = [respelt.get(text, text) for text in texts]
    return pd.Categorical([text or None for text in texts]).take(codes)


def _loosely(text: str) -> str:
    if re.fullmatch(r"-?\d+[.,]\d+", text):
        return text.replace(",", ".").rstrip("0").rstrip(".")
    return fold(text).rstrip(".") or text
