"""From edge weights back to the model's parameters: shares of the norm, and soft thresholds."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude
from dagnorm.network.constants import Constant, ancestry, evaluate
from dagnorm.network.dag import Dag
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import NO_SHARES, Rule
from dagnorm.network.symbol import Factor, Term


def shares(
    dag: Dag, rule: Rule, inputs: Sequence[NDArray[np.float64]] | None, *, float32: bool
) -> dict[Constant, Tensor]:
    """Return ``abs(w) · ∂P/∂abs(w) / P`` for each parameter that the norm depends on.

    The share of an edge goes to the parameter entry that is, or stands for, its weight. The
    factors of a reparametrisation get theirs by the chain rule, and these can be negative.
    """
    with torch.inference_mode(False), torch.enable_grad():
        query, leaves = _differentiable_query(dag, rule, inputs, float32)
        total = query.total(keep=True)
        if not total:
            raise DagnormError(NO_SHARES)
        found: dict[Constant, Tensor] = {}
        computed = []  # weights that are no parameter's entries, each with ∂(log P)/∂w
        for term, share in query.weight_gains(trained_terms(query), 1 / total, shares=True):
            owner, credit = _credit(term.factor, share)
            if isinstance(owner, Constant) and owner in leaves:
                _accumulate(found, owner, credit)
            else:
                weight = cast(Tensor, query.factors[term])
                slope = torch.where(share == 0, 0, share / weight.detach().to(share.device))
                computed.append((weight, slope))
        for leaf, slope in _chain_rule(computed, leaves):
            _accumulate(found, leaf, (slope * leaves[leaf].detach()).to(query.device))
        return found


def _credit(owner: Factor | None, share: Tensor) -> tuple[Factor | None, Tensor]:
    """Follow a weight back through copies and masks. Return where that ends, and its share."""
    while isinstance(owner, Constant) and (owner.copies or owner.stands_for):
        share, owner = owner.pull_back(share), owner.origin
        if owner.stands_for:
            share, owner = share.reshape(owner.stands_for.shape), owner.stands_for
    return owner, share


def thresholds(dag: Dag, rule: Rule, *, log: bool) -> dict[Constant, Tensor]:
    """Return ``∂P/∂abs(w)``, or that of ``log P``, for the parameters that are edge weights.

    A parameter behind a pruning mask counts. One that shapes edges in any other way, through
    batch norm, a reparametrisation or an activation, has no soft threshold.
    """
    dtype = model_dtype(dag)
    query = MassQuery(dag, rule, float32=dtype == torch.float32, total_only=True)
    total = query.total(keep=True)
    if not log:
        check_fits(total, dtype)
    owners = _edge_parameters(dag)
    terms = [term for term in query.factors if term.factor in owners]
    scale = 1 / total if log and total else Magnitude(1)
    found: dict[Constant, Tensor] = {}
    for term, gain in query.weight_gains(terms, scale, shares=False):
        weight = cast(Constant, term.factor)
        gain, owner = weight.pull_back(cast_saturating(gain, query.values[weight])), owners[weight]
        if owner is not weight.origin:  # multiply by the mask
            gain = gain * weight.origin.run({**query.values, owner: torch.ones_like(gain)}).abs()
        _accumulate(found, owner, gain)
    return {leaf: cast_saturating(gain, query.values[leaf]) for leaf, gain in found.items()}


def _edge_parameters(dag: Dag) -> dict[Constant, Constant]:
    """Return the parameter behind each edge weight, if it acts on the network in no other way."""
    owners = {weight: _owner(weight) for weight in dag.weights}
    in_activations = [c for node in dag.nodes if node.op.nonlinear for c in node.op.constants]
    computed = [weight for weight, owner in owners.items() if owner is None]
    indirect = set(ancestry([*in_activations, *computed]))
    return {weight: owner for weight, owner in owners.items() if owner and owner not in indirect}


def _owner(weight: Constant) -> Constant | None:
    """Return the parameter whose entries these are, each times a fixed number at most."""
    origin = weight.origin
    leaf = origin.stands_for if origin.function is torch.ops.aten.mul.Tensor else origin
    return leaf if leaf and leaf.trainable and not leaf.inputs else None


def model_dtype(dag: Dag) -> torch.dtype:
    """Return float64 for a model that has such a tensor, and otherwise float32."""
    double = any(c.function().dtype == torch.float64 for c in dag.program if c.name)
    return torch.float64 if double else torch.float32


def check_fits(norm: Magnitude, dtype: torch.dtype) -> None:
    """Raise if a norm is too large for a tensor of ``dtype``."""
    if norm > torch.finfo(dtype).max:
        raise DagnormError(
            f"The path norm is {norm}, which overflows {dtype}. Pass log=True to penalise its "
            "logarithm instead."
        )


def cast_saturating(gain: Tensor, like: Tensor) -> Tensor:
    """Cast a fresh tensor of gains, with the largest finite number in place of an overflow."""
    most = torch.finfo(like.dtype).max
    return gain.to(like).clamp_(-most, most)


def _differentiable_query(
    dag: Dag,
    rule: Rule,
    inputs: Sequence[NDArray[np.float64]] | None,
    float32: bool,
) -> tuple[MassQuery, dict[Constant, Tensor]]:
    """Run the recipes on stand-ins for the parameters, so that the model's graph is not touched."""
    leaves: dict[Constant, Tensor] = {}

    def stand_in(constant: Constant, tensor: Tensor) -> Tensor:
        tensor = tensor.clone() if tensor.is_inference() else tensor.detach()
        if constant.trainable and tensor.is_floating_point():
            leaves[constant] = tensor.requires_grad_()
        return tensor

    values = evaluate(dag.program, stand_in)
    query = MassQuery(dag, rule, inputs=inputs, values=values, float32=float32, total_only=True)
    return query, leaves


def trained_terms(query: MassQuery) -> list[Term]:
    """Return the terms whose weights autograd follows."""
    factors = query.factors.items()
    return [term for term, factor in factors if isinstance(factor, Tensor) and factor.requires_grad]


def _chain_rule(
    pairs: Sequence[tuple[Tensor, Tensor]], leaves: dict[Constant, Tensor]
) -> list[tuple[Constant, Tensor]]:
    """Carry derivatives in computed edge weights back to the parameters."""
    if not pairs or not leaves:
        return []
    factors, slopes = [f for f, _ in pairs], [cast_saturating(slope, f) for f, slope in pairs]
    grads = torch.autograd.grad(factors, list(leaves.values()), slopes, allow_unused=True)
    return [(c, g.nan_to_num()) for c, g in zip(leaves, grads, strict=True) if g is not None]


def _accumulate(found: dict[Constant, Tensor], constant: Constant, part: Tensor) -> None:
    found[constant] = found[constant] + part if constant in found else part
