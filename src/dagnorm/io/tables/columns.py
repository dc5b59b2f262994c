"""Deciding whether a column holds numbers, categories or dates, and reading it as that."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import notify
from dagnorm._common.wording import quote_text
from dagnorm.io.tables.categories import PADDED, read_categories
from dagnorm.io.tables.cells import USUAL_GAPS, Cells
from dagnorm.io.tables.date_formats import are_date_stamps, look_like_dates, numeric_format
from dagnorm.io.tables.dates import read_dates
from dagnorm.io.tables.identifiers import is_mostly_distinct, is_recurring_id, name_words
from dagnorm.io.tables.number_formats import DAYS
from dagnorm.io.tables.numbers import TRUTH, Numbers, parse_numbers, parse_with, read_numbers
from dagnorm.io.tables.schema import Field, Kind

_FEW = 12  # distinct values, up to which a mix of numbers and words may be categories
_MOST_ANSWERS = 20  # to one question of a survey
_LONG_COLUMN, _TOP_ROWS = 5000, 2000  # A long column of text is judged by its first rows.
_TOO_LONG_FOR_A_FLOAT = 1e15
_DATE_WORD = "(?:date|datetime|timestamp|datum)"
_MENTIONS_A_DATE = re.compile(rf"\b{_DATE_WORD}\b")
_NAMES_A_DATE = re.compile(
    rf"(?:(?!(?:to|at|on|by|per|since|until) )\w+ )?{_DATE_WORD}(?: time)?|date of \w+"
)


def read_column(
    cells: Cells, expected: Field | None = None, *, labels: bool = False
) -> tuple[Any, Field]:
    """Return a column's values, and the record of how they were read.

    A column is read as ``expected`` says, and refused if it contradicts that. With nothing
    expected, its kind is judged from its cells. ``labels`` marks the column to be predicted.
    """
    numbers = None
    if expected is None:
        kind, numbers = _infer_kind(cells, labels)
        if labels and numbers is not None and numbers.unit == TRUTH:
            return pd.array(numbers.values, dtype="boolean"), Field(cells.name, "category")
        expected = Field(cells.name, kind)
    if not expected.used:
        return np.full(len(cells), np.nan), Field(cells.name, expected.kind, used=False)
    if expected.kind == "category":
        return read_categories(cells, expected, labels=labels), Field(cells.name, "category")
    if expected.kind == "date":
        return read_dates(cells, expected)
    return read_numbers(cells, numbers or parse_numbers(cells, expected.decimal), expected)


def is_free_text(cells: Cells) -> bool:
    """Recognise a long column of free text early, which spares parsing all of it."""
    texts = _first_texts(cells) if len(cells) > _LONG_COLUMN else []
    if len(texts) <= _TOP_ROWS / 2 or look_like_dates(texts):
        return False
    return 2 * len(cells.values.unique()) > len(cells)


def _first_texts(cells: Cells) -> list[str]:
    """Return the distinct texts of the first rows, unless a tenth or more are numbers."""
    top = cells.top(_TOP_ROWS)
    numbers = parse_with(top, ".,")
    mostly_words = numbers.words.sum() > 9 * np.isfinite(numbers.values).sum()
    return top.distinct[1] if mostly_words else []


def _infer_kind(cells: Cells, labels: bool) -> tuple[Kind, Numbers | None]:
    """Return a column's kind, and its parse as numbers if the judgement needed that."""
    if cells.declared:
        return cells.declared, None
    if pa.types.is_timestamp(cells.values.type) or pa.types.is_date(cells.values.type):
        return "date", None
    if len(cells) > _LONG_COLUMN and look_like_dates(
        _first_texts(cells)
    ):  # spares parsing it as numbers
        return "date", None
    numbers = parse_numbers(cells)
    if _are_ticked_answers(cells, numbers):
        return "category", None
    if numbers.words.any():
        if look_like_dates(cells.distinct[1]):
            return "date", None
        return _kind_of_mixed_column(cells, numbers), numbers
    if cells.source == "frame" and np.isnan(numbers.values).all():  # text that is all missing
        return "category", None
    if not numbers.unit and not labels and _are_numeric_dates(cells, numbers):
        return "date", None
    return "category" if _are_codes(cells, numbers, labels) else "number", numbers


def _are_ticked_answers(cells: Cells, numbers: Numbers) -> bool:
    """Whether cells such as ``1,3`` list a survey's answers. Ask if they may be decimals too."""
    if numbers.mark != "," and not numbers.words.any():
        return False
    if (numbers.values < 1).any() or (numbers.values > _MOST_ANSWERS + 1).any():
        return False
    texts = [text for text in cells.distinct[1] if text not in USUAL_GAPS]
    if not texts or not all(re.fullmatch(r"[1-9]\d?(?:, ?[1-9]\d?)*", text) for text in texts):
        return False
    lists = [list(map(int, text.split(","))) for text in texts]
    if any(len(set(ticks)) < len(ticks) or max(ticks) > _MOST_ANSWERS for ticks in lists):
        return False
    if numbers.words.any():  # such as 1,2,5
        return True
    # They are decimals if only one digit follows the comma, as in ratings by halves, if none
    # starts with answer 1, or if few of them recur.
    after_comma = {ticks[1] for ticks in lists if len(ticks) > 1}
    if len(after_comma) < 2 or min(lists)[0] > 1 or 2 * len(texts) > len(cells):
        return False
    if cells.options.decimal or not cells.can_override:
        return False
    raise cells.refusal(
        numbers.values % 1 > 0,
        "could be a decimal number, or a list of ticked answers."
        + cells.override_hint("number")
        + cells.override_hint("category"),
    )


