"""The ways to write a date. To support another, add a line to one of the three lists."""

from __future__ import annotations

import calendar
import re
from datetime import date
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.io.tables.cells import SAMPLE_ROWS, is_missing

Moments = NDArray[np.datetime64]
Day = tuple[str, int, int]
"""The year as it is written, the month and the day."""

MOST_INVALID = 0.2
"""The share of a column of dates that may be something else, such as a typing error."""
_SAMPLE_TEXTS = 200
_FEWEST_STAMPS = 5  # Fewer distinct numbers may all look like dates by chance.


class NumericFormat(NamedTuple):
    """Numbers between two limits that spell a date by ``pattern``, or else count ``unit``s."""

    low: float
    high: float
    pattern: str | None = None
    unit: str | None = None
    origin: str = "unix"

    def read(self, values: Floats) -> Moments:
        if self.pattern is None:
            dates = pd.to_datetime(values, errors="coerce", unit=self.unit, origin=self.origin)
            return dates.to_numpy("datetime64[us]")
        # Weather and energy data number the hours from 1 to 24. Hour 24 starts the next day.
        clock_fields = self.pattern.partition("%d")[2].count("%")
        clock = values.round() % 100**clock_fields
        at_24 = clock == 24 * 100 ** (clock_fields - 1)
        digits = pd.array(np.where(at_24, values - clock, values).round(), "Int64").astype(str)
        dates = pd.to_datetime(digits, errors="coerce", format=self.pattern)
        return dates.to_numpy("datetime64[us]") + at_24.astype("timedelta64[D]")

    def fits(self, values: Floats) -> bool:
        """Whether all values are in range, and four in five of the first distinct ones exist."""
        in_range = len(values) > 0 and self.low < values.min() and values.max() < self.high
        if not in_range:
            return False
        return bool(np.isnat(self.read(pd.unique(values)[:SAMPLE_ROWS])).mean() < MOST_INVALID)


# The first that fits is used. Patterns come first, since a count seldom spells dates by chance.
# Model files store these names.
NUMERIC_FORMATS = {
    "yyyymmdd": NumericFormat(1.9e7, 2.1e7, "%Y%m%d"),
    "yyyymmddhh": NumericFormat(1.9e9, 2.1e9, "%Y%m%d%H"),
    "yyyymmddhhmm": NumericFormat(1.9e11, 2.1e11, "%Y%m%d%H%M"),
    "yyyymmddhhmmss": NumericFormat(1.9e13, 2.1e13, "%Y%m%d%H%M%S"),
    "yymmddhhmm": NumericFormat(1e9, 4e9, "%y%m%d%H%M"),
    "yymmddhhmmss": NumericFormat(1e11, 4e11, "%y%m%d%H%M%S"),
    "spreadsheet days": NumericFormat(2e4, 6e4, unit="D", origin="1899-12-30"),
    "Unix seconds": NumericFormat(1e8, 4e9, unit="s"),
    "Unix milliseconds": NumericFormat(1e11, 4e12, unit="ms"),
    "Unix microseconds": NumericFormat(1e14, 4e15, unit="us"),
    "Unix nanoseconds": NumericFormat(1e17, 4e18, unit="ns"),
}

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: month
    for month, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name[:3], name[:4], name)
}
_YEAR, _LONG_YEAR = r"(?P<year>\d{4}|\d\d)", r"(?P<year>(?:1[89]|2[01])\d\d)"
_MONTH, _DAY = r"(?P<month>[a-z]{3,9})\.?", r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"

# Each pattern has the order of fields that it assumes, or "" if the text itself shows the order.
_DAY_FORMATS = [
    (order, re.compile(_WEEKDAY + pattern))
    for order, pattern in (
        ("dmy", rf"(?P<day>\d\d?)[-/.] ?(?P<month>\d\d?)[-/.] ?{_YEAR}"),  # 31/01/2024
        ("mdy", rf"(?P<month>\d\d?)[-/.] ?(?P<day>\d\d?)[-/.] ?{_YEAR}"),  # 01/31/2024
        ("ymd", r"(?P<year>\d\d)[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<day>\d\d)"),  # 24/01/31
        ("", r"(?P<year>\d{4})[-/.:年](?P<month>\d\d?|[a-z]{3})[-/.:月](?P<day>\d\d?)日?"),
        ("", rf"{_DAY}[ /-]?{_MONTH},?[ /-]?{_YEAR}"),  # 31 Jan 2024
        ("", rf"{_MONTH} +{_DAY},? {_YEAR}"),  # Jan 31, 2024
        ("", rf"{_MONTH},?[ /-]{_YEAR}"),  # Jan-24
        ("", rf"{_MONTH}{_LONG_YEAR}"),  # JAN2024
        ("", rf"{_LONG_YEAR}[-/m ](?P<month>\d\d|[a-z]{{3,9}})"),  # 2024-01
        ("", rf"(?P<month>\d\d?)[-/]{_LONG_YEAR}"),  # 01/2024
        ("", rf"{_LONG_YEAR}[ /-]?q(?P<quarter>[1-4])"),  # 2024Q1
        ("", rf"q(?P<quarter>[1-4])[ /-]{_YEAR}"),  # Q1 2024
        ("", rf"{_LONG_YEAR}-?w(?P<week>\d\d)"),  # 2024-W05
    )
]

