"""From a file to a grid. The contents tell the format, since files are often misnamed."""

from __future__ import annotations

import io
import os
import re
import sys
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
from xopen import xopen

from dagnorm._common.errors import DagnormError, first_line, import_extra, notify, suggestion
from dagnorm._common.wording import argument, quote_list
from dagnorm.io.disk import PathLike, existing_file
from dagnorm.io.tables.cells import fold
from dagnorm.io.tables.delimited import read_delimited
from dagnorm.io.tables.grid import HEAD_ROWS, MAX_COLUMNS, Grid, assemble, first_rows
from dagnorm.io.tables.header import NumberedRow, find_header
from dagnorm.io.tables.numbers import EITHER_MARK
from dagnorm.io.tables.options import Options

MAX_BYTES = 2**30

_ZIP_START, _XLS_START = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_TAR_MARK = slice(257, 265)  # where a tar archive names its format
_NO_TABLE = re.compile(r"/$|(?:^|/)\.")  # an archive's folders and hidden files


def open_grid(
    path: PathLike,
    expected: Sequence[str],
    options: Options,
    what: str = "table",
    max_columns: int = MAX_COLUMNS,
) -> Grid:
    """Return the table in a file, or on standard input for ``-``, that has the expected names."""
    piped = os.fspath(path) == "-"
    grid = Grid("Standard input" if piped else str(path), options, max_columns)
    # A named pipe or a device has no size to check, and is read like standard input.
    if not piped and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)):
        path = existing_file(path, what, max_bytes=MAX_BYTES)
    with (
        _explaining_damage(grid, what),
        nullcontext(sys.stdin.buffer) if piped else open(path, "rb") as file,
    ):
        data = _read_limited(grid, file)
        with xopen(io.BytesIO(data), "rb", threads=0) as unpacked:
            data = _read_limited(grid, unpacked)
        if data.startswith(_ZIP_START):
            data = _unzip(grid, data)
    if data[_TAR_MARK] in (tarfile.POSIX_MAGIC, tarfile.GNU_MAGIC):
        raise DagnormError(f"{grid.file} is a tar archive. Unpack it, and name the table.")
    is_workbook = data.startswith((_ZIP_START, _XLS_START))
    is_parquet = data.startswith(b"PAR1") and b"\0" in data  # a text may start with PAR1 too
    if options.sheet is not None and not is_workbook:
        raise DagnormError(f"{grid.file} is not a workbook. Drop {argument('sheet')}.")
    if options.encoding is not None and (is_workbook or is_parquet):
        raise DagnormError(f"{grid.file} is not a text file. Drop {argument('encoding')}.")
    if options.header is not None and is_parquet and what == "table":
        raise DagnormError(
            f"{grid.file} names its columns. Drop {argument('header', options.header)}."
        )
    if is_workbook:
        with _explaining_damage(grid, "workbook"):
            return _read_workbook(replace(grid, source="workbook"), data, expected)
    if is_parquet:
        with _explaining_damage(grid, "Parquet file"):
            return _read_parquet(replace(grid, source="parquet"), data)
    return read_delimited(grid, data, expected)


