"""The map from a whole table to the features that a network reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray

from dagnorm._common.arrays import Floats, reuse_freed_memory
from dagnorm._common.declared_ranges import Range, read_range
from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError, notify, suggestion
from dagnorm._common.wording import argument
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
    number_of,
)
from dagnorm.tabular.features.layout import ColumnValues, Layout
from dagnorm.tabular.features.sparse import ALL_ROWS, KnotCache, RowIndex, SparseFeatures

MOST_FEATURES = 10_000
MOST_CELLS = 10**9
_BATCH_CELLS, _FEWEST_BATCH_ROWS = 2**21, 64
# A few new rows always fall just outside the training range. A column gets a notice only if a value
# lies further out than this share of the range, or more than this share and number of rows do.
_NEAR, _NEAR_IF_CONTINUED = 0.05, 0.15
_FEW_SHARE, _FEW_ROWS = 0.05, 10
_MOST_NAMED_COLUMNS = 5
_CONTINUED = "The model continues its slope a little past that range, and is flat further out."
_CLIPPED = "They are read as the nearest end of that range."

_T = TypeVar("_T")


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
    else:  # one range for all numeric columns, or an array of ends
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
        rows: RowIndex = ALL_ROWS,
    ) -> Encoding:
        """Fit what was not declared, on ``rows`` alone. A column's kind comes from its type."""
        columns, size = [], 0
        for label, cells in frame.items():
            name = str(label)
            column = (
                declared[name] if declared and name in declared else _fit_column(name, cells, rows)
            )
            columns.append(column)
            size += column.size
            check_size(len(frame), size)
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

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.columns)

    def by_column(self, per_feature: Floats) -> list[Floats]:
        """Split the last axis, which runs over the features, into a view for each column."""
        return [per_feature[..., start:stop] for start, stop in pairwise(self._starts)]

    def refine(self, values: ColumnValues, ramps: Sequence[int | None]) -> Encoding:
        """Add about ``ramps[j]`` ramps to each number or date j. None leaves a column out."""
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
        columns = list(self.columns)
        for j, (own, refined) in enumerate(zip(self.columns, other.columns, strict=True)):
            if isinstance(own, Ordered) and isinstance(refined, Ordered):
                columns[j] = own.merge(refined)
        return Encoding(tuple(columns))

    def convert(self, weights: Floats, finer: Encoding) -> Floats:
        """Return weights on a merged encoding's features that give the same sums."""
        converted = np.zeros((len(weights), finer.size))
        sources, destinations = self.by_column(weights), finer.by_column(converted)
        for j, (own, new) in enumerate(zip(self.columns, finer.columns, strict=True)):
            if own == new:
                destinations[j][:] = sources[j]
            elif isinstance(own, Ordered) and isinstance(new, Ordered):
                destinations[j][:] = own.convert(sources[j], new)
        return converted

    def read(self, frame: pd.DataFrame) -> ColumnValues:
        """Read a typed table, and give notice of the cells that the encoding does not know."""
        pairs = zip(self.columns, frame.items(), strict=True)
        return [np.asarray(column.read(cells), float) for column, (_, cells) in pairs]

    def clipped_rows(self, values: ColumnValues) -> int:
        """Count the rows with a value that lies beyond where its features stop moving."""
        clipped = np.zeros(len(values[0]), bool)
        for column, cells in self._ordered(values):
            bends = number_of(column).bends
            clipped |= (cells < bends[0]) | (cells > bends[-1])
        return int(clipped.sum())

    def note_clipping(self, values: ColumnValues) -> None:
        """Give notice of columns that lie outside their ranges by much, or in many rows."""
        rows, found, is_continued = len(values[0]), [], False
        for column, cells in self._ordered(values):
            number = number_of(column)
            low, high = number.expected_range
            if not np.count_nonzero((cells < low) | (cells > high)):
                continue
            beyond = column.beyond(cells)
            near = _NEAR_IF_CONTINUED if number.stops and not number.is_trend else _NEAR
            outside = int(np.count_nonzero(beyond))
            if beyond.max() <= near and outside <= max(_FEW_SHARE * rows, _FEW_ROWS):
                continue
            if number.is_trend and (later := int((cells > number.stops[1]).sum())):
                _note_end_of_trend(column, later)
            else:
                found.append(f"{column.name!r} in {format_count(outside, 'row')}")
                is_continued |= bool(number.stops)
        if found:
            named = ", ".join(found[:_MOST_NAMED_COLUMNS])
            if len(found) > _MOST_NAMED_COLUMNS:
                named += f" and {len(found) - _MOST_NAMED_COLUMNS:,} more columns"
            notify(
                f"Some values lie outside the range that the model was fitted on: {named}, of "
                f"{rows:,}. {_CONTINUED if is_continued else _CLIPPED}"
            )

    def features(
        self, values: ColumnValues, rows: RowIndex = ALL_ROWS, dtype: DTypeLike = np.float64
    ) -> SparseFeatures:
        """Return the features of some rows."""
        chosen = values if rows is ALL_ROWS else take_rows(values, rows)
        return self._layout.features(chosen, dtype)

    def batches(self, values: ColumnValues) -> Iterator[SparseFeatures]:
        """Yield the features of some rows at a time, so that memory stays bounded."""
        step = max(_BATCH_CELLS // self.size, _FEWEST_BATCH_ROWS)
        knot_cache: KnotCache = {}
        reuse_freed_memory()
        for start in range(0, len(values[0]), step):
            yield replace(self.features(values, slice(start, start + step)), knot_cache=knot_cache)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Encoding:
        return cls(tuple(map(_column_from_json, document["columns"])))

    def _ordered(self, values: ColumnValues) -> Iterator[tuple[Ordered, Floats]]:
        """Yield each number or date with its values."""
        for column, cells in zip(self.columns, values, strict=True):
            if isinstance(column, Ordered):
                yield column, np.asarray(cells, float)


def _note_end_of_trend(column: Ordered, later_rows: int) -> None:
    stop = number_of(column).stops[1]
    last = np.datetime64(int(stop // 1), "D") if isinstance(column, Date) else f"{stop:.6g}"
    notify(
        f"The trend of {column.name!r} is continued up to {last}, and stays flat in the "
        f"{format_count(later_rows, 'row')} after that. To reach further ahead, raise "
        f"{argument('holdout')}, or fit on newer rows."
    )


def _fit_column(name: str, cells: pd.Series, rows: RowIndex) -> Column:
    kind = kind_of(cells)
    if kind == "category":
        column = Categorical.fit(name, cells.iloc[rows])
        return Unused(name) if column.levels == (None,) else column
    values = in_days(cells) if kind == "date" else cells.to_numpy(float)
    values = values[rows]
    if np.isnan(values).all():
        return Unused(name, kind)
    return Date.fit(name, values) if kind == "date" else Numeric.fit(name, values)


def _column_from_json(column: dict[str, Any]) -> Column:
    """Tell the column's class by the fields that it has."""
    if "levels" in column:
        kind = Ordinal if "ordered" in column else Categorical
        levels, pooled = tuple(column["levels"]), tuple(column.get("pooled", ()))
        return replace(kind(**column), levels=levels, pooled=pooled)
    if "parts" in column:
        return Date(column["name"], tuple(map(_numeric_from_json, column["parts"])))
    if "knots" in column:
        return _numeric_from_json(column)
    return Exposure(**column) if "multiplies" in column else Unused(**column)


def _numeric_from_json(column: dict[str, Any]) -> Numeric:
    lists: dict[str, Any] = {key: tuple(it) for key, it in column.items() if isinstance(it, list)}
    return Numeric(**column | lists)


def _by_name(given: Mapping[Any, _T] | None, names: Sequence[str], what: str) -> dict[str, _T]:
    """Check that the keys of the argument ``what`` are columns, and return it with text keys."""
    if not isinstance(given, Mapping | None):
        raise DagnormError(f"{what} must be a dict whose keys are columns.")
    named = {str(name): value for name, value in (given or {}).items()}
    for name in named:
        if name not in names:
            hint = suggestion(name, names) or " Use a column's name, or its position in an array."
            raise DagnormError(f"{what} names {name!r}, which is not a column.{hint}")
    return named