# Other ways to join a day and a time, and how to rewrite each as "day hh:mm:ss".
_TIME_FORMATS = [
    (r"^(\d\d?[/-]?[A-Za-z]{3}[/-]?\d{2,4}):", r"\1 "),  # SAS, web logs: 31JAN2024:08:30:00
    (r"(\d)[ -](\d\d?)\.(\d\d)\.(\d\d)", r"\1 \2:\3:\4"),  # Oracle, Db2: 31-JAN-24 08.30.00
    (r"^(\d{4})(\d\d)(\d\d)[T ](\d\d):?(\d\d):?(\d\d)", r"\1-\2-\3 \4:\5:\6"),  # 20240131T083000
    (r"^(\D+\d\d?) (\d\d:.*) (\d{4})$", r"\1 \3 \2"),  # C: Wed Jan 31 08:30:00 2024
    (r"(\d) at (\d)", r"\1 \2"),  # January 31, 2024 at 8:30 AM
]
_DAY_TIME_ZONE = (
    r"(?is)^\s*(?P<day>.*?)(?:(?:t|,? +)(?P<clock>\d\d?:\d\d[\d:.,]*(?: ?[ap]\.?m\.?)?) ?"
    r"(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?)?)?\s*$"
)
_TWO_YEARS = re.compile(r"\d\d(\d\d)[-/](\d\d)")


def numeric_format(values: Floats, preferred: str | None = None) -> str | None:
    """Return the name of the format in which these numbers are dates, if there is one."""
    known = values[~np.isnan(values)]
    names = [preferred, *NUMERIC_FORMATS] if preferred else NUMERIC_FORMATS
    return next((name for name in names if NUMERIC_FORMATS[name].fits(known)), None)


def are_date_stamps(values: Floats) -> bool:
    """Whether every one of these numbers is a date such as 20240131, and not by chance."""
    if not (numeric_format(values[:SAMPLE_ROWS]) or "").startswith(
        "yyyy"
    ):  # spares reading them all
        return False
    distinct = pd.unique(values[~np.isnan(values)])
    name = numeric_format(distinct) or ""
    if len(distinct) < _FEWEST_STAMPS or not name.startswith("yyyy") or (distinct % 1 > 0).any():
        return False
    return not np.isnat(NUMERIC_FORMATS[name].read(distinct)).any()


def look_like_dates(texts: list[str]) -> bool:
    """Whether four in five of a column's first distinct texts are dates."""
    texts = [
        text for text, gap in zip(texts, is_missing(texts[:_SAMPLE_TEXTS]), strict=False) if not gap
    ]
    if not texts or _are_financial_years(texts):
        return False
    codes, days = split_times(texts)[0]
    invalid = sum(not possible_days(days[code]) for code in codes)
    return invalid / len(texts) < MOST_INVALID


def split_times(texts: list[str]) -> list[tuple[NDArray[np.int32], list[str]]]:
    """Split texts into a day, a clock time and a zone, each as codes and few distinct texts."""
    column = pa.array(texts, "large_string")
    for pattern, rewritten in _TIME_FORMATS:
        if pc.any(pc.match_substring_regex(column[:SAMPLE_ROWS], pattern)).as_py():
            column = pc.replace_substring_regex(column, pattern, rewritten)
    coded = [
        part.dictionary_encode() for part in pc.extract_regex(column, _DAY_TIME_ZONE).flatten()
    ]
    return [(part.indices.to_numpy(), part.dictionary.to_pylist()) for part in coded]


def possible_days(text: str) -> dict[str, Day]:
    """Return each day that a text can mean, under the order of fields that this assumes."""
    text, readings = text.lower(), {}
    for order, pattern in _DAY_FORMATS:
        if (match := pattern.fullmatch(text)) and (day := _day(match.groupdict())):
            readings[order] = day
    return readings


def day_exists(year: str, month: int, day: int) -> bool:
    return 1 <= month <= 12 and 1 <= day <= calendar.monthrange(int(year), month)[1]


def _day(part: dict[str, str]) -> Day | None:
    if "week" in part:
        try:
            monday = date.fromisocalendar(int(part["year"]), int(part["week"]), 1)
        except ValueError:
            return None
        return str(monday.year), monday.month, monday.day
    month = part.get("month") or str(3 * int(part["quarter"]) - 2)
    number = int(month) if month.isdecimal() else _MONTHS.get(month, 0)
    day = part["year"], number, int(part.get("day", 1))
    return day if day_exists(*day) else None


def _are_financial_years(texts: list[str]) -> bool:
    """2010-11 may be a month, but not if every such cell names a year and the next one."""
    pairs = [match for text in texts if (match := _TWO_YEARS.fullmatch(text))]
    return len(pairs) > 1 and all((int(pair[2]) - int(pair[1])) % 100 == 1 for pair in pairs)
