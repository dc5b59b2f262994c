"""The rules for activations, clamps, entrywise maxima, softmax and normalisations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal, spelled
from dagnorm.frontends.common.activations import activation
from dagnorm.frontends.common.arithmetic import add, multiply
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.common.opening import scaled_and_shifted
from dagnorm.frontends.onnx.call import OnnxCall, axis_of, rule
from dagnorm.frontends.onnx.file import require
from dagnorm.network.constants import Values
from dagnorm.network.ops import Node, Refused, Softmax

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
_TRAINING = (
    "batch norm in training mode divides by a statistic of the batch; keep running statistics, "
    "and export the model in eval mode"
)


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
    return arithmetic.extreme(*values, smallest=call.name == "Min")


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


@dataclass(frozen=True, eq=False)
class _Standardise(Refused):
    """Divides by the spread over some axes of its input, seen in the given shape."""

    shape: tuple[int, ...]
    axes: Sequence[int]
    epsilon: float
    centred: bool = True

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        x, axes = inputs[0].reshape(len(inputs[0]), *self.shape), [axis + 1 for axis in self.axes]
        x = x - x.mean(axes, keepdim=True) if self.centred else x
        spread = (x.square().mean(axes, keepdim=True) + self.epsilon).sqrt()
        return (x / spread).reshape(inputs[0].shape)


def _check_learned(*factors: Any) -> None:
    if any(isinstance(factor, Node) for factor in factors):
        raise UnsupportedModelError(refusal.NORMALISATION)


@rule("BatchNormalization")
def _batch_norm(call: OnnxCall, x: Node, *statistics: Any) -> Node:
    _check_learned(*statistics)
    require(all(part.shape == x.shape[1:2] for part in statistics), "its sizes do not match")
    weight, bias, mean, variance = statistics
    if not call["training_mode"] and call.outputs == 1:
        return arithmetic.batch_norm(x, weight, bias, mean, variance, call["epsilon"])
    op = _Standardise(_TRAINING, x.shape, [0, *range(2, len(x.shape))], call["epsilon"])
    return scaled_and_shifted(Node(op, (x,), x.shape), weight, bias, by_channel=True)


@rule("LayerNormalization", "RMSNormalization")
def _layer_norm(call: OnnxCall, x: Node, scale: Any, shift: Any = None) -> Node:
    _check_learned(scale, shift)
    axes, centred = range(axis_of(call["axis"], len(x.shape)), len(x.shape)), "Layer" in call.name
    op = _Standardise(refusal.NORMALISATION, x.shape, axes, call["epsilon"], centred)
    return scaled_and_shifted(Node(op, (x,), x.shape), scale, shift)


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(call: OnnxCall, x: Node, *factors: Any) -> Node:
    _check_learned(*factors)
    rows, channels = x.shape[:2]
    shape = rows, call["num_groups"] or channels, -1
    op = _Standardise(refusal.NORMALISATION, shape, [2], call["epsilon"])
    # Before opset 21, a group's channels shared one scale and one shift.
    scale, shift = (
        moves.rearranged(factor, lambda t: t.repeat_interleave(channels // len(t)))
        for factor in factors
    )
    return scaled_and_shifted(Node(op, (x,), x.shape), scale, shift, by_channel=True)
