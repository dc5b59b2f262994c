"""Numbers as people write them, with the decimal mark told from the file and never guessed."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from dagnorm.errors import DagnormError
from dagnorm.files.grid import Cells, Grid, shown

MISSING = frozenset(
    ["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "\\n", *"?.-–—"]
)
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""A number whose mark may be the decimal one or part the thousands."""

_TRUTH = {"true": 1.0, "false": 0.0}
_TYPOGRAPHY = str.maketrans(
    "−–－＋．，％’\u00a0\u202f\u2009", "---+.,%'   ", "\u200b\u200e\u200f\ufeff"
)
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪])"
_UNIT = r"(?![eE]$)(?:[^\W\d_]|°)(?:[^\W\d]|[/.°]){0,9}"
_PATTERNS = {
    mark: re.compile(
        rf"'?(?P<open>\()?(?P<sign>[+-])?(?:(?P<currency>{_CURRENCY}) ?(?P<inner>[+-])?)?"
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<group>[{other} '])(?:\d{{3}}(?P=group))*\d{{3}}"
        rf"|[1-9]\d?(?:{other}\d\d)+{other}\d{{3}}|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?(?P<trailing>-)?"
        rf"(?: ?(?P<unit>%|{_CURRENCY}|{_UNIT}))?(?(open)\))"
    )
    for mark, other in ((".", ","), (",", r"\."))
}
_PLAIN = re.compile(r"[-+.,0-9eENAna]*")
_PLAIN_LENGTH = 26
_SAMPLE = 1000
_SHOWN: WeakKeyDictionary[Grid, set[str]] = WeakKeyDictionary()  # or a wide file takes columns²


@dataclass(frozen=True, eq=False)
class Numbers:
    """A column read as numbers. ``values`` is NaN at a missing cell and at a word."""

    values: NDArray[np.float64]
    words: NDArray[np.bool_]
    """The cells that are neither a finite number nor missing."""
    unit: str = ""
    """What stands beside the numbers, such as a currency."""
    mark: str | None = None
    """The decimal mark, if the column shows it."""
    doubt: int | None = None
    """The first row whose value depends on the mark, if the column does not show it."""


def read_numbers(grid: Grid, column: int, decimal: str | None) -> Numbers:
    """Read a column. ``doubt`` stays set only if nothing in the file tells the decimal mark."""
    if decimal not in (None, ".", ","):
        raise DagnormError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
    cells = grid.columns[column]
    numbers = _read(grid, column, decimal)
    if numbers.doubt is None:
        return numbers
    marks = set(_marks_shown(grid))
    if not marks and grid.separator == "," and not (np.strings.find(cells, ",") >= 0).any():
        marks = {"."}  # where commas part the cells and no number holds one
    return _read(grid, column, marks.pop()) if len(marks) == 1 else numbers


def certain(grid: Grid, column: int, numbers: Numbers, remedy: str = "") -> NDArray[np.float64]:
    """Return the values of a column that must be numeric, or name the first cell that is not."""
    name, cells = shown(grid.names[column]), grid.columns[column]
    if numbers.words.any():
        row, others = int(numbers.words.argmax()), int(numbers.words.sum()) - 1
        raise DagnormError(
            f"{grid.where(row)}: {shown(cells[row])} in the numeric column {name} is not a finite "
            f"number like the others{f' (nor are {others:,} more cells)' if others else ''}. "
            f"Correct it, empty it or delete the row{remedy}."
        )
    if numbers.doubt is not None:
        cell = cells[numbers.doubt]
        raise DagnormError(
            f"{grid.where(numbers.doubt)}: {shown(cell)} in the column {name} is ambiguous: it is "
            f"{_parse(cell, '.')[0]:g} with a decimal point, and {_parse(cell, ',')[0]:g} with a "
            "decimal comma. Say which with --decimal . or --decimal ,"
        )
    return numbers.values


def _marks_shown(grid: Grid) -> set[str]:
    """Return the decimal marks that the tops of the numeric columns show."""
    if (marks := _SHOWN.get(grid)) is None:
        head = grid.select(slice(_SAMPLE))
        samples = (_read(head, column, None) for column in range(len(grid.columns)))
        marks = _SHOWN[grid] = {s.mark for s in samples if s.mark and s.words.mean() < 0.1}
    return marks


def _read(grid: Grid, column: int, decimal: str | None) -> Numbers:
    return _read_plain(grid.columns[column], decimal) or _read_any(*grid.distinct(column), decimal)


def _read_plain(cells: Cells, decimal: str | None) -> Numbers | None:
    """The quick way, for a column of bare numbers with at most one kind of mark."""
    if not _PLAIN.fullmatch("".join(cells[:20].tolist())):
        return None
    try:
        texts = cells.astype(f"S{_PLAIN_LENGTH}")
    except UnicodeError:
        return None
    texts[(texts == b"") | (texts == b"NA")] = b"nan"
    joined = texts.tobytes()
    marks = [mark for mark in ".," if mark.encode() in joined]
    cut = joined[_PLAIN_LENGTH - 1 :: _PLAIN_LENGTH].strip(b"\0")
    if cut or len(marks) > 1 or b"_" in joined or (marks and decimal not in (None, marks[0])):
        return None
    try:
        with np.errstate(over="ignore"):
            values = np.frombuffer(joined.replace(b",", b"."), texts.dtype).astype(np.float64)
    except ValueError:
        return None
    mark, doubt = marks[0] if marks else None, None
    if mark and not decimal and all(EITHER_WAY.fullmatch(text) for text in cells if mark in text):
        doubt = joined.index(mark.encode()) // _PLAIN_LENGTH
        mark = None
    words = np.isinf(values)
    return Numbers(np.where(words, np.nan, values), words, mark=mark, doubt=doubt)


def _read_any(codes: NDArray[np.intp], texts: list[str], decimal: str | None) -> Numbers:
    missing = np.array([text.lower() in MISSING for text in texts], bool)
    if all(text.lower() in _TRUTH or text.lower() in MISSING for text in texts):
        truths = np.array([_TRUTH.get(text.lower(), math.nan) for text in texts])
        return Numbers(truths[codes], np.zeros(len(codes), bool))

    readings = {mark: [_parse(text, mark) for text in texts] for mark in decimal or ".,"}
    values = {mark: np.array([value for value, _ in read]) for mark, read in readings.items()}
    mark, doubt = decimal, None
    if mark is None:
        point, comma = (np.isfinite(values[m])[codes] for m in ".,")
        if (point != comma).any():
            mark = "." if point.sum() >= comma.sum() else ","
        elif (differ := point & (values["."] != values[","])[codes]).any():
            doubt = int(differ.argmax())
    chosen = values[mark or "."]
    unit, foreign = _unit([unit for _, unit in readings[mark or "."]], np.isfinite(chosen), missing)
    words = ~missing & (foreign | ~np.isfinite(chosen))
    return Numbers(np.where(words, np.nan, chosen)[codes], words[codes], unit, mark, doubt)


def _unit(
    units: list[str], parsed: NDArray[np.bool_], missing: NDArray[np.bool_]
) -> tuple[str, NDArray[np.bool_]]:
    """Return the column's one unit, and which of its distinct cells have another."""
    counts = Counter(unit for unit, number in zip(units, parsed, strict=True) if number)
    symbols = Counter({u: n for u, n in counts.items() if re.fullmatch(f"%|{_CURRENCY}", u)})
    if len(counts) == 1 and (parsed | missing).all():
        allowed = list(counts)
    elif not symbols or (symbols.most_common(1)[0][0] == "%" and counts["%"] < counts[""]):
        allowed = [""]
    else:  # a currency may be left off, but 5 beside 5% could mean either
        symbol = symbols.most_common(1)[0][0]
        allowed = [symbol] if symbol == "%" else [symbol, ""]
    return allowed[0], np.array([unit not in allowed for unit in units], bool)


def _parse(text: str, mark: str) -> tuple[float, str]:
    """Return a cell's value, or NaN, and its unit."""
    match = _PATTERNS[mark].fullmatch(text if text.isascii() else text.translate(_TYPOGRAPHY))
    if not match:
        return math.nan, ""
    part = match.groupdict("")
    signs = part["open"] + part["sign"] + part["inner"] + part["trailing"]
    if len(signs) > 1 or not (part["whole"] or part["fraction"]):
        return math.nan, ""
    whole = part["whole"] if part["whole"].isdecimal() else re.sub(r"\D", "", part["whole"])
    value = float(f"{whole}.{part['fraction']}{part['exponent']}")
    if part["unit"] == "%":  # as a spreadsheet stores it
        value /= 100
    return -value if signs not in ("", "+") else value, part["currency"] + part["unit"]
