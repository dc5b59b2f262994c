"""What the columns do to the prediction: over many rows, and in one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from dagnorm._common.arrays import Floats
from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError, holding_notices, suggestion
from dagnorm._common.wording import format_number, percent
from dagnorm.io.tables.categories import factorize_spellings, spelling
from dagnorm.io.tables.dates import in_days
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
    name_text,
    plain_ticks,
    styled,
)
from dagnorm.report.estimator import FittedEstimator, check_fitted

_MOST_ROWS = 2000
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

    For a classifier it is the probability of ``label``: by default the rarer of two classes, or
    each of the four commonest.
    """
    found = Effects.of(estimator, X, label)
    if columns is None:
        order = np.argsort(-estimator.feature_importances_, kind="stable")
        columns = found.rows.columns[order[:_MOST_PANELS]]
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
    """A sample of rows, and each column's part in their predictions.

    Attributes:
        kinds: The kind of each column.
        parts: What ``explain`` gave, without the baseline, by class. A regressor's key is empty.
        unit: The label of the axis that shows the parts.
    """

    rows: pd.DataFrame
    kinds: Mapping[str, str]
    parts: dict[str, pd.DataFrame]
    unit: str

    @classmethod
    def of(cls, estimator: FittedEstimator, X: Any, label: object = None) -> Effects:
        rows = _own_columns(estimator, X)
        rows = rows.sample(min(len(rows), _MOST_ROWS), random_state=0)
        parts = {}
        with holding_notices():
            if hasattr(estimator, "classes_") and hasattr(estimator, "predict_proba"):
                labels = [label]
                if label is None:
                    labels = estimator.classes_[_classes_to_draw(estimator.predict_proba(rows))]
                for one in labels:
                    parts[name_text(spelling(one), 14)] = 100 * estimator.explain(rows, one)
                unit = "change in % chance"
                if len(parts) == 1:
                    unit += f" of {next(iter(parts))!r}"
            else:
                parts[""] = estimator.explain(rows)
                unit = f"change in {_target(estimator)}"
        for name, explained in parts.items():
            parts[name] = explained.iloc[:, 1:].set_axis(rows.columns, axis=1)
        return cls(rows, estimator.column_kinds_, parts, unit)

    @styled
    def figure(self, names: Sequence[str]) -> Figure:
        across = min(len(names), 2)
        down = math.ceil(len(names) / across)
        title = (
            name_text(names[0], 32) if len(names) == 1 else "How each column moves the prediction"
        )
        figure, _ = canvas(title, 0.3 + 2.6 * down, width=NARROW * across)
        figure.axes[0].remove()
        for i, name in enumerate(names):
            panel = figure.add_subplot(down, across, i + 1)
            if len(names) > 1:
                panel.set_title(name_text(name, 32), loc="left", fontsize=10.5)
            values = self._values(name)
            if values is None:
                self._bars(panel, name)
            else:
                self._curves(panel, name, values)
        if len(self.parts) > 1:
            handles = figure.axes[0].get_legend_handles_labels()[0]
            fits_one_line = sum(map(len, self.parts)) < 30 * across
            figure.legend(
                handles,
                self.parts,
                loc="outside lower center",
                ncols=4 if fits_one_line else 2,
                handlelength=1,
                columnspacing=1,
                handletextpad=0.4,
            )
        return figure

    def _values(self, name: str) -> Floats | None:
        """Return a column as floats, unless it is better shown as categories."""
        if self.kinds[name] == "category":
            return None
        column = self.rows[name]
        values = in_days(column) if column.dtype.kind == "M" else column.to_numpy(float)
        return values if len(np.unique(values[~np.isnan(values)])) > 2 else None

    def _curves(self, panel: Axes, name: str, values: Floats) -> None:
        # A few extreme cells would squash the rest into one spot.
        low, high = np.nanquantile(values, [0.01, 0.99])
        shown = (np.abs(values - (low + high) / 2) <= 1.5 * (high - low)) | (low == high)
        shown &= ~np.isnan(values)
        x, groups = values[shown], equal_parts(values[shown], 12, 25)
        panel.axhline(0, color=MUTED, linewidth=0.8)
        alone = len(self.parts) == 1
        for colour, parts in zip(_CLASS_COLOURS, self.parts.values(), strict=False):
            y = parts[name].to_numpy()[shown]
            if alone:
                dots(panel, x, y)
            mean_x = [x[rows].mean() for rows in groups]
            mean_y = [y[rows].mean() for rows in groups]
            panel.plot(mean_x, mean_y, color=INK if alone else colour, linewidth=1.8, label="mean")
        xlabel = name_text(name, 32)
        if hidden := int((~shown).sum()):
            xlabel = f"{name_text(name, 18)} ({hidden:,} missing or extreme)"
        panel.set(xlabel=xlabel, ylabel=self.unit)
        plain_ticks(panel, x)
        if self.kinds[name] == "date":
            places = AutoDateLocator(minticks=2, maxticks=5)
            panel.xaxis.set_major_locator(places)
            panel.xaxis.set_major_formatter(ConciseDateFormatter(places))

    def _bars(self, panel: Axes, name: str) -> None:
        codes, texts = factorize_spellings(self.rows[name])
        levels = pd.Series(["(missing)" if text is None else text for text in texts])[codes]
        most = _MOST_LEVELS if len(self.parts) == 1 else _MOST_LEVELS_BY_CLASS
        commonest = levels.value_counts().index
        parts = pd.DataFrame({key: it[name].to_numpy() for key, it in self.parts.items()})
        means = parts.groupby(levels.to_numpy()).mean().loc[commonest[:most]]
        means, step = means.sort_values(means.columns[0]), 0.7 / len(self.parts)
        for k, (colour, (_, mean)) in enumerate(zip(_CLASS_COLOURS, means.items(), strict=False)):
            at = np.arange(len(mean)) + 0.35 - step * (k + 0.5)
            panel.barh(at, mean, step, color=colour, label="mean")
        panel.axvline(0, color=MUTED, linewidth=0.8)
        plain_ticks(panel)
        panel.set_yticks(range(len(means)), [name_text(level, 16) for level in means.index])
        slack = max(4 - len(means), 0) / 2  # so that one or two bars do not fill the panel
        panel.set(xlabel=self.unit, ylim=(-0.6 - slack, len(means) - 0.4 + slack))
        if len(commonest) > most:
            panel.set_ylabel(f"{most} commonest of {len(commonest):,}")
        panel.grid(False, axis="y")
        panel.tick_params(axis="y", length=0)


