"""Activations, clamps, entrywise maxima and the final softmax."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal, spelled, windows as sliding
from dagnorm.frontends.common.activations import activation
from dagnorm.frontends.common.arithmetic import add, multiply
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.onnx.call import OnnxCall, axis_of, rule
from dagnorm.frontends.onnx.file import require
from dagnorm.frontends.onnx.movements import expand
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Node, Softmax

_FLOAT_MAX = float(str(np.finfo(np.float32).max))

# The registered activation behind each operator, and its arguments.
_ACTIVATIONS: dict[str, Callable[[OnnxCall], tuple[Any, ...]]] = {
    "Abs": lambda call: ("abs",),
    "Celu": lambda call: ("celu", call["alpha"]),
    "Elu": lambda call: ("elu", call["alpha"], 1, 1),
    "Gelu": lambda call: ("gelu", {"none": "none", "tanh": "tanh"}[call["approximate"]]),
    "HardSwish": lambda call: ("hardswish",),
    "LeakyRelu": lambda call: ("leaky_relu", call["alpha"]),
    "Mish": lambda call: ("mish",),
    "Relu": lambda call: ("relu",),
    "Selu": lambda call: ("elu", call["alpha"], call["gamma"], 1),
    "Sigmoid": lambda call: ("sigmoid",),
    "Softplus": lambda call: ("softplus", 1, 20),
    "Tanh": lambda call: ("tanh",),
    "ThresholdedRelu": lambda call: ("threshold", call["alpha"], 0),
    "com.microsoft.Gelu": lambda call: ("gelu", "none"),
}


@rule(*_ACTIVATIONS)
def _activation(call: OnnxCall, x: Node) -> Node:
    name, *arguments = _ACTIVATIONS[call.name](call)
    return activation(name, x, *arguments)


@rule("PRelu")
def _prelu(call: OnnxCall, x: Node, slope: Value) -> Node:
    require(np.broadcast_shapes(x.shape, slope.shape) == x.shape, "its slope does not fit")
    return activation("_prelu_kernel", x, slope)


@rule("Swish")
def _swish(call: OnnxCall, x: Node) -> Node:
    rate = call["alpha"]
    return add(activation("silu", add(x, 0.0, rate)), 0.0, 1 / rate) if rate else multiply(x, 0.5)


@rule("Shrink")
def _shrink(call: OnnxCall, x: Node) -> Node:
    if call["bias"] != call["lambd"] or call["lambd"] < 0:
        raise UnsupportedModelError(refusal.JUMP)
    return activation("softshrink", x, call["lambd"])


@rule("HardSigmoid")
def _hard_sigmoid(call: OnnxCall, x: Node) -> Node:
    """``clip(αx + β, 0, 1)``. With the shift outside, the mass is that of the function itself."""
    slope, shift = call["alpha"], call["beta"]
    if math.isclose(slope, 1 / 6, rel_tol=1e-7) and shift == 1 / 2:
        return activation("hardsigmoid", x)
    return add(arithmetic.clamp(multiply(x, slope), -shift, 1 - shift), shift)


@rule("Clip")
def _clip(call: OnnxCall, x: Node, low: Any = None, high: Any = None) -> Node:
    if call.version < 11:  # the largest float32 stands for no bound
        low, high = (None if abs(call[end]) >= _FLOAT_MAX else call[end] for end in ("min", "max"))
    return x if low is None and high is None else arithmetic.clamp(x, low, high)


@rule("Max", "Min")
def _extreme(call: OnnxCall, *values: Value) -> Node:
    smallest, nodes = call.name == "Min", [value for value in values if isinstance(value, Node)]
    shape, x = np.broadcast_shapes(*(node.shape for node in nodes)), nodes[0]
    if len(nodes) > 1:
        stack = moves.concatenate([moves.reshape(expand(n, shape), (*shape, 1)) for n in nodes], -1)
        best = sliding.maximum(stack, sliding.whole_axes(stack, [-1]), smallest=smallest)
        x = moves.reshape(best, shape)
    if bounds := [value for value in values if isinstance(value, Constant)]:
        pick = partial(Constant.derived, torch.minimum if smallest else torch.maximum)
        return arithmetic.extreme(x, reduce(pick, bounds), smallest=smallest)
    return x


@rule("Softmax", "LogSoftmax")
def _softmax(call: OnnxCall, x: Node) -> Node:
    axis, shape = axis_of(call["axis"], len(x.shape)), x.shape
    if call.version < 13:  # it then ran over that axis and all the later ones
        x = moves.reshape(x, (*shape[:axis], math.prod(shape[axis:])))
    op = Softmax(refusal.INNER_SOFTMAX, axis, call.name == "LogSoftmax")
    return moves.reshape(Node(op, (x,), x.shape), shape)


@rule("Erf", "Exp", "Log", "Reciprocal", "Sign")
def _step(call: OnnxCall, x: Node) -> Node:
    return spelled.function(call.name.lower(), x)


@rule("Softsign")
def _softsign(call: OnnxCall, x: Node) -> Node:
    return spelled.softsign(x)


@rule("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def _compare(call: OnnxCall, a: Value, b: Value) -> Node:
    return spelled.compare(a, b, greater="Greater" in call.name)


@rule("Where")
def _where(call: OnnxCall, condition: Value, a: Value, b: Value) -> Node:
    return spelled.where(condition, a, b)
