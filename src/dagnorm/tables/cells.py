"""What the cells of a frame's column are: numbers, dates, or the spellings of categories."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError
from dagnorm.tables.dates import like_dates, parse_dates

Kind = Literal["number", "category", "date"]

_NUMBERS = "boolean decimal empty floating integer mixed-integer-float timedelta timedelta64"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(_NUMBERS.split(), "number"),
    **dict.fromkeys(["date", "datetime", "datetime64", "period"], "date"),
    **dict.fromkeys(["bytes", "categorical", "string", "time"], "category"),
}
_TRUTH = {"true": "1", "false": "0"}


def kind_of(name: str, cells: pd.Series) -> Kind:
    """Judge a column by its type. Text is dates only if every cell is one, beyond doubt."""
    found = _inferred(cells)
    if found not in _KINDS:
        raise DagnormError(
            f"Column {name!r} holds {found} values, which are neither all numbers nor all text. "
            'Convert it to numbers, make it a category with .astype("category"), or drop it.'
        )
    if found == "string" and like_dates(cells.dropna().iloc[:200].tolist()):
        moments, doubt = parse_dates([text for text in cells.dropna().unique() if text])
        if doubt is None and not np.isnat(moments).any():
            return "date"
    return _KINDS[found]


def numbers(name: str, cells: pd.Series) -> Floats:
    """Return a column as floats, with NaN where it is missing. A duration is in days."""
    if _inferred(cells).startswith("timedelta"):
        cells = pd.to_timedelta(cells.astype(object)) / pd.Timedelta(days=1)
    try:
        if cells.dtype.kind in "cM":
            raise TypeError
        values = cells.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError, OverflowError, NotImplementedError):
        codes, texts = spelled(cells)
        levels = pd.Series(
            [text and _TRUTH.get(text.lower(), text) for text in texts], dtype=object
        )
        read = pd.to_numeric(levels, errors="coerce").astype(float)
        values = read.mask(read.isna() & levels.notna(), np.inf).to_numpy()[codes]
    if (wrong := np.isinf(values)).any():
        _refuse(name, cells, wrong, "finite numbers")
    return values


def days(name: str, cells: pd.Series) -> Floats:
    """Return dates, or their text, as days since 1970-01-01 in UTC, with NaN where missing."""
    if _inferred(cells) == "period":
        cells = pd.Series(pd.PeriodIndex(cells).to_timestamp())
    if cells.dtype.kind == "M" and not isinstance(cells.dtype, pd.ArrowDtype):
        moments = (cells.dt.tz_convert(None) if cells.dt.tz else cells).to_numpy("datetime64[us]")
    else:
        codes, texts = spelled(cells)
        moments, doubt = parse_dates([text or "" for text in texts])
        if doubt is not None:
            raise DagnormError(f"Column {name!r} {either_way(doubt)}")
        if (wrong := (np.isnat(moments) & np.array(list(map(bool, texts))))[codes]).any():
            _refuse(name, cells, wrong, "dates")
        moments = moments[codes]
    return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def either_way(date: str) -> str:
    return (
        f"holds dates such as {date!r}, whose day and month could be either way round. Say which "
        "with pd.to_datetime(column, dayfirst=True or False)."
    )


def spelling(level: Any) -> str | None:
    """Name a category by its text. 3 and 3.0 agree, as one missing cell turns ints to floats."""
    if level is None or pd.isna(level) is True:
        return None
    if isinstance(level, float | np.floating) and float(level).is_integer():
        return str(int(level))
    return str(level)


def spelled(
    cells: pd.Series, known: Iterable[str | None] = ()
) -> tuple[NDArray[np.intp], list[str | None]]:
    """Return each row's position among the spellings, and those, which end with None.

    A level that is one of ``known`` in another type, as 1.0 is True, gets the known spelling.
    """
    codes, levels = pd.factorize(cells.astype(object) if _is_dictionary(cells) else cells)
    texts = [*map(spelling, levels), None]
    others = respellings(filter(None, texts), filter(None, known), typeless)
    return np.where(codes < 0, len(levels), codes), [t and others.get(t, t) for t in texts]


def respellings(
    texts: Iterable[str], known: Iterable[str], key: Callable[[str], str]
) -> dict[str, str]:
    """Map each text that is not known to the one known text with the same ``key``, if any."""
    levels = set(known)
    new = [text for text in texts if text not in levels] if levels else []
    alike: dict[str, list[str]] = {}
    for level in levels if new else ():
        alike.setdefault(key(level), []).append(level)
    return {text: same[0] for text in new if len(same := alike.get(key(text), [])) == 1}


def typeless(text: str) -> str:
    """Return what a spelling has in common with those of the same value in other types."""
    if whole := re.fullmatch(r"(-?)0*(\d+?)(?:\.0*)?", text):
        return whole[1] + whole[2]
    if re.fullmatch(r"-?\d{1,30}\.\d+", text):
        return str(np.float32(text))
    return _TRUTH.get(text.lower()) or re.sub(r"^b'(.*)'$| 00:00:00$", r"\1", text)


def _is_dictionary(cells: pd.Series) -> bool:
    return isinstance(cells.dtype, pd.ArrowDtype) and str(cells.dtype).startswith("dictionary")


def _inferred(cells: pd.Series) -> str:
    if _is_dictionary(cells):
        return "categorical"
    if isinstance(cells.dtype, pd.ArrowDtype):
        cells = cells.dropna().iloc[:1].astype(object)
    return pd.api.types.infer_dtype(cells.dropna() if cells.dtype == object else cells)


def _refuse(name: str, cells: pd.Series, wrong: NDArray[np.bool_], wanted: str) -> NoReturn:
    row = int(wrong.argmax())
    raise DagnormError(
        f"Column {name!r} must hold {wanted}, but row {cells.index[row]} holds "
        f"{str(cells.iloc[row])!r}. Correct that value, or leave it missing."
    )
