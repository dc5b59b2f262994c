"""Recognising activations that a model or an exporter spells out, such as ``x * sigmoid(x)``.

Their steps have no path norm on their own, so each becomes a refused `Step`. When the last step
completes a known activation, by exact algebra on the fixed numbers, it is replaced by that
activation, and no output depends on the refused steps any more. Every step works entry by entry, so
a reshape between two changes nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor
from torch.nn import functional

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal
from dagnorm.frontends.common.activations import activation, is_activation
from dagnorm.frontends.common.arithmetic import Operand, add
from dagnorm.frontends.common.moves import Value, fixed_number
from dagnorm.network.constants import Values
from dagnorm.network.ops import Activation, Affine, Node, Refused, Reshape, Softmax
from dagnorm.network.rule import ActivationRule

HalfLine = tuple[float, int]
"""The numbers above a threshold (1) or below it (−1)."""

_MAX_POLYNOMIAL_STEPS = 8  # steps in a polynomial
FUNCTIONS = {
    "erf": refusal.UNKNOWN,
    "exp": refusal.STEEP,
    "log": refusal.STEEP,
    "log1p": refusal.STEEP,
    "reciprocal": refusal.DIVISION,
    "sign": refusal.JUMP,
}
"""The functions of one tensor that can be a step, and why each is refused otherwise."""

_SOFTSIGN = ActivationRule(lipschitz=1, bend=2, moment=2, slope=1, at_zero=0)
_GELU_TANH = Polynomial([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)


@dataclass(frozen=True, eq=False)
class Step(Refused):
    """A refused op that remembers what it is, in case it turns out to be part of an activation."""

    name: str
    side: HalfLine | None = None
    """Where a comparison holds. What holds at the threshold does not matter."""

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        """An opened network needs this for a step within an operator, as in ``glu``."""
        if self.name != "product":
            return getattr(torch, self.name)(inputs[0])
        lacking = [len(node.shape) + 1 - x.ndim for x in inputs]
        ranked = [x[(slice(None), *[None] * n)] for x, n in zip(inputs, lacking, strict=True)]
        return reduce(torch.mul, ranked)


class Scaled(NamedTuple):
    """``scale · source + shift``."""

    source: Node
    scale: float
    shift: float


def is_step(name: str, node: Node) -> bool:
    """Whether a node is the result of that refused step, or of that activation."""
    return getattr(node.op, "name", None) == name and not node.op.constants


def settings(node: Node) -> tuple[Any, ...]:
    """Return an activation's arguments after the tensor."""
    return getattr(node.op, "arguments", ())


def scalings(node: Node) -> Iterator[Scaled]:
    """Write a node in terms of itself, and of each one before it through fixed numbers."""
    scale, shift = 1.0, 0.0
    while True:
        yield Scaled(node, scale, shift)
        op: Any = node.op
        if len(node.inputs) != 1 or node.inputs[0].size != node.size:
            return
        if isinstance(op, Affine) and not op.constants:
            factor: Any = op.scales[0]
            offset: Any = op.shift or 0.0
            scale, shift = scale * factor, shift + scale * offset
        elif not isinstance(op, Reshape):
            return
        node = node.inputs[0]


def unscaled(node: Node) -> Scaled:
    return list(scalings(node))[-1]


