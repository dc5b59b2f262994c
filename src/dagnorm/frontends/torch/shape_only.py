"""Running a costly operator for the shape of its result alone.

A trace needs no values that depend on the input, since a model that reads one is refused. An
operator with windows or weights still runs, on a batch of no rows, so PyTorch checks its arguments.
"""

import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dagnorm.frontends.torch.operators import BATCH_NORM_TRAINING, Operator, tensors_in

# For each operator, the position of the argument that holds the batch.
_BATCH_AT = {
    "addmm": 1,
    **dict.fromkeys(["mm", "convolution", "native_batch_norm", "cat"], 0),
    **dict.fromkeys(["max_pool2d_with_indices", "avg_pool2d"], 0),
}
_ENTRYWISE = frozenset(
    ["add", "mul", "relu", "leaky_relu", "hardtanh", "hardswish", "silu", "gelu"]
)
_PRODUCTS = frozenset(["addmm", "mm", "convolution"])
_MAPPED_FROM = 2**18  # bytes
_SMALL = 2**12  # entries, below which it is quicker to compute a light operator


def batches(operator: Operator, args: Sequence[Any]) -> list[Tensor]:
    """Return the operands whose rows an operator treats one by one, if it is worth skipping."""
    name = operator.name
    if name in _BATCH_AT:
        found = tensors_in(args[_BATCH_AT[name]])
    elif name in _ENTRYWISE:
        found = tensors_in(args)
    else:
        return []
    if operator.outs or not found or not all(map(_is_dense_cpu_batch, found)):
        return []
    if name not in _PRODUCTS and found[0].numel() < _SMALL:
        return []
    forms = {(x.shape[:1] + x.shape[2:] if name == "cat" else x.shape, x.dtype) for x in found}
    return found if len(forms) == 1 and _keeps_rows(name, args, found[0]) else []


def run(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], operands: list[Tensor]
) -> Any:
    """Return zeros in place of an operator's result, given its `batches`."""
    first = operands[0]
    if operator.name in _ENTRYWISE:
        return first if operator.is_mutable else zeros(first.shape, first.dtype)
    if operator.name == "native_batch_norm":  # its caller has checked the sizes
        return zeros(first.shape, first.dtype), first.new_empty(0), first.new_empty(0)
    if operator.name == "cat":
        channels = sum(x.shape[1] for x in operands)
        return zeros((first.shape[0], channels, *first.shape[2:]), first.dtype)
    emptied = [arg[:0] if i == _BATCH_AT[operator.name] else arg for i, arg in enumerate(args)]
    result, rows = operator.op(*emptied, **kwargs), first.shape[0]
    filled = [zeros((rows, *part.shape[1:]), part.dtype) for part in tensors_in(result)]
    return filled[0] if isinstance(result, Tensor) else tuple(filled)


def _is_dense_cpu_batch(x: Tensor) -> bool:
    ordinary = type(x) is Tensor and x.is_cpu and x.layout == torch.strided and not x.is_nested
    return ordinary and x.is_floating_point() and x.ndim > 1 and x.is_contiguous()


def _keeps_rows(name: str, args: Sequence[Any], x: Tensor) -> bool:
    """Whether, with these arguments, the result is contiguous and has the rows of ``x``."""
    if name == "cat":
        return len(args) > 1 and args[1] == 1
    if name == "convolution":  # other weights would give the result another memory format
        return bool(args[1].layout == torch.strided and args[1].is_contiguous())
    if name == "addmm":
        return bool(args[0].ndim < 2)
    if name == "native_batch_norm":
        return not args[BATCH_NORM_TRAINING]
    if name in _ENTRYWISE:
        return not any(isinstance(arg, complex) for arg in args)
    return "pool" not in name or x.ndim == 4


def zeros(shape: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> Tensor:
    """Return zeros. Large ones are mapped memory, which costs nothing until it is read."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED_FROM or str(device) != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
