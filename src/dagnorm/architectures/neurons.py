"""A captured network as the paper draws it, with one node for each neuron."""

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
    dag, twins = current_dag(network), dict[Node, Node]()
    for node in dag.nodes:
        op = _NewState(node.op.axis) if isinstance(node.op, Concatenate) else node.op
        twins[node] = replace(node, op=op, inputs=tuple(twins[source] for source in node.inputs))
    twin = Dag(*([twins[node] for node in ends] for ends in (dag.inputs, dag.outputs)))
    edges = expand(twin).arrays.edges.without_relays()
    return Graph(replace(edges, nodes=range(len(edges.nodes))))
