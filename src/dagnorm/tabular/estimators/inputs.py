"""What a user passes to an estimator: features, labels, weights, groups and an order."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, holding_notices, suggestion
from dagnorm._common.wording import argument, quote_text, row_name
from dagnorm.io.tables.categories import factorize_spellings, spelling
from dagnorm.io.tables.frames import (
    as_frame,
    as_vector,
    check_same_order,
    read_frame,
    read_vector,
)
from dagnorm.io.tables.new_columns import read_new_columns
from dagnorm.io.tables.schema import Field, Schema
from dagnorm.tabular.estimators.groups import Groups
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.settings import Settings
from dagnorm.tabular.features.columns import Exposure
from dagnorm.tabular.features.encoding import ColumnValues, check_size
from dagnorm.tabular.targets import Target
from dagnorm.tabular.targets.base import Labels


@dataclass(frozen=True, eq=False)
class TrainingTable:
    """The rows of a fit.

    Attributes:
        frame: The features, as columns of numbers, categories and dates.
        order: Each row's rank.
        exposure: The values of ``exposure_column``, or 1 for each row.
        target_name: The name of the labels, if they came as a named Series.
        rankings: The levels of each ordered pandas Categorical, from the lowest, by its name.
    """

    frame: pd.DataFrame
    schema: Schema
    labels: Labels
    weights: Floats
    groups: Groups | None
    order: NDArray[np.intp] | None
    exposure_column: Exposure | None
    exposure: Floats
    target_name: str | None
    rankings: Mapping[str, tuple[str | None, ...]]

    @property
    def is_weighted(self) -> bool:
        return bool(self.weights.min() < self.weights.max())


def read_training_table(
    X: Any, y: Any, sample_weight: Any, groups: Any, order: Any, target: Target, settings: Settings
) -> TrainingTable:
    frame = as_frame(X)
    check_size(*frame.shape)
    check_same_order(X, y=y, sample_weight=sample_weight, groups=groups, order=order)
    rows = len(frame)
    labels, label_field = target.read(y, rows)
    rankings = {
        str(name): tuple(dict.fromkeys(map(spelling, dtype.categories)))
        for name, dtype in frame.dtypes.items()
        if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered
    }
    frame, columns = read_frame(frame, _declared_fields(settings))
    exposure_column, exposure = _read_exposure(frame, getattr(settings, "exposure", None))
    return TrainingTable(
        frame=frame,
        schema=Schema(columns, label_field),
        labels=labels,
        weights=_read_weights(sample_weight, rows),
        groups=read_groups(groups, rows),
        order=_read_order(order, rows),
        exposure_column=exposure_column,
        exposure=exposure,
        target_name=_name(y),
        rankings=rankings,
    )


def read_new_values(X: Any, fitted: Fitted, estimator: str) -> ColumnValues:
    """Return the encoding's values for a new table. Numbers keep their dtype, and are no copy."""
    encoding = fitted.model.encoding
    fields = fitted.full_schema.columns
    typed, index = read_new_columns(X, fields, named=fitted.named, estimator=estimator)
    if (j := encoding.exposure_column) is not None:  # its refusal names a row by the index
        typed[j] = pd.Series(typed[j], index, copy=False)
    return [column.read(cells) for column, cells in zip(encoding.columns, typed, strict=True)]


def read_groups(groups: Any, rows: int) -> Groups | None:
    """Number the groups. Rows without one form a group together."""
    if groups is None:
        return None
    name = argument("groups")
    values = read_vector(as_vector(groups, name, rows), name, Field(name, "category"))[0]
    codes, names = factorize_spellings(pd.Series(values))
    codes, used = pd.factorize(codes)
    return Groups(codes, tuple(names[code] or "" for code in used), _name(groups))


def _declared_fields(settings: Settings) -> dict[str, Field]:
    """Return the columns whose kind the settings give. The encoding checks the settings."""
    fields = []
    if isinstance(settings.x_range, Mapping):
        fields += [Field(str(name), "number") for name in settings.x_range]
    exposure = getattr(settings, "exposure", None)  # only a regressor has one
    if exposure is not None:
        fields.append(Field(str(exposure), "number"))
    categories = settings.categories if isinstance(settings.categories, Mapping) else {}
    for name, levels in categories.items():
        known = tuple(map(spelling, levels)) if isinstance(levels, Collection) else ()
        fields.append(Field(str(name), "category", levels=known))
    return {field.name: field for field in fields}


def _read_order(order: Any, rows: int) -> NDArray[np.intp] | None:
    """Rank numbers, dates, or the levels of an ordered category. Other text has no order."""
    if order is None:
        return None
    name = argument("order")
    keys = given = as_vector(order, name, rows)
    if not (given.dtype.kind in "iu" or getattr(given.dtype, "ordered", False)):
        cells = given.astype(object) if given.dtype == "category" else given
        with holding_notices():  # they are about units and gaps, which do not affect ranks
            keys, _ = read_vector(cells, name)
        if isinstance(keys, pd.Categorical):
            if not all(map(str.isdecimal, keys.categories)):
                raise DagnormError(
                    f"{name} needs numbers or dates, and holds text such as "
                    f"{quote_text(keys.categories[-1])}. Give a column that has an order."
                )
            keys = pd.Series(keys).astype(object).map(int, na_action="ignore")
    ranks = pd.factorize(keys, sort=True)[0]
    if (missing := ranks < 0).any():
        raise DagnormError(
            f"The order is missing in {missing.sum():,} of the rows, and first in "
            f"{row_name(given, int(missing.argmax()))}. Fill it in, or drop them."
        )
    return ranks


def _read_exposure(frame: pd.DataFrame, name: object) -> tuple[Exposure | None, Floats]:
    if name is None:
        return None, np.ones(len(frame))
    names = [str(label) for label in frame.columns]
    if not isinstance(name, str | Integral) or str(name) not in names:
        named = repr(name) if isinstance(name, str | Integral) else f"a {type(name).__name__}"
        hint = suggestion(str(name), names) or " Give a column's name, or its position in an array."
        raise DagnormError(f"{argument('exposure')} is {named}, which is not a column.{hint}")
    values = Exposure(str(name)).read(frame.iloc[:, names.index(str(name))])
    return Exposure(str(name), low=float(values.min()), high=float(values.max())), values


def _read_weights(sample_weight: Any, rows: int) -> Floats:
    if sample_weight is None:
        return np.ones(rows)
    name = argument("sample_weight")
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = read_vector(as_vector(given, name, rows), name, Field(name, "number"))[0]
    if (wrong := ~(weights >= 0)).any():
        raise DagnormError(
            f"In {row_name(given, int(wrong.argmax()))}: {_name(given) or name!r} is missing or "
            f"negative. {name} must hold one finite number for each row, and no negative weight."
        )
    if not weights.any():
        raise DagnormError(f"{name} is zero in every row. Give at least one a weight above zero.")
    return weights / weights.max()


def _name(column: object) -> str | None:
    return column.name if isinstance(column, pd.Series) and isinstance(column.name, str) else None
