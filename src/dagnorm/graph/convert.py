"""Converting a graph's edges to and from NetworkX, and to plain tuples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from dagnorm._common.errors import DagnormError, import_extra
from dagnorm.graph.edges import KINDS, EdgeTable, NodeName, from_named_edges

if TYPE_CHECKING:
    from networkx import DiGraph, MultiDiGraph

_EDGES_AT_ONCE = 2**16


def from_networkx(
    digraph: DiGraph,
    inputs: Iterable[NodeName] | None,
    outputs: Iterable[NodeName] | None,
    constant: NodeName | None,
) -> EdgeTable:
    if not (hasattr(digraph, "is_directed") and digraph.is_directed()):
        raise DagnormError("from_networkx needs directed edges. Pass a DiGraph or a MultiDiGraph.")
    inputs = digraph.graph.get("inputs") if inputs is None else inputs
    outputs = digraph.graph.get("outputs") if outputs is None else outputs
    constant = digraph.graph.get("constant") if constant is None else constant
    if inputs is None or outputs is None:
        raise DagnormError(
            "The NetworkX graph does not say which nodes are its inputs and outputs. "
            "Pass inputs=[...] and outputs=[...]."
        )
    edges = (
        (tail, head, data.get("weight", 1.0), data.get("kind", "param"))
        for tail, head, data in digraph.edges(data=True)
    )
    return from_named_edges(edges, inputs, outputs, constant, nodes=digraph.nodes)


def to_networkx(edges: EdgeTable) -> MultiDiGraph:
    networkx = import_extra("networkx", extra="networkx", feature="Graph.to_networkx")
    digraph = networkx.MultiDiGraph(**node_roles(edges))
    if len(edges.constant):
        digraph.graph["constant"] = edges.nodes[edges.constant[0]]  # one name, not a list
    digraph.add_nodes_from(edges.nodes)
    for tail, head, weight, kind in edge_tuples(edges):
        digraph.add_edge(tail, head, weight=weight, kind=kind)
    return digraph


def node_roles(edges: EdgeTable) -> dict[str, list[NodeName]]:
    """Return the names of the inputs, the outputs and, if there is one, the constant."""
    roles = {"inputs": edges.inputs, "outputs": edges.outputs}
    if len(edges.constant):
        roles["constant"] = edges.constant
    return {role: list(edges.names(positions)) for role, positions in roles.items()}


def edge_tuples(edges: EdgeTable) -> Iterator[tuple[NodeName, NodeName, float, str]]:
    """Yield ``(source, target, weight, kind)`` for each edge, with names for nodes and kinds."""
    arrays, names = (edges.source, edges.target, edges.weight, edges.kind), edges.nodes
    for start in range(0, len(edges.weight), _EDGES_AT_ONCE):
        columns = (array[start : start + _EDGES_AT_ONCE].tolist() for array in arrays)
        for tail, head, weight, kind in zip(*columns, strict=True):
            yield names[tail], names[head], weight, KINDS[kind]
