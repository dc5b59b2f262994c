"""Operators that only move entries."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.graphs import require
from dagnorm.frontends.onnx.operators.table import implements
from dagnorm.frontends.onnx.sizes import (
    axes_of,
    axis_of,
    check_growth,
    check_table_size,
    checked_shape,
)
from dagnorm.network.position_classes import Indices

_TO_THE_END = 2**31 - 1  # exporters end a slice with this or more, for Python's bare ":"


def _reshaped(x: Tensor, sizes: Sequence[int]) -> Tensor:
    shape = tuple(sizes)
    fits = math.prod(shape) == x.numel() and min(shape, default=0) >= 0
    require(fits, f"the shape {tuple(x.shape)} cannot become {shape}")
    return x if x.shape == shape else x.reshape(shape)


def _select(x: Tensor, axis: int, positions: Indices) -> Tensor:
    check_growth(x, (*x.shape[:axis], len(positions), *x.shape[axis + 1 :]))
    return x.index_select(axis, torch.from_numpy(np.array(positions, np.int64)))


def _indices(call: OnnxCall, index: Tensor, sizes: int | Sequence[int]) -> Indices:
    """Return constant indices into axes of the given sizes, counted from the front."""
    positions = np.array(call.numbers(index), np.int64).reshape(index.shape)
    ends = np.array(sizes)
    require(((-ends <= positions) & (positions < ends)).all(), "an index is out of range")
    return positions % np.maximum(ends, 1)


# Changes of shape


@implements("Reshape")
def _reshape(call: OnnxCall, x: Tensor, sizes: Tensor) -> Tensor:
    shape = call.numbers(sizes)
    if not call["allowzero"]:  # a 0 stands for the size that the axis has now
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = x.numel() // -math.prod(shape)
    return _reshaped(x, shape)


@implements("Flatten")
def _flatten(call: OnnxCall, x: Tensor) -> Tensor:
    axis = call["axis"]
    require(abs(axis) <= x.ndim, f"the shape {tuple(x.shape)} has no axis {axis}")
    return _reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@implements("Squeeze")
def _squeeze(call: OnnxCall, x: Tensor, given_axes: Tensor | None = None) -> Tensor:
    axes = call.setting("axes", given_axes)
    if axes is None:
        return x.squeeze()
    axes = axes_of(np.ravel(axes).tolist(), x.ndim)
    return _reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@implements("Unsqueeze")
def _unsqueeze(call: OnnxCall, x: Tensor, given_axes: Tensor | None = None) -> Tensor:
    axes = np.ravel(call.setting("axes", given_axes)).tolist()
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return _reshaped(x, shape)


@implements("Transpose")
def _transpose(call: OnnxCall, x: Tensor) -> Tensor:
    order = axes_of(call["perm"] or range(x.ndim)[::-1], x.ndim)
    return x.t() if order == [1, 0] and x.ndim == 2 else x.permute(order)


@implements("DepthToSpace", "SpaceToDepth")
def _shuffle(call: OnnxCall, x: Tensor) -> Tensor:
    (n, c, h, w), b = x.shape, call["blocksize"]
    channel_first = {None: False, "DCR": False, "CRD": True}[call["mode"]]
    if call.name == "SpaceToDepth":
        blocks = _reshaped(x, (n, c, h // b, b, w // b, b))
        moved = blocks.permute((0, 1, 3, 5, 2, 4) if channel_first else (0, 3, 5, 1, 2, 4))
        return moved.reshape(n, c * b * b, h // b, w // b)
    c //= b * b
    blocks = _reshaped(x, (n, c, b, b, h, w) if channel_first else (n, b, b, c, h, w))
    moved = blocks.permute((0, 1, 4, 2, 5, 3) if channel_first else (0, 3, 4, 1, 5, 2))
    return moved.reshape(n, c, h * b, w * b)


# Repeating, joining and splitting


@implements("Expand")
def _expand(call: OnnxCall, x: Tensor, sizes: Tensor) -> Tensor:
    shape = checked_shape(np.broadcast_shapes(x.shape, checked_shape(call.numbers(sizes))))
    check_table_size(max(shape, default=0))
    return x.expand(shape)


@implements("Tile")
def _tile(call: OnnxCall, x: Tensor, repeats: Tensor) -> Tensor:
    counts = call.numbers(repeats)
    shape = checked_shape(size * count for size, count in zip(x.shape, counts, strict=True))
    check_table_size(max(shape, default=0))
    return x.repeat(counts)


@implements("Concat")
def _concatenate(call: OnnxCall, *parts: Tensor) -> Tensor:
    filled = [part for part in parts if part.numel()] or list(parts)
    axis = axis_of(call["axis"], filled[0].ndim)
    other_axes = {(part.ndim, *part.shape[:axis], *part.shape[axis + 1 :]) for part in filled}
    shapes = [tuple(part.shape) for part in parts]
    require(len(other_axes) == 1, f"the shapes {shapes} cannot be joined")
    check_growth(filled[0], [sum(part.numel() for part in filled)])
    return torch.cat(filled, axis)


@implements("Split")
def _split(call: OnnxCall, x: Tensor, given_sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = axis_of(call["axis"], x.ndim)
    check_table_size(x.shape[axis])
    sizes = call.setting("split", given_sizes) or math.ceil(x.shape[axis] / call.outputs)
    parts = x.split(sizes, axis)
    require(len(parts) == call.outputs, f"it has {call.outputs} outputs for {len(parts)} parts")
    return tuple(parts)


@implements("SplitToSequence")
def _split_to_sequence(call: OnnxCall, x: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
    axis = axis_of(call["axis"], x.ndim)
    check_table_size(x.shape[axis])
    if sizes is not None:
        return list(x.split(call.numbers(sizes), axis))
    return list(x.split(1, axis) if call["keepdims"] else x.unbind(axis))


@implements("SequenceAt")
def _sequence_at(call: OnnxCall, parts: list[Tensor], position: Tensor) -> Tensor:
    return parts[call.numbers(position)]


# Picking entries


@implements("Slice")
def _slice(
    call: OnnxCall,
    x: Tensor,
    given_starts: Tensor | None = None,
    given_ends: Tensor | None = None,
    given_axes: Tensor | None = None,
    given_steps: Tensor | None = None,
) -> Tensor:
    starts, ends = call.setting("starts", given_starts), call.setting("ends", given_ends)
    axes = axes_of(call.setting("axes", given_axes) or range(len(starts)), x.ndim)
    steps = call.setting("steps", given_steps) or [1] * len(axes)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if start == 0 and end >= _TO_THE_END and step == 1:
            continue
        size = x.shape[axis]
        check_table_size(size)
        if step > 0:
            x = torch.ops.aten.slice(x, axis, start, end, min(step, max(size, 1)))
        else:  # ONNX clamps a start before the beginning, where Python gives nothing
            x = _select(x, axis, np.arange(size)[max(start, -size) : end : step])
    return x


@implements("Gather")
def _gather(call: OnnxCall, x: Tensor, index: Tensor) -> Tensor:
    return take(call, x, axis_of(call["axis"], x.ndim), index)


def take(call: OnnxCall, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Pick along an axis, as `numpy.take` does."""
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if call.varies(index):  # an embedding, if x is a table of weights
        check_growth(index, shape)
        picked = torch.ops.aten.index(x, [None] * axis + [index.reshape(index.shape or 1)])
    else:
        picked = _select(x, axis, _indices(call, index, x.shape[axis]).ravel())
    return _reshaped(picked, shape)


