"""What the pictures share: colours, type, logarithmic ticks and the handling of names."""

import math
from collections.abc import Sequence
from io import BytesIO
from itertools import groupby
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dagnorm._common.arrays import Floats
from dagnorm._common.document import one_line
from dagnorm._common.wording import format_number

WIDTH = 7.0  # inches
NARROW = 3.8  # two side by side on a page, and one at full size on a phone
_MOST_DOTS = 3000
INK, MUTED, FAINT = "#1f2933", "#616e7c", "#e4e7eb"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, PURPLE, YELLOW = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"
KIND_COLOURS = (BLUE, MUTED, ORANGE)
"""For trainable, fixed and ReLU edges, in the order of ``Graph.kind``."""

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_STYLE: Any = {
    # Names are users' text: no dollar sign may start a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.family": "sans-serif",
    "font.size": 10,
    "text.color": INK,
    "axes.facecolor": "white",
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.axisbelow": True,
    "axes.grid": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9.5,
}

styled = mpl.rc_context(_STYLE)
"""A decorator for the functions that draw."""


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only after pyplot has been used."""
        drawn = BytesIO()
        self.savefig(drawn, format="png", dpi=110)
        return drawn.getvalue()


def canvas(
    title: str, height: float, *, width: float = WIDTH, rows: int = 1
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a column of panels that share their x axis."""
    figure = _Figure(figsize=(width, height), layout="constrained", facecolor="white")
    figure.suptitle(title, x=0.08 / width, ha="left", fontsize=12, fontweight="bold")
    panels = list(figure.subplots(rows, sharex=True, squeeze=False).flat)
    for panel in panels:
        panel.tick_params(which="both", color=MUTED, labelcolor=INK, labelsize=9.5)
        panel.tick_params(which="both", grid_color=FAINT)
    return figure, panels


def name_text(name: object, limit: int = 36) -> str:
    """Return a name as typed, on one line, and without its middle if it is very long."""
    text = one_line(name)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def dots(panel: Axes, x: Floats, y: Floats) -> None:
    """Scatter rows, or a sample of very many."""
    rows = np.random.default_rng(0).permutation(len(x))[:_MOST_DOTS]
    few = len(rows) <= 300
    style: Any = {"markersize": 4 if few else 2.8, "alpha": 0.55 if few else 0.3}
    panel.plot(x[rows], y[rows], "o", color=BLUE, markeredgewidth=0, rasterized=not few, **style)


def equal_parts(values: Floats, least: int, most: int) -> list[Any]:
    """Split rows by value into at ``most`` groups of about ``least`` or more, with ties in one."""
    count = min(max(len(values) // least, 2), most)
    edges = np.unique(values)
    if len(edges) > count:
        edges = np.unique(np.quantile(values, np.arange(count) / count, method="lower"))
    group = np.searchsorted(edges, values, side="right") - 1
    return [np.flatnonzero(group == k) for k in range(len(edges))]


def plain_ticks(panel: Axes, x: Floats | None = None) -> None:
    """Give a narrow panel a few ticks that read as people write numbers. Years get no comma."""
    whole = x is not None and not (x % 1).any()
    years = whole and x is not None and x.min() >= 1500 and x.max() <= 2200
    long = max(map(abs, panel.get_xlim())) >= 1e5
    panel.xaxis.set_major_locator(
        MaxNLocator(4 if long else 6, steps=[1, 2, 2.5, 5, 10], integer=whole)
    )
    panel.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(
        lambda value, _: f"{value:.0f}" if years else format_number(value, 10)
    )
    panel.yaxis.set_major_formatter(lambda value, _: format_number(value, 10))
    panel.tick_params(color=MUTED, labelsize=9.5, grid_color=FAINT)
    panel.grid()


def log_ticks(axis: Axis, low: float, high: float) -> None:
    """Span ``10**low`` to ``10**high``, on a log axis or on a linear one that holds logarithms."""
    if high - low > 2.5:
        ticks = list(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]).tick_values(low, high))
    else:
        decades = range(math.floor(low), math.ceil(high))
        ticks = [decade + math.log10(digit) for decade in decades for digit in (1, 2, 5)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    short = low > -4.5 and high < 5.5
    labels = [f"{10**tick:,.4g}" if short and tick < 3 else _power(tick, short) for tick in ticks]
    places = [10**at if axis.get_scale() == "log" else at for at in (low, high, *ticks)]
    axis.set_ticks(places[2:], labels)
    axis.set_ticks([], minor=True)
    assert axis.axes is not None
    axis.axes.set(**{"xlim" if axis is axis.axes.xaxis else "ylim": places[:2]})


def _power(log10: float, short: bool) -> str:
    if short:
        return f"{10**log10:,.0f}"
    exponent = math.floor(log10 + 1e-9)
    digit = round(10 ** (log10 - exponent))
    return f"{f'{digit}×' * (digit > 1)}10{str(exponent).translate(_SUPERSCRIPTS)}"


def stages(names: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return the name, start and end of the long runs of layers within one module.

    Where module paths give no such runs, it returns single layers at even steps.
    """
    total = len(names)
    for depth in range(1, 5):
        runs, start = [], 0
        for prefix, members in groupby(".".join(name.split(".")[:depth]) for name in names):
            runs.append((prefix, start, start := start + len(list(members))))
        lengths = [end - first for _, first, end in runs]
        long = [run for run, length in zip(runs, lengths, strict=True) if length > total / 30]
        if max(lengths) <= 0.6 * total and sum(end - first for _, first, end in long) > total / 2:
            return long
    return [(names[at], at, at + 1) for at in range(0, total, -(-total // 12))]
