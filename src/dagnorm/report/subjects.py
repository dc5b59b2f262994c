"""Getting from any kind of network to the `Graph` that a picture shows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.architectures import Architecture
from dagnorm.errors import DagnormError
from dagnorm.graph import FIXED, Graph
from dagnorm.graph.paths import steps_to_end
from dagnorm.measure.subject import Subject, as_network
from dagnorm.network import Network
from dagnorm.network.core import current_dag

MOST_NEURONS, MOST_EDGES = 300, 5000
_NODES_PER_NEURON = 3  # An expansion gives a product, its bias and its scale a node each.


def graph_or_network(subject: Subject, example: Any) -> Graph | Network:
    if isinstance(subject, Architecture):
        return subject.to_graph()
    return as_network(subject, example)


def small_graph(subject: Graph | Network) -> Graph:
    """Return a graph that can be drawn neuron by neuron, or say why there is none."""
    if isinstance(subject, Network):
        neurons = sum(node.size for node in current_dag(subject).nodes if not node.op.copies)
        if neurons > _NODES_PER_NEURON * MOST_NEURONS:
            raise _too_large()
        subject = _without_relays(subject.expand())
    if len(subject.nodes) > MOST_NEURONS or len(subject.source) > MOST_EDGES:
        raise _too_large()
    return subject


def columns(graph: Graph) -> NDArray[np.int64]:
    """Number the layers: inputs first, and each other node as late as its edges allow."""
    remaining = steps_to_end(graph)
    column = remaining.max() - remaining
    column[starts(graph)] = 0
    return column


def starts(graph: Graph) -> NDArray[np.int32]:
    """Return the positions of the inputs, and then that of the constant if there is one."""
    return graph.positions([*graph.inputs, *[graph.constant] * (graph.constant is not None)])


def node_names(graph: Graph) -> list[str]:
    """Return the nodes' own names. Where those only count them, name the inputs and outputs."""
    if list(graph.nodes) != list(range(len(graph.nodes))):
        return list(map(str, graph.nodes))
    names = [""] * len(graph.nodes)
    for letter, nodes in (("y", graph.outputs), ("x", graph.inputs)):
        for number, position in enumerate(graph.positions(nodes), 1):
            names[position] = f"{letter}{number}" if len(nodes) > 1 else letter
    if graph.constant is not None:
        names[starts(graph)[-1]] = "1"
    return names


def _too_large() -> DagnormError:
    return DagnormError(
        f"This network is too large to draw neuron by neuron: the limit is {MOST_NEURONS} neurons "
        f"and {MOST_EDGES:,} edges. plots.adjacency and plots.layer_masses take any size."
    )


def _without_relays(graph: Graph) -> Graph:
    """Merge each hidden node whose only use is to be added to another, which changes no path."""
    ends = np.append(starts(graph), graph.positions(graph.outputs))
    uses = np.bincount(graph.source, minlength=len(graph.nodes))
    relays = (graph.kind == FIXED) & (graph.weight == 1) & (uses[graph.source] == 1)
    relays &= ~np.isin(graph.source, ends)
    home = np.arange(len(graph.nodes))
    home[graph.source[relays]] = graph.target[relays]
    while (home != home[home]).any():
        home = home[home]
    home = np.unique(home, return_inverse=True)[1]
    return Graph.from_arrays(
        home[graph.source[~relays]],
        home[graph.target[~relays]],
        graph.weight[~relays],
        graph.kind[~relays],
        inputs=home[graph.positions(graph.inputs)],
        outputs=home[graph.positions(graph.outputs)],
        constant=None if graph.constant is None else int(home[starts(graph)[-1]]),
    )
