"""Where a fit is right and where it errs, on the rows that it was scored on."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dagnorm._common.arrays import Floats
from dagnorm._common.wording import format_number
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
from dagnorm.tabular.estimators.evaluation import Evaluation
from dagnorm.tabular.losses import ManyClasses, Quantile, TwoClasses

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
    assert isinstance(found.task, ManyClasses)
    truth = found.y.astype(np.intp)
    predicted = found.task.predicted(found.predictions["network"])[:, 0]
    sizes = np.bincount(truth[truth >= 0], minlength=len(found.task.class_texts))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    place = np.full(len(sizes) + 1, len(shown))
    place[shown] = range(len(shown))
    names = [name_text(found.task.class_texts[k], 14) for k in shown]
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
    if isinstance(found.task, TwoClasses):
        stated, happened, name = _rarer_class(found)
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


@styled
def deciles(found: Evaluation) -> Figure:
    """Set the mean label against the mean prediction, in each tenth of the rows by prediction."""
    if classes := isinstance(found.task, TwoClasses):
        expected, actual, name = _rarer_class(found)
        label = f"share that is '{name}'"
    else:
        expected, actual, label = found.predictions["network"][:, 0], found.y, _target(found)
    parts = np.array_split(_ranked(expected)[::-1], min(10, len(expected)))
    summary: Any = np.mean
    if isinstance(found.task, Quantile):
        summary = partial(np.quantile, q=found.task.quantile)
        label = f"{100 * found.task.quantile:g}% quantile of {label}"
    elif not classes:
        label = f"mean {label}"
    places = np.arange(1, len(parts) + 1)

    figure, (panel,) = canvas("Actual against expected", _HEIGHT, width=NARROW)
    panel.bar(places, [summary(actual[rows]) for rows in parts], 0.75, color=BLUE, label="actual")
    means = [expected[rows].mean() for rows in parts]
    panel.plot(places, means, "o-", color=ORANGE, markersize=5, label="expected")
    plain_ticks(panel)
    panel.set(xlabel="tenth of the rows, by prediction", ylabel=label, xticks=places)
    if classes:
        panel.yaxis.set_major_formatter(lambda share, _: f"{format_number(100 * share)}%")
    panel.grid(False, axis="x")
    panel.legend(loc="upper left")
    return figure


@styled
def lift(found: Evaluation) -> Figure:
    """Draw how much commoner the class is among the rows that rank highest than among all."""
    chances, actual, name = _rarer_class(found)
    taken, hits = _cumulative_hits(chances, actual)
    shown = taken >= min(0.02 * len(actual), taken[-1])  # the very first rows are mostly noise
    lifts = hits / taken / (actual.mean() or 1)

    figure, (panel,) = canvas("Lift", _HEIGHT, width=NARROW)
    panel.plot(taken[shown] / len(actual), lifts[shown], color=BLUE, linewidth=1.8)
    panel.axhline(1, color=INK, linewidth=1)
    panel.set(xlim=(0, 1), ylim=(0, 1.1 * max(lifts[shown].max(), 1)))
    panel.set(xlabel="share of the rows, likeliest first", ylabel=f"times as many '{name}'")
    plain_ticks(panel)
    panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


@styled
def precision_against_recall(found: Evaluation) -> Figure:
    """Draw what each threshold would give, and mark the model's own."""
    chances, actual, name = _rarer_class(found)
    taken, hits = _cumulative_hits(chances, actual)
    own, recalls = found.scores["network"], hits / (actual.sum() or 1)

    figure, (panel,) = canvas("Precision against recall", _HEIGHT, width=NARROW)
    panel.plot(recalls, hits / taken, color=BLUE, linewidth=1.8)
    panel.axhline(actual.mean(), color=INK, linewidth=1)
    if own.recall is not None and own.precision is not None:
        panel.plot(own.recall, own.precision, "o", color=ORANGE, markersize=7, clip_on=False)
    panel.set(xlim=(0, 1), ylim=(0, 1.02))
    panel.set(xlabel=f"recall: share of '{name}' found", ylabel="precision: share of finds right")
    plain_ticks(panel)
    for axis in panel.xaxis, panel.yaxis:
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _rarer_class(found: Evaluation) -> tuple[Floats, Floats, str]:
    """Return each row's predicted chance of the rarer class, whether it has it, and its name."""
    assert isinstance(found.task, TwoClasses)
    rarer = found.task.rarer
    name = name_text(found.task.class_texts[rarer], 16)
    return found.predictions["network"][:, rarer], 1.0 * (found.y == rarer), name


def _ranked(predictions: Floats) -> Any:
    """Return the rows from the highest prediction down. Ties are in random order."""
    shuffled = np.random.default_rng(0).permutation(len(predictions))
    return shuffled[np.argsort(-predictions[shuffled], kind="stable")]


def _cumulative_hits(chances: Floats, actual: Floats) -> tuple[Floats, Floats]:
    """Return the rows and the hits at or above each threshold, for 500 thresholds at most."""
    order = _ranked(chances)
    ends = np.flatnonzero(np.diff(chances[order], append=-1))
    ends = ends[np.unique(np.geomspace(1, len(ends), 500).round().astype(int)) - 1]
    return ends + 1.0, np.cumsum(actual[order])[ends]


def _target(found: Evaluation) -> str:
    return name_text(found.estimator.target_name_ or "label", 24)
