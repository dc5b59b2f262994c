"""A `Graph` as a PyTorch module whose parameter is the trainable edges."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitudes
from dagnorm.graph import evaluate, symbol
from dagnorm.graph.csr import SortedEdges
from dagnorm.graph.edges import real_array
from dagnorm.graph.first_order import first_order

G = TypeVar("G")


class GraphModule(nn.Module, Generic[G]):
    """A `Graph` as a PyTorch module, which `Graph.as_module` returns.

    Its one parameter, ``weight``, holds the trainable edges' weights in the graph's order. It
    computes on the CPU in float64, and returns results on the input's device and in its type.
    """

    def __init__(self, arrays: SortedEdges, as_graph: Callable[[SortedEdges], G]) -> None:
        super().__init__()
        self._arrays, self._as_graph = arrays, as_graph
        self.weight = nn.Parameter(torch.from_numpy(arrays.edges.weight[arrays.edges.trainable]))

    def forward(self, X: Tensor) -> Tensor:
        """Return the outputs ``(rows, outputs)`` for ``X`` of shape ``(rows, inputs)``."""
        return _Evaluation.apply(X, self.weight, self._arrays)

    def to_graph(self) -> G:
        """Return a new graph with the weights as they are now."""
        return self._as_graph(self._arrays.with_weights(self._weight()))

    def path_norm(self, base: float = 3, *, log: bool = False) -> Tensor:
        """Return the path norm at ``base`` as a differentiable scalar, or with ``log`` its log."""
        return _PathNorm.apply(self._weight(), self._arrays, base, log)

    def thresholds(self, base: float = 3, *, log: bool = False) -> Tensor:
        """Return the derivative of `path_norm` by each ``abs(weight)``, in float64 on the CPU."""
        slopes = _norm_derivatives(self._arrays.with_weights(self._weight()), base, log)
        return torch.from_numpy(np.asarray(slopes))

    def extra_repr(self) -> str:
        return repr(self._as_graph(self._arrays))

    def _weight(self) -> Tensor:
        if "weight_mask" in self._buffers:  # a pruned module refreshes `weight` only in a call
            return self.get_parameter("weight_orig") * self.get_buffer("weight_mask")
        return self.weight


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, X: Tensor, weight: Tensor, arrays: SortedEdges) -> Tensor:
        ctx.arrays = arrays.with_weights(weight)
        ctx.save_for_backward(X, weight)
        dtype = X.dtype if X.is_floating_point() else weight.dtype
        outputs = evaluate.values(ctx.arrays, X, arrays.edges.outputs)
        return torch.from_numpy(outputs).to(X.device, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        X, weight = ctx.saved_tensors
        rows = (
            real_array("X", tensor.reshape(math.prod(X.shape[:-1]), tensor.shape[-1]))
            for tensor in (X, upstream)
        )
        input_grad, edge_grad = evaluate.gradients(ctx.arrays, *rows)
        weight_grad = torch.from_numpy(edge_grad[ctx.arrays.edges.trainable]).to(weight)
        return torch.from_numpy(input_grad).reshape(X.shape).to(upstream), weight_grad, None


class _PathNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, arrays: SortedEdges, base: float, log: bool) -> Tensor:
        ctx.arrays, ctx.base, ctx.log = arrays.with_weights(weight), base, log
        ctx.save_for_backward(weight)
        norm = symbol.masses(ctx.arrays, base=base).sum()
        if log and not norm:
            raise DagnormError("The path norm is 0, which has no logarithm. Use log=False.")
        return _finite_tensor(norm.log10 * math.log(10) if log else float(norm), weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (weight,), edges = ctx.saved_tensors, ctx.arrays.edges
        signs = np.sign(edges.weight[edges.trainable])
        # Zero the slopes of zero weights before converting to floats, where inf · 0 is NaN.
        slopes = np.asarray(_norm_derivatives(ctx.arrays, ctx.base, ctx.log) * np.abs(signs))
        return upstream * _finite_tensor(slopes * signs, weight), None, None, None


def _norm_derivatives(arrays: SortedEdges, base: float, log: bool) -> Magnitudes:
    """Return the derivative of the norm, or of its logarithm, by each trainable ``|w|``.

    For the norm, that is the mass at the edge's tail times the gain at its head.
    """
    edges = arrays.edges
    arriving = symbol.masses(arrays, base=base, at=slice(None))
    slopes = arriving[edges.source[edges.trainable]]
    slopes *= symbol.gains(arrays, base=base, at=edges.target[edges.trainable])
    norm = arriving[edges.outputs].sum()
    return slopes * (1 / norm) if log and norm else slopes


def _finite_tensor(values: Floats | float, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values)).to(like.dtype).to(like.device)
    if not tensor.isfinite().all():
        raise DagnormError(
            f"The path norm or its gradient overflows {like.dtype}. Use log=True, or rescale "
            "the weights."
        )
    return tensor
