"""Builders of sums, clamps and products. One factor of a product must be a constant."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import moves, refusal
from dagnorm.frontends.common.activations import activation
from dagnorm.frontends.common.moves import Value, fixed_number, rearranged, reshape
from dagnorm.frontends.common.windows import convolution, maximum, whole_axes
from dagnorm.network.batch_norms import scale_of, shift_of
from dagnorm.network.constants import Constant, Values
from dagnorm.network.devices import in_float64
from dagnorm.network.ops import Affine, Linear, Node

Operand = Value | float
_V = TypeVar("_V", Node, Constant)


def add(a: Operand, b: Operand, scale_a: float = 1.0, scale_b: float = 1.0) -> Node:
    """Return ``scale_a · a + scale_b · b``. A constant becomes a bias edge."""
    shape = joint_shape(a, b)
    nodes, scales = [], []
    shift = None
    for x, scale in (a, scale_a), (b, scale_b):
        if isinstance(x, Node):
            nodes.append(x)
            scales.append(float(scale))
        elif (bias := _as_factor(x)) != 0:
            shift = bias if scale == 1 else _apply_in_float64(torch.mul, bias, scale)
    if scales == [1] and shift is None:
        return moves.broadcast(nodes[0], shape)
    inputs = tuple(moves.with_rank(node, len(shape)) for node in nodes)
    return Node(Affine(tuple(scales), shift), inputs, shape)


def multiply(a: Operand, b: Operand) -> Node:
    node, factor = (a, b) if isinstance(a, Node) else (b, a)
    assert isinstance(node, Node)
    if isinstance(factor, Node):
        raise UnsupportedModelError(refusal.PRODUCT)
    shape = joint_shape(a, b)
    return Node(Affine((_as_factor(factor),)), (moves.with_rank(node, len(shape)),), shape)


def divide(a: Operand, b: Operand) -> Node:
    if isinstance(b, Node):
        raise UnsupportedModelError(refusal.DIVISION)
    return multiply(a, _apply_in_float64(torch.div, 1.0, b))


def where(condition: Value, a: Operand, b: Operand) -> Node:
    """Choose entry by entry, by a mask that does not depend on the input."""
    if isinstance(condition, Node):
        raise UnsupportedModelError("a choice that depends on the input cannot be followed")
    opposite = Constant.derived(torch.logical_not, condition)
    return add(_zero_outside(condition, a), _zero_outside(opposite, b))


class _Masked(Affine):
    """Its mass is that of a product with a mask. Its value is chosen, since 0 · NaN is NaN."""

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        (mask,) = self.constants
        return torch.where(values[mask].to(inputs[0].device) != 0, inputs[0], 0)


def _zero_outside(mask: Constant, x: Operand) -> Value:
    """Return x where a mask of booleans holds, and 0 elsewhere."""
    if not isinstance(x, Node):
        return Constant.derived(torch.where, mask, x, 0.0)
    factor = Constant.derived(Tensor.float, mask)
    shape = joint_shape(x, factor)
    if fixed_number(factor) == 1:
        return moves.broadcast(x, shape)
    return Node(_Masked((factor,)), (moves.with_rank(x, len(shape)),), shape)


def pad(node: Node, widths: Sequence[tuple[int, int]], mode: Any, value: float = 0) -> Node:
    """Pad the last axes by one of NumPy's modes. A negative width cuts, and a value is a bias."""
    is_padding = np.zeros((), bool)  # it gains one axis at each step
    for axis, (before, after) in enumerate(widths, -len(widths)):
        is_padding = is_padding[..., None]
        if not (before or after):
            continue
        # Pad the positions, counted from 1. Constant padding then gives −1, which selects nothing.
        added = max(before, 0), max(after, 0)
        grown = np.pad(np.arange(node.shape[axis]) + 1, added, mode) - 1
        positions = grown[max(-before, 0) : len(grown) - max(-after, 0)]
        node = moves.select(node, axis, positions)
        is_padding = is_padding | (positions < 0)
    return add(node, Constant.of(torch.tensor(np.where(is_padding, float(value), 0.0))))


def extreme(*values: Operand, smallest: bool) -> Node:
    """Return the entrywise maximum or minimum. Against a constant, that is a clamp."""
    nodes = [value for value in values if isinstance(value, Node)]
    shape, best = joint_shape(*nodes), nodes[0]
    if len(nodes) > 1:
        stack = moves.concatenate(
            [reshape(moves.broadcast(x, shape), (*shape, 1)) for x in nodes], -1
        )
        best = reshape(maximum(stack, whole_axes(stack, [-1]), smallest=smallest), shape)
    if not (bounds := [value for value in values if not isinstance(value, Node)]):
        return best
    bound = reduce(partial(_apply_in_float64, torch.minimum if smallest else torch.maximum), bounds)
    return clamp(best, None, bound) if smallest else clamp(best, bound, None)


