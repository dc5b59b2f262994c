"""Torch operators for the few ONNX nodes that no single call of PyTorch's can stand for.

PyTorch's pooling has no uneven padding and no dilated average, and its interpolation has few of
ONNX's modes. Spelled out in several ops, these would get looser bounds. So each is registered as an
operator, whose rule calls the same builder as the rule of PyTorch's own.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dagnorm.frontends.common import spelled, windows
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.torch import aten
from dagnorm.network.dag import Dag, as_real
from dagnorm.network.ops import Input, Node

_LIBRARY = torch.library.Library("onnx_extras", "FRAGMENT")
_WINDOW = "int[] outputs, int[] kernel, int[] strides, int[] dilations, int[] before"


def _define(name: str, arguments: str, compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    _LIBRARY.define(f"{name}(Tensor x, {arguments}) -> Tensor")
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    return getattr(torch.ops.onnx_extras, name).default


def _define_with_rule(
    name: str, arguments: str, build: Callable[..., Node]
) -> Callable[..., Tensor]:
    """Define an operator from the function that builds its nodes, which also compute its value."""

    def compute(x: Tensor, *settings: object) -> Tensor:
        start = Node(Input(), (), tuple(x.shape))
        (rows,) = Dag([start], [build(start, *settings)]).compute([as_real(x)[None]], {})
        return rows[0].to(x.dtype, copy=True, memory_format=torch.contiguous_format)

    aten.RULES[f"onnx_extras.{name}"] = lambda call, x, *settings: build(x, *settings)
    return _define(name, arguments, compute)


def _max_pool(x: Node, *window: Sequence[int]) -> Node:
    outputs, kernel, strides, dilations, before = map(tuple, window)
    return windows.max_pool(x, outputs, kernel, strides, before, dilations)


def _average_pool(x: Node, count_padding: bool, *window: Sequence[int]) -> Node:
    outputs, kernel, strides, dilations, before, after = map(tuple, window)
    padding = list(zip(before, after, strict=True))
    return windows.average_pool(
        x, outputs, kernel, strides, padding, dilations, count_padding=count_padding
    )


def _resample(x: Node, axis: int, width: int, taps: list[int], weights: list[float]) -> Node:
    """Along an axis, each output is a weighted sum of ``width`` neighbours, listed in its turn."""
    index = torch.tensor(taps).view(-1, width)
    factors = torch.tensor(weights, dtype=torch.float64).view(-1, width)
    return windows.resample(x, axis, width, lambda probes: (probes[:, index] * factors).sum(-1))


def _rms_norm(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """PyTorch's own is several ops on the CPU, which a cut would not see as a normalisation."""
    mean_square = x.square().mean(list(range(axis, x.ndim)), keepdim=True)
    return x * (mean_square + epsilon).rsqrt()


def _half_product_rule(call: aten.AtenCall, a: Value, b: Value) -> Node:
    """A file in half precision has rounded the numbers of a spelled-out activation to that type.

    A torch model keeps them as Python floats, so the rule of ``torch.mul`` asks for more digits.
    """
    return spelled.multiply(a, b, call.results[0].dtype)


# torch.matmul reshapes a stack to a matrix and back. That would part a product from its bias, and
# a range would then allow for less rounding than it does for the two together.
aten.RULES["onnx_extras.matmul"] = aten.RULES["mm"]
matmul = _define("matmul", "Tensor other", torch.matmul)

aten.RULES["onnx_extras.half_product"] = _half_product_rule
half_product = _define("half_product", "Tensor other", torch.mul)
max_pool = _define_with_rule("max_pool", _WINDOW, _max_pool)
average_pool = _define_with_rule(
    "average_pool", f"bool count_padding, {_WINDOW}, int[] after", _average_pool
)
resample = _define_with_rule(
    "resample", "int axis, int width, int[] taps, float[] weights", _resample
)
rms_norm = _define("rms_norm", "int axis, float epsilon", _rms_norm)