def _are_numeric_dates(cells: Cells, numbers: Numbers) -> bool:
    """Whether a file's numbers are dates.

    Digits such as 20240131 show it themselves. A count of days or seconds looks like any amount,
    so it is a date only under a name such as ``sale_date``, and ``sales_to_date`` is asked about.
    """
    if cells.source == "frame":  # where a date is made one by its dtype
        return False
    name = name_words(cells.name)
    if not _MENTIONS_A_DATE.search(name):
        return are_date_stamps(numbers.values)
    if not (date_format := numeric_format(numbers.values)):
        return False
    if date_format.startswith("yyyy") or _NAMES_A_DATE.fullmatch(name):
        return True
    raise cells.refusal(
        ~np.isnan(numbers.values),
        f"could be an amount, or a date in {date_format}."
        + cells.override_hint("number")
        + cells.override_hint("date"),
    )


def _are_codes(cells: Cells, numbers: Numbers, labels: bool) -> bool:
    """Whether a column that parses as numbers holds names, and not amounts."""
    if not numbers.unit and (numbers.values[:200] % 1 > 0).any():
        return False
    known = numbers.values[~np.isnan(numbers.values)]
    if not len(known) or numbers.unit in (TRUTH, DAYS):
        return False
    if numbers.unit:
        return _are_grades(numbers, known)
    if known.min() >= _TOO_LONG_FOR_A_FLOAT and not pa.types.is_floating(cells.values.type):
        return all(map(str.isdecimal, filter(None, cells.distinct[1])))
    if not labels and is_recurring_id(cells.name, known):
        return True
    if not (cells.is_text or pa.types.is_dictionary(cells.values.type)):
        return False
    coded = pa.types.is_dictionary(cells.values.type)
    texts = pa.array(cells.distinct[1]) if coded else cells.values
    if any(map(PADDED.fullmatch, texts.filter(pc.starts_with(texts, "0")).unique().to_pylist())):
        return True
    if len(known) < len(cells) and not labels and pc.any(pc.equal(texts, "None")).as_py():
        return len(pd.unique(known)) <= _FEW  # Among a few counts, "None" is a level and no gap.
    if cells.chosen_as_text and all(not text or text.isdecimal() for text in cells.distinct[1]):
        # Amounts seldom recur. Codes of one length, such as postcodes, need recur only a little.
        one_length = len({len(text) for text in cells.distinct[1] if text}) == 1
        like_codes = one_length and len(texts) < 0.8 * len(known)
        if not like_codes and is_mostly_distinct(len(texts), len(known), len(cells)):
            return False
        if len(texts) > _FEW:
            _note_categories(cells, "is whole numbers held as text")
        return True
    return False


def _are_grades(numbers: Numbers, known: Floats) -> bool:
    """Whether the letters after a few numbers make labels, as in 4WD or 1A, and are no unit."""
    most = 2.0
    if numbers.unit.istitle():  # Units are seldom capitalised, so allow more distinct values.
        most = max(min(_FEW, len(known) / 2), most)
    return numbers.unit.isalpha() and numbers.unit != DAYS and len(pd.unique(known)) <= most


def _kind_of_mixed_column(cells: Cells, numbers: Numbers) -> Kind:
    """Decide between numbers and categories for a column that has both numbers and words.

    With only a few stray words it is numbers, so that reading it fails and names the first one.
    """
    known = numbers.values[~np.isnan(numbers.values)]
    count, words = len(known), int(numbers.words.sum())
    if not count or _are_grades(numbers, known):
        return "category"
    distinct_numbers = len(pd.unique(known))
    distinct_words = len(np.unique(cells.distinct[0][numbers.words]))
    many_names = distinct_words > _FEW and 10 * words > count
    few_classes = distinct_numbers <= _FEW and words >= min(count + 1, max(3, count / 50))
    mostly_words = words > count and distinct_words >= distinct_numbers
    if numbers.unit == DAYS and numbers.other_units == words:
        return "number"
    if not (many_names or few_classes or mostly_words):
        return "number"
    if count + numbers.other_units > words - numbers.other_units:
        example = quote_text(cells.values[int(numbers.words.argmax())].as_py())
        _note_categories(cells, f"is mostly numbers, but also holds {example}")
    return "category"


def _note_categories(cells: Cells, reason: str) -> None:
    remedy = cells.override_hint("number")
    notify(
        f"{quote_text(cells.name)} {reason}. It is read as categories, which have no order.{remedy}"
    )
