"""An adjacency matrix as a bounded number of coloured cells."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from numpy.typing import NDArray

from dagnorm.document import counted
from dagnorm.graph import FIXED, PARAM, RELU, Graph
from dagnorm.network.constants import Constant
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Activation, Affine, Node
from dagnorm.report.canvas import KIND_COLOURS, stages
from dagnorm.report.subjects import MOST_NEURONS, columns, node_names

_POOLED_CELLS, _NAMED, _RULED, _OPENING = 160, 40, 64, 14
_EDGES_AT_ONCE = 2**22

Links = dict[tuple[int, int], tuple[int, bool]]
"""For (to, from), the kind of the edges and whether they only join entries in the same place."""


@dataclass(frozen=True)
class Blocks:
    """``lines`` and the places of ``labels`` count cells. ``opening`` enlarges the first corner."""

    title: str
    image: NDArray[np.float64]
    lines: list[float]
    labels: list[tuple[float, str]]
    remark: str
    opening: "Blocks | None" = None


def graph_blocks(graph: Graph) -> Blocks:
    """Sort the nodes by layer, and give each a cell or, in a large graph, a share of one."""
    layer, count = np.unique(columns(graph), return_inverse=True)[1], len(graph.nodes)
    order = np.argsort(layer, kind="stable")
    sizes, small = np.bincount(layer), count <= MOST_NEURONS
    ruled = len(sizes) <= _RULED
    if not ruled:
        sizes = np.array([count])
    # Widths go by the square root, so that ten outputs stay in sight beside 100,000 inputs.
    shares = np.ceil(_POOLED_CELLS * np.sqrt(sizes) / np.sqrt(sizes).sum()).astype(int)
    widths = sizes if small else np.minimum(shares, sizes)
    edges = np.append(0, np.cumsum(widths))
    cell = np.empty(count, np.int64)
    cell[order] = np.concatenate(
        [at + np.arange(n) * w // n for at, n, w in zip(edges, sizes, widths, strict=False)]
    )

    if count <= _NAMED and all(names := node_names(graph)):
        labels = [(at + 0.5, names[node]) for at, node in enumerate(order.tolist())]
    elif ruled:
        labels = [((a + b) / 2, f"{n:,}") for (a, b), n in zip(pairwise(edges), sizes, strict=True)]
    else:
        labels = [(edges[-1] * share, f"{count * share:,.0f}") for share in np.linspace(0, 1, 5)]
    remark = "Darker cells hold more weight."
    remark += " Labels count each layer's neurons." * (ruled and len(labels) == len(sizes) < count)
    remark += " Neighbours share a cell." * (not small)
    title = f"Adjacency matrix of {counted(count, 'neuron')} and {counted(len(graph.kind), 'edge')}"
    return Blocks(title, _image(_pooled(graph, cell, edges[-1])), list(edges[1:-1]), labels, remark)


def _pooled(graph: Graph, cell: NDArray[np.int64], cells: int) -> NDArray[np.float64]:
    """Return for each kind and cell the summed size of its weights, or NaN if it has no edge."""
    sums, counts = np.zeros((2, 3 * cells * cells))
    unit = max(graph.weight.max(initial=0), -graph.weight.min(initial=0)) or 1
    for start in range(0, len(graph.kind), _EDGES_AT_ONCE):
        part = slice(start, start + _EDGES_AT_ONCE)
        rows = graph.kind[part].astype(np.int64) * cells + cell[graph.target[part]]
        places = rows * cells + cell[graph.source[part]]
        sums += np.bincount(places, np.abs(graph.weight[part]) / unit, len(sums))
        counts += np.bincount(places, minlength=len(sums))
    return np.where(counts > 0, sums, np.nan).reshape(3, cells, cells)


def _image(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Colour each cell by the kind that has most weight there. Weights of 0 leave a trace."""
    shades = np.zeros(weights.shape)
    for own, shade in zip(weights, shades, strict=True):
        shade[own == 0] = 0.07
        if (heavy := own > 0).any():
            typical = np.quantile(own[heavy], 0.9, method="lower")
            shade[heavy] = 0.25 + 0.75 * np.minimum(own[heavy], typical) / typical
    kind = np.nan_to_num(weights, nan=-1).argmax(axis=0)
    colours = np.array([to_rgb(colour) for colour in KIND_COLOURS])[kind]
    return 1 - np.take_along_axis(shades, kind[None], 0)[0, ..., None] * (1 - colours)


def layer_blocks(dag: Dag) -> Blocks:
    """Give each operator that does arithmetic a row and a column of blocks."""
    names, links = _links(dag)
    title = f"Adjacency matrix of {counted(len(names), 'layer')}, block by block"
    whole = _as_blocks(title, names, links)
    if len(names) <= _NAMED:
        return whole
    early = {pair: link for pair, link in links.items() if pair[0] < _OPENING}
    opening = _as_blocks(f"The first {_OPENING} layers", names[:_OPENING], early)
    return replace(whole, opening=opening)


def _as_blocks(title: str, names: list[str], links: Links) -> Blocks:
    named = len(names) <= _NAMED
    side = 7 if named else min(1, _POOLED_CELLS * 1.5 / len(names))  # the cells of a block
    weights = np.full((3, *[int(np.ceil(side * len(names)))] * 2), np.nan)
    for (to, origin), (kind, entrywise) in links.items():
        row, column, cells = int(to * side), int(origin * side), max(int(side), 1)
        pattern = np.where(np.eye(cells), 1, np.nan) if entrywise else 1
        weights[kind, row : row + cells, column : column + cells] = pattern
    runs = [(name, at, at + 1) for at, name in enumerate(names)] if named else stages(names)
    labels = [(side * (start + end) / 2, name) for name, start, end in runs]
    lines = {side * at for _, *ends in runs for at in ends if named or ends[1] - ends[0] > 1}
    remark = "A diagonal acts entry by entry. Blocks are not to scale."
    return Blocks(title, _image(weights), sorted(lines), labels, remark)


def _links(dag: Dag) -> tuple[list[str], Links]:
    names = ["constant"] * dag.uses_constant
    index: dict[Hashable, int] = {}
    holds: dict[Node, set[int]] = {}  # the layers whose neurons a node is, or has copied
    links: Links = {}
    for node in dag.nodes:
        if node.op.copies:
            holds[node] = {layer for source in node.inputs for layer in holds[source]}
            continue
        if (key := node if node in dag.inputs else node.origin or node) not in index:
            index[key] = len(names)
            names.append("input" if node in dag.model_inputs else node.path or node.call)
        to = index[key]
        holds[node] = {to}
        for edges in node.op.edges(node, np.zeros(1, np.int64)):
            biases = edges.port is None
            entrywise = isinstance(node.op, Activation | Affine) and not biases
            for origin in {0} if edges.port is None else holds[node.inputs[edges.port]] - {to}:
                links[to, origin] = _kind(node, edges.factor), entrywise
    return names, links


def _kind(node: Node, factor: Any) -> int:
    if node.op.nonlinear:
        return RELU
    return PARAM if isinstance(factor, Constant) and factor.trainable else FIXED
