"""Recognising activations that a model or an exporter spells out, such as ``x * sigmoid(x)``.

Their steps have no path norm on their own, so each becomes a refused `FormulaStep`. When the last
step completes a known activation, by exact algebra on the fixed numbers, it is replaced by that
activation, and no output depends on the refused steps any more. Every step works entry by entry, so
a reshape between two changes nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.polynomial import Polynomial
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common import arithmetic, moves, refusal
from dagnorm.frontends.common.activations import SOFTPLUS_THRESHOLD, activation, is_activation
from dagnorm.frontends.common.arithmetic import Operand, add, joint_shape
from dagnorm.frontends.common.moves import Value, fixed_number
from dagnorm.network.constants import Values
from dagnorm.network.ops import Activation, Affine, Node, Refused, Reshape, Softmax
from dagnorm.network.rule import ActivationRule

HalfLine = tuple[float, int]
"""The numbers above a threshold (1) or below it (−1)."""

_MAX_POLYNOMIAL_DEPTH = 8  # ops between a polynomial and its variable
_MAX_DEGREE = 3  # that of the cubic in the tanh form of GELU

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
class FormulaStep(Refused):
    """A refused op that remembers what it is, in case it turns out to be part of an activation."""

    name: str
    side: HalfLine | None = None
    """Where a comparison holds. What holds at the threshold does not matter."""

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        """An opened network needs this for a step within an operator, as in ``glu``."""
        if self.name != "product":
            return getattr(torch, self.name)(inputs[0])
        factors = []
        for x in inputs:
            missing_axes = len(node.shape) + 1 - x.ndim  # broadcasting adds them after the rows
            factors.append(x.reshape(len(x), *[1] * missing_axes, *x.shape[1:]))
        return reduce(torch.mul, factors)


class Scaled(NamedTuple):
    """``scale · source + shift``."""

    source: Node
    scale: float
    shift: float


def is_step(name: str, node: Node) -> bool:
    """Whether a node is the result of that refused step, or of that activation."""
    return getattr(node.op, "name", None) == name and not node.op.constants


def _settings(node: Node) -> tuple[Any, ...]:
    """Return an activation's arguments after the tensor."""
    return getattr(node.op, "arguments", ())


def fixed_numbers(op: Affine) -> tuple[tuple[float, ...], float]:
    """Return the scales and the shift of a sum that reads no tensor."""
    return cast(tuple[float, ...], op.scales), cast(float, op.shift or 0.0)


def _scalings(node: Node) -> Iterator[Scaled]:
    """Write a node in terms of itself, and of each one before it through fixed numbers."""
    scale, shift = 1.0, 0.0
    while True:
        yield Scaled(node, scale, shift)
        op = node.op
        if len(node.inputs) != 1 or node.inputs[0].size != node.size:
            return
        if isinstance(op, Affine) and not op.constants:
            (factor,), offset = fixed_numbers(op)
            scale, shift = scale * factor, shift + scale * offset
        elif not isinstance(op, Reshape):
            return
        node = node.inputs[0]


def _unscaled(node: Node) -> Scaled:
    """Write a node in terms of the earliest one from which it follows through fixed numbers."""
    return list(_scalings(node))[-1]


def unshaped(node: Node) -> Node:
    """Return the node that this one is a reshape of, or else itself."""
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node


def _as_polynomial(
    value: Value | float, z: Node, side: HalfLine | None = None, depth: int = _MAX_POLYNOMIAL_DEPTH
) -> Polynomial | None:
    """Return a value as a polynomial in ``z``, everywhere or on a half line, if it is one."""
    if not isinstance(value, Node):
        constant = _as_number(value)
        return None if constant is None else Polynomial([constant])
    node = unshaped(value)
    if node is unshaped(z):
        return Polynomial([0, 1])
    is_sum = isinstance(node.op, Affine) and not node.op.constants
    is_product = is_step("product", node)
    is_piecewise = side is not None and (is_step("sign", node) or is_step("relu", node))
    if not depth or node.size != z.size or not (is_sum or is_product or is_piecewise):
        return None

    parts = []
    for source in node.inputs:
        part = _as_polynomial(source, z, side, depth - 1)
        if part is None or part.degree() > _MAX_DEGREE:
            return None
        parts.append(part)
    if isinstance(node.op, Affine):
        scales, shift = fixed_numbers(node.op)
        terms = (scale * part for scale, part in zip(scales, parts, strict=True))
        return sum(terms, Polynomial([shift]))
    if is_product:
        return math.prod(parts, start=Polynomial([1]))

    assert side is not None
    sign = _sign_on(side, parts[0])
    if sign is None:
        return None
    return Polynomial([sign]) if is_step("sign", node) else parts[0] * max(sign, 0)


