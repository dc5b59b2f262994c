"""Rows that stand in a table but are no data: a second header, a row of units, or totals."""

import re

import numpy as np

from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument, quote_text
from dagnorm.io.tables.cells import Cells
from dagnorm.io.tables.grid import Grid
from dagnorm.io.tables.number_formats import parse_cell
from dagnorm.io.tables.numbers import parse_numbers

_TOTAL = re.compile(r"(?:grand |sub)?totals?|sum|summe|gesamt|totale|average|mean|合计|合計|итого")
_FEWEST_ROWS = 10  # to tell that a cell does not recur, or that it is the mean of the others
_FEWEST_TERMS, _FEWEST_UNLABELLED_TERMS = 2, 5  # of a total
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 20, 200


def refuse_second_header(grid: Grid) -> None:
    """Refuse a first row of words that do not recur, even in columns of a few categories."""
    if grid.source == "parquet" or len(grid.lines) < _FEWEST_ROWS:
        return
    first = grid.row(0)
    if any(np.isfinite(parse_cell(text, mark)[0]) for text in first for mark in ".,"):
        return
    signs = 1 if "" in first else 0
    for text, column in zip(first, grid.columns, strict=True):
        below = set(column[1:].unique().to_pylist()) - {""} if text else set()
        if text in below and len(below) > 1:  # a tick box's column repeats just its own heading
            return
        if text and text not in below and 4 * len(below) < len(column):
            signs += 1
    if signs >= 2:
        raise DagnormError(
            f"{grid.where(0)} looks like a second header or a row of units, since its cells do "
            f"not recur below. Delete it or, if it is data, pass {argument('header', True)}."
        )


def refuse_row_of_units(grid: Grid) -> None:
    """Refuse a first row that has words, and no number, in the file's columns of numbers."""
    tops = [grid.cells(j).top(_SAMPLE_ROWS) for j in range(min(len(grid.names), _SAMPLE_COLUMNS))]
    parsed = [(cells, parse_numbers(cells)) for cells in tops if cells.is_text]
    numeric = [
        (c, it) for c, it in parsed if not it.words[1:].any() and np.isfinite(it.values).any()
    ]
    if all(np.isnan(it.values[0]) for _, it in numeric):
        for cells, numbers in numeric:
            if numbers.words[0]:
                raise cells.refusal(
                    numbers.words, "is not a number. If this is a row of units, delete it."
                )


def without_totals(grid: Grid) -> Grid:
    while len(grid.lines) > 2 and _ends_in_totals(grid):
        notify(f"{grid.where(-1)}: left out a row of totals.")
        grid = grid.ending_before(-1)
    return grid


def _ends_in_totals(grid: Grid) -> bool:
    """Whether the last row sums up the others. A label is no proof: it may be a category."""
    last = grid.row(-1)
    label = next((cell for cell in last if _TOTAL.fullmatch(cell.lower().rstrip(": "))), None)
    if label and grid.cells(last.index(label)).texts().count(label) > 1:
        label = None
    if not label and ("" not in last or not any(last)):
        return False
    sums = (_sums_up(grid.cells(j), bool(label)) for j, cell in enumerate(last) if cell)
    found = any(sums) if label else all(sums)
    if label and not found:
        notify(f"{grid.where(-1)} says {quote_text(label)}, but does not add up, so it is data.")
    return found


def _sums_up(cells: Cells, labelled: bool) -> bool:
    """Whether the last cell is the sum of those above or, in a labelled row, their mean."""
    values = parse_numbers(cells).values
    above = values[:-1][~np.isnan(values[:-1])]
    if np.count_nonzero(above) < (_FEWEST_TERMS if labelled else _FEWEST_UNLABELLED_TERMS):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        sums = [above.sum()]
        if labelled and len(above) >= _FEWEST_ROWS and above.std() > 0:
            sums.append(above.mean())
        return bool(np.isclose(sums, values[-1], rtol=1e-3 if labelled else 1e-9, atol=0).any())