@contextmanager
def _explaining_damage(grid: Grid, what: str) -> Iterator[None]:
    try:
        yield
    except (DagnormError, Warning, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # damage makes these libraries raise anything, even a panic
        raise DagnormError(
            f"{grid.file} is not a whole {what}, or is past the limit of its reader "
            f"({first_line(error)}). Save it again, or as an unpacked CSV."
        ) from None


def _read_limited(grid: Grid, file: IO[bytes]) -> bytes:
    data = file.read(MAX_BYTES + 1)
    _check_bytes(grid, len(data))
    return data


def _check_bytes(grid: Grid, size: int) -> None:
    if size > MAX_BYTES:
        raise DagnormError(
            f"{grid.file} unpacks to more than the limit of 1 GiB. Use a part of it."
        )


def _unzip(grid: Grid, data: bytes) -> bytes:
    """Return the one file in a zip archive. A workbook is an archive too, and stays as it is."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
        return data
    names = [name for name in archive.namelist() if not _NO_TABLE.search(name)]
    if len(names) != 1:
        raise DagnormError(
            f"{grid.file} is a zip archive of {len(names)} files. Unpack it, and name the table."
        )
    with archive.open(names[0]) as member:
        return _read_limited(grid, member)


def _read_parquet(grid: Grid, data: bytes) -> Grid:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(pa.BufferReader(data))
    metadata = file.metadata
    grid.check_size(metadata.num_rows, metadata.num_columns)
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    fixed = sum(metadata.schema.column(j).length for j in range(metadata.num_columns))
    _check_bytes(grid, max(sum(it.total_byte_size for it in groups), fixed * metadata.num_rows))
    fields = [field for field in file.schema_arrow if not field.name.startswith("__index_")]
    if nested := [field.name for field in fields if pa.types.is_nested(field.type)]:
        notify(f"{grid.file}: left out {quote_list(nested)}, whose cells are lists or records.")
    fields = [field for field in fields if field.name not in nested]

    # A text that the file stores once must stay one text, or a small file could fill the memory.
    chunks = [group.column(j) for group in groups for j in range(metadata.num_columns)]
    shared = {it.path_in_schema for it in chunks if it.has_dictionary_page}
    shared -= {it.path_in_schema for it in chunks if "DELTA" in str(it.encodings)}
    file = ParquetFile(pa.BufferReader(data), metadata=metadata, read_dictionary=sorted(shared))
    table = file.read([field.name for field in fields])
    table.validate(full=True)
    return replace(
        grid,
        names=[name.strip() for name in table.column_names],
        columns=list(map(_simplify_type, table.columns)),
        lines=np.arange(1, table.num_rows + 1),
        categorical={field.name.strip() for field in fields if pa.types.is_dictionary(field.type)},
    )


def _simplify_type(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Leave numbers, times and text as they are, and write any other type as text."""
    if pa.types.is_dictionary(cells.type):
        coded = cells.combine_chunks()
        levels = _simplify_type(pa.chunked_array([coded.dictionary])).combine_chunks()
        return pa.chunked_array([pa.DictionaryArray.from_arrays(coded.indices, levels)])
    if any(word in str(cells.type) for word in ("null", "view", "binary", "extension")):
        texts = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        return pa.chunked_array([texts], "large_string")
    return cells


def _read_workbook(grid: Grid, data: bytes, expected: Sequence[str]) -> Grid:
    calamine = import_extra("python_calamine", extra="tables", feature="Reading a workbook")
    members = zipfile.ZipFile(io.BytesIO(data)).infolist() if data.startswith(b"PK") else []
    _check_bytes(grid, sum(member.file_size for member in members))
    is_ods = any(member.filename == "mimetype" for member in members)  # its merges cannot be read
    book = calamine.load_workbook(io.BytesIO(data))
    load_sheet = partial(book.get_sheet_by_name, load_merged_cells=not is_ods)
    sheets = [it for it in book.sheets_metadata if it.typ == calamine.SheetTypeEnum.WorkSheet]
    titles, name = [sheet.name for sheet in sheets], grid.options.sheet

    def sheet_score(sheet: Any) -> tuple[int, bool, bool]:
        head = first_rows(_sheet_rows(grid, load_sheet(sheet.name), HEAD_ROWS)) or [(1, [])]
        at, matches = find_header(head, expected)
        is_table = len(head) > at + 1 and len(head[at][1]) > 1
        return matches, sheet.visible == calamine.SheetVisibleEnum.Visible, is_table

    if name is not None and fold(name) not in map(fold, titles):
        hint = suggestion(name, titles)
        raise DagnormError(f"{grid.file} has no sheet {name!r}.{hint} It has {quote_list(titles)}.")
    title = next(title for title in titles if name is None or fold(title) == fold(name))
    if name is None and len(titles) > 1:
        title, other = max(sheets, key=sheet_score).name, f"{argument('sheet')} picks another"
        notify(f"{grid.file}: read the sheet {title!r} of {quote_list(titles)}; {other}.")
    return assemble(grid, _sheet_rows(grid, load_sheet(title)), expected)


def _sheet_rows(grid: Grid, sheet: Any, most: int | None = None) -> Iterator[NumberedRow]:
    """Return a sheet's rows as text. A cell that is merged downward fills its rows."""
    grid.check_size(*(1 + last for last in sheet.end or (0, 0)))
    rows = sheet.to_python(skip_empty_area=False, nrows=most)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if rows and left == right < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return ((number, list(map(_cell_text, row))) for number, row in enumerate(rows, 1))


def _cell_text(value: object) -> str:
    """Write a cell as text. 1.234 becomes 1.2340, so that it cannot be read as 1,234."""
    if not isinstance(value, float):
        return str(value)
    text = repr(value).removesuffix(".0")
    return f"{text}0" if EITHER_MARK.fullmatch(text) else text
