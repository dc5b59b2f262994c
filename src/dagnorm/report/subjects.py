"""Converting any kind of network to a `Graph` that can be drawn, and naming its parts."""

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.errors import DagnormError
from dagnorm.graph import Graph
from dagnorm.graph.paths import steps_to_end
from dagnorm.measure.subject import Subject, as_network

MOST_NEURONS, MOST_EDGES = 300, 5000
_NODES_PER_NEURON = 3  # An expansion gives a product, its bias and its scale a node each.


def small_graph(subject: Subject, example: object = None) -> Graph:
    """Return the subject as a `Graph`, or raise if it is too large to draw neuron by neuron."""
    graph = as_network(subject, example)
    if not isinstance(graph, Graph):
        from dagnorm.architectures.neurons import neuron_graph
        from dagnorm.network.core import current_dag

        neurons = sum(node.size for node in current_dag(graph).nodes if not node.op.copies)
        if neurons > _NODES_PER_NEURON * MOST_NEURONS:
            raise _too_large_error()
        graph = neuron_graph(graph)
    if len(graph.nodes) > MOST_NEURONS or len(graph.source) > MOST_EDGES:
        raise _too_large_error()
    return graph


def title_for(title: str, subject: Subject) -> str:
    """Return the title, with a note if the subject is an opened network and not the model."""
    return f"{title} (opened network)" if getattr(subject, "opened", None) else title


def node_columns(graph: Graph) -> NDArray[np.int64]:
    """Return each node's column: 0 for the inputs, and else as far right as its edges allow."""
    remaining = steps_to_end(graph.arrays)
    column = remaining.max() - remaining
    column[graph.arrays.edges.starts] = 0
    return column


def node_names(graph: Graph) -> list[str]:
    """Return a label for each node. Nodes that are merely numbered get x1, y1, 1 or no label."""
    if list(graph.nodes) != list(range(len(graph.nodes))):
        return list(map(str, graph.nodes))
    names = [""] * len(graph.nodes)
    for letter, nodes in (("y", graph.outputs), ("x", graph.inputs)):
        for number, position in enumerate(graph.positions(nodes), 1):
            names[position] = f"{letter}{number}" if len(nodes) > 1 else letter
    if graph.constant is not None:
        names[graph.arrays.edges.constant[0]] = "1"
    return names


def _too_large_error() -> DagnormError:
    return DagnormError(
        f"This network is too large to draw neuron by neuron: the limit is {MOST_NEURONS} neurons "
        f"and {MOST_EDGES:,} edges. plots.adjacency and plots.layer_masses take any size."
    )
