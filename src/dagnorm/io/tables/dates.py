"""Dates as people write them. What the cells leave open is asked for, and never guessed."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument, quote_text
from dagnorm.io.tables.cells import Cells, cast_text, is_missing
from dagnorm.io.tables.date_formats import (
    MOST_INVALID,
    NUMERIC_FORMATS,
    Day,
    Moments,
    day_exists,
    look_like_dates,
    numeric_format,
    possible_days,
    split_times,
)
from dagnorm.io.tables.number_formats import SECONDS_A_DAY, clock_days
from dagnorm.io.tables.numbers import parse_numbers
from dagnorm.io.tables.schema import Field

_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_MARGIN = 20  # years on each side of the training dates, in which a two-digit year is placed
_TOP_ROWS = 2000
_NAT = np.datetime64("NaT", "us")
_CONVERT = "Convert the column with pd.to_datetime(column, format=...)."


def read_dates(cells: Cells, expected: Field) -> tuple[ExtensionArray, Field]:
    """Return a column of dates, with a time zone if its cells name one."""
    field, values, zone = Field(cells.name, "date"), cells.values, "UTC"
    if cells.is_text:  # ISO 8601, with a zone or without, is read at once
        casts = (cast_text(values, pa.timestamp("us", it)) for it in (None, "UTC"))
        values = next((cast for cast in casts if cast is not None), values)
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        moments, zone = values.to_numpy().astype("datetime64[us]"), getattr(values.type, "tz", "")
        zoned = np.full(len(moments), bool(zone))
    elif (
        look_like_dates(cells.top(_TOP_ROWS).distinct[1])
        or (found := _from_numbers(cells, expected)) is None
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
    dates = _align_zones(cells, moments, zoned & ~gaps, ~zoned & ~gaps, expected.zone)
    dates = dates.tz_convert(zone) if dates.tz and zone else dates
    return dates.array, replace(field, zone=str(dates.tz or ""))


def in_days(dates: pd.Series | Moments) -> Floats:
    """Return a column of dates as days since 1970-01-01, in UTC if it has a time zone."""
    if isinstance(dates.dtype, pd.DatetimeTZDtype):
        dates = pd.DatetimeIndex(dates).tz_convert(None)
    moments = np.asarray(dates, "datetime64[us]")
    return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _align_zones(
    cells: Cells, moments: Moments, zoned: Mask, naive: Mask, expected: str | None
) -> pd.DatetimeIndex:
    """Times with a zone and times without are comparable only if the user names the latter's."""
    dates, timezone = pd.DatetimeIndex(moments), cells.options.timezone
    want_zone = zoned.any() if expected is None else bool(expected)
    if (unlike := naive if want_zone else zoned).any():
        if timezone is None:
            raise _zone_refusal(cells, unlike, expected, want_zone=bool(want_zone))
        old, new = (timezone, "UTC") if want_zone else ("UTC", timezone)
        moved = dates.tz_localize(old, ambiguous="NaT", nonexistent="NaT").tz_convert(new)
        if (unclear := unlike & moved.isna()).any():
            raise cells.refusal(unclear, f"is not one moment in {timezone}. Write its UTC offset.")
        dates = dates.where(~unlike, moved.tz_localize(None))
    return dates.tz_localize("UTC") if want_zone else dates


def _zone_refusal(
    cells: Cells, unlike: Mask, expected: str | None, *, want_zone: bool
) -> DagnormError:
    others = "the other times have" if expected is None else "the model's times had"
    if want_zone:
        problem = f"has no time zone, but {others} {quote_text(expected) if expected else 'one'}."
        call = ".dt.tz_localize(ZONE)"
    else:
        problem = f"has a time zone, but {others} none."
        call = ".dt.tz_convert(ZONE).dt.tz_localize(None)"
    how = cells.remedy(f", as in {argument('timezone', 'Asia/Tokyo')}.", f": use {call}.")
    return cells.refusal(unlike, f"{problem} Name the zone of the times without one{how}")


def _from_numbers(cells: Cells, expected: Field) -> tuple[Moments, Field] | None:
    """Read dates that are written as numbers, or return None if the column is not numbers."""
    numbers = parse_numbers(cells)
    if numbers.words.any() or not (filled := ~np.isnan(numbers.values)).any():
        return None
    trained = next((name for name in expected.date_formats if name in NUMERIC_FORMATS), None)
    # A frame's numbers could as well be days since 1970, so only training can explain them.
    name = numeric_format(numbers.values, trained) if trained or cells.source != "frame" else None
    if name is None or numbers.unit:
        raise cells.refusal(filled, f"is not a date. {cells.remedy('Write 2024-01-31.', _CONVERT)}")
    if name.startswith("yymm"):
        problem = f"could be a Unix time, or a date as {name}. Write the dates as 2024-01-31 08:30."
        raise cells.refusal(filled, problem + cells.override_hint("number"))
    moments = NUMERIC_FORMATS[name].read(numbers.values)
    if (wrong := filled & np.isnat(moments)).any():
        raise cells.refusal(wrong, "is not a date. Correct it, or empty it.")
    return moments, Field(cells.name, "date", date_formats=(name,))


