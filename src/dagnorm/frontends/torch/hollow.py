"""Running a costly operator for the shape of its result alone.

A trace needs no values that depend on the input, since a model that reads one is refused. The
operator still runs, on a batch of no rows, so PyTorch itself checks its arguments and shapes it.
"""

import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dagnorm.frontends.torch.operators import Operator, tensors_in

_BATCH_AT = {
    "addmm": 1,
    **dict.fromkeys(["mm", "convolution", "native_batch_norm", "cat"], 0),
    **dict.fromkeys(["max_pool2d_with_indices", "avg_pool2d"], 0),
}
_ENTRYWISE = frozenset(
    ["add", "mul", "relu", "leaky_relu", "hardtanh", "hardswish", "silu", "gelu"]
)
_PRODUCTS = frozenset(["addmm", "mm", "convolution"])
_SMALL = 2**14  # entries, below which it is quicker to compute a light operator


def batches(operator: Operator, args: Sequence[Any]) -> list[Tensor]:
    """Return the operands whose rows an operator treats one by one, if it is worth skipping."""
    name = operator.name
    if name in _BATCH_AT:
        found = tensors_in(args[_BATCH_AT[name]])
    elif name in _ENTRYWISE:
        found = tensors_in(args)
    else:
        return []
    if operator.outs or not found or (name not in _PRODUCTS and found[0].numel() < _SMALL):
        return []
    plain = all(type(x) is Tensor and x.is_cpu and x.layout == torch.strided for x in found)
    if not (plain and all(x.ndim > 1 and x.is_contiguous() for x in found)):
        return []
    shapes = {x.shape[0] if name == "cat" else x.shape for x in found}
    return found if len(shapes) == 1 and _keeps_rows(name, args, found[0]) else []


def run(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], operands: list[Tensor]
) -> Any:
    """Return zeros in place of an operator's result, given its `batches`."""
    empty = {id(x): x[:0] for x in operands}
    if operator.name == "cat":
        emptied = [[empty[id(x)] for x in operands], *args[1:]]
    else:
        emptied = [empty.get(id(arg), arg) for arg in args]
    result, rows = operator.op(*emptied, **kwargs), operands[0].shape[0]
    if operator.is_mutable:
        return args[0]
    if isinstance(result, Tensor):
        return _zeros(rows, result)
    return tuple(_zeros(rows, part) if part.ndim > 1 else part for part in result)


def _keeps_rows(name: str, args: Sequence[Any], x: Tensor) -> bool:
    if name == "cat":
        return len(args) > 1 and args[1] % x.ndim != 0
    if name == "convolution":  # other weights would give the result another memory format
        return bool(args[1].layout == torch.strided and args[1].is_contiguous())
    if name == "addmm":
        return bool(args[0].ndim < 2)
    if name == "native_batch_norm":
        return not args[5]
    return "pool" not in name or x.ndim == 4


def _zeros(rows: int, like: Tensor) -> Tensor:
    """Mapped memory is zero without being touched."""
    shape = rows, *like.shape[1:]
    size = math.prod(shape) * like.element_size()
    if size < 2**19:
        return like.new_zeros(shape)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape)
