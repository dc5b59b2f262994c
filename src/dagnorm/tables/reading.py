"""A table as people save it, read into a frame of numbers, categories and dates."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dagnorm.errors import DagnormError, notify
from dagnorm.files.disk import PathLike
from dagnorm.tables.columns import as_categories, as_dates, as_numbers, evident, infer
from dagnorm.tables.grid import Grid, Options
from dagnorm.tables.judging import FREE_TEXT, numbers_fault, text_fault, with_faults
from dagnorm.tables.numbers import TRUTH, read_numbers
from dagnorm.tables.opening import open_grid
from dagnorm.wording import argument, listed, shown

Wanted = Mapping[str, str | Sequence[str]]

_TOTAL = re.compile(r"(?:grand |sub)?totals?|sum|summe|gesamt|totale|average|mean|合计|合計|итого")


def read_table(
    path: PathLike,
    *,
    target: str | None = None,
    columns: Wanted | None = None,
    numeric: Sequence[str] = (),
    categorical: Sequence[str] = (),
    ignore: Sequence[str] = (),
    header: bool | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet or Excel file into float64, categorical and datetime64 columns.

    The frame's index is each row's line in the file. Columns of IDs or free text, and empty ones,
    are left out with a notice.

    Args:
        path: The file, which may be compressed, or ``"-"`` for standard input.
        target: The column to predict, which comes last. Rows without it are left out.
        columns: Read just these, each as ``"number"``, ``"date"``, ``"category"``, a list of
            known categories, or ``"either"`` for numbers or classes, as the target is read.
        numeric, categorical, ignore: Columns for which to overrule what was found.
        header: False numbers the columns from ``"1"``. True takes names that look like data.
        decimal: ``"."`` or ``","``, for numbers that do not show it.
        dayfirst: Whether 01/02/2024 is in February, for dates that do not show it.
        encoding: Of a text file that is neither Unicode nor Windows-1252.
        sheet: Of a workbook; by default the first that has the columns.
    """
    options = Options(header, decimal, dayfirst, encoding, sheet)
    target = None if target is None else str(target)
    grid = open_table(path, [*filter(None, [target]), *(columns or ())], options)
    told = {"number": numeric, "category": categorical, "ignore": ignore}
    kinds = {
        str(name): kind
        for kind, names in told.items()
        for name in ([names] if isinstance(names, str) else names)
    }
    return as_typed(grid, target, columns, kinds)


def open_table(path: PathLike, expected: Sequence[str], options: Options) -> Grid:
    """Return a file's rows of data, in which each of the expected names has a column."""
    grid = open_grid(path, expected, options)
    if len(set(map(grid.find, expected))) < len(set(expected)):
        raise DagnormError(f"{grid.file} has one column for two of {listed(expected)}. Add it.")
    if not len(grid.lines):
        raise DagnormError(f"{grid.file} has a header but no rows. Save the table again.")
    while len(grid.lines) > 2 and _ends_in_totals(grid):
        notify(f"{grid.where(-1)}: left out a row of totals.")
        grid = grid.select(slice(-1))
    return grid


def as_typed(grid: Grid, target: str | None, columns: Wanted | None, kinds: Wanted) -> pd.DataFrame:
    """Read ``columns``, or else all that teach something, with ``kinds`` in place of inference."""
    told, last = {grid.find(name): kind for name, kind in kinds.items()}, {}
    if target is not None:
        labels = _read(grid, grid.find(target), told.get(grid.find(target), "either"))
        told[grid.find(target)], labelled = "ignore", np.asarray(pd.notna(labels))
        if not labelled.any():
            raise DagnormError(f"{grid.file} has no value of {target!r}. Choose another target.")
        if not labelled.all():
            notify(
                f"Left out {(~labelled).sum():,} of {len(labelled):,} rows, which have no "
                f"{target!r}; the first is {grid.where(int(labelled.argmin()))}."
            )
            grid, labels = grid.select(labelled), labels[labelled]
        last[target] = labels.astype(bool) if labels.dtype == "boolean" else labels
    if columns is None:
        features = _features(grid, told)
    else:
        features = {name: _read(grid, grid.find(name), kind) for name, kind in columns.items()}
        if empty := [name for name, values in features.items() if pd.isna(values).all()]:
            notify(f"{grid.file} has no values in {listed(empty)}.")
    return pd.DataFrame(features | last, index=pd.Index(grid.lines, name="line"), copy=False)


