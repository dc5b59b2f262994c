"""Data frames, arrays and vectors, which are judged and read by the same code as a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, time, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from dagnorm._common.arrays import on_host
from dagnorm._common.errors import DagnormError, notify, suggestion
from dagnorm._common.wording import row_name
from dagnorm.io.tables.categories import spelling
from dagnorm.io.tables.cells import Cells
from dagnorm.io.tables.columns import read_column
from dagnorm.io.tables.identifiers import is_recurring_id, list_unusable, unusable_reason
from dagnorm.io.tables.numbers import check_unit
from dagnorm.io.tables.options import Options
from dagnorm.io.tables.schema import Field, Kind, attached_fields

# The name of the column index of a frame that was made from an array. It tells such a frame from
# one whose columns the user named 0, 1, 2.
_BY_POSITION = "position in an array"
_NUMBER_TYPES = "boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"
_NO_OPTIONS = Options()


def as_frame(X: Any, wanted: Sequence[str] = ()) -> pd.DataFrame:
    """Return a table whose columns have distinct names.

    It may be a frame, an array, a record, a list of records or a dict of columns. A dict is a
    record if it has single values under the ``wanted`` names, whatever else it holds.
    """
    X = X.to_pandas() if hasattr(X, "to_pandas") else X
    if records := as_records(X, wanted):
        X = pd.DataFrame(list(map(dict, records)))
    elif _is_dict(X):
        X = _from_columns(X)
    elif not isinstance(X, pd.DataFrame):
        X = _from_array(on_host(X)).rename_axis(columns=_BY_POSITION)
    if 0 in X.shape:
        raise DagnormError(f"X has shape {X.shape}. Pass at least one row and one column.")
    names = [str(name) for name in X.columns.tolist()]
    if len(set(names)) < len(names):
        repeated = next(name for name, count in Counter(names).items() if count > 1)
        raise DagnormError(f"X has two columns named {repeated!r}. Rename one.")
    return X


def as_records(X: Any, wanted: Sequence[str] = ()) -> Sequence[Mapping[Any, Any]]:
    """Return the rows of a record or a list of records. Any other table has none."""
    if _is_dict(X):
        cells = [X[name] for name in wanted if name in X] or X.values()
        return () if any(map(pd.api.types.is_list_like, cells)) else [X]
    if isinstance(X, list | tuple) and all(map(_is_dict, X)):
        return X
    return ()


def has_names(frame: pd.DataFrame) -> bool:
    return list(frame.columns) != list(range(frame.shape[1]))


def match_columns(
    frame: pd.DataFrame, names: Sequence[str], *, named: bool, estimator: str = "PathNormRegressor"
) -> pd.DataFrame:
    """Return the model's columns: by name if both sides have names, and else by position."""
    positions = {str(name): position for position, name in enumerate(frame.columns.tolist())}
    missing = [name for name in names if name not in positions]
    if (
        not missing
        and frame.columns.name != _BY_POSITION
        and (named or len(positions) == len(names))
    ):
        if list(positions) == list(names):
            return frame
        return frame.take([positions[name] for name in names], axis=1)
    if missing and named and has_names(frame):
        hint = suggestion(missing[0], positions.keys() - set(names)) or " Add it."
        raise DagnormError(f"X has no column {missing[0]!r}, which the model was fitted on.{hint}")
    if frame.shape[1] != len(names):
        raise DagnormError(
            f"X has {frame.shape[1]} features, but {estimator} is expecting "
            f"{len(names)} features as input. Pass the columns that it was fitted on."
        )
    return frame


def read_frame(
    frame: pd.DataFrame, declared: Mapping[str, Field] | None = None
) -> tuple[pd.DataFrame, tuple[Field, ...]]:
    """Judge the columns of a training table, but for the ``declared`` ones, and read them.

    Return float64, categorical and datetime64 columns, and how each was read. A column that
    `read_table` has judged keeps that record.
    """
    earlier, named = attached_fields(frame), frame.columns.name != _BY_POSITION
    columns, fields, unusable = [], [], {}
    for label, series in frame.items():
        name = str(label)
        expected = (declared or {}).get(name)
        cells = replace(as_cells(name, series, expected), can_override=True, chosen_as_text=named)
        unjudged = name not in earlier and expected is None and cells.declared != "category"
        numeric = unjudged and cells.values.type == pa.float64()
        if numeric and is_recurring_id(name, cells.values.to_numpy()):
            notify(f"{name!r} is read as categories, as an ID. Rename it if it is an amount.")
            expected = Field(name, "category")
            cells = as_cells(name, series, expected)
        values, field = read_column(cells, expected)
        columns.append(values)
        fields.append(_merge_earlier_field(field, earlier.get(name)))
        if unjudged and (reason := unusable_reason(name, values, frame.shape[1] + 1)):
            unusable[name] = reason
    if unusable:
        notify(
            f"X has {list_unusable(unusable)}. Such a column is used, but says little about new "
            "rows. Drop it, unless you passed it on purpose."
        )
    return build_frame(columns, frame.index).set_axis(frame.columns, axis=1), tuple(fields)