def _sign_on(side: HalfLine, line: Polynomial) -> float | None:
    """Return the sign that a straight line has all along a half line, if it has one."""
    threshold, direction = side
    start, trend = line(threshold), direction * line.deriv()(0)
    if line.degree() > 1 or start * trend < 0:
        return None
    return float(np.sign(start + trend))


def _as_number(value: Value | float) -> float | None:
    """Return the one number that a value always is, if there is one."""
    if isinstance(value, int | float):
        return float(value)
    return None if isinstance(value, Node) else fixed_number(value)


def _is_near(found: ArrayLike, exact: ArrayLike, dtype: torch.dtype = torch.float32) -> bool:
    """Whether numbers are the exact ones, but for being stored in a float type."""
    eps = max(torch.finfo(dtype).eps, 2 * torch.finfo(torch.float32).eps)
    return np.shape(found) == np.shape(exact) and np.allclose(found, exact, rtol=eps, atol=0)


class _Gate(NamedTuple):
    """The factor ``height · φ(w) / w``, which gives an activation φ when it is multiplied by w.

    For SiLU it is ``sigmoid(w)``. ``apply`` builds φ, and w is a polynomial in an earlier node.
    """

    apply: Callable[[Node], Node]
    w: Polynomial
    height: float


def multiply(a: Operand, b: Operand, dtype: torch.dtype = torch.float32) -> Node:
    """Return ``a · b``. ``dtype`` is the type that the fixed numbers were rounded to."""
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return arithmetic.multiply(a, b)
    refused = Node(FormulaStep(refusal.PRODUCT, "product"), (a, b), joint_shape(a, b))
    return _product_as_activation(a, b, dtype) or _product_as_activation(b, a, dtype) or refused


def divide(a: Operand, b: Operand) -> Node:
    if not isinstance(b, Node):
        return arithmetic.divide(a, b)
    inverse = function("reciprocal", b)
    if not isinstance(a, Node):
        return arithmetic.multiply(a, inverse)
    if gated := _product_as_activation(a, inverse, torch.float32):
        return gated
    raise UnsupportedModelError(refusal.DIVISION)


def power(x: Operand, exponent: Operand) -> Node:
    count = _as_number(exponent)
    if not isinstance(x, Node) or count not in (-1, 1, 2, 3):
        raise UnsupportedModelError(refusal.PRODUCT)
    x = moves.broadcast(x, joint_shape(x, exponent))
    if count == -1:
        return function("reciprocal", x)
    return (
        x
        if count == 1
        else Node(FormulaStep(refusal.PRODUCT, "product"), (x,) * int(count), x.shape)
    )


def function(name: str, x: Node) -> Node:
    """Apply one of `FUNCTIONS`."""
    if is_activation(name):  # by a user's rule
        return activation(name, x)
    inner, scale, shift = _unscaled(x)
    if name == "log1p":
        shift += 1
    plain = scale == 1 and shift == 0
    found = None
    if isinstance(inner.op, Softmax) and plain and name == ("exp" if inner.op.log else "log"):
        # log(softmax(z)), or exp(log_softmax(z))
        found = Node(replace(inner.op, log=name == "log"), inner.inputs, inner.shape)
    elif is_step("sigmoid", inner) and plain and name == "log":
        found = activation("log_sigmoid_forward", inner.inputs[0])
    elif is_step("exp", inner) and scale == shift == 1 and name in ("log", "log1p"):
        # log(1 + exp(z))
        smooth = activation("softplus", inner.inputs[0], 1, SOFTPLUS_THRESHOLD)
        assert isinstance(smooth.op, Activation)
        found = Node(replace(smooth.op, takes_exp=True), smooth.inputs, smooth.shape)
    elif is_step("exp", inner) and scale == shift != 0 and name == "reciprocal":
        # 1 / (c + c · exp(z)) is sigmoid(−z) / c
        found = _times(activation("sigmoid", _times(inner.inputs[0], -1)), 1 / scale)
    if found is None:
        return Node(FormulaStep(FUNCTIONS[name], name), (x,), x.shape)
    return moves.reshape(found, x.shape)


