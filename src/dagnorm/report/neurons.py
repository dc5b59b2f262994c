"""The plots of a small network's DAG and of its symbol, as in the paper's Figures 1 and 2."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from dagnorm._common.arrays import Floats
from dagnorm._common.document import format_count
from dagnorm.graph import FIXED, PARAM, RELU, Graph
from dagnorm.graph.symbol import edge_masses, masses
from dagnorm.measure.subject import Subject
from dagnorm.report.canvas import (
    INK,
    KIND_COLOURS,
    MUTED,
    ORANGE,
    WIDTH,
    canvas,
    name_text,
    styled,
)
from dagnorm.report.placement import place
from dagnorm.report.subjects import node_names, small_graph, title_for

_DASHES: tuple[Any, ...] = ("solid", (0, (3, 1.5)), "solid")
_MOST_LABELLED_EDGES, _MOST_LABELLED_NODES = 24, 48
_WIDEST, _TALLEST = 16.0, 9.0  # inches
_CURVE_STEPS = np.linspace(0, 1, 17)[:, None]  # the points of a curve between two columns
# Indices into a curve: the middle of its last stretch, and the points near that, nearest first.
_MIDPOINT = -9
_LABEL_POINTS = [_MIDPOINT + step for step in (0, 1, -1, 2, -2, 3, -3, 4, -4)]
_POINTS_PER_INCH = 72
# The room that labels need, in points.
_NODE_LABEL_HEIGHT, _EDGE_LABEL_HEIGHT, _LABEL_WIDTH, _LABEL_CLEARANCE = 26, 16, 30, 14
_SMALLEST_FONT = 5
_INPUT_COLOUR = "#cbd2d9"
_LABEL_BOX = {"boxstyle": "round,pad=0.12", "facecolor": "white", "linewidth": 0, "alpha": 0.85}


@styled
def dag(subject: Subject, example: object = None) -> Figure:
    """Plot each neuron and edge as in the paper's Figure 1, and return the figure.

    A line's width shows the size of its weight.

    Args:
        subject: A `Graph`, a `Network` or a module. It may have up to 300 neurons and 5,000
            edges, and no activation but ReLU.
        example: An example input, if ``subject`` is a module that needs one.
    """
    graph = small_graph(subject, example)
    neurons, edges = format_count(len(graph.nodes), "neuron"), format_count(len(graph.kind), "edge")
    title = f"A DAG of {neurons} and {edges}"
    drawing = _Drawing.of(graph, title_for(title, subject))
    sizes = np.abs(graph.weight)
    strengths = np.where(graph.kind == RELU, 0.7, 0.0)
    for kind, heaviest in ((PARAM, 1), (FIXED, 0.4)):
        own = graph.kind == kind
        strengths[own] = heaviest * (sizes[own] / (sizes[own].max(initial=0) or 1))
    drawing.draw_edges(strengths, graph.weight, "σ")
    colours = np.full(len(graph.nodes), "white", object)
    colours[graph.arrays.edges.starts] = _INPUT_COLOUR
    colours[graph.positions(graph.outputs)] = INK
    drawing.draw_nodes(list(colours))
    counts = graph.counts
    labels = [f"trainable ({counts.param:,})", f"fixed ({counts.fixed:,})"]
    return drawing.finish([*labels, f"ReLU, σ ({counts.relu:,})"], "width shows the weight's size")


@styled
def symbol(subject: Subject, example: object = None, *, base: float = 3) -> Figure:
    """Plot the symbol as in the paper's Figure 2, and return the figure.

    The symbol is `dag` with absolute weights, inputs of 1, and the number ξ = ``base`` for each
    ReLU. So each neuron holds its mass, and the outputs add up to the path norm. A line's width
    shows the share of the norm that it carries. ``subject`` and ``example`` are as in `dag`.
    """
    graph = small_graph(subject, example)
    mass = masses(graph.arrays, base=base, at=slice(None))
    norm = mass[graph.arrays.edges.outputs].sum()
    title = f"The symbol at ξ = {base:g}: a path norm of {norm.rounded_up(4)}"
    drawing = _Drawing.of(graph, title_for(title, subject))
    shares = np.asarray(edge_masses(graph.arrays, base=base) * (1 / norm if norm else 0))
    drawing.draw_edges(np.sqrt(shares / (shares.max(initial=0) or 1)), np.abs(graph.weight), "ξ")
    logs = mass.log10
    low, high = logs[logs > -np.inf].min(initial=0), logs.max(initial=0)
    shades = (0.15 + 0.75 * (logs - low) / (high - low or 1)).clip(0)
    drawing.draw_nodes(list(colormaps["Greys"](shades)))
    if len(graph.nodes) <= _MOST_LABELLED_NODES and drawing.row_height >= _NODE_LABEL_HEIGHT:
        for node, value in enumerate(mass):
            drawing.label_node(
                node, value.rounded_up(3), "below", color=INK, fontsize=8, bbox=_LABEL_BOX
            )
    labels = ["|θ|, trainable", "|γ|, fixed", "ξ, for a ReLU"]
    return drawing.finish(labels, "width shows the share of the norm; darker neurons hold more")


@dataclass(frozen=True)
class _Drawing:
    """A graph laid out on a figure. ``row_height`` and ``column_width`` are in points."""

    graph: Graph
    figure: Figure
    panel: Axes
    nodes: Floats
    curves: list[Floats]
    row_height: float
    column_width: float

    @classmethod
    def of(cls, graph: Graph, title: str) -> "_Drawing":
        placement = place(graph)
        rows, columns = placement.height + 1.4, placement.width + 0.4
        width = min(max(WIDTH, 1 + 0.5 * columns), _WIDEST)
        row = 0.62 if len(graph.kind) <= _MOST_LABELLED_EDGES else 0.42
        height = min(row * rows, _TALLEST, max(5.5, 0.14 * rows))
        figure, (panel,) = canvas(title, height + 1.1, width=width)
        panel.set(xlim=(-0.2, columns - 0.2), ylim=(rows - 0.7, -0.7))
        panel.set_axis_off()
        seen: Counter[bytes] = Counter()
        curves = []
        for route in placement.routes:
            curves.append(_curve(route, seen[route.tobytes()]))
            seen[route.tobytes()] += 1
        row_height = _POINTS_PER_INCH * height / rows
        column_width = _POINTS_PER_INCH * (width - 1) / columns
        return cls(graph, figure, panel, placement.nodes, curves, row_height, column_width)

    @property
    def radius(self) -> float:
        return min(6.5, 0.32 * self.row_height, 0.25 * self.column_width)

    def draw_edges(self, strengths: Floats, weights: Floats, relu_label: str) -> None:
        """Draw lines whose widths follow ``strengths``, in [0, 1]. A weight of 0 shows faintly."""
        for kind in (PARAM, FIXED, RELU):
            own = np.flatnonzero(self.graph.kind == kind)
            own = own[np.argsort(strengths[own], kind="stable")]  # the strongest go on top
            if kind == PARAM:  # the more of them there are, the thinner and paler
                thinning = min(1, (60 / max(len(own), 1)) ** 0.3)
                alphas = (0.35 + 0.55 * strengths[own]) * thinning
            else:
                thinning = min(1, self.row_height / 20)
                alphas = np.ones(len(own))
            alphas[weights[own] == 0] = 0.08
            lines = LineCollection(
                [self.curves[edge] for edge in own],
                colors=[to_rgba(KIND_COLOURS[kind], alpha) for alpha in alphas],
                linewidths=(0.6 + 2.2 * strengths[own]) * thinning,
                linestyles=_DASHES[kind],
            )
            self.panel.add_collection(lines, autolim=False)
        if self.row_height >= _EDGE_LABEL_HEIGHT and self.column_width >= _LABEL_WIDTH:
            self._label_edges(weights, relu_label)

    def _label_edges(self, weights: Floats, relu_label: str) -> None:
        style: dict[str, Any] = {"ha": "center", "va": "center", "bbox": _LABEL_BOX, "zorder": 4}
        for edge, kind in enumerate(self.graph.kind):
            if kind == RELU:
                x, y = self.curves[edge][_MIDPOINT]
                self.panel.text(x, y, relu_label, color=ORANGE, fontweight="bold", **style)
            elif len(self.curves) <= _MOST_LABELLED_EDGES:
                x, y = self._clearest_point(edge)
                text = f"{weights[edge]:.3g}".replace("-", "−")
                self.panel.text(x, y, text, color=KIND_COLOURS[kind], fontsize=8.5, **style)

    def draw_nodes(self, colours: list[ColorType]) -> None:
        """Draw the nodes, and label those that have a name and room for it."""
        x, y = self.nodes.T
        area, outline = (2 * self.radius) ** 2, min(1, self.radius / 4)
        self.panel.scatter(x, y, area, colours, edgecolors=INK, linewidths=outline, zorder=3)
        inputs = set(self.graph.arrays.edges.starts.tolist())
        outputs = set(self.graph.arrays.edges.outputs.tolist())
        fontsize = min(10, 0.85 * self.row_height)
        legible = fontsize >= _SMALLEST_FONT
        room_above = self.row_height >= _NODE_LABEL_HEIGHT and self.column_width >= _LABEL_WIDTH
        for node, name in enumerate(map(name_text, node_names(self.graph))):
            if node in inputs and legible:
                self.label_node(node, name, "left", fontsize=fontsize)
            elif node in outputs and x[node] == x.max() and legible:
                self.label_node(node, name, "right", fontsize=fontsize)
            elif name and room_above:
                self.label_node(node, name, "above", color=MUTED, fontsize=8.5, bbox=_LABEL_BOX)

    def label_node(self, node: int, text: str, side: str, **style: Any) -> None:
        across, up, ha, va = {
            "left": (-1.3, 0, "right", "center"),
            "right": (1.3, 0, "left", "center"),
            "above": (0, 1, "center", "bottom"),
            "below": (0, -1, "center", "top"),
        }[side]
        offset = across * (self.radius + 2), up * (self.radius + 2)
        style |= {"ha": ha, "va": va, "textcoords": "offset points", "zorder": 5}
        self.panel.annotate(text, tuple(self.nodes[node]), offset, **style)

    def finish(self, labels: list[str], remark: str) -> Figure:
        """Add the legend, with one label for each kind of edge, and return the figure."""
        keys = [
            Line2D([], [], color=colour, linestyle=dashes, linewidth=2)
            for colour, dashes in zip(KIND_COLOURS, _DASHES, strict=True)
        ]
        title = f"Edges run left to right; {remark}."
        legend = self.figure.legend(keys, labels, loc="outside lower center", ncols=3, title=title)
        legend.get_title().set(color=MUTED, fontsize=9)
        return self.figure

    def _clearest_point(self, edge: int) -> Floats:
        """Return the point near an edge's middle that has most room for a label."""
        candidates = self.curves[edge][_LABEL_POINTS]
        others = [curve for other, curve in enumerate(self.curves) if other != edge]
        if not others:
            return candidates[0]
        offsets = candidates[:, None] - np.concatenate(others)
        distances = np.linalg.norm(offsets * [self.column_width, self.row_height], axis=2)
        return candidates[distances.min(axis=1).clip(max=_LABEL_CLEARANCE).argmax()]


def _curve(route: Floats, duplicates: int) -> Floats:
    """Join a route's points by smooth curves.

    ``duplicates`` counts the earlier edges with the same route. Such edges bow out to alternate
    sides, so that all stay visible.
    """
    eased = _CURVE_STEPS**2 * (3 - 2 * _CURVE_STEPS)
    along = np.hstack([_CURVE_STEPS, eased if len(route) > 2 else (_CURVE_STEPS + eased) / 2])
    curve = (route[:-1, None] + along * np.diff(route, axis=0)[:, None]).reshape(-1, 2)
    bow = 0.4 * (-1) ** duplicates * np.sqrt((duplicates + 1) // 2)
    curve[-len(_CURVE_STEPS) :, 1] += bow * np.sin(np.pi * _CURVE_STEPS[:, 0])
    return curve
