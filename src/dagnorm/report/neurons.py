"""The paper's Figures 1 and 2: a small network's DAG, and its symbol."""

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
from dagnorm.report.subjects import node_names, small_graph, titled

_DASHES: tuple[Any, ...] = ("solid", (0, (3, 1.5)), "solid")
_LABELLED_EDGES, _LABELLED_NODES = 24, 48
_WIDEST, _TALLEST = 16.0, 9.0  # inches
_STEPS = np.linspace(0, 1, 17)[:, None]  # the points of a curve between two columns
_TAG = {"boxstyle": "round,pad=0.12", "facecolor": "white", "linewidth": 0, "alpha": 0.85}


@styled
def dag(subject: Subject, example: Any = None) -> Figure:
    """Draw each neuron and edge, as in the paper's Figure 1. A line's width shows its weight.

    ``subject`` is a `Graph`, one of the four architectures, a `Network`, or a module followed by
    its example input. It may have 300 neurons and 5,000 edges, and no activation but ReLU.
    """
    graph = small_graph(subject, example)
    title = f"A DAG of {format_count(len(graph.nodes), 'neuron')} and {format_count(len(graph.kind), 'edge')}"
    sheet = _Sheet.of(graph, titled(title, subject))
    sizes = np.abs(graph.weight)
    strengths = np.where(graph.kind == RELU, 0.7, 0.0)
    for kind, heaviest in ((PARAM, 1), (FIXED, 0.4)):
        own = graph.kind == kind
        strengths[own] = heaviest * (sizes[own] / (sizes[own].max(initial=0) or 1))
    sheet.draw_edges(strengths, graph.weight, "σ")
    colours = np.full(len(graph.nodes), "white", object)
    colours[graph.arrays.edges.starts], colours[graph.positions(graph.outputs)] = "#cbd2d9", INK
    sheet.draw_nodes(list(colours))
    counts = graph.counts
    labels = [f"trainable ({counts.param:,})", f"fixed ({counts.fixed:,})"]
    return sheet.finished([*labels, f"ReLU, σ ({counts.relu:,})"], "width shows the weight's size")


@styled
def symbol(subject: Subject, example: Any = None, *, base: float = 3) -> Figure:
    """Draw the symbol, as in the paper's Figure 2: `dag` with the number ξ for each ReLU.

    Weights are absolute and inputs are 1, so each neuron holds its mass and the outputs add up to
    the path norm at this ``base``. A line's width shows the share of the norm that it carries.
    """
    graph = small_graph(subject, example)
    mass, norm = (
        masses(graph.arrays, base=base, at=slice(None)),
        masses(graph.arrays, base=base).sum(),
    )
    title = f"The symbol at ξ = {base:g}: a path norm of {norm.rounded_up(4)}"
    sheet = _Sheet.of(graph, titled(title, subject))
    shares = np.asarray(edge_masses(graph.arrays, base=base) * (1 / norm if norm else 0))
    sheet.draw_edges(np.sqrt(shares / (shares.max(initial=0) or 1)), np.abs(graph.weight), "ξ")
    logs = mass.log10
    low, high = logs[logs > -np.inf].min(initial=0), logs.max(initial=0)
    shades = (0.15 + 0.75 * (logs - low) / (high - low or 1)).clip(0)
    sheet.draw_nodes(list(colormaps["Greys"](shades)))
    if len(graph.nodes) <= _LABELLED_NODES and sheet.pitch >= 26:
        for node, value in enumerate(mass):
            sheet.beside(node, value.rounded_up(3), "below", color=INK, fontsize=8, bbox=_TAG)
    labels = ["|θ|, trainable", "|γ|, fixed", "ξ, for a ReLU"]
    return sheet.finished(labels, "width shows the share of the norm; darker neurons hold more")


