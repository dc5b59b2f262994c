"""What a user passes to an estimator: features, labels, weights, groups and an order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.validation import check_array

from dagnorm.arrays import Floats, on_host
from dagnorm.errors import DagnormError
from dagnorm.estimators.groups import Groups
from dagnorm.estimators.model import Fitted
from dagnorm.features.encoding import ColumnValues, check_size
from dagnorm.tables.cells import spelled
from dagnorm.tables.frames import as_frame, judge, matched, with_remedy
from dagnorm.tasks import Task
from dagnorm.wording import argument


@dataclass(frozen=True, eq=False)
class Table:
    """The rows of a fit. ``order`` is each row's rank, and ``target`` the labels' name."""

    frame: pd.DataFrame
    labels: NDArray[Any]
    weights: Floats
    groups: Groups | None
    order: NDArray[np.intp] | None
    target: str | None


def read_training_table(
    X: Any, y: Any, sample_weight: Any, groups: Any, order: Any, task: Task
) -> Table:
    frame = as_frame(X)
    check_size(*frame.shape)
    rows = len(frame)
    labels, weights = task.read(y, rows), _read_weights(sample_weight, rows)
    judge(frame)
    return Table(
        frame, labels, weights, read_groups(groups, rows), _read_order(order, rows), _name(y)
    )


def read_features(X: Any, fitted: Fitted, estimator: str) -> ColumnValues:
    """Return the model's columns of a new table, as its encoding reads them."""
    encoding = fitted.model.encoding
    frame = matched(as_frame(X), encoding.names, named=fitted.named, estimator=estimator)
    return encoding.read(frame)


def read_groups(groups: Any, rows: int) -> Groups | None:
    """Number the groups. Rows without one form a group together."""
    if groups is None:
        return None
    codes, names = spelled(_one_for_each_row(groups, rows, "groups"))
    of_name, distinct = pd.factorize(pd.Series(names, dtype=object).fillna(""))
    codes, used = pd.factorize(of_name[codes])
    return Groups(codes, tuple(distinct[used]), _name(groups))


def _read_order(order: Any, rows: int) -> NDArray[np.intp] | None:
    if order is None:
        return None
    ranks = pd.factorize(_one_for_each_row(order, rows, "order"), sort=True)[0]
    if (ranks < 0).any():
        raise DagnormError(
            f"The order is missing in {(ranks < 0).sum():,} of the rows. Fill it in, or drop them."
        )
    return ranks


def _read_weights(sample_weight: Any, rows: int) -> Floats:
    if sample_weight is None:
        return np.ones(rows)
    name = argument("sample_weight")
    with with_remedy(f"{name} must hold one finite number for each row."):
        given = on_host(sample_weight)
        given = np.full(rows, given) if np.isscalar(given) else given
        weights = check_array(given, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,):
        raise DagnormError(f"{name} has shape {weights.shape}. Give one for each of {rows:,} rows.")
    if weights.min() < 0 or not weights.any():
        raise DagnormError(f"{name} must hold no negative weight, and at least one above zero.")
    return weights / weights.max()


def _one_for_each_row(values: Any, rows: int, name: str) -> pd.Series:
    if np.shape(values) != (rows,):
        raise DagnormError(
            f"{argument(name)} has shape {np.shape(values)}. Give one value for each row."
        )
    return pd.Series(values)


def _name(column: Any) -> str | None:
    return column.name if isinstance(column, pd.Series) and isinstance(column.name, str) else None
