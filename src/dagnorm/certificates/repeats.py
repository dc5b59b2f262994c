"""Noticing data that comes round again, in constant memory.

Independent rows may well be equal, but 16 rows of which 12 differ recur in the same order with
probability below 1e-15 at any one place. Where they do, a second pass has begun.
"""

import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dagnorm.certificates.batches import Batch, as_numbers
from dagnorm.certificates.scoring import label_numbers
from dagnorm.errors import DagnormError

_OPENING, _DIFFERENT = 16, 12
_COLUMNS = 64
_CHUNK = 2**14


def row_marks(batch: Batch) -> NDArray[np.uint64]:
    """Hash each row's label and an even spread of its inputs."""
    flat = _as_columns(batch.given).reshape(len(batch.y), -1)
    spread = flat[:, :: -(-flat.shape[1] // _COLUMNS)]
    columns = np.column_stack([label_numbers(batch.y), spread]).astype(np.float64)
    bits: Any = np.ascontiguousarray(columns).view(np.uint64)
    return (bits ^ bits >> np.uint64(32)) @ _multipliers()[: bits.shape[1]]


@cache
def _multipliers() -> NDArray[Any]:
    return np.random.default_rng(0).integers(2**64, size=_COLUMNS + 1, dtype=np.uint64) | 1


def _as_columns(inputs: Any) -> NDArray[Any]:
    """Return numbers that are equal for equal rows, whatever the rows hold."""
    if hasattr(inputs, "tocsr"):
        return inputs @ np.sqrt(np.arange(inputs.shape[1]) + np.pi)
    try:
        return as_numbers(inputs, "X")
    except DagnormError:
        rows = inputs if isinstance(inputs, list | tuple) else np.asarray(inputs).tolist()
        return np.array([zlib.crc32(ascii(row).encode()) for row in rows])


class FirstPass:
    """Iterates over chunks of scored rows, up to where the opening rows recur."""

    def __init__(self, batches: Iterable[NDArray[Any]]) -> None:
        self._batches = batches
        self._opening: NDArray[np.uint64] | None = None
        self._total = 0
        self.repeated = False

    @property
    def marks(self) -> frozenset[int]:
        """What a shard shares if it opens with these rows, or has them all in any order."""
        if self._opening is None:
            return frozenset()
        return frozenset({hash(tuple(self._opening.tolist())), self._total % 2**64})

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for rows in self._until_repeat():
            if len(rows):
                self._total += int(rows["mark"].sum())
                yield rows

    def _until_repeat(self) -> Iterator[NDArray[Any]]:
        held: NDArray[Any] | None = None
        for chunk in _regrouped(self._batches):
            if held is None and len(np.unique(chunk["mark"][:_OPENING])) >= _DIFFERENT:
                self._opening = chunk["mark"][:_OPENING].copy()
            rows = chunk if held is None else _joined([held, chunk])
            start = self._recurrence(rows["mark"], skip=held is None)
            if start is not None:
                self.repeated = True
                yield rows[:start]
                return
            # The last rows may begin a recurrence that the next chunk completes.
            yield rows[: 1 - _OPENING]
            held = rows[1 - _OPENING :]
        if held is not None:
            yield held

    def _recurrence(self, marks: NDArray[np.uint64], *, skip: bool) -> int | None:
        if self._opening is None or len(marks) < _OPENING:
            return None
        windows = sliding_window_view(marks, _OPENING)
        starts = np.flatnonzero(windows[:, 0] == self._opening[0])[int(skip) :]
        starts = starts[(windows[starts] == self._opening).all(axis=1)]
        return int(starts[0]) if len(starts) else None


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """Copy records as plain bytes, which is several times faster than field by field."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def _regrouped(batches: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    waiting: list[NDArray[Any]] = []
    rows = 0
    for batch in batches:
        waiting.append(batch)
        rows += len(batch)
        if rows >= _CHUNK:
            yield _joined(waiting)
            waiting, rows = [], 0
    if waiting:
        yield _joined(waiting)
