"""Saliency: how much of the norm passes through each weight."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dagnorm.errors import DagnormError
from dagnorm.graph import Graph, symbol
from dagnorm.measure.subject import Subject, as_network, dag_inputs, graph_inputs, is_single
from dagnorm.network import attribution
from dagnorm.network.core import current_dag
from dagnorm.network.rule import Rule
from dagnorm.ranges import Range


def saliency(
    subject: Subject,
    example: Any = None,
    *,
    base: float = 1,
    dtype: torch.dtype = torch.float64,
    x_range: Range = None,
) -> dict[str, Tensor]:
    """Return ``abs(w) · ∂P/∂abs(w) / P`` for each parameter, by name and in its shape.

    That is the share of the norm P whose paths use the weight, so a layer that every path
    crosses once sums to 1, and rescaling a neuron changes nothing. Batch norm's ``weight`` and
    ``bias`` get the shares of its scale and bias edges. A graph has one entry, ``"weight"``, over
    its trainable edges.
    """
    rule, single, network = Rule("norm", base), is_single(dtype), as_network(subject, example)
    if isinstance(network, Graph):
        inputs = graph_inputs(network, x_range)
        norm = symbol.masses(network, base=base, inputs=inputs).sum()
        if not norm:
            raise DagnormError(attribution.NO_SHARES)
        masses = symbol.edge_masses(network, base=base, inputs=inputs)[network.trainable]
        return {"weight": torch.tensor(np.asarray(masses * (1 / norm)), dtype=dtype)}

    dag = current_dag(network)
    found = attribution.shares(dag, rule, dag_inputs(dag, x_range), single=single)
    named = {str(leaf.name): share.to(dtype) for leaf, share in found.items()}
    if network.model is None:
        return dict(reversed(named.items()))
    device = next((share.device for share in named.values()), "cpu")  # MPS has no float64
    return {
        name: named[name]
        if name in named
        else torch.zeros(parameter.shape, dtype=dtype, device=device)
        for name, parameter in network.model.named_parameters()
    }
