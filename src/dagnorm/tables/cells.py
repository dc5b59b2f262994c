"""What the cells of a frame's column are: numbers, or the spellings of categories."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError

_NUMBER_KINDS = {"boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"}
_TEXT_KINDS = {"bytes", "categorical", "string"}


def holds_numbers(name: str, cells: pd.Series) -> bool:
    """Tell numbers from categories by the column's type, and refuse any other type."""
    kind = pd.api.types.infer_dtype(cells, skipna=True)
    if kind in _NUMBER_KINDS | _TEXT_KINDS:
        return kind in _NUMBER_KINDS
    raise DagnormError(
        f"Column {name!r} holds {kind} values, which are neither all numbers nor all text. Convert "
        'it to numbers, make it a category with .astype("category"), or drop it.'
    )


def numbers(name: str, cells: pd.Series) -> Floats:
    """Return a column as floats, with NaN where it is missing."""
    try:
        if cells.dtype.kind in "cmM":
            raise TypeError
        values = cells.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError, OverflowError):
        values = pd.to_numeric(cells.astype(str), errors="coerce").to_numpy(float, na_value=np.nan)
        values = np.where(np.isnan(values) & cells.notna().to_numpy(), np.inf, values)
    if (wrong := np.isinf(values)).any():
        row = int(wrong.argmax())
        raise DagnormError(
            f"Column {name!r} must hold finite numbers, but row {cells.index[row]} holds "
            f"{str(cells.iloc[row])!r}. Correct that value, or leave it missing."
        )
    return values


def spelling(level: Any) -> str | None:
    """Name a category by its text. 3 and 3.0 agree, as one missing cell turns ints to floats."""
    if level is None or pd.isna(level) is True:
        return None
    if isinstance(level, float | np.floating) and float(level).is_integer():
        return str(int(level))
    return str(level)


def spelled(cells: pd.Series) -> tuple[NDArray[np.intp], list[str | None]]:
    codes, levels = pd.factorize(cells)
    return np.where(codes < 0, len(levels), codes), [*map(spelling, levels), None]
