"""The structure of an ONNX graph: its names, and the order in which its nodes can run."""

import itertools
from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from onnx import GraphProto, NodeProto


class InvalidFile(Exception):
    """Something in a file that the ONNX specification does not allow."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidFile(fault)


def domain_of(name: str) -> str:
    """Return a domain's name. The default domain has two, and this gives the empty one."""
    return "" if name == "ai.onnx" else name


def operator_name(node: NodeProto) -> str:
    """Return ``Relu`` for an operator of the default domain, and else ``ai.onnx.ml.Scaler``."""
    return f"{domain_of(node.domain)}.{node.op_type}".removeprefix(".")


def node_name(node: NodeProto) -> str:
    """Return the name by which a user finds a node: its own, or else its first output's."""
    return str(node.name or next(iter(node.output), ""))


class ScheduledNode(NamedTuple):
    node: NodeProto
    last_reads: set[str]
    """The results that no later node needs, so that their memory can be freed."""


def schedule(graph: GraphProto, outputs: Collection[str]) -> list[ScheduledNode]:
    """Return the nodes that the outputs depend on, in an order in which they can run."""
    nodes = list(graph.node)
    results = [list(filter(None, node.output)) for node in nodes]
    reads = [set(_names_read(node)) for node in nodes]
    inputs = {info.name for info in graph.input}
    producer: dict[str, int] = {}
    for index, names in enumerate(results):
        for name in names:
            require(name not in producer and name not in inputs, f"{name!r} is defined twice")
            producer[name] = index

    sources = [sorted(producer[name] for name in names if name in producer) for names in reads]
    needed = set(outputs)
    backward = []
    for index in reversed(_topological_order(sources)):
        if not needed.isdisjoint(results[index]):
            last_reads = {name for name in reads[index] - needed if name in producer}
            backward.append(ScheduledNode(nodes[index], last_reads))
            needed |= reads[index]
    return backward[::-1]


def _topological_order(sources: list[list[int]]) -> list[int]:
    """Put each index after its sources. An order that already does so is kept."""
    if all(source < index for index, before in enumerate(sources) for source in before):
        return list(range(len(sources)))
    try:
        return list(TopologicalSorter(dict(enumerate(sources))).static_order())
    except CycleError:
        raise InvalidFile("its nodes form a cycle") from None


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the branches of an If, or the body of a loop."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _names_defined(graph: GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output if name}
    names.update(info.name for info in graph.input)
    names.update(proto.name for proto in graph.initializer)
    return names


def _names_read(node: NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and what its subgraphs read from outside them."""
    yield from node.input
    for body in _subgraphs(node):
        read = {name for inner in body.node for name in _names_read(inner)}
        read.update(info.name for info in body.output)
        yield from read - _names_defined(body)


def make_names_unique(graph: GraphProto, outer: dict[str, str], taken: set[str]) -> None:
    """Rename what a subgraph defines if the name is taken, as each has a scope of its own.

    ``outer`` holds the renamings of the enclosing graphs.
    """
    own = _names_defined(graph)
    renamed = {old: new for old, new in outer.items() if old not in own}
    for name in sorted(own & taken):
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        renamed[name] = next(new for new in numbered if new not in taken and new not in own)
    taken.update(own, renamed.values())
    if renamed:
        for part in (*graph.input, *graph.initializer, *graph.output):
            part.name = renamed.get(part.name, part.name)
        for node in graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
    for node in graph.node:
        for body in _subgraphs(node):
            make_names_unique(body, renamed, taken)
