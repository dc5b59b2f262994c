"""The map from a table to features in [−1, 1], and from labels to the unit scale."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError, suggestion
from dagnorm.ranges import Range, read_range
from dagnorm.tables.cells import holds_numbers
from dagnorm.tables.features import Categorical, Column, Numeric

OFFSET = 0.5
"""What is added to the network's output, so that the zero network predicts the middle."""

MOST_FEATURES = 10_000
MOST_CELLS = 10**9
_BATCH_CELLS = 2**20

ColumnValues = Sequence[Floats]
"""What `Encoding.read` makes of a table: one array for each column."""


@dataclass(frozen=True)
class Declaration:
    """The parts of an encoding that the user fixed, with None for each part left to the data."""

    names: tuple[str, ...]
    columns: tuple[Column | None, ...]
    y_range: tuple[float, float] | None

    @classmethod
    def read(
        cls,
        frame: pd.DataFrame,
        x_range: Range | Mapping[Any, Range] | None,
        y_range: Range | None,
        categories: Mapping[Any, Sequence[Any]] | None,
    ) -> Declaration:
        names = tuple(map(str, frame.columns))
        known: dict[str, Column] = {}
        for name, levels in _by_name(categories, names, "categories").items():
            if isinstance(levels, str) or not hasattr(levels, "__len__") or not len(levels):
                raise DagnormError(f"categories[{name!r}] must list the column's categories.")
            known[name] = Categorical.declared(name, levels)
        if x_range is None or isinstance(x_range, Mapping):
            ranges = _by_name(x_range, names, "x_range")
        else:
            ends = zip(*read_range(x_range, (len(names),), "x_range"), strict=True)
            ranges = {
                name: pair
                for name, pair, (_, cells) in zip(names, ends, frame.items(), strict=True)
                if name not in known and holds_numbers(name, cells)
            }
        for name, pair in ranges.items():
            if name in known:
                raise DagnormError(f"{name!r} is in both x_range and categories. Remove one.")
            low, high = map(float, read_range(pair, (), f"x_range[{name!r}]"))
            known[name] = Numeric(name, low, high, fill=low / 2 + high / 2)
        labels = None
        if y_range is not None:
            labels = low, high = tuple(map(float, read_range(y_range, (), "y_range")))
            if low == high:
                raise DagnormError("y_range must have a finite width above 0. Pass (low, high).")
        return cls(names, tuple(map(known.get, names)), labels)

    @property
    def complete(self) -> bool:
        return self.y_range is not None and None not in self.columns

    def fit(self, frame: pd.DataFrame, y: Floats, rows: Any) -> Encoding:
        """Fit what was not declared, on ``rows`` alone. A column's kind comes from its type."""
        columns = tuple(
            column
            or (Numeric if holds_numbers(name, cells) else Categorical).fit(name, cells.iloc[rows])
            for name, column, (_, cells) in zip(
                self.names, self.columns, frame.items(), strict=True
            )
        )
        low, high = self.y_range or (float(y[rows].min()), float(y[rows].max()))
        if low == high:
            low, high = low - max(abs(low), 1) / 2, high + max(abs(high), 1) / 2
        if not math.isfinite(high - low):
            raise DagnormError("The labels span more than a float can hold. Rescale them.")
        encoding = Encoding(columns, low, high)
        if encoding.size > MOST_FEATURES or encoding.size * len(y) > MOST_CELLS:
            raise DagnormError(
                f"{len(y):,} rows encode to {encoding.size:,} features each. The limits are "
                f"{MOST_FEATURES:,} features and {MOST_CELLS:,} cells. Drop columns, merge rare "
                "categories, or fit on a sample of the rows."
            )
        return encoding


@dataclass(frozen=True)
class Encoding:
    """The ``columns`` in the order of the table, and the labels' range."""

    columns: tuple[Column, ...]
    y_low: float
    y_high: float

    @property
    def size(self) -> int:
        return sum(column.size for column in self.columns)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def owners(self) -> NDArray[np.intp]:
        """The column that each feature comes from."""
        return np.repeat(np.arange(len(self.columns)), [column.size for column in self.columns])

    def by_column(self, per_feature: Floats) -> list[Floats]:
        return np.split(per_feature, np.cumsum([column.size for column in self.columns])[:-1])

    def with_ramps(self, values: ColumnValues, chosen: Sequence[int], count: int) -> Encoding:
        columns = [
            column.with_ramps(cells, count)
            if i in chosen and isinstance(column, Numeric)
            else column
            for i, (column, cells) in enumerate(zip(self.columns, values, strict=True))
        ]
        return replace(self, columns=tuple(columns))

    def read(self, frame: pd.DataFrame) -> ColumnValues:
        """Check the table's cells, and give notice of those that the encoding does not know."""
        return [c.read(cells) for c, (_, cells) in zip(self.columns, frame.items(), strict=True)]

    def batches(self, values: ColumnValues, *, clip: bool = True) -> Iterator[tuple[slice, Floats]]:
        """Yield some rows and their features at a time, so that memory stays bounded."""
        step, n = max(_BATCH_CELLS // self.size, 1024), len(values[0])
        for start in range(0, n, step):
            rows = slice(start, min(start + step, n))
            features = np.empty((self.size, rows.stop - start))
            for column, cells, out in zip(
                self.columns, values, self.by_column(features), strict=True
            ):
                column.write(cells[rows], out)
            yield rows, np.ascontiguousarray((features.clip(-1, 1) if clip else features).T)

    def features(self, values: ColumnValues, chosen: Any = slice(None)) -> NDArray[np.float32]:
        """Return the ``chosen`` features of all rows, for training."""
        features = np.empty((len(values[0]), len(self.owners[chosen])), np.float32)
        for rows, batch in self.batches(values):
            features[rows] = batch[:, chosen]
        return features

    def targets(self, y: Floats) -> Floats:
        """Return what the network should output for these labels."""
        return (y.clip(self.y_low, self.y_high) - self.y_low) / (self.y_high - self.y_low) - OFFSET

    def labels(self, outputs: Floats) -> Floats:
        """Return the predictions that the network's outputs stand for."""
        unclipped = self.y_low + (outputs + OFFSET).clip(0, 1) * (self.y_high - self.y_low)
        return np.minimum(unclipped, self.y_high)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Encoding:
        columns = tuple(
            Categorical(column["name"], tuple(column["levels"]))
            if "levels" in column
            else Numeric(**column | {"knots": tuple(column["knots"])})
            for column in document["columns"]
        )
        return cls(columns, float(document["y_low"]), float(document["y_high"]))


def _by_name(given: Mapping[Any, Any] | None, names: Sequence[str], what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise DagnormError(f"{what} must be a dict whose keys are columns.")
    named = {str(name): value for name, value in (given or {}).items()}
    for name in named:
        if name not in names:
            hint = suggestion(name, names) or " Use a column's name, or its position in an array."
            raise DagnormError(f"{what} names {name!r}, which is not a column.{hint}")
    return named
