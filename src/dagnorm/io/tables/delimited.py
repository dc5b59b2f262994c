"""Delimited text, whatever its encoding and separator. Tables and edge lists both come by here."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from charset_normalizer import from_bytes

from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument
from dagnorm.io.tables.cells import USUAL_GAPS
from dagnorm.io.tables.grid import MAX_CELLS, EarlyFloats, Grid, Lines, assemble, first_rows
from dagnorm.io.tables.header import WORST_SCORE, NumberedRow, separator_score
from dagnorm.io.tables.numbers import evident_mark

_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_LARGE = 2**20  # From this many bytes on, Arrow converts numbers as it splits the rows.
_BLOCK_BYTES = 2**23


class _QuoteError(DagnormError):
    pass


def read_delimited(grid: Grid, data: bytes, expected: Sequence[str]) -> Grid:
    data = _as_utf8(grid.file, data, grid.options.encoding)
    # Excel takes the separator from a first line such as "sep=;".
    if declared := re.match(rb'"?sep=([,;\t| ])"?[,;\t]*(?=[\r\n])', data, re.IGNORECASE):
        data = data[declared.end() :]
    candidates = [
        replace(grid, separator=it) for it in (declared[1].decode() if declared else ",;\t| ")
    ]
    grid = max(candidates, key=lambda candidate: _separator_score(candidate, data, expected))

    # The strict reader would take a space after a closing quote for a stray quote.
    strict = grid.separator == " " or b'"' not in data or not re.search(rb'" +[,;\t|\r\n]', data)
    try:
        grid = assemble(
            grid, _rows(grid, data, strict=strict), expected, partial(_split_with_arrow, data)
        )
    except _QuoteError:
        if grid.separator != "\t":
            raise
        # Many writers of tab-separated text never quote, so there a quote is a plain character.
        grid = assemble(grid, _rows(grid, data, quoting=csv.QUOTE_NONE), expected)
    if grid.empty_lines and len(grid.names) > 1:  # ",," is a row, but a blank line is not
        lines = data.splitlines()
        grid = replace(grid, empty_lines=[n for n in grid.empty_lines if lines[n - 1].strip(b" ")])
    return grid


def _as_utf8(file: str, data: bytes, encoding: str | None) -> bytes:
    remedy = f"Save it as CSV in UTF-8, or pass {argument('encoding', 'NAME')}."
    found = encoding or _detect_encoding(data)
    try:
        text = data if found == "utf_8" and not encoding else data.decode(found).encode()
        if b"\0" in text or text.startswith(b"%PDF"):
            raise UnicodeError
    except (LookupError, UnicodeError):
        kind = encoding or "Unicode or Windows-1252"
        raise DagnormError(f"{file} is not {kind} text, or is damaged. {remedy}") from None
    if found == "cp1252" and encoding is None:
        notify(f"{file} is not UTF-8, and was read as Windows-1252. Does it look wrong? {remedy}")
    return text.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")  # the end mark of DOS


def _detect_encoding(data: bytes) -> str:
    """Valid UTF-8 is UTF-8, unless it has the zero bytes of UTF-16 or UTF-32."""
    with suppress(UnicodeError):
        if b"\0" not in data and (data.isascii() or data.decode()):
            return "utf_8"
    matches = from_bytes(data, threshold=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    return best.encoding if (best := matches.best()) else "utf-8"


def _separator_score(grid: Grid, data: bytes, expected: Sequence[str]) -> tuple[float, ...]:
    with suppress(_QuoteError):
        return separator_score(
            first_rows(_rows(grid, data)) or [(1, [])], expected, grid.separator == " "
        )
    return WORST_SCORE


def _split_with_arrow(data: bytes, grid: Grid, head: list[NumberedRow]) -> Grid | None:
    """Let Arrow split the rows, if each line is one full row and any quotes enclose whole cells.

    Columns that start as plain decimal numbers are converted on the way, which is much quicker.
    """
    first, width, separator = head[0][0], len(grid.names), grid.separator
    if len(data) > MAX_CELLS:  # a cell takes a byte at least, and counting lines is slow
        line_ends = data.count(b"\n")
        if b"\r" in data:
            line_ends += data.count(b"\r") - data.count(b"\r\n")
        grid.check_size(line_ends - first, width)
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{separator}]*)'
    simple = rf"^(?:{cell}[\r\n{separator}])*{cell}$"
    if separator == " " or width == 1:
        return None
    if b'"' in data and not pc.match_substring_regex(data, simple).as_py():
        return None

    def split(types: dict[int, pa.DataType], mark: str = ".") -> list[pa.ChunkedArray]:
        return arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(
                column_names=list(map(str, range(width))),
                skip_rows=first - 1,
                block_size=_BLOCK_BYTES,
            ),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(
                column_types={str(j): kind for j, kind in types.items()},
                include_columns=list(map(str, types)),
                null_values=USUAL_GAPS,
                decimal_point=mark,
            ),
        ).columns

    def as_text(name: str, lines: Lines) -> pa.ChunkedArray:
        return split({grid.names.index(name): pa.string()})[0].take(lines - first)

    rows = [cells for _, cells in head if len(cells) == width]
    marks = [evident_mark(texts) for texts in zip(*rows, strict=True)] if len(data) > _LARGE else []
    mark = grid.options.decimal or next(filter(None, marks), ".")
    # The first column stays text, so that a row of NA is not taken for an empty one.
    plain = {j for j, it in enumerate(marks) if it == mark and j and grid.names[j]}
    # If a later cell of those columns is no number, try again with every column as text.
    attempts = [plain, set()] if plain and len(set(grid.names)) == width else [set()]
    for numeric in attempts:
        with suppress(pa.ArrowInvalid):
            types = {j: pa.float64() if j in numeric else pa.string() for j in range(width)}
            columns = split(types, mark)
            lines = first + np.arange(len(columns[0]))
            return replace(
                grid, columns=columns, lines=lines, early_floats=EarlyFloats(mark, as_text)
            )
    return None


def _rows(grid: Grid, data: bytes, **dialect: Any) -> Iterator[NumberedRow]:
    """Yield the rows one by one. Where spaces part the cells, so does a run of spaces and tabs."""
    separator, line = grid.separator or ",", 1
    lines: Iterator[str] = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    if separator == " ":
        lines = (text.replace("\t", " ").strip() + "\n" for text in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
    try:
        for cells in reader:
            if (
                reader.line_num > line
                and "strict" in dialect
                and _holds_whole_rows(cells, separator)
            ):
                raise csv.Error("its quotes enclose whole rows")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"{grid.place(line)} has a stray or unclosed quote, or an overlong cell ({error}). "
            'Close the quote; inside quotes, write one as "".'
        ) from None


def _holds_whole_rows(cells: list[str], separator: str) -> bool:
    """Whether a cell holds whole rows, as it does from a stray quote up to the next quote."""
    counts = {line.count(separator) for line in separator.join(cells).splitlines()}
    return len(counts) == 1 and min(counts) >= max(len(cells) - 1, 1)
