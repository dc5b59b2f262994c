"""A table as people save it, read into a frame of numbers, categories and dates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from dagnorm._common.errors import DagnormError, holding_notices, notify
from dagnorm._common.wording import argument, quote_list
from dagnorm.io.disk import PathLike
from dagnorm.io.tables.cells import Cells
from dagnorm.io.tables.columns import is_free_text, read_column
from dagnorm.io.tables.grid import MAX_COLUMNS, Grid
from dagnorm.io.tables.identifiers import FREE_TEXT, list_unusable, unusable_reason
from dagnorm.io.tables.numbers import parse_numbers
from dagnorm.io.tables.opening import open_grid
from dagnorm.io.tables.options import Options
from dagnorm.io.tables.schema import Field, Kind, Schema, attach
from dagnorm.io.tables.stray_rows import refuse_row_of_units, refuse_second_header, without_totals

Names = str | Iterable[str] | None
Expected = Mapping[str, Field | None]
"""How to read some columns, by name. A column with None is judged from its cells."""

_KIND_OF_OPTION = {
    "decimal": "number",
    "dayfirst": "date",
    "yearfirst": "date",
    "century": "date",
    "timezone": "date",
}
_FEW_ROWS = 4  # In so few rows of a workbook, a column may well be empty.


def read_table(
    path: PathLike,
    *,
    target: str | None = None,
    schema: Schema | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    numeric: Sequence[str] = (),
    categorical: Sequence[str] = (),
    dates: Sequence[str] = (),
    ignore: Sequence[str] = (),
    header: bool | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    yearfirst: bool = False,
    century: int | None = None,
    timezone: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet or Excel file into float64, categorical and datetime64 columns.

    The frame's index is each row's line in the file. Columns of IDs or free text, and empty ones,
    are left out with a notice. A model that is fitted on the frame remembers how it was read.

    Args:
        path: The file, which may be compressed, or ``"-"`` for standard input.
        target: The column to predict, which comes last. Rows without it are left out.
        schema: A fitted model's ``schema_``. Its columns are read as they were for the fit, and
            what contradicts that is refused.
        columns: Read just these, each as ``"number"``, ``"date"``, ``"category"``, a list of
            known categories, or ``"either"`` to judge it from its cells.
        numeric, categorical, dates, ignore: Columns for which to overrule what was found.
        header: False numbers the columns from ``"1"``. True takes names that look like data.
        decimal: ``"."`` or ``","``, for numbers that do not show it.
        dayfirst: Whether 01/02/2024 is in February, for dates that do not show it.
        yearfirst: Whether 24/02/01 is in 2024.
        century: The first of the hundred years that two-digit years fall in, such as 1930.
        timezone: The zone of times that name none, where they meet times that do.
        encoding: Of a text file that is neither Unicode nor Windows-1252.
        sheet: Of a workbook; by default the first that has the columns.
    """
    options = Options(header, decimal, dayfirst, yearfirst, century, timezone, encoding, sheet)
    target = None if target is None else str(target)
    if schema is None and columns is None:
        grid = open_table(path, [*filter(None, [target])], options)
        return read_training_rows(
            grid, target, *read_overrides(numeric, categorical, dates, ignore)
        )
    expected = {name: _as_field(name, kind) for name, kind in (columns or {}).items()}
    expected |= {field.name: field for field in (schema.columns if schema else ())}
    grid = open_table(path, [*filter(None, [target]), *expected], options, keep_empty=not target)
    told = read_overrides(numeric, categorical, dates, ())[0].get(target or "")
    return read_new_rows(grid, expected, target, told or (schema.target if schema else None))


def read_overrides(
    numeric: Names, categorical: Names, dates: Names, ignore: Names
) -> tuple[Expected, list[str]]:
    """Return the kinds that a user gave to columns, and the columns to leave out."""

    def names(given: Names) -> list[str]:
        return [given] if isinstance(given, str) else [*map(str, () if given is None else given)]

    fields: dict[str, Field] = {}
    for kind, given in zip(get_args(Kind), (numeric, categorical, dates), strict=True):
        for name in names(given):
            if fields.setdefault(name, Field(name, kind)).kind != kind:
                raise DagnormError(f"The column {name!r} was given two kinds. Keep one.")
    return fields, names(ignore)


