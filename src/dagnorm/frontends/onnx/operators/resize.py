"""Resizing, one axis at a time, with onnxruntime's choice of the nearest neighbour."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.graphs import require
from dagnorm.frontends.onnx.operators import extra_ops
from dagnorm.frontends.onnx.operators.table import implements
from dagnorm.frontends.onnx.sizes import axes_of, check_growth, check_table_size
from dagnorm.network.position_classes import Indices

AnyFloats = NDArray[np.floating[Any]]

_TIE = 1e-6  # how near halfway onnxruntime takes a float32 coordinate to be a tie
_FILTER_RADIUS = {"linear": 1, "bilinear": 1, "cubic": 2}


@implements("Resize", "Upsample")
def _resize(call: OnnxCall, x: Tensor, *operands: Tensor | None) -> Tensor:
    if call.version >= 11:
        operands = operands[1:]  # the region of interest, which only a crop uses
    given_scales, given_sizes = (*operands, None, None)[:2]
    axes = axes_of(call["axes"] or range(x.ndim), x.ndim)
    before = [x.shape[axis] for axis in axes]
    if sizes := call.setting("sizes", given_sizes):
        scales = [new / old for new, old in zip(sizes, before, strict=True)]
        policy = call["keep_aspect_ratio_policy"]
        if policy not in (None, "stretch"):
            scale = {"not_larger": min, "not_smaller": max}[policy](scales)
            scales = [scale] * len(axes)
            sizes = [int(scale * old + 0.5) for old in before]
    else:
        scales = call.setting("scales", given_scales)
        # Runtimes multiply in float32, in which 10 · 0.7 is 7.
        sizes = [int(np.float32(scale) * old) for scale, old in zip(scales, before, strict=True)]
    require(min(sizes) > 0, f"it resizes to {sizes}")
    for axis, old, new, scale in zip(axes, before, sizes, scales, strict=True):
        if new != old or scale != 1:
            check_table_size(max(old, new))
            check_growth(x, (*x.shape[:axis], new, *x.shape[axis + 1 :]))
            resize_axis = _pick_nearest if call["mode"] == "nearest" else _interpolate
            x = resize_axis(call, x, axis, new, scale)
    return x


def _pick_nearest(call: OnnxCall, x: Tensor, axis: int, count: int, scale: float) -> Tensor:
    size = x.shape[axis]
    # Which neighbour is nearest can hinge on rounding, so this is in the runtimes' float32.
    at = _coordinates(call, size, count, np.float32(scale))
    return x.index_select(axis, torch.from_numpy(_nearest(call, at, scale).clip(0, size - 1)))


def _interpolate(call: OnnxCall, x: Tensor, axis: int, count: int, scale: float) -> Tensor:
    size = x.shape[axis]
    shrink = min(scale, 1) if call["antialias"] else 1  # antialiasing widens the filter
    radius = math.ceil(_FILTER_RADIUS[call["mode"]] / shrink)
    width = 2 * radius
    check_table_size(width, width, max(size, count))
    at = _coordinates(call, size, count, np.float64(scale))[:, None]
    taps = np.floor(at).astype(np.int64) + np.arange(1 - radius, radius + 1)
    weights = _filter(call, np.abs(taps - at) * shrink)
    if call["exclude_outside"]:
        weights *= (taps >= 0) & (taps < size)
    weights /= weights.sum(axis=1, keepdims=True)
    taps = taps.clip(0, size - 1)  # taps past a border all read its last position
    return extra_ops.resample(x, axis, width, taps.ravel().tolist(), weights.ravel().tolist())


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