def unshaped(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node


def polynomial(
    value: Value | float, z: Node, side: HalfLine | None = None, steps: int = _MAX_POLYNOMIAL_STEPS
) -> Polynomial | None:
    """Return a value as a polynomial in ``z``, everywhere or on a half line, if it is one."""
    if not isinstance(value, Node):
        return None if (constant := number(value)) is None else Polynomial([constant])
    if (value := unshaped(value)) is unshaped(z):
        return Polynomial([0, 1])
    op: Any = value.op
    linear = isinstance(op, Affine) and not op.constants
    signed = side is not None and (is_step("sign", value) or is_step("relu", value))
    if not steps or value.size != z.size or not (linear or signed or is_step("product", value)):
        return None
    parts = []
    for source in value.inputs:
        if (part := polynomial(source, z, side, steps - 1)) is None or part.degree() > 3:
            return None
        parts.append(part)
    if linear:
        terms = (scale * part for scale, part in zip(op.scales, parts, strict=True))
        return sum(terms, Polynomial([op.shift or 0]))
    if side is None or not signed:
        return math.prod(parts, start=Polynomial([1]))
    start, trend = parts[0](side[0]), side[1] * parts[0].deriv()(0)
    if parts[0].degree() > 1 or start * trend < 0:  # it changes sign on the half line
        return None
    sign = float(np.sign(start + trend))
    return Polynomial([sign]) if is_step("sign", value) else parts[0] * max(sign, 0)


def number(value: Value | float) -> float | None:
    if isinstance(value, int | float):
        return float(value)
    return None if isinstance(value, Node) else fixed_number(value)


def near(found: Any, exact: Any, dtype: torch.dtype = torch.float32) -> bool:
    """Whether numbers are the exact ones, but for being stored in a float type."""
    eps = max(torch.finfo(dtype).eps, 2 * torch.finfo(torch.float32).eps)
    return np.shape(found) == np.shape(exact) and np.allclose(found, exact, rtol=eps, atol=0)


class _Gate(NamedTuple):
    """``height · φ(w) / w`` for an activation φ, where w is a straight line in the root."""

    apply: Callable[[Node], Node]
    w: Polynomial
    height: float


def multiply(a: Operand, b: Operand, dtype: torch.dtype = torch.float32) -> Node:
    """Return ``a · b``. ``dtype`` is the type that the fixed numbers were rounded to."""
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return arithmetic.multiply(a, b)
    refused = Node(Step(refusal.PRODUCT, "product"), (a, b), np.broadcast_shapes(a.shape, b.shape))
    return _gated(a, b, dtype) or _gated(b, a, dtype) or refused


def divide(a: Operand, b: Operand) -> Node:
    if not isinstance(b, Node):
        return arithmetic.divide(a, b)
    inverse = function("reciprocal", b)
    if not isinstance(a, Node):
        return arithmetic.multiply(a, inverse)
    if gated := _gated(a, inverse, torch.float32):
        return gated
    raise UnsupportedModelError(refusal.DIVISION)


def power(x: Operand, exponent: Operand) -> Node:
    count = number(exponent)
    if not isinstance(x, Node) or count not in (-1, 1, 2, 3):
        raise UnsupportedModelError(refusal.PRODUCT)
    x = moves.broadcast(x, np.broadcast_shapes(x.shape, getattr(exponent, "shape", ())))
    if count == -1:
        return function("reciprocal", x)
    return x if count == 1 else Node(Step(refusal.PRODUCT, "product"), (x,) * int(count), x.shape)


def function(name: str, x: Node) -> Node:
    """Apply one of `FUNCTIONS`."""
    if is_activation(name):  # by a user's rule
        return activation(name, x)
    inner, scale, shift = unscaled(x)
    shift += name == "log1p"
    plain, found = (scale, shift) == (1, 0), None
    if isinstance(inner.op, Softmax) and plain and name == ("exp" if inner.op.log else "log"):
        found = Node(replace(inner.op, log=name == "log"), inner.inputs, inner.shape)
    elif is_step("sigmoid", inner) and plain and name == "log":
        found = activation("log_sigmoid_forward", inner.inputs[0])
    elif is_step("exp", inner) and scale == shift == 1 and name in ("log", "log1p"):
        smooth: Any = activation("softplus", inner.inputs[0], 1, 20)
        found = Node(replace(smooth.op, takes_exp=True), smooth.inputs, smooth.shape)
    elif is_step("exp", inner) and scale == shift != 0 and name == "reciprocal":
        found = _times(activation("sigmoid", _times(inner.inputs[0], -1)), 1 / scale)
    if found is None:
        return Node(Step(FUNCTIONS[name], name), (x,), x.shape)
    return moves.reshape(found, x.shape)


def softsign(x: Node) -> Node:
    """Return ``x / (1 + abs(x))``, which is no single op in PyTorch."""
    return Node(Activation(functional.softsign, lambda: _SOFTSIGN, has_offset=True), (x,), x.shape)


def _gated(x: Node, other: Node, dtype: torch.dtype) -> Node | None:
    """Return ``x · other`` as one activation, if the other is a known gate on a multiple of x."""
    root, scale, shift = unscaled(x)
    gate = _gate(other, root, dtype) if x.shape == other.shape else None
    if gate is None or gate.w.degree() != 1 or not scale:
        return None
    ratio = scale / float(gate.w.coef[1])
    if not near(shift, ratio * gate.w.coef[0], dtype):
        return None
    # The model most often holds w itself, and then rounding in the ratio is no part of it.
    held = (part for part in scalings(x) if not part.shift and near(part.scale, ratio, dtype))
    w, ratio, _ = next(held, None) or (_times(x, 1 / ratio), ratio, 0)
    factor = ratio * gate.height
    return _times(gate.apply(moves.reshape(w, x.shape)), 1 if near(factor, 1, dtype) else factor)


def _gate(node: Node, root: Node, dtype: torch.dtype) -> _Gate | None:
    inner, scale, shift = unscaled(node)
    if len(inner.inputs) != 1:
        return None
    (source,) = inner.inputs

    def named(name: str, w: Polynomial, height: float, *arguments: Any) -> _Gate:
        return _Gate(lambda x: activation(name, x, *arguments), w, height)

    if is_step("reciprocal", inner) and not shift:
        size, rate, offset = unscaled(source)
        w = polynomial(size.inputs[0], root) if is_step("abs", size) and rate * offset > 0 else None
        return _Gate(softsign, w * (rate / offset), scale / offset) if w else None
    if is_step("tanh", inner) and not shift and is_step("softplus", soft := unshaped(source)):
        w = polynomial(soft.inputs[0], root)
        return named("mish", w, scale) if w and settings(soft)[0] == 1 else None
    if (u := polynomial(source, root)) is None or not u.degree():
        return None
    if is_step("sigmoid", inner) and not shift:
        return named("silu", u, scale)
    if is_step("hardsigmoid", inner) and not shift:
        return named("hardswish", u, scale)
    if is_step("erf", inner) and scale == shift:
        return named("gelu", u * math.sqrt(2), 2 * scale, "none")
    if is_step("tanh", inner) and scale == shift and u.degree() == 3 and u.coef[3]:
        # The cubic's middle is the zero of w, and its slope there fixes w's own.
        middle = -u.coef[2] / (3 * u.coef[3])
        w = Polynomial([-middle, 1]) * (u.deriv()(middle) / _GELU_TANH.coef[1])
        fits = near(u.coef, _GELU_TANH(w).coef, dtype)
        return named("gelu", w, 2 * scale, "tanh") if fits else None
    if is_step("clamp", inner) and None not in settings(inner):
        low, high = settings(inner)
        if 0 < high - low < math.inf and scale * low + shift == 0:
            w = (u - (low + high) / 2) * (6 / (high - low))
            return named("hardswish", w, scale * (high - low))
    return None


def _times(node: Node, factor: float) -> Node:
    """Multiply by a number, and reuse an earlier node where that undoes a scaling."""
    undone = (part for part in scalings(node) if part.scale * factor == 1 and not part.shift)
    part = next(undone, None)
    return moves.reshape(part.source, node.shape) if part else add(node, 0.0, factor)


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
            return moves.reshape(reduce(add, hinges[1:], add(base, hinges[0])), z.shape)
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
    return arithmetic.multiply(activation("relu", beyond), direction * float(gap.coef[1]))


def _steepness(value: Operand, z: Node) -> float:
    line = polynomial(value, z)
    return math.inf if line is None else abs(line.deriv()(0))
