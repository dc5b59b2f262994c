"""Building blocks of the front ends that slide along axes: convolving, pooling and resampling."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.build.blanks import ONLY_PADDING, without_blanks
from dagnorm.frontends.build.moves import rearranged, stencil
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Affine, Convolution, Maximum, Node
from dagnorm.network.ops.linear import swap_channels
from dagnorm.network.position_classes import Indices, Shape


def spread(setting: int | Sequence[int], rank: int) -> Shape:
    """Return a setting with one number for each spatial axis."""
    numbers = (setting,) if isinstance(setting, int) else tuple(setting)
    return numbers * rank if len(numbers) == 1 else numbers


def convolution(
    node: Node,
    weight: Constant,
    bias: Constant | None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    *,
    groups: int = 1,
    output_padding: int | Sequence[int] | None = None,
) -> Node:
    """Convolve as PyTorch does. With ``output_padding``, it is the transposed convolution."""
    rank = len(weight.shape) - 2
    stride, padding, dilation = (spread(setting, rank) for setting in (stride, padding, dilation))
    extra = None if output_padding is None else spread(output_padding, rank)
    axes = zip(node.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    taps = []
    for i, (size, kernel, step, margin, gap) in enumerate(axes):
        span = gap * (kernel - 1) + 1
        if extra is None:
            reach = _reach((size + 2 * margin - span) // step + 1, kernel, step, margin, gap)
        else:
            outputs = (size - 1) * step - 2 * margin + span + extra[i]
            reach, between = np.divmod(_reach(outputs, kernel, 1, -margin, -gap), step)
            reach[between > 0] = -1
        taps.append(_inside(reach, size))
    if extra is not None:
        weight = rearranged(weight, lambda tensor: swap_channels(tensor, groups))
    op = Convolution(weight, tuple(taps), stride, padding, dilation, groups, extra)
    result = Node(op, (node,), (node.shape[0], weight.shape[0], *map(len, taps)))
    if bias is None:
        return result
    by_channel = rearranged(bias, lambda tensor: tensor.view(-1, *[1] * rank))
    return Node(Affine((1.0,), by_channel), (result,), result.shape)


def max_pool(
    node: Node, outputs: Shape, kernel: Shape, stride: Shape, before: Shape, dilation: Shape
) -> Node:
    """Take maxima over the last axes. ``before`` is the padding at the start of each."""
    sizes = node.shape[-len(kernel) :]
    reaches = map(_reach, outputs, kernel, stride, before, dilation)
    return maximum(node, dict(enumerate(map(_inside, reaches, sizes), -len(kernel))))


def average_pool(
    node: Node,
    outputs: Shape,
    kernel: Shape,
    stride: Shape,
    padding: Sequence[tuple[int, int]],
    dilation: Shape,
    *,
    count_padding: bool,
    divisor: int | None = None,
) -> Node:
    """Average over the last axes. A window that overhangs even the padding counts less."""
    for i, (before, after) in enumerate(padding):
        axis = i - len(kernel)
        size = node.shape[axis]
        reach = _reach(outputs[i], kernel[i], stride[i], before, dilation[i])
        taps = _inside(reach, size)
        counted = reach < size + after if count_padding else taps >= 0
        counts = np.maximum(counted.sum(axis=1, keepdims=True), 1)
        if divisor:
            counts = np.array(divisor if i == 0 else 1)
        node = stencil(node, axis, taps, 1 / counts)
    return node


def adaptive_taps(node: Node, outputs: Shape) -> dict[int, Indices]:
    """Return the windows of adaptive pooling over the last axes, padded to the largest."""
    windows = {}
    for axis, count in enumerate(outputs, -len(outputs)):
        size, at = node.shape[axis], np.arange(count)[:, None]
        starts, ends = at * size // count, -(-(at + 1) * size // count)
        reach = starts + np.arange((ends - starts).max())
        windows[axis] = np.where(reach < ends, reach, -1)
    return windows


def whole_axes(node: Node, axes: Sequence[int] | None) -> dict[int, Indices]:
    """Return one window over each of some axes, or over all if none is named."""
    return {axis: np.arange(node.shape[axis])[None] for axis in axes or range(len(node.shape))}


def total(node: Node, windows: dict[int, Indices], *, mean: bool) -> Node:
    """Sum or average each window."""
    for axis, taps in windows.items():
        node = stencil(node, axis, taps, 1 / (taps >= 0).sum(axis=1, keepdims=True) if mean else 1)
    return node


def maximum(node: Node, windows: dict[int, Indices], *, smallest: bool = False) -> Node:
    """Take the largest value of each window, or the smallest."""
    windows = {axis % len(node.shape): taps for axis, taps in windows.items()}
    if any((taps < 0).all(axis=1).any() for taps in windows.values()):
        raise UnsupportedModelError(ONLY_PADDING)
    if all(taps.shape[1] == 1 for taps in windows.values()):
        return total(node, windows, mean=False)
    shape = tuple(len(windows[i]) if i in windows else n for i, n in enumerate(node.shape))
    return without_blanks(Node(Maximum(windows, smallest), (node,), shape), smallest=smallest)


def resample(node: Node, axis: int, width: int, run: Callable[[Tensor], Tensor]) -> Node:
    """Apply a linear map along an axis, whose outputs each read ``width`` neighbours at most.

    ``run`` maps (probes, size) to (probes, outputs). A comb with teeth ``width`` apart meets each
    window once, which gives a weight. The same comb scaled by position tells which tooth it was.
    """
    positions = torch.arange(node.shape[axis], dtype=torch.float64)
    combs = (positions % width == torch.arange(width)[:, None]).double()
    weights, moments = run(torch.cat([combs, combs * positions])).double().T.split(width, 1)
    taps = torch.where(weights == 0, -1, (moments / weights).round()).long()
    return stencil(node, axis, taps.numpy(), weights.numpy())


def _reach(outputs: int, kernel: int, stride: int, before: int, dilation: int) -> Indices:
    """Return the position that each output reads with each tap, padding included."""
    return np.arange(outputs)[:, None] * stride - before + np.arange(kernel) * dilation


def _inside(reach: Indices, size: int) -> Indices:
    return np.where((reach >= 0) & (reach < size), reach, -1)
