"""Dates as people write them, with the order of day and month told from the column."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm.arrays import Floats

Datetimes = NDArray[np.datetime64]

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_IN_FIGURES = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b"
_DATE = (
    rf"(?i)(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d\d[-/][01]\d|{_IN_FIGURES}|"
    rf"(?:[a-z]{{3,9}},? )?"
    rf"(?:{_DAY}[ -]?{_MONTH},?[ -]?(?:\d\d){{1,2}}|{_MONTH}(?: {_DAY})?,?[ -]\d{{4}}))"
    r"(?:(?:t|,? )\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m)? ?(?:z|utc|gmt|[+-]\d\d:?(?:\d\d)?)?)?"
)
_NUMBERED = (
    (2e4, 6e4, {"unit": "D", "origin": "1899-12-30"}),
    (1.9e7, 2.1e7, {"format": "%Y%m%d"}),
    (1e8, 4e9, {"unit": "s"}),
    (1e11, 4e12, {"unit": "ms"}),
)


def like_dates(texts: list[str]) -> bool:
    """Whether four in five of a column's first distinct texts are dates."""
    dates = [text for text in texts[:200] if re.fullmatch(_DATE, text.strip())]
    return bool(dates) and 5 * np.sum(~np.isnat(parse_dates(dates)[0])) > 4 * len(texts[:200])


def parse_dates(texts: list[str], dayfirst: bool | None = None) -> tuple[Datetimes, str | None]:
    """Return the moments, in UTC where a zone is given, with NaT for a text that is no date.

    With them comes the first text that could be read either way round, if no other settles it.
    """
    cells, doubt = pd.Series(texts, dtype="string[pyarrow]").str.strip(), None
    cells = cells.where(cells.str.fullmatch(_DATE))
    figures = cells[cells.str.match(_IN_FIGURES, na=False)]
    one, two = (figures.str.replace(f"{_IN_FIGURES}.*", g, regex=True) for g in (r"\1", r"\2"))
    one, two = one.astype(int), two.astype(int)
    if dayfirst is None:
        dayfirst = (one > 12).sum() > (two > 12).sum()
        if (one != two).any() and max(one.max(), two.max()) <= 12:
            doubt = figures[one != two].iloc[0]
    for pattern, iso in (
        (_IN_FIGURES, r"\3-\2-\1" if dayfirst else r"\3-\1-\2"),
        (r"^([0-5]\d-\d\d?-)", r"20\1"),
        (r"^([6-9]\d-\d\d?-)", r"19\1"),
    ):
        cells = cells.str.replace(pattern, iso, regex=True)
    moments = _moments(cells, "ISO8601")
    # The general parser is slow, and would swap a day and a month that do not fit.
    worded = np.isnat(moments) & cells.str.contains("[A-Za-z]{2}", na=False).to_numpy(bool)
    worded &= ~cells.str.match(r"\d{4}.(?:1[3-9]|[2-9]\d)", na=False).to_numpy(bool)
    moments[worded] = _moments(cells[worded], "mixed")
    return moments, doubt


def from_numbers(values: Floats) -> Datetimes | None:
    """Read spreadsheet days from 1954 to 2064, dates written 20240131, or Unix times."""
    known = values[~np.isnan(values)]
    for low, high, reading in _NUMBERED:
        if len(known) and low < known.min() and known.max() < high:
            cells = pd.array(values.round(), "Int64").astype(str) if "format" in reading else values
            return pd.to_datetime(cells, errors="coerce", **reading).to_numpy("datetime64[us]")
    return None


def _moments(cells: pd.Series, style: str) -> Datetimes:
    parsed = pd.to_datetime(cells, format=style, errors="coerce", utc=True, cache=False)
    return parsed.dt.tz_localize(None).to_numpy("datetime64[us]", copy=True)
