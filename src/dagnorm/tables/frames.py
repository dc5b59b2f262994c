"""What a user passes as ``X`` and ``y``, as a data frame and a vector of labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from dagnorm.arrays import on_host
from dagnorm.errors import DagnormError, notify, suggestion
from dagnorm.tables.cells import either_way, kind_of, numbers
from dagnorm.tables.dates import like_dates, parse_dates
from dagnorm.tables.judging import numbers_fault, text_fault, with_faults

_BY_POSITION = "position in an array"  # names the columns' index, as 0, 1, 2 may be real names


def as_frame(X: Any) -> pd.DataFrame:
    """Return a table whose columns have distinct names."""
    X = X.to_pandas() if hasattr(X, "to_pandas") else X
    if not isinstance(X, pd.DataFrame):
        return _from_array(on_host(X)).rename_axis(columns=_BY_POSITION)
    if 0 in X.shape:
        raise DagnormError(f"X has shape {X.shape}. Pass at least one row and one column.")
    names = pd.Index([str(name) for name in X.columns])
    if names.has_duplicates:
        raise DagnormError(f"X has two columns named {names[names.duplicated()][0]!r}. Rename one.")
    return X


def has_names(frame: pd.DataFrame) -> bool:
    return list(frame.columns) != list(range(frame.shape[1]))


def matched(
    frame: pd.DataFrame, names: Sequence[str], *, named: bool, estimator: str = "PathNormRegressor"
) -> pd.DataFrame:
    """Return the model's columns: by name if both sides have names, and else by position."""
    positions = {str(name): position for position, name in enumerate(frame.columns)}
    missing = [name for name in names if name not in positions]
    if (
        not missing
        and frame.columns.name != _BY_POSITION
        and (named or len(positions) == len(names))
    ):
        return frame.iloc[:, [positions[name] for name in names]]
    if missing and named and has_names(frame):
        hint = suggestion(missing[0], positions.keys() - set(names)) or " Add it."
        raise DagnormError(f"X has no column {missing[0]!r}, which the model was fitted on.{hint}")
    if frame.shape[1] != len(names):
        raise DagnormError(
            f"X has {frame.shape[1]} features, but {estimator} is expecting "
            f"{len(names)} features as input. Pass the columns that it was fitted on."
        )
    return frame


def judge(frame: pd.DataFrame) -> None:
    """Give notice of the columns that `read_table` would leave out or ask about."""
    faults = {}
    for name, (_, cells) in zip(map(str, frame.columns), frame.items(), strict=True):
        kind, fault = kind_of(name, cells), None
        if kind == "number":
            fault = numbers_fault(name, numbers(name, cells), frame.shape[1] + 1)
        elif kind == "category" and cells.dtype != "category":
            texts = list(map(str, cells.dropna().unique()))
            if like_dates(texts) and (doubt := parse_dates(texts)[1]):
                notify(f"Column {name!r} is read as categories. It {either_way(doubt)}")
            else:
                fault = text_fault(len(texts), cells.count(), len(cells))
        if fault:
            faults[name] = fault
    if faults:
        notify(
            f"X has {with_faults(faults)}. Such a column is used, but says little about new rows. "
            "Drop it, unless you passed it on purpose."
        )


def _from_array(X: Any) -> pd.DataFrame:
    """An array is numbers if all of it can be read so. Else each column keeps its own type."""
    from sklearn.utils.validation import check_array

    with with_remedy("X must be a 2-d array, or a DataFrame."):
        try:
            array = check_array(X, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan")
        except (TypeError, ValueError):
            cells = np.asarray(X, dtype=object)
            if cells.ndim != 2 or not any(
                isinstance(c, str | date) or c is pd.NA for c in cells.flat
            ):
                raise
            return pd.DataFrame(cells).infer_objects()
    return pd.DataFrame(array, copy=False)


@contextmanager
def with_remedy(remedy: str) -> Iterator[None]:
    """Keep scikit-learn's wording, which its users know and its checks look for."""
    try:
        yield
    except ValueError as error:
        raise DagnormError(f"{remedy} {error}") from None
