"""Operators that work entry by entry: arithmetic, comparisons, activations and casts."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import refusal
from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.file import DTYPES
from dagnorm.frontends.onnx.graphs import require
from dagnorm.frontends.onnx.operators.extra_ops import half_product
from dagnorm.frontends.onnx.operators.table import RANDOM, implements
from dagnorm.frontends.onnx.sizes import check_broadcast

_FLOAT32_MAX = float(str(np.finfo(np.float32).max))  # as `OnnxCall` gives it


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal "
    "Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
)
_WITHOUT_ATTRIBUTES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "And": torch.logical_and,
    "Div": _divide,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda x, exponent: torch.pow(x, exponent).to(x.dtype),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Xor": torch.logical_xor,
    "com.microsoft.Gelu": functional.gelu,
}
_WITH_ATTRIBUTES: dict[str, Callable[[OnnxCall, Tensor], Tensor]] = {
    "Celu": lambda call, x: torch.celu(x, call["alpha"]),
    "Elu": lambda call, x: functional.elu(x, call["alpha"]),
    "Gelu": lambda call, x: functional.gelu(x, approximate=call["approximate"]),
    "LeakyRelu": lambda call, x: functional.leaky_relu(x, call["alpha"]),
    "Selu": lambda call, x: torch.ops.aten.elu(x, call["alpha"], call["gamma"]),
    "ThresholdedRelu": lambda call, x: torch.threshold(x, call["alpha"], 0),
}


@implements(*_WITHOUT_ATTRIBUTES)
def _without_attributes(call: OnnxCall, *operands: Tensor) -> Tensor:
    check_broadcast(*operands)
    return _WITHOUT_ATTRIBUTES[call.name](*operands)


@implements(*_WITH_ATTRIBUTES)
def _with_attributes(call: OnnxCall, x: Tensor) -> Tensor:
    return _WITH_ATTRIBUTES[call.name](call, x)


@implements("Mul")
def _multiply(call: OnnxCall, a: Tensor, b: Tensor) -> Tensor:
    check_broadcast(a, b)
    if a.dtype in (torch.float16, torch.bfloat16) and call.varies(a) and call.varies(b):
        return half_product(a, b)
    return a * b


@implements("Mod")
def _modulo(call: OnnxCall, a: Tensor, b: Tensor) -> Tensor:
    check_broadcast(a, b)
    return torch.fmod(a, b) if call["fmod"] else torch.remainder(a, b)


@implements("Sum", "Mean")
def _sum(call: OnnxCall, *terms: Tensor) -> Tensor:
    check_broadcast(*terms)
    # Constants come last, so that each is a bias edge of its own, and none cancels another.
    total = reduce(torch.add, sorted(terms, key=call.varies, reverse=True))
    return total if call.name == "Sum" else total * (1 / len(terms))


@implements("Max", "Min")
def _extreme(call: OnnxCall, *operands: Tensor) -> Tensor:
    check_broadcast(*operands)
    pairwise = torch.maximum if call.name == "Max" else torch.minimum
    varying = [x for x in operands if call.varies(x)]
    constants = [x for x in operands if not call.varies(x)]
    if len(varying) > 2:  # one maximum of many has a lower norm than a chain of pairs
        stack = torch.stack(torch.broadcast_tensors(*varying), -1)
        varying = [stack.amax(-1) if call.name == "Max" else stack.amin(-1)]
    if constants:
        constants = [reduce(pairwise, constants)]
    return reduce(pairwise, varying + constants)


@implements("Clip")
def _clip(
    call: OnnxCall, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    ends = [low, high]
    if call.version < 11:  # the ends were attributes, and the largest float32 stood for none
        ends = [call[end] if abs(call[end]) < _FLOAT32_MAX else None for end in ("min", "max")]
    return x if all(end is None for end in ends) else torch.clamp(x, *ends)


@implements("PRelu")
def _prelu(call: OnnxCall, x: Tensor, slope: Tensor) -> Tensor:
    require(np.broadcast_shapes(x.shape, slope.shape) == x.shape, "its slope does not fit")
    return torch.ops.aten._prelu_kernel(x, slope)  # unlike torch.prelu, this broadcasts


@implements("Swish")
def _swish(call: OnnxCall, x: Tensor) -> Tensor:
    rate = call["alpha"]
    return functional.silu(x * rate) * (1 / rate) if rate else x * 0.5


@implements("Shrink")
def _shrink(call: OnnxCall, x: Tensor) -> Tensor:
    if call["bias"] != call["lambd"] or call["lambd"] < 0:
        raise UnsupportedModelError(refusal.JUMP)
    return functional.softshrink(x, call["lambd"])


@implements("HardSigmoid")
def _hard_sigmoid(call: OnnxCall, x: Tensor) -> Tensor:
    """``clip(αx + β, 0, 1)``. With the shift outside, the mass is that of the function itself."""
    slope, shift = call["alpha"], call["beta"]
    if math.isclose(slope, 1 / 6, rel_tol=1e-7) and shift == 1 / 2:
        return functional.hardsigmoid(x)
    return (x * slope).clamp(-shift, 1 - shift) + shift


@implements("Identity", "Dropout")
def _identity(
    call: OnnxCall, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> Tensor:
    is_training = training is not None and call.number(training)
    if is_training and (ratio is None or call.number(ratio)):
        raise UnsupportedModelError(RANDOM)
    return x


@implements("Cast", "CastLike")
def _cast(call: OnnxCall, x: Tensor, like: Tensor | None = None) -> Tensor:
    dtype = DTYPES.get(call["to"]) if like is None else like.dtype
    if dtype is None:
        raise UnsupportedModelError("it casts to a type that is not read")
    return x.to(dtype)
