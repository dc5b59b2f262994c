"""Normalisations: a cut that has no path norm, and then a learned scale and shift."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal
from dagnorm.frontends.common.opening import scaled_and_shifted
from dagnorm.frontends.onnx.call import OnnxCall, axis_of, rule
from dagnorm.frontends.onnx.file import require
from dagnorm.network.constants import Values
from dagnorm.network.ops import Node, Refused

_TRAINING = (
    "batch norm in training mode divides by a statistic of the batch; keep running statistics, "
    "and export the model in eval mode"
)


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