def read_vector(
    series: pd.Series, name: str, expected: Field | None = None, *, labels: bool = False
) -> tuple[Any, Field]:
    """Read the labels, or another value for each row, as a column is read."""
    earlier = attached_fields(series).get(str(series.name))
    values, field = read_column(as_cells(name, series, expected), expected, labels=labels)
    if earlier and expected:
        check_earlier_unit(series, expected, earlier)
    return values, _merge_earlier_field(field, earlier)


def as_vector(values: Any, name: str, rows: int) -> pd.Series:
    """Return one value for each of so many rows as a Series, in which masked ones are missing."""
    from sklearn.utils.validation import column_or_1d

    if isinstance(values, str):
        raise DagnormError(
            f"{name} must hold one value for each row. Pass the column itself, as in "
            f"table[{values!r}], and not its name."
        )
    if hasattr(values, "detach"):  # a tensor, whose integers may be classes
        values = on_host(values) if values.is_floating_point() else values.cpu().numpy()
    values = values.to_pandas() if hasattr(values, "to_pandas") else values
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        series = values if isinstance(values, pd.Series) else pd.Series(values)
    else:
        with with_remedy(f"{name} must hold one value for each row."):
            array = as_array(values)
            series = pd.Series(array if array.ndim == 1 else column_or_1d(array, warn=True))
        if isinstance(values, pd.DataFrame):
            series = values.iloc[:, 0]
        elif np.ma.is_masked(values):
            series = series.mask(np.ma.getmaskarray(values).ravel())
    if len(series) != rows:
        raise DagnormError(
            f"X has {rows:,} rows and {name} has {len(series):,}. Give one value for each row."
        )
    return series


def as_array(values: Any) -> NDArray[Any]:
    """Convert a list without making text of the numbers that stand beside text in it."""
    kinds = set(map(type, values)) if isinstance(values, list | tuple) else set()
    is_mixed = str in kinds and len(kinds) > 1
    return np.asarray(values, object if is_mixed else None)


def row_index(X: Any) -> pd.Index | None:
    """Return the index of a frame, a Series or a dict of Series. Any other table has none."""
    parts = X.values() if _is_dict(X) else [X]
    return next((it.index for it in parts if isinstance(it, pd.Series | pd.DataFrame)), None)


def check_same_order(X: Any, **vectors: Any) -> None:
    """Values are paired with the rows of X by position, so refuse an index that says otherwise."""
    if (index := row_index(X)) is None:
        return
    for name, values in vectors.items():
        if not isinstance(values, pd.Series | pd.DataFrame) or index.equals(values.index):
            continue
        ours, theirs = index.to_flat_index(), values.index.to_flat_index()
        if len(ours) == len(theirs) and ours.isin(theirs).all() and theirs.isin(ours).all():
            raise DagnormError(
                f"{name} has the same index as X, in another order, so it would be paired with the "
                f"wrong rows. Pass {name}.loc[X.index], or {name}.to_numpy() to pair by position."
            )


@contextmanager
def with_remedy(remedy: str) -> Iterator[None]:
    """Keep scikit-learn's wording, which its users know and its checks look for."""
    try:
        yield
    except ValueError as error:
        raise DagnormError(f"{remedy} {error}") from None


def check_earlier_unit(series: pd.Series, expected: Field, earlier: Field) -> None:
    """Compare the model's unit with the one that `read_table` took off these numbers."""
    if earlier.unit and earlier.unit != expected.unit and expected.kind == "number":
        cells = as_cells(expected.name, series, expected)
        try:
            check_unit(cells, series.notna().to_numpy(), earlier.unit, expected.unit)
        except DagnormError as error:
            raise DagnormError(f"{error} If you have done so, clear its .attrs.") from None


