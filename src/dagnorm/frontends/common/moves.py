"""Builders of the nodes that move entries without arithmetic.

A *value* is a `Node` where it depends on the input, and otherwise a `Constant`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dagnorm.network.constants import Constant, ancestry, evaluate
from dagnorm.network.ops import Affine, Concatenate, Node, Origin, Permute, Reshape, Stencil
from dagnorm.network.position_classes import Indices
from dagnorm.network.windows import Windows

Value = Node | Constant


def label(node: Node, path: str, call: str) -> None:
    """Record where a node came from, and with it the new nodes that lead up to it."""
    origin = Origin(path, call)
    for new in ancestry([node], stop=lambda node: node.origin is not None):
        new.origin = origin


def fixed_number(value: Constant) -> float | None:
    """Return the one number that a constant holds throughout, if nothing can ever change it."""
    program = ancestry([value])
    if any(constant.name is not None for constant in program):
        return None
    entries = evaluate(program)[value].flatten()
    if len(entries) and (entries == entries[0]).all():
        return float(entries[0])
    return None


def rearranged(constant: Constant, function: Callable[[Tensor], Tensor]) -> Constant:
    """Return a constant with its entries moved, so that each is still known as the same weight."""
    return Constant.derived(function, constant, copies=True)


def transposed(matrix: Constant) -> Constant:
    # A linear layer is traced as x @ weight.t(), so transposing that gives back the weight itself.
    if matrix.copies and matrix.function is torch.ops.aten.t.default:
        return matrix.inputs[0]
    return rearranged(matrix, torch.t)


def reshape(node: Node, shape: Sequence[int]) -> Node:
    if isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node if node.shape == tuple(shape) else Node(Reshape(), (node,), tuple(shape))


def with_rank(node: Node, rank: int) -> Node:
    """Add the leading axes of size 1 that broadcasting implies."""
    return reshape(node, (1,) * (rank - len(node.shape)) + node.shape)


def broadcast(value: Value, shape: Sequence[int]) -> Node:
    """Repeat a value to fill a shape. A constant becomes a node that has only bias edges."""
    if isinstance(value, Constant):
        return Node(Affine((), None if fixed_number(value) == 0 else value), (), tuple(shape))
    node = with_rank(value, len(shape))
    for axis, size in enumerate(shape):
        if node.shape[axis] != size:
            node = select(node, axis, np.zeros(size, np.int64))
    return node


def permute(node: Node, order: Sequence[int]) -> Node:
    order = tuple(axis % len(order) for axis in order)
    if order == tuple(range(len(order))):
        return node
    return Node(Permute(order), (node,), tuple(node.shape[axis] for axis in order))


def stencil(node: Node, axis: int, taps: Windows, weights: np.ndarray | float = 1.0) -> Node:
    """Along an axis, sum each window times ``weights``, which broadcast to (outputs, taps)."""
    axis %= len(node.shape)
    op = Stencil(axis, taps, np.ones((taps.outputs, 1)) * weights)
    return Node(op, (node,), (*node.shape[:axis], taps.outputs, *node.shape[axis + 1 :]))


def select(node: Node, axis: int, positions: Sequence[int] | Indices) -> Node:
    """Pick positions along an axis, in any order. A position of −1 gives zeros."""
    return stencil(node, axis, Windows.of_table(np.array(positions, np.int64).reshape(-1, 1)))


def split(node: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    parts, start = [], 0
    for size in sizes:
        parts.append(select(node, axis, np.arange(start, start + size)))
        start += size
    return parts


def concatenate(values: Sequence[Value], axis: int) -> Node:
    parts = [broadcast(value, value.shape) for value in values if math.prod(value.shape)]
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Node(Concatenate(axis % len(shape)), tuple(parts), tuple(shape))


def gather(values: Sequence[Value], index: Tensor) -> Value:
    """Pick entries of the values laid end to end, by flat position. −1 gives zero.

    This can express any movement, but it flattens the tensor. A sweep can then no longer treat the
    positions along an axis alike, and is slower.
    """
    if not any(isinstance(value, Node) for value in values):

        def pick(parts: list[Tensor]) -> Tensor:
            flat = torch.cat([*(part.flatten() for part in parts), parts[0].new_zeros(1)])
            return flat[index.to(flat.device)]

        return Constant.derived(pick, list(values))
    flat = [reshape(broadcast(v, v.shape), (math.prod(v.shape),)) for v in values]
    return reshape(select(concatenate(flat, 0), 0, index.flatten().numpy()), index.shape)


def moved(node: Node, move: Callable[[Tensor], Tensor]) -> Value:
    """Apply any function that only moves entries or fills in zeros, by running it on positions."""
    positions = torch.arange(1, node.size + 1, dtype=torch.float64).view(node.shape)
    return gather([node], move(positions).long() - 1)
