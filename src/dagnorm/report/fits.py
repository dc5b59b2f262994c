"""What a fitted estimator learnt: the columns that it reads, and its λ path."""

import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dagnorm._common.document import format_count
from dagnorm._common.wording import format_number, percent
from dagnorm.report.canvas import (
    BLUE,
    MUTED,
    ORANGE,
    canvas,
    log_ticks,
    name_text,
    percent_tick,
    styled,
)
from dagnorm.report.estimator import FittedEstimator, check_fitted, exposure_name

_MOST_BARS = 20
_ERRORS = {
    "validation": "cross-validated\nrisk",
    "certificate": "compression bound\n(estimated)",
    "training": "training risk",
}


@styled
def importances(regressor: FittedEstimator) -> Figure:
    """Draw each column's share of the effect on the predictions, largest first."""
    check_fitted(regressor)
    shares = regressor.feature_importances_
    names = getattr(regressor, "feature_names_in_", [f"column {j}" for j in range(len(shares))])
    is_feature = [name != exposure_name(regressor) for name in regressor.column_kinds_]
    order = np.argsort(-shares, kind="stable")
    order = order[np.take(is_feature, order)]
    used = int(np.count_nonzero(shares))
    shown = len(order) if len(order) <= _MOST_BARS else min(used, _MOST_BARS - 1)
    labels = [name_text(names[j]) for j in order[:shown]]
    values = list(shares[order[:shown]])
    colours = [BLUE] * shown
    if shown < len(order):
        labels.append(format_count(len(order) - shown, "other column" if shown else "column"))
        values.append(shares[order[shown:]].sum())
        colours.append(MUTED)

    title = f"The model reads {used:,} of {format_count(len(order), 'column')}"
    if not all(is_feature):
        title += " besides the exposure"
    figure, (panel,) = canvas(title, 1.2 + 0.27 * len(values))
    bars = panel.barh(range(len(values)), values, 0.7, color=colours)
    panel.bar_label(bars, list(map(_percent, values)), padding=4, color=MUTED, fontsize=9.5)
    panel.set_yticks(range(len(values)), labels)
    panel.set(xlim=(0, 1.15 * max(values, default=0) or 1), ylim=(len(values) - 0.4, -0.6))
    # The oldest model files have no effects, and give their shares of the path mass instead.
    by_effect = used < 2 or not np.array_equal(shares, regressor.path_shares_)
    panel.set(xlabel="share of the effect" if by_effect else "share of the path mass")
    panel.set_xticks([tick for tick in panel.get_xticks() if tick <= min(panel.get_xlim()[1], 1)])
    panel.xaxis.set_major_formatter(percent_tick)
    panel.tick_params(axis="y", length=0)
    panel.grid(axis="x")
    return figure


def _percent(share: float) -> str:
    return percent(share) if share else "unused"


@styled
def lambda_path(regressor: FittedEstimator) -> Figure:
    """Draw the error, the norm and the size at each λ that was tried, and mark the one kept."""
    check_fitted(regressor)
    path = regressor.lambda_path_
    title = f"The λ path, on which λ = {format_number(path.lam[path.chosen])} was kept"
    figure, panels = canvas(title, 5.6, rows=3)
    # A log scale has no 0. Draw it at a quarter of the least other λ, and label that tick "0".
    lam = np.array(path.lam, float)
    lam[lam == 0] = lam[lam > 0].min(initial=4) / 4
    series = {
        _ERRORS[path.criterion]: path.error,
        "path norm": path.norm,
        "non-zero\nweights": path.size,
    }
    for panel, (label, values) in zip(panels, series.items(), strict=True):
        panel.set(xscale="log", xlim=(lam.min() / 2, lam.max() * 2), ylabel=label)
        panel.axvline(lam[path.chosen], color=ORANGE, linewidth=1)
        panel.plot(lam, values, "o-", color=BLUE, markersize=4, clip_on=False)
        panel.plot(lam[path.chosen], values[path.chosen], "o", color=ORANGE, clip_on=False)
        if 0 < 10 * min(values) < max(values):
            panel.set_yscale("log")
            log_ticks(panel.yaxis, math.log10(min(values)) - 0.2, math.log10(max(values)) + 0.2)
        else:
            panel.set_ylim(0, 1.1 * max(values) or 1)
            panel.yaxis.set_major_locator(MaxNLocator(4, integer=values is path.size))
            panel.yaxis.set_major_formatter(lambda value, _: format_number(value, 6))
        panel.grid()
    last = panels[-1]
    log_ticks(last.xaxis, math.log10(lam.min()) - 0.35, math.log10(lam.max()) + 0.35)
    if 0 in path.lam:
        ticks = zip(last.get_xticks(), last.get_xticklabels(), strict=True)
        kept = {at: text.get_text() for at, text in ticks if at > 3 * lam.min()} | {lam.min(): "0"}
        last.set_xticks(list(kept), list(kept.values()))
    last.invert_xaxis()
    last.set_xlabel("λ, from a strong penalty to a weak one (log scale)")
    figure.align_ylabels()
    return figure
