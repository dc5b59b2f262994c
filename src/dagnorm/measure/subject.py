"""From what a user passes to the protocol: the one place that tells the kinds of network apart."""

from typing import Any

import torch
from torch import nn

from dagnorm.errors import DagnormError
from dagnorm.frontends import capture
from dagnorm.graph import Graph
from dagnorm.graph.module import GraphModule
from dagnorm.measure.neuron_level import NeuronLevel
from dagnorm.measure.protocol import Measurable
from dagnorm.measure.tensor_level import TensorLevel
from dagnorm.network import Network
from dagnorm.ranges import Range

Subject = Graph | Network | nn.Module


def as_network(subject: Subject, example: Any) -> Graph | Network:
    """Return what is to be measured at its own level, capturing a module if need be."""
    if isinstance(subject, GraphModule):
        return subject.to_graph()
    if isinstance(subject, Graph | Network):
        if example is not None:
            raise DagnormError(
                f"A {type(subject).__name__} knows its inputs, so leave the example out, and "
                "pass the other arguments by name."
            )
        return subject
    if not isinstance(subject, nn.Module):
        raise DagnormError(
            f"Only a Graph, Network or nn.Module can be measured, not {type(subject).__name__}."
        )
    return capture(subject, example)


def measurable(subject: Subject, example: Any = None, x_range: Range = None) -> Measurable:
    network = as_network(subject, example)
    if isinstance(network, Network):
        return TensorLevel(network, x_range)
    return NeuronLevel(network, x_range, subject if isinstance(subject, GraphModule) else None)


def is_single(dtype: torch.dtype) -> bool:
    if dtype not in (torch.float32, torch.float64):
        raise DagnormError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
    return dtype == torch.float32
