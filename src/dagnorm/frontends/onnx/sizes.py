"""Checks of the axes and sizes that a file asks for, before any memory is spent on them."""

import math
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.onnx.graphs import require
from dagnorm.frontends.torch.signature import MAX_INPUT_SIZE
from dagnorm.network.position_classes import Shape

MAX_TABLE_SIZE = 2**24  # positions along one axis, or entries of a table of positions


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    """Return distinct axes, counted from the front."""
    axes = list(axes)
    counted = [axis % rank for axis in axes if -rank <= axis < rank]
    require(len(set(counted)) == len(axes), f"{axes} are not distinct axes of a rank-{rank} tensor")
    return counted


def axis_of(axis: int, rank: int) -> int:
    return axes_of([axis], rank)[0]


def checked_shape(sizes: Iterable[int], limit: int = MAX_INPUT_SIZE) -> Shape:
    """Return a shape, unless a tensor of that shape would be too large to make."""
    shape = tuple(map(int, sizes))
    require(min(shape, default=0) >= 0, f"it gives the shape {shape}")
    if math.prod(filter(None, shape)) > limit:
        raise UnsupportedModelError(f"it makes a tensor past the limit of {limit:,} entries")
    return shape


def check_growth(x: Tensor, sizes: Iterable[int]) -> None:
    """Refuse a result of an op on ``x`` that is too large. The limit holds for each row of x."""
    checked_shape(sizes, MAX_INPUT_SIZE * max(math.prod(x.shape[:1]), 1))


def check_broadcast(*operands: Tensor) -> None:
    """Refuse operands that broadcast to a tensor that is too large."""
    if math.prod(map(Tensor.numel, operands)) <= MAX_INPUT_SIZE:
        return
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    if all(operand.shape != shape for operand in operands):
        checked_shape(shape)


def check_table_size(*sizes: int) -> None:
    checked_shape(sizes, MAX_TABLE_SIZE)
