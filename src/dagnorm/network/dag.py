"""The structure of a network: its nodes in order, apart from the values of its weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.network.constants import Values, ancestry, evaluate
from dagnorm.network.devices import float64_device
from dagnorm.network.ops import Input, Node
from dagnorm.network.position_classes import Shape


@dataclass(frozen=True)
class Opening:
    """A place where a model was opened, because an op there has no path norm."""

    kind: Literal["gate", "attention", "normalisation", "embedding", "product", "other"]
    """A gate passes its operand on. All other kinds are cuts."""
    op: str
    """The operator, such as ``layer_norm``."""
    path: str
    """The module or ONNX node that runs it. It is empty for the model's own forward."""


class IntegerInput(Input):
    """Token ids or a mask. Only an opened network takes one, and no path starts there."""


class Dag:
    """The nodes that the outputs depend on, and the recipes of the constants that they read.

    In an opened network, each op without a path norm is *cut*: its result counts as a new input.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        *,
        cuts: Sequence[Node] = (),
        opened: Sequence[Opening] = (),
        whole: "Dag | None" = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.model_inputs = tuple(inputs)
        """The inputs that a user gives. `inputs` adds the results of cuts, each of mass 1."""
        self.inputs, self.outputs = (*inputs, *cuts), tuple(outputs)
        self.opened, self._whole = tuple(opened), whole
        self.nodes = ancestry([*self.inputs, *outputs])
        self.weights = list(dict.fromkeys(c for node in self.nodes for c in node.op.constants))
        """The constants that the ops read."""
        self.program = ancestry(self.weights)
        """Those and all that they are computed from, in the order in which to evaluate them."""
        self.dtype = dtype
        """The least precise float type that the model computes in."""
        self.run_model: Callable[[Sequence[Tensor]], list[Tensor]] | None = None
        """Runs the model itself. Set if it branches on a mask or ids, which the DAG cannot."""
        self.cache: dict[object, Any] = {}  # what was derived from this DAG, such as its symbols

    @property
    def whole(self) -> "Dag":
        """The DAG that computes the model: with its final softmax, and not opened."""
        return self._whole or self

    @whole.setter
    def whole(self, dag: "Dag") -> None:
        self._whole = dag

    @property
    def uses_constant(self) -> bool:
        """Whether any edge leaves the constant input, even one whose weight is now zero."""
        return any(node.op.uses_constant for node in self.nodes)

    def replacing(self, nodes: Mapping[Node, Node], whole: "Dag | None" = None) -> "Dag":
        """Return a copy in which some nodes are replaced by new ones."""
        new = dict(nodes)
        for node in self.nodes:
            if node not in new and not new.keys().isdisjoint(node.inputs):
                inputs = tuple(new.get(source, source) for source in node.inputs)
                new[node] = Node(node.op, inputs, node.shape, node.origin)
        outputs = [new.get(node, node) for node in self.outputs]
        cuts = self.inputs[len(self.model_inputs) :]
        return Dag(
            self.model_inputs, outputs, cuts=cuts, opened=self.opened, whole=whole, dtype=self.dtype
        )

    def values(self) -> Values:
        """Return the constants as they are now, outside autograd."""
        with torch.no_grad():
            return evaluate(self.program)

    def compute(self, inputs: Sequence[Tensor], values: Values) -> list[Tensor]:
        """Evaluate rows shaped (rows, *node shape)."""
        known = dict(zip(self.inputs, inputs, strict=True))
        last_use = {source: node for node in self.nodes for source in node.inputs}
        for node in self.nodes:
            if isinstance(node.op, Input):
                continue
            operands = [known[source] for source in node.inputs]
            value = node.op.compute(node, operands, values)
            known[node] = value if operands else value.to(inputs[0])  # a constant follows the rows
            for source in node.inputs:
                if last_use[source] is node and source not in self.outputs:
                    known.pop(source, None)
        return [known[node].expand(len(inputs[0]), *node.shape) for node in self.outputs]


def refuse_opened(dag: Dag, what: str) -> None:
    """Raise if a network was opened. ``what`` names the result that would not hold for it."""
    if not dag.opened:
        return
    first, *others = dag.opened
    where = f"{first.op} in {first.path or 'its own forward'}"
    if others:
        where += f" and {len(others)} more"
    raise UnsupportedModelError(
        f"{what} of an opened network says nothing about the model, which was opened at {where}. "
        "Ask for it on a part of the model that needs no opening."
    )


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the least precise of the float types among these."""
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def as_real(tensor: Tensor) -> Tensor:
    """Return a tensor as a node holds it: integers exactly, and floats in 32 bits or more."""
    if tensor.dtype is torch.float32:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    has_float64 = float64_device(tensor.device) == tensor.device
    return tensor.double() if has_float64 else tensor.float()


def row_shape(node: Node) -> Shape:
    """Return a node's shape as users give it, without the batch axis."""
    return node.shape[1:] if node.shape[:1] == (1,) else node.shape
