"""Activations that are spelled out as a choice on a comparison, such as ``where(x > 0, x, 0)``."""

import math
from functools import reduce

import numpy as np

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, refusal
from dagnorm.frontends.common.activations import activation
from dagnorm.frontends.common.arithmetic import Operand, add, multiply
from dagnorm.frontends.common.moves import Value, reshape
from dagnorm.frontends.common.spelled_steps import (
    HalfLine,
    Step,
    is_step,
    near,
    number,
    polynomial,
    settings,
    unscaled,
    unshaped,
)
from dagnorm.network.ops import Node


def compare(a: Operand, b: Operand, *, greater: bool) -> Node:
    """Return whether a is greater than b, or else less. Only `where` can use the result."""
    x, other, direction = (a, b, 1) if isinstance(a, Node) else (b, a, -1)
    assert isinstance(x, Node)
    threshold = number(other)
    if threshold is None or np.broadcast_shapes(x.shape, getattr(other, "shape", ())) != x.shape:
        raise UnsupportedModelError(refusal.NOT_FLOAT)
    side = threshold, direction if greater else -direction
    return Node(Step(refusal.NOT_FLOAT, "comparison", side), (x,), x.shape)


def where(condition: Value, a: Operand, b: Operand) -> Node:
    """Choose by a fixed mask, or by a comparison where that gives a continuous activation."""
    if isinstance(condition, Node) and isinstance(condition.op, Step) and condition.op.side:
        (z,), (threshold, direction) = condition.inputs, condition.op.side
        above, below = (a, b) if direction > 0 else (b, a)
        shape = np.broadcast_shapes(z.shape, *(getattr(x, "shape", ()) for x in (a, b)))
        if shape == z.shape and (
            found := _softplus(z, threshold, above, below) or _hinged(z, threshold, above, below)
        ):
            return found
    return arithmetic.where(condition, a, b)


def _softplus(z: Node, threshold: float, above: Operand, below: Operand) -> Node | None:
    """PyTorch's softplus is its argument itself past a threshold."""
    if not isinstance(below, Node) or threshold < 20 or below.shape != z.shape:
        return None
    inner, scale, shift = unscaled(below)
    if shift or not is_step("softplus", inner) or unshaped(inner.inputs[0]) is not unshaped(z):
        return None
    root = unscaled(z).source
    line, argument = polynomial(above, root), polynomial(z, root)
    if line is None or argument is None or settings(inner)[0] != 1:
        return None
    return below if near(line.coef, (scale * argument).coef) else None


def _hinged(z: Node, threshold: float, above: Operand, below: Operand) -> Node | None:
    """Recognise a choice between straight lines that meet: one of them, plus ReLUs."""

    def is_z(value: Operand) -> bool:
        return isinstance(value, Node) and unshaped(value) is unshaped(z)

    choices: list[tuple[Operand, Operand, list[HalfLine]]] = [
        (below, above, [(threshold, 1)]),
        (above, below, [(threshold, -1)]),
    ]
    if is_step("abs", z) and threshold >= 0:
        z, choices = z.inputs[0], [(below, above, [(threshold, 1), (-threshold, -1)])]
    elif is_z(above) and number(below) == threshold:
        return arithmetic.clamp(z, threshold, None)
    elif is_z(below) and number(above) == threshold:
        return arithmetic.clamp(z, None, threshold)
    # Starting from the flatter branch gives the smaller norm.
    choices.sort(key=lambda choice: _steepness(choice[0], z))
    for base, other, sides in choices:
        hinges = [hinge for side in sides if (hinge := _hinge(z, side, base, other))]
        if len(hinges) == len(sides):
            return reshape(reduce(add, hinges[1:], add(base, hinges[0])), z.shape)
    return None


def _hinge(z: Node, side: HalfLine, base: Operand, other: Operand) -> Node | None:
    """Return what is ``other − base`` on a half line and 0 off it, if that is one ReLU."""
    (threshold, direction), lines = side, [polynomial(v, z, side) for v in (base, other)]
    if lines[0] is None or lines[1] is None:
        return None
    gap = (lines[1] - lines[0]).trim()
    if gap.degree() != 1 or gap(threshold) != 0:
        return None
    beyond = add(z, -direction * threshold, direction, 1)
    return multiply(activation("relu", beyond), direction * float(gap.coef[1]))


def _steepness(value: Operand, z: Node) -> float:
    line = polynomial(value, z)
    return math.inf if line is None else abs(line.deriv()(0))
