"""Numbers as people write them, with the decimal mark told from the file and never guessed."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError
from dagnorm.tables.grid import Grid
from dagnorm.wording import argument, shown

MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", *"?.-–—"}
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""A number whose mark may be the decimal one or part the thousands."""
TRUTH = "true or false"

_SIGNS = str.maketrans("−–’", "--'")
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪])"
_UNIT = r"(?![eE]$)(?:[^\W\d_]|°)(?:[^\W\d]|[/.°]){0,9}(?:(?<=m)[23])?"
_PATTERNS = {
    mark: re.compile(
        rf"'?(?P<open>\()?(?P<sign>[+-])?(?:(?P<currency>{_CURRENCY}) ?(?P<inner>[+-])?)?"
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<group>[{other} '])(?:\d{{3}}(?P=group))*\d{{3}}"
        rf"|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?(?P<trailing>-)?"
        rf"(?:(?<=\d) ?(?P<unit>%|{_CURRENCY}|{_UNIT}))?(?(open)\))"
    )
    for mark, other in (".,", ",.")
}
_GAPS = pa.array(["", "NA"])
_SAMPLE = 1000
_MARKS: WeakKeyDictionary[Grid, set[str]] = WeakKeyDictionary()  # or a wide file takes columns²


@dataclass(frozen=True, eq=False)
class Numbers:
    """A column read as numbers. ``values`` is NaN where a cell is missing or one of ``words``."""

    values: Floats
    words: NDArray[np.bool_]
    unit: str = ""
    mark: str | None = None
    """The decimal mark, if the column shows it."""
    doubt: str | None = None
    """If it does not, the first cell whose value depends on the mark."""


def read_numbers(grid: Grid, column: int) -> Numbers:
    """Read a column. ``doubt`` stays set only if nothing in the file tells the decimal mark."""
    numbers = _read(grid, column, grid.options.decimal or ".,")
    if numbers.doubt is None:
        return numbers
    if grid not in _MARKS:
        samples = (_read(grid.top(j, _SAMPLE), 0, ".,") for j in range(len(grid.names)))
        _MARKS[grid] = {it.mark for it in samples if it.mark and it.words.mean() < 0.1}
    marks = _MARKS[grid] or ({"."} if grid.separator == "," and "," not in numbers.doubt else ())
    return _read(grid, column, "".join(marks)) if len(marks) == 1 else numbers


def certain(grid: Grid, column: int, numbers: Numbers, remedy: str = "") -> Floats:
    """Return the values of a column that must be numeric, or name the first cell that is not."""
    name, cells = shown(grid.names[column]), grid.columns[column]
    if numbers.words.any():
        row, others = int(numbers.words.argmax()), int(numbers.words.sum()) - 1
        remedy = remedy if row else f", if it is a row of units{remedy}"
        raise DagnormError(
            f"{grid.where(row)}: {shown(cells[row])} in the numeric column {name} is not a finite "
            f"number like the others{f' (nor are {others:,} more cells)' * bool(others)}. "
            f"Correct it, empty it or delete the row{remedy}."
        )
    if (cell := numbers.doubt) is not None:
        raise DagnormError(
            f"{grid.where(grid.texts(column).index(cell))}: {shown(cell)} in the column {name} is "
            f"ambiguous: it is {_parse(cell, '.')[0]:g} with {argument('decimal', '.')} and "
            f"{_parse(cell, ',')[0]:g} with {argument('decimal', ',')} instead. Say which."
        )
    return numbers.values


def _read(grid: Grid, column: int, marks: str) -> Numbers:
    cells = grid.columns[column]
    if re.match("u?int|float|double|decimal|bool|null", str(cells.type)):
        return _finite(cells, TRUTH * pa.types.is_boolean(cells.type))
    for mark in marks if cells.type in (pa.string(), pa.large_string()) else "":
        with suppress(pa.ArrowInvalid):
            parts = [cells[:_SAMPLE], cells] if len(cells) > _SAMPLE else [cells]
            values = [_bare(part, mark) for part in parts][-1]  # the whole is slow to fail
            marked = (str(cell) for it in parts for cell in it.filter(pc.match_substring(it, mark)))
            first = next(marked, None)
            if first and marks != mark and all(map(EITHER_WAY.fullmatch, chain([first], marked))):
                return _finite(values, doubt=first)
            return _finite(values, mark=first and mark)
    return _written(*grid.distinct(column), marks)


def _bare(cells: Any, mark: str) -> Any:
    """Cast a column of plain numbers at once."""
    if mark == ",":  # on the bytes, which is ten times sooner than Arrow's replace
        cells = cells.combine_chunks()
        *places, letters = cells.buffers()
        letters = pa.py_buffer(letters.to_pybytes().translate(bytes.maketrans(b",.", b".!")))
        cells = pa.Array.from_buffers(
            cells.type, len(cells), [*places, letters], offset=cells.offset
        )
    if (pc.min(pc.binary_length(cells)).as_py() or 0) <= 2:
        cells = pc.if_else(pc.is_in(cells, _GAPS), None, cells)
    return cells.cast("float64")


def _finite(cells: Any, unit: str = "", mark: str | None = None, doubt: Any = None) -> Numbers:
    values = cells.cast("float64", safe=False).to_numpy(zero_copy_only=False)
    words = np.isinf(values)
    values = np.require(values, requirements="W")
    values[words] = np.nan
    return Numbers(values, words, unit, mark, doubt)


def _written(codes: NDArray[np.int64], texts: list[str], marks: str) -> Numbers:
    """Read each distinct text with each mark, and keep the mark that reads the most cells."""
    missing = np.array([len(text) < 5 and text.lower() in MISSING for text in texts], bool)
    if all(text.lower() in {"true", "false"} or text.lower() in MISSING for text in texts):
        truths = np.where(missing, np.nan, [text.lower() == "true" for text in texts])
        return Numbers(truths[codes], np.zeros(len(codes), bool), TRUTH)
    if not any(math.isfinite(_parse(text, m)[0]) for text in texts[:_SAMPLE] for m in marks):
        return Numbers(np.full(len(codes), np.nan), ~missing[codes])
    readings = {mark: [_parse(text, mark) for text in texts] for mark in marks}
    values = {mark: np.array([value for value, _ in readings[mark]]) for mark in marks}
    first, last = (np.isfinite(values[marks[i]]) for i in (0, -1))
    mark = marks[0] if first[codes].sum() >= last[codes].sum() else marks[-1]
    differ = first & (values[marks[0]] != values[marks[-1]])
    settled = (first != last).any()
    read, units = np.isfinite(values[mark]), np.array([unit for _, unit in readings[mark]])
    unit = _unit(Counter(units[read].tolist()), (read | missing).all())
    # A currency may be left off, but 5 beside 5% could mean either.
    words = ~missing & ~(read & ((units == unit) | ((units == "") & (unit != "%"))))
    doubt = texts[differ.argmax()] if differ.any() and not settled else None
    numbers = np.where(words, np.nan, values[mark])[codes]
    return Numbers(numbers, words[codes], unit, mark if settled else None, doubt)


def _unit(counts: Counter[str], all_read: bool) -> str:
    """Return the unit that every cell has, or else the commonest currency or percent sign."""
    if len(counts) == 1 and all_read:
        return next(iter(counts))
    signs = (unit for unit, _ in counts.most_common() if re.fullmatch(f"%|{_CURRENCY}", unit))
    return next((unit for unit in signs if unit != "%" or counts["%"] >= counts[""]), "")


def _parse(text: str, mark: str) -> tuple[float, str]:
    """Return a cell's value, or NaN, and its unit."""
    text = text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_SIGNS)
    if not (match := _PATTERNS[mark].fullmatch(text)):
        return math.nan, ""
    part = match.groupdict("")
    signs = part["open"] + part["sign"] + part["inner"] + part["trailing"]
    if len(signs) > 1 or not (part["whole"] or part["fraction"]):
        return math.nan, ""
    whole = re.sub(r"\D", "", part["whole"]) if not part["whole"].isdecimal() else part["whole"]
    value = float(f"{whole}.{part['fraction']}{part['exponent']}") / (100 if "%" in text else 1)
    return -value if signs not in ("", "+") else value, part["currency"] + part["unit"]
