"""A column of numbers: the decimal mark and the unit that fit all of its cells."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument, shown
from dagnorm.io.tables.cells import Cells, cast_text, is_missing
from dagnorm.io.tables.number_formats import CURRENCY, DAYS, parse_cell, unit_spellings
from dagnorm.io.tables.schema import Field

EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""A number whose one mark may be the decimal mark or may part the thousands."""
TRUTH = "true or false"

_RESCALED = "%", DAYS  # a bare number beside one of these could be on either scale
_SAMPLE = 1000


@dataclass(frozen=True, eq=False)
class Numbers:
    """A column parsed as numbers.

    Attributes:
        values: NaN where a cell is missing or is one of ``words``.
        words: The cells that are neither missing nor a number in the column's ``unit``.
        mark: The decimal mark, if it is known.
        doubt: If it is not, the first text whose value depends on it.
        other_units: How many of the ``words`` are numbers in another unit.
    """

    values: Floats
    words: Mask
    unit: str = ""
    mark: str | None = None
    doubt: str | None = None
    other_units: int = 0


def read_numbers(cells: Cells, numbers: Numbers, expected: Field) -> tuple[Floats, Field]:
    """Return the values of a column that must be numbers, or name the first cell that is not."""
    if numbers.words.any():
        others = int(numbers.words.sum()) - 1
        raise cells.refusal(
            numbers.words,
            f"is not a finite number{f' in {numbers.unit!r}' * (numbers.unit not in ('', TRUTH))}"
            f"{f' (nor are {others:,} more cells)' * bool(others)}. Correct it, empty it or delete "
            f"the row{', if it is a row of units' * bool(numbers.words[0])}."
            + cells.overruling("category"),
            "the numeric column ",
        )
    if (text := numbers.doubt) is not None:
        point, comma = (f"{parse_cell(text, mark)[0]:g}" for mark in ".,")
        raise cells.refusal(
            np.array(cells.texts()) == text,
            f"is ambiguous: it may be {point} or {comma}. "
            + cells.remedy(
                f"Say which with {argument('decimal', '.')} or {argument('decimal', ',')}.",
                "Convert the column to numbers.",
            ),
        )
    gaps, unit = np.isnan(numbers.values), "" if numbers.unit == TRUTH else numbers.unit
    if not gaps.all():
        check_unit(cells, ~gaps, unit, expected.unit)
    if (
        unit
        and expected.unit not in unit_spellings(unit)
        and not pa.types.is_duration(cells.values.type)
    ):
        how = {"%": "as fractions, 50% as 0.5", DAYS: "in days, 6:00 as 0.25"}
        notify(f"Read the numbers in {shown(cells.name)} {how.get(unit, f'without {unit!r}')}.")
    cells.note_gaps(gaps, "number")
    return numbers.values, Field(cells.name, "number", unit or expected.unit or "", numbers.mark)


def check_unit(cells: Cells, filled: Mask, found: str, expected: str | None) -> None:
    """Refuse numbers in another unit than the model's.

    A unit that changes no value may be left off, and a currency sign may be added. A number that
    is not text is taken to be on the model's scale already, as a spreadsheet's 50% is 0.5.
    """
    left_off = not found and (expected not in _RESCALED or cells.source != "text")
    added = not expected and re.fullmatch(CURRENCY, found)
    if expected is None or expected in unit_spellings(found) or left_off or added:
        return
    new, old = (f"in {unit!r}" if unit else "without a unit" for unit in (found, expected))
    raise DagnormError(
        f"{cells.where(int(filled.argmax()))}: {shown(cells.name)} is {new}, but the model was "
        f"fitted on numbers {old}. Convert the column, and write it as in the training table."
    )


def parse_numbers(cells: Cells, usual_mark: str | None = None) -> Numbers:
    """Parse a column with the decimal mark that is given, or that its own cells show.

    Where they do not, the file's other columns decide, then ``usual_mark``, and then the habit
    of comma-separated files and of Python to use a point.
    """
    if told := cells.options.decimal:
        numbers = replace(parse_with(cells, told), mark=told)
        if told == "," and numbers.words.any():  # a program may have added a column with points
            with_points = parse_with(cells, ".")
            return numbers if with_points.words.any() else with_points
        return numbers
    numbers = parse_with(cells, ".,")
    if numbers.doubt is None:
        return numbers
    by_habit = (cells.separator == "," or cells.source == "frame") and numbers.unit in ("", "%")
    marks = "".join(cells.marks_elsewhere()) or usual_mark or ""
    if not marks and by_habit and "." in numbers.doubt:
        marks = "."
    if marks == "." and "." in numbers.doubt and _may_be_thousands(cells, numbers):
        marks = usual_mark or ""
    return replace(parse_with(cells, marks), mark=marks) if len(marks) == 1 else numbers


def _may_be_thousands(cells: Cells, numbers: Numbers) -> bool:
    """Whether the point in 1.250 may group thousands, whatever the rest of the file does.

    Money seldom has three decimals, and a program that writes 1.250 would write 850 as 850.000.
    """
    texts = " ".join(cells.top(_SAMPLE).distinct[1])
    mixed = re.search(r"\.\d\d0", texts) and re.search(r"(?<![\d.])[1-9]\d+(?![\d.])", texts)
    return bool(mixed or re.fullmatch(CURRENCY, numbers.unit))


