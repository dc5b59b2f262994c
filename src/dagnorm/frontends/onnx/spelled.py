"""Activations that exporters spell out in steps which have no path norm on their own.

Each step becomes a refused node that remembers what it is. The last step recognises the whole, by
exact algebra on the fixed numbers, and then nothing depends on the refused ones.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.build import arithmetic, refusal
from dagnorm.frontends.build.activations import activation, self_gated, unscaled
from dagnorm.frontends.build.arithmetic import add, multiply
from dagnorm.frontends.build.moves import Value, fixed_number
from dagnorm.frontends.build.registry import is_activation, is_applied
from dagnorm.frontends.onnx.call import OnnxCall, rule
from dagnorm.network.ops import Activation, Affine, Node

HalfLine = tuple[float, int]
"""The numbers above a threshold (1) or below it (−1)."""

_STEPS = 7  # the longest spelling, back from its last step
_GELU_TANH = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])


@dataclass(frozen=True, eq=False)
class Product(refusal.Refused):
    """The product of its inputs."""


@dataclass(frozen=True, eq=False)
class Sign(refusal.Refused):
    """The sign of its input."""


@dataclass(frozen=True, eq=False)
class Comparison(refusal.Refused):
    """Whether its input is on a half line. What holds at the threshold does not matter."""

    side: HalfLine


def product(a: Node, b: Node, dtype: torch.dtype) -> Node:
    """Return ``a · b`` as one activation, where one is a known gate of the other."""
    for x, gate in (a, b), (b, a):
        if gated := self_gated(x, gate) or _gated(x, gate, dtype):
            return gated
    return Node(Product(refusal.PRODUCT), (a, b), np.broadcast_shapes(a.shape, b.shape))


@rule("Pow")
def _power(call: OnnxCall, x: Value, exponent: Value) -> Node:
    power = _number(exponent)
    if not isinstance(x, Node) or power not in (1, 2, 3):
        raise UnsupportedModelError(refusal.PRODUCT)
    x = add(x, exponent, 1, 0) if exponent.shape else x  # for its shape alone
    return x if power == 1 else Node(Product(refusal.PRODUCT), (x,) * int(power), x.shape)


@rule("Sign")
def _sign(call: OnnxCall, x: Node) -> Node:
    return Node(Sign(refusal.JUMP), (x,), x.shape)


@rule("Erf")
def _erf(call: OnnxCall, x: Node) -> Node:
    if is_activation("erf"):
        return activation("erf", x)
    source, scale, shift = unscaled(x)
    if not shift and _near(scale, 0.5**0.5, call.dtype):  # undo the rounding of a half-float file
        x = multiply(source, 0.5**0.5)
    return Node(refusal.Refused(refusal.UNKNOWN), (x,), x.shape)


@rule("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def _compare(call: OnnxCall, a: Value, b: Value) -> Node:
    x, other, direction = (a, b, 1) if isinstance(a, Node) else (b, a, -1)
    threshold = _number(other)
    if threshold is None or np.broadcast_shapes(a.shape, b.shape) != x.shape:
        raise UnsupportedModelError(refusal.NOT_FLOAT)
    assert isinstance(x, Node)
    side = threshold, direction if "Greater" in call.name else -direction
    return Node(Comparison(refusal.NOT_FLOAT, side), (x,), x.shape)


@rule("Where")
def _where(call: OnnxCall, condition: Value, a: Value, b: Value) -> Node:
    if isinstance(condition, Node) and isinstance(condition.op, Comparison):
        (z,), (threshold, direction) = condition.inputs, condition.op.side
        above, below = (a, b) if direction > 0 else (b, a)
        if np.broadcast_shapes(z.shape, a.shape, b.shape) == z.shape and (
            found := _softplus(z, threshold, above, below) or _hinged(z, threshold, above, below)
        ):
            return found
    return arithmetic.where(condition, a, b)


def _gated(x: Node, gate: Node, dtype: torch.dtype) -> Node | None:
    """Recognise the tanh form of GELU, and hardswish as ``z · relu6(z + 3) / 6``."""
    (z, factor, bias), (inner, scale, shift) = unscaled(x), unscaled(gate)
    if bias or not isinstance(inner.op, Activation) or inner.op.constants or x.shape != gate.shape:
        return None
    argument = _polynomial(inner.inputs[0], z)
    if argument is None:
        return None
    if is_applied("tanh", inner) and scale == shift and _near(argument.coef, _GELU_TANH, dtype):
        return multiply(activation("gelu", z, "tanh"), 2 * factor * scale)
    if is_applied("clamp", inner) and not shift and inner.op.arguments[0] == 0:
        top = inner.op.arguments[1] or 0
        if top > 0 and _near(argument.coef, [top / 2, top / 6], dtype):
            return multiply(activation("hardswish", z), factor * scale * top)
    return None


def _softplus(z: Node, threshold: float, above: Value, below: Value) -> Node | None:
    """PyTorch's softplus is its argument itself past a threshold."""
    if not isinstance(below, Node) or threshold < 20:
        return None
    inner, scale, shift = unscaled(below)
    if shift or not is_applied("softplus", inner) or inner.inputs[0] is not z:
        return None
    root = unscaled(z)[0]
    line, argument = _polynomial(above, root), _polynomial(z, root)
    if line is None or argument is None:
        return None
    return below if _near(line.coef, (scale * argument).coef, torch.float32) else None


