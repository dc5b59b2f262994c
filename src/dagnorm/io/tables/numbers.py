"""A column of numbers: the decimal mark and the unit that fit all of its cells."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument, quote_text
from dagnorm.io.tables.cells import SAMPLE_ROWS, Cells, cast_text, is_missing
from dagnorm.io.tables.number_formats import CURRENCY, DAYS, parse_cell, unit_spellings
from dagnorm.io.tables.schema import Field

EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""A number whose one mark may be the decimal mark or may part the thousands."""
TRUTH = "true or false"

_RESCALED = "%", DAYS  # a bare number beside one of these could be on either scale


@dataclass(frozen=True, eq=False)
class Numbers:
    """A column parsed as numbers.

    Attributes:
        values: NaN where a cell is missing or is one of ``words``.
        words: The cells that are neither missing nor a number in the column's ``unit``.
        mark: The decimal mark, if it is known.
        ambiguous: If it is not, the first text whose value depends on it.
        other_units: How many of the ``words`` are numbers in another unit.
    """

    values: Floats
    words: Mask
    unit: str = ""
    mark: str | None = None
    ambiguous: str | None = None
    other_units: int = 0


def read_numbers(cells: Cells, numbers: Numbers, expected: Field) -> tuple[Floats, Field]:
    """Return the values of a column that must be numbers, or name the first cell that is not."""
    if numbers.words.any():
        raise _not_a_number(cells, numbers)
    if (text := numbers.ambiguous) is not None:
        point, comma = (f"{parse_cell(text, mark)[0]:g}" for mark in ".,")
        raise cells.refusal(
            np.array(cells.texts()) == text,
            f"is ambiguous: it may be {point} or {comma}. "
            + cells.remedy(
                f"Say which with {argument('decimal', '.')} or {argument('decimal', ',')}.",
                "Convert the column to numbers.",
            ),
        )
    gaps = np.isnan(numbers.values)
    unit = "" if numbers.unit == TRUTH else numbers.unit
    if not gaps.all():
        check_unit(cells, ~gaps, unit, expected.unit)
    if (
        unit
        and expected.unit not in unit_spellings(unit)
        and not pa.types.is_duration(cells.values.type)
    ):
        how = {"%": "as fractions, 50% as 0.5", DAYS: "in days, 6:00 as 0.25"}
        reading = how.get(unit, f"without {unit!r}")
        notify(f"Read the numbers in {quote_text(cells.name)} {reading}.")
    cells.note_gaps(gaps, "number")
    return numbers.values, Field(cells.name, "number", unit or expected.unit or "", numbers.mark)


def _not_a_number(cells: Cells, numbers: Numbers) -> DagnormError:
    problem = "is not a finite number"
    if numbers.unit not in ("", TRUTH):
        problem += f" in {numbers.unit!r}"
    if others := int(numbers.words.sum()) - 1:
        problem += f" (nor are {others:,} more cells)"
    remedy = "Correct it, empty it or delete the row"
    if numbers.words[0]:
        remedy += ", if it is a row of units"
    message = f"{problem}. {remedy}.{cells.override_hint('category')}"
    return cells.refusal(numbers.words, message, "the numeric column ")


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
        f"{cells.where(int(filled.argmax()))}: {quote_text(cells.name)} is {new}, but the model "
        f"was fitted on numbers {old}. Convert the column, and write it as in the training table."
    )


def parse_numbers(cells: Cells, usual_mark: str | None = None) -> Numbers:
    """Parse a column with the decimal mark that is given, or that its own cells show.

    Where they do not, the file's other columns decide, then ``usual_mark``, and then the habit
    of comma-separated files and of Python to use a point.
    """
    if given_mark := cells.options.decimal:
        numbers = replace(parse_with(cells, given_mark), mark=given_mark)
        if (
            given_mark == "," and numbers.words.any()
        ):  # a program may have added a column with points
            with_points = parse_with(cells, ".")
            return numbers if with_points.words.any() else with_points
        return numbers
    numbers = parse_with(cells, ".,")
    if numbers.ambiguous is None:
        return numbers
    by_habit = (cells.separator == "," or cells.source == "frame") and numbers.unit in ("", "%")
    marks = "".join(cells.marks_elsewhere()) or usual_mark or ""
    if not marks and by_habit and "." in numbers.ambiguous:
        marks = "."
    if marks == "." and "." in numbers.ambiguous and _may_be_thousands(cells, numbers):
        marks = usual_mark or ""
    return replace(parse_with(cells, marks), mark=marks) if len(marks) == 1 else numbers


def _may_be_thousands(cells: Cells, numbers: Numbers) -> bool:
    """Whether the point in 1.250 may group thousands, whatever the rest of the file does.

    Money seldom has three decimals, and a program that writes 1.250 would write 850 as 850.000.
    """
    texts = " ".join(cells.top(SAMPLE_ROWS).distinct[1])
    mixed = re.search(r"\.\d\d0", texts) and re.search(r"(?<![\d.])[1-9]\d+(?![\d.])", texts)
    return bool(mixed or re.fullmatch(CURRENCY, numbers.unit))


