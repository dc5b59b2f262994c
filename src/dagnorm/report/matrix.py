"""The adjacency matrix of Definition 7, with its blocks, at any size."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError
from dagnorm.graph import FIXED, PARAM, RELU, Graph
from dagnorm.measure.subject import Subject, as_network
from dagnorm.report.canvas import FAINT, KIND_COLOURS, MUTED, canvas, name_text, stages, styled
from dagnorm.report.subjects import MOST_NEURONS, columns, node_names, small_graph, titled

if TYPE_CHECKING:
    from dagnorm.network import Network

_POOLED_CELLS, _NAMED, _RULED, _CORNER = 160, 40, 64, 14
_EDGES_AT_ONCE = 2**22

Links = dict[tuple[int, int], tuple[int, bool]]
"""For (to, from), the kind of the edges and whether they only join entries in the same place."""


@styled
def adjacency(subject: Subject, example: Any = None) -> Figure:
    """Draw the adjacency matrix in topological order: entry (i, j) is the edge from j to i.

    A small network gets a cell for each pair of neurons, and a large `Graph` pools them. Any
    other network gets a block for each pair of layers, and is never expanded.
    """
    to_graph = getattr(subject, "to_graph", None)  # as the paper's architectures have
    network = to_graph() if to_graph else as_network(subject, example)
    with suppress(DagnormError):
        network = small_graph(network)
    if isinstance(network, Graph):
        blocks, relu = _graph_blocks(network), "ReLU"
    else:
        blocks, relu = _layer_blocks(network), "activation or maximum"

    figure, (panel,) = canvas(titled(blocks.title, subject), 7)
    _paint(panel, blocks, 9)
    places, names = _ticks(blocks)
    panel.set_xticks(places, names, rotation=90 if max(map(len, names), default=0) > 2 else 0)
    panel.set(xlabel="from", ylabel="to")
    if blocks.corner is not None:
        # The matrix is lower triangular, so this corner is free.
        inset = panel.inset_axes((0.62, 0.6, 0.36, 0.36))
        _paint(inset, blocks.corner, 7.5)
        inset.set_title(blocks.corner.title, fontsize=9)
        for label in inset.get_yticklabels():
            label.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 0.8})
    keys = [Patch(color=colour) for colour in KIND_COLOURS]
    labels = ["trainable", "fixed", relu]
    legend = figure.legend(keys, labels, loc="outside lower center", ncols=3, title=blocks.remark)
    legend.get_title().set(color=MUTED, fontsize=9)
    # Constrained layout sizes the margins for a panel that fills its box, and this one is square.
    figure.set_layout_engine("compressed")
    return figure


def _paint(panel: Axes, blocks: _Blocks, fontsize: float) -> None:
    cells = len(blocks.image)
    panel.imshow(blocks.image, extent=(0, cells, cells, 0), interpolation="none")
    for line in blocks.lines:
        panel.axhline(line, color=FAINT, linewidth=0.7)
        panel.axvline(line, color=FAINT, linewidth=0.7)
    panel.set_yticks(*_ticks(blocks))
    panel.set_xticks([])
    panel.tick_params(length=0, labelsize=fontsize, labelcolor=MUTED)
    panel.spines[:].set_visible(True)


def _ticks(blocks: _Blocks) -> tuple[list[float], list[str]]:
    """Return the labels that have room."""
    kept: dict[float, str] = {}
    for place, name in blocks.labels:
        if name and place - max(kept, default=-len(blocks.image)) >= len(blocks.image) / 42:
            kept[place] = name_text(name, 28)
    return list(kept), list(kept.values())


@dataclass(frozen=True)
class _Blocks:
    """``lines`` and the places of ``labels`` count cells. ``corner`` enlarges the first corner."""

    title: str
    image: NDArray[np.float64]
    lines: list[float]
    labels: list[tuple[float, str]]
    remark: str
    corner: _Blocks | None = None


def _graph_blocks(graph: Graph) -> _Blocks:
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
    title = f"Adjacency matrix of {format_count(count, 'neuron')} and {format_count(len(graph.kind), 'edge')}"
    return _Blocks(
        title, _image(_pooled(graph, cell, edges[-1])), list(edges[1:-1]), labels, remark
    )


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


def _layer_blocks(network: Network) -> _Blocks:
    """Give each operator that does arithmetic a row and a column of blocks."""
    names, links = _links(network)
    title = f"Adjacency matrix of {format_count(len(names), 'layer')}, block by block"
    whole = _as_blocks(title, names, links)
    if len(names) <= _NAMED:
        return whole
    early = {pair: link for pair, link in links.items() if pair[0] < _CORNER}
    corner = _as_blocks(f"The first {_CORNER} layers", names[:_CORNER], early)
    return replace(whole, corner=corner)


def _as_blocks(title: str, names: list[str], links: Links) -> _Blocks:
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
    return _Blocks(title, _image(weights), sorted(lines), labels, remark)


def _links(network: Network) -> tuple[list[str], Links]:
    from dagnorm.network.core import current_dag

    dag = current_dag(network)
    names = ["constant"] * dag.uses_constant
    index: dict[Hashable, int] = {}
    holds: dict[Hashable, set[int]] = {}  # the layers whose neurons a node is, or has copied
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
            trained = getattr(edges.factor, "trainable", False)
            kind = RELU if node.op.nonlinear else PARAM if trained else FIXED
            for origin in {0} if edges.port is None else holds[node.inputs[edges.port]] - {to}:
                links[to, origin] = kind, node.op.entrywise and edges.port is not None
    return names, links
