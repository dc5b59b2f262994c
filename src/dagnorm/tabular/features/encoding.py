"""The map from a whole table to features in [−1, 1]."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.declared_ranges import Range, read_range
from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError, notify, suggestion
from dagnorm.io.tables.dates import in_days
from dagnorm.io.tables.schema import kind_of
from dagnorm.tabular.features.columns import (
    Categorical,
    Column,
    Date,
    Exposure,
    Numeric,
    Ordered,
    Ordinal,
    Unused,
)
from dagnorm.tabular.features.sparse import RowIndex, SparseFeatures

MOST_FEATURES = 10_000
MOST_CELLS = 10**9
_BATCH_CELLS = 2**21
# A few new rows always fall just outside the training range, and get no notice.
_NEAR, _FEW = 0.05, 0.05

ColumnValues = Sequence[Floats]
"""What `Encoding.read` makes of a table: one array for each column."""


def take_rows(values: ColumnValues, rows: RowIndex) -> ColumnValues:
    return [cells[rows] for cells in values]


def declared_columns(
    frame: pd.DataFrame,
    x_range: Range | Mapping[Any, Range] | None,
    categories: Mapping[Any, Sequence[Any]] | None,
) -> dict[str, Column]:
    """Return, by name, the columns whose encoding the user fixed."""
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
            if name not in known and kind_of(cells) == "number"
        }
    for name, pair in ranges.items():
        if name in known:
            raise DagnormError(f"{name!r} is in both x_range and categories. Remove one.")
        low, high = map(float, read_range(pair, (), f"x_range[{name!r}]"))
        known[name] = Numeric(name, low, high, fill=low / 2 + high / 2)
    return known


def most_features(rows: int) -> int:
    return min(MOST_FEATURES, MOST_CELLS // max(rows, 1))


def check_size(rows: int, features: int) -> None:
    if features > most_features(rows):
        raise DagnormError(
            f"{rows:,} rows encode to {features:,} features each, or more. The limits are "
            f"{MOST_FEATURES:,} features and {MOST_CELLS:,} cells. Drop columns, merge rare "
            "categories, or fit on a sample of the rows."
        )


@dataclass(frozen=True)
class Encoding:
    """The ``columns`` in the order of the table."""

    columns: tuple[Column, ...]

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        declared: Mapping[str, Column] | None = None,
        rows: Any = slice(None),
    ) -> Encoding:
        """Fit what was not declared, on ``rows`` alone. A column's kind comes from its type."""
        columns, size = [], 0
        for label, cells in frame.items():
            columns.append((declared or {}).get(str(label)) or _fitted(str(label), cells, rows))
            check_size(len(frame), size := size + columns[-1].size)
        if not size:
            raise DagnormError("Every column is empty in the training rows. Add one with values.")
        return cls(tuple(columns))

    @cached_property
    def size(self) -> int:
        return sum(column.size for column in self.columns)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def owners(self) -> NDArray[np.intp]:
        """The column that each feature comes from."""
        return np.repeat(np.arange(len(self.columns)), [column.size for column in self.columns])

    @cached_property
    def exposure_column(self) -> int | None:
        """The position of the column that multiplies the prediction, if there is one."""
        for j, column in enumerate(self.columns):
            if isinstance(column, Exposure):
                return j
        return None

    def exposures(self, values: ColumnValues) -> Floats:
        """Return each row's exposure, which is 1 where there is no such column."""
        if self.exposure_column is None:
            return np.ones(len(values[0]))
        return values[self.exposure_column]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(column.size for column in self.columns)]

    def by_column(self, per_feature: Floats) -> list[Floats]:
        """Split the last axis."""
        return [per_feature[..., start:stop] for start, stop in pairwise(self._starts)]

    def refine(self, values: ColumnValues, ramps: Sequence[int | None]) -> Encoding:
        """Add about so many ramps to each column that can take them. None leaves a column out."""
        columns = list(self.columns)
        for j, (column, count) in enumerate(zip(self.columns, ramps, strict=True)):
            if count is None:
                columns[j] = Unused(column.name, column.kind)
            elif count > 1 and isinstance(column, Ordered):
                columns[j] = column.with_ramps(values[j], count)
        return Encoding(tuple(columns))

    def without_cycles(self, which: Iterable[int]) -> Encoding:
        """Leave the dates among these columns only their trend."""
        columns = list(self.columns)
        for j in which:
            if isinstance(column := columns[j], Date):
                columns[j] = replace(column, parts=column.parts[:1])
        return Encoding(tuple(columns))

    def merge(self, other: Encoding) -> Encoding:
        """Add the knots of a refinement of these columns."""
        pairs: Any = zip(self.columns, other.columns, strict=True)
        return Encoding(tuple(a.merge(b) if isinstance(b, Ordered) else a for a, b in pairs))

    def convert(self, weights: Floats, finer: Encoding) -> Floats:
        """Return weights on a merged encoding's features that give the same sums."""
        converted = np.zeros((len(weights), finer.size))
        parts = self.by_column(weights), finer.by_column(converted)
        columns: Any = self.columns, finer.columns
        for own, new, part, into in zip(*columns, *parts, strict=True):
            if own.size:
                into[:] = part if own == new else own.convert(part, new)
        return converted

    def read(self, frame: pd.DataFrame) -> ColumnValues:
        """Read a typed table, and give notice of the cells that the encoding does not know."""
        return [np.asarray(cells, float) for cells in self.read_without_copy(frame)]

    def read_without_copy(self, frame: pd.DataFrame) -> ColumnValues:
        """Do as `read` does, but leave numbers in their own dtype, so that none is copied."""
        return [c.read(cells) for c, (_, cells) in zip(self.columns, frame.items(), strict=True)]

    def clipped_rows(self, values: ColumnValues) -> int:
        """Count the rows with a value outside its column's range."""
        clipped = np.zeros(len(values[0]), bool)
        for _, beyond in self._beyond(values):
            clipped |= beyond > 0
        return int(clipped.sum())

    def note_clipping(self, values: ColumnValues) -> None:
        """Give notice of columns that lie outside their ranges by much, or in many rows."""
        found = [
            f"{name!r} in {format_count(int(np.count_nonzero(beyond)), 'row')}"
            for name, beyond in self._beyond(values)
            if beyond.max() > _NEAR or np.mean(beyond > 0) > _FEW
        ]
        if found:
            more = f" and {len(found) - 5:,} more columns" * (len(found) > 5)
            notify(
                f"Some values lie outside the range that the model was fitted on: "
                f"{', '.join(found[:5])}{more}, of {len(values[0]):,}. They are read as the "
                "nearest end of that range, as the model does not extrapolate."
            )

    def features(
        self, values: ColumnValues, rows: Any = slice(None), dtype: Any = np.float64
    ) -> SparseFeatures:
        """Return the features of some rows."""
        index, value, spans, line, start = [], [], [], np.zeros(self.size), 0
        for column, cells in zip(self.columns, values, strict=True):
            cells = cells[rows]
            for block in column.blocks(cells):
                index += [np.full(len(cells), start + at, np.uint16) for at in block.indices]
                value += [np.asarray(entry, dtype) for entry in block.values]
                if block.line is not None:
                    spans.append((start, start + block.size))
                    line[start : start + block.size] = block.line
                start += block.size
        indices, entries = (np.ascontiguousarray(np.array(it).T) for it in (index, value))
        return SparseFeatures(indices, entries, np.array(spans, np.int64).reshape(-1, 2), line)

    def batches(self, values: ColumnValues) -> Iterator[SparseFeatures]:
        """Yield the features of some rows at a time, so that memory stays bounded."""
        step, tables = max(_BATCH_CELLS // self.size, 64), dict[Any, Any]()
        for start in range(0, len(values[0]), step):
            yield replace(self.features(values, slice(start, start + step)), knot_cache=tables)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Encoding:
        return cls(tuple(map(_column_from_json, document["columns"])))

    def _beyond(self, values: ColumnValues) -> Iterator[tuple[str, Floats]]:
        pairs = zip(self.columns, values, strict=True)
        ordered = ((c, cells) for c, cells in pairs if isinstance(c, Ordered))
        return ((c.name, c.beyond(np.asarray(cells, float))) for c, cells in ordered)


def _fitted(name: str, cells: pd.Series, rows: Any) -> Column:
    if (kind := kind_of(cells)) == "category":
        column = Categorical.fit(name, cells.iloc[rows])
        return Unused(name) if column.levels == (None,) else column
    values = (in_days(cells) if kind == "date" else cells.to_numpy(float))[rows]
    if np.isnan(values).all():
        return Unused(name, kind)
    return (Date if kind == "date" else Numeric).fit(name, values)


def _column_from_json(column: dict[str, Any]) -> Any:
    if "levels" in column:
        lists = {name: tuple(column.get(name, ())) for name in ("levels", "pooled")}
        return (Ordinal if "ordered" in column else Categorical)(**column | lists)
    if "parts" in column:
        return Date(column["name"], tuple(map(_column_from_json, column["parts"])))
    if "knots" in column:
        return replace(Numeric(**column), knots=tuple(column["knots"]))
    return (Exposure if "multiplies" in column else Unused)(**column)


def _by_name(given: Mapping[Any, Any] | None, names: Sequence[str], what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise DagnormError(f"{what} must be a dict whose keys are columns.")
    named = {str(name): value for name, value in (given or {}).items()}
    for name in named.keys() - set(names):
        hint = suggestion(name, names) or " Use a column's name, or its position in an array."
        raise DagnormError(f"{what} names {name!r}, which is not a column.{hint}")
    return named
