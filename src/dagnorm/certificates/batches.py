"""Rows in batches, from arrays, tensors, data frames, lists or a stream.

Nothing here imports torch: where it is not loaded, no tensor or loader can have been passed.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError, first_line
from dagnorm.bounds.arguments import count

_BATCH_SCALARS = 2**20  # the default size of a batch, within the next two limits
_FEWEST_ROWS, _MOST_ROWS = 16, 4096
_DATASET_ROWS = 256  # in a batch from a torch Dataset, whose row size is not known
_LONGEST_CATEGORY = 24  # Longer text is taken for prose, which chance does not repeat.
_SPARSE_COLUMNS = 64  # A sparse matrix is projected to this many columns to compare its rows.
_FLOAT_ONE, _FLOAT_NAN = 0x3FF0 << 48, 0x7FF8 << 48  # the bits of these two float64 values
Item = TypeVar("Item")


@dataclass(frozen=True)
class Batch:
    """Some rows, from row ``start`` on. ``given`` holds the inputs as the user did.

    ``y`` holds the labels as float64 or as text, and ``labels`` as the user did.
    """

    given: Any
    y: NDArray[Any]
    start: int = 0
    labels: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self.given)

    @cached_property
    def X(self) -> NDArray[Any]:
        """The inputs as finite numbers, which a network and a declared range need."""
        return _require_finite(as_numbers(self.given, "X"), "X", self.start)

    def copy(self) -> Batch:
        """Return the batch with inputs of its own, as a stream may fill the same array again."""
        X = self.X.copy()
        return replace(self, labels=None).with_inputs(X, X)

    def with_inputs(self, given: Any, X: NDArray[Any]) -> Batch:
        batch = replace(self, given=given)
        vars(batch)["X"] = X  # fills the cached property
        return batch


@dataclass(frozen=True)
class InputRange:
    """Inputs are clipped to a ``declared`` range. Outside the default range they are an error."""

    low: Floats
    high: Floats
    declared: bool

    def confine(self, batch: Batch) -> tuple[Batch, Mask]:
        """Return the batch inside the range, and which of its rows were outside."""
        X = batch.X
        if X.shape[1:] != self.low.shape:
            raise DagnormError(
                f"Rows of shape {X.shape[1:]} follow rows of shape {self.low.shape}. "
                "Give every row the same shape."
            )
        if self.low.max() <= X.min() and X.max() <= self.high.min():  # the quick test
            return batch, np.zeros(len(X), bool)
        beyond = ((self.low > X) | (self.high < X)).reshape(len(X), -1)
        outside = np.asarray(beyond.any(axis=1))
        if not outside.any():
            return batch, outside
        if not self.declared:
            raise DagnormError(
                f"Inputs run from {X.min():g} to {X.max():g} in one batch, outside the default "
                "[-1, 1] of a training-sample certificate. Pass x_range=(low, high), chosen "
                "without looking at these rows."
            )
        inside = X.clip(self.low, self.high)
        given: Any = inside.astype(X.dtype) if X.dtype.kind == "f" else inside
        if is_tensor(batch.given):
            import torch

            given = torch.from_numpy(given).to(batch.given.device)
        elif hasattr(batch.given, "iloc") and X.ndim == 2:
            given = type(batch.given)(given, batch.given.index, batch.given.columns)
        # X keeps all digits: in float32, a value at the range's end could round past it.
        return batch.with_inputs(given, inside), outside


def group_by_size(items: Iterable[Item], size: Callable[[Item], float]) -> Iterator[list[Item]]:
    """Collect consecutive items until their sizes add up to 1. Each list is reused for the next."""
    group, total = list[Item](), 0.0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= 1:
            yield group
            group.clear()
            total = 0.0
    if group:
        yield group


def is_tensor(values: Any) -> bool:
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(values)


def is_text(values: NDArray[Any]) -> bool:
    """Tell the two results of `as_numbers_or_text` apart."""
    return values.dtype.kind == "U"


def as_numbers(values: Any, name: str) -> NDArray[Any]:
    """Return real numbers as an array on the host, with NaN for any that are missing."""
    try:
        if is_tensor(values):
            values = values.detach().cpu()
            array = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
        elif np.ma.is_masked(values):
            array = values.astype(np.float64).filled(np.nan)
        else:
            array = np.asarray(values)
        array = array.astype(np.float64) if array.dtype.kind == "O" else array
        if array.dtype.kind not in "biuf":
            raise TypeError(f"its type is {array.dtype}")
    except (TypeError, ValueError, RuntimeError) as error:
        raise DagnormError(
            f"{name} must be one dense array of real numbers ({first_line(error)}). "
            "Encode categories and class names as numbers, and fill in what is missing."
        ) from None
    return array


def as_numbers_or_text(values: Any, name: str, start: int = 0) -> NDArray[Any]:
    """Return labels or predictions as numbers, or as strings if any of them is one."""
    numeric = is_tensor(values) or getattr(getattr(values, "dtype", None), "kind", "O") in "biuf"
    if not numeric:
        cells = np.asarray(values, object)
        text = np.array([isinstance(cell, str | bytes) for cell in cells.flat])
        if text.any() and not text.all():
            raise DagnormError(
                f"{name} is missing or not text in row {start + text.argmin()}, counting from 0, "
                "and text in others. Leave out such rows, by a rule that was fixed beforehand."
            )
        if text.any():
            return cells.astype(str)
    return as_numbers(values, name)


def as_comparable(inputs: Any, rows: int) -> NDArray[Any]:
    """Return numbers of shape (rows, columns) that are equal where the inputs are, of any kind."""
    if hasattr(inputs, "tocsr"):
        from scipy.sparse import csr_array

        # Irrational weights keep different rows different when their columns are added up.
        j = np.arange(inputs.shape[1])
        projection = csr_array((np.sqrt(j + np.pi), (j, j % _SPARSE_COLUMNS)))
        return (inputs @ projection).toarray()
    if hasattr(inputs, "iloc") and inputs.ndim == 2:  # A frame's columns have types of their own.
        return np.column_stack([as_comparable(column, rows) for _, column in inputs.items()])
    with suppress(DagnormError):
        return as_numbers(inputs, "X").reshape(rows, -1)
    cells = np.asarray(inputs, object).reshape(rows, -1)
    return np.column_stack([_comparable_column(column) for column in cells.T])


def _comparable_column(cells: NDArray[Any]) -> NDArray[Any]:
    with suppress(TypeError, ValueError):
        return cells.astype(np.float64)
    return np.array([_text_bits(str(cell)) for cell in cells], np.uint64).view(np.float64)


@lru_cache(maxsize=4096)
def _text_bits(text: str) -> int:
    """Return the bits of a float: an arbitrary number for prose, and a NaN for a category."""
    checksum = zlib.crc32(ascii(text).encode())
    if len(text) > _LONGEST_CATEGORY:
        return _FLOAT_ONE | checksum << 20  # a number from 1 to 2, so it counts as continuous
    return _FLOAT_NAN | checksum


def rows_of(values: Any, rows: slice) -> Any:
    return getattr(values, "iloc", values)[rows]


def open_source(X: Any, y: Any, batch_size: int | None) -> tuple[Iterator[Batch], int | None]:
    """Read ``X`` and ``y``, or with no ``y`` a stream ``X`` of ``(inputs, labels)`` batches.

    Return the batches, and their number if it is known.
    """
    rows = None if batch_size is None else count(batch_size, "batch_size")
    data = sys.modules.get("torch.utils.data")
    from_torch = data is not None and isinstance(X, data.DataLoader | data.Dataset)
    if y is not None:
        if from_torch or isinstance(X, Iterator):
            raise DagnormError("A stream yields (inputs, labels) itself. Leave y out.")
        return _slice_batches(X, y, rows)
    if from_torch:
        from dagnorm.certificates.loaders import safe_loader

        X = safe_loader(X, rows or _DATASET_ROWS)
    if hasattr(X, "shape") or not isinstance(X, Iterable):
        raise DagnormError("The labels are missing. Pass y, or a DataLoader of (inputs, labels).")
    length = None
    with suppress(TypeError):  # A DataLoader has a length only if its dataset does.
        length = len(X) if isinstance(X, Sized) else None
    return _read_batches(X), length


def _slice_batches(X: Any, y: Any, rows: int | None) -> tuple[Iterator[Batch], int]:
    """Cut X and y into batches. An array is not converted first, since it may be on disk."""
    if hasattr(X, "iloc") and hasattr(y, "iloc"):
        from dagnorm.io.tables.frames import check_same_order

        check_same_order(X, y=y)
    if hasattr(X, "tocsr"):  # Not every sparse format can be sliced.
        X = X.tocsr()
    elif not hasattr(X, "shape") and not (isinstance(X, list | tuple) and _holds_text(X)):
        X = as_numbers(X, "X")
    y = y if hasattr(y, "shape") else as_numbers_or_text(y, "y")
    _check_lengths(_shape(X), y.shape)
    scalars = 1 if hasattr(X, "tocsr") else max(int(np.prod(_shape(X)[1:])), 1)
    rows = rows or min(max(_BATCH_SCALARS // scalars, _FEWEST_ROWS), _MOST_ROWS)
    parts = [slice(at, at + rows) for at in range(0, len(y), rows)]
    return _read_batches((rows_of(X, part), rows_of(y, part)) for part in parts), len(parts)


def _holds_text(rows: Any) -> bool:
    """Whether a list's first row is text, a record, or a list with text in it."""
    cells = rows[0] if rows and isinstance(rows[0], list | tuple) else rows[:1]
    return any(isinstance(cell, str | bytes | dict) for cell in cells)


