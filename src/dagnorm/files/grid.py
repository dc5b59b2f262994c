"""Finding the table in a file's rows: its header, its cells as text, and the line of each."""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dagnorm.errors import DagnormError, notify, suggestion

Row = tuple[int, list[str]]
"""A line number, and the cells that begin on that line."""
Cells = NDArray[Any]

TEXT = np.dtypes.StringDType()
MAX_CELLS = 100_000_000
MAX_COLUMNS = 20_000
HEAD = 200  # rows among which the header is sought

_MOST_NOTES = 30
_CHUNK_CELLS = 2**13  # few enough to stay in cache, and to die young


class Block(NamedTuple):
    """Equally long rows on consecutive lines, their cells stripped. None comes within the head."""

    line: int
    cells: Cells


@dataclass(frozen=True, eq=False)
class Grid:
    """Named columns of text, without stray spaces, empty rows, titles or notes."""

    file: str
    names: list[str]
    columns: list[Cells]
    lines: NDArray[np.int64]
    comments: Sequence[Row] = ()
    separator: str | None = None
    """None in a format that has rows and no lines."""
    categorical: frozenset[str] = frozenset()
    """The columns that the file itself declares to be categories."""
    _distinct: dict[int, tuple[NDArray[np.intp], list[str]]] = field(
        init=False, default_factory=dict
    )

    def distinct(self, column: int) -> tuple[NDArray[np.intp], list[str]]:
        """Return each cell's position among the column's distinct texts, and those texts."""
        if column not in self._distinct:
            cells = self.columns[column].tolist()
            position = dict(zip(dict.fromkeys(cells), count()))
            codes = np.fromiter(map(position.__getitem__, cells), np.intp, len(cells))
            self._distinct.clear()  # columns are read one at a time
            self._distinct[column] = codes, list(position)
        return self._distinct[column]

    def where(self, row: int) -> str:
        return place(self.file, self.separator, self.lines[row])

    def select(self, rows: Any) -> Grid:
        return replace(self, columns=[c[rows] for c in self.columns], lines=self.lines[rows])

    def find(self, name: str) -> int:
        """Return a column's position: by its exact name, or else whatever its case and spacing."""
        found = [j for j, ours in enumerate(self.names) if ours == name]
        found = found or [j for j, ours in enumerate(self.names) if fold(ours) == fold(name)]
        if len(found) == 1:
            return found[0]
        if found:
            raise DagnormError(
                f"{self.file} has {len(found)} columns named {name!r}: numbers {found[0] + 1} and "
                f"{found[1] + 1}. Rename or remove one."
            )
        raise DagnormError(
            f"{self.file} has no column {name!r}.{suggestion(name, self.names)} "
            f"Its header has {listed(self.names, 12)}."
        )


def place(file: str, separator: str | None, line: int) -> str:
    return f"{file}, {'line' if separator else 'row'} {line}"


