"""The plot of the adjacency matrix (Definition 7), for a network of any size."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError
from dagnorm.graph import FIXED, KINDS, PARAM, RELU, Graph
from dagnorm.measure.subject import Subject, as_network
from dagnorm.report.canvas import FAINT, KIND_COLOURS, MUTED, canvas, name_text, stages, styled
from dagnorm.report.subjects import MOST_NEURONS, node_columns, node_names, small_graph, title_for

if TYPE_CHECKING:
    from dagnorm.network import Network

_POOLED_CELLS = 160  # along each side, where neurons must share cells
_MOST_NAMED = 40  # neurons or layers that each get a label
_MOST_RULED_LAYERS = 64  # layers that get lines between them
_MOST_TICKS = 42
_CORNER_LAYERS = 14  # the first layers, which an inset enlarges
_BLOCK_CELLS = 7  # along each side of a named layer's block
_ZERO_SHADE, _LIGHTEST_SHADE = 0.07, 0.25  # for weights of 0, and for the smallest others
_EDGES_AT_ONCE = 2**22

Links = dict[tuple[int, int], tuple[int, bool]]
"""Maps a pair of layers (to, from) to their edges' kind, and whether the block is diagonal."""


@styled
def adjacency(subject: Subject, example: object = None) -> Figure:
    """Plot the adjacency matrix in topological order, and return the figure.

    Entry (i, j) is the edge from j to i. A small network gets a cell for each pair of neurons, and
    a large `Graph` pools them. Any other network gets a block for each pair of layers.

    Args:
        subject: A `Graph`, a `Network` or a module, of any size.
        example: An example input, if ``subject`` is a module that needs one.
    """
    to_graph = getattr(subject, "to_graph", None)  # as the paper's architectures have
    network = to_graph() if to_graph else as_network(subject, example)
    with suppress(DagnormError):  # a network that cannot be drawn by neuron is drawn by layer
        network = small_graph(network)
    if isinstance(network, Graph):
        blocks, relu = _neuron_matrix(network), "ReLU"
    else:
        blocks, relu = _layer_matrix(network), "activation or maximum"

    figure, (panel,) = canvas(title_for(blocks.title, subject), 7)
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


def _paint(panel: Axes, blocks: _MatrixImage, fontsize: float) -> None:
    cells = len(blocks.image)
    panel.imshow(blocks.image, extent=(0, cells, cells, 0), interpolation="none")
    for line in blocks.lines:
        panel.axhline(line, color=FAINT, linewidth=0.7)
        panel.axvline(line, color=FAINT, linewidth=0.7)
    panel.set_yticks(*_ticks(blocks))
    panel.set_xticks([])
    panel.tick_params(length=0, labelsize=fontsize, labelcolor=MUTED)
    panel.spines[:].set_visible(True)


def _ticks(blocks: _MatrixImage) -> tuple[list[float], list[str]]:
    """Return the positions and texts of the labels, without those that would overlap."""
    cells = len(blocks.image)
    places: list[float] = []
    names = []
    for place, name in blocks.labels:
        if name and (not places or place - places[-1] >= cells / _MOST_TICKS):
            places.append(place)
            names.append(name_text(name, 28))
    return places, names


@dataclass(frozen=True)
class _MatrixImage:
    """An RGB image of the matrix, and its annotations. ``corner`` is an enlarged inset.

    The positions in ``lines`` and ``labels`` are measured in cells.
    """

    title: str
    image: NDArray[np.float64]
    lines: list[float]
    labels: list[tuple[float, str]]
    remark: str
    corner: _MatrixImage | None = None


def _neuron_matrix(graph: Graph) -> _MatrixImage:
    """Sort the nodes by layer, and give each a cell or, in a large graph, a share of one."""
    count = len(graph.nodes)
    layer = np.unique(node_columns(graph), return_inverse=True)[1]
    order = np.argsort(layer, kind="stable")
    sizes = np.bincount(layer)
    pooled, ruled = count > MOST_NEURONS, len(sizes) <= _MOST_RULED_LAYERS
    if not ruled:
        sizes = np.array([count])
    widths = sizes
    if pooled:
        # Widths go by the square root, so that ten outputs stay in sight beside 100,000 inputs.
        shares = np.ceil(_POOLED_CELLS * np.sqrt(sizes) / np.sqrt(sizes).sum()).astype(int)
        widths = np.minimum(shares, sizes)
    borders = np.append(0, np.cumsum(widths))
    cell = np.empty(count, np.int64)
    cell[order] = np.concatenate(
        [
            start + np.arange(size) * width // size
            for start, size, width in zip(borders[:-1], sizes, widths, strict=True)
        ]
    )

    remark = "Darker cells hold more weight."
    if count <= _MOST_NAMED and all(names := node_names(graph)):
        labels = [(at + 0.5, names[node]) for at, node in enumerate(order.tolist())]
    elif ruled:
        middles = (borders[:-1] + borders[1:]) / 2
        labels = [(middle, f"{size:,}") for middle, size in zip(middles, sizes, strict=True)]
        if len(sizes) < count:
            remark += " Labels count each layer's neurons."
    else:
        labels = [(borders[-1] * share, f"{count * share:,.0f}") for share in np.linspace(0, 1, 5)]
    if pooled:
        remark += " Neighbours share a cell."
    neurons, edges = format_count(count, "neuron"), format_count(len(graph.kind), "edge")
    title = f"Adjacency matrix of {neurons} and {edges}"
    image = _colour_cells(_pool_weights(graph, cell, borders[-1]))
    return _MatrixImage(title, image, list(borders[1:-1]), labels, remark)


