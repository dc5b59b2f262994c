"""Rows in batches, from arrays, tensors, data frames, lists or a stream.

Nothing here imports torch: where it is not loaded, no tensor or loader can have been passed.
"""

import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.bounds.arguments import count
from dagnorm.errors import DagnormError, first_line

_BATCH_SCALARS, _FEWEST_ROWS, _MOST_ROWS = 2**20, 16, 4096
_DATASET_ROWS = 256


@dataclass(frozen=True)
class Batch:
    """Some rows, from row ``start`` on. ``given`` holds the inputs as the user did.

    The labels ``y`` are float64, or text.
    """

    given: Any
    y: NDArray[Any]
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self.given)

    @cached_property
    def X(self) -> NDArray[Any]:
        """The inputs as finite numbers, which a network and a declared range need."""
        return _finite(as_numbers(self.given, "X"), "X", self.start)


@dataclass(frozen=True)
class Source:
    """The batches, how many there are if that is known, and what to tell the user about them."""

    batches: Iterator[Batch]
    length: int | None
    remarks: tuple[str, ...] = ()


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


def rows_of(values: Any, rows: slice) -> Any:
    return getattr(values, "iloc", values)[rows]


def open_source(X: Any, y: Any, batch_size: int | None) -> Source:
    """Read ``X`` and ``y``, or with no ``y`` a stream ``X`` of ``(inputs, labels)`` batches."""
    rows = None if batch_size is None else count(batch_size, "batch_size")
    data = sys.modules.get("torch.utils.data")
    from_torch = data is not None and isinstance(X, data.DataLoader | data.Dataset)
    if y is not None:
        if from_torch or isinstance(X, Iterator):
            raise DagnormError("A stream yields (inputs, labels) itself. Leave y out.")
        return _sliced(X, y, rows)
    remarks: tuple[str, ...] = ()
    if from_torch:
        from dagnorm.certificates.loaders import safe_loader

        X, remarks = safe_loader(X, rows or _DATASET_ROWS)
    if hasattr(X, "shape") or not isinstance(X, Iterable):
        raise DagnormError("The labels are missing. Pass y, or a DataLoader of (inputs, labels).")
    length = None
    with suppress(TypeError):  # A DataLoader has a length only if its dataset does.
        length = len(X) if isinstance(X, Sized) else None
    return Source(_checked(X), length, remarks)


def _sliced(X: Any, y: Any, rows: int | None) -> Source:
    """An array is left as it is, so that one on disk is read a batch at a time."""
    if hasattr(X, "tocsr"):  # Not every sparse format can be sliced.
        X = X.tocsr()
    elif not hasattr(X, "shape") and not (isinstance(X, list | tuple) and _holds_text(X)):
        X = as_numbers(X, "X")
    y = y if hasattr(y, "shape") else as_numbers_or_text(y, "y")
    _check_lengths(_shape(X), y.shape)
    scalars = 1 if hasattr(X, "tocsr") else max(int(np.prod(_shape(X)[1:])), 1)
    rows = rows or min(max(_BATCH_SCALARS // scalars, _FEWEST_ROWS), _MOST_ROWS)
    parts = [slice(at, at + rows) for at in range(0, len(y), rows)]
    return Source(_checked((rows_of(X, part), rows_of(y, part)) for part in parts), len(parts))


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


def _finite(values: NDArray[Any], name: str, start: int) -> NDArray[Any]:
    if not (finite := np.isfinite(values)).all():
        row = start + int(finite.reshape(len(values), -1).all(axis=1).argmin())
        raise DagnormError(
            f"{name} is NaN or infinite in row {row}, counting from 0. "
            "Fill in or leave out such rows, by a rule that was fixed beforehand."
        )
    return values


def _checked(pairs: Iterable[Any]) -> Iterator[Batch]:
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
        y = y if is_text(y) else _finite(y, "y", seen).astype(np.float64)
        yield Batch(pair[0], y.reshape(-1), seen)
        seen += len(y)
    if seen == 0:
        raise DagnormError("There are no rows to certify on. Pass at least one.")
