"""A `Graph` as a PyTorch module whose parameter is the trainable edges."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm.errors import DagnormError
from dagnorm.graph import evaluate, symbol
from dagnorm.graph.core import Graph
from dagnorm.graph.edges import real_array
from dagnorm.graph.first_order import first_order
from dagnorm.magnitude import Magnitude


class GraphModule(nn.Module):
    """What `Graph.as_module` returns. ``weight`` holds the trainable edges, in the graph's order.

    The sweeps run on the CPU in float64. Results take the input's device and type.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph.with_weights(graph.weight[graph.trainable])
        self.weight = nn.Parameter(torch.from_numpy(graph.weight[graph.trainable]))

    def forward(self, X: Tensor) -> Tensor:
        return _Evaluation.apply(X, self.weight, self._graph)

    def to_graph(self) -> Graph:
        """Return a new graph with the weights as they are now."""
        return self._graph.with_weights(self._weight())

    def path_norm(self, base: float = 3, *, log: bool = False) -> Tensor:
        """Return the path norm at ``base``, or its natural logarithm, with its gradient."""
        return _PathNorm.apply(self._weight(), self._graph, base, log)

    def thresholds(self, base: float = 3, *, log: bool = False) -> Tensor:
        """Return the derivative of `path_norm` by each ``abs(weight)``, in float64 on the CPU."""
        graph = self.to_graph()
        slopes = symbol.edge_slopes(graph, base=base)[graph.trainable]
        if log and (norm := symbol.masses(graph, base=base).sum()):
            slopes *= 1 / norm
        return torch.from_numpy(np.asarray(slopes))

    def extra_repr(self) -> str:
        return repr(self._graph)

    def _weight(self) -> Tensor:
        if "weight_mask" in self._buffers:  # a pruned module refreshes `weight` only in a call
            return self.get_parameter("weight_orig") * self.get_buffer("weight_mask")
        return self.weight


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, X: Tensor, weight: Tensor, graph: Graph) -> Tensor:
        ctx.graph = graph.with_weights(weight)
        ctx.save_for_backward(X, weight)
        dtype = X.dtype if X.is_floating_point() else weight.dtype
        return torch.from_numpy(ctx.graph(X)).to(X.device, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (X, weight), graph = ctx.saved_tensors, ctx.graph
        rows = (
            real_array("X", tensor.reshape(math.prod(X.shape[:-1]), tensor.shape[-1]))
            for tensor in (X, upstream)
        )
        by_input, by_edge = evaluate.gradients(graph, *rows)
        by_weight = torch.from_numpy(by_edge[graph.trainable]).to(weight)
        return torch.from_numpy(by_input).reshape(X.shape).to(upstream), by_weight, None


class _PathNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, graph: Graph, base: float, log: bool) -> Tensor:
        ctx.graph, ctx.base = graph.with_weights(weight), base
        ctx.save_for_backward(weight)
        norm = symbol.masses(ctx.graph, base=base).sum()
        if log and not norm:
            raise DagnormError("The path norm is 0, which has no logarithm. Use log=False.")
        ctx.unit = 1 / norm if log else Magnitude(1)
        return _finite(norm.log10 * math.log(10) if log else float(norm), weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (weight,), graph = ctx.saved_tensors, ctx.graph
        slopes = symbol.edge_slopes(graph, base=ctx.base)[graph.trainable] * ctx.unit
        signs = np.sign(graph.weight[graph.trainable])
        return (
            upstream * _finite(np.asarray(slopes * np.abs(signs)) * signs, weight),
            None,
            None,
            None,
        )


def _finite(values: Any, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values)).to(like.dtype).to(like.device)
    if not tensor.isfinite().all():
        raise DagnormError(
            f"The path norm or its gradient overflows {like.dtype}. Use log=True, or rescale "
            "the weights."
        )
    return tensor
