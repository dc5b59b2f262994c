"""What the columns do to the prediction: over many rows, and in one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from dagnorm._common.arrays import Floats
from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError, holding_notices, suggestion
from dagnorm._common.wording import format_number, percent, quote_list
from dagnorm.io.tables.categories import spelling
from dagnorm.report.canvas import (
    BLUE,
    GREEN,
    INK,
    MUTED,
    NARROW,
    ORANGE,
    PURPLE,
    canvas,
    dots,
    equal_parts,
    is_ordinary,
    name_text,
    percent_tick,
    plain_ticks,
    styled,
)
from dagnorm.report.estimator import FittedEstimator, exposure_name, has_log_link, own_columns
from dagnorm.report.levels import as_numbers, categories, cell_text
from dagnorm.report.outcomes import Rows

PANEL_HEIGHT = 2.9
_MOST_ROWS = 20_000  # that a column's values are taken from
_VARIED_ROWS = 500
_MOST_PANELS = 6
_MOST_LEVELS, _MOST_LEVELS_BY_CLASS = 10, 7  # of a category, in one panel
_MOST_BARS = 10  # in the explanation of a row
_CLASS_COLOURS = (BLUE, ORANGE, GREEN, PURPLE)


def effects(
    estimator: FittedEstimator,
    X: Any,
    columns: Sequence[str | int] | None = None,
    *,
    label: object = None,
) -> Figure:
    """Draw how each column moves the prediction on these rows, by default for the top six.

    This is the partial dependence: up to 500 rows are predicted again while one column alone
    changes, so a monotone column is drawn monotone. Lines and bars are means. Dots are single rows,
    which spread where a column acts together with others.

    Under a log link the effect is a factor on the rate. For a classifier it is the change in the
    probability of ``label``: by default the rarer of two classes, or each of the four commonest.
    """
    found = Effects.of(estimator, X, label)
    if columns is None:
        order = np.argsort(-estimator.feature_importances_, kind="stable")
        ranked = [name for name in found.rows.columns[order] if name != exposure_name(estimator)]
        columns = ranked[:_MOST_PANELS]
    names = [columns] if isinstance(columns, str) else list(map(str, columns))
    if not names:
        raise DagnormError("The list of columns is empty. Name one that the model was fitted on.")
    for name in names:
        if name not in found.rows:
            hint = suggestion(name, found.rows.columns) or " Name one that it was fitted on."
            raise DagnormError(f"The model has no column {name!r}.{hint}")
    return found.figure(names)


@dataclass(frozen=True)
class Effects:
    """The partial dependence of a model's predictions on each column (Friedman, 2001).

    A column's values are put in groups. Some rows are predicted again with a value from each
    group in turn, while their other cells stay. So a monotone model gives a monotone curve.

    Attributes:
        rows: A sample of the user's rows, in random order.
        classes: The name and the position of each class to draw. A regressor has none.
    """

    estimator: FittedEstimator
    rows: pd.DataFrame
    classes: dict[str, int]

    @classmethod
    def of(cls, estimator: FittedEstimator, X: Any, label: object = None) -> Effects:
        rows = own_columns(estimator, X)
        rows = rows.sample(min(len(rows), _MOST_ROWS), random_state=0).reset_index(drop=True)
        classes = {}
        if hasattr(estimator, "classes_") and hasattr(estimator, "predict_proba"):
            texts = [str(spelling(one)) for one in estimator.classes_]
            if label is None:
                with holding_notices():
                    positions = _classes_to_draw(estimator.predict_proba(rows))
            elif spelling(label) in texts:
                positions = [texts.index(str(spelling(label)))]
            else:
                raise DagnormError(f"label names {label!r}. Give one of {quote_list(texts)}.")
            classes = {texts[k]: k for k in positions}
        return cls(estimator, rows, classes)

    @styled
    def figure(self, names: Sequence[str]) -> Figure:
        across = min(len(names), 2)
        down = math.ceil(len(names) / across)
        title = (
            name_text(names[0], 32) if len(names) == 1 else "How each column moves the prediction"
        )
        figure, _ = canvas(title, PANEL_HEIGHT * down, width=NARROW * across)
        figure.axes[0].remove()
        for i, name in enumerate(names):
            panel = figure.add_subplot(down, across, i + 1)
            if len(names) > 1:
                panel.set_title(name_text(name, 32), loc="left", fontsize=10.5)
            values = as_numbers(self.rows[name], self.estimator.column_kinds_[name])
            if values is None:
                self._bars(panel, name)
            else:
                self._curves(panel, name, values)
        if len(self.classes) > 1:
            handles = figure.axes[0].get_legend_handles_labels()[0]
            texts = [name_text(text, 14) for text in self.classes]
            fits_one_line = sum(map(len, texts)) < 30 * across
            figure.legend(
                handles,
                texts,
                loc="outside lower center",
                ncols=4 if fits_one_line else 2,
                handlelength=1,
                columnspacing=1,
                handletextpad=0.4,
            )
        return figure

    @property
    def _as_factors(self) -> bool:
        return has_log_link(self.estimator)

    @property
    def _unit(self) -> str:
        if len(self.classes) == 1:
            return f"change in % chance of {name_text(next(iter(self.classes)), 14)!r}"
        if self.classes:
            return "change in % chance"
        if not self._as_factors:
            return f"change in {_target(self.estimator)}"
        if exposure_name(self.estimator) is None:
            return f"factor on {_target(self.estimator)}"
        return "factor on the rate"

    def _responses(self, rows: pd.DataFrame) -> Floats:
        """Predict, as (rows, curves), on the scale on which effects are averaged."""
        with holding_notices():
            if hasattr(self.estimator, "predict_proba"):
                return 100 * self.estimator.predict_proba(rows)[:, list(self.classes.values())]
            predictions = self.estimator.predict(rows).astype(float)[:, None]
        return np.log(predictions) if self._as_factors else predictions

    def _effects(self, name: str, groups: list[Rows]) -> tuple[Floats, Floats]:
        """Return the mean effect of each group, and the effect of their own cell on the first rows.

        Both are measured from the mean over the groups, and have a column for each curve.
        """
        varied, rng = self.rows[:_VARIED_ROWS], np.random.default_rng(0)
        responses = []
        for group in groups:
            changed = varied.copy()
            changed[name] = self.rows[name].array[rng.choice(group, len(varied))]
            responses.append(self._responses(changed))
        centres = np.average(responses, axis=0, weights=[len(group) for group in groups])
        means = np.mean(responses - centres, axis=1)
        own = self._responses(varied) - centres
        return (np.exp(means), np.exp(own)) if self._as_factors else (means, own)

    def _curves(self, panel: Axes, name: str, values: Floats) -> None:
        is_shown = is_ordinary(values)
        shown = np.flatnonzero(is_shown)
        groups = [shown[part] for part in equal_parts(values[shown], 12, 25)]
        means, own = self._effects(name, groups)
        panel.axhline(1 if self._as_factors else 0, color=MUTED, linewidth=0.8)
        alone = means.shape[1] == 1
        if alone:
            dotted = shown[shown < len(own)]
            dots(panel, values[dotted], own[dotted, 0])
        middles = [values[rows].mean() for rows in groups]
        for colour, curve in zip(_CLASS_COLOURS, means.T, strict=False):
            panel.plot(middles, curve, color=INK if alone else colour, linewidth=1.8, label="mean")
        xlabel = name_text(name, 32)
        if hidden := int((~is_shown).sum()):
            xlabel = f"{name_text(name, 18)} ({hidden:,} missing or extreme)"
        panel.set(xlabel=xlabel, ylabel=self._unit)
        plain_ticks(panel, values[shown])
        if self._as_factors:
            panel.yaxis.set_major_formatter(_factor_tick)
        if self.estimator.column_kinds_[name] == "date":
            places = AutoDateLocator(minticks=2, maxticks=5)
            panel.xaxis.set_major_locator(places)
            panel.xaxis.set_major_formatter(ConciseDateFormatter(places))

    def by_category(self, name: str) -> tuple[list[str], Floats]:
        """Return the commonest categories and their mean effects, from the lowest effect up."""
        most = _MOST_LEVELS_BY_CLASS if len(self.classes) > 1 else _MOST_LEVELS
        levels = categories(self.rows[name])[:most]
        means, _ = self._effects(name, [rows for _, rows in levels])
        order = np.argsort(means[:, 0], kind="stable")
        return [levels[k][0] for k in order], means[order]

    def _bars(self, panel: Axes, name: str) -> None:
        levels = categories(self.rows[name])
        shown, means = self.by_category(name)
        no_effect, step = 1 if self._as_factors else 0, 0.7 / means.shape[1]
        panel.use_sticky_edges = False
        for k, (colour, mean) in enumerate(zip(_CLASS_COLOURS, means.T, strict=False)):
            at = np.arange(len(mean)) + 0.35 - step * (k + 0.5)
            panel.barh(at, mean - no_effect, step, left=no_effect, color=colour, label="mean")
        panel.axvline(no_effect, color=MUTED, linewidth=0.8)
        plain_ticks(panel)
        if self._as_factors:
            panel.locator_params(axis="x", nbins=4)
            panel.xaxis.set_major_formatter(_factor_tick)
        panel.set_yticks(range(len(shown)), [name_text(text, 16) for text in shown])
        slack = max(4 - len(shown), 0) / 2  # so that one or two bars do not fill the panel
        panel.set(xlabel=self._unit, ylim=(-0.6 - slack, len(shown) - 0.4 + slack))
        if len(levels) > len(shown):
            panel.set_ylabel(f"{len(shown)} commonest of {len(levels):,}")
        panel.grid(False, axis="y")
        panel.tick_params(axis="y", length=0)


@styled
def explanation(estimator: FittedEstimator, row: Any, *, label: object = None) -> Figure:
    """Draw how one row's columns lead from the baseline to its prediction.

    For a classifier that is the probability of ``label``, by default of the predicted class.
    """
    if isinstance(row, pd.Series | dict):
        row = pd.DataFrame([dict(row)])
    row = own_columns(estimator, [row] if np.ndim(row) == 1 else row)
    if len(row) != 1:
        raise DagnormError(f"An explanation shows one row, not {len(row):,}. Pass X.iloc[[i]].")
    classes = hasattr(estimator, "classes_")
    if classes and label is None:
        label = estimator.predict(row)[0]
    explained = estimator.explain(row, label) if classes else estimator.explain(row)
    baseline, parts = explained.iloc[0, 0], explained.iloc[0, 1:].to_numpy()
    order = np.argsort(-np.abs(parts), kind="stable")[: np.count_nonzero(parts)]
    names = [
        f"{name_text(row.columns[j], 22)} = {cell_text(row.iloc[0, j])}" for j in order[:_MOST_BARS]
    ]
    steps = list(parts[order[:_MOST_BARS]])
    if len(rest := order[_MOST_BARS:]):
        names.append(format_count(len(rest), "other column"))
        steps.append(parts[rest].sum())

    written = percent if classes else format_number
    total = baseline + parts.sum()
    what = f"the chance of {name_text(spelling(label), 20)!r}" if classes else _target(estimator)
    figure, (panel,) = canvas(f"Why {what} is put at {written(total)}", 1.7 + 0.3 * len(steps))
    starts, places = baseline + np.cumsum([0, *steps[:-1]]), np.arange(1, len(steps) + 1)
    colours = [BLUE if step > 0 else ORANGE for step in steps]
    panel.use_sticky_edges = False
    panel.barh(places, steps, 0.65, left=starts[: len(steps)], color=colours)
    panel.plot([baseline, total], [0, len(steps) + 1], "o", color=INK)
    panel.axvline(baseline, color=MUTED, linewidth=0.8)
    plain_ticks(panel)
    if classes:
        panel.xaxis.set_major_formatter(percent_tick)
    panel.set_yticks([0, *places, len(steps) + 1], ["baseline", *names, "this row"])
    panel.set(ylim=(len(steps) + 1.6, -0.6))
    amounts = [
        written(baseline),
        *(("−" if step < 0 else "+") + written(abs(step)) for step in steps),
        written(total),
    ]
    side = panel.secondary_yaxis("right")
    side.set_ticks(range(len(amounts)), amounts)
    side.spines[:].set_visible(False)
    for axes in panel, side:
        axes.tick_params(axis="y", length=0)
    panel.grid(False, axis="y")
    return figure


def _classes_to_draw(probabilities: Floats) -> list[int]:
    """Return the position of the rarer of two classes, or those of the commonest of more."""
    commonest = np.argsort(-probabilities.mean(axis=0), kind="stable").tolist()
    if len(commonest) == 2:
        return commonest[1:]
    return sorted(commonest[: len(_CLASS_COLOURS)])


def _factor_tick(factor: float, _: object) -> str:
    return f"×{format_number(factor, 6)}"


def _target(estimator: FittedEstimator) -> str:
    return name_text(estimator.target_name_ or "the label", 20)
