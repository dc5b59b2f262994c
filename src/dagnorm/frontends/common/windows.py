"""Builders of the nodes that slide along axes: convolving, pooling and resampling."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common.moves import fixed_number, rearranged, stencil
from dagnorm.network.constants import Constant, ancestry
from dagnorm.network.ops import Affine, Convolution, InfiniteFill, Maximum, Node
from dagnorm.network.ops.linear import swap_channels
from dagnorm.network.position_classes import Shape
from dagnorm.network.windows import Windows, sliding, spreading

ONLY_PADDING = "a window holds only padding, so its maximum is infinite"


def per_axis(setting: int | Sequence[int], rank: int) -> Shape:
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
    stride, padding, dilation = (per_axis(setting, rank) for setting in (stride, padding, dilation))
    extra = None if output_padding is None else per_axis(output_padding, rank)
    axes = zip(node.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    taps = []
    for i, (size, kernel, step, margin, gap) in enumerate(axes):
        span = gap * (kernel - 1) + 1
        if extra is None:
            outputs = (size + 2 * margin - span) // step + 1
            taps.append(sliding(size, outputs, kernel, step, margin, gap))
        else:
            outputs = (size - 1) * step - 2 * margin + span + extra[i]
            taps.append(spreading(size, outputs, kernel, step, margin, gap))
    if extra is not None:
        weight = rearranged(weight, lambda tensor: swap_channels(tensor, groups))
    op = Convolution(weight, tuple(taps), stride, padding, dilation, groups, extra)
    result = Node(op, (node,), (node.shape[0], weight.shape[0], *(own.outputs for own in taps)))
    if bias is None:
        return result
    by_channel = rearranged(bias, lambda tensor: tensor.view(-1, *[1] * rank))
    return Node(Affine((1.0,), by_channel), (result,), result.shape)


def max_pool(
    node: Node, outputs: Shape, kernel: Shape, stride: Shape, before: Shape, dilation: Shape
) -> Node:
    """Take maxima over the last axes. ``before`` is the padding at the start of each."""
    sizes = node.shape[-len(kernel) :]
    windows = map(sliding, sizes, outputs, kernel, stride, before, dilation)
    return maximum(node, dict(enumerate(windows, -len(kernel))))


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
        taps = sliding(size, outputs[i], kernel[i], stride[i], before, dilation[i])
        padded = sliding(before + size + after, outputs[i], kernel[i], stride[i], 0, dilation[i])
        counts = np.maximum((padded if count_padding else taps).real_taps(), 1)[:, None]
        if divisor:  # it stands for the whole window's count, so only one axis divides by it
            counts = np.array(divisor if i == 0 else 1)
        node = stencil(node, axis, taps, 1 / counts)
    return node


def adaptive_taps(node: Node, outputs: Shape) -> dict[int, Windows]:
    """Return the windows of adaptive pooling over the last axes, padded to the largest."""
    windows = {}
    for axis, count in enumerate(outputs, -len(outputs)):
        size, at = node.shape[axis], np.arange(count)[:, None]
        starts = at * size // count
        ends = ((at + 1) * size + count - 1) // count  # rounded up
        reach = starts + np.arange((ends - starts).max())
        windows[axis] = Windows.of_table(np.where(reach < ends, reach, -1))
    return windows


def whole_axes(node: Node, axes: Sequence[int] | None) -> dict[int, Windows]:
    """Return one window over each of some axes, or over all if none is named."""
    sizes = {axis: node.shape[axis] for axis in axes or range(len(node.shape))}
    return {axis: sliding(size, 1, size, 1, 0, 1) for axis, size in sizes.items()}


def total(node: Node, windows: dict[int, Windows], *, mean: bool) -> Node:
    """Sum or average each window."""
    for axis, taps in windows.items():
        node = stencil(node, axis, taps, 1 / taps.real_taps()[:, None] if mean else 1)
    return node


def maximum(node: Node, windows: dict[int, Windows], *, smallest: bool = False) -> Node:
    """Take the largest value of each window, or the smallest."""
    windows = {axis % len(node.shape): taps for axis, taps in windows.items()}
    if not all(taps.real_taps().all() for taps in windows.values()):
        raise UnsupportedModelError(ONLY_PADDING)
    if all(taps.width == 1 for taps in windows.values()):
        return total(node, windows, mean=False)
    shape = tuple(windows[i].outputs if i in windows else n for i, n in enumerate(node.shape))
    return _without_infinite_fill(
        Node(Maximum(windows, smallest), (node,), shape), smallest=smallest
    )


def resample(node: Node, axis: int, width: int, run: Callable[[Tensor], Tensor]) -> Node:
    """Apply a linear map along an axis, whose outputs each read ``width`` neighbours at most.

    The map is given as a function ``run`` from (probes, size) to (probes, outputs), and its matrix
    is recovered from 2 · width probes. A probe that is 1 at every width-th position, and 0
    elsewhere, meets each output's window once, so the output is one weight. The same probe times
    the position gives weight · position, and so tells which position that weight belongs to.
    """
    positions = torch.arange(node.shape[axis], dtype=torch.float64)
    probes = (positions % width == torch.arange(width)[:, None]).double()
    responses = run(torch.cat([probes, probes * positions])).double()
    weights, moments = responses.T.split(width, 1)
    taps = torch.where(weights == 0, -1, (moments / weights).round()).long()
    return stencil(node, axis, Windows.of_table(taps.numpy()), weights.numpy())


def _without_infinite_fill(maximum: Node, *, smallest: bool) -> Node:
    """Return a maximum, rebuilt if an infinite bias reaches it through movements alone.

    Models pad or mask with −∞ so that a maximum skips those entries. As a bias edge that would have
    infinite mass, so it is split into a finite bias and an `InfiniteFill`, which has none.
    """
    fill = math.inf if smallest else -math.inf

    def stops(node: Node) -> bool:
        if isinstance(node.op, InfiniteFill):
            return True
        return not node.op.copies and _bias_with_fill(node, fill) is None

    rebuilt: dict[Node, Node] = {}
    filled: dict[Node, Tensor] = {}  # the fill where an entry is filled, and 0 elsewhere
    for node in [*ancestry(maximum.inputs, stops), maximum]:
        shift = _bias_with_fill(node, fill)
        if shift is None and rebuilt.keys().isdisjoint(node.inputs):
            continue
        inputs = tuple(rebuilt.get(source, source) for source in node.inputs)
        parts = [filled[n] if n in filled else torch.zeros(1, *n.shape) for n in node.inputs]
        if shift is None:
            rebuilt[node] = Node(node.op, inputs, node.shape, node.origin)
            filled[node] = node.op.compute(node, parts, {})
        else:
            mask = Constant.derived(torch.eq, shift, fill)
            rest = Constant.derived(torch.masked_fill, shift, mask, 0)
            op = Affine((1.0,) * len(inputs), None if fixed_number(rest) == 0 else rest)
            finite = Node(op, inputs, node.shape, node.origin)
            rebuilt[node] = Node(InfiniteFill(mask, fill), (finite,), node.shape, node.origin)
            before = sum(parts, torch.zeros(1, *node.shape))
            filled[node] = before.masked_fill(mask.example.cpu(), fill)
    if rebuilt and filled[maximum].any():
        raise UnsupportedModelError(ONLY_PADDING)
    return rebuilt.get(maximum, maximum)


def _bias_with_fill(node: Node, fill: float) -> Constant | None:
    """Return the constant that a node adds to its input, if that holds the fill."""
    if not isinstance(op := node.op, Affine) or any(scale != 1 for scale in op.scales):
        return None
    if op.shift == fill:
        return Constant.of(torch.tensor(fill))
    shift = op.shift
    if isinstance(shift, Constant) and not shift.trainable and (shift.example == fill).any():
        return shift
    return None
