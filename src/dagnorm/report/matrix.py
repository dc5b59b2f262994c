"""The adjacency matrix of Definition 7, with its blocks, at any size."""

from contextlib import suppress
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dagnorm.architectures import Architecture
from dagnorm.errors import DagnormError
from dagnorm.graph import Graph
from dagnorm.measure.subject import Subject, as_network
from dagnorm.network.core import current_dag
from dagnorm.report.blocks import Blocks, graph_blocks, layer_blocks
from dagnorm.report.canvas import FAINT, KIND_COLOURS, MUTED, canvas, name_text, styled
from dagnorm.report.subjects import small_graph, titled


@styled
def adjacency(subject: Subject, example: Any = None) -> Figure:
    """Draw the adjacency matrix in topological order: entry (i, j) is the edge from j to i.

    A small network gets a cell for each pair of neurons, and a large `Graph` pools them. Any
    other network gets a block for each pair of layers, and is never expanded.
    """
    network = (
        subject.to_graph() if isinstance(subject, Architecture) else as_network(subject, example)
    )
    with suppress(DagnormError):
        network = small_graph(network)
    if isinstance(network, Graph):
        blocks, relu = graph_blocks(network), "ReLU"
    else:
        blocks, relu = layer_blocks(current_dag(network)), "activation or maximum"

    figure, (panel,) = canvas(titled(blocks.title, subject), 7)
    _paint(panel, blocks, 9)
    places, names = _ticks(blocks)
    panel.set_xticks(places, names, rotation=90 if max(map(len, names), default=0) > 2 else 0)
    panel.set(xlabel="from", ylabel="to")
    if blocks.opening is not None:
        # The matrix is lower triangular, so this corner is free.
        inset = panel.inset_axes((0.62, 0.6, 0.36, 0.36))
        _paint(inset, blocks.opening, 7.5)
        inset.set_title(blocks.opening.title, fontsize=9)
        for label in inset.get_yticklabels():
            label.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 0.8})
    keys = [Patch(color=colour) for colour in KIND_COLOURS]
    labels = ["trainable", "fixed", relu]
    legend = figure.legend(keys, labels, loc="outside lower center", ncols=3, title=blocks.remark)
    legend.get_title().set(color=MUTED, fontsize=9)
    # Constrained layout sizes the margins for a panel that fills its box, and this one is square.
    figure.set_layout_engine("compressed")
    return figure


def _paint(panel: Axes, blocks: Blocks, fontsize: float) -> None:
    cells = len(blocks.image)
    panel.imshow(blocks.image, extent=(0, cells, cells, 0), interpolation="none")
    for line in blocks.lines:
        panel.axhline(line, color=FAINT, linewidth=0.7)
        panel.axvline(line, color=FAINT, linewidth=0.7)
    panel.set_yticks(*_ticks(blocks))
    panel.set_xticks([])
    panel.tick_params(length=0, labelsize=fontsize, labelcolor=MUTED)
    panel.spines[:].set_visible(True)


def _ticks(blocks: Blocks) -> tuple[list[float], list[str]]:
    """Return the labels that have room."""
    kept: dict[float, str] = {}
    for place, name in blocks.labels:
        if name and place - max(kept, default=-len(blocks.image)) >= len(blocks.image) / 42:
            kept[place] = name_text(name, 28)
    return list(kept), list(kept.values())
