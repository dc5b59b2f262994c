"""Recognising a product of a value and a bounded gate, as in squeeze-and-excitation."""

from typing import Any, NamedTuple

import numpy as np
import torch

from dagnorm.frontends.common.spelled_steps import is_step
from dagnorm.network.constants import ancestry
from dagnorm.network.ops import Affine, Node, Softmax, Stencil

_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}


class Gated(NamedTuple):
    """``operand · g``, where ``abs(g) ≤ bound`` whatever the activations' ``arguments`` are."""

    operand: Node
    bound: float
    arguments: list[Node]


def gated(node: Node) -> Gated | None:
    """Return the parts of an entrywise product in which exactly one side is a gate."""
    if not is_step("product", node) or len(node.inputs) != 2:
        return None
    a, b = node.inputs
    found = [gate for gate in (_as_gate(a, b), _as_gate(b, a)) if gate]
    return found[0] if len(found) == 1 else None


def _as_gate(operand: Node, gate: Node) -> Gated | None:
    """Carry the range of bounded activations through movements and fixed numbers."""
    steps = ancestry([gate], stop=lambda node: not _is_fixed_map(node))
    sources = [
        n
        for n in dict.fromkeys([gate, *(n for s in steps for n in s.inputs)])
        if not _is_fixed_map(n)
    ]
    ranges: dict[Node, Any] = {source: _range(source) for source in sources}
    if not sources or None in ranges.values():
        return None
    for step in steps:
        ranges[step] = _mapped(step, [ranges[source] for source in step.inputs])
    bound = float(max(map(abs, ranges[gate])))
    # ReLU6 is an ordinary activation. Brought down to 1, it is a hard sigmoid spelled out.
    if not bound <= 1 + 1e-6 and any(is_step("clamp", source) for source in sources):
        return None
    return Gated(operand, bound, [source.inputs[0] for source in sources])


def _is_fixed_map(node: Node) -> bool:
    if isinstance(node.op, Stencil):
        return bool(np.all(node.op.weights >= 0))
    return not node.op.constants and (node.op.copies or isinstance(node.op, Affine))


def _range(node: Node) -> tuple[float, float] | None:
    op: Any = node.op
    if isinstance(op, Softmax):
        return None if op.log else (0, 1)
    if is_step("clamp", node):
        return op.arguments if None not in op.arguments else None
    return next((ends for name, ends in _RANGES.items() if is_step(name, node)), None)


def _mapped(node: Node, ranges: list[tuple[float, float]]) -> tuple[float, float]:
    op: Any = node.op
    if isinstance(node.op, Affine):
        low = high = op.shift or 0.0
        for scale, ends in zip(op.scales, ranges, strict=True):
            low, high = (
                low + min(scale * end for end in ends),
                high + max(scale * end for end in ends),
            )
        return low, high
    if isinstance(op, Stencil):
        sums = op.compute(node, [torch.ones(1, *node.inputs[0].shape, dtype=torch.float64)], {})
        corners = [float(total) * end for total in sums.aminmax() for end in ranges[0]]
        return min(corners), max(corners)
    return min(low for low, _ in ranges), max(high for _, high in ranges)
