"""Reading the table for ``dagnorm fit``, with each column in the role that a flag gives it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from dagnorm.errors import DagnormError, notify
from dagnorm.features.encoding import MOST_FEATURES
from dagnorm.tables.grid import Grid, Options
from dagnorm.tables.judging import text_fault
from dagnorm.tables.reading import as_typed, open_table
from dagnorm.wording import shown

_KINDS = {"regression": "number", "classification": "category"}


@dataclass(frozen=True)
class Roles:
    """The columns that flags name, but for those whose type they overrule."""

    target: str
    weight: str | None
    group: str | None
    order: str | None


@dataclass(frozen=True, eq=False)
class TrainingRows:
    X: pd.DataFrame
    y: pd.Series
    weights: pd.Series | None
    groups: pd.Series | None
    order: pd.Series | None

    @property
    def has_classes(self) -> bool:
        return self.y.dtype != float


def read_training_rows(
    table: Path, roles: Roles, task: str | None, kinds: Mapping[str, str], options: Options
) -> TrainingRows:
    """A weight or a group is no feature. The column that orders the rows may be one."""
    target, aside = roles.target, list(filter(None, [roles.weight, roles.group]))
    if task not in (None, *_KINDS):
        raise DagnormError(f"--task must be regression or classification, not {task!r}.")
    unread = 1 + len(aside) + sum(kind == "ignore" for kind in kinds.values())
    most = min(MOST_FEATURES + unread, options.max_columns)
    grid = open_table(table, [target], replace(options, max_columns=most))
    for name in filter(None, [*aside, roles.order]):
        if grid.find(name) == grid.find(target):
            raise DagnormError(
                f"{name!r} is the target, so it can play no other part. Name another."
            )
    told = {**kinds, **dict.fromkeys(aside, "ignore")} | ({target: _KINDS[task]} if task else {})
    rows = as_typed(grid, target, None, told)
    X, y = rows.iloc[:, :-1], _labels(grid, rows[target], asked=target in told)
    grid = grid.select(pd.Index(grid.lines).isin(rows.index))
    groups = None if roles.group is None else pd.Series(grid.texts(grid.find(roles.group)))
    weights = _filled(grid, X, roles.weight, "--weight", "number")
    return TrainingRows(
        X, y, weights, groups, _filled(grid, X, roles.order, "--order-by", "either")
    )


def _labels(grid: Grid, y: pd.Series, *, asked: bool) -> pd.Series:
    name = shown(y.name)
    if y.dtype.kind == "M":
        raise DagnormError(f"The target {name} holds dates. Predict a number of days instead.")
    if y.dtype == float and not asked and set(y.unique()) == {0, 1}:
        notify(f"{name} holds only 0 and 1. To predict it as classes, pass --task classification.")
    if y.dtype != "category":
        return y
    levels = y.cat.categories
    if not asked and len(levels) > 20 and text_fault(len(levels), len(y), len(y)):
        raise DagnormError(
            f"{grid.file}: the target {name} is text with {len(levels):,} values, such as "
            f"{shown(levels[-1])}. If they are classes, pass --task classification. If they are "
            "numbers, --task regression names the first cell that is not."
        )
    whole = levels.str.fullmatch(r"-?(?:0|[1-9][0-9]{0,14})(?:\.0)?").all()
    return y.astype(object).astype(float).astype(int) if whole else y


def _filled(grid: Grid, X: pd.DataFrame, name: str | None, flag: str, kind: str) -> Any:
    if name is None:
        return None
    name = grid.names[grid.find(name)]
    cells = X[name] if name in X else as_typed(grid, None, {name: kind}, {})[name]
    if cells.dtype == "category":
        raise DagnormError(f"{flag} needs numbers or dates, and {name!r} is text. Name another.")
    if (wrong := cells.isna() | (kind == "number" and cells < 0)).any():
        raise DagnormError(
            f"{grid.where(int(wrong.argmax()))}: {name!r} is missing"
            f"{' or negative' * (kind == 'number')}, and {flag} needs it. Correct it, or delete "
            "the row."
        )
    return cells