def _merge_earlier_field(field: Field, earlier: Field | None) -> Field:
    """Add how a file was written, which the typed column that was read from it does not show."""
    if earlier is None or earlier.kind != field.kind:
        return field
    zone = None if earlier.zone is None and not field.zone else field.zone
    return replace(earlier, name=field.name, zone=zone)


def build_frame(columns: list[Any], index: pd.Index | None) -> pd.DataFrame:
    """Put the columns side by side without copying them, and number them."""
    return pd.DataFrame(dict(enumerate(columns)), index=index, copy=False)


def as_cells(name: str, series: pd.Series, expected: Field | None) -> Cells:
    """Numbers, times and categories keep their type. Anything else is judged by its text."""

    def cells(values: pa.Array | pa.ChunkedArray, declared: Kind | None) -> Cells:
        chunked = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
        return Cells(name, chunked, "frame", lambda i: _place(series, i), _NO_OPTIONS, declared)

    held = _held_type(series)
    if expected is None or expected.kind != "category":
        if held in _NUMBER_TYPES:
            try:
                return cells(pa.array(series.to_numpy(np.float64, na_value=np.nan)), "number")
            except (OverflowError, TypeError, ValueError):  # the text's reader names the cell
                pass
        if held == "period":
            return cells(pa.array(pd.PeriodIndex(series).to_timestamp()), "date")
        if series.dtype.kind in "mM":
            return cells(pa.array(series), "date" if series.dtype.kind == "M" else "number")
    try:
        if held == "complex" and expected is None:
            raise TypeError
        as_objects = series.dtype == object or _is_dictionary(series)
        codes, levels = pd.factorize(series.to_numpy(object) if as_objects else series)
    except (TypeError, NotImplementedError):
        raise DagnormError(
            f"Column {name!r} holds {held} values, which are neither numbers, text nor dates. "
            "Convert it, or drop it."
        ) from None
    texts = [cell_text(level) for level in levels.tolist()]
    coded = pa.array(codes.astype(np.int32), mask=codes < 0), pa.array(texts, pa.large_string())
    return cells(
        pa.DictionaryArray.from_arrays(*coded), "category" if held == "categorical" else None
    )


def cell_text(cell: object) -> str:
    """Return a cell's spelling as valid Unicode, or empty text if it is missing."""
    text = spelling(cell) or ""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _place(series: pd.Series, row: int) -> str:
    name = row_name(series, row)
    return name[0].upper() + name[1:]


def _is_dictionary(series: pd.Series) -> bool:
    return isinstance(series.dtype, pd.ArrowDtype) and str(series.dtype).startswith("dictionary")


def _held_type(series: pd.Series) -> str:
    if _is_dictionary(series):
        return "categorical"
    if isinstance(series.dtype, pd.ArrowDtype):
        series = series.dropna().iloc[:1].astype(object)
    return pd.api.types.infer_dtype(series.dropna() if series.dtype == object else series)


def _is_dict(X: object) -> bool:
    return isinstance(X, Mapping) and not hasattr(X, "shape")  # one sparse matrix is a dict too


def _from_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    """A single value is repeated in every row, as pandas does it."""
    indexes = [it.index for it in columns.values() if isinstance(it, pd.Series)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise DagnormError(
            "The Series in X have different indexes, so it is not clear which values form a row. "
            "Pass pd.DataFrame(X) to align them."
        )
    try:
        return pd.DataFrame(dict(columns), copy=False)
    except (TypeError, ValueError) as error:
        raise DagnormError(
            f"X is a dict of columns, so each must have one value for each row. {error}"
        ) from None


def _from_array(X: Any) -> pd.DataFrame:
    """In an array with text, times or gaps in it, each column has its own type."""
    from sklearn.utils.validation import check_array

    with with_remedy("X must be a 2-d array, or a DataFrame."):
        array = np.asarray(X)
        if array.ndim == 2 and array.dtype.kind in "OU":
            cells = np.asarray(X, dtype=object)
            typed = any(
                isinstance(c, str | date | time | timedelta) or c is pd.NA for c in cells.flat
            )
            array = cells
        else:
            typed = array.ndim == 2 and array.dtype.kind in "mM"
        if not typed:
            array = check_array(X, dtype=[np.float64, np.float32], ensure_all_finite=False)
    frame = pd.DataFrame(array, copy=False).infer_objects()
    return frame.mask(np.ma.getmaskarray(X)) if np.ma.is_masked(X) else frame