def open_table(
    path: PathLike,
    expected: Sequence[str],
    options: Options,
    max_columns: int = MAX_COLUMNS,
    *,
    keep_empty: bool = False,
) -> Grid:
    """Return a file's rows of data, in which each of the expected names has a column.

    Rows whose cells are all empty are left out, unless ``keep_empty``: each needs a prediction.
    """
    grid = open_grid(path, expected, options, max_columns=max_columns)
    if len(set(map(grid.find, expected))) < len(set(expected)):
        raise DagnormError(f"{grid.file} has one column for two of {quote_list(expected)}. Add it.")
    grid = without_totals(grid)
    if options.header is None:
        refuse_second_header(grid)
    if keep_empty:
        grid = grid.with_empty_rows()
    if not len(grid.lines):
        raise DagnormError(f"{grid.file} has a header but no rows. Save the table again.")
    return grid


def read_training_rows(
    grid: Grid, target: str | None, kinds: Expected, ignore: Sequence[str]
) -> pd.DataFrame:
    """Read every column that a model can learn from, and then the target."""
    told = {grid.find(name): field for name, field in kinds.items()}
    skipped = {j for name in ignore for j in grid.find_all(name)}
    last = {}  # the target, which comes after the features
    if target is not None:
        column = grid.find(target)
        skipped.add(column)
        cells = grid.cells(column, can_override=True)
        grid, last[target] = _read_labels(grid, cells, told.get(column))
    features, unusable = {}, {}
    for column, name in enumerate(grid.names):
        if column in skipped:
            continue
        cells = grid.cells(column, can_override=True)
        judged = column not in told and not cells.declared
        if judged and is_free_text(cells):
            unusable[name] = FREE_TEXT
            continue
        values, field = read_column(cells, told.get(column))
        reason = (
            "empty" if pd.isna(values).all() else unusable_reason(name, values, len(grid.names))
        )
        if judged and reason:
            unusable[name] = reason
        elif name in features:
            grid.find(name)  # which refuses two columns of one name
        else:
            features[name] = values, field
    remedy = f"To use such a column, name it in {argument('numeric')} or {argument('categorical')}."
    if not features:
        cause = f"all it has is {list_unusable(unusable)}. {remedy}" if unusable else "add one."
        raise DagnormError(f"{grid.file} has no column to learn from: {cause}")
    if unusable:
        notify(f"{grid.file}: left out {list_unusable(unusable)}. {remedy}")
    return _as_frame(grid, features | last)


def read_new_rows(
    grid: Grid, expected: Expected, target: str | None = None, labels: Field | None = None
) -> pd.DataFrame:
    """Read just the ``expected`` columns, and then the target as ``labels`` says."""
    refuse_row_of_units(grid)
    last = {}
    if target is not None:
        grid, last[target] = _read_labels(grid, grid.cells(grid.find(target)), labels)
    features = {
        name: read_column(grid.cells(grid.find(name)), field, labels=field is None)
        for name, field in expected.items()
    }
    read = {name: values for name, (values, field) in features.items() if field.used}
    if empty := [name for name, values in read.items() if pd.isna(values).all()]:
        if grid.source == "workbook" and len(grid.lines) > _FEW_ROWS:
            raise DagnormError(
                f"{grid.file} has no saved value in {quote_list(empty)}. If these are formulas, "
                "open the workbook in a spreadsheet program and save it again. If the cells are "
                "meant to be empty, save it as CSV."
            )
        notify(f"{grid.file} has no values in {quote_list(empty)}.")
    return _as_frame(grid, features | last)


def read_model_rows(path: PathLike, schema: Schema, options: Options) -> tuple[pd.DataFrame, Grid]:
    """Read a model's columns by its schema, with a row for each line. The grid has the others.

    An option for a kind of column that the model does not have is refused.
    """
    kinds = {field.kind for field in schema.columns}
    for name, kind in _KIND_OF_OPTION.items():
        value = getattr(options, name)
        if value is not None and kind not in kinds:
            raise DagnormError(
                f"{argument(name, value)} would have no effect, since the model has no column of "
                f"{kind}s. Drop it."
            )
    grid = open_table(path, schema.names, options, keep_empty=True)
    rows = read_new_rows(grid, {field.name: field for field in schema.columns})
    return rows, grid.on_lines(rows.index)