def _pool_weights(graph: Graph, cell: NDArray[np.int64], cells: int) -> NDArray[np.float64]:
    """Return for each kind and cell the summed size of its weights, or NaN if it has no edge."""
    sums, counts = np.zeros((2, len(KINDS) * cells * cells))
    unit = max(graph.weight.max(initial=0), -graph.weight.min(initial=0)) or 1
    for start in range(0, len(graph.kind), _EDGES_AT_ONCE):
        part = slice(start, start + _EDGES_AT_ONCE)
        rows = graph.kind[part].astype(np.int64) * cells + cell[graph.target[part]]
        places = rows * cells + cell[graph.source[part]]
        sums += np.bincount(places, np.abs(graph.weight[part]) / unit, len(sums))
        counts += np.bincount(places, minlength=len(sums))
    return np.where(counts > 0, sums, np.nan).reshape(len(KINDS), cells, cells)


def _colour_cells(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Colour each cell by the kind that has most weight there. Weights of 0 show faintly."""
    shades = np.zeros(weights.shape)
    for own, shade in zip(weights, shades, strict=True):
        shade[own == 0] = _ZERO_SHADE
        if (heavy := own > 0).any():
            typical = np.quantile(own[heavy], 0.9, method="lower")
            strength = np.minimum(own[heavy], typical) / typical
            shade[heavy] = _LIGHTEST_SHADE + (1 - _LIGHTEST_SHADE) * strength
    kind = np.nan_to_num(weights, nan=-1).argmax(axis=0)
    colours = np.array([to_rgb(colour) for colour in KIND_COLOURS])[kind]
    return 1 - np.take_along_axis(shades, kind[None], 0)[0, ..., None] * (1 - colours)


def _layer_matrix(network: Network) -> _MatrixImage:
    """Give each operator that does arithmetic a row and a column of blocks."""
    names, links = _layer_links(network)
    title = f"Adjacency matrix of {format_count(len(names), 'layer')}, block by block"
    whole = _block_matrix(title, names, links)
    if len(names) <= _MOST_NAMED:
        return whole
    early = {pair: link for pair, link in links.items() if pair[0] < _CORNER_LAYERS}
    corner = _block_matrix(f"The first {_CORNER_LAYERS} layers", names[:_CORNER_LAYERS], early)
    return replace(whole, corner=corner)


def _block_matrix(title: str, names: list[str], links: Links) -> _MatrixImage:
    named = len(names) <= _MOST_NAMED
    # The cells along a block's side. Below 1, several layers share a cell.
    side = _BLOCK_CELLS if named else min(1, _POOLED_CELLS * 1.5 / len(names))
    size, cells = int(np.ceil(side * len(names))), max(int(side), 1)
    weights = np.full((len(KINDS), size, size), np.nan)
    for (to, origin), (kind, entrywise) in links.items():
        row, column = int(to * side), int(origin * side)
        pattern = np.where(np.eye(cells), 1, np.nan) if entrywise else 1
        weights[kind, row : row + cells, column : column + cells] = pattern
    runs = [(name, at, at + 1) for at, name in enumerate(names)] if named else stages(names)
    labels = [(side * (start + end) / 2, name) for name, start, end in runs]
    lines: set[float] = set()
    for _, start, end in runs:
        if named or end - start > 1:
            lines |= {side * start, side * end}
    remark = "A diagonal acts entry by entry. Blocks are not to scale."
    return _MatrixImage(title, _colour_cells(weights), sorted(lines), labels, remark)


def _layer_links(network: Network) -> tuple[list[str], Links]:
    """Return the layers' names and their links. An op that only copies is not a layer."""
    from dagnorm.network.core import current_dag

    dag = current_dag(network)
    names = ["constant"] if dag.uses_constant else []
    index: dict[Hashable, int] = {}
    holds: dict[Hashable, set[int]] = {}  # the layers whose neurons a node is, or has copied
    links: Links = {}
    for node in dag.nodes:
        if node.op.copies:
            holds[node] = {layer for source in node.inputs for layer in holds[source]}
            continue
        # Nodes that came from the same call in the model form one layer.
        key = node if node in dag.inputs else node.origin or node
        if key not in index:
            index[key] = len(names)
            names.append("input" if node in dag.model_inputs else node.path or node.call)
        to = index[key]
        holds[node] = {to}
        for edges in node.op.edges(node, np.zeros(1, np.int64)):
            trained = getattr(edges.factor, "trainable", False)
            linear_kind = PARAM if trained else FIXED
            kind = RELU if node.op.nonlinear else linear_kind
            if edges.port is None:  # a bias, which comes from the constant in layer 0
                links[to, 0] = kind, False
                continue
            for origin in holds[node.inputs[edges.port]] - {to}:
                links[to, origin] = kind, node.op.entrywise
    return names, links
