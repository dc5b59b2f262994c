"""Computing the ops at which a model is opened, so that the whole can be checked and evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dagnorm.network.constants import Constant, Values, constants_in
from dagnorm.network.dag import Dag, as_real
from dagnorm.network.ops import Node, Refused, Softmax


class Runnable(Protocol):
    """An ATen operator, or an ONNX node that has no torch call."""

    @property
    def keywords(self) -> Sequence[str]:
        """The arguments that go by name. The others go by position."""

    def results(self, *args: Any, **kwargs: Any) -> Sequence[Tensor]: ...


@dataclass(frozen=True)
class Rerun:
    """A call of an operator as the model made it, and which of its results is meant."""

    operator: Runnable
    arguments: dict[str, Any]
    dtypes: dict[Node, torch.dtype]  # of the operands that depend on the input
    result: int

    def __call__(self, row: Sequence[Tensor], values: Values) -> Tensor:
        given = dict(zip(self.dtypes, row, strict=True))

        def fill_in(arg: object) -> object:
            if isinstance(arg, Node):
                return given[arg].to(self.dtypes[arg]).contiguous()
            if isinstance(arg, list):
                return [fill_in(item) for item in arg]
            return values[arg] if isinstance(arg, Constant) else arg

        named = {key: fill_in(arg) for key, arg in self.arguments.items()}
        keywords = {key: named.pop(key) for key in self.operator.keywords}
        return as_real(self.operator.results(*named.values(), **keywords)[self.result])


@dataclass(frozen=True, eq=False)
class _Computable(Refused):
    """A refused op that can compute its value, by running the model's operator row by row."""

    rerun: Rerun

    @property
    def constants(self) -> Sequence[Constant]:
        return list(constants_in(list(self.rerun.arguments.values())))

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        if any(len(x) == 0 for x in inputs):
            return inputs[0].new_zeros(0, *node.shape)
        count = max(map(len, inputs))  # an operand that ignores the input has one row
        rows = zip(*(x.expand(count, *x.shape[1:]) for x in inputs), strict=True)
        return torch.stack([self.rerun(row, values) for row in rows])


def computable(dag: Dag, reruns: Mapping[Node, Rerun]) -> Dag:
    """Give each refused node the means to compute its value. This changes the nodes."""
    for node, rerun in reruns.items():
        if isinstance(node.op, Refused) and not isinstance(node.op, Softmax):
            node.op, node.inputs = _Computable(node.op.reason, rerun), tuple(rerun.dtypes)
    return Dag(dag.inputs, dag.outputs, dtype=dag.dtype)
