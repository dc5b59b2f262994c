"""Convolutions, pooling and reductions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.graphs import require
from dagnorm.frontends.onnx.operators import extra_ops
from dagnorm.frontends.onnx.operators.movements import pad_with_value
from dagnorm.frontends.onnx.operators.table import implements
from dagnorm.frontends.onnx.sizes import axes_of, check_growth, check_table_size
from dagnorm.network.position_classes import Shape

_MAX_CONVOLUTION_AXES = 3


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
    def read(cls, call: OnnxCall, x: Tensor, kernel: Shape) -> "_Window":
        sizes, auto_pad = tuple(x.shape[2:]), call["auto_pad"]
        rank = len(sizes)
        strides = tuple(call["strides"] or [1] * rank)
        dilations = tuple(call["dilations"] or [1] * rank)
        pads = call["pads"] or [0] * 2 * rank
        require(
            rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2
            and min(*kernel, *strides, *dilations) > 0
            and min(pads) >= 0
            and tuple(call["kernel_shape"] or kernel) == kernel
            and auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
            f"its kernel, strides, dilations or pads do not fit the shape {tuple(x.shape)}",
        )
        sides = list(zip(pads[:rank], pads[rank:], strict=True))
        for size, width, side in zip(sizes, kernel, sides, strict=True):
            check_table_size(size + sum(side), width)
        check_table_size(max(*strides, *dilations))
        return cls(sizes, kernel, strides, dilations, sides, auto_pad)

    @property
    def spans(self) -> list[int]:
        """The extent of the dilated kernel."""
        return [gap * (n - 1) + 1 for n, gap in zip(self.kernel, self.dilations, strict=True)]

    def split_padding(self, total: int) -> tuple[int, int]:
        """Split a total padding between the two ends."""
        less, more = total // 2, total - total // 2
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def padding(self) -> list[tuple[int, int]]:
        if self.auto_pad == "NOTSET":
            return self.pads
        if self.auto_pad == "VALID":
            return [(0, 0)] * len(self.sizes)
        padding = []
        for size, stride, span in zip(self.sizes, self.strides, self.spans, strict=True):
            last_start = (size - 1) // stride * stride
            padding.append(self.split_padding(max(last_start + span - size, 0)))
        return padding

    def outputs(self, *, ceil: bool = False) -> Shape:
        counts = []
        axes = zip(self.sizes, self.strides, self.spans, self.padding(), strict=True)
        for size, stride, span, (before, after) in axes:
            room = size + before + after - span
            count = (room + (stride - 1 if ceil else 0)) // stride + 1
            if ceil and (count - 1) * stride >= size + before:
                count -= 1  # rounding up adds no window that would start in the padding
            counts.append(count)
        require(min(counts) > 0, f"its window is larger than the size {self.sizes}")
        return tuple(counts)


def _convolution_window(call: OnnxCall, x: Tensor, weight: Tensor) -> _Window:
    window, groups = _Window.read(call, x, tuple(weight.shape[2:])), call["group"]
    if len(window.sizes) > _MAX_CONVOLUTION_AXES:
        raise UnsupportedModelError("a convolution may have at most three spatial axes")
    channels = weight.shape[1] * groups if call.name == "Conv" else weight.shape[0]
    require(
        groups > 0 and x.shape[1] == channels and weight.shape[0] % groups == 0,
        f"a kernel of shape {tuple(weight.shape)} does not fit the shape {tuple(x.shape)}",
    )
    return window


@implements("Conv")
def _convolution(call: OnnxCall, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = _convolution_window(call, x, weight)
    check_growth(x, (len(x), len(weight), *window.outputs()))
    # torch pads both ends alike, so what one end has more is added first.
    padding = window.padding()
    even = [min(side) for side in padding]
    surplus = [(max(before - after, 0), max(after - before, 0)) for before, after in padding]
    return torch.convolution(
        pad_with_value(x, surplus).contiguous(),
        weight,
        bias,
        stride=window.strides,
        padding=even,
        dilation=window.dilations,
        transposed=False,
        output_padding=[0] * len(even),
        groups=call["group"],
    )


@implements("ConvTranspose")
def _transposed_convolution(
    call: OnnxCall, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    window = _convolution_window(call, x, weight)
    rank, wanted = len(window.sizes), call["output_shape"]
    extras = call["output_padding"] or [0] * rank
    full_sizes, padding, output_padding, later_padding = [], [], [], []
    axes = zip(window.sizes, window.strides, window.spans, extras, strict=True)
    for axis, (size, stride, span, extra) in enumerate(axes):
        full = (size - 1) * stride + span + extra
        check_table_size(full, window.kernel[axis])
        full_sizes.append(full)
        if wanted or window.auto_pad.startswith("SAME"):
            total = full - (wanted[axis - rank] if wanted else size * stride)
            before, after = window.split_padding(total) if total > 0 else (0, total)
        else:
            before, after = window.padding()[axis]
        require(full > before + after and extra >= 0, "its padding leaves nothing")
        # torch cuts both ends alike, and can give back less than a stride at the far one.
        given_back = before - after + extra
        torch_can_cut = 0 <= given_back < stride
        padding.append(before if torch_can_cut else 0)
        output_padding.append(given_back if torch_can_cut else 0)
        later_padding.append((0, 0) if torch_can_cut else (-before, extra - after))
    check_growth(x, (len(x), weight.shape[1] * call["group"], *full_sizes))
    y = torch.convolution(
        x.contiguous(),
        weight,
        None,
        stride=window.strides,
        padding=padding,
        dilation=window.dilations,
        transposed=True,
        output_padding=output_padding,
        groups=call["group"],
    )
    y = pad_with_value(y, later_padding)
    return y if bias is None else y + bias.reshape(y.shape[1], *[1] * rank)


@implements("MaxPool", "AveragePool")
def _pool(call: OnnxCall, x: Tensor) -> Tensor:
    window = _Window.read(call, x, tuple(call["kernel_shape"]))
    outputs = window.outputs(ceil=bool(call["ceil_mode"]))
    check_growth(x, (*x.shape[:2], *outputs))
    before, after = zip(*window.padding(), strict=True)
    settings = outputs, window.kernel, window.strides, window.dilations, before
    if call.name == "MaxPool":
        return extra_ops.max_pool(x, *settings)
    return extra_ops.average_pool(x, bool(call["count_include_pad"]), *settings, after)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    return reduce(lambda part, axis: part.prod(axis, keepdim=True), axes, x)


# Each keeps the reduced axes, with the size 1.
_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: x.sum(axes, keepdim=True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(x, 2, axes, keepdim=True),
    "ReduceMax": lambda x, axes: x.amax(axes, keepdim=True),
    "ReduceMean": lambda x, axes: (x if x.is_floating_point() else x.double()).mean(axes, True),
    "ReduceMin": lambda x, axes: x.amin(axes, keepdim=True),
    "ReduceProd": _product,
    "ReduceSum": lambda x, axes: x.sum(axes, keepdim=True),
    "ReduceSumSquare": lambda x, axes: x.sum(axes, keepdim=True),
}
# What some of them do to each entry first, even if they reduce no axis.
_BEFORE_REDUCING = {"ReduceL1": torch.abs, "ReduceL2": torch.abs, "ReduceSumSquare": torch.square}


@implements(*_REDUCTIONS)
def _reduce(call: OnnxCall, x: Tensor, given_axes: Tensor | None = None) -> Tensor:
    chosen = call.setting("axes", given_axes)
    axes = [] if chosen is None else axes_of(np.ravel(chosen).tolist(), x.ndim)
    if not axes and not call["noop_with_empty_axes"]:
        axes = list(range(x.ndim))
    if call.name in _BEFORE_REDUCING:
        x = _BEFORE_REDUCING[call.name](x)
    if not axes:
        return x
    check_table_size(max(x.shape[axis] for axis in axes))
    y = _REDUCTIONS[call.name](x, axes).to(x.dtype)
    return y if call["keepdims"] else y.squeeze(axes)


@implements("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: OnnxCall, x: Tensor) -> Tensor:
    if x.ndim <= 2:
        return x
    check_table_size(max(x.shape[2:]))
    reduction = torch.amax if call.name == "GlobalMaxPool" else torch.mean
    return reduction(x, list(range(2, x.ndim)), keepdim=True)