def fold(name: str) -> str:
    """Return what is left of a name without its case, spacing and Unicode form."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def shown(text: object) -> str:
    """Quote a cell in a message, which a long one must not swamp."""
    text = str(text)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def listed(texts: Sequence[object], most: int = 5) -> str:
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(shown, texts[:most])) + more


def check_size(file: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise DagnormError(
            f"{file} is past the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. "
            "Use a part of it, or pass the data from Python."
        )


def find_header(head: Sequence[Row], expected: Iterable[str]) -> tuple[int, int]:
    """Return which of the first rows is the header, and how many ``expected`` names it holds.

    It is the first row with the most such names that is too wide to be a title.
    """
    wanted = set(map(fold, expected))
    filled = [sum(1 for cell in cells if cell.strip()) for _, cells in head]
    usual = median_low(list(filter(None, filled)) or [0])
    scores = []
    for (_, cells), size in zip(head, filled, strict=True):
        names = set(map(fold, _names(cells[: MAX_COLUMNS + 1])))
        scores.append((len(wanted & names), 2 * size > usual, size > 0 and not _remark(cells)))
    best = max(range(len(head)), key=scores.__getitem__)
    return best, scores[best][0]


def assemble(
    file: str, rows: Iterator[Row | Block], expected: Sequence[str], separator: str | None
) -> Grid:
    """Build the grid under the header. A row that does not fit the header is an error."""
    head = [(line, list(cells)) for line, cells in islice(rows, HEAD)]
    if not any(cell.strip() for _, cells in head for cell in cells):
        raise DagnormError(f"{file} has nothing in its first {HEAD} rows. Save the table again.")
    at, matches = find_header(head, expected)
    line, names = head[at][0], _names(head[at][1])
    check_size(file, 1, len(names))
    if expected and not matches:  # say so now, before rows are measured against a wrong header
        Grid(file, names, [], np.empty(0, np.int64)).find(expected[0])

    above = [row for row in head[:at] if any(map(str.strip, row[1]))]
    comments = [row for row in above if _remark(row[1])]
    cells, lines, short = _collect(file, chain(head[at + 1 :], rows), names, separator, comments)
    filled = cells != ""
    used = filled.any(axis=1) if len(names) > 1 or not separator else ~np.isin(lines, list(short))
    notes = _notes(cells, filled, lines, used, short)
    used[notes] = False
    if len(cut := lines[used & np.isin(lines, list(short))]):
        raise _misfit(place(file, separator, cut[0]), short[cut[0]], len(names))
    repeats = np.flatnonzero(cells[:, -1] == names[-1])
    repeats = repeats[(cells[repeats, 1:] == np.array(names[1:], TEXT)).all(axis=1) & used[repeats]]
    repeats = repeats[np.strings.lstrip(cells[repeats, 0], "\ufeff") == names[0]]
    used[repeats] = False

    unit = "line" if separator else "row"
    if titles := [row for row in above if not _remark(row[1])]:
        first = next(filter(str.strip, titles[0][1]))
        notify(
            f"{file}: the header is on {unit} {line}; skipped the title {shown(first)} above it."
        )
    for skipped, what in ((notes, "notes below the table"), (repeats, "a repeated header")):
        if len(skipped):
            notify(f"{place(file, separator, lines[min(skipped)])}: skipped {what}.")
    kept = [j for j, name in enumerate(names) if name or filled[used, j].any()]
    return Grid(
        file,
        [names[j] or f"Unnamed: {j}" for j in kept],
        [cells[:, j] if used.all() else cells[used, j] for j in kept],
        lines[used],
        comments,
        separator,
    )


def _collect(
    file: str,
    rows: Iterator[Row | Block],
    names: list[str],
    separator: str | None,
    comments: list[Row],
) -> tuple[Cells, NDArray[np.int64], dict[int, int]]:
    """Return the cells, their lines, and how many cells each short line has."""
    width = len(names)
    named = max((j + 1 for j, name in enumerate(names) if name), default=width)
    chunks: list[Cells] = []
    flat: list[str] = []
    lines = array("q")
    short: dict[int, int] = {}

    def flush() -> None:
        check_size(file, len(lines), width)
        chunks.append(np.array(list(map(str.strip, flat)), TEXT).reshape(-1, width))
        flat.clear()

    def singly() -> Iterator[Row]:
        for row in rows:
            if not isinstance(row, Block):
                yield row
            elif row.cells.shape[1] != width:
                yield from enumerate(row.cells.tolist(), row.line)
            else:
                lines.extend(range(row.line, row.line + len(row.cells)))
                flush()
                chunks.append(row.cells)

    for line, cells in singly():
        if len(cells) != width:
            if not any(map(str.strip, cells)):
                continue
            if separator and _remark(cells):
                comments.append((line, cells))
                continue
            if any(map(str.strip, cells[width:])):
                raise _misfit(place(file, separator, line), len(cells), width)
            if separator and len(cells) < named:
                short[line] = len(cells)
                if len(short) > _MOST_NOTES:
                    raise _misfit(place(file, separator, min(short)), short[min(short)], width)
            cells = cells[:width] + [""] * (width - len(cells))
        flat += cells
        lines.append(line)
        if len(flat) >= _CHUNK_CELLS:
            flush()
    flush()
    return np.concatenate(chunks), np.array(lines, np.int64), short


def _notes(
    cells: Cells,
    filled: NDArray[np.bool_],
    lines: NDArray[np.int64],
    used: NDArray[np.bool_],
    short: dict[int, int],
) -> list[int]:
    """Return the last rows that hold only a phrase, and stand apart or have no separator."""
    rows = np.flatnonzero(used)[-_MOST_NOTES - 1 :].tolist()
    notes: list[int] = []
    for i in range(len(rows) - 1, 0, -1):
        row, text = rows[i], cells[rows[i], 0]
        if filled.shape[1] == 1 or filled[row, 1:].any() or not re.search(r"[^\W\d]|`", text):
            break
        apart = lines[row] - lines[rows[i - 1]] > 1 and filled.shape[1] > 2
        if apart or (lines[row] in short and re.search(r"\s|^`", text)):
            notes = rows[i:]
    return notes


def _names(cells: Sequence[str]) -> list[str]:
    names = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in cells]
    return [names[0].removeprefix("# "), *names[1:]] if names else []  # as NumPy writes a header


def _remark(cells: Sequence[str]) -> bool:
    return bool(cells) and cells[0].lstrip().startswith("#")


def _misfit(where: str, size: int, width: int) -> DagnormError:
    remedy = (
        "Put quotes round a cell that holds the separator, or name every column."
        if size > width
        else "Add the missing separators, or save the file again if it was cut short."
    )
    return DagnormError(f"{where} has {size} cells, but the header has {width}. {remedy}")