def _from_text(cells: Cells, expected: Field) -> tuple[Moments, Mask, Field]:
    """Return the moments, in UTC where a zone is named, and which cells name one."""
    codes, texts = cells.distinct
    (day_codes, days), (clock_codes, clocks), (zone_codes, zones) = split_times(texts)
    midnights, field = _read_days(cells, day_codes[codes], days, expected)
    times = np.array([clock_days(text) if text else 0 for text in clocks])[clock_codes[codes]]
    offsets = np.array([_utc_offset(zone) for zone in zones])[zone_codes[codes]]
    zoned = np.array([bool(zone) for zone in zones])[zone_codes[codes]]
    shift = (np.where(times <= 1, times, np.nan) - offsets) * (SECONDS_A_DAY * 1e6)
    moments = midnights + shift.round().astype("timedelta64[us]")

    wrong = np.isnat(moments) & ~is_missing(texts)[codes]
    if wrong.mean() > MOST_INVALID:  # a few, such as "soon", are gaps and get a notice
        remedy = "Correct it, or write the dates as 2024-01-31."
        raise cells.refusal(wrong, f"is not a date. {remedy}{cells.override_hint('category')}")
    return moments, zoned, field


def _utc_offset(zone: str) -> float:
    """Return how far a zone such as ``+09:00`` is ahead of UTC, in days."""
    match = re.search(r"([+-])(\d\d?):?(\d\d)?$", zone)
    if match is None:
        return 0.0
    hours = int(match[2]) + int(match[3] or 0) / 60
    return (hours if match[1] == "+" else -hours) / 24


def _read_days(
    cells: Cells, codes: NDArray[np.int32], texts: list[str], expected: Field
) -> tuple[Moments, Field]:
    """Return each cell's midnight, with the order of fields and the century that were used."""
    readings = list(map(possible_days, texts))
    orders = _fitting_orders(cells, codes, readings, expected)
    days = [it.get("") or it.get(orders[0]) if it else None for it in readings]
    century = cells.options.century
    given_years = None if century is None else (century, century + 99)
    first, last = given_years or expected.years or (1970, date.today().year + 1)
    short = {day[0] for day in days if day and len(day[0]) == 2}
    # For each two-digit year, the years from first to last that end in those digits.
    meant = {text: range(first + (int(text) - first) % 100, last + 1, 100) for text in short}
    if unclear := {text for text in short if len(meant[text]) != 1}:
        flag = (
            f"Give the first of the hundred years that hold them all: {argument('century', 1930)}"
        )
        raise cells.refusal(
            np.array([day is not None and day[0] in unclear for day in days])[codes],
            "has a two-digit year, and the century is not clear. "
            + cells.remedy(f"{flag} means 1930 to 2029.", _CONVERT)
            + cells.override_hint("category"),
        )
    midnights = np.full(len(days), _NAT)
    for i, day in enumerate(days):
        if day is None:
            continue
        year = str(meant[day[0]][0]) if day[0] in meant else day[0]
        if day_exists(year, *day[1:]):
            midnights[i] = np.datetime64(f"{year}-{day[1]:02}-{day[2]:02}")
    years = given_years if short else None
    return midnights[codes], Field(cells.name, "date", date_formats=orders, years=years)


def _fitting_orders(
    cells: Cells, codes: NDArray[np.int32], readings: list[dict[str, Day]], expected: Field
) -> tuple[str, ...]:
    """Return the orders of day, month and year that fit every cell. They agree on each one."""
    options = cells.options
    figures = [it for it in readings if it and "" not in it]  # texts that do not show their order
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

    def refusal(marked: list[bool], problem: str, orders: list[str]) -> DagnormError:
        flags = {"dmy": ("dayfirst", True), "mdy": ("dayfirst", False), "ymd": ("yearfirst", True)}
        named = " or ".join(argument(*flags[order]) for order in orders)
        remedy = cells.remedy(f"Say which is meant with {named}.", _CONVERT)
        return cells.refusal(
            np.array(marked)[codes], f"{problem} {remedy}{cells.override_hint('category')}"
        )

    if any(misfits := [bool(it) and not it.keys() & {"", best[0]} for it in readings]):
        others = list(readings[misfits.index(True)])
        problem = f"is not a date with the {_ORDERS[best[0]]}, as {reason}. It may be mistyped."
        raise refusal(misfits, problem, others)
    if any(differ := [len({it.get(order) for order in best}) > 1 for it in readings]):
        raise refusal(
            differ, f"could have the {' or the '.join(_ORDERS[order] for order in best)}.", best
        )
    return tuple(best)
