"""What the figures have in common."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from dagnorm.io.disk import replacing

PAPER = {"color": "black", "linestyle": "-"}
OURS = {"color": "black", "linestyle": "--"}


def panels(title: str, rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    """Return a figure and its log-log panels, in reading order."""
    figure = Figure(figsize=(4.8 * columns, 3.6 * rows + 0.3), layout="constrained")
    figure.suptitle(title)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.set(xscale="log", yscale="log")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(figure: Figure, path: Path) -> None:
    """Write a PNG with a palette, which is a third of the size."""
    drawn = BytesIO()
    figure.savefig(drawn, format="png", dpi=100)
    image = Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    with replacing(path) as draft:
        image.save(draft, format="png", optimize=True)


def slope(x: Sequence[float], y: Sequence[float]) -> float:
    """Return the least-squares slope of log y against log x."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])