@styled
def explanation(estimator: FittedEstimator, row: Any, *, label: object = None) -> Figure:
    """Draw how one row's columns lead from the baseline to its prediction.

    For a classifier that is the probability of ``label``, by default of the predicted class.
    """
    if isinstance(row, pd.Series | dict):
        row = pd.DataFrame([dict(row)])
    row = _own_columns(estimator, [row] if np.ndim(row) == 1 else row)
    if len(row) != 1:
        raise DagnormError(f"An explanation shows one row, not {len(row):,}. Pass X.iloc[[i]].")
    classes = hasattr(estimator, "classes_")
    if classes and label is None:
        label = estimator.predict(row)[0]
    explained = estimator.explain(row, label) if classes else estimator.explain(row)
    baseline, parts = explained.iloc[0, 0], explained.iloc[0, 1:].to_numpy()
    order = np.argsort(-np.abs(parts), kind="stable")[: np.count_nonzero(parts)]
    names = [
        f"{name_text(row.columns[j], 22)} = {_cell_text(row.iloc[0, j])}"
        for j in order[:_MOST_BARS]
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
        panel.xaxis.set_major_formatter(lambda value, _: f"{format_number(100 * value)}%")
    panel.set_yticks([0, *places, len(steps) + 1], ["an average row", *names, "this row"])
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


def _own_columns(estimator: FittedEstimator, X: Any) -> pd.DataFrame:
    """Return the columns that the estimator reads, typed and named as it has them."""
    check_fitted(estimator)
    return estimator._typed(X).set_axis(list(estimator.column_kinds_), axis=1)


def _target(estimator: FittedEstimator) -> str:
    return name_text(estimator.target_name_ or "the label", 20)


def _cell_text(cell: object) -> str:
    if isinstance(cell, Real) and not isinstance(cell, bool) and not np.isnan(value := float(cell)):
        return f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e4 else format_number(value, 4)
    return name_text((spelling(cell) or "(missing)").removesuffix(" 00:00:00"), 20)
