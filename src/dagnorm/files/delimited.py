"""Delimited text, whatever its encoding and separator. Tables and edge lists both come by here."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TextIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dagnorm.errors import DagnormError, notify
from dagnorm.files.grid import HEAD, TEXT, Block, Cells, Grid, Row, assemble, find_header

MAX_BYTES = 2**30

_BLOCK_BYTES = 2**17
_SHORT_CELL = 128
_SEPARATORS = ",;\t| "
_MARKS = {  # UTF-32 first, since its little-endian mark begins with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WINDOWS = {0xDC00 + b: bytes([b]).decode("cp1252", "surrogateescape") for b in range(128, 256)}
_OTHER_FORMATS = {
    b"\x1f\x8b": "is compressed. Unpack it first.",
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save it as CSV.",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file. Save it as CSV or xlsx.",
    b"%PDF": "is a PDF. Export the table as CSV.",
}


class _QuoteError(DagnormError):
    pass


def read_delimited(file: str, data: bytes, expected: Sequence[str], encoding: str | None) -> Grid:
    """Return the table in a file's bytes, whose header should have the ``expected`` names."""
    data = _as_utf8(file, data, encoding)
    if told := re.match(rb'"?sep=([,;\t| ])"?[,;\t]*(?=[\r\n])', data, re.IGNORECASE):
        separator, data = told[1].decode(), data[told.end() :]
    else:
        separator = max(_SEPARATORS, key=lambda s: _fit(file, data, s, expected))
    if separator != " " and b'" ' in data:
        data = re.sub(rb'" +(?=[%b\r\n]|\Z)' % re.escape(separator.encode()), b'"', data)
    try:
        return assemble(file, _body(file, data, separator, csv.QUOTE_MINIMAL), expected, separator)
    except _QuoteError:
        if separator != "\t":
            raise
    # Many writers of tab-separated text never quote, so a quote there is an ordinary character.
    return assemble(file, _body(file, data, "\t", csv.QUOTE_NONE), expected, "\t")


def write_rows(stream: TextIO, rows: Iterable[Sequence[object]]) -> None:
    csv.writer(stream, lineterminator="\n").writerows(rows)


