"""Converting a captured `Network` to a `Graph` with one node for each of the paper's neurons."""

from dataclasses import replace

from dagnorm.graph import Graph
from dagnorm.network import Network
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag
from dagnorm.network.expand import expand
from dagnorm.network.ops import Concatenate, Node


class _NewState(Concatenate):
    """A concatenation with neurons of its own, as each state of a DenseNet has in Example 4."""

    copies = False


def neuron_graph(network: Network) -> Graph:
    """Expand a network, and merge each product with the sums that follow it."""
    dag = current_dag(network)
    new_node: dict[Node, Node] = {}
    for node in dag.nodes:
        op = _NewState(node.op.axis) if isinstance(node.op, Concatenate) else node.op
        inputs = tuple(new_node[source] for source in node.inputs)
        new_node[node] = replace(node, op=op, inputs=inputs)
    new_dag = Dag([new_node[node] for node in dag.inputs], [new_node[node] for node in dag.outputs])
    edges = expand(new_dag).arrays.edges.without_relays()
    return Graph(replace(edges, nodes=range(len(edges.nodes))))
