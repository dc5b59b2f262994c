"""Operators that only move entries. One rule serves the input, the weights and shape arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal
from dagnorm.frontends.common.moves import Value, rearranged
from dagnorm.frontends.onnx.call import (
    EMPTY,
    RANDOM,
    OnnxCall,
    as_numbers,
    axes_of,
    axis_of,
    check_table,
    checked,
    rule,
)
from dagnorm.frontends.onnx.file import DTYPES, require
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Node
from dagnorm.network.position_classes import Indices


def reshape(x: Value, sizes: Sequence[int]) -> Any:
    shape = tuple(sizes)
    fits = math.prod(shape) == math.prod(x.shape) and min(shape, default=0) >= 0
    require(fits, f"the shape {x.shape} cannot become {shape}")
    if isinstance(x, Node):
        return moves.reshape(x, shape)
    return x if x.shape == shape else rearranged(x, lambda tensor: tensor.reshape(shape))


def permute(x: Value, order: Sequence[int]) -> Any:
    order = axes_of(order, len(x.shape))
    require(len(order) == len(x.shape), f"{order} is no order for the axes of {x.shape}")
    if isinstance(x, Node):
        return moves.permute(x, order)
    if order == [1, 0]:  # in this form a product sees through it
        return rearranged(x, torch.ops.aten.t.default)
    return rearranged(x, lambda tensor: tensor.permute(order))


def expand(x: Value, sizes: Sequence[int]) -> Any:
    shape = checked(np.broadcast_shapes(x.shape, checked(sizes)))
    check_table(max(shape, default=0))
    if isinstance(x, Node):
        return moves.broadcast(x, shape)
    return rearranged(x, lambda tensor: tensor.expand(shape))


def _select(x: Value, axis: int, positions: Indices) -> Value:
    checked((*x.shape[:axis], len(positions), *x.shape[axis + 1 :]))
    if isinstance(x, Node):
        return moves.select(x, axis, positions)
    index = torch.from_numpy(np.array(positions, np.int64))
    return rearranged(x, lambda tensor: tensor.index_select(axis, index))


def _indices(index: Value, sizes: int | Sequence[int]) -> Indices:
    """Return indices counted from the front."""
    positions, ends = np.array(as_numbers(index), np.int64).reshape(index.shape), np.array(sizes)
    require(((-ends <= positions) & (positions < ends)).all(), "an index is out of range")
    return positions % np.maximum(ends, 1)


def _positions(x: Value) -> Indices:
    check_table(*x.shape)
    return np.arange(math.prod(x.shape)).reshape(x.shape)


def _picked(values: Sequence[Value], positions: Indices) -> Value:
    return moves.gather(values, torch.tensor(positions))


@rule("Identity", "Dropout", "ai.onnx.ml.ZipMap", constants=True)
def _identity(call: OnnxCall, x: Value, ratio: Any = None, training: Any = None) -> Value:
    if training is not None and as_numbers(training) and (ratio is None or as_numbers(ratio)):
        raise UnsupportedModelError(RANDOM)
    return x


@rule("Cast", "CastLike", constants=True)
def _cast(call: OnnxCall, x: Value, like: Value | None = None) -> Value:
    dtype = DTYPES.get(call["to"])
    if like is not None:
        dtype = call.dtype if isinstance(like, Node) else like.example.dtype
    if isinstance(x, Node):
        if dtype is None or not dtype.is_floating_point:
            raise UnsupportedModelError(refusal.JUMP)
        return x
    if dtype is None:
        raise UnsupportedModelError("it casts to a type that is not read")
    if x.example.dtype == dtype:
        return x
    floats = dtype.is_floating_point and x.example.is_floating_point()
    return Constant.derived(Tensor.to, x, dtype, copies=floats)


@rule("Shape", "Size", constants=True)
def _shape(call: OnnxCall, x: Value) -> Constant:
    sizes = math.prod(x.shape) if call.name == "Size" else x.shape[call["start"] : call["end"]]
    return Constant.of(torch.tensor(sizes, dtype=torch.int64))


@rule("Reshape", constants=True)
def _reshape(call: OnnxCall, x: Value, sizes: Value) -> Value:
    copied = not call["allowzero"]
    shape = [x.shape[i] if n == 0 and copied else n for i, n in enumerate(as_numbers(sizes))]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = math.prod(x.shape) // -math.prod(shape)
    return reshape(x, shape)


@rule("Flatten", constants=True)
def _flatten(call: OnnxCall, x: Value) -> Value:
    axis = call["axis"]
    require(abs(axis) <= len(x.shape), f"the shape {x.shape} has no axis {axis}")
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze", constants=True)
def _squeeze(call: OnnxCall, x: Value, given: Value | None = None) -> Value:
    axes = call.setting("axes", given)
    if axes is None:
        return reshape(x, [size for size in x.shape if size != 1])
    axes = axes_of(np.ravel(axes).tolist(), len(x.shape))
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@rule("Unsqueeze", constants=True)
def _unsqueeze(call: OnnxCall, x: Value, given: Value | None = None) -> Value:
    axes, shape = np.ravel(call.setting("axes", given)).tolist(), list(x.shape)
    for axis in sorted(axes_of(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return reshape(x, shape)


@rule("Transpose", constants=True)
def _transpose(call: OnnxCall, x: Value) -> Value:
    return permute(x, call["perm"] or range(len(x.shape))[::-1])


@rule("Expand", constants=True)
def _expand(call: OnnxCall, x: Value, sizes: Value) -> Value:
    return expand(x, as_numbers(sizes))


@rule("Tile", constants=True)
def _tile(call: OnnxCall, x: Value, counts: Value) -> Value:
    for axis, (size, count) in enumerate(zip(x.shape, as_numbers(counts), strict=True)):
        if count != 1:
            check_table(size, count)
            x = _select(x, axis, np.tile(np.arange(size), count))
    return x


@rule("Concat", constants=True)
def _concatenate(call: OnnxCall, *parts: Value) -> Value:
    filled = [part for part in parts if math.prod(part.shape)] or list(parts)
    axis = axis_of(call["axis"], len(filled[0].shape))
    others = {(len(part.shape), *part.shape[:axis], *part.shape[axis + 1 :]) for part in filled}
    require(len(others) == 1, f"the shapes {[part.shape for part in parts]} cannot be joined")
    if any(isinstance(part, Node) for part in filled):
        return moves.concatenate(filled, axis)
    checked([sum(math.prod(part.shape) for part in filled)])
    return Constant.derived(torch.cat, filled, axis)


def _parts(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    fits = sum(sizes) == x.shape[axis] and min(sizes) >= 0
    require(fits, f"{x.shape[axis]} positions cannot be split into {list(sizes)}")
    check_table(x.shape[axis])
    return [_select(x, axis, at) for at in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])]


def _chunks(size: int, each: int) -> list[int]:
    return [min(each, size - start) for start in range(0, size, each)]


@rule("Split", constants=True)
def _split(call: OnnxCall, x: Value, given: Value | None = None) -> tuple[Value, ...]:
    axis = axis_of(call["axis"], len(x.shape))
    sizes = call.setting("split", given) or _chunks(
        x.shape[axis], -(-x.shape[axis] // call.outputs)
    )
    require(len(sizes) == call.outputs, f"it has {call.outputs} outputs for {len(sizes)} parts")
    return tuple(_parts(x, axis, sizes))


@rule("SplitToSequence", constants=True)
def _split_to_sequence(call: OnnxCall, x: Value, given: Value | None = None) -> list[Value]:
    axis, sizes = axis_of(call["axis"], len(x.shape)), 1 if given is None else as_numbers(given)
    parts = _parts(x, axis, _chunks(x.shape[axis], sizes) if isinstance(sizes, int) else sizes)
    if given is None and not call["keepdims"]:
        return [reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return parts


@rule("SequenceAt", constants=True)
def _sequence_at(call: OnnxCall, parts: list[Value], position: Value) -> Value:
    return parts[as_numbers(position)]


@rule("Slice", constants=True)
def _slice(call: OnnxCall, x: Value, *given: Any) -> Value:
    names = "starts", "ends", "axes", "steps"
    starts, ends, axes, steps = map(call.setting, names, (*given, *[None] * len(names)))
    axes = axes_of(axes or range(len(starts)), len(x.shape))
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        size = x.shape[axis]
        if start == 0 and end >= 2**31 - 1 and step == 1:  # a bare ":"
            continue
        check_table(size)
        # Going backward, ONNX clamps a start before the beginning, where Python gives nothing.
        x = _select(x, axis, np.arange(size)[max(start, -size) : end : step])
    return x


@rule("Gather", constants=True)
def _gather(call: OnnxCall, x: Value, index: Value) -> Value:
    if isinstance(x, Constant) and isinstance(index, Node):
        raise UnsupportedModelError(refusal.reason_for("embedding"))
    return take(x, axis_of(call["axis"], len(x.shape)), index)


def take(x: Value, axis: int, index: Value) -> Value:
    picked = _select(x, axis, _indices(index, x.shape[axis]).ravel())
    return reshape(picked, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


@rule("GatherElements", constants=True)
def _gather_elements(call: OnnxCall, x: Value, index: Value) -> Value:
    axis = axis_of(call["axis"], len(x.shape))
    at = torch.tensor(_indices(index, x.shape[axis]))
    return moves.gather([x], torch.tensor(_positions(x)).gather(axis, at))


def _coordinates(x: Value, index: Value) -> tuple[Indices, ...]:
    return tuple(np.moveaxis(_indices(index, x.shape[: index.shape[-1]]), -1, 0))


@rule("GatherND", constants=True)
def _gather_nd(call: OnnxCall, x: Value, index: Value) -> Value:
    if call["batch_dims"]:
        raise UnsupportedModelError("it is read only without batch_dims")
    check_table(*index.shape[:-1], *x.shape[index.shape[-1] :])
    return _picked([x], _positions(x)[_coordinates(x, index)])


@rule("ScatterND", constants=True)
def _scatter_nd(call: OnnxCall, x: Value, index: Value, updates: Value) -> Value:
    if call["reduction"] not in (None, "none"):
        raise UnsupportedModelError("it is read only without a reduction")
    check_table(*index.shape[:-1], *x.shape[index.shape[-1] :])
    positions = _positions(x)
    positions[_coordinates(x, index)] = _positions(updates) + positions.size
    return _picked([x, updates], positions)


@rule("Trilu", constants=True)
def _triangle(call: OnnxCall, x: Value, diagonal: Value | None = None) -> Value:
    keep, offset = (
        np.triu if call["upper"] else np.tril,
        0 if diagonal is None else as_numbers(diagonal),
    )
    return _picked([x], keep(_positions(x) + 1, offset) - 1)


@rule("DepthToSpace", "SpaceToDepth", constants=True)
def _shuffle(call: OnnxCall, x: Value) -> Value:
    (n, c, h, w), b = x.shape, call["blocksize"]
    crd = {None: False, "DCR": False, "CRD": True}[call["mode"]]
    if call.name == "SpaceToDepth":
        blocks = reshape(x, (n, c, h // b, b, w // b, b))
        moved = permute(blocks, (0, 1, 3, 5, 2, 4) if crd else (0, 3, 5, 1, 2, 4))
        return reshape(moved, (n, c * b * b, h // b, w // b))
    c //= b * b
    blocks = reshape(x, (n, c, b, b, h, w) if crd else (n, b, b, c, h, w))
    moved = permute(blocks, (0, 1, 4, 2, 5, 3) if crd else (0, 3, 4, 1, 5, 2))
    return reshape(moved, (n, c, h * b, w * b))


def pad(
    x: Node, widths: Sequence[tuple[int, int]], mode: str = "constant", fill: float = 0
) -> Node:
    """Pad the last axes, within the limits on size."""
    axes = zip(x.shape[len(x.shape) - len(widths) :], widths, strict=True)
    grown = [size + max(before, 0) + max(after, 0) for size, (before, after) in axes]
    check_table(max(checked(grown), default=0))
    padded = arithmetic.pad(x, widths, mode, fill)
    if not padded.size:
        raise UnsupportedModelError(EMPTY)
    return padded


@rule("Pad")
def _pad(call: OnnxCall, x: Node, given: Any = None, fill: Any = None, axes: Any = None) -> Node:
    rank, amounts = len(x.shape), call.setting("pads", given)
    axes = range(rank) if axes is None else axes_of(as_numbers(axes), rank)
    sides = zip(amounts[: len(axes)], amounts[len(axes) :], strict=True)
    by_axis = dict(zip(axes, sides, strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(rank)]
    require(call["mode"] in ("constant", "reflect", "edge", "wrap"), "its mode is unknown")
    if call["mode"] != "constant":  # these cut first, and then repeat what is left
        x = pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])
        widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    return pad(x, widths, call["mode"], np.ravel(call.setting("value", fill) or 0).item())
