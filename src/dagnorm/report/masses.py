"""The plot of the mass after each layer, on a log scale."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm.measure import norms
from dagnorm.measure.results import LayerMass
from dagnorm.measure.subject import Subject
from dagnorm.report.canvas import (
    BLUE,
    FAINT,
    MUTED,
    ORANGE,
    canvas,
    log_ticks,
    name_text,
    stages,
    styled,
)

_MOST_ROWS = 32  # with more layers than this, they are drawn as a curve
_MOST_MARKERS = 200
_MASS_LABEL = "summed mass of the layer's neurons (log scale)"


@styled
def layer_masses(subject: "Subject | Sequence[LayerMass]", example: object = None) -> Figure:
    """Plot the mass after each layer on a log scale, and return the figure.

    Args:
        subject: A network or module, which is measured at base 3. For another base or a range of
            inputs, pass the list that `dagnorm.layer_masses` returns.
        example: An example input, if ``subject`` is a module that needs one.
    """
    if not isinstance(subject, Sequence):
        subject = norms.layer_masses(subject, example)
    if not subject or not all(isinstance(layer, LayerMass) for layer in subject):
        raise DagnormError("Pass a network, or the list of layers that layer_masses returned.")
    logs = np.array([layer.mass.log10 for layer in subject])
    logs[np.isinf(logs)] = np.nan  # A mass of 0 has no place on the scale, and gets a mark.
    low, high = (np.nanmin(logs), np.nanmax(logs)) if np.isfinite(logs).any() else (0, 0)
    padding = max(0.08 * (high - low), 0.35)
    draw = _draw_rows if len(subject) <= _MOST_ROWS else _draw_curve
    return draw(subject, logs, low - padding, high + padding)


def _draw_rows(layers: Sequence[LayerMass], logs: Floats, low: float, high: float) -> Figure:
    figure, (panel,) = canvas(_title(layers), 1.2 + 0.27 * len(layers))
    rows = np.arange(len(layers))
    panel.plot(logs, rows, "o-", color=BLUE)
    _mark_zeros(panel, np.full(len(layers), low)[np.isnan(logs)], rows[np.isnan(logs)])
    log_ticks(panel.xaxis, low, high)
    names = [name_text(layer.name) + _operator_suffix(layer) for layer in layers]
    panel.set_yticks(rows, names)
    panel.set(xlabel=_MASS_LABEL, ylim=(len(layers) - 0.5, -0.5))
    panel.grid()
    values = panel.secondary_yaxis("right")
    values.set_yticks(rows, [layer.mass.rounded_up(3) for layer in layers])
    values.tick_params(length=0, labelcolor=MUTED, labelsize=9.5)
    values.spines["right"].set_visible(False)
    return figure


def _title(layers: Sequence[LayerMass]) -> str:
    return "Mass by layer of the opened network" if layers[0].opened else "Mass by layer"


def _operator_suffix(layer: LayerMass) -> str:
    return f" ({name_text(layer.op, 20)})" if layer.op not in ("", layer.name) else ""


def _draw_curve(layers: Sequence[LayerMass], logs: Floats, low: float, high: float) -> Figure:
    title = _title(layers)
    if not layers[0].opened:
        title += f", from {layers[0].mass.rounded_up(3)} to {layers[-1].mass.rounded_up(3)}"
    figure, (panel,) = canvas(title, 4.2)
    order = np.arange(len(layers))
    panel.plot(
        order, logs, color=BLUE, marker="." if len(layers) <= _MOST_MARKERS else "", markersize=4
    )
    _mark_zeros(panel, order[np.isnan(logs)], np.full(len(layers), low)[np.isnan(logs)])
    log_ticks(panel.yaxis, low, high)
    runs = stages([layer.name for layer in layers])
    for _, start, end in runs[::2]:
        if end - start > 1:
            panel.axvspan(start - 0.5, end - 0.5, color=FAINT, alpha=0.45, linewidth=0, zorder=0)
    panel.set_xticks(
        [(start + end - 1) / 2 for _, start, end in runs],
        [name_text(name, 24) for name, _, _ in runs],
        rotation=40,
        ha="right",
        rotation_mode="anchor",
    )
    panel.set(xlabel=f"{len(layers):,} layers, in the order they run", ylabel="mass (log scale)")
    panel.margins(x=0.01)
    panel.grid(axis="y")
    return figure


def _mark_zeros(panel: Axes, x: NDArray[np.number], y: NDArray[np.number]) -> None:
    if len(x):
        panel.plot(x, y, "x", color=ORANGE, clip_on=False, zorder=5, label="a mass of 0")
        panel.legend(loc="best")
