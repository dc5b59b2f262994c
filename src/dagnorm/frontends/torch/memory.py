"""What each tensor of a running model holds, followed through views and in-place writes.

Tensors are known by their memory, not their identity. Each block of memory remembers the writes
that filled it, so a view can be read correctly however it was made and whoever wrote since.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.build import moves
from dagnorm.frontends.build.moves import Value
from dagnorm.frontends.torch.state import storage_id
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Node

_OUTSIDE = "a tensor from outside the model"


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def within(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.shape, self.strides, self.offset)


@dataclass
class _Block:
    anchor: StorageWeakRef  # keeps the identifier from being reused, but not the data alive
    writes: list[tuple[_View, Value]] = field(default_factory=list)
    views: dict[_View, Value] = field(default_factory=dict)  # known since the last write
    named: dict[int, Constant] = field(default_factory=dict)  # parameters may share all memory
    written: bool = False


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[int | None, _Block] = {}

    def name(self, tensor: Tensor, constant: Constant) -> None:
        """Record a tensor of the model. A tied one keeps its first name."""
        if storage_id(tensor) is not None and id(tensor) not in self._block(tensor).named:
            block, view = self._block(tensor), _View.of(tensor)
            block.named[id(tensor)] = constant
            block.writes.insert(0, (view, constant))
            block.views.setdefault(view, constant)

    def define(self, tensor: Tensor, value: Value) -> None:
        """Record the result of an op: new memory, or a new view of old memory."""
        if storage_id(tensor) is None:
            return
        block, view = self._block(tensor), _View.of(tensor)
        if not block.writes:
            block.writes.append((view, value))
        block.views.setdefault(view, value)

    def write(self, tensor: Tensor, value: Value) -> None:
        """Record an in-place write. Other views of the block are worked out again when read."""
        block, view = self._block(tensor), _View.of(tensor)
        block.writes = [*(write for write in block.writes if write[0] != view), (view, value)]
        block.views, block.written = {view: value}, True

    def knows(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._blocks

    def read(self, tensor: Tensor) -> Value:
        if storage_id(tensor) is None:
            raise UnsupportedModelError(
                "it works on a sparse, quantised or wrapped tensor; convert it to dense floats"
            )
        block, view = self._block(tensor), _View.of(tensor)
        if not block.written and (named := block.named.get(id(tensor))):
            return named
        if view not in block.views:
            block.views[view] = self._traced(block, view, tensor)
        return block.views[view]

    def _block(self, tensor: Tensor) -> _Block:
        key = storage_id(tensor)
        if key not in self._blocks:
            self._blocks[key] = _Block(StorageWeakRef(tensor.untyped_storage()))
        return self._blocks[key]

    def _traced(self, block: _Block, view: _View, tensor: Tensor) -> Value:
        """Find which write each entry of a view came from."""
        if not tensor.numel():
            return Constant.of(tensor.detach())
        writes = [write for write in block.writes if write[0].dtype == view.dtype]
        if writes and len(writes) == len(block.writes):
            owners = torch.full((tensor.untyped_storage().nbytes() // tensor.element_size(),), -1)
            sizes = torch.tensor([math.prod(where.shape) for where, _ in writes])
            starts = sizes.cumsum(0) - sizes
            for (where, _), start, size in zip(writes, starts, sizes, strict=True):
                places = where.within(torch.arange(len(owners))).flatten()
                owners[places] = start + torch.arange(int(size))
            index = view.within(owners).contiguous()
            if bool((index >= 0).all()):
                # Leave out what was overwritten since: it may be uninitialised, or refused.
                origin = torch.bucketize(index, starts, right=True) - 1
                used = origin.flatten().bincount(minlength=len(writes)) > 0
                index = index - (sizes * ~used).cumsum(0)[origin]
                return moves.gather([w[1] for w, u in zip(writes, used, strict=True) if u], index)
        if block.written or any(isinstance(value, Node) for _, value in block.writes):
            raise UnsupportedModelError("it reads memory through an alias that cannot be followed")
        outside = Constant.of(tensor, _OUTSIDE)
        block.writes.insert(0, (view, outside))
        return outside
