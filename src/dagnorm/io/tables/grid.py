"""The table within a file's rows: named columns, and the line that each row stands on."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dagnorm._common.errors import DagnormError, notify, suggestion
from dagnorm._common.wording import argument, listed, shown
from dagnorm.io.tables.cells import Cells, Source, fold
from dagnorm.io.tables.header import (
    NumberedRow,
    find_header,
    has_row_names,
    is_data,
    is_remark,
    names_in,
)
from dagnorm.io.tables.numbers import parse_with
from dagnorm.io.tables.options import Options

MAX_CELLS = 100_000_000
MAX_COLUMNS = 20_000

_MOST_NOTES = 30


class Converted(NamedTuple):
    """For columns of a text file that were made floats early: their decimal mark and their text."""

    mark: str
    as_text: Callable[[str, Any], Any]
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
    columns: Sequence[Any] = ()
    lines: Any = ()
    categorical: Collection[str] = ()
    converted: Converted | None = None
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
        if not self.empty_lines:
            return self
        lines = np.concatenate([self.lines, self.empty_lines])
        order = np.argsort(lines)
        rows = pa.array(order, mask=order >= len(self.lines))
        columns = [column.take(rows) for column in self.columns]
        columns = [it if it.type == pa.float64() else it.fill_null("") for it in columns]
        return replace(self, columns=columns, lines=lines[order], empty_lines=())

    def on_lines(self, lines: Any) -> Grid:
        return self if len(lines) == len(self.lines) else self.select(np.isin(self.lines, lines))

    def cells(self, column: int, *, can_overrule: bool = False) -> Cells:
        name = self.names[column]
        early = self.converted if self.columns[column].type == pa.float64() else None
        return Cells(
            name,
            self.columns[column],
            self.source,
            self.where,
            self.options,
            declared="category" if name in self.categorical else None,
            can_overrule=can_overrule,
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
                f"Its columns are {listed(self.names, 12)}."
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
        tops = (parse_with(self.cells(j).top(1000), ".,") for j in range(len(self.names)))
        return {top.mark for top in tops if top.mark and top.words.mean() < 0.1}


def head_of(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    """Take the rows among which the header is sought: 200, or fewer of a very wide table."""
    head, size = [], 0
    for row in rows:
        head.append(row)
        size += len(row[1]) + sum(map(len, row[1]))
        if len(head) == 200 or (size > 100_000 and len(head) > 10):
            break
    return head


def assemble(
    grid: Grid,
    rows: Iterator[NumberedRow],
    expected: Sequence[str],
    at_once: Callable[[Grid, list[NumberedRow]], Grid | None] = lambda grid, head: None,
) -> Grid:
    """Fill a grid from rows. ``at_once`` may do so sooner, given the first rows of data."""
    head = head_of(rows)
    grid, start = _named(grid, head, expected)
    short: dict[int, int] = {}
    if not head[start:] or (filled := at_once(grid, head[start:])) is None:
        columns, lines = _collect(grid, chain(head[start:], rows), short)
        filled = replace(grid, columns=columns, lines=lines)
    grid = replace(filled, columns=list(map(_trimmed, filled.columns)))
    grid = _without_notes(_without_blanks(grid), short)
    if cut := [line for line in short if line <= grid.lines[-1]]:
        raise _misfit(grid, cut[0], short[cut[0]])
    kept = [j for j, name in enumerate(grid.names) if name or not _equal(grid.columns[j], "").all()]
    names = [grid.names[j] or f"Unnamed: {j}" for j in kept]
    return replace(grid, names=names, columns=[grid.columns[j] for j in kept])


def _named(grid: Grid, head: list[NumberedRow], expected: Sequence[str]) -> tuple[Grid, int]:
    """Return the grid with its names, and the first row of data."""
    if not any(cell.strip() for _, cells in head for cell in cells):
        raise DagnormError(f"{grid.file} has nothing in its first rows. Save the table again.")
    header = grid.options.header
    at = find_header(head, () if header is False else expected)[0]
    if header is None and is_data(head[at:]) and is_data(head[(at := find_header(head, ())[0]) :]):
        raise DagnormError(
            f"{grid.place(head[at][0])} looks like data, so the table has no header. Add one, or "
            f"pass {argument('header', False)} to number the columns from 1. If these are the "
            f"names, pass {argument('header', True)}."
        )
    names = names_in(head[at][1])
    if header is False:
        names = [str(j + 1) for j in range(len(names))]
    elif has_row_names(head[at:]):
        notify(f"{grid.file}: the header is one cell short, so each row starts with a row name.")
        names.insert(0, "row names")
    grid.check_size(1, len(names))
    grid = replace(grid, names=names)
    for name in expected[:1]:  # say so now, before rows are measured against a wrong header
        grid.find(name)
    grid.comments.extend(row for row in head[:at] if is_remark(row[1]))
    if titles := [c for _, cells in head[:at] if not is_remark(cells) for c in cells if c.strip()]:
        notify(f"{grid.place(head[at][0])}: skipped the title {shown(titles[0])} above it.")
    return grid, at + (header is not False)


def _collect(
    grid: Grid, rows: Iterable[NumberedRow], short: dict[int, int]
) -> tuple[list[Any], Any]:
    """Return the columns and the lines, and note in ``short`` the lines that lack cells."""
    width = len(grid.names)
    named = max((j + 1 for j, name in enumerate(grid.names) if name), default=width)
    chunks, flat, lines = [], [], []
    for line, cells in rows:
        if len(cells) != width and (cells or width > 1):  # in one column, a blank line is a row
            if is_remark(cells):
                grid.comments.append((line, cells))
            if is_remark(cells) or not any(map(str.strip, cells)):
                continue
            if any(map(str.strip, cells[width:])):
                raise _misfit(grid, line, len(cells))
            if len(cells) < named:
                short[line] = len(cells)
        flat += (cells + [""] * (width - len(cells)))[:width]
        lines.append(line)
        if len(flat) > 2**16:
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
    repeat = np.full(len(grid.lines), grid.options.header is not False)
    for name, cells in zip(grid.names, grid.columns, strict=True):
        if blank.any() or repeat.any():
            blank &= _equal(cells, "")
            repeat &= _equal(cells, name) | _equal(cells, f"\ufeff{name}")
    if (repeat := repeat & (not all(map(str.isdecimal, grid.names)))).any():
        notify(f"{grid.where(int(repeat.argmax()))}: skipped a repeated header.")
    grid = replace(grid, empty_lines=grid.lines[blank].tolist())
    return grid.select(~(blank | repeat)) if (blank | repeat).any() else grid


def _without_notes(grid: Grid, short: dict[int, int]) -> Grid:
    """Drop the last rows that hold only a phrase, and stand apart or have no separator."""
    end = len(grid.lines)
    for row in range(end - 1, max(end - 1 - _MOST_NOTES, 0), -1):
        text, *others = grid.row(row)
        if not others or any(others) or not re.search(r"[^\W\d]|`", text):
            break
        if _equal(grid.columns[0][:row], text).any():  # a category, in a row with nothing else
            break
        apart = grid.lines[row] - grid.lines[row - 1] > 1 and len(others) > 1
        end = row if apart or (grid.lines[row] in short and re.search(r"\s|^`", text)) else end
    if end == len(grid.lines):
        return grid
    notify(f"{grid.where(end)}: skipped notes below the table.")
    return grid.ending_before(end)


def _trimmed(cells: Any) -> Any:
    """Trim the cells. Most columns hold no white space at all, and are then not copied."""
    if cells.type == pa.float64():
        return cells
    lowest = (
        np.frombuffer(part.buffers()[2] or b"", np.uint8).min(initial=99) for part in cells.chunks
    )
    return pc.ascii_trim_whitespace(cells) if any(byte <= 32 for byte in lowest) else cells


def _equal(cells: Any, text: str) -> NDArray[np.bool_]:
    if cells.type == pa.float64():
        return cells.is_null().to_numpy() & (text == "")
    return pc.equal(cells, text).to_numpy()


def _misfit(grid: Grid, line: int, size: int) -> DagnormError:
    return DagnormError(
        f"{grid.place(line)} has {size} cells, but the header has {len(grid.names)}. Put quotes "
        "round a cell that holds the separator, or save the file again if it was cut short."
    )
