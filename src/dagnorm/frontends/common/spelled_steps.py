"""The steps of a spelled-out activation, and exact algebra on the fixed numbers between them.

Every step is entrywise. So a reshape between two changes nothing, as long as no size changes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial

from dagnorm.frontends.common.moves import Value, fixed_number
from dagnorm.network.ops import Affine, Node, Refused, Reshape

HalfLine = tuple[float, int]
"""The numbers above a threshold (1) or below it (−1)."""

_LONGEST = 8  # steps in a polynomial


@dataclass(frozen=True, eq=False)
class Step(Refused):
    """A refused op that remembers what it is, in case it turns out to be part of an activation."""

    name: str
    side: HalfLine | None = None
    """Where a comparison holds. What holds at the threshold does not matter."""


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
    value: Value | float, z: Node, side: HalfLine | None = None, steps: int = _LONGEST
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
