"""Arithmetic on constants: sizes worked out from shapes, and weights computed from others."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import moves
from dagnorm.frontends.onnx.call import (
    FOLDS,
    RULES,
    OnnxCall,
    as_numbers,
    axes_of,
    axis_of,
    check_table,
    checked,
)
from dagnorm.frontends.onnx.file import DTYPES
from dagnorm.network.constants import Constant
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Input, Node


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


_ENTRYWISE: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name.lower())
    for name in (
        *("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "Less", "Log", "Mul"),
        *("Neg", "Reciprocal", "Round", "Sign", "Sin", "Sqrt", "Sub", "Where"),
    )
} | {
    "And": torch.logical_and,
    "Div": _divide,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "Sum": lambda *parts: reduce(torch.add, parts),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(x, 2, axes, keepdim=True),
    "ReduceMax": partial(torch.amax, keepdim=True),
    "ReduceMin": partial(torch.amin, keepdim=True),
    "ReduceProd": lambda x, axes: reduce(partial(torch.prod, keepdim=True), axes, x),
    "ReduceSum": partial(torch.sum, keepdim=True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, keepdim=True),
}


def fold(call: OnnxCall, *inputs: Any) -> Any:
    """Translate an operator whose inputs are all constants."""
    return FOLDS.get(call.name, _through_ops)(call, *inputs)


def reduced_axes(call: OnnxCall, rank: int, given: Any) -> list[int]:
    axes = np.ravel(call.setting("axes", given) if given or call["axes"] else []).tolist()
    return axes_of(axes or ([] if call["noop_with_empty_axes"] else range(rank)), rank)


def reduced_shape(call: OnnxCall, shape: tuple[int, ...], axes: list[int]) -> list[int]:
    return [1 if i in axes else n for i, n in enumerate(shape) if call["keepdims"] or i not in axes]


def _through_ops(call: OnnxCall, first: Constant, *others: Any) -> Constant:
    """Run the operator's ordinary rule as a small network, whose input is the first constant."""
    source = Node(Input(), (), first.shape)
    dag = Dag([source], [RULES[call.name](call, source, *others)])
    for node in dag.nodes:
        checked(node.shape)

    def run(x: Tensor, weights: list[Tensor]) -> Tensor:
        rows = x[None] if x.is_floating_point() else x[None].double()
        return dag.compute([rows], dict(zip(dag.weights, weights, strict=True)))[0][0].to(x.dtype)

    return Constant.derived(run, first, dag.weights)


def _entrywise(call: OnnxCall, *inputs: Constant) -> Constant:
    checked(np.broadcast_shapes(*(constant.shape for constant in inputs)))
    function = _ENTRYWISE.get(call.name) or (torch.fmod if call["fmod"] else torch.remainder)
    result = Constant.derived(function, *inputs)
    if call.name == "Mul":
        result.credit_only_parameter()
    return result


def _reduction(call: OnnxCall, x: Constant, given: Constant | None = None) -> Constant:
    axes = reduced_axes(call, len(x.shape), given)
    shape, function = reduced_shape(call, x.shape, axes), _REDUCTIONS[call.name]
    # To torch, no axes mean all of them, so it is always given one more, of size 1.
    return Constant.derived(lambda t: function(t[..., None], [*axes, -1]).reshape(shape), x)


def _constant(call: OnnxCall) -> Constant:
    ((name, value),) = call.attributes.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise UnsupportedModelError("sparse tensors and text are not read")
    return Constant.of(torch.as_tensor(value))


def _filled(call: OnnxCall, sizes: Constant) -> Constant:
    value = torch.zeros(()) if call["value"] is None else call["value"].reshape(())
    shape = checked(as_numbers(sizes))
    return moves.rearranged(Constant.of(value), lambda tensor: tensor.expand(shape))


def _range(call: OnnxCall, start: Constant, limit: Constant, step: Constant) -> Constant:
    first, end, gap = (np.ravel(as_numbers(part)).item() for part in (start, limit, step))
    count = max(math.ceil((end - first) / gap), 0)
    check_table(count)
    return Constant.of(start.example + step.example * torch.arange(count))


def _dequantise(call: OnnxCall, x: Constant, scale: Constant, zero: Any = None) -> Constant:
    """Integer weights with their scales are one parameter, under the name of the integers."""
    if call["block_size"]:
        raise UnsupportedModelError("weights that are quantised in blocks are not read")
    along = [1] * len(x.shape)
    if scale.example.numel() > 1:
        along[axis_of(call["axis"], len(along))] = x.shape[call["axis"]]
    steps = x.example.double() - (0 if zero is None else zero.example.reshape(along))
    dtype = DTYPES.get(call["output_dtype"], scale.example.dtype)
    weight = (steps * scale.example.reshape(along)).to(dtype)
    return Constant.of(weight, x.name, trainable=x.name is not None)


FOLDS.update(dict.fromkeys([*_ENTRYWISE, "Mod"], _entrywise))
FOLDS.update(dict.fromkeys(_REDUCTIONS, _reduction))
FOLDS.update(
    Constant=_constant, ConstantOfShape=_filled, Range=_range, DequantizeLinear=_dequantise
)