def parse_with(cells: Cells, marks: str) -> Numbers:
    """Parse a column with whichever of the decimal ``marks`` reads the most cells."""
    values = cells.values
    if pa.types.is_duration(values.type):
        return _without_infinities(values.to_numpy() / np.timedelta64(1, "D"), DAYS)
    if re.match("u?int|halffloat|float|double|decimal|bool|null", str(values.type)):
        floats = _to_array(values.cast("float64", safe=False))
        unit = TRUTH if pa.types.is_boolean(values.type) else ""
        return _without_infinities(floats, unit, cells.mark)
    if cells.is_text and (bare := _parse_bare(values, marks)):
        return bare
    codes, texts = cells.distinct
    found = _parse_bare(pa.chunked_array([texts], "large_string"), marks)
    found = found or _parse_each_text(texts, np.bincount(codes, minlength=len(texts)), marks)
    return replace(found, values=found.values[codes], words=found.words[codes])


def evident_mark(texts: Sequence[str]) -> str | None:
    """Return the decimal mark, if these are bare numbers that show it beyond doubt."""
    numbers = _parse_bare(pa.chunked_array([texts], "large_string"), ".,")
    return numbers.mark if numbers and (numbers.values % 1 > 0).any() else None


def _without_infinities(
    values: Floats, unit: str = "", mark: str | None = None, ambiguous: str | None = None
) -> Numbers:
    words = np.isinf(values)
    values = np.where(words, np.nan, values) if words.any() else values
    return Numbers(values, words, unit, mark, ambiguous)


def _parse_bare(texts: pa.ChunkedArray, marks: str) -> Numbers | None:
    """Cast a column at once, if it is bare numbers and gaps. Otherwise return None."""
    for mark in marks:
        if (floats := cast_text(_with_points(texts, mark), "float64")) is None:
            continue
        # One cell that shows the mark settles it, and the sample nearly always has one.
        parts = texts[:SAMPLE_ROWS], texts
        marked = (str(cell) for it in parts for cell in it.filter(pc.match_substring(it, mark)))
        marked = (text for text in marked if any(map(str.isdigit, text)))
        first = next(marked, None)
        if first and marks != mark and all(map(EITHER_MARK.fullmatch, chain([first], marked))):
            return _without_infinities(_to_array(floats), ambiguous=first)
        return _without_infinities(_to_array(floats), mark=first and mark)
    return None


def _to_array(floats: pa.ChunkedArray) -> Floats:
    """Return the chunks as one array, with at most one copy. Arrow's own would be read-only."""
    parts = [part.to_numpy(zero_copy_only=False) for part in floats.chunks]
    return parts[0] if len(parts) == 1 else np.concatenate([[], *parts])


def _with_points(texts: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    """For a decimal comma, replace ',' by '.', and '.' by '!' so that a point fails to parse.

    It translates the bytes, since Arrow's own replace is ten times slower.
    """
    if mark == ".":
        return texts
    table, parts = bytes.maketrans(b",.", b".!"), []
    for part in texts.chunks:
        *places, letters = part.buffers()
        buffers = [*places, pa.py_buffer(bytes(letters or b"").translate(table))]
        parts.append(pa.Array.from_buffers(part.type, len(part), buffers, offset=part.offset))
    return pa.chunked_array(parts, texts.type)


def _parse_each_text(texts: list[str], counts: NDArray[np.intp], marks: str) -> Numbers:
    """Parse each distinct text with each mark, given how many cells hold it."""
    missing = is_missing(texts)
    if all(text.lower() in ("true", "false") for text in np.array(texts, object)[~missing]):
        truths = np.where(missing, np.nan, [text.lower() == "true" for text in texts])
        return Numbers(truths, np.zeros(len(texts), bool), TRUTH)
    if not any(
        math.isfinite(parse_cell(text, m)[0]) for text in texts[:SAMPLE_ROWS] for m in marks
    ):
        return Numbers(np.full(len(texts), np.nan), ~missing)
    parsed = {mark: [parse_cell(text, mark) for text in texts] for mark in marks}
    values = {mark: np.array([value for value, _ in parsed[mark]]) for mark in marks}
    first, last = np.isfinite(values[marks[0]]), np.isfinite(values[marks[-1]])
    mark = marks[0] if counts[first].sum() >= counts[last].sum() else marks[-1]
    differ = first & (values[marks[0]] != values[marks[-1]])
    settled = (first != last).any()  # Some cell is a number with only one of the marks.
    ambiguous = texts[differ.argmax()] if differ.any() and not settled else None

    # The column's unit is the commonest one. A currency may be left off in some cells.
    read = np.isfinite(values[mark])
    units = np.array([unit for _, unit in parsed[mark]])
    names, which = np.unique(units[read], return_inverse=True)
    common = names[np.argsort(-np.bincount(which, counts[read]), kind="stable")].tolist()
    currency = next((unit for unit in common if re.fullmatch(CURRENCY, unit)), "")
    unit = common[0] or currency
    fits = read & (np.isin(units, [*unit_spellings(unit)]) | ((units == "") & (unit == currency)))
    if unit == DAYS and any(re.fullmatch(r"\d+:\d\d:.*\d", text) for text in texts):
        # Beside 1:02:03, 59:30 is minutes and seconds, and 13:44 may be hours and minutes.
        fits &= [not re.fullmatch(r"\d+:\d\d", text) for text in texts]
    numbers, others = np.where(fits, values[mark], np.nan), int(counts[read & ~fits].sum())
    return Numbers(numbers, ~missing & ~fits, unit, mark if settled else None, ambiguous, others)