def _shape(X: Any) -> tuple[int, ...]:
    if hasattr(X, "shape"):
        return tuple(X.shape)
    return (len(X),) if isinstance(X, list | tuple) and _holds_text(X) else as_numbers(X, "X").shape


def _check_lengths(X: tuple[int, ...], y: tuple[int, ...]) -> None:
    if not X or X[:1] != y[:1]:
        raise DagnormError(
            f"The inputs have shape {X} and the labels {tuple(y)}. "
            "Give one label for each row, with rows on the first axis."
        )
    if any(size != 1 for size in y[1:]):
        raise DagnormError(
            f"The labels have shape {tuple(y)}. Give one label for each row: a value for "
            "regression, or a class (the argmax of a one-hot row) for classification."
        )


def _require_finite(values: NDArray[Any], name: str, start: int) -> NDArray[Any]:
    if not (finite := np.isfinite(values)).all():
        row = start + int(finite.reshape(len(values), -1).all(axis=1).argmin())
        raise DagnormError(
            f"{name} is NaN or infinite in row {row}, counting from 0. "
            "Fill in or leave out such rows, by a rule that was fixed beforehand."
        )
    return values


def _read_batches(pairs: Iterable[Any]) -> Iterator[Batch]:
    """Check each pair of inputs and labels, and yield those that have rows."""
    seen = 0
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DagnormError(
                "Without y, each batch must be a pair (inputs, labels). "
                "Pass y, or yield such pairs."
            )
        shape, y = _shape(pair[0]), as_numbers_or_text(pair[1], "y", seen)
        _check_lengths(shape, y.shape)
        if len(y) == 0:
            continue
        if 0 in shape:
            raise DagnormError(f"X has shape {shape}, so a row is empty. Pass the inputs.")
        y = y if is_text(y) else _require_finite(y, "y", seen).astype(np.float64)
        yield Batch(pair[0], y.reshape(-1), seen, pair[1])
        seen += len(y)
    if seen == 0:
        raise DagnormError("There are no rows to certify on. Pass at least one.")