@implements("GatherElements")
def _gather_elements(call: OnnxCall, x: Tensor, index: Tensor) -> Tensor:
    axis = axis_of(call["axis"], x.ndim)
    check_table_size(*x.shape)
    return x.gather(axis, torch.from_numpy(_indices(call, index, x.shape[axis])))


def _addressed(call: OnnxCall, x: Tensor, index: Tensor) -> Indices:
    """Return the flat positions in x that the index of a GatherND or ScatterND stands for."""
    depth = index.shape[-1]
    check_table_size(*x.shape)
    check_table_size(*index.shape[:-1], *x.shape[depth:])
    coordinates = np.moveaxis(_indices(call, index, x.shape[:depth]), -1, 0)
    return np.asarray(np.arange(x.numel()).reshape(x.shape)[tuple(coordinates)])


@implements("GatherND")
def _gather_nd(call: OnnxCall, x: Tensor, index: Tensor) -> Tensor:
    if call["batch_dims"]:
        raise UnsupportedModelError("it is read only without batch_dims")
    positions = _addressed(call, x, index)
    return _select(x.flatten(), 0, positions.ravel()).view(positions.shape)


@implements("ScatterND")
def _scatter_nd(call: OnnxCall, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    if call["reduction"] not in (None, "none"):
        raise UnsupportedModelError("it is read only without a reduction")
    overwritten = _addressed(call, x, index)
    positions = np.arange(x.numel())
    positions[overwritten] = x.numel() + np.arange(updates.numel()).reshape(updates.shape)
    return _select(torch.cat([x.flatten(), updates.flatten()]), 0, positions).view(x.shape)


@implements("Trilu")
def _triangle(call: OnnxCall, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    check_table_size(*x.shape)
    offset = 0 if diagonal is None else call.number(diagonal)
    return x.triu(offset) if call["upper"] else x.tril(offset)


# Padding


def pad_with_value(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """Pad the last axes by ``(before, after)`` each. A negative width cuts."""
    if not any(before or after for before, after in widths):
        return x
    grown = list(x.shape)
    for axis, (before, after) in enumerate(widths, -len(widths)):
        grown[axis] += max(before, 0) + max(after, 0)
    check_growth(x, grown)
    check_table_size(max(grown))
    last_axis_first = [width for side in reversed(widths) for width in side]
    if min(last_axis_first) < 0 < max(last_axis_first):
        # torch cuts first, and so cannot cut into the padding at the other end.
        x = functional.pad(x, [max(width, 0) for width in last_axis_first], value=value)
        return functional.pad(x, [min(width, 0) for width in last_axis_first])
    return functional.pad(x, last_axis_first, value=value)


@implements("Pad")
def _pad(
    call: OnnxCall,
    x: Tensor,
    given_pads: Tensor | None = None,
    given_value: Tensor | None = None,
    given_axes: Tensor | None = None,
) -> Tensor:
    pads, mode = call.setting("pads", given_pads), call["mode"]
    axes = range(x.ndim) if given_axes is None else axes_of(call.numbers(given_axes), x.ndim)
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = before, after
    if mode == "constant":
        return pad_with_value(x, widths, np.ravel(call.setting("value", given_value) or 0).item())

    require(mode in ("reflect", "edge", "wrap"), "its mode is unknown")
    for axis, (before, after) in enumerate(widths):
        if before or after:  # these modes cut first, and then repeat what is left
            added = max(before, 0), max(after, 0)
            check_table_size(x.shape[axis] + sum(added))
            kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
            x = _select(x, axis, np.pad(kept, added, mode))
    return x
