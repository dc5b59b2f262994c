"""The arguments that every measurement shares."""

from typing import Any

import numpy as np
import torch
from torch import nn

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError
from dagnorm.frontends import capture
from dagnorm.graph import Graph
from dagnorm.graph.module import GraphModule
from dagnorm.network import Network
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag, row_shape
from dagnorm.ranges import Range, read_range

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


def resolve(subject: Subject, example: Any) -> Graph | Dag:
    network = as_network(subject, example)
    return network if isinstance(network, Graph) else current_dag(network)


def graph_inputs(graph: Graph, x_range: Range) -> Floats | None:
    """Return the mass ``max(abs lo, abs hi)`` of each input, or None for the default of 1."""
    return None if x_range is None else _mass(x_range, (len(graph.inputs),))


def dag_inputs(dag: Dag, x_range: Range) -> list[Floats] | None:
    """Return the masses of each input tensor, or None for the default of 1."""
    if x_range is None:
        return None
    ranges = zip(input_ranges(dag, x_range), dag.inputs, strict=True)
    return [_mass(own, row_shape(node)) for own, node in ranges]


def input_ranges(dag: Dag, x_range: Range) -> list[Range]:
    """Return a range for each input tensor. A list of ranges gives one to each."""
    several = len(dag.inputs) > 1 and isinstance(x_range, list | tuple)
    if not (several and all(isinstance(item, list | tuple) for item in x_range)):
        return [x_range] * len(dag.inputs)
    if len(x_range) != len(dag.inputs):
        raise DagnormError(
            f"x_range must be one range, or one for each of {len(dag.inputs)} inputs."
        )
    return list(x_range)


def is_single(dtype: torch.dtype) -> bool:
    if dtype not in (torch.float32, torch.float64):
        raise DagnormError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
    return dtype == torch.float32


def _mass(x_range: Range, shape: tuple[int, ...]) -> Floats:
    low, high = read_range(x_range, shape, "x_range")
    return np.maximum(np.abs(low), np.abs(high))
