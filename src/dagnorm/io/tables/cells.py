"""One column's cells before they are read, whether they come from a file or from a data frame."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dagnorm._common.arrays import Mask
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument, quote_text
from dagnorm.io.tables.options import Options
from dagnorm.io.tables.schema import Kind

Source = Literal["text", "workbook", "parquet", "frame"]

MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", *"?.-–—"}
"""How people and programs write a missing number or date, in lower case."""

SAMPLE_ROWS = 1000
"""The first rows of a column, on which a format is tried before the whole column is read."""

USUAL_GAPS = "", "NA", "NaN", "nan"
_ANY_GAP = pa.array(sorted({"NaN", *MISSING, *map(str.upper, MISSING), *map(str.title, MISSING)}))
_LONGEST_GAP = max(map(len, MISSING))
_INVISIBLE = str.maketrans("\u00a0\u2007\u2009\u202f", "    ", "\u200b\u200e\u200f\ufeff")
_ARGUMENTS = {"number": "numeric", "category": "categorical", "date": "dates"}


@dataclass(frozen=True, eq=False)
class Cells:
    """A column as an Arrow array, with what a message about it needs.

    Attributes:
        where: Names a row's place, such as ``houses.csv, line 5``.
        declared: The kind that the column's type stands for, which is then not judged.
        can_override: Whether the user has a way to say what kind of column this is.
        chosen_as_text: Whether the user could have stored numbers and chose text, as in a frame.
        marks_elsewhere: Returns the decimal marks that the file's other columns show.
        mark, as_text: If the text was made floats as the file was split, its decimal mark, and a
            way to get the text back.
    """

    name: str
    values: pa.ChunkedArray
    source: Source
    where: Callable[[int], str]
    options: Options
    declared: Kind | None = None
    can_override: bool = False
    chosen_as_text: bool = False
    separator: str | None = None
    marks_elsewhere: Callable[[], set[str]] = set
    mark: str | None = None
    as_text: Callable[[], pa.ChunkedArray] | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return self.values.type in (pa.string(), pa.large_string())

    @cached_property
    def distinct(self) -> tuple[NDArray[np.int32], list[str]]:
        """Each cell's position among the column's distinct texts, and those texts."""
        codes, texts = self.verbatim()
        return codes, texts if self.source == "frame" else [tidy(text) for text in texts]

    def verbatim(self) -> tuple[NDArray[np.int32], list[str]]:
        """Return what `distinct` does, with the spaces left in. A missing cell is empty text."""
        values = self.as_text() if self.as_text else self.values
        coded = values.combine_chunks().dictionary_encode()
        texts = coded.dictionary.cast("large_string").fill_null("").to_pylist()
        if pa.types.is_floating(coded.dictionary.type):
            texts = ["" if text == "nan" else text for text in texts]
        if coded.null_count:
            return coded.indices.cast("int32").fill_null(len(texts)).to_numpy(), [*texts, ""]
        return coded.indices.to_numpy(), texts

    def texts(self, *, verbatim: bool = False) -> list[str]:
        codes, texts = self.verbatim() if verbatim else self.distinct
        return np.array(texts, object)[codes].tolist()

    def top(self, rows: int) -> Cells:
        """Return the first rows. A dictionary keeps only the texts that they use."""
        values = self.values[:rows]
        if pa.types.is_dictionary(values.type):
            coded = values.combine_chunks()
            used = coded.indices.dictionary_encode()
            texts = coded.dictionary.take(used.dictionary)
            values = pa.chunked_array([pa.DictionaryArray.from_arrays(used.indices, texts)])
        return replace(self, values=values, as_text=None)

    def at(self, marked: Mask, column: str = "") -> str:
        """Start a message about the first marked cell: ``t.csv, line 5: 'big' in 'size'``."""
        row = int(marked.argmax())
        value = self.values[row].as_py()
        cell = quote_text("" if value is None else value)
        return f"{self.where(row)}: {cell} in {column}{quote_text(self.name)}"

    def refusal(self, wrong: Mask, problem: str, column: str = "") -> DagnormError:
        """Return an error that names the first ``wrong`` cell, followed by the ``problem``."""
        return DagnormError(f"{self.at(wrong, column)} {problem}")

    def remedy(self, for_a_file: str, for_a_frame: str) -> str:
        return for_a_frame if self.source == "frame" else for_a_file

    def override_hint(self, kind: Kind) -> str:
        """Return a sentence on how to have the column read as ``kind``, if the user can."""
        if not self.can_override:
            return ""
        wanted = {"number": "numbers", "category": "categories", "date": "dates"}[kind]
        call = {"number": "pd.to_numeric", "category": '.astype("category")'}.get(kind)
        how = self.remedy(f"pass {argument(_ARGUMENTS[kind], [self.name])}", f"use {call}")
        return f" For {wanted}, {how}."

    def note_gaps(self, gaps: Mask, what: str) -> None:
        """Give notice of missing cells that were written in an unusual way."""
        rows = np.flatnonzero(gaps)
        if pa.types.is_primitive(self.values.type) or not len(rows):
            return
        codes, texts = replace(self, values=self.values.take(rows)).top(len(rows)).distinct
        unusual = np.array([text not in USUAL_GAPS for text in texts])[codes]
        if unusual.any():
            first = unusual.argmax()
            notify(
                f"{self.where(rows[first])}: read {quote_text(texts[codes[first]])} in "
                f"{quote_text(self.name)} as a missing {what} ({unusual.sum():,} in all)."
            )


def is_missing(texts: list[str]) -> Mask:
    return np.array([text.strip().lower() in MISSING for text in texts], bool)


def cast_text(values: pa.ChunkedArray, to: pa.DataType | str) -> pa.ChunkedArray | None:
    """Cast a column of text at once, with its gaps as nulls. Return None if a cell does not fit."""

    def cast(part: pa.ChunkedArray) -> pa.ChunkedArray:
        may_have_gaps = (pc.min(pc.binary_length(part)).as_py() or 0) <= _LONGEST_GAP
        if may_have_gaps and pc.any(gaps := pc.is_in(part, _ANY_GAP)).as_py():
            part = pc.if_else(gaps, None, part)
        return part.cast(to)

    try:
        sample = cast(values[:SAMPLE_ROWS])  # Arrow is slow to fail on a whole column
        return sample if len(values) <= SAMPLE_ROWS else cast(values)
    except pa.ArrowInvalid:
        return None


def tidy(text: str) -> str:
    """Remove the differences that no reader can see, such as outer or no-break spaces."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_INVISIBLE)
    return text.strip()


def fold(name: str) -> str:
    """Return what is left of a name without its case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
