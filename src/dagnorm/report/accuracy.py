"""Where a fit is right and where it errs, on the rows that it was scored on."""

from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dagnorm.estimators.evaluation import Evaluation
from dagnorm.report.canvas import (
    BLUE,
    INK,
    MUTED,
    NARROW,
    ORANGE,
    canvas,
    dots,
    equal_parts,
    name_text,
    plain_ticks,
    styled,
)

_MOST_CLASSES = 10
_HEIGHT = 3.4


@styled
def predicted_against_actual(found: Evaluation) -> Figure:
    figure, (panel,) = canvas("Predicted against actual", _HEIGHT, width=NARROW)
    predicted, target = found.predictions["network"][:, 0], _target(found)
    dots(panel, found.y, predicted)
    ends = min(found.y.min(), predicted.min()), max(found.y.max(), predicted.max())
    panel.plot(ends, ends, color=INK, linewidth=1)
    panel.set(xlabel=f"actual {target}", ylabel=f"predicted {target}")
    plain_ticks(panel)
    return figure


@styled
def residuals(found: Evaluation) -> Figure:
    figure, (panel,) = canvas("The errors", _HEIGHT, width=NARROW)
    predicted = found.predictions["network"][:, 0]
    errors, parts = found.y - predicted, equal_parts(predicted, 40, 12)
    dots(panel, predicted, errors)
    low, high = np.transpose([np.quantile(errors[rows], [0.1, 0.9]) for rows in parts])
    at = [predicted.min(), *(predicted[rows].mean() for rows in parts), predicted.max()]
    low, high = (np.pad(edge, 1, "edge") for edge in (low, high))
    panel.fill_between(at, low, high, color=ORANGE, alpha=0.22, linewidth=0)
    panel.axhline(0, color=INK, linewidth=1)
    panel.set(xlabel=f"predicted {_target(found)}", ylabel="actual less predicted")
    plain_ticks(panel)
    return figure


@styled
def confusion(found: Evaluation) -> Figure:
    """Count the rows by true and predicted class. Rare classes and unseen ones are pooled."""
    truth, predicted = found.y.astype(np.intp), found.predictions["network"].argmax(axis=1)
    sizes = np.bincount(truth[truth >= 0], minlength=len(found.classes))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    place = np.full(len(sizes) + 1, len(shown))
    place[shown] = range(len(shown))
    names = [name_text(found.classes[k], 14) for k in shown]
    names += ["(others)"] * int(max(place[truth].max(), place[predicted].max()) == len(shown))
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (place[truth], place[predicted]), 1)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)

    figure, (panel,) = canvas("Right and wrong answers", _HEIGHT, width=NARROW)
    colours = LinearSegmentedColormap.from_list("", ["#f5f7fa", BLUE])
    panel.pcolormesh(shares, cmap=colours, vmin=0, vmax=1, edgecolors="white")
    size = min(11, 270 / len(names) / max(len(f"{counts.max():,}"), 3))
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else INK if count else MUTED
        text = f"{count:,}" if count or len(names) < 6 else ""
        panel.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=size)
    crowded = max(map(len, names)) * len(names) > 26
    slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    panel.set_xticks(np.arange(len(names)) + 0.5, names, **slant)
    panel.set_yticks(np.arange(len(names)) + 0.5, names)
    panel.set(xlabel="predicted", ylabel="actual", ylim=(len(names), 0))
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    return figure


@styled
def calibration(found: Evaluation) -> Figure:
    """Set probabilities against frequencies: of the rarer of two classes, or of the answer."""
    probabilities = found.predictions["network"]
    if len(found.classes) == 2:
        rarer = int(found.predictions["constant"][0].argmin())
        stated, happened = probabilities[:, rarer], found.y == rarer
        name = name_text(found.classes[rarer], 16)
        labels = f"predicted chance of '{name}'", f"share that was '{name}'"
    else:
        stated, happened = probabilities.max(axis=1), probabilities.argmax(axis=1) == found.y
        labels = "predicted chance of being right", "share that was right"
    parts = equal_parts(stated, 25, 10)
    x, y = (np.array([it[rows].mean() for rows in parts]) for it in (stated, happened))
    noise = np.sqrt(y * (1 - y) / [len(rows) for rows in parts])

    figure, (panel,) = canvas("Are the probabilities right?", _HEIGHT, width=NARROW)
    top = min(1.15 * max(*x, *(y + noise)), 1)
    panel.plot([0, top], [0, top], color=INK, linewidth=1)
    panel.errorbar(x, y, noise, fmt="o", color=BLUE, markersize=5, elinewidth=1)
    panel.set(xlabel=labels[0], ylabel=labels[1])
    plain_ticks(panel)
    for axis in panel.xaxis, panel.yaxis:
        axis.set_major_formatter(PercentFormatter(1, decimals=int(top < 0.05)))
    return figure


def _target(found: Evaluation) -> str:
    return name_text(found.estimator.target_name_ or "label", 24)