def _hinged(z: Node, threshold: float, above: Value, below: Value) -> Node | None:
    """Recognise a choice between straight lines that meet: one of them, plus ReLUs."""
    choices: list[tuple[Value, Value, list[HalfLine]]] = [
        (below, above, [(threshold, 1)]),
        (above, below, [(threshold, -1)]),
    ]
    if is_applied("abs", z) and threshold >= 0:
        z, choices = z.inputs[0], [(below, above, [(threshold, 1), (-threshold, -1)])]
    elif above is z and _number(below) == threshold:
        return arithmetic.clamp(z, threshold, None)
    elif below is z and _number(above) == threshold:
        return arithmetic.clamp(z, None, threshold)
    # Starting from the flatter branch gives the smaller norm.
    choices.sort(key=lambda choice: _steepness(choice[0], z))
    for base, other, sides in choices:
        hinges = [_hinge(z, side, base, other) for side in sides]
        if None not in hinges:
            return reduce(add, hinges, base)  # type: ignore[arg-type,return-value]
    return None


def _hinge(z: Node, side: HalfLine, base: Value, other: Value) -> Node | None:
    """Return what is ``other − base`` on a half line and 0 off it, if that is one ReLU."""
    (threshold, direction), lines = side, [_polynomial(v, z, side) for v in (base, other)]
    if lines[0] is None or lines[1] is None:
        return None
    gap = (lines[1] - lines[0]).trim()
    if gap.degree() != 1 or gap(threshold) != 0:
        return None
    beyond = add(z, -direction * threshold, direction, 1)
    return multiply(activation("relu", beyond), direction * float(gap.coef[1]))


def _steepness(value: Value, z: Node) -> float:
    line = _polynomial(value, z)
    return math.inf if line is None else abs(line.deriv()(0))


def _polynomial(
    value: Value, z: Node, side: HalfLine | None = None, steps: int = _STEPS
) -> Polynomial | None:
    """Return a value as a polynomial in ``z``, everywhere or on a half line, if it is one."""
    if value is z:
        return Polynomial([0, 1])
    if not isinstance(value, Node):
        return None if (number := _number(value)) is None else Polynomial([number])
    op: Any = value.op
    linear = isinstance(op, Affine) and not op.constants
    signed = side is not None and (isinstance(op, Sign) or is_applied("relu", value))
    if not steps or not (linear or signed or isinstance(op, Product)):
        return None
    parts = []
    for source in value.inputs:
        if (part := _polynomial(source, z, side, steps - 1)) is None or part.degree() > 3:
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
    return Polynomial([sign]) if isinstance(op, Sign) else parts[0] * max(sign, 0)


def _number(value: Value) -> float | None:
    return None if isinstance(value, Node) else fixed_number(value)


def _near(found: Any, exact: Any, dtype: torch.dtype) -> bool:
    """Whether numbers are the exact ones, but for being stored in a float type."""
    eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    return np.shape(found) == np.shape(exact) and np.allclose(found, exact, rtol=eps, atol=0)
