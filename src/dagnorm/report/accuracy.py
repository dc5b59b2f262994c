"""Where a fit is right and where it errs, on the rows that it was scored on."""

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dagnorm._common.arrays import Floats, Mask
from dagnorm.report.canvas import (
    BLUE,
    INK,
    MUTED,
    NARROW,
    ORANGE,
    canvas,
    dots,
    equal_parts,
    is_ordinary,
    log_ticks,
    name_text,
    plain_ticks,
    styled,
)
from dagnorm.report.fit_results import FitResults
from dagnorm.report.outcomes import rank_rows

_MOST_CLASSES = 10
_HEIGHT = 3.4
_DARK_CELL = 0.6  # a cell with more of its class's rows is dark enough for white text
_MOST_LEVEL_LETTERS = 26  # names that are longer together are slanted
_NOISY_SHARE = 0.02  # the lift among fewer of the rows is mostly noise
_MOST_THRESHOLDS = 500


@styled
def predicted_against_actual(found: FitResults) -> Figure:
    figure, (panel,) = canvas("Predicted against actual", _HEIGHT, width=NARROW)
    predicted, target = found.predictions["network"][:, 0], _target(found)
    pairs = np.array([found.y, predicted])
    is_logarithmic = found.power is not None and 0 < 10 * pairs.min() < pairs.max()
    shown = is_ordinary(np.log(found.y) if is_logarithmic else found.y)
    dots(panel, found.y[shown], predicted[shown])
    ends = pairs[:, shown].min(), pairs[:, shown].max()
    panel.plot(ends, ends, color=INK, linewidth=1)
    panel.set(xlabel=f"actual {target}{_left_out(shown)}", ylabel=f"predicted {target}")
    plain_ticks(panel)
    if is_logarithmic:
        panel.set(xscale="log", yscale="log")
        for axis in panel.xaxis, panel.yaxis:
            log_ticks(axis, np.log10(ends[0]) - 0.1, np.log10(ends[1]) + 0.1)
    return figure


@styled
def residuals(found: FitResults) -> Figure:
    figure, (panel,) = canvas("The errors", _HEIGHT, width=NARROW)
    predicted = found.predictions["network"][:, 0]
    errors, parts = found.y - predicted, equal_parts(predicted, 40, 12)
    shown = is_ordinary(errors)
    dots(panel, predicted[shown], errors[shown])
    low, high = np.transpose([np.quantile(errors[rows], [0.1, 0.9]) for rows in parts])
    at = [predicted.min(), *(predicted[rows].mean() for rows in parts), predicted.max()]
    low, high = (np.pad(edge, 1, "edge") for edge in (low, high))
    panel.fill_between(at, low, high, color=ORANGE, alpha=0.22, linewidth=0)
    panel.axhline(0, color=INK, linewidth=1)
    panel.set(
        xlabel=f"predicted {_target(found)}{_left_out(shown)}", ylabel="actual less predicted"
    )
    plain_ticks(panel)
    return figure


@styled
def confusion(found: FitResults) -> Figure:
    """Count the rows by true and predicted class. Rare classes and unseen ones are pooled."""
    assert found.predicted_classes is not None
    truth, predicted = found.y.astype(np.intp), found.predicted_classes
    sizes = np.bincount(truth[truth >= 0], minlength=len(found.classes))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    others = len(shown)
    place = np.full(len(sizes) + 1, others)  # the last entry serves an unseen class, which is −1
    place[shown] = range(len(shown))
    names = [name_text(found.classes[k], 14) for k in shown]
    if others in place[truth] or others in place[predicted]:
        names.append("(others)")
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (place[truth], place[predicted]), 1)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)

    figure, (panel,) = canvas("Right and wrong answers", _HEIGHT, width=NARROW)
    colours = LinearSegmentedColormap.from_list("", ["#f5f7fa", BLUE])
    panel.pcolormesh(shares, cmap=colours, vmin=0, vmax=1, edgecolors="white")
    size = min(11, 270 / len(names) / max(len(f"{counts.max():,}"), 3))
    for (row, column), count in np.ndenumerate(counts):
        colour = INK if count else MUTED
        if shares[row, column] > _DARK_CELL:
            colour = "white"
        text = f"{count:,}" if count or len(names) < 6 else ""
        panel.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=size)
    middles = np.arange(len(names)) + 0.5
    if max(map(len, names)) * len(names) > _MOST_LEVEL_LETTERS:
        panel.set_xticks(middles, names, rotation=45, ha="right", rotation_mode="anchor")
    else:
        panel.set_xticks(middles, names)
    panel.set_yticks(middles, names)
    panel.set(xlabel="predicted", ylabel="actual", ylim=(len(names), 0))
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    return figure


@styled
def calibration(found: FitResults) -> Figure:
    """Set probabilities against frequencies: of the rarer of two classes, or of the answer."""
    probabilities = found.predictions["network"]
    if found.rarer is not None:
        stated, happened, name = _rarer_class(found)
        labels = f"predicted chance of '{name}'", f"share that was '{name}'"
    else:
        stated, happened = probabilities.max(axis=1), probabilities.argmax(axis=1) == found.y
        labels = "predicted chance of being right", "share that was right"
    parts = equal_parts(stated, 25, 10)
    x = np.array([stated[rows].mean() for rows in parts])
    y = np.array([happened[rows].mean() for rows in parts])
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
def lift(found: FitResults) -> Figure:
    """Draw how much commoner the class is among the rows that rank highest than among all."""
    chances, actual, name = _rarer_class(found)
    taken, hits = _cumulative_hits(chances, actual)
    shown = taken >= min(_NOISY_SHARE * len(actual), taken[-1])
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
def precision_against_recall(found: FitResults) -> Figure:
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


def _rarer_class(found: FitResults) -> tuple[Floats, Floats, str]:
    """Return each row's predicted chance of the rarer class, whether it has it, and its name."""
    assert found.rarer is not None
    position = found.rarer.position
    actual = (found.y == position).astype(float)
    return found.predictions["network"][:, position], actual, name_text(found.rarer.name, 16)


def _cumulative_hits(chances: Floats, actual: Floats) -> tuple[Floats, Floats]:
    """Return the rows and the hits at or above each threshold."""
    order = rank_rows(chances)
    ends = np.flatnonzero(np.diff(chances[order], append=-1))  # the last row with each chance
    ends = ends[np.unique(np.geomspace(1, len(ends), _MOST_THRESHOLDS).round().astype(int)) - 1]
    return ends + 1.0, np.cumsum(actual[order])[ends]


def _left_out(shown: Mask) -> str:
    return "" if shown.all() else f"\n({np.count_nonzero(~shown):,} extreme, not drawn)"


def _target(found: FitResults) -> str:
    return name_text(found.estimator.target_name_ or "label", 24)
