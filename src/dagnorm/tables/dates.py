"""Dates as people write them. What the cells leave open is asked for, and never guessed."""

from __future__ import annotations

import calendar
import re
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dagnorm.arrays import Floats, Mask
from dagnorm.errors import DagnormError
from dagnorm.tables.cells import Cells, cast_text, is_missing
from dagnorm.tables.numbers import clock_days, parse_numbers
from dagnorm.tables.schema import Field
from dagnorm.wording import argument, shown

Moments = NDArray[np.datetime64]
Day = tuple[str, int, int]
"""The year as it is written, the month and the day."""

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {name[:k]: i for i, name in enumerate(_MONTH_NAMES.split(), 1) for k in (3, 4, 9)}
_YEAR, _LONG_YEAR = r"(?P<year>\d{4}|\d\d)", r"(?P<year>(?:1[89]|2[01])\d\d)"
_MONTH, _DAY = r"(?P<month>[a-z]{3,9})\.?", r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_SELF_EVIDENT = [
    re.compile(_WEEKDAY + pattern)
    for pattern in (
        r"(?P<year>\d{4})[-/.年](?P<month>\d\d?|[a-z]{3})[-/.月](?P<day>\d\d?)日?",
        rf"{_DAY}[ /-]?{_MONTH},?[ /-]?{_YEAR}",
        rf"{_MONTH} {_DAY},? {_YEAR}",
        rf"{_MONTH},?[ /-]{_YEAR}",
        rf"{_LONG_YEAR}[-/m ](?P<month>\d\d|[a-z]{{3,9}})",
        rf"(?P<month>\d\d?)[-/]{_LONG_YEAR}",
        rf"{_LONG_YEAR}[ /-]?q(?P<quarter>[1-4])",
        rf"q(?P<quarter>[1-4])[ /-]{_YEAR}",
    )
]
_WEEK = re.compile(rf"{_LONG_YEAR}-?w(\d\d)")
_IN_FIGURES = re.compile(rf"{_WEEKDAY}(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{{4}}|\d\d)")
_PARTS = (
    r"(?is)^\s*(?P<day>.*?)(?:(?:t|,? +)(?P<clock>\d\d?:\d\d[\d:.,]*(?: ?[ap]\.?m\.?)?) ?"
    r"(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?)?)?\s*$"
)
_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_COUNTED: dict[str, tuple[float, float, dict[str, str]]] = {
    "spreadsheet days": (2e4, 6e4, {"unit": "D", "origin": "1899-12-30"}),
    "yyyymmdd": (1.9e7, 2.1e7, {"format": "%Y%m%d"}),
    "Unix seconds": (1e8, 4e9, {"unit": "s"}),
    "Unix milliseconds": (1e11, 4e12, {"unit": "ms"}),
    "Unix microseconds": (1e14, 4e15, {"unit": "us"}),
    "Unix nanoseconds": (1e17, 4e18, {"unit": "ns"}),
}
"""For each way to write dates as numbers, the range by which it is recognised."""
_MARGIN = 20  # years on each side of the training dates, in which a two-digit year is placed
_NAT = np.datetime64("NaT", "us")
_CONVERT = "Convert the column with pd.to_datetime(column, format=...)."


def look_like_dates(texts: list[str]) -> bool:
    """Whether four in five of a column's first distinct texts are dates."""
    if not (texts := texts[:200]):
        return False
    texts = [text for text, gap in zip(texts, is_missing(texts), strict=True) if not gap]
    days = _split(texts)[0]
    return 5 * sum(bool(_readings(days[1][code])) for code in days[0]) > 4 * len(texts)


def counting_format(values: Floats) -> str | None:
    """Return the way of writing dates as numbers that all these values fit, if any."""
    known = values[~np.isnan(values)]
    for name, (low, high, _) in _COUNTED.items():
        if len(known) and low < known.min() and known.max() < high:
            valid = name != "yyyymmdd" or np.isnat(_counted(known, name)).mean() < 0.2
            return name if valid else None
    return None


def read_dates(cells: Cells, expected: Field) -> tuple[Any, Field]:
    """Return a column of dates, with a time zone if its cells name one."""
    field, values, zone = Field(cells.name, "date"), cells.values, "UTC"
    if cells.is_text:  # ISO 8601, with a zone or without, is read at once
        casts = (cast_text(values, pa.timestamp("us", it)) for it in (None, "UTC"))
        values = next((cast for cast in casts if cast is not None), values)
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        moments, zone = values.to_numpy().astype("datetime64[us]"), getattr(values.type, "tz", "")
        zoned = np.full(len(moments), bool(zone))
    elif (
        look_like_dates(cells.top(2000).distinct[1]) or (found := _numbers(cells, expected)) is None
    ):
        moments, zoned, field = _from_text(cells, expected)
    else:  # numbers name no zone, so none is recorded or checked
        moments, field = found
        zoned = None
    cells.note_gaps(gaps := np.isnat(moments), "date")
    if not gaps.all() and field.years is None:
        ends = moments[~gaps].min(), moments[~gaps].max()
        first, last = (1970 + int(end.astype("datetime64[Y]").astype(int)) for end in ends)
        field = replace(field, years=(first - _MARGIN, last + _MARGIN))
    if zoned is None or gaps.all():
        dates = pd.DatetimeIndex(moments)
        dates = dates.tz_localize("UTC") if expected.zone else dates
        return dates.array, field
    dates = _on_one_clock(cells, moments, zoned & ~gaps, ~zoned & ~gaps, expected.zone)
    dates = dates.tz_convert(zone) if dates.tz and zone else dates
    return dates.array, replace(field, zone=str(dates.tz or ""))


