"""Reading a training table whose columns are features, labels, weights, groups or an order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument, quote_text
from dagnorm.io.disk import PathLike
from dagnorm.io.tables.columns import read_column
from dagnorm.io.tables.grid import MAX_COLUMNS, Grid
from dagnorm.io.tables.identifiers import is_mostly_distinct
from dagnorm.io.tables.options import Options
from dagnorm.io.tables.reading import Expected, label_field, open_table, read_training_rows
from dagnorm.io.tables.schema import Field

_FEW_CLASSES = 20  # A target of text with more values may be an ID, or numbers with stray words.
_WHOLE_NUMBER = r"-?(?:0|[1-9][0-9]{0,14})(?:\.0)?"


@dataclass(frozen=True)
class Roles:
    """The columns that have a role, by name. ``kinds`` override what the cells suggest."""

    target: str
    weight: str | None
    group: str | None
    order: str | None
    kinds: Expected
    ignored: Sequence[str]


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The arguments of an estimator's ``fit``."""

    X: pd.DataFrame
    y: pd.Series
    weights: pd.Series | None
    groups: pd.Series | None
    order: pd.Series | None

    @property
    def has_classes(self) -> bool:
        return self.y.dtype != float


def read_roles(
    table: PathLike, roles: Roles, task: str | None, options: Options, max_features: int
) -> TrainingRows:
    """Read a table. Weights and groups are not features, but the column of the order may be."""
    target = roles.target
    aside = [name for name in (roles.weight, roles.group) if name]
    kinds = dict(roles.kinds)
    if task:
        kinds[target] = label_field(target, task)
    most = min(max_features + 1 + len(aside) + len(roles.ignored), MAX_COLUMNS)
    grid = open_table(table, [target], options, most)
    for name in filter(None, [*aside, roles.order]):
        if grid.find(name) == grid.find(target):
            raise DagnormError(
                f"{name!r} is the target, so it can play no other part. Name another."
            )
    rows = read_training_rows(grid, target, kinds, [*roles.ignored, *aside])

    def column(name: str | None, field: Field | None) -> pd.Series | None:
        if name is None:
            return None
        if (name := grid.names[grid.find(name)]) in rows:
            return rows[name]
        cells = grid.on_lines(rows.index).cells(grid.find(name), can_override=field is None)
        return pd.Series(read_column(cells, field)[0], rows.index, name=name)

    return TrainingRows(
        rows.iloc[:, :-1],
        _labels(grid, rows[target], asked=target in kinds),
        column(roles.weight, Field("", "number")),
        grid.on_lines(rows.index).series(roles.group) if roles.group else None,
        column(roles.order, kinds.get(roles.order or "")),
    )


def _labels(grid: Grid, y: pd.Series, *, asked: bool) -> pd.Series:
    """Check that the target can be learnt, and make numbered classes integers."""
    name = quote_text(y.name)
    as_classes, as_numbers = argument("task", "classification"), argument("task", "regression")
    if y.dtype.kind == "M":
        raise DagnormError(f"The target {name} holds dates. Predict a number of days instead.")
    if y.dtype == float and not asked and y.nunique() == 2:
        values = f"{y.min():.15g} and {y.max():.15g}"
        notify(f"{name} holds only {values}. To predict it as classes, pass {as_classes}.")
    if y.dtype != "category":
        return y
    levels = y.cat.categories
    if not asked and len(levels) > _FEW_CLASSES and is_mostly_distinct(len(levels), len(y), len(y)):
        raise DagnormError(
            f"{grid.file}: the target {name} is text with {len(levels):,} values, such as "
            f"{quote_text(levels[-1])}. If they are classes, pass {as_classes}. If they are "
            f"numbers, {as_numbers} names the first cell that is not."
        )
    whole = levels.str.fullmatch(_WHOLE_NUMBER).all()
    return y.astype(object).astype(float).astype(int) if whole else y