def label_field(name: str, task: str | None) -> Field | None:
    """Return how to read the labels of a task. Without one, their cells decide."""
    if task not in (None, "regression", "classification"):
        raise DagnormError(
            f"{argument('task')} must be regression or classification, not {task!r}."
        )
    return None if task is None else Field(name, "number" if task == "regression" else "category")


def read_predictions(
    grid: Grid, column: str, target: str, labels: Field | None, *, scores: bool = False
) -> tuple[pd.Series, pd.Series]:
    """Read any model's predictions, and their labels.

    The predictions must have the labels' unit, or are matched to their classes. Beside classes
    they are read as numbers if they are said to be ``scores``, or hold fractions that are no class.
    """
    if grid.find(column) == grid.find(target):
        raise DagnormError(f"{column!r} cannot hold both predictions and labels. Name two columns.")
    if labels is None:
        with holding_notices():
            kinds = {
                read_column(grid.cells(grid.find(it)), labels=True)[1].kind
                for it in (target, column)
            }
        labels = Field(target, "number" if kinds == {"number"} else "category")
    grid, (y, field) = _read_labels(grid, grid.cells(grid.find(target)), labels)
    cells, classes = grid.cells(grid.find(column)), tuple(getattr(y, "categories", ()))
    with holding_notices() as notices:
        predicted = read_column(cells, replace(field, levels=classes), labels=True)[0]
    if scores or (
        classes and (~predicted.isin(classes) & (parse_numbers(cells).values % 1 > 0)).any()
    ):
        predicted, notices = read_column(cells, Field(column, "number"))[0], []
    for notice in notices:
        notify(notice)
    index = pd.Index(grid.lines, name="line")
    return pd.Series(predicted, index, name=column), pd.Series(y, index, name=target)


def _as_field(name: str, kind: str | Sequence[str]) -> Field | None:
    if not isinstance(kind, str):
        return Field(name, "category", levels=tuple(map(str, kind)))
    if kind not in (*get_args(Kind), "either"):
        raise DagnormError(f"A column is a 'number', 'date', 'category' or 'either', not {kind!r}.")
    return None if kind == "either" else Field.from_json({"name": name, "kind": kind})


def _read_labels(
    grid: Grid, cells: Cells, expected: Field | None
) -> tuple[Grid, tuple[Any, Field]]:
    """Return the rows that have a label, and those labels."""
    labels, field = read_column(cells, expected, labels=True)
    if not (labelled := np.asarray(pd.notna(labels))).any():
        raise DagnormError(f"{grid.file} has no value of {cells.name!r}. Choose another target.")
    if not labelled.all():
        notify(
            f"Left out {(~labelled).sum():,} of {len(labelled):,} rows, which have no "
            f"{cells.name!r}. The first is {cells.at(~labelled)}."
        )
        grid, labels = grid.select(labelled), labels[labelled]
    return grid, (labels.astype(bool) if labels.dtype == "boolean" else labels, field)


def _as_frame(grid: Grid, read: dict[str, tuple[Any, Field]]) -> pd.DataFrame:
    columns = {
        name: np.require(values, requirements="W") if isinstance(values, np.ndarray) else values
        for name, (values, _) in read.items()
    }
    frame = pd.DataFrame(columns, index=pd.Index(grid.lines, name="line"), copy=False)
    attach(frame, (replace(field, name=name) for name, (_, field) in read.items()))
    if grid.source == "workbook":
        gaps = frame[[name for name, (_, field) in read.items() if field.used]].isna().to_numpy()
        if gaps.any():
            notify(
                f"{grid.where(int(gaps.any(axis=1).argmax()))} has the first of {gaps.sum():,} "
                "missing cells. A formula that failed, or that has no saved value, is missing too."
            )
    return frame
