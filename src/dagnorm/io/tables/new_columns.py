"""Reading a model's columns from new rows, as its training rows were read.

A few rows must be read in microseconds, so nothing here builds a data frame or an Arrow array for
a column that is plain: finite numbers, categories, or times without a zone. Any other column goes
to `read_column`, which has every conversion, notice and refusal.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.io.tables.categories import Spelled, meant_levels
from dagnorm.io.tables.columns import read_column
from dagnorm.io.tables.date_formats import Moments
from dagnorm.io.tables.frames import (
    as_cells,
    as_frame,
    as_records,
    build_frame,
    cell_text,
    check_earlier_unit,
    match_columns,
)
from dagnorm.io.tables.schema import Field, attached_fields

TypedColumn: TypeAlias = Floats | Moments | Spelled | pd.Series
_Given: TypeAlias = pd.Series | list[Any]

_PLAIN_NUMBERS = {float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32}
_TIMES = datetime, timedelta, np.datetime64, np.timedelta64
_FEW_ROWS = 24  # up to which Python finds the distinct cells faster than pandas


class NewColumns(NamedTuple):
    """Typed columns in the model's order. `rows` is their index, if they came in a frame."""

    columns: list[TypedColumn]
    rows: pd.Index | None

    def to_frame(self) -> pd.DataFrame:
        """Return numbers, categories and dates, with the columns numbered."""
        arrays = []
        for column in self.columns:
            if isinstance(column, Spelled):
                codes, levels = pd.factorize(np.array(column.spellings, object), sort=True)
                arrays.append(pd.Categorical.from_codes(codes[column.codes], pd.Index(levels)))
            else:
                arrays.append(column.array if isinstance(column, pd.Series) else column)
        return build_frame(arrays, self.rows)


def read_new_columns(X: Any, fields: Sequence[Field], *, named: bool, estimator: str) -> NewColumns:
    """Read the ``fields`` from any table that `as_frame` takes.

    Plain numbers keep their dtype, so that a large table is not copied.
    """
    names = [field.name for field in fields]
    records = as_records(X, names)
    if records and records[0].keys() >= set(names) and named:
        columns = [_read([record.get(it.name) for record in records], it) for it in fields]
        return NewColumns(columns, None)

    frame = match_columns(as_frame(X, names), names, named=named, estimator=estimator)
    earlier, columns = attached_fields(frame), []
    for field, (_, series) in zip(fields, frame.items(), strict=True):
        if field.used and field.name in earlier:
            check_earlier_unit(series, field, earlier[field.name])
        columns.append(_read(series, field))
    return NewColumns(columns, frame.index)


def _read(given: _Given, field: Field) -> TypedColumn:
    if not field.used:
        return np.broadcast_to(np.nan, len(given))
    if field.kind == "category":
        return _read_categories(given, field)
    if field.kind == "number" and (numbers := _plain_numbers(given)) is not None:
        return numbers
    series = _as_series(given)
    is_without_zone = isinstance(series.dtype, np.dtype) and series.dtype.kind == "M"
    if field.kind == "date" and is_without_zone and not field.zone:
        return series.to_numpy()
    values, _ = read_column(as_cells(field.name, series, field), field)
    return values if field.kind == "number" else pd.Series(values)


def _plain_numbers(given: _Given) -> Floats | None:
    """Return the column as an array, if it holds only finite numbers and gaps."""
    values = None
    if isinstance(given, list):
        if _PLAIN_NUMBERS.issuperset(map(type, given)):
            with suppress(OverflowError):
                values = np.array(given, float)
    elif isinstance(given.dtype, np.dtype) and given.dtype.kind in "biuf":
        values = given.to_numpy()
    return None if values is None or np.count_nonzero(np.isinf(values)) else values


def _read_categories(given: _Given, field: Field) -> Spelled:
    coded = _code_in_python(given) if len(given) <= _FEW_ROWS else None
    codes, texts = coded or as_cells(field.name, _as_series(given), field).distinct
    return Spelled(codes, meant_levels(texts, field, field.name, "frame"))


def _code_in_python(given: _Given) -> tuple[NDArray[np.intp], list[str]] | None:
    """Return what `Cells.distinct` would, or None if a cell is no category, as a list is not."""
    cells = given if isinstance(given, list) else given.array
    distinct: dict[object, int] = {}
    try:
        codes = [distinct.setdefault(cells[row], len(distinct)) for row in range(len(cells))]
    except TypeError:
        return None
    return np.array(codes), [cell_text(cell) for cell in distinct]


def _as_series(given: _Given) -> pd.Series:
    if not isinstance(given, list):
        return given
    # Only times need their type inferred. pandas fails on text that is not valid Unicode.
    is_times = all(cell is None or isinstance(cell, _TIMES) for cell in given)
    return pd.Series(given, dtype=None if is_times else object)
