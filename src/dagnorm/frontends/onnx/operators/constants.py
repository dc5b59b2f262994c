"""Operators that make constants: literals, shapes, and weights that are stored as integers."""

import math

import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.file import DTYPES
from dagnorm.frontends.onnx.operators.table import implements
from dagnorm.frontends.onnx.sizes import axis_of, check_table_size, checked_shape


@implements("Constant")
def _constant(call: OnnxCall) -> Tensor:
    ((name, value),) = call.attributes.items()
    if name == "value":
        return value
    if name in ("value_float", "value_floats"):
        return torch.tensor(value, dtype=torch.float32)
    if name in ("value_int", "value_ints"):
        return torch.tensor(value, dtype=torch.int64)
    raise UnsupportedModelError("sparse tensors and text are not read")


@implements("ConstantOfShape")
def _constant_of_shape(call: OnnxCall, sizes: Tensor) -> Tensor:
    value = torch.zeros((), dtype=torch.float32) if call["value"] is None else call["value"]
    return value.reshape(()).expand(checked_shape(call.numbers(sizes)))


@implements("Range")
def _range(call: OnnxCall, start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    first, end, gap = map(call.number, (start, limit, step))
    count = max(math.ceil((end - first) / gap), 0)
    check_table_size(count)
    return start + step * torch.arange(count, dtype=start.dtype)


@implements("Shape")
def _shape(call: OnnxCall, x: Tensor) -> Tensor:
    return torch.tensor(x.shape[call["start"] : call["end"]], dtype=torch.int64)


@implements("Size")
def _size(call: OnnxCall, x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@implements("DequantizeLinear")
def _dequantise(call: OnnxCall, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    if call["block_size"]:
        raise UnsupportedModelError("weights that are quantised in blocks are not read")
    along = [1] * x.ndim
    if scale.numel() > 1:
        along[axis_of(call["axis"], x.ndim)] = x.shape[call["axis"]]
    steps = x.double() if zero is None else x.double() - zero.reshape(along)
    return (steps * scale.reshape(along)).to(DTYPES.get(call["output_dtype"], scale.dtype))
