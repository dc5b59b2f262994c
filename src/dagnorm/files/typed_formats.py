"""Parquet and xlsx, turned into the text that a CSV of the same table would hold."""

from __future__ import annotations

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np

from dagnorm.errors import DagnormError, first_line, import_extra, notify, suggestion
from dagnorm.files.grid import (
    HEAD,
    MAX_CELLS,
    TEXT,
    Cells,
    Grid,
    Row,
    assemble,
    check_size,
    find_header,
    fold,
    listed,
)
from dagnorm.files.numbers import EITHER_WAY

MAX_UNPACKED_BYTES = 2**30
_SHEET_ROWS = 2**20

_UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f\b(?:[^>]*/>|[^<]*</f>)(?!<v>[^<])')
_MERGED = re.compile(rb'<mergeCell ref="([A-Z]+)(\d+):\1(\d+)"')


def read_parquet(file: str, data: bytes) -> Grid:
    parquet = import_extra("pyarrow.parquet", extra="tables", feature="Reading Parquet")
    import pyarrow as pa

    with _reading(file, "Parquet file"):
        reader = parquet.ParquetFile(pa.BufferReader(data))
        groups = map(reader.metadata.row_group, range(reader.metadata.num_row_groups))
        check_size(file, reader.metadata.num_rows, reader.metadata.num_columns)
        _check_unpacked(file, sum(group.total_byte_size for group in groups))
        table = reader.read(use_threads=False)
        fields = [(j, f) for j, f in enumerate(table.schema) if not f.name.startswith("__index_")]
        return Grid(
            file,
            [field.name.strip() for _, field in fields],
            [_arrow_text(table.column(j)) for j, _ in fields],
            np.arange(1, table.num_rows + 1),
            categorical=frozenset(f.name for _, f in fields if pa.types.is_dictionary(f.type)),
        )


def read_workbook(file: str, data: bytes, expected: Sequence[str], name: str | None) -> Grid:
    openpyxl = import_extra("openpyxl", extra="tables", feature="Reading xlsx")
    with _reading(file, "xlsx workbook"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        _check_unpacked(file, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions that we do not read
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheet = _choose_sheet(file, book.worksheets, expected, name)
        xml = archive.read(sheet._worksheet_path)  # openpyxl's streaming reader hides what follows
        if formula := _UNCOMPUTED.search(xml):
            raise DagnormError(
                f"{file}: the formula in cell {formula[1].decode()} has no saved value. Open the "
                "workbook in a spreadsheet program and save it again."
            )
        merged = {
            (int(top), openpyxl.utils.column_index_from_string(letters.decode()) - 1): int(bottom)
            for letters, top, bottom in _MERGED.findall(xml)
        }
        rows = _sheet_rows(file, sheet)
        head = list(islice(rows, HEAD))
        width = max((len(cells) for _, cells in head), default=0)
        header = head[find_header(head, expected)[0]][0] if head else 0
        return assemble(file, _unmerged(chain(head, rows), merged, header, width), expected, None)


@contextmanager
def _reading(file: str, what: str) -> Iterator[None]:
    try:
        yield
    except (DagnormError, Warning):
        raise
    except Exception as error:  # a damaged file can make these libraries raise anything
        raise DagnormError(
            f"{file} is not a whole {what} ({first_line(error)}). Save it again, or as CSV."
        ) from None


def _check_unpacked(file: str, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise DagnormError(
            f"{file} unpacks to {size / 2**20:,.0f} MiB, past the limit of "
            f"{MAX_UNPACKED_BYTES / 2**20:,.0f} MiB. Use a part, or pass the data from Python."
        )


def _arrow_text(column: Any) -> Cells:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
    numeric = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    except pa.ArrowException:  # lists, records and raw bytes
        return np.array(["" if v is None else str(v) for v in column.to_pylist()], TEXT)
    if numeric:
        text = pc.replace_substring_regex(text, f"^{EITHER_WAY.pattern}$", r"\00")
    return np.array(text.fill_null("").to_numpy(), TEXT)


def _cell_text(value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = repr(value).removesuffix(".0")
    return f"{text}0" if EITHER_WAY.fullmatch(text) else text  # a stored number is never in doubt


def _choose_sheet(file: str, sheets: list[Any], expected: Sequence[str], name: str | None) -> Any:
    titles = [sheet.title for sheet in sheets]
    if name is not None:
        if fold(name) not in map(fold, titles):
            raise DagnormError(
                f"{file} has no sheet {name!r}.{suggestion(name, titles)} It has {listed(titles)}."
            )
        return sheets[list(map(fold, titles)).index(fold(name))]

    def merit(sheet: Any) -> tuple[int, bool, int]:
        head = list(islice(_sheet_rows(file, sheet), HEAD))
        at, matches = find_header(head, expected) if head else (0, 0)
        wide = len(head) > at + 1 and len(head[at][1]) > 1
        return (matches, sheet.sheet_state == "visible", wide)

    chosen = max(sheets, key=merit)
    if len(sheets) > 1:
        notify(
            f"{file}: read the sheet {chosen.title!r} of {listed(titles)}. --sheet picks another."
        )
    return chosen


def _sheet_rows(file: str, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # writers often record them wrongly
    seen = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if (seen := seen + len(values)) > MAX_CELLS or number > _SHEET_ROWS:
            check_size(file, MAX_CELLS + 1, 1)
        cells = list(map(_cell_text, values))
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells


def _unmerged(
    rows: Iterator[Row], merged: dict[tuple[int, int], int], header: int, width: int
) -> Iterator[Row]:
    """Pad the rows, and repeat a cell that is merged downward in each row that it spans."""
    tops: dict[int, list[tuple[int, int]]] = {}
    for (top, column), bottom in merged.items():
        tops.setdefault(top, []).append((column, bottom))
    spanning: dict[int, tuple[int, str]] = {}
    for number, cells in rows:
        cells += [""] * (width - len(cells))
        spanning = {j: span for j, span in spanning.items() if span[0] >= number}
        for column, (_, text) in spanning.items():
            cells[column] = text
        for column, bottom in tops.get(number, []):
            if column < width and number != header:
                spanning[column] = bottom, cells[column]
        yield number, cells