def _read(grid: Grid, column: int, kind: str | Sequence[str] | None) -> Any:
    remedy = ""
    if kind in (None, "either", "number"):
        numbers = read_numbers(grid, column)
    if kind == "either" and numbers.unit == TRUTH:
        return pd.array(numbers.values, dtype="boolean")
    if kind in (None, "either"):
        clean = kind == "either" and not numbers.words.any()  # codes too can be predicted
        kind = "number" if clean else infer(grid, column, numbers)
        remedy = f"; or, for categories, pass {argument('categorical', [grid.names[column]])}"
    if kind == "number":
        return as_numbers(grid, column, numbers, remedy)
    if kind == "date":
        return as_dates(grid, column)
    if isinstance(kind, str) and kind != "category":
        raise DagnormError(f"A column is a 'number', 'date', 'category' or 'either', not {kind!r}.")
    return as_categories(grid, column, () if isinstance(kind, str | None) else kind)


def _features(grid: Grid, told: dict[int, Any]) -> dict[str, Any]:
    features, faults = {}, {}
    for column, name in enumerate(grid.names):
        declared = "category" if str(grid.columns[column].type).startswith("dictionary") else None
        if (kind := told.get(column, declared) or evident(grid, column)) == "ignore":
            continue
        values = None if kind == "text" else _read(grid, column, kind)
        if not (declared or column in told) and (fault := _fault(name, values, len(grid.names))):
            faults[name] = fault
            continue
        if name in features:
            grid.find(name)  # which refuses two columns of one name
        features[name] = values
    remedy = f"To use such a column, name it in {argument('numeric')} or {argument('categorical')}."
    if not features:
        cause = f"all it has is {with_faults(faults)}. {remedy}" if faults else "add one."
        raise DagnormError(f"{grid.file} has no column to learn from: {cause}")
    if faults:
        notify(f"{grid.file}: left out {with_faults(faults)}. {remedy}")
    return features


def _fault(name: str, values: Any, width: int) -> str | None:
    if values is None:
        return FREE_TEXT
    if isinstance(values, pd.Categorical):
        return text_fault(len(values.categories), int((values.codes >= 0).sum()), len(values))
    if np.isnan(values).all():
        return "empty"
    return numbers_fault(name, values, width) if values.dtype == float else None


def _ends_in_totals(grid: Grid) -> bool:
    """Whether the last row sums up the others. A label is no proof: it may be a category."""
    last = ["" if cell is None else str(cell) for cell in grid.row(-1)]
    label = next((cell for cell in last if _TOTAL.fullmatch(cell.lower().rstrip(": "))), None)
    if label and grid.columns[last.index(label)].to_pylist().count(label) > 1:
        label = None
    if not label and ("" not in last or not any(last)):
        return False
    sums = (_sums_up(grid, j, bool(label)) for j, cell in enumerate(last) if cell)
    if not (found := any(sums) if label else all(sums)) and label:
        notify(f"{grid.where(-1)} says {shown(label)}, but does not add up, so it is data.")
    return found


def _sums_up(grid: Grid, column: int, labelled: bool) -> bool:
    values = read_numbers(grid, column).values
    above = values[:-1][~np.isnan(values[:-1])]
    if np.count_nonzero(above) < (2 if labelled else 5):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        sums = [above.sum(), *[above.mean()] * int(labelled and len(above) > 9 and above.std() > 0)]
        return bool(np.isclose(sums, values[-1], rtol=1e-3 if labelled else 1e-9, atol=0).any())