def in_days(dates: pd.Series) -> Floats:
    """Return a column of dates as days since 1970-01-01, in UTC if it has a time zone."""
    moments = (dates.dt.tz_convert(None) if dates.dt.tz else dates).to_numpy("datetime64[us]")
    return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _on_one_clock(
    cells: Cells, moments: Moments, zoned: Mask, naive: Mask, expected: str | None
) -> pd.DatetimeIndex:
    """Times with a zone and times without are comparable only if the user names the latter's."""
    dates, timezone = pd.DatetimeIndex(moments), cells.options.timezone
    want_zone = zoned.any() if expected is None else bool(expected)
    if (unlike := naive if want_zone else zoned).any():
        if timezone is None:
            others = "the other times have" if expected is None else "the model's times had"
            has, they = (
                ("no", shown(expected) if expected else "one") if want_zone else ("a", "none")
            )
            call = (
                ".dt.tz_localize(ZONE)"
                if want_zone
                else ".dt.tz_convert(ZONE).dt.tz_localize(None)"
            )
            raise cells.refusal(
                unlike,
                f"has {has} time zone, but {others} {they}. Name the zone of the times without one"
                + cells.remedy(f", as in {argument('timezone', 'Asia/Tokyo')}.", f": use {call}."),
            )
        old, new = (timezone, "UTC") if want_zone else ("UTC", timezone)
        moved = dates.tz_localize(old, ambiguous="NaT", nonexistent="NaT").tz_convert(new)
        if (unclear := unlike & moved.isna()).any():
            raise cells.refusal(unclear, f"is not one moment in {timezone}. Write its UTC offset.")
        dates = dates.where(~unlike, moved.tz_localize(None))
    return dates.tz_localize("UTC") if want_zone else dates


def _numbers(cells: Cells, expected: Field) -> tuple[Moments, Field] | None:
    """Read dates that are written as numbers, or return None if the column is not numbers."""
    numbers = parse_numbers(cells)
    if numbers.words.any() or not (filled := ~np.isnan(numbers.values)).any():
        return None
    trained = next((name for name in expected.date_formats if name in _COUNTED), None)
    # A frame's numbers could as well be days since 1970, so only training can explain them.
    name = counting_format(numbers.values) if trained or cells.source != "frame" else None
    if name is None or numbers.unit:
        raise cells.refusal(filled, f"is not a date. {cells.remedy('Write 2024-01-31.', _CONVERT)}")
    moments = _counted(numbers.values, name)
    if (wrong := filled & np.isnat(moments)).any():
        raise cells.refusal(wrong, "is not a date. Correct it, or empty it.")
    return moments, Field(cells.name, "date", date_formats=(name,))


def _counted(values: Floats, name: str) -> Moments:
    how = _COUNTED[name][2]
    numbers = pd.array(values.round(), "Int64").astype(str) if "format" in how else values
    return pd.to_datetime(numbers, errors="coerce", **how).to_numpy("datetime64[us]")


def _from_text(cells: Cells, expected: Field) -> tuple[Moments, Mask, Field]:
    """Return the moments, in UTC where a zone is named, and which cells name one."""
    codes, texts = cells.distinct
    days, clocks, zones = ((part[codes], written) for part, written in _split(texts))
    midnights, field = _days(cells, *days, expected)
    hours = np.array([clock_days(text) if text else 0 for text in clocks[1]])[clocks[0]]
    offsets = np.array(list(map(_offset, zones[1])))[zones[0]]
    shift = (np.where(hours <= 1, hours, np.nan) - offsets) * 86400e6
    moments = midnights + shift.round().astype("timedelta64[us]")

    wrong = np.isnat(moments) & ~is_missing(texts)[codes]
    if 5 * wrong.sum() > len(wrong):  # a few, such as "soon", are gaps and get a notice
        remedy = "Correct it, or write the dates as 2024-01-31."
        raise cells.refusal(wrong, f"is not a date. {remedy}{cells.overruling('category')}")
    return moments, np.array(list(map(bool, zones[1])))[zones[0]], field


def _split(texts: list[str]) -> list[tuple[Any, list[str]]]:
    """Split texts into a day, a clock time and a zone, each as codes and few distinct texts."""
    parts = pc.extract_regex(pa.array(texts, "large_string"), _PARTS).flatten()
    coded = [part.dictionary_encode() for part in parts]
    return [(part.indices.to_numpy(), part.dictionary.to_pylist()) for part in coded]


