"""Ops that have no path norm. A front end keeps them in the DAG until it refuses or opens it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.network.constants import Values
from dagnorm.network.ops.base import Edges, Node, Op
from dagnorm.network.symbol import Symbol
from dagnorm.network.windows import Indices


@dataclass(frozen=True, eq=False)
class Refused(Op):
    """A placeholder that lets a front end read on. It matters only if an output depends on it."""

    reason: str

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        raise UnsupportedModelError(
            f"This network was opened at {node.call} in {node.path}, which it cannot evaluate. "
            "Run the model itself."
        )

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        raise UnsupportedModelError(self.reason)

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        raise UnsupportedModelError(self.reason)


@dataclass(frozen=True, eq=False)
class Softmax(Refused):
    """A softmax or log-softmax. At the very end of a model it is allowed: see ``final``."""

    axis: int
    log: bool

    @property
    def name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        return (torch.log_softmax if self.log else torch.softmax)(inputs[0], self.axis + 1)