def softsign(x: Node) -> Node:
    """Return ``x / (1 + abs(x))``, which is no single op in PyTorch."""
    return Node(Activation(functional.softsign, lambda: _SOFTSIGN, has_offset=True), (x,), x.shape)


def _product_as_activation(x: Node, other: Node, dtype: torch.dtype) -> Node | None:
    """Return ``x · other`` as one activation, if the other is a known gate on a multiple of x."""
    root, scale, shift = _unscaled(x)
    gate = _match_gate(other, root, dtype) if x.shape == other.shape else None
    if gate is None or gate.w.degree() != 1 or not scale:
        return None
    ratio = scale / float(gate.w.coef[1])
    if not _is_near(shift, ratio * gate.w.coef[0], dtype):
        return None
    # Now x is ratio · w. Prefer a node of the model that is w itself, as the ratio is rounded.
    for earlier in _scalings(x):
        if not earlier.shift and _is_near(earlier.scale, ratio, dtype):
            w, ratio = earlier.source, earlier.scale
            break
    else:
        w = _times(x, 1 / ratio)
    factor = ratio * gate.height
    return _times(
        gate.apply(moves.reshape(w, x.shape)), 1 if _is_near(factor, 1, dtype) else factor
    )


def _match_gate(node: Node, root: Node, dtype: torch.dtype) -> _Gate | None:
    """Return a node as the gate of a known activation, with w written in terms of ``root``."""
    inner, scale, shift = _unscaled(node)
    if len(inner.inputs) != 1:
        return None
    (source,) = inner.inputs

    def gate_of(name: str, w: Polynomial, height: float, *arguments: str) -> _Gate:
        return _Gate(lambda x: activation(name, x, *arguments), w, height)

    if is_step("reciprocal", inner) and not shift:  # softsign's 1 / (1 + |w|)
        magnitude, rate, offset = _unscaled(source)
        if not is_step("abs", magnitude) or not rate * offset > 0:
            return None
        w = _as_polynomial(magnitude.inputs[0], root)
        return _Gate(softsign, w * (rate / offset), scale / offset) if w else None
    smooth = unshaped(source)
    if is_step("tanh", inner) and not shift and is_step("softplus", smooth):
        w = _as_polynomial(smooth.inputs[0], root)
        return gate_of("mish", w, scale) if w and _settings(smooth)[0] == 1 else None
    if (u := _as_polynomial(source, root)) is None or not u.degree():
        return None
    if is_step("sigmoid", inner) and not shift:
        return gate_of("silu", u, scale)
    if is_step("hardsigmoid", inner) and not shift:
        return gate_of("hardswish", u, scale)
    if is_step("erf", inner) and scale == shift:
        return gate_of("gelu", u * math.sqrt(2), 2 * scale, "none")
    if is_step("tanh", inner) and scale == shift and u.degree() == 3 and u.coef[3]:
        # GELU's cubic has its inflection point at w = 0, and its slope there gives that of w.
        middle = -u.coef[2] / (3 * u.coef[3])
        w = Polynomial([-middle, 1]) * (u.deriv()(middle) / _GELU_TANH.coef[1])
        fits = _is_near(u.coef, _GELU_TANH(w).coef, dtype)
        return gate_of("gelu", w, 2 * scale, "tanh") if fits else None
    if is_step("clamp", inner) and None not in _settings(inner):
        # Hardswish's gate rises from 0 to 1 as w goes from −3 to 3.
        low, high = _settings(inner)
        if 0 < high - low < math.inf and scale * low + shift == 0:
            w = (u - (low + high) / 2) * (6 / (high - low))
            return gate_of("hardswish", w, scale * (high - low))
    return None


def _times(node: Node, factor: float) -> Node:
    """Multiply by a number, and reuse an earlier node where that undoes a scaling."""
    for earlier in _scalings(node):
        if earlier.scale * factor == 1 and not earlier.shift:
            return moves.reshape(earlier.source, node.shape)
    return add(node, 0.0, factor)


