"""Laying an architecture's layers out as scalar nodes and edges."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from dagnorm.graph import FIXED, PARAM, RELU, Graph

Nodes = NDArray[np.int64]


class Wiring:
    """A graph under construction, whose nodes are numbered in the order of their creation."""

    def __init__(self, d: int, *, constant: bool) -> None:
        self._count = 0
        self._edges: list[list[NDArray[np.generic]]] = []
        self.inputs = self.nodes(d)
        self._constant = int(self.nodes(1)[0]) if constant else None

    def nodes(self, count: int) -> Nodes:
        self._count += count
        return np.arange(self._count - count, self._count)

    def linear(self, layer: nn.Module, tails: Nodes, into: Nodes | None = None) -> Nodes:
        weight, bias = _effective(layer, "weight"), _effective(layer, "bias")
        assert weight is not None
        heads = self.nodes(len(weight)) if into is None else into
        self._connect(tails, heads[:, None], weight, PARAM)
        if bias is not None:
            if self._constant is None:  # a bias was attached after the model was built
                self._constant = int(self.nodes(1)[0])
            self._connect(self._constant, heads, bias, PARAM)
        return heads

    def relu(self, tails: Nodes) -> Nodes:
        heads = self.nodes(len(tails))
        self._connect(tails, heads, 1.0, RELU)
        return heads

    def copy(self, tails: Nodes, heads: Nodes) -> None:
        self._connect(tails, heads, 1.0, FIXED)

    def graph(self, outputs: Nodes) -> Graph:
        source, target, weight, kind = map(np.concatenate, zip(*self._edges, strict=True))
        return Graph.from_arrays(
            source,
            target,
            weight,
            kind,
            inputs=self.inputs,
            outputs=outputs,
            constant=self._constant,
        )

    def _connect(self, tails: ArrayLike, heads: ArrayLike, weight: ArrayLike, kind: int) -> None:
        self._edges.append([a.ravel() for a in np.broadcast_arrays(tails, heads, weight, kind)])


def _effective(layer: nn.Module, name: str) -> NDArray[np.float64] | None:
    tensor = getattr(layer, name)
    if hasattr(layer, f"{name}_mask"):  # a pruned layer refreshes `name` only when it is called
        tensor = getattr(layer, f"{name}_orig") * getattr(layer, f"{name}_mask")
    return None if tensor is None else tensor.detach().cpu().double().numpy()
