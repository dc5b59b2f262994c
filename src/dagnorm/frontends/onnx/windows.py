"""Convolutions, pooling, reductions and resizing."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import moves, refusal, windows
from dagnorm.frontends.common.activations import activation
from dagnorm.frontends.common.arithmetic import add
from dagnorm.frontends.onnx.call import OnnxCall, as_numbers, axes_of, check_table, rule
from dagnorm.frontends.onnx.file import require
from dagnorm.frontends.onnx.folding import reduced_axes, reduced_shape
from dagnorm.frontends.onnx.movements import pad, reshape
from dagnorm.network.ops import Node
from dagnorm.network.position_classes import Indices, Shape

AnyFloats = NDArray[np.floating[Any]]

_TIE = 1e-6  # how near halfway onnxruntime takes a float32 coordinate to be a tie


@dataclass(frozen=True)
class _Window:
    """The attributes that convolutions and pooling share, with one entry for each spatial axis."""

    sizes: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: list[tuple[int, int]]
    auto_pad: str

    @classmethod
    def read(cls, call: OnnxCall, x: Node, kernel: Shape) -> "_Window":
        rank, auto_pad = len(x.shape) - 2, call["auto_pad"]
        strides, dilations = (tuple(call[name] or [1] * rank) for name in ("strides", "dilations"))
        pads = call["pads"] or [0] * 2 * rank
        require(
            rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2
            and min(*kernel, *strides, *dilations) > 0 <= min(pads)
            and tuple(call["kernel_shape"] or kernel) == kernel
            and auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
            f"its kernel, strides, dilations or pads do not fit the shape {x.shape}",
        )
        if rank > 3 and "Conv" in call.name:
            raise UnsupportedModelError("a convolution may have at most three spatial axes")
        sides = list(zip(pads[:rank], pads[rank:], strict=True))
        for size, width, side in zip(x.shape[2:], kernel, sides, strict=True):
            check_table(size + sum(side), width)
        check_table(max(*strides, *dilations))
        return cls(x.shape[2:], kernel, strides, dilations, sides, auto_pad)

    @property
    def spans(self) -> list[int]:
        return [gap * (n - 1) + 1 for n, gap in zip(self.kernel, self.dilations, strict=True)]

    def shared_out(self, total: int) -> tuple[int, int]:
        """Split a total padding between the two ends."""
        less, more = total // 2, total - total // 2
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def padding(self) -> list[tuple[int, int]]:
        if not self.auto_pad.startswith("SAME"):
            return self.pads if self.auto_pad == "NOTSET" else [(0, 0)] * len(self.sizes)
        axes = zip(self.sizes, self.strides, self.spans, strict=True)
        return [
            self.shared_out(max((n - 1) // step * step + span - n, 0)) for n, step, span in axes
        ]

    def outputs(self, *, ceil: bool = False) -> Shape:
        counts = []
        axes = zip(self.sizes, self.strides, self.spans, self.padding(), strict=True)
        for size, step, span, (before, after) in axes:
            room = size + before + after - span
            count = (room + (step - 1 if ceil else 0)) // step + 1
            # Rounding up adds no window that would start in the padding.
            counts.append(count - (ceil and (count - 1) * step >= size + before))
        require(min(counts) > 0, f"its window is larger than the size {self.sizes}")
        return tuple(counts)


@rule("Conv", "ConvTranspose")
def _convolution(call: OnnxCall, x: Any, weight: Any, bias: Any = None) -> Node:
    if isinstance(weight, Node) or isinstance(bias, Node):
        raise UnsupportedModelError(refusal.KERNEL)
    window, groups = _Window.read(call, x, weight.shape[2:]), call["group"]
    channels = weight.shape[1] * groups if call.name == "Conv" else weight.shape[0]
    fits = groups > 0 and x.shape[1] == channels and weight.shape[0] % groups == 0
    require(fits, f"a kernel of shape {weight.shape} does not fit the shape {x.shape}")
    y = (_plain if call.name == "Conv" else _transposed)(call, x, weight, window)
    if bias is None:
        return y
    return add(y, reshape(bias, (y.shape[1], *[1] * len(window.sizes))))


def _plain(call: OnnxCall, x: Node, weight: Any, window: _Window) -> Node:
    window.outputs()
    padding = window.padding()
    both = [min(side) for side in padding]
    x = pad(x, [(a - n, b - n) for (a, b), n in zip(padding, both, strict=True)])
    return windows.convolution(
        x, weight, None, window.strides, both, window.dilations, groups=call["group"]
    )


def _transposed(call: OnnxCall, x: Node, weight: Any, window: _Window) -> Node:
    rank, wanted = len(window.sizes), call["output_shape"]
    extras = call["output_padding"] or [0] * rank
    margins, kept, cuts = [], [], []
    axes = zip(window.sizes, window.strides, window.spans, extras, strict=True)
    for i, (size, step, span, extra) in enumerate(axes):
        full = (size - 1) * step + span + extra
        check_table(full, window.kernel[i])
        if wanted or window.auto_pad.startswith("SAME"):
            total = full - (wanted[i - rank] if wanted else size * step)
            before, after = window.shared_out(total) if total > 0 else (0, total)
        else:
            before, after = window.padding()[i]
        require(full > before + after and extra >= 0, "its padding leaves nothing")
        # PyTorch cuts both ends alike, and gives back less than a stride at the far one.
        native = 0 <= before - after + extra < step
        margins.append(before if native else 0)
        kept.append(before - after + extra if native else 0)
        cuts.append((0, 0) if native else (-before, extra - after))
    settings = window.strides, margins, window.dilations
    y = windows.convolution(x, weight, None, *settings, groups=call["group"], output_padding=kept)
    return pad(y, cuts)


@rule("MaxPool", "AveragePool")
def _pool(call: OnnxCall, x: Node) -> Node:
    window = _Window.read(call, x, tuple(call["kernel_shape"]))
    padding = window.padding()
    settings = window.outputs(ceil=bool(call["ceil_mode"])), window.kernel, window.strides
    if call.name == "MaxPool":
        return windows.max_pool(x, *settings, tuple(a for a, _ in padding), window.dilations)
    counted = bool(call["count_include_pad"])
    return windows.average_pool(x, *settings, padding, window.dilations, count_padding=counted)


@rule("GlobalAveragePool", "GlobalMaxPool")
@rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1")
def _reduce(call: OnnxCall, x: Node, given: Any = None) -> Node:
    rank, pooling = len(x.shape), call.name.startswith("Global")
    axes = list(range(2, rank)) if pooling else reduced_axes(call, rank, given)
    x = activation("abs", x) if call.name == "ReduceL1" else x
    if not axes:
        return x
    check_table(max(x.shape[axis] for axis in axes))
    over = windows.whole_axes(x, axes)
    if "Max" in call.name or "Min" in call.name:
        y = windows.maximum(x, over, smallest="Min" in call.name)
    else:
        y = windows.total(x, over, mean=call.name in ("ReduceMean", "GlobalAveragePool"))
    return y if pooling else moves.reshape(y, reduced_shape(call, x.shape, axes))


@rule("Resize", "Upsample")
def _resize(call: OnnxCall, x: Node, *given: Any) -> Node:
    # Until opset 11 there was no region of interest, and no choice of sizes.
    scales, sizes = (*given[call.version >= 11 :], None, None)[:2]
    scales, sizes = call.setting("scales", scales), sizes and as_numbers(sizes)
    axes = axes_of(call["axes"] or range(len(x.shape)), len(x.shape))
    before = [x.shape[axis] for axis in axes]
    if sizes:
        scales = [new / old for new, old in zip(sizes, before, strict=True)]
        if (policy := call["keep_aspect_ratio_policy"]) not in (None, "stretch"):
            scales = [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(axes)
            sizes = [int(scales[0] * old + 0.5) for old in before]
    else:  # runtimes multiply in float32, in which 10 · 0.7 is 7
        sizes = [int(np.float32(s) * old) for s, old in zip(scales, before, strict=True)]
    require(min(sizes) > 0, f"it resizes to {sizes}")
    for axis, old, new, scale in zip(axes, before, sizes, scales, strict=True):
        if (new, scale) != (old, 1):
            check_table(max(old, new), 4 * math.ceil(1 / scale) if call["antialias"] else 1)
            x = _resampled(call, x, axis, new, scale)
    return x


def _resampled(call: OnnxCall, x: Node, axis: int, count: int, scale: float) -> Node:
    size = x.shape[axis]
    if call["mode"] == "nearest":
        # Which neighbour is nearest can hinge on rounding, so this is in the runtimes' float32.
        at = _coordinates(call, size, count, np.float32(scale))
        return moves.select(x, axis, _nearest(call, at, scale).clip(0, size - 1))
    at = _coordinates(call, size, count, np.float64(scale))[:, None]
    squeeze = min(scale, 1) if call["antialias"] else 1
    reach = math.ceil({"linear": 1, "bilinear": 1, "cubic": 2}[call["mode"]] / squeeze)
    taps = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)
    weights = _filter(call, np.abs(taps - at) * squeeze)
    if call["exclude_outside"]:
        weights *= (taps >= 0) & (taps < size)
    weights /= weights.sum(axis=1, keepdims=True)
    check_table(2 * reach, 2 * reach, max(size, count))
    # Taps past a border all read its last position, and are one edge.
    index, factors = torch.tensor(taps.clip(0, size - 1)), torch.tensor(weights)
    return windows.resample(x, axis, 2 * reach, lambda probes: (probes[:, index] * factors).sum(-1))


def _coordinates(call: OnnxCall, size: int, count: int, scale: np.floating[Any]) -> AnyFloats:
    """Return where each output lies among the inputs."""
    x, mode = np.arange(count, dtype=scale.dtype), call["coordinate_transformation_mode"]
    if mode in (None, "asymmetric"):
        return x / scale
    if mode == "align_corners":
        return x * (size - 1) / max(count - 1, 1)
    if mode == "tf_crop_and_resize":
        raise UnsupportedModelError("resizing a crop is not read; slice first, and then resize")
    if mode == "half_pixel_symmetric":
        offset = size / 2 * (1 - count / (scale * size))
        return (offset + (x.astype(float) + 0.5) / float(scale) - 0.5).astype(x.dtype)
    offsets = {
        "half_pixel": -0.5,
        "pytorch_half_pixel": -0.5 if count > 1 else -0.5 / scale,
        "tf_half_pixel_for_nn": 0,
    }
    return (x + 0.5) / scale + offsets[mode]


def _nearest(call: OnnxCall, at: AnyFloats, scale: float) -> Indices:
    tie = np.abs(at - np.floor(at) - 0.5) <= _TIE
    rounded = {
        None: np.ceil(at) if scale < 1 else np.floor(at),
        "floor": np.floor(at),
        "ceil": np.ceil(at),
        "round_prefer_floor": np.where(tie, np.floor(at), np.round(at)),
        "round_prefer_ceil": np.where(tie, np.ceil(at), np.round(at)),
    }
    return rounded[call["nearest_mode"]].astype(np.int64)


def _filter(call: OnnxCall, distance: AnyFloats) -> AnyFloats:
    """The triangle of linear interpolation, or Keys's cubic."""
    if call["mode"] != "cubic":
        return np.maximum(1 - distance, 0)
    a, d = call["cubic_coeff_a"], distance
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
    return np.where(d < 1, near, np.where(d < 2, far, 0))
