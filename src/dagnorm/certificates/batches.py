"""Rows in batches, from arrays, tensors, data frames or a stream."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from dagnorm.bounds.arguments import count
from dagnorm.certificates.loaders import check_loader
from dagnorm.errors import DagnormError, first_line

_BATCH_SCALARS, _FEWEST_ROWS, _MOST_ROWS = 2**20, 16, 4096
_DATASET_ROWS = 256


@dataclass(frozen=True)
class Batch:
    """Some rows. ``given`` holds the inputs as the user did, and ``X`` the same as an array."""

    given: Any
    X: NDArray[Any]
    y: NDArray[np.float64]


@dataclass(frozen=True)
class Source:
    """The batches, how many there are if that is known, and what to tell the user about them."""

    batches: Iterator[Batch]
    length: int | None
    remarks: tuple[str, ...] = ()


def as_numbers(values: Any, name: str) -> NDArray[Any]:
    """Return real numbers as an array on the host, with NaN for any that are missing."""
    try:
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu()
            values = values.float() if values.dtype == torch.bfloat16 else values
            array = values.numpy()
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


def open_source(X: Any, y: Any, batch_size: int | None) -> Source:
    """Read ``X`` and ``y``, or with no ``y`` a stream ``X`` of ``(inputs, labels)`` batches."""
    rows = None if batch_size is None else count(batch_size, "batch_size")
    streamed = isinstance(X, DataLoader | Dataset | Iterator)
    if y is not None:
        if streamed:
            raise DagnormError("A stream yields (inputs, labels) itself. Leave y out.")
        return _sliced(X, y, rows)
    if isinstance(X, Dataset):
        X = DataLoader(X, rows or _DATASET_ROWS)
    if hasattr(X, "shape") or not isinstance(X, Iterable):
        raise DagnormError("The labels are missing. Pass y, or a DataLoader of (inputs, labels).")
    remarks = check_loader(X) if isinstance(X, DataLoader) else ()
    length = None
    with suppress(TypeError):  # A DataLoader has a length only if its dataset does.
        length = len(X) if isinstance(X, Sized) else None
    return Source(_checked(X), length, remarks)


def _sliced(X: Any, y: Any, rows: int | None) -> Source:
    X, y = (
        values if hasattr(values, "iloc") or torch.is_tensor(values) else _array(values, name)
        for values, name in ((X, "X"), (y, "y"))
    )
    _check_lengths(X, y)
    scalars = max(int(np.prod(X.shape[1:])), 1)
    rows = rows or min(max(_BATCH_SCALARS // scalars, _FEWEST_ROWS), _MOST_ROWS)
    starts = range(0, len(X), rows)
    inputs, labels = getattr(X, "iloc", X), getattr(y, "iloc", y)
    pairs = ((inputs[at : at + rows], labels[at : at + rows]) for at in starts)
    return Source(_checked(pairs), len(starts))


def _array(values: Any, name: str) -> NDArray[Any]:
    """Leave an array as it is, so that one on disk is read a batch at a time."""
    return values if isinstance(values, np.ndarray) else as_numbers(values, name)


def _check_lengths(X: Any, y: Any) -> None:
    if X.ndim == 0 or y.ndim == 0 or len(X) != len(y):
        raise DagnormError(
            f"The inputs have shape {tuple(X.shape)} and the labels {tuple(y.shape)}. "
            "Give one label for each row, with rows on the first axis."
        )
    if any(size != 1 for size in y.shape[1:]):
        raise DagnormError(
            f"The labels have shape {tuple(y.shape)}. Give one number for each row: a value for "
            "regression, or a class index (the argmax of a one-hot row) for classification."
        )


def _checked(pairs: Iterable[Any]) -> Iterator[Batch]:
    seen = 0
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DagnormError(
                "Without y, each batch must be a pair (inputs, labels). "
                "Pass y, or yield such pairs."
            )
        X, y = as_numbers(pair[0], "X"), as_numbers(pair[1], "y")
        _check_lengths(X, y)
        if len(y) == 0:
            continue
        if X.size == 0:
            raise DagnormError(f"X has shape {X.shape}, so a row is empty. Pass the inputs.")
        for name, values in (("X", X), ("y", y)):
            if not (finite := np.isfinite(values)).all():
                row = seen + int(finite.reshape(len(y), -1).all(axis=1).argmin())
                raise DagnormError(
                    f"{name} is NaN or infinite in row {row}, counting from 0. "
                    "Fill in or leave out such rows, by a rule that was fixed beforehand."
                )
        seen += len(y)
        yield Batch(pair[0], X, y.reshape(-1).astype(np.float64))
    if seen == 0:
        raise DagnormError("There are no rows to certify on. Pass at least one.")