def _offset(zone: str) -> float:
    """Return how far a zone such as ``+09:00`` is ahead of UTC, in days."""
    match = re.search(r"([+-])(\d\d?):?(\d\d)?$", zone)
    return int(f"{match[1]}1") * (int(match[2]) + int(match[3] or 0) / 60) / 24 if match else 0.0


def _readings(text: str) -> dict[str, Day]:
    """Return each day that a text can mean, by the order of its fields, or under "" if only one."""
    text, found = text.lower(), dict[str, Day]()
    if match := _IN_FIGURES.fullmatch(text):
        a, b, c = match.groups()
        found = {"dmy": (c, int(b), int(a)), "mdy": (c, int(a), int(b))}
        found |= {"ymd": (a, int(b), int(c))} if len(a) == len(c) == 2 else {}
    elif match := _WEEK.fullmatch(text):
        with suppress(ValueError):
            monday = date.fromisocalendar(int(match[1]), int(match[2]), 1)
            found = {"": (f"{monday.year:04}", monday.month, monday.day)}
    elif match := next(filter(None, (it.fullmatch(text) for it in _SELF_EVIDENT)), None):
        part = match.groupdict()
        month = part.get("month") or str(3 * int(part["quarter"]) - 2)
        number = int(month) if month.isdecimal() else _MONTHS.get(month, 0)
        found = {"": (part["year"], number, int(part.get("day", 1)))}
    return {order: day for order, day in found.items() if _exists(*day)}


def _exists(year: str, month: int, day: int) -> bool:
    return 1 <= month <= 12 and 1 <= day <= calendar.monthrange(int(year), month)[1]


def _days(cells: Cells, codes: Any, texts: list[str], expected: Field) -> tuple[Moments, Field]:
    """Return each cell's midnight, with the order of fields and the century that were used."""
    readings = list(map(_readings, texts))
    orders = _orders(cells, codes, readings, expected)
    days = [it.get("") or it.get(orders[0]) if it else None for it in readings]
    century = cells.options.century
    told = None if century is None else (century, century + 99)
    first, last = told or expected.years or (1970, date.today().year + 1)
    short = {day[0] for day in days if day and len(day[0]) == 2}
    meant = {text: range(first + (int(text) - first) % 100, last + 1, 100) for text in short}
    if unclear := {text for text in short if len(meant[text]) != 1}:
        flag = (
            f"Give the first of the hundred years that hold them all: {argument('century', 1930)}"
        )
        raise cells.refusal(
            np.array([day is not None and day[0] in unclear for day in days])[codes],
            "has a two-digit year, and the century is not clear. "
            + cells.remedy(f"{flag} means 1930 to 2029.", _CONVERT)
            + cells.overruling("category"),
        )
    midnights = np.full(len(days), _NAT)
    for i, day in enumerate(days):
        if day and _exists(year := str(meant.get(day[0], day)[0]), *day[1:]):
            midnights[i] = np.datetime64(f"{year}-{day[1]:02}-{day[2]:02}")
    years = told if short else None
    return midnights[codes], Field(cells.name, "date", date_formats=orders, years=years)


def _orders(
    cells: Cells, codes: Any, readings: list[dict[str, Day]], expected: Field
) -> tuple[str, ...]:
    """Return the orders of day, month and year that fit every cell. They agree on each one."""
    options, figures = cells.options, [it for it in readings if it and "" not in it]
    if not figures:
        return ()
    allowed = [order for order in expected.date_formats if order in _ORDERS] or list(_ORDERS)
    reason = "the model's dates were" if len(allowed) == 1 else "the other dates are"
    if options.yearfirst and any("ymd" in it for it in figures):
        allowed, reason = ["ymd"], "you asked for"
    elif options.dayfirst is not None:
        allowed, reason = ["dmy" if options.dayfirst else "mdy"], "you asked for"
    fits = {order: sum(order in it for it in figures) for order in allowed}
    best = [order for order in allowed if fits[order] == max(fits.values())]

    def refusal(marked: list[bool], fault: str, orders: list[str]) -> DagnormError:
        flags = {"dmy": ("dayfirst", True), "mdy": ("dayfirst", False), "ymd": ("yearfirst", True)}
        named = " or ".join(argument(*flags[order]) for order in orders)
        remedy = cells.remedy(f"Say which is meant with {named}.", _CONVERT)
        return cells.refusal(
            np.array(marked)[codes], f"{fault} {remedy}{cells.overruling('category')}"
        )

    if any(misfits := [bool(it) and not it.keys() & {"", best[0]} for it in readings]):
        others = list(readings[misfits.index(True)])
        fault = f"is not a date with the {_ORDERS[best[0]]}, as {reason}. It may be mistyped."
        raise refusal(misfits, fault, others)
    if any(differ := [len({it.get(order) for order in best}) > 1 for it in readings]):
        raise refusal(
            differ, f"could have the {' or the '.join(_ORDERS[order] for order in best)}.", best
        )
    return tuple(best)