def _as_utf8(file: str, data: bytes, encoding: str | None) -> bytes:
    for magic, fault in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise DagnormError(f"{file} {fault}")
    encoding = encoding or _wide_encoding(data)
    if encoding or not data.isascii():
        data = _decode(file, data, encoding).removeprefix(codecs.BOM_UTF8)
    data = data.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    if b"\0" in data:  # fixed-width exports pad their cells with it
        data = re.sub(rb'(?<!\0)\0{1,255}(?=[,;\t|"\r\n]|\Z)', b"", data)
    if b"\0" in data or len(re.findall(rb"[\x01-\x08\x0e-\x19]", data[:4096])) > 40:
        raise DagnormError(f"{file} is not text, or is damaged. Save it again as CSV.")
    return data


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:200:2], data[1:200:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if 2 * zeros.count(0) > len(zeros) and 10 * others.count(0) < len(others):
            return encoding
    return None


def _decode(file: str, data: bytes, encoding: str | None) -> bytes:
    try:
        if encoding:
            return data.decode(encoding).encode()
        with suppress(UnicodeDecodeError):
            data.decode()
            return data
        # Byte by byte, so that one Windows character does not spoil a file that is otherwise UTF-8.
        data = data.decode(errors="surrogateescape").translate(_WINDOWS).encode()
    except LookupError:
        raise DagnormError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from None
    except UnicodeError:
        raise DagnormError(
            f"{file} is not {encoding or 'UTF-8 or Windows-1252'} text. Save it as CSV in UTF-8, "
            "or name its encoding with --encoding."
        ) from None
    notify(
        f"{file} is not UTF-8, and was read as Windows-1252. If its text looks wrong, name its "
        "encoding with --encoding."
    )
    return data


def _fit(file: str, data: bytes, separator: str, expected: Sequence[str]) -> tuple[float, ...]:
    """Score a separator: does it bring out the expected names, and rows as wide as the header?"""
    head: list[Row] = []
    with suppress(DagnormError):
        head.extend(islice(_rows(file, data, separator, strict=False), HEAD))
    if not head:
        return (0, 0, 0)
    at, matches = find_header(head, expected)
    width = len(head[at][1])
    fits = [len(cells) == width for _, cells in head[at:] if cells]
    share = sum(fits) / len(fits) if fits and (width > 1 or matches) else 0
    if separator == " " and share < 0.9:  # names and titles hold spaces too
        return (0, 0, 0)
    return (matches, share, separator != " " and width)


def _body(file: str, data: bytes, separator: str, quoting: int) -> Iterator[Row | Block]:
    """Yield the head as rows, and the rest in whole blocks wherever it is regular."""
    line = rows = start = 0
    while start < len(data):
        stop, quotes = start, 0
        while stop == start or (quotes % 2 and stop < len(data)):  # never cut inside quotes
            after = data.find(b"\n", stop + (1 if quotes else _BLOCK_BYTES)) + 1 or len(data)
            stop, quotes = after, quotes + data.count(b'"', stop, after)
        part, start = data[start:stop], stop
        if rows >= HEAD and (cells := _split_regular(part, separator, quoting)) is not None:
            yield Block(line + 1, cells)
            line += len(cells)
            continue
        for row in _rows(file, part, separator, line + 1, quoting=quoting):
            rows += 1
            yield row
        line += part.count(b"\n") + part.count(b"\r") - part.count(b"\r\n")


def _split_regular(part: bytes, separator: str, quoting: int) -> Cells | None:
    """Split lines of equally many short cells with array operations, or return None.

    The result is what `_rows` gives, several times sooner, as no cell becomes a Python object.
    """
    part = part.replace(b"\r\n", b"\n") if b"\r" in part else part
    if separator == " " or b"\r" in part or not part.endswith(b"\n"):
        return None
    text = np.frombuffer(part + bytes(_SHORT_CELL), np.uint8)
    breaks = text == ord("\n")
    ends = np.flatnonzero(breaks | (text == ord(separator)))
    width, extra = divmod(len(ends), np.count_nonzero(breaks))
    if extra or width < 2 or not breaks[ends[width - 1 :: width]].all():
        return None
    starts = np.append(0, ends[:-1] + 1)
    if b'"' in part:
        quoted = (text[starts] == ord('"')) & (text[ends - 1] == ord('"')) & (ends - starts > 1)
        if quoting == csv.QUOTE_NONE or 2 * np.count_nonzero(quoted) != part.count(b'"'):
            return None
        starts, ends = starts + quoted, ends - quoted
    lengths = ends - starts
    if (longest := max(1, lengths.max())) > _SHORT_CELL:
        return None
    letters = sliding_window_view(text, longest)[starts]
    letters *= np.tri(longest + 1, longest, -1, np.uint8).take(lengths, axis=0)
    cells = letters.view(f"S{longest}").ravel().astype(TEXT)
    signed = text.view(np.int8)  # what is not ASCII is then below a space, and may be one
    spaced = np.flatnonzero((np.minimum(signed[starts], signed[ends - 1]) <= 32) & (lengths > 0))
    cells[spaced] = np.strings.strip(cells[spaced])
    return cells.reshape(-1, width)


def _rows(
    file: str,
    data: bytes,
    separator: str,
    first: int = 1,
    *,
    strict: bool = True,
    quoting: Any = csv.QUOTE_MINIMAL,
) -> Iterator[Row]:
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    reader = csv.reader(
        text, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )
    line = first
    try:
        for cells in reader:
            following = first + reader.line_num
            if following > line + 1 and _swallows_rows(cells, separator):
                raise csv.Error("its quotes enclose whole rows")
            yield line, cells
            line = following
    except csv.Error as error:
        raise _QuoteError(
            f"{file}, line {line} has a stray or unclosed quote, or an overlong cell ({error}). "
            'Close the quote; inside quotes, write one as "".'
        ) from None


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Two stray quotes in one column make a valid cell of all the rows between them."""
    counts = {line.count(separator) for line in separator.join(cells).splitlines()}
    return len(cells) > 1 and counts == {len(cells) - 1}
