"""Entries that are set to −∞ so that a maximum passes them over, as in "same" max pooling.

Such a fill reaches the builders as an infinite bias. A maximum never picks it, so it is no edge.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.common.moves import fixed_number
from dagnorm.network.constants import Constant, Values, ancestry
from dagnorm.network.ops import Affine, Node, Reshape

ONLY_PADDING = "a window holds only padding, so its maximum is infinite"


@dataclass(frozen=True, eq=False)
class Blank(Reshape):
    """Puts an infinite fill back for evaluation. To the symbol it is a plain copy."""

    mask: Constant
    fill: float

    @property
    def constants(self) -> Sequence[Constant]:
        return [self.mask]

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        return inputs[0].masked_fill(values[self.mask].to(inputs[0].device), self.fill)


def without_blanks(maximum: Node, *, smallest: bool) -> Node:
    """Return a maximum, rebuilt if an infinite bias reaches it through movements alone."""
    fill = math.inf if smallest else -math.inf

    def stops(node: Node) -> bool:
        return isinstance(node.op, Blank) or not (node.op.copies or _filling(node, fill))

    rebuilt: dict[Node, Node] = {}
    blank: dict[Node, Tensor] = {}  # the fill where an entry is blank, and 0 elsewhere
    for node in [*ancestry(maximum.inputs, stops), maximum]:
        shift = _filling(node, fill)
        if shift is None and rebuilt.keys().isdisjoint(node.inputs):
            continue
        inputs = tuple(rebuilt.get(source, source) for source in node.inputs)
        parts = [blank[n] if n in blank else torch.zeros(1, *n.shape) for n in node.inputs]
        if shift is None:
            rebuilt[node] = Node(node.op, inputs, node.shape, node.origin)
            blank[node] = node.op.compute(node, parts, {})
        else:
            mask = Constant.derived(torch.eq, shift, fill)
            rest = Constant.derived(torch.masked_fill, shift, mask, 0)
            op = Affine((1.0,) * len(inputs), None if fixed_number(rest) == 0 else rest)
            finite = Node(op, inputs, node.shape, node.origin)
            rebuilt[node] = Node(Blank(mask, fill), (finite,), node.shape, node.origin)
            before = sum(parts, torch.zeros(1, *node.shape))
            blank[node] = before.masked_fill(mask.example.cpu(), fill)
    if rebuilt and blank[maximum].any():
        raise UnsupportedModelError(ONLY_PADDING)
    return rebuilt.get(maximum, maximum)


def _filling(node: Node, fill: float) -> Constant | None:
    """Return the constant that a node adds to its input, if that holds the fill."""
    if not isinstance(op := node.op, Affine) or any(scale != 1 for scale in op.scales):
        return None
    shift = Constant.of(torch.tensor(fill)) if op.shift == fill else op.shift
    fixed = isinstance(shift, Constant) and not shift.trainable
    return shift if fixed and (shift.example == fill).any() else None  # type: ignore[return-value,union-attr]
