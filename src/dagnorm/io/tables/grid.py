"""The table within a file's rows: named columns, and the line that each row stands on."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dagnorm._common.errors import DagnormError, notify, suggestion
from dagnorm._common.wording import argument, quote_list, quote_text
from dagnorm.io.tables.cells import SAMPLE_ROWS, Cells, Source, fold
from dagnorm.io.tables.header import (
    NumberedRow,
    find_header,
    has_row_names,
    is_comment,
    is_data,
    names_in,
)
from dagnorm.io.tables.numbers import parse_with
from dagnorm.io.tables.options import Options

Lines = NDArray[np.int64]

MAX_CELLS = 100_000_000
MAX_COLUMNS = 20_000

_MOST_NOTES = 30  # rows below the table
HEAD_ROWS = 200  # The header is sought among this many rows,
_HEAD_SIZE, _FEWEST_HEAD_ROWS = 100_000, 10  # or fewer if they exceed this many characters.
_CHUNK_CELLS = 2**16
_MOST_WORDS = 0.1  # the share of other cells in a column that still shows its decimal mark


class EarlyFloats(NamedTuple):
    """For columns of a text file that were made floats early: their decimal mark and their text."""

    mark: str
    as_text: Callable[[str, Lines], pa.ChunkedArray]
    """Returns a column, by name, on the given lines."""


@dataclass(frozen=True, eq=False)
class Grid:
    """A file's table as Arrow columns, which are text unless the format has types.

    Attributes:
        lines: The line of the file on which each row starts.
        categorical: The columns that the file itself marks as categories.
        comments: The rows that start with ``#``, which are no part of the table.
        empty_lines: The lines of the rows whose cells are all empty, which were taken out.
    """

    file: str
    options: Options
    max_columns: int = MAX_COLUMNS
    source: Source = "text"
    separator: str | None = None
    names: Sequence[str] = ()
    columns: Sequence[pa.ChunkedArray] = ()
    lines: Lines = field(default_factory=lambda: np.zeros(0, np.int64))
    categorical: Collection[str] = ()
    early_floats: EarlyFloats | None = None
    comments: list[NumberedRow] = field(default_factory=list)
    empty_lines: Sequence[int] = ()

    def check_size(self, rows: int, columns: int) -> None:
        limits = (
            (columns, self.max_columns, "columns"),
            (rows * columns, MAX_CELLS, "cells"),
        )
        for size, most, what in limits:
            if size > most:
                raise DagnormError(
                    f"{self.file} has {size:,} {what} or more, past the limit of {most:,}. Use a "
                    "part of it."
                )

    def place(self, line: int) -> str:
        return f"{self.file}, {'line' if self.separator else 'row'} {line}"

    def where(self, row: int) -> str:
        return self.place(self.lines[row])

    def row(self, row: int) -> list[str]:
        cells = (column[row].as_py() for column in self.columns)
        return ["" if cell is None else str(cell) for cell in cells]

    def select(self, rows: slice | NDArray[np.bool_]) -> Grid:
        columns = [c[rows] if isinstance(rows, slice) else c.filter(rows) for c in self.columns]
        return replace(self, columns=columns, lines=self.lines[rows])

    def ending_before(self, row: int) -> Grid:
        """Cut off notes or totals, together with the empty rows that set them apart."""
        grid = self.select(slice(row))
        return replace(grid, empty_lines=[n for n in self.empty_lines if n < grid.lines[-1]])

    def with_empty_rows(self) -> Grid:
        """Put the rows of ``empty_lines`` back in their places."""
        if not self.empty_lines:
            return self
        lines = np.concatenate([self.lines, self.empty_lines])
        order = np.argsort(lines)
        rows = pa.array(order, mask=order >= len(self.lines))
        columns = [column.take(rows) for column in self.columns]
        columns = [it if it.type == pa.float64() else it.fill_null("") for it in columns]
        return replace(self, columns=columns, lines=lines[order], empty_lines=())

    def on_lines(self, lines: pd.Index) -> Grid:
        """Keep the rows that start on these lines, which are some of the grid's own."""
        return self if len(lines) == len(self.lines) else self.select(np.isin(self.lines, lines))

    def cells(self, column: int, *, can_override: bool = False) -> Cells:
        name = self.names[column]
        early = self.early_floats if self.columns[column].type == pa.float64() else None
        return Cells(
            name,
            self.columns[column],
            self.source,
            self.where,
            self.options,
            declared="category" if name in self.categorical else None,
            can_override=can_override,
            separator=self.separator,
            marks_elsewhere=lambda: self._decimal_marks,
            mark=early.mark if early else None,
            as_text=partial(early.as_text, name, self.lines) if early else None,
        )

    def series(self, name: str) -> pd.Series:
        """Return a column as text, with each row's line as the index."""
        cells = self.cells(self.find(name))
        return pd.Series(cells.texts(), pd.Index(self.lines, name="line"), name=cells.name)

    def find(self, name: str) -> int:
        """Return the position of the one column that has this name."""
        if len(found := self.find_all(name)) > 1:
            raise DagnormError(f"{self.file} has {len(found)} columns named {name!r}. Rename one.")
        return found[0]

    def find_all(self, name: str) -> list[int]:
        """Find columns by their exact name, or else whatever its case and spacing."""
        found = self._positions.get(name)
        found = found or [j for j, ours in enumerate(self.names) if fold(ours) == fold(name)]
        if not found:
            raise DagnormError(
                f"{self.file} has no column {name!r}.{suggestion(name, self.names)} "
                f"Its columns are {quote_list(self.names, 12)}."
            )
        return found

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for j, name in enumerate(self.names):
            positions.setdefault(name, []).append(j)
        return positions

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks that the tops of the numeric columns show beyond doubt."""
        tops = (parse_with(self.cells(j).top(SAMPLE_ROWS), ".,") for j in range(len(self.names)))
        return {top.mark for top in tops if top.mark and top.words.mean() < _MOST_WORDS}


def first_rows(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    """Take the rows among which the header is sought: 200, or fewer of a very wide table."""
    head, size = [], 0
    for row in rows:
        head.append(row)
        size += len(row[1]) + sum(map(len, row[1]))
        if len(head) == HEAD_ROWS or (size > _HEAD_SIZE and len(head) > _FEWEST_HEAD_ROWS):
            break
    return head


def assemble(
    grid: Grid,
    rows: Iterator[NumberedRow],
    expected: Sequence[str],
    fast_path: Callable[[Grid, list[NumberedRow]], Grid | None] = lambda grid, head: None,
) -> Grid:
    """Find the header among the rows, fill the grid, and drop blank rows and notes.

    ``fast_path`` is given the first rows of data, and returns the filled grid or None.
    """
    head = first_rows(rows)
    grid, start = _read_header(grid, head, expected)
    short_lines: dict[int, int] = {}
    if not head[start:] or (filled := fast_path(grid, head[start:])) is None:
        columns, lines = _collect_columns(grid, chain(head[start:], rows), short_lines)
        filled = replace(grid, columns=columns, lines=lines)
    grid = replace(filled, columns=list(map(_trim, filled.columns)))
    grid = _without_notes(_without_blanks(grid), short_lines)
    if cut := [line for line in short_lines if line <= grid.lines[-1]]:
        raise _wrong_width(grid, cut[0], short_lines[cut[0]])
    kept = [j for j, name in enumerate(grid.names) if name or not _equal(grid.columns[j], "").all()]
    names = [grid.names[j] or f"Unnamed: {j}" for j in kept]
    return replace(grid, names=names, columns=[grid.columns[j] for j in kept])


def _read_header(grid: Grid, head: list[NumberedRow], expected: Sequence[str]) -> tuple[Grid, int]:
    """Return the grid with its names, and the first row of data."""
    if not any(cell.strip() for _, cells in head for cell in cells):
        raise DagnormError(f"{grid.file} has nothing in its first rows. Save the table again.")
    header = grid.options.header
    at = find_header(head, () if header is False else expected)[0]
    if header is None and is_data(head[at:]):  # An expected name may have matched a cell of data.
        at = find_header(head, ())[0]
    if header is None and is_data(head[at:]):
        raise DagnormError(
            f"{grid.place(head[at][0])} looks like data, so the table has no header. Add one, or "
            f"pass {argument('header', False)} to number the columns from 1. If these are the "
            f"names, pass {argument('header', True)}."
        )
    names = names_in(head[at][1])
    if header is False:
        names = [str(j + 1) for j in range(len(names))]
    elif has_row_names(head[at:]):
        notify(
            f"{grid.file}: the header is one cell short_lines, so each row starts with a row name."
        )
        names.insert(0, "row names")
    grid.check_size(1, len(names))
    grid = replace(grid, names=names)
    for name in expected[:1]:  # say so now, before rows are measured against a wrong header
        grid.find(name)
    grid.comments.extend(row for row in head[:at] if is_comment(row[1]))
    if titles := [c for _, cells in head[:at] if not is_comment(cells) for c in cells if c.strip()]:
        notify(f"{grid.place(head[at][0])}: skipped the title {quote_text(titles[0])} above it.")
    return grid, at if header is False else at + 1


def _collect_columns(
    grid: Grid, rows: Iterable[NumberedRow], short_lines: dict[int, int]
) -> tuple[list[pa.ChunkedArray], Lines]:
    """Return the columns and the lines, and note in ``short_lines`` the lines that lack cells."""
    width = len(grid.names)
    named = max((j + 1 for j, name in enumerate(grid.names) if name), default=width)
    chunks, flat, lines = [], [], []
    for line, cells in rows:
        if len(cells) != width and (cells or width > 1):  # in one column, a blank line is a row
            if is_comment(cells):
                grid.comments.append((line, cells))
            if is_comment(cells) or not any(map(str.strip, cells)):
                continue
            if any(map(str.strip, cells[width:])):
                raise _wrong_width(grid, line, len(cells))
            if len(cells) < named:
                short_lines[line] = len(cells)
        flat += (cells + [""] * (width - len(cells)))[:width]
        lines.append(line)
        if len(flat) > _CHUNK_CELLS:
            grid.check_size(len(lines), width)
            chunks.append(pa.array(flat, "large_string"))
            flat = []
    whole = pa.concat_arrays([*chunks, pa.array(flat, "large_string")])
    columns = [
        pa.chunked_array([whole.take(np.arange(j, len(whole), width))]) for j in range(width)
    ]
    return columns, np.array(lines, np.int64)


def _without_blanks(grid: Grid) -> Grid:
    """Drop the empty rows, and the header where it is repeated."""
    blank = np.full(len(grid.lines), True)
    has_words = grid.options.header is not False and not all(map(str.isdecimal, grid.names))
    repeat = np.full(len(grid.lines), has_words)  # Names that are numbers may recur as data.
    for name, cells in zip(grid.names, grid.columns, strict=True):
        if blank.any() or repeat.any():
            blank &= _equal(cells, "")
            repeat &= _equal(cells, name) | _equal(cells, f"\ufeff{name}")
    if repeat.any():
        notify(f"{grid.where(int(repeat.argmax()))}: skipped a repeated header.")
    grid = replace(grid, empty_lines=grid.lines[blank].tolist())
    return grid.select(~(blank | repeat)) if (blank | repeat).any() else grid


def _without_notes(grid: Grid, short_lines: dict[int, int]) -> Grid:
    """Drop the last rows that hold only a phrase, and stand apart or have no separator."""
    end = len(grid.lines)
    for row in range(end - 1, max(end - 1 - _MOST_NOTES, 0), -1):
        text, *others = grid.row(row)
        if not others or any(others) or not re.search(r"[^\W\d]|`", text):
            break
        if _equal(grid.columns[0][:row], text).any():  # a category, in a row with nothing else
            break
        apart = grid.lines[row] - grid.lines[row - 1] > 1 and len(others) > 1
        if apart or (grid.lines[row] in short_lines and re.search(r"\s|^`", text)):
            end = row
    if end == len(grid.lines):
        return grid
    notify(f"{grid.where(end)}: skipped notes below the table.")
    return grid.ending_before(end)


def _trim(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trim the cells. Most columns hold no white space at all, and are then not copied."""
    if cells.type == pa.float64():
        return cells
    lowest = (
        np.frombuffer(part.buffers()[2] or b"", np.uint8).min(initial=255) for part in cells.chunks
    )
    return pc.ascii_trim_whitespace(cells) if any(byte <= ord(" ") for byte in lowest) else cells


def _equal(cells: pa.ChunkedArray, text: str) -> NDArray[np.bool_]:
    if cells.type == pa.float64():
        return cells.is_null().to_numpy() & (text == "")
    return pc.equal(cells, text).to_numpy()


def _wrong_width(grid: Grid, line: int, size: int) -> DagnormError:
    return DagnormError(
        f"{grid.place(line)} has {size} cells, but the header has {len(grid.names)}. Put quotes "
        "round a cell that holds the separator, or save the file again if it was cut short."
    )
