"""Delimited text, whatever its encoding and separator. Tables and edge lists both come by here."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from charset_normalizer import from_bytes

from dagnorm.errors import DagnormError, notify
from dagnorm.tables.grid import MAX_CELLS, Grid, assemble, head_of
from dagnorm.tables.header import NumberedRow, fitness
from dagnorm.wording import argument

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class _QuoteError(DagnormError):
    pass


def read_delimited(grid: Grid, data: bytes, expected: Sequence[str]) -> Grid:
    data = _as_utf8(grid.file, data, grid.options.encoding)
    if told := re.match(rb'"?sep=([,;\t| ])"?[,;\t]*(?=[\r\n])', data, re.IGNORECASE):
        data = data[told.end() :]
    ways = [replace(grid, separator=it) for it in (told[1].decode() if told else ",;\t| ")]
    grid = max(ways, key=lambda way: _fitness(way, data, expected))

    def at_once(line: int, width: int) -> Sequence[Any] | None:
        if len(data) > MAX_CELLS:  # a cell takes a byte at least, and counting lines is slow
            grid.check_size(data.count(b"\n") - line, width)
        return _by_arrow(data, grid.separator, line, width)

    # The strict reader would take a space after a closing quote for a stray quote.
    strict = grid.separator == " " or b'"' not in data or not re.search(rb'" +[,;\t|\r\n]', data)
    try:
        return assemble(grid, _rows(grid, data, strict=strict), expected, at_once)
    except _QuoteError:
        if grid.separator != "\t":
            raise
    # Many writers of tab-separated text never quote, so a quote there is an ordinary character.
    return assemble(grid, _rows(grid, data, quoting=csv.QUOTE_NONE), expected)


def _as_utf8(file: str, data: bytes, encoding: str | None) -> bytes:
    remedy = f"Save it as CSV in UTF-8, or pass {argument('encoding', 'NAME')}."
    matches = () if encoding else from_bytes(data, threshold=1, cp_isolation=_ENCODINGS)
    # The library's ranking would take a lone minus sign in UTF-8 for three Windows letters.
    found = encoding or max((it.encoding for it in matches), key="utf_8".__eq__, default="utf-8")
    try:
        text = data if found == "utf_8" else data.decode(found).encode()
        if b"\0" in text or text.startswith(b"%PDF"):
            raise UnicodeError
    except (LookupError, UnicodeError):
        kind = encoding or "Unicode or Windows-1252"
        raise DagnormError(f"{file} is not {kind} text, or is damaged. {remedy}") from None
    if found == "cp1252" != encoding:
        notify(f"{file} is not UTF-8, and was read as Windows-1252. Does it look wrong? {remedy}")
    return text.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")  # the end mark of DOS


def _fitness(grid: Grid, data: bytes, expected: Sequence[str]) -> tuple[float, ...]:
    with suppress(_QuoteError):
        return fitness(head_of(_rows(grid, data)) or [(1, [])], expected, grid.separator == " ")
    return (0, -1)


def _by_arrow(data: bytes, separator: str | None, line: int, width: int) -> Sequence[Any] | None:
    """Split the rest at once, if each line is one full row and any quotes enclose whole cells."""
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{separator}]*)'
    if separator == " " or width == 1 or (b'"' in data and not _is_all(data, cell, separator)):
        return None
    names = list(map(str, range(width)))
    with suppress(pa.ArrowInvalid):
        return arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(column_names=names, skip_rows=line - 1, block_size=2**24),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ).columns
    return None


def _is_all(data: bytes, cell: str, separator: str | None) -> bool:
    return pc.match_substring_regex(data, rf"^(?:{cell}[\r\n{separator}])*{cell}$").as_py()


def _rows(grid: Grid, data: bytes, **dialect: Any) -> Iterator[NumberedRow]:
    """Yield any text's rows. Spaces part cells as a run does, and tabs count among them."""
    separator, line = grid.separator or ",", 1
    lines: Iterator[str] = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    if separator == " ":
        lines = (text.replace("\t", " ").strip() + "\n" for text in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
    try:
        for cells in reader:
            if reader.line_num > line and "strict" in dialect and _swallows(cells, separator):
                raise csv.Error("its quotes enclose whole rows")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"{grid.place(line)} has a stray or unclosed quote, or an overlong cell ({error}). "
            'Close the quote; inside quotes, write one as "".'
        ) from None


def _swallows(cells: list[str], separator: str) -> bool:
    """A stray quote makes one valid cell of all the rows up to the next, or to the end."""
    counts = {line.count(separator) for line in separator.join(cells).splitlines()}
    return len(counts) == 1 and min(counts) >= max(len(cells) - 1, 1)
