"""What all plots share: colours, fonts, tick marks and the shortening of names."""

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
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.document import one_line
from dagnorm._common.wording import format_number

WIDTH = 7.0  # inches
NARROW = 3.8  # inches: two fit side by side on a page, and one fits a phone
_MOST_DOTS = 3000
_FEW_DOTS = 300  # up to this many are drawn larger, and as vectors
_FIRST_YEAR, _LAST_YEAR = 1500, 2200  # whole numbers between these are taken for years
_SPARSE_TICK_DECADES = 2.5  # a log axis that spans more has ticks only at powers of ten
# A run of layers is a stage if it has more than the least share of all layers. If one run has
# more than the largest share, the layers are grouped by a longer prefix of their names.
_LEAST_STAGE_SHARE, _LARGEST_STAGE_SHARE = 1 / 30, 0.6
_LONGEST_PREFIX = 4  # parts of a dotted module path
_SINGLE_LAYER_LABELS = 12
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
        """Render in a notebook. A plain Figure does that only once pyplot has been used."""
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
    """Return a name on one line. Past ``limit`` characters, its middle becomes "…"."""
    text = one_line(name)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def dots(panel: Axes, x: Floats, y: Floats) -> None:
    """Draw a scatter plot. Of very many points, draw a random sample."""
    rows = np.random.default_rng(0).permutation(len(x))[:_MOST_DOTS]
    few = len(rows) <= _FEW_DOTS
    size, alpha = (4, 0.55) if few else (2.8, 0.3)
    panel.plot(x[rows], y[rows], "o", color=BLUE, ms=size, mew=0, alpha=alpha, rasterized=not few)


def equal_parts(values: Floats, least: int, most: int) -> list[NDArray[np.intp]]:
    """Group the rows by quantiles of their values, and return each group's row numbers.

    There are at ``most`` that many groups, of about ``least`` rows or more. Ties stay together.
    """
    count = min(max(len(values) // least, 2), most)
    edges = np.unique(values)
    if len(edges) > count:
        edges = np.unique(np.quantile(values, np.arange(count) / count, method="lower"))
    group = np.searchsorted(edges, values, side="right") - 1
    return [np.flatnonzero(group == k) for k in range(len(edges))]


def is_ordinary(values: Floats) -> Mask:
    """Mark all values but the missing ones, and the few extreme ones that would squash a chart."""
    low = np.nanquantile(values, 0.01, method="higher")
    high = np.nanquantile(values, 0.99, method="lower")
    if low >= high:
        return ~np.isnan(values)
    return np.abs(values - (low + high) / 2) <= 1.5 * (high - low)


def percent_tick(share: float, _: object) -> str:
    return f"{format_number(100 * share)}%"


def plain_ticks(panel: Axes, x: Floats | None = None) -> None:
    """Give a narrow panel a few ticks with thousands separators, unless ``x`` holds years."""
    whole = years = False
    if x is not None and not (x % 1).any():
        whole = True
        years = x.min() >= _FIRST_YEAR and x.max() <= _LAST_YEAR
    long_labels = max(map(abs, panel.get_xlim())) >= 1e5
    panel.xaxis.set_major_locator(
        MaxNLocator(4 if long_labels else 6, steps=[1, 2, 2.5, 5, 10], integer=whole)
    )
    panel.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(
        lambda value, _: f"{value:.0f}" if years else format_number(value, 10)
    )
    panel.yaxis.set_major_formatter(lambda value, _: format_number(value, 10))
    panel.tick_params(color=MUTED, labelsize=9.5, grid_color=FAINT)
    panel.grid()


def log_ticks(axis: Axis, low: float, high: float) -> None:
    """Set an axis to span ``10**low`` to ``10**high``, and label it.

    The axis may have a log scale, or be a linear one on which the data are logarithms.
    """
    if high - low > _SPARSE_TICK_DECADES:
        ticks = list(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]).tick_values(low, high))
    else:
        decades = range(math.floor(low), math.ceil(high))
        ticks = [decade + math.log10(digit) for decade in decades for digit in (1, 2, 5)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    fits_decimals = low > -4.5 and high < 5.5  # labels from 0.0001 to 100,000
    labels = [_decimal_label(tick) if fits_decimals else _power_label(tick) for tick in ticks]

    def position(log10: float) -> float:
        return 10**log10 if axis.get_scale() == "log" else log10

    axis.set_ticks([position(tick) for tick in ticks], labels)
    axis.set_ticks([], minor=True)
    assert axis.axes is not None
    set_limits = axis.axes.set_xlim if axis is axis.axes.xaxis else axis.axes.set_ylim
    set_limits(position(low), position(high))


def _decimal_label(log10: float) -> str:
    return f"{10**log10:,.4g}" if log10 < 3 else f"{10**log10:,.0f}"


def _power_label(log10: float) -> str:
    """Return a label such as 10⁸ or 2×10⁸."""
    exponent = math.floor(log10 + 1e-9)
    digit = round(10 ** (log10 - exponent))
    power = f"10{str(exponent).translate(_SUPERSCRIPTS)}"
    return f"{digit}×{power}" if digit > 1 else power


def stages(names: Sequence[str]) -> list[tuple[str, int, int]]:
    """Group layers by their module paths, and return each large group's name, start and end.

    "layer1.0.conv1" and "layer1.1.bn2" both fall in the stage "layer1". If the paths give no
    useful groups, return single layers at even steps.
    """
    total = len(names)
    for depth in range(1, _LONGEST_PREFIX + 1):
        prefixes = (".".join(name.split(".")[:depth]) for name in names)
        found, start = [], 0
        for prefix, members in groupby(prefixes):
            length = len(list(members))
            if length > _LEAST_STAGE_SHARE * total:
                found.append((prefix, start, start + length))
            start += length
        lengths = [end - first for _, first, end in found]
        if sum(lengths) > total / 2 and max(lengths) <= _LARGEST_STAGE_SHARE * total:
            return found
    step = math.ceil(total / _SINGLE_LAYER_LABELS)
    return [(names[at], at, at + 1) for at in range(0, total, step)]
