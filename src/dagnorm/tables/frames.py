"""What a user passes as ``X`` and ``y``, as a data frame and a vector of labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array, column_or_1d

from dagnorm.arrays import Floats, on_host
from dagnorm.errors import DagnormError, suggestion


def as_frame(X: Any) -> pd.DataFrame:
    """Return a table whose columns have distinct names. An array must hold numbers."""
    X = X.to_pandas() if hasattr(X, "to_pandas") else X
    if not isinstance(X, pd.DataFrame):
        with _ours("X must be a 2-d array of numbers, or a DataFrame, which may hold categories."):
            array = check_array(
                on_host(X), dtype=[np.float64, np.float32], ensure_all_finite="allow-nan"
            )
        return pd.DataFrame(array, copy=False)
    if 0 in X.shape:
        raise DagnormError(f"X has shape {X.shape}. Pass at least one row and one column.")
    names = pd.Index([str(name) for name in X.columns])
    if names.has_duplicates:
        raise DagnormError(f"X has two columns named {names[names.duplicated()][0]!r}. Rename one.")
    return X


def has_names(frame: pd.DataFrame) -> bool:
    return list(frame.columns) != list(range(frame.shape[1]))


def matched(frame: pd.DataFrame, names: Sequence[str], *, named: bool) -> pd.DataFrame:
    """Return the model's columns: by name if both sides have names, and else by position."""
    if not (named and has_names(frame)):
        if frame.shape[1] != len(names):
            raise DagnormError(
                f"X has {frame.shape[1]} features, but PathNormRegressor is expecting "
                f"{len(names)} features as input. Pass the columns that it was fitted on."
            )
        return frame
    positions = {str(name): position for position, name in enumerate(frame.columns)}
    for name in names:
        if name not in positions:
            hint = suggestion(name, positions.keys() - set(names)) or " Add it."
            raise DagnormError(f"X has no column {name!r}, which the model was fitted on.{hint}")
    return frame.iloc[:, [positions[name] for name in names]]


def as_labels(y: Any, rows: int) -> Floats:
    if y is None:
        raise DagnormError("PathNormRegressor requires y to be passed, but the target y is None.")
    with _ours("y must hold one finite number for each row. Drop the rows that have none."):
        array = check_array(on_host(y), dtype=np.float64, ensure_2d=False, input_name="y")
        labels = column_or_1d(array, warn=True)
    if len(labels) != rows:
        raise DagnormError(f"X has {rows:,} rows and y has {len(labels):,}. Give one label a row.")
    return labels


@contextmanager
def _ours(remedy: str) -> Iterator[None]:
    """Keep scikit-learn's wording, which its users know and its checks look for."""
    try:
        yield
    except ValueError as error:
        raise DagnormError(f"{remedy} {error}") from None
