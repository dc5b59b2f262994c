"""From a file to a grid. The contents tell the format, for files are often misnamed."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dagnorm.errors import DagnormError, first_line, import_extra, notify, suggestion
from dagnorm.files.disk import PathLike, existing_file
from dagnorm.tables.delimited import read_delimited
from dagnorm.tables.grid import Grid, Options, assemble, head_of
from dagnorm.tables.header import NumberedRow, find_header, fold
from dagnorm.tables.numbers import EITHER_WAY
from dagnorm.wording import argument, listed

MAX_BYTES = 2**30

_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh9": bz2, b"\xfd7zXZ": lzma}
_FAILED = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*t="e"[^>]*>(?:<f\b.*?)?<v>([^<]*)')
_UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f\b(?:[^>]*/>|[^<]*</f>)(?!<v>[^<])')


def open_grid(
    path: PathLike, expected: Sequence[str], options: Options, what: str = "table"
) -> Grid:
    """Return the table in a file, or on standard input for ``-``, that has the expected names."""
    piped = os.fspath(path) == "-"
    grid = Grid("Standard input" if piped else str(path), options)
    if not piped and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)):
        path = existing_file(path, what, max_bytes=MAX_BYTES)
    with (
        _reading(grid, what),
        nullcontext(sys.stdin.buffer) if piped else open(path, "rb") as stream,
    ):
        data = stream.read(MAX_BYTES + 1)
        for module in (module for magic, module in _PACKED.items() if data.startswith(magic)):
            data = module.open(io.BytesIO(data)).read(MAX_BYTES + 1)
    _check_bytes(grid, len(data))
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        with _reading(grid, "workbook"):
            return _workbook(grid, data, expected)
    if options.sheet is not None:
        raise DagnormError(f"{grid.file} is not a workbook. Drop {argument('sheet')}.")
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data):
        with _reading(grid, "Parquet file"):
            return _parquet(grid, data)
    return read_delimited(grid, data, expected)


@contextmanager
def _reading(grid: Grid, what: str) -> Iterator[None]:
    try:
        yield
    except (DagnormError, Warning, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # damage makes these libraries raise anything, even a panic
        raise DagnormError(
            f"{grid.file} is not a whole {what} ({first_line(error)}). "
            "Save it again, or as an unpacked CSV."
        ) from None


def _check_bytes(grid: Grid, size: int) -> None:
    if size > MAX_BYTES:
        raise DagnormError(
            f"{grid.file} unpacks to more than the limit of 1 GiB. Use a part of it."
        )


def _parquet(grid: Grid, data: bytes) -> Grid:
    from pyarrow.parquet import ParquetFile

    about = (file := ParquetFile(pa.BufferReader(data))).metadata
    grid.check_size(about.num_rows, about.num_columns)
    _check_bytes(grid, sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups)))
    table = file.read([name for name in file.schema_arrow.names if not name.startswith("__index_")])
    table.validate(full=True)
    columns = list(map(_simple, table.columns))
    names = [name.strip() for name in table.column_names]
    return replace(grid, names=names, columns=columns, lines=np.arange(1, table.num_rows + 1))


def _simple(cells: Any) -> Any:
    """Leave numbers, dates, categories and text. A duration is in days, as in a frame."""
    if pa.types.is_duration(cells.type):
        return pa.chunked_array([cells.to_numpy() / np.timedelta64(1, "D")])
    if re.search("null|view|list|binary|struct|map|extension", str(cells.type)):
        texts = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        return pa.chunked_array([texts], "large_string")
    return cells


def _workbook(grid: Grid, data: bytes, expected: Sequence[str]) -> Grid:
    calamine = import_extra("python_calamine", extra="tables", feature="Reading a workbook")
    parts = {}
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        _check_bytes(grid, sum(member.file_size for member in archive.infolist()))
        parts = {name: archive.read(name) for name in archive.namelist() if "worksheets/s" in name}
    for xml in parts.values():  # calamine fills the whole rectangle, out to any stray cell
        far = re.findall(rb'<c r="([A-Z]{2,3})\d+"[^>]*[^/]>', xml)
        last = re.match(rb'<row r="(\d+)', xml[xml.rfind(b"<row ", 0, xml.rfind(b"</c>")) :])
        grid.check_size(int(last[1]) if last else 0, max(map(_column, {*far, b"A"})))
    book = calamine.load_workbook(io.BytesIO(data))
    titles, name = book.sheet_names, grid.options.sheet

    def merit(index: int) -> tuple[int, bool, bool]:
        head = head_of(_sheet_rows(book.get_sheet_by_index(index), b"")) or [(1, [])]
        at, matches = find_header(head, expected)
        visible = book.sheets_metadata[index].visible == calamine.SheetVisibleEnum.Visible
        return matches, visible, len(head) > at + 1 and len(head[at][1]) > 1

    if name is not None and fold(name) not in map(fold, titles):
        hint = suggestion(name, titles)
        raise DagnormError(f"{grid.file} has no sheet {name!r}.{hint} It has {listed(titles)}.")
    index = 0 if name is None else list(map(fold, titles)).index(fold(name))
    if name is None and len(titles) > 1:
        index, other = max(range(len(titles)), key=merit), f"{argument('sheet')} picks another"
        notify(f"{grid.file}: read the sheet {titles[index]!r} of {listed(titles)}; {other}.")
    xml = parts.get(f"xl/worksheets/sheet{index + 1}.xml", b"")
    if formula := _UNCOMPUTED.search(xml):
        raise DagnormError(
            f"{grid.file}: the formula in cell {formula[1].decode()} has no saved value. Open the "
            "workbook in a spreadsheet program and save it again."
        )
    return assemble(grid, _sheet_rows(book.get_sheet_by_index(index), xml), expected)


def _sheet_rows(sheet: Any, xml: bytes) -> Iterator[NumberedRow]:
    """Calamine leaves blank both a failed formula and the rest of a cell merged downward."""
    rows = sheet.to_python(skip_empty_area=False)
    for letters, number, error in _FAILED.findall(xml):
        rows[int(number) - 1][_column(letters) - 1] = error.decode()
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left == right < len(rows[0]) else ():
            row[left] = rows[top][left]
    return ((number, list(map(_cell_text, row))) for number, row in enumerate(rows, 1))


def _column(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))


def _cell_text(value: object) -> str:
    text = repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return text + "0" * bool(isinstance(value, float) and EITHER_WAY.fullmatch(text))  # no doubt
