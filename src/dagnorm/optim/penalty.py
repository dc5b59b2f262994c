"""The path norm as a term of a training loss."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude
from dagnorm.frontends import capture
from dagnorm.graph import symbol
from dagnorm.graph.first_order import first_order
from dagnorm.graph.module import GraphModule
from dagnorm.network import Network, attribution
from dagnorm.network.batch_norms import scale_of
from dagnorm.network.constants import Constant, ancestry, evaluate
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Affine, Convolution, Linear
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.network.symbol import Term

# A sweep branches on values, so a compiled training step must call it as it is. The private form,
# which torch's own optimisers use, only saves the import of the compiler.
_never_compiled = getattr(torch, "_disable_dynamo", torch.compiler.disable)


class PathPenalty:
    """``penalty()`` is the model's path norm at ``base``, as a differentiable scalar.

    With ``log=True`` it is the norm's natural logarithm, which suits deep models: their norm
    overflows. The model is captured once and read live, on its own device. Batch norm counts with
    its running statistics, which are left alone, and autocast makes no difference.

    ``model`` may be a `Network` from `capture`, also an opened one. The penalty has a gradient,
    and refuses to give a second derivative.
    """

    def __init__(
        self, model: nn.Module | Network, example: Any = None, base: float = 3, log: bool = False
    ) -> None:
        self.base, self.log = base, log
        Rule("norm", base)  # a bad base is refused before the capture
        self._network = (
            None if isinstance(model, GraphModule) else _trainable_network(model, example)
        )
        self.model: Any = model.model if isinstance(model, Network) else model

    @_never_compiled
    def __call__(self) -> Tensor:
        if self._network is None:
            assert isinstance(self.model, GraphModule)
            return self.model.path_norm(self.base, log=self.log)
        dag = current_dag(self._network)
        values = evaluate(dag.program, _copy_if_buffer)
        dtype = attribution.model_dtype(dag)
        query = MassQuery(
            dag,
            Rule("norm", self.base),
            values=values,
            float32=dtype == torch.float32,
            total_only=True,
        )
        terms = attribution.trained_terms(query)
        factors = [query.factors[term] for term in terms]
        return _PathNormFunction.apply(query, terms, dtype, self.log, *factors)

    @_never_compiled
    def thresholds(self) -> dict[nn.Parameter, Tensor]:
        """Return ``∂penalty/∂abs(w)`` for each edge weight: its soft threshold in a proximal step.

        It is exact for a layer that no path uses twice, and a linearisation otherwise. Parameters
        that only shape edges, such as batch norm's, are left out.
        """
        if self._network is None:
            assert isinstance(self.model, GraphModule)
            (parameter,) = self.model.parameters()
            slopes = self.model.thresholds(self.base, log=self.log)
            return {parameter: attribution.cast_saturating(slopes, parameter)}
        found = attribution.thresholds(
            current_dag(self._network), Rule("norm", self.base), log=self.log
        )
        return {leaf.function(): threshold for leaf, threshold in found.items()}

    def __repr__(self) -> str:
        return f"PathPenalty({type(self.model).__name__}, base={self.base}, log={self.log})"


@_never_compiled
def input_mass(penalty: PathPenalty) -> Magnitude:
    """Return the mass of the paths from the inputs, which is 0 if the model ignores them all."""
    if penalty._network is None:
        return symbol.masses(penalty.model.to_graph().arrays, base=1, constant=0).sum()
    dag = current_dag(penalty._network)
    if dag.opened and not _is_connected(dag.whole):  # mass from cuts would hide that break
        return Magnitude()
    float32 = attribution.model_dtype(dag) == torch.float32
    return MassQuery(dag, Rule("lipschitz"), float32=float32, total_only=True).total()


@_never_compiled
def weights_before_batch_norm(penalty: PathPenalty) -> set[Tensor]:
    """Return the weights of the layers that batch norm follows."""
    if penalty._network is None:
        return set()
    found: set[Tensor] = set()
    for node in current_dag(penalty._network).nodes:
        if any(constant.function is scale_of for constant in node.op.constants):
            while isinstance(node.op, Affine) and len(node.inputs) == 1:  # past the layer's bias
                (node,) = node.inputs
            if isinstance(node.op, Linear | Convolution):
                found.update(c.function() for c in ancestry([node.op.weight]) if c.name)
    return {weight for weight in found if weight.ndim > 1}


def _copy_if_buffer(constant: Constant, tensor: Tensor) -> Tensor:
    """Copy a buffer, since autograd may keep it and the next forward pass overwrites it."""
    return tensor.clone() if constant.name and not constant.trainable else tensor


def _is_connected(dag: Dag) -> bool:
    """Whether the outputs can be reached without crossing a layer whose weights are all 0."""
    values, reached = dag.values(), set(dag.inputs)
    for node in dag.nodes:
        empty = isinstance(node.op, Linear | Convolution) and not values[node.op.weight].any()
        if not empty and not reached.isdisjoint(node.inputs):
            reached.add(node)
    return not reached.isdisjoint(dag.outputs)


class _PathNormFunction(torch.autograd.Function):
    """The forward sweep, with the backward sweep as its gradient. Neither can overflow inside."""

    @staticmethod
    def forward(
        ctx: Any,
        query: MassQuery,
        terms: list[Term],
        dtype: torch.dtype,
        log: bool,
        *factors: Tensor,
    ) -> Tensor:
        norm = query.total(keep=bool(terms))
        if log and not norm:
            raise DagnormError("The path norm is 0, which has no logarithm. Use log=False.")
        if not log:
            attribution.check_fits(norm, dtype)
        ctx.query, ctx.terms = query, terms
        ctx.scale = 1 / norm if log else Magnitude(1)
        ctx.save_for_backward(*factors)
        value = norm.log10 * math.log(10) if log else float(norm)
        device = factors[0].device if factors else query.device
        return torch.tensor(value, dtype=dtype, device=device)

    @staticmethod
    @_never_compiled
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factors = dict(zip(ctx.terms, ctx.saved_tensors, strict=True))
        amount = upstream.item()
        if math.isfinite(amount):
            size, sign = abs(amount), math.copysign(1, amount)
        else:  # a gradient scaler looks for infinities in the gradients, so pass them on
            size, sign = 1, amount
        gradients = {}
        for term, gain in ctx.query.weight_gains(ctx.terms, ctx.scale * size, shares=False):
            gradient = _signed_gradient(term, gain, factors[term])
            gradients[term] = gradient if sign == 1 else gradient.mul_(sign)
        return (None, None, None, None, *(gradients[term] for term in ctx.terms))


def _trainable_network(model: nn.Module | Network, example: Any) -> Network:
    if not isinstance(model, Network):
        return capture(model, example)
    if model.model is None:
        raise DagnormError(
            "A network that was read from a file has no parameters to train. Pass the PyTorch "
            "model, or measure this one with weighted_path_norm."
        )
    if example is not None:
        raise DagnormError("A Network knows its inputs, so leave the example out.")
    return model


def _signed_gradient(term: Term, gain: Tensor, weight: Tensor) -> Tensor:
    """Turn a fresh tensor of gains into the gradient, which saturates where it would overflow."""
    # The sweep works in float32 only where it knows that nothing overflows.
    if gain.dtype == weight.dtype == torch.float32 and gain.device == weight.device:
        return term.map.multiply_by_weights(gain, weight, torch.sign)
    gain.clamp_(max=min(torch.finfo(gain.dtype).max, torch.finfo(weight.dtype).max))
    # Take the signs first if the cast to the gain's dtype could round a weight to 0.
    signs = weight.sign() if weight.itemsize > gain.itemsize else weight
    return term.map.multiply_by_weights(gain, signs.to(gain.device), torch.sign).to(weight)
