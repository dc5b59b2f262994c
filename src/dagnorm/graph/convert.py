"""To and from NetworkX, and to plain tuples."""

from collections.abc import Iterable, Iterator
from typing import Any

from dagnorm._common.errors import DagnormError, import_extra
from dagnorm.graph.edges import KINDS, EdgeTable, NodeName, named

_CHUNK = 2**16


def from_networkx(
    digraph: Any,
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
    return named(edges, inputs, outputs, constant, nodes=digraph.nodes)


def to_networkx(edges: EdgeTable) -> Any:
    networkx = import_extra("networkx", extra="networkx", feature="Graph.to_networkx")
    digraph = networkx.MultiDiGraph(**node_roles(edges))
    if len(edges.constant):
        (digraph.graph["constant"],) = digraph.graph["constant"]
    digraph.add_nodes_from(edges.nodes)
    for tail, head, weight, kind in edge_tuples(edges):
        digraph.add_edge(tail, head, weight=weight, kind=kind)
    return digraph


def node_roles(edges: EdgeTable) -> dict[str, Any]:
    roles = ["inputs", "outputs", "constant"][: 2 + len(edges.constant)]
    return {role: list(edges.names(getattr(edges, role))) for role in roles}


def edge_tuples(edges: EdgeTable) -> Iterator[tuple[NodeName, NodeName, float, str]]:
    arrays, names = (edges.source, edges.target, edges.weight, edges.kind), edges.nodes
    for start in range(0, len(edges.weight), _CHUNK):
        columns = (array[start : start + _CHUNK].tolist() for array in arrays)
        for tail, head, weight, kind in zip(*columns, strict=True):
            yield names[tail], names[head], weight, KINDS[kind]
