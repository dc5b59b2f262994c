"""Categories and classes: their text, and which known one a new cell means."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.errors import notify
from dagnorm._common.wording import quote_list, quote_text
from dagnorm.io.tables.cells import MISSING, Cells, Source, fold, is_missing
from dagnorm.io.tables.schema import Field

PADDED = re.compile(r"0\d+")
"""A code whose leading zero a number would lose."""

_TRUTH = {"true": "1", "false": "0"}
_NO_CLASS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?"}
_MOST_COMPARED = 1000  # levels, in the search for those that are spelled nearly alike


class Spelled(NamedTuple):
    """A column of categories, as each row's position among ``spellings``. None is a missing one."""

    codes: NDArray[np.signedinteger]
    spellings: list[str | None]


def spelling(level: Any) -> str | None:
    """Name a category by its text. 3 and 3.0 agree, as one missing cell turns ints to floats."""
    if type(level) is str:
        return level
    if level is None or pd.isna(level) is True:
        return None
    if isinstance(level, float | np.floating) and float(level).is_integer():
        return str(int(level))
    return str(level)


def factorize_spellings(column: pd.Series) -> Spelled:
    """Return each row's position among a column's spellings, and those, which end with None."""
    codes, levels = pd.factorize(column)
    return Spelled(np.where(codes < 0, len(levels), codes), [*map(spelling, levels), None])


def read_categories(cells: Cells, expected: Field, *, labels: bool = False) -> pd.Categorical:
    """Return a column as categories, spelled as the known ones are where it means them."""
    codes, found = cells.distinct
    meant = meant_levels(found, expected, cells.name, cells.source, labels=labels)
    level_codes, levels = pd.factorize(np.array(meant, object), sort=True)
    if all(level is None for level in expected.levels) and len(levels) <= _MOST_COMPARED:
        _note_similar_levels(cells.name, levels)
    column = pd.Categorical.from_codes(level_codes[codes], pd.Index(levels), validate=False)
    return column.remove_unused_categories() if cells.declared else column


def meant_levels(
    found: list[str], expected: Field, name: str, source: Source, *, labels: bool = False
) -> list[str | None]:
    """Return the category that each of a column's distinct texts means, or None if missing."""
    if expected.known_texts.issuperset(found):
        return list(found)
    known = [level for level in expected.levels if level is not None]
    if labels:
        gaps = _missing_labels(found, known, source)
    else:
        gaps = _missing_categories(found, expected, source)
    texts = [None if text in gaps else text for text in found]
    strict = source == "frame" and not expected.lenient
    meant: dict[Any, str] = match_spellings(texts, known, canonical if strict else loose_key)
    # A frame's column may only have changed its dtype, as from 1 to True. That needs no notice.
    retyped = source == "frame" and all(canonical(a) == canonical(b) for a, b in meant.items())
    if meant and not retyped:
        written, read = quote_list([*meant]), quote_list([*meant.values()])
        notify(f"In {quote_text(name)}, {written} read as {read}.")
    markers = [level for level in known if level in _NO_CLASS or level == "None"]
    if expected.lenient and not labels and None not in expected.levels and len(markers) == 1:
        meant[None] = markers[0]  # pandas reads such text as missing, where we kept it
    return [meant.get(text, text) for text in texts]


def match_spellings(
    texts: Iterable[str | None], known: Iterable[str], key: Callable[[str], str]
) -> dict[str, str]:
    """Map each text that is not known to the one known text with the same ``key``, if any.

    A code may have lost its leading zeros on the way, but ``01`` and ``001`` are two codes.
    """
    levels = set(known)
    new = [text for text in texts if text and text not in levels] if levels else []
    alike = _group_by(levels if new else (), key)
    found = {text: same[0] for text in new if len(same := alike.get(key(text), [])) == 1}
    return {
        text: level
        for text, level in found.items()
        if not all(map(PADDED.fullmatch, (text, level)))
    }


def canonical(text: str) -> str:
    """Return one text for a value in any type: ``True``, ``1.0`` and ``b'1'`` all give ``1``."""
    if whole := re.fullmatch(r"(-?)0*(\d+?)(?:\.0*)?", text):
        return whole[1] + whole[2]
    if re.fullmatch(r"-?\d{1,30}\.\d+", text):
        single = np.float32(text)  # 0.1 as a float32 is 0.10000000149011612 as a float64
        return str(single if float(single) == float(text) else float(text))
    return _TRUTH.get(text.lower()) or re.sub(r"^b'(.*)'$| 00:00:00$", r"\1", text)


def loose_key(text: str) -> str:
    """Return the `canonical` text, whatever its case, spacing, last full stop or decimal mark."""
    return canonical(re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", fold(text).rstrip(".") or text))


def _missing_categories(texts: list[str], expected: Field, source: Source) -> set[str]:
    """Return the texts that are a missing category. ``NA`` and ``None`` may be real ones."""
    if not expected.lenient:
        return {""} - set(expected.levels if source == "frame" else ())
    unknown = _NO_CLASS if expected.levels else set()
    blank = {text for text in texts if not text.strip()}
    return (blank | unknown) - set(expected.levels)


def _missing_labels(texts: list[str], known: list[str], source: Source) -> set[str]:
    """Return the texts that mean that a row has no class.

    Among numbers and truth values, any marker does. Among words in a file ``NA`` and its like do,
    unless the classes are codes such as ``EU``. A frame has its own way to say missing.
    """
    others = [*known, *(it for it, gap in zip(texts, is_missing(texts), strict=True) if not gap)]
    markers = set(_NO_CLASS if source in ("text", "workbook") else ())
    if any(re.fullmatch("(?!NO|OK)[A-Z]{2}", text) for text in others):
        markers.discard("NA")
    if all(re.fullmatch(r"-?[\d.]+", canonical(text)) for text in others):
        markers = {text for text in texts if text.lower() in MISSING and text != "None"}
    return (markers | {text for text in texts if not text.strip()}) - set(known)


def _group_by(texts: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(key(text), []).append(text)
    return groups


def _note_similar_levels(name: str, levels: Iterable[str]) -> None:
    if similar := next((it for it in _group_by(levels, loose_key).values() if len(it) > 1), None):
        notify(
            f"In {quote_text(name)}, {quote_list(similar)} are different categories. "
            "Check the spelling."
        )