def parse_with(cells: Cells, marks: str) -> Numbers:
    """Parse a column with whichever of the decimal ``marks`` reads the most cells."""
    values = cells.values
    if pa.types.is_duration(values.type):
        return _finite(values.to_numpy() / np.timedelta64(1, "D"), DAYS)
    if re.match("u?int|halffloat|float|double|decimal|bool|null", str(values.type)):
        floats = _joined(values.cast("float64", safe=False))
        return _finite(floats, TRUTH * pa.types.is_boolean(values.type), cells.mark)
    if cells.is_text and (plain := _plain(values, marks)):
        return plain
    codes, texts = cells.distinct
    found = _plain(pa.chunked_array([texts], "large_string"), marks)
    found = found or _written(texts, np.bincount(codes, minlength=len(texts)), marks)
    return replace(found, values=found.values[codes], words=found.words[codes])


def shown_mark(texts: Sequence[str]) -> str | None:
    """Return the decimal mark, if these are bare numbers that show it beyond doubt."""
    numbers = _plain(pa.chunked_array([texts], "large_string"), ".,")
    return numbers.mark if numbers and (numbers.values % 1 > 0).any() else None


def _finite(values: Floats, unit: str = "", mark: str | None = None, doubt: Any = None) -> Numbers:
    words = np.isinf(values)
    values = np.where(words, np.nan, values) if words.any() else values
    return Numbers(values, words, unit, mark, doubt)


def _plain(texts: Any, marks: str) -> Numbers | None:
    """Cast a column at once, if it is bare numbers and gaps. This is only the quick way."""
    for mark in marks:
        if (floats := cast_text(_with_points(texts, mark), "float64")) is None:
            continue
        parts = texts[:_SAMPLE], texts
        marked = (str(cell) for it in parts for cell in it.filter(pc.match_substring(it, mark)))
        marked = (text for text in marked if any(map(str.isdigit, text)))
        first = next(marked, None)
        if first and marks != mark and all(map(EITHER_MARK.fullmatch, chain([first], marked))):
            return _finite(_joined(floats), doubt=first)
        return _finite(_joined(floats), mark=first and mark)
    return None


def _joined(floats: Any) -> Floats:
    """Return the chunks as one array, with at most one copy. Arrow's own would be read-only."""
    parts = [part.to_numpy(zero_copy_only=False) for part in floats.chunks]
    return parts[0] if len(parts) == 1 else np.concatenate([[], *parts])


def _with_points(texts: Any, mark: str) -> Any:
    """Make decimal commas points, and spoil the points. Arrow's own replace is ten times slower."""
    if mark == ".":
        return texts
    table, parts = bytes.maketrans(b",.", b".!"), []
    for part in texts.chunks:
        *places, letters = part.buffers()
        buffers = [*places, pa.py_buffer(bytes(letters or b"").translate(table))]
        parts.append(pa.Array.from_buffers(part.type, len(part), buffers, offset=part.offset))
    return pa.chunked_array(parts, texts.type)


def _written(texts: list[str], counts: Any, marks: str) -> Numbers:
    """Parse each distinct text with each mark, given how many cells hold it."""
    missing = is_missing(texts)
    if all(text.lower() in ("true", "false") for text in np.array(texts, object)[~missing]):
        truths = np.where(missing, np.nan, [text.lower() == "true" for text in texts])
        return Numbers(truths, np.zeros(len(texts), bool), TRUTH)
    if not any(math.isfinite(parse_cell(text, m)[0]) for text in texts[:_SAMPLE] for m in marks):
        return Numbers(np.full(len(texts), np.nan), ~missing)
    parsed = {mark: [parse_cell(text, mark) for text in texts] for mark in marks}
    values = {mark: np.array([value for value, _ in parsed[mark]]) for mark in marks}
    first, last = np.isfinite(values[marks[0]]), np.isfinite(values[marks[-1]])
    mark = marks[0] if counts[first].sum() >= counts[last].sum() else marks[-1]
    differ, settled = first & (values[marks[0]] != values[marks[-1]]), (first != last).any()
    doubt = texts[differ.argmax()] if differ.any() and not settled else None

    read, units = np.isfinite(values[mark]), np.array([unit for _, unit in parsed[mark]])
    names, which = np.unique(units[read], return_inverse=True)
    common = names[np.argsort(-np.bincount(which, counts[read]), kind="stable")].tolist()
    currency = next((unit for unit in common if re.fullmatch(CURRENCY, unit)), "")
    unit = common[0] or currency
    fits = read & (np.isin(units, [*unit_spellings(unit)]) | ((units == "") & (unit == currency)))
    if unit == DAYS and any(re.fullmatch(r"\d+:\d\d:.*\d", text) for text in texts):
        # Beside 1:02:03, 59:30 is minutes and seconds, and 13:44 may be hours and minutes.
        fits &= [not re.fullmatch(r"\d+:\d\d", text) for text in texts]
    numbers, others = np.where(fits, values[mark], np.nan), int(counts[read & ~fits].sum())
    return Numbers(numbers, ~missing & ~fits, unit, mark if settled else None, doubt, others)
