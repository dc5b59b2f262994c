"""From the nodes of a network to its symbol."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dagnorm.network.dag import Dag
from dagnorm.network.ops import Node
from dagnorm.network.position_classes import Axis, PositionClasses, common
from dagnorm.network.symbol import Symbol


@dataclass(frozen=True)
class SymbolPlan:
    """A symbol, with the site of each node and of the summed outputs."""

    symbol: Symbol
    sites: dict[Node, int]
    end: int


def planned(
    dag: Dag, inputs: Sequence[PositionClasses], device: torch.device, *, total_only: bool
) -> SymbolPlan:
    """Return the symbol for inputs with these classes, which is made once for each network."""
    key = (device, total_only, *inputs)
    if key not in dag.cache:
        symbol = Symbol(device, _gain_classes(dag) if total_only else {})
        sites = dict(zip(dag.inputs, map(symbol.source, inputs), strict=True))
        for node in dag.nodes:
            if node not in sites:
                sites[node] = node.op.carry(node, symbol, [sites[n] for n in node.inputs])
        dag.cache[key] = SymbolPlan(
            symbol, sites, symbol.total([sites[node] for node in dag.outputs])
        )
    return dag.cache[key]


def _gain_classes(dag: Dag) -> dict[Node, PositionClasses]:
    """Return the classes of equal gain of the last nodes, back to where all positions differ."""
    found = {}
    pending = {node: [tuple(map(Axis.flat, node.shape))] for node in dag.outputs}
    unknown: set[Node] = set()
    for node in reversed(dag.nodes):
        back = None
        if (asked := pending.pop(node, None)) and node not in unknown:
            axes = tuple(map(common, zip(*asked, strict=True), node.shape))
            # A lone axis of channels may still come from a global pool.
            if any(a.count < a.size for a in axes) or node.size == max(node.shape, default=1):
                found[node], back = axes, node.op.carry_back(node, axes)
        if back is None:
            unknown.update(node.inputs)
        else:
            for source, axes in zip(node.inputs, back, strict=True):
                pending.setdefault(source, []).append(axes)
        if not pending:
            break
    return found