def clamp(node: Node, low: Operand | None, high: Operand | None) -> Node:
    """Clamp between fixed ends. An end that depends on the input makes a maximum or minimum."""
    if isinstance(low, Node) or isinstance(high, Node) or not isinstance(node, Node):
        for bound, smallest in (low, False), (high, True):
            node = node if bound is None else extreme(node, bound, smallest=smallest)
        return node
    node = moves.broadcast(node, joint_shape(node, low, high))
    ends = [None if end is None else _as_factor(end) for end in (low, high)]
    if any(isinstance(end, Constant) for end in ends):  # torch takes two numbers or two tensors
        ends = [Constant.of(torch.tensor(e)) if isinstance(e, float) else e for e in ends]
    return activation("clamp", node, *ends)


def batch_norm(
    node: Node,
    weight: Constant | None,
    bias: Constant | None,
    mean: Constant,
    variance: Constant,
    epsilon: float,
) -> Node:
    """Return frozen batch norm: weight ``γ / √(var + ε)``, and bias ``β − mean · weight``."""
    shape = (node.shape[1], *[1] * (len(node.shape) - 2))
    scale = Constant.derived(
        scale_of, weight, variance, epsilon, shape, stands_for=weight, shape=shape
    )
    shift = Constant.derived(shift_of, bias, mean, scale, stands_for=bias, shape=shape)
    return Node(Affine((scale,), shift), (node,), node.shape)


def matmul(a: Value, b: Value) -> Any:
    """Return ``a @ b`` by NumPy's rules, for vectors, matrices and stacks of them."""
    if isinstance(a, Node) and isinstance(b, Node):
        raise UnsupportedModelError(refusal.PRODUCT)
    if isinstance(a, Constant) and isinstance(b, Constant):
        return Constant.derived(torch.matmul, a, b)
    if isinstance(a, Constant):
        assert isinstance(b, Node)
        product = matmul(_swap_last_axes(b), _swap_last_axes(a))
        return _swap_last_axes(product) if min(len(a.shape), len(b.shape)) > 1 else product
    assert isinstance(b, Constant)
    if len(b.shape) == 1:
        row = rearranged(b, lambda vector: vector.unsqueeze(0))
        return reshape(Node(Linear(row), (a,), (*a.shape[:-1], 1)), a.shape[:-1])
    if len(b.shape) == 2:
        return Node(Linear(moves.transposed(b)), (a,), (*a.shape[:-1], b.shape[1]))

    # A stack of matrices is a convolution with one group for each.
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    groups = math.prod(stack)
    rows = a.shape[-2:-1]  # empty if a is a vector
    width, outputs = b.shape[-2:]
    columns = _swap_last_axes(moves.broadcast(a, (*stack, math.prod(rows), width)))
    kernel = rearranged(b, lambda w: w.expand(*stack, width, outputs).mT.reshape(-1, width, 1))
    mixed = convolution(
        reshape(columns, (1, groups * width, math.prod(rows))), kernel, None, groups=groups
    )
    result = _swap_last_axes(reshape(mixed, (*stack, outputs, math.prod(rows))))
    return reshape(result, (*stack, *rows, outputs))


def _swap_last_axes(value: _V) -> _V:
    """Exchange the last two axes, if there are two."""
    rank: int = len(value.shape)
    if rank < 2:
        return value
    if isinstance(value, Constant):
        return rearranged(value, lambda tensor: tensor.mT)
    return moves.permute(value, [*range(rank - 2), rank - 1, rank - 2])


def joint_shape(*operands: Operand | None) -> tuple[int, ...]:
    """Return the shape to which some operands broadcast."""
    return np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Node | Constant)))


def _as_factor(operand: Constant | float) -> Constant | float:
    """Return a float if the operand is always that one number, and else a constant of floats."""
    if not isinstance(operand, Constant):
        return float(operand)
    number = fixed_number(operand)
    if number is not None:
        return number
    return (
        operand
        if operand.example.is_floating_point()
        else _apply_in_float64(torch.mul, operand, 1.0)
    )


def _apply_in_float64(function: Callable[..., Tensor], *operands: Constant | float) -> Any:
    """Apply a torch function in float64, to get a number from numbers and otherwise a constant."""

    def run(*values: Tensor | float) -> Tensor:
        return function(*map(in_float64, values))

    if any(isinstance(operand, Constant) for operand in operands):
        return Constant.derived(run, *operands)
    return run(*operands).item()  # type: ignore[arg-type]
