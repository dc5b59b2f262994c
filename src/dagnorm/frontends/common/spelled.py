"""Activations that models and exporters spell out in steps which have no path norm on their own.

Both front ends send those steps here. Each becomes a refused `Step`. The last one recognises the
whole, by exact algebra on the fixed numbers, and then nothing depends on the refused ones.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch.nn import functional

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal
from dagnorm.frontends.common.activations import activation
from dagnorm.frontends.common.arithmetic import Operand, add
from dagnorm.frontends.common.registry import is_activation
from dagnorm.frontends.common.spelled_choices import compare, where
from dagnorm.frontends.common.spelled_steps import (
    Step,
    is_step,
    near,
    number,
    polynomial,
    scalings,
    settings,
    unscaled,
    unshaped,
)
from dagnorm.network.ops import Activation, Node, Softmax
from dagnorm.network.rule import ActivationRule

__all__ = ["FUNCTIONS", "compare", "divide", "function", "multiply", "power", "softsign", "where"]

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
    if isinstance(inner.op, Softmax) and plain and name in ("log", "exp"):
        found = refusal.other_softmax(inner, log=name == "log")
    elif is_step("sigmoid", inner) and plain and name == "log":
        found = activation("log_sigmoid_forward", inner.inputs[0])
    elif is_step("exp", inner) and scale == shift == 1 and name in ("log", "log1p"):
        found = activation("softplus", inner.inputs[0], 1, 20)
    elif is_step("exp", inner) and scale == shift != 0 and name == "reciprocal":
        found = _times(activation("sigmoid", _times(inner.inputs[0], -1)), 1 / scale)
    if found is None:
        return Node(Step(FUNCTIONS[name], name), (x,), x.shape)
    return moves.reshape(found, x.shape)


def softsign(x: Node) -> Node:
    """Return ``x / (1 + abs(x))``, which is no single op in PyTorch."""
    return Node(Activation(functional.softsign, _softsign_rule, has_offset=True), (x,), x.shape)


def _softsign_rule() -> ActivationRule:
    return _SOFTSIGN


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