def compare(a: Operand, b: Operand, *, greater: bool) -> Node:
    """Return whether a is greater than b, or else less. Only `where` can use the result."""
    x, other, direction = (a, b, 1) if isinstance(a, Node) else (b, a, -1)
    assert isinstance(x, Node)
    threshold = _as_number(other)
    if threshold is None or joint_shape(x, other) != x.shape:
        raise UnsupportedModelError(refusal.NOT_FLOAT)
    side = threshold, direction if greater else -direction
    return Node(FormulaStep(refusal.NOT_FLOAT, "comparison", side), (x,), x.shape)


def where(condition: Value, a: Operand, b: Operand) -> Node:
    """Choose by a fixed mask, or by a comparison where that gives a continuous activation."""
    if isinstance(condition, Node) and isinstance(condition.op, FormulaStep) and condition.op.side:
        (z,), (threshold, direction) = condition.inputs, condition.op.side
        above, below = (a, b) if direction > 0 else (b, a)
        if joint_shape(z, a, b) == z.shape:
            found = _match_softplus(z, threshold, above, below) or _match_hinges(
                z, threshold, above, below
            )
            if found:
                return found
    return arithmetic.where(condition, a, b)


def _match_softplus(z: Node, threshold: float, above: Operand, below: Operand) -> Node | None:
    """Recognise ``where(z > threshold, z, softplus(z))``, as PyTorch's softplus is exported."""
    if not isinstance(below, Node) or threshold < SOFTPLUS_THRESHOLD or below.shape != z.shape:
        return None
    inner, scale, shift = _unscaled(below)
    if shift or not is_step("softplus", inner) or unshaped(inner.inputs[0]) is not unshaped(z):
        return None
    root = _unscaled(z).source
    line, argument = _as_polynomial(above, root), _as_polynomial(z, root)
    if line is None or argument is None or _settings(inner)[0] != 1:
        return None
    return below if _is_near(line.coef, (scale * argument).coef) else None


def _match_hinges(z: Node, threshold: float, above: Operand, below: Operand) -> Node | None:
    """Recognise a choice between straight lines that meet: one of them, plus ReLUs."""

    def is_z(value: Operand) -> bool:
        return isinstance(value, Node) and unshaped(value) is unshaped(z)

    # Each choice is a base line, the other line, and the half lines on which the other one holds.
    choices: list[tuple[Operand, Operand, list[HalfLine]]] = [
        (below, above, [(threshold, 1)]),
        (above, below, [(threshold, -1)]),
    ]
    if is_step("abs", z) and threshold >= 0:
        z, choices = z.inputs[0], [(below, above, [(threshold, 1), (-threshold, -1)])]
    elif is_z(above) and _as_number(below) == threshold:
        return arithmetic.clamp(z, threshold, None)
    elif is_z(below) and _as_number(above) == threshold:
        return arithmetic.clamp(z, None, threshold)
    # Starting from the flatter branch gives the smaller norm.
    choices.sort(key=lambda choice: _steepness(choice[0], z))
    for base, other, sides in choices:
        hinges = [hinge for side in sides if (hinge := _hinge(z, side, base, other))]
        if len(hinges) == len(sides):
            total = add(base, hinges[0])
            for hinge in hinges[1:]:
                total = add(total, hinge)
            return moves.reshape(total, z.shape)
    return None


def _hinge(z: Node, side: HalfLine, base: Operand, other: Operand) -> Node | None:
    """Return what is ``other − base`` on a half line and 0 off it, if that is one ReLU."""
    threshold, direction = side
    base_line, other_line = _as_polynomial(base, z, side), _as_polynomial(other, z, side)
    if base_line is None or other_line is None:
        return None
    gap = (other_line - base_line).trim()
    if gap.degree() != 1 or gap(threshold) != 0:
        return None
    beyond = add(z, -direction * threshold, direction, 1)
    return arithmetic.multiply(activation("relu", beyond), direction * float(gap.coef[1]))


def _steepness(value: Operand, z: Node) -> float:
    line = _as_polynomial(value, z)
    return math.inf if line is None else abs(line.deriv()(0))
