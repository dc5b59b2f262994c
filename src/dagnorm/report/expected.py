"""Actual against expected: by the predicted rate, and by the levels of a column."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from dagnorm._common.document import format_count
from dagnorm.report.canvas import (
    BLUE,
    FAINT,
    NARROW,
    ORANGE,
    canvas,
    name_text,
    percent_tick,
    plain_ticks,
    styled,
)
from dagnorm.report.effects import PANEL_HEIGHT
from dagnorm.report.fit_results import FitResults
from dagnorm.report.levels import as_numbers, bands, categories
from dagnorm.report.outcomes import Outcomes

_HEIGHT = 3.4
_MOST_CATEGORIES, _MOST_BANDS = 10, 6
_HEADROOM = 1.15


@styled
def deciles(fit: FitResults) -> Figure:
    """Set the labels against the predictions, in each tenth from the lowest prediction up."""
    outcomes = Outcomes.of(fit)
    tenths = outcomes.tenths()
    places = np.arange(1, len(tenths) + 1)
    expected = outcomes.rates(outcomes.expected, tenths)
    if fit.quantile is None:
        actual = outcomes.rates(outcomes.actual, tenths)
        capped = outcomes.rates(outcomes.capped, tenths)
    else:
        actual = capped = np.array([np.quantile(fit.y[rows], fit.quantile) for rows in tenths])

    figure, (panel,) = canvas("Actual against expected", _HEIGHT, width=NARROW)
    panel.bar(places, capped, 0.75, color=BLUE, label="actual")
    panel.plot(places, expected, "o-", color=ORANGE, markersize=5, label="expected")
    if (margins := outcomes.margins(tenths)).any():
        panel.vlines(places, (expected - margins).clip(0), expected + margins, ORANGE, linewidth=1)
    if (capped < actual).any():
        # What the very large labels add may run off the chart, so that it flattens nothing.
        panel.set_ylim(0, _HEADROOM * panel.get_ylim()[1])
        label = _large_labels(outcomes)
        panel.bar(places, actual - capped, 0.75, bottom=capped, color=FAINT, label=label)
    plain_ticks(panel)
    xlabel = "tenth of the rows, by prediction"
    if fit.exposure_name is not None:
        xlabel = "tenth of the exposure, by rate"
    panel.set(xlabel=xlabel, ylabel=_rate_name(fit), xticks=places)
    if fit.rarer is not None:
        panel.yaxis.set_major_formatter(percent_tick)
    panel.grid(False, axis="x")
    panel.legend(loc="upper left")
    return figure


@styled
def by_level(fit: FitResults, name: str, order: Sequence[str] = ()) -> Figure:
    """Set the actual rate against the expected one, in each category or band of a column.

    Categories are listed in the given ``order``, and any others after those.
    """
    outcomes = Outcomes.of(fit)
    column = fit.X.iloc[:, list(fit.estimator.column_kinds_).index(name)]
    values = as_numbers(column, fit.estimator.column_kinds_[name])
    levels = categories(column) if values is None else bands(column, values, _MOST_BANDS)
    levels = [(text, rows) for text, rows in levels if outcomes.exposure[rows].any()]
    shown = levels[:_MOST_CATEGORIES]
    shown.sort(key=lambda level: order.index(level[0]) if level[0] in order else len(order))
    groups, places = [rows for _, rows in shown], np.arange(len(shown))
    expected, margins = outcomes.rates(outcomes.expected, groups), outcomes.margins(groups)
    actual = outcomes.rates(outcomes.actual, groups)
    capped = outcomes.rates(outcomes.capped, groups)

    figure, (panel,) = canvas(f"Actual by {name_text(name, 22)}", PANEL_HEIGHT, width=NARROW)
    panel.barh(places, capped, 0.7, color=BLUE)
    panel.plot(expected, places, "o", color=ORANGE, markersize=5)
    panel.hlines(places, (expected - margins).clip(0), expected + margins, ORANGE, linewidth=1)
    # The wide margin of a small level may run off the chart.
    reach = min((expected + margins).max(), 2 * expected.max())
    panel.set_xlim(0, 1.05 * max(*capped, reach) or 1)
    panel.barh(places, actual - capped, 0.7, left=capped, color=FAINT)
    plain_ticks(panel)
    panel.set_yticks(
        places, [name_text(text, 24 if values is not None else 16) for text, _ in shown]
    )
    slack = max(4 - len(shown), 0) / 2  # so that one or two bars do not fill the panel
    panel.set(xlabel=_rate_name(fit), ylim=(len(shown) - 0.4 + slack, -0.6 - slack))
    if len(levels) > len(shown):
        panel.set_ylabel(f"{len(shown)} commonest of {len(levels):,}")
    if fit.rarer is not None:
        panel.xaxis.set_major_formatter(percent_tick)
    panel.grid(False, axis="y")
    panel.tick_params(axis="y", length=0)
    return figure


def _rate_name(fit: FitResults) -> str:
    if fit.rarer is not None:
        return f"share that is '{name_text(fit.rarer.name, 16)}'"
    target = name_text(fit.estimator.target_name_ or "label", 20)
    if fit.quantile is not None:
        return f"{100 * fit.quantile:g}% quantile of {target}"
    if fit.exposure_name is not None:
        return f"{name_text(target, 16)} / {name_text(fit.exposure_name, 12)}"
    return f"mean {target}"


def _large_labels(outcomes: Outcomes) -> str:
    return f"from {format_count(outcomes.large_labels, 'very large label')}"