@dataclass(frozen=True)
class _Sheet:
    """A graph on a figure. ``pitch`` is the height of a row and ``gap`` a column, in points."""

    graph: Graph
    figure: Figure
    panel: Axes
    nodes: Floats
    curves: list[Floats]
    pitch: float
    gap: float

    @classmethod
    def of(cls, graph: Graph, title: str) -> "_Sheet":
        spots = place(graph)
        rows, columns = spots.height + 1.4, spots.width + 0.4
        width = min(max(WIDTH, 1 + 0.5 * columns), _WIDEST)
        row = 0.62 if len(graph.kind) <= _LABELLED_EDGES else 0.42
        height = min(row * rows, _TALLEST, max(5.5, 0.14 * rows))
        figure, (panel,) = canvas(title, height + 1.1, width=width)
        panel.set(xlim=(-0.2, columns - 0.2), ylim=(rows - 0.7, -0.7))
        panel.set_axis_off()
        twins: Counter[bytes] = Counter()
        curves = []
        for route in spots.routes:
            curves.append(_curve(route, twins[route.tobytes()]))
            twins[route.tobytes()] += 1
        gap = 72 * (width - 1) / columns
        return cls(graph, figure, panel, spots.nodes, curves, 72 * height / rows, gap)

    @property
    def radius(self) -> float:
        return min(6.5, 0.32 * self.pitch, 0.25 * self.gap)

    def draw_edges(self, strengths: Floats, weights: Floats, relu: str) -> None:
        """``strengths`` lie in [0, 1]. An edge of weight 0 is left as a trace."""
        kinds = self.graph.kind
        crowding = min(1, (60 / max(self.graph.counts.param, 1)) ** 0.3)
        for kind in (PARAM, FIXED, RELU):
            own = np.flatnonzero(kinds == kind)
            own = own[np.argsort(strengths[own], kind="stable")]
            thinning = crowding if kind == PARAM else min(1, self.pitch / 20)
            alphas = (0.35 + 0.55 * strengths[own]) * thinning if kind == PARAM else 0 * own + 1.0
            alphas[weights[own] == 0] = 0.08
            lines = LineCollection(
                [self.curves[edge] for edge in own],
                colors=[to_rgba(KIND_COLOURS[kind], alpha) for alpha in alphas],
                linewidths=(0.6 + 2.2 * strengths[own]) * thinning,
                linestyles=_DASHES[kind],
            )
            self.panel.add_collection(lines, autolim=False)
        few, roomy = len(kinds) <= _LABELLED_EDGES, self.pitch >= 16 and self.gap >= 30
        for edge, curve in enumerate(self.curves):
            style: dict[str, Any] = {"ha": "center", "va": "center", "bbox": _TAG, "zorder": 4}
            if kinds[edge] == RELU and roomy:
                x, y = curve[-9]
                self.panel.text(x, y, relu, color=ORANGE, fontweight="bold", **style)
            elif kinds[edge] != RELU and few and roomy:
                text = f"{weights[edge]:.3g}".replace("-", "−")
                colour, (x, y) = KIND_COLOURS[kinds[edge]], self._clear_spot(edge)
                self.panel.text(x, y, text, color=colour, fontsize=8.5, **style)

    def draw_nodes(self, colours: list[Any]) -> None:
        x, y = self.nodes.T
        size, outline = (2 * self.radius) ** 2, min(1, self.radius / 4)
        self.panel.scatter(x, y, size, colours, edgecolors=INK, linewidths=outline, zorder=3)
        first, size = set(self.graph.arrays.edges.starts.tolist()), min(10, 0.85 * self.pitch)
        outputs = set(self.graph.positions(self.graph.outputs).tolist())
        for node, name in enumerate(map(name_text, node_names(self.graph))):
            if node in first and size >= 5:
                self.beside(node, name, "left", fontsize=size)
            elif node in outputs and x[node] == x.max() and size >= 5:
                self.beside(node, name, "right", fontsize=size)
            elif name and self.pitch >= 26 and self.gap >= 30:
                self.beside(node, name, "above", color=MUTED, fontsize=8.5, bbox=_TAG)

    def beside(self, node: int, text: str, side: str, **style: Any) -> None:
        across, up, ha, va = {
            "left": (-1.3, 0, "right", "center"),
            "right": (1.3, 0, "left", "center"),
            "above": (0, 1, "center", "bottom"),
            "below": (0, -1, "center", "top"),
        }[side]
        offset = across * (self.radius + 2), up * (self.radius + 2)
        style |= {"ha": ha, "va": va, "textcoords": "offset points", "zorder": 5}
        self.panel.annotate(text, tuple(self.nodes[node]), offset, **style)

    def finished(self, labels: list[str], remark: str) -> Figure:
        keys = [
            Line2D([], [], color=colour, linestyle=dashes, linewidth=2)
            for colour, dashes in zip(KIND_COLOURS, _DASHES, strict=True)
        ]
        title = f"Edges run left to right; {remark}."
        legend = self.figure.legend(keys, labels, loc="outside lower center", ncols=3, title=title)
        legend.get_title().set(color=MUTED, fontsize=9)
        return self.figure

    def _clear_spot(self, edge: int) -> Floats:
        """Return the point on an edge's last stretch that is farthest from the other edges."""
        points = np.array([self.gap, self.pitch])
        spots = self.curves[edge][[-9, -8, -10, -7, -11, -6, -12, -5, -13]]
        others = [curve for other, curve in enumerate(self.curves) if other != edge]
        if not others:
            return spots[0]
        distances = np.linalg.norm((spots[:, None] - np.concatenate(others)) * points, axis=2)
        return spots[distances.min(axis=1).clip(max=14).argmax()]


def _curve(route: Floats, twin: int) -> Floats:
    """Join the points smoothly. An edge with the route of ``twin`` earlier ones bows out."""
    eased = _STEPS**2 * (3 - 2 * _STEPS)
    along = np.hstack([_STEPS, eased if len(route) > 2 else (_STEPS + eased) / 2])
    curve = (route[:-1, None] + along * np.diff(route, axis=0)[:, None]).reshape(-1, 2)
    bow = 0.4 * (-1) ** twin * np.sqrt((twin + 1) // 2)
    curve[-len(_STEPS) :, 1] += bow * np.sin(np.pi * _STEPS[:, 0])
    return curve
