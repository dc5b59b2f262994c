"""To and from NetworkX and edge-list files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dagnorm.errors import DagnormError, import_extra
from dagnorm.files.disk import PathLike
from dagnorm.graph.edges import KINDS, EdgeTable, NodeName, named

if TYPE_CHECKING:
    from dagnorm.graph.core import Graph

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


def to_networkx(graph: Graph) -> Any:
    networkx = import_extra("networkx", extra="networkx", feature="Graph.to_networkx")
    digraph = networkx.MultiDiGraph(inputs=list(graph.inputs), outputs=list(graph.outputs))
    if graph.constant is not None:
        digraph.graph["constant"] = graph.constant
    digraph.add_nodes_from(graph.nodes)
    for tail, head, weight, kind in _tuples(graph):
        digraph.add_edge(tail, head, weight=weight, kind=kind)
    return digraph


def from_csv(path: PathLike, decimal: str | None, encoding: str | None) -> EdgeTable:
    from dagnorm.files.edge_list import read_edge_list

    file = read_edge_list(path, decimal=decimal, encoding=encoding)
    return named(file.edges, file.inputs, file.outputs, file.constant, file.where, file.nodes)


def to_csv(graph: Graph, path: PathLike) -> None:
    from dagnorm.files.edge_list import write_edge_list

    roles: dict[str, Sequence[NodeName]] = {"inputs": graph.inputs, "outputs": graph.outputs}
    if graph.constant is not None:
        roles["constant"] = [graph.constant]
    write_edge_list(path, graph.nodes, _tuples(graph), len(graph.weight), roles)


def _tuples(graph: Graph) -> Iterator[tuple[NodeName, NodeName, float, str]]:
    arrays, names = (graph.source, graph.target, graph.weight, graph.kind), graph.nodes
    for start in range(0, len(graph.weight), _CHUNK):
        columns = (array[start : start + _CHUNK].tolist() for array in arrays)
        for tail, head, weight, kind in zip(*columns, strict=True):
            yield names[tail], names[head], weight, KINDS[kind]
