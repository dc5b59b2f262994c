"""What each tensor of a running model holds, followed through views and in-place writes.

Tensors are known by their memory, not their identity. Each block of memory remembers the writes
that filled it, so a view can be read correctly however it was made and whoever wrote since.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import moves
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.torch.state import storage_id
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Node
from dagnorm.network.position_classes import Indices

_OUTSIDE = "a tensor from outside the model"


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_View":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]

    def within(self, memory: Indices) -> Indices:
        """Return the same view of an array that has one entry for each of the storage's."""
        return torch.from_numpy(memory).as_strided(self.shape, self.strides, self.offset).numpy()


@dataclass(slots=True)
class _Block:
    """One storage, and the values that have been written to it, oldest first."""

    anchor: StorageWeakRef  # keeps the identifier from being reused, but not the data alive
    writes: list[tuple[_View, Value]] = field(default_factory=list)
    views: dict[_View, Value] = field(default_factory=dict)  # known since the last write
    written: bool = False
    varies: bool = False  # a node has been put there
    owners: "_Owners | None" = None

    def prepend(self, view: _View, value: Value) -> None:
        """Record what was there before any write."""
        self.writes.insert(0, (view, value))
        self.owners = None


class _Owners:
    """For each entry of a block, its position among the entries of all writes laid end to end.

    Each write is entered once, so a loop that writes and reads slices takes linear time.
    """

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.positions, self.dtype = np.full(size, -1), dtype
        self.starts = [0]

    def update(self, writes: list[tuple[_View, Value]]) -> None:
        for view, _ in writes[len(self.starts) - 1 :]:
            start, size = self.starts[-1], math.prod(view.shape)
            self.starts.append(start + size)
            if view.dtype == self.dtype:
                view.within(self.positions)[...] = start + np.arange(size).reshape(view.shape)
            else:
                self.positions[:] = -1


class Memory:
    """The node or constant behind each tensor of a trace."""

    def __init__(self) -> None:
        self._blocks: dict[int | None, _Block] = {}
        # Most of a model's tensors are only ever read whole, and need no block.
        self._named: dict[int | None, dict[int, Constant]] = {}

    def name(self, key: int, tensor: Tensor, constant: Constant) -> None:
        """Record a tensor of the model, with its `storage_id`. A tied one keeps its first name."""
        self._named.setdefault(key, {}).setdefault(id(tensor), constant)

    def define(self, tensor: Tensor, value: Value) -> None:
        """Record the result of an op: new memory, or a new view of old memory."""
        if block := self._block(tensor):
            view = _View.of(tensor)
            if not block.writes:
                block.writes.append((view, value))
                block.varies = isinstance(value, Node)
            block.views.setdefault(view, value)

    def write(self, tensor: Tensor, value: Value) -> None:
        """Record an in-place write. Other views of the block are worked out again when read."""
        if block := self._block(tensor):
            view = _View.of(tensor)
            if not block.owners and block.writes and block.writes[-1][0] == view:
                block.writes.pop()
            block.writes.append((view, value))
            block.views, block.written = {view: value}, True
            block.varies |= isinstance(value, Node)

    def knows(self, tensor: Tensor) -> bool:
        return (key := storage_id(tensor)) in self._blocks or key in self._named

    def is_partly_overwritten(self, tensor: Tensor) -> bool:
        """Whether reading a tensor would mean piecing it together from writes of the input."""
        block = self._blocks.get(storage_id(tensor))
        return bool(
            block and block.written and block.varies and _View.of(tensor) not in block.views
        )

    def read(self, tensor: Tensor) -> Value:
        key = storage_id(tensor)
        block = self._blocks.get(key)
        named = key in self._named and self._named[key].get(id(tensor))
        if named and not (block and block.written):
            return named
        if not (block := block or self._block(tensor)):
            raise UnsupportedModelError(
                "it works on a sparse, quantised or wrapped tensor; convert it to dense floats"
            )
        view = _View.of(tensor)
        if view not in block.views:
            block.views[view] = self._piece_together(block, view, tensor)
        return block.views[view]

    def _block(self, tensor: Tensor) -> _Block | None:
        if (key := storage_id(tensor)) is not None and key not in self._blocks:
            block = self._blocks[key] = _Block(StorageWeakRef(tensor.untyped_storage()))
            for constant in self._named.get(key, {}).values():
                block.prepend(view := _View.of(constant.example), constant)
                block.views.setdefault(view, constant)
        return self._blocks.get(key)

    def _piece_together(self, block: _Block, view: _View, tensor: Tensor) -> Value:
        """Find which write each entry of a view came from."""
        if not tensor.numel():
            return Constant.of(tensor.detach())
        if block.writes:
            size, owners = tensor.untyped_storage().nbytes() // tensor.element_size(), block.owners
            if not owners or len(owners.positions) != size or owners.dtype != view.dtype:
                owners = block.owners = _Owners(size, view.dtype)
            owners.update(block.writes)
            index = view.within(owners.positions)
            if index.min() >= 0:
                return _gather(block.writes, owners.starts, index)
        if block.written or block.varies:
            raise UnsupportedModelError("it reads memory through an alias that cannot be followed")
        outside = Constant.of(tensor, _OUTSIDE)
        block.prepend(view, outside)
        return outside


def _gather(writes: list[tuple[_View, Value]], starts: list[int], index: Indices) -> Value:
    """Return the entries at ``index`` of all the writes laid end to end.

    Only writes that are read become operands. The others may be uninitialised, or refused.
    """
    first, last = (bisect_right(starts, int(end)) - 1 for end in (index.min(), index.max()))
    edges = np.array(starts[first : last + 2])
    origin = np.searchsorted(edges, index, side="right") - 1
    used = np.bincount(origin.ravel(), minlength=len(edges) - 1) > 0
    unused_before = (np.diff(edges) * ~used).cumsum()  # entries of the writes that are left out
    index = np.array(index - edges[0] - unused_before[origin])
    values = [writes[first + i][1] for i in np.flatnonzero(used).tolist()]
    whole = values[0].shape == index.shape and (index.ravel() == np.arange(index.size)).all()
    return values[0] if whole else moves.gather(values, torch.from_numpy(index))
