"""The least and greatest predictions of a table model over ranges of its columns."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, holding_notices, notify, suggestion
from dagnorm._common.wording import quote_list
from dagnorm.io.tables.dates import in_days
from dagnorm.io.tables.frames import read_vector
from dagnorm.io.tables.schema import Field
from dagnorm.network.flat.curves import softmax
from dagnorm.network.flat.maps import Map, Matrix
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Precision, Relu, Step, Sum
from dagnorm.tabular.estimators.column_boxes import ColumnBoxes, Span
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.features.columns import Categorical, Column, Date, Exposure, Numeric
from dagnorm.tabular.training.weights import Weights
from dagnorm.verification.clock import Clock
from dagnorm.verification.ranges import OutputRange, Reached, search_ends, to_ends

_PRECISION = Precision(underflow=1e-12)  # covers the rounding of a feature below 100 in size
_FIXED = Span(np.zeros(1), is_list=True)  # for a column without features


def table_range(
    fitted: Fitted, ranges: Mapping[Any, Any] | None, seconds: float, partly_listed: Set[str]
) -> OutputRange:
    """Bound each column of the model's predictions: the number, or each class's probability.

    Training may have seen gaps or other categories in the columns that are ``partly_listed``.
    """
    clock = Clock(seconds)
    model, encoding = fitted.model, fitted.model.encoding
    given = _by_name(ranges, encoding.names)
    pairs = list(zip(encoding.columns, fitted.full_schema.columns, strict=True))
    spans = [
        _span(column, field, given[column.name])
        if column.name in given
        else _seen(column, with_unlisted=column.name in partly_listed)
        for column, field in pairs
    ]
    scales = np.ones(2)  # the exposure at the low and the high end
    if (exposure := encoding.exposure_column) is not None:
        scales, spans[exposure] = spans[exposure].marks[[0, -1]], _FIXED
    search = search_ends(_program(model.network), ColumnBoxes.of(encoding, spans), clock)

    def as_rows(points: Floats, end: int) -> pd.DataFrame:
        values = [span.value(at) for span, at in zip(spans, points.T, strict=True)]
        if exposure is not None:
            values[exposure][:] = scales[end]
        rows = pd.DataFrame(dict(enumerate(map(_cells, encoding.columns, values))))
        for j, (_, field) in enumerate(pairs):
            if field.zone and rows[j].dtype.kind == "M":
                rows[j] = rows[j].dt.tz_localize("UTC")
        return rows.set_axis(encoding.names, axis=1) if fitted.named else rows

    shape = (model.target.outputs,)
    proved = np.array(to_ends(search.lower_bounds(), shape))
    seen = np.array(to_ends(search.goals.reached, shape))
    points = search.goals.best_points(np.arange(proved.size).reshape(proved.shape))
    if model.target.outputs == 1:
        # The link is monotone, and falls only for the first of two classes.
        falls = np.diff(model.target.predictions(np.array([[-1.0], [1.0]])), axis=0)[0] < 0
        points = points[np.array([falls, ~falls], int), 0]
        proved, seen = (
            np.sort(model.target.predictions(it, scales[:, None]), 0) for it in (proved, seen)
        )
    reached = Reached(seen[0], seen[1], lambda end: as_rows(points[end], end))
    return OutputRange(proved[0], proved[1], lambda: reached)


def _program(network: Weights) -> Program:
    """Return the network, and the softmax after it if it has several outputs."""
    step = Step(network.spec.d)
    starts = {step: 0}
    for layer, (weight, bias) in zip(network.spec.layers, network.pairs, strict=True):
        parts: list[tuple[Step, Map]] = [
            (source, Matrix(weight[:, start - layer.reads.start :][:, : source.size].astype(float)))
            for source, start in starts.items()
            if layer.reads.start <= start < layer.reads.stop
        ]
        step = Sum(len(bias), parts, weight.shape[1] + 1, bias.astype(float))
        if step.size:
            starts[step := Relu(step) if layer.relu else step] = layer.neurons.start
    return Program(softmax(step, (step.size,), 0, log=False) if step.size > 1 else step, _PRECISION)


def _by_name(ranges: Mapping[Any, Any] | None, names: list[str]) -> dict[str, Any]:
    if not isinstance(ranges, Mapping | None):
        raise DagnormError('Give the ranges as a dict by column, such as {"age": (30, 40)}.')
    given = {str(name): value for name, value in (ranges or {}).items()}
    for name in given.keys() - set(names):
        hint = suggestion(name, names) or f" Its columns are {quote_list(names)}."
        raise DagnormError(f"The model has no column {name!r}.{hint}")
    return given


def _seen(column: Column, *, with_unlisted: bool = False) -> Span:
    """Return what training saw of a column, or for a declared range all of that."""
    if isinstance(column, Categorical):
        first = -1 if with_unlisted else 0  # the position of every category that has no feature
        return Span(np.arange(first, column.size, dtype=float), is_list=True)
    if isinstance(column, Exposure):
        return Span(np.array([column.low, column.high]))
    if isinstance(column, Numeric | Date):
        line = column.parts[0] if isinstance(column, Date) else column
        return _range(column, *line.ends, missing=line.flagged)
    return _FIXED


def _span(column: Column, field: Field, given: Any) -> Span:
    """Read one value, a pair of ends, or a list of categories."""
    if not (column.size or isinstance(column, Exposure)):
        return _seen(column)
    cells = pd.Series(list(given) if pd.api.types.is_list_like(given) else [given], dtype=object)
    if isinstance(column, Categorical):
        with holding_notices():
            positions = column.read(pd.Series(read_vector(cells, column.name, field)[0]))
        if cells.empty or (positions < 0).any():
            found = "is empty" if cells.empty else f"holds {cells[positions.argmin()]!r}"
            known = [level for level in column.levels if level is not None]
            missing = ", or None for a missing one" if None in column.levels else ""
            raise DagnormError(
                f"The list for {column.name!r} {found}. Give some of the categories that the model "
                f"knows: {quote_list(known)}{missing}."
            )
        return Span(np.unique(positions), is_list=True)
    if len(cells) and cells.map(pd.api.types.is_bool).all():
        return Span(np.unique(cells.astype(float)), is_list=True)
    try:
        # An end without a time zone is in UTC, if the model's dates had one.
        read = read_vector(cells.infer_objects(), column.name, replace(field, zone=None))[0]
        ends = in_days(pd.Series(read)) if isinstance(column, Date) else read
    except DagnormError:
        ends = np.zeros(0)
    if len(ends) == 1 and np.isnan(ends[0]) and not isinstance(column, Exposure):
        return Span(ends, is_list=True)
    least = 0 if isinstance(column, Exposure) else -np.inf
    if len(ends) not in (1, 2) or not least < ends[0] <= ends[-1]:
        kind = "date, written like 2024-01-31" if isinstance(column, Date) else "finite number"
        if isinstance(column, Exposure):
            kind += " above 0"
        raise DagnormError(
            f"The range of {column.name!r} is {given!r}. Give one value, or a low and then a high "
            f"end. Each must be a {kind}."
        )
    if isinstance(column, Numeric | Date) and column.beyond(ends).max() > 0.05:
        notify(
            f"The range of {column.name!r} reaches past the values that the model was fitted on. "
            "The bounds hold for its predictions there too, but no training row supports those."
        )
    return _range(column, ends[0], ends[-1])


def _range(column: Column, low: float, high: float, *, missing: bool = False) -> Span:
    bends = column.bends if isinstance(column, Numeric) else ()
    marks = [low, high, *(bend for bend in bends if low < bend < high)]
    return Span(np.unique(marks), missing=missing, is_date=isinstance(column, Date))


def _cells(column: Column, values: Floats) -> Any:
    """Write a column's values as a user would."""
    if isinstance(column, Categorical):
        listed = column.levels + column.pooled
        unlisted = "(any other)" if None in listed else None
        return pd.Series(np.array([*listed, unlisted], object)[values.astype(int)])
    if isinstance(column, Date):
        return pd.to_datetime((values * 86_400e6).round(), unit="us")
    return values if column.size or isinstance(column, Exposure) else values * np.nan
