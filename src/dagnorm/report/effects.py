"""What the columns do to the prediction: over many rows, and in one."""

from __future__ import annotations

from collections.abc import Sequence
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
from dagnorm.io.tables.categories import spelled, spelling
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
from dagnorm.report.fits import fitted

_MOST_ROWS, _MOST_LEVELS, _MOST_PANELS, _MOST_BARS = 2000, 10, 6, 10
_CLASS_COLOURS = (BLUE, ORANGE, GREEN, PURPLE)


def effects(
    estimator: Any, X: Any, columns: Sequence[Any] | None = None, *, label: Any = None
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
    for name in names or [""]:
        if name not in found.rows:
            hint = suggestion(name, found.rows.columns) or " Name one that it was fitted on."
            raise DagnormError(f"The model has no column {name!r}.{hint}")
    return found.figure(names)


@dataclass(frozen=True)
class Effects:
    """Some ``rows``, and their ``parts`` from ``explain``, for the prediction or by class."""

    rows: pd.DataFrame
    kinds: dict[str, str]
    parts: dict[str, pd.DataFrame]
    unit: str

    @classmethod
    def of(cls, estimator: Any, X: Any, label: Any = None) -> Effects:
        rows = _own_columns(estimator, X)
        rows = rows.sample(min(len(rows), _MOST_ROWS), random_state=0)
        with holding_notices():
            if not hasattr(estimator, "classes_"):
                parts, unit = {"": estimator.explain(rows)}, f"change in {_target(estimator)}"
            else:
                common = np.argsort(-estimator.predict_proba(rows).mean(axis=0), kind="stable")
                chosen = estimator.classes_[common[1:] if len(common) == 2 else np.sort(common[:4])]
                parts = {
                    name_text(spelling(it), 14): 100 * estimator.explain(rows, it)
                    for it in (chosen if label is None else [label])
                }
                unit = f"change in % chance{f' of {next(iter(parts))!r}' * (len(parts) == 1)}"
        parts = {name: it.iloc[:, 1:].set_axis(rows.columns, axis=1) for name, it in parts.items()}
        return cls(rows, estimator.column_kinds_, parts, unit)

    @styled
    def figure(self, names: Sequence[str]) -> Figure:
        across = min(len(names), 2)
        down = -(-len(names) // across)
        title = (
            name_text(names[0], 32) if len(names) == 1 else "How each column moves the prediction"
        )
        figure, _ = canvas(title, 0.3 + 2.6 * down, width=NARROW * across)
        figure.axes[0].remove()
        for i, name in enumerate(names):
            panel = figure.add_subplot(down, across, i + 1)
            panel.set_title(name_text(name, 32) * (len(names) > 1), loc="left", fontsize=10.5)
            if (values := self._values(name)) is None:
                self._bars(panel, name)
            else:
                self._curves(panel, name, values)
        if len(self.parts) > 1:
            handles = figure.axes[0].get_legend_handles_labels()[0]
            spacing: Any = {"handlelength": 1, "columnspacing": 1, "handletextpad": 0.4}
            wide = sum(map(len, self.parts)) < 30 * across
            figure.legend(
                handles, self.parts, loc="outside lower center", ncols=4 if wide else 2, **spacing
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
        for colour, parts in zip(_CLASS_COLOURS, self.parts.values(), strict=False):
            y, alone = parts[name].to_numpy()[shown], len(self.parts) == 1
            if alone:
                dots(panel, x, y)
            means = ([it[rows].mean() for rows in groups] for it in (x, y))
            panel.plot(*means, color=INK if alone else colour, linewidth=1.8, label="mean")
        hidden = int((~shown).sum())
        remark = f" ({hidden:,} missing or extreme)" * bool(hidden)
        panel.set(xlabel=f"{name_text(name, 18 if hidden else 32)}{remark}", ylabel=self.unit)
        plain_ticks(panel, x)
        if self.kinds[name] == "date":
            panel.xaxis.set_major_locator(places := AutoDateLocator(minticks=2, maxticks=5))
            panel.xaxis.set_major_formatter(ConciseDateFormatter(places))

    def _bars(self, panel: Axes, name: str) -> None:
        codes, texts = spelled(self.rows[name])
        levels = pd.Series(["(missing)" if text is None else text for text in texts])[codes]
        most = _MOST_LEVELS if len(self.parts) == 1 else 7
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
        panel.set(
            xlabel=self.unit,
            ylim=(-0.6 - (slack := max(4 - len(means), 0) / 2), len(means) - 0.4 + slack),
        )
        panel.set_ylabel(f"{most} commonest of {len(commonest):,}" * (len(commonest) > most))
        panel.grid(False, axis="y")
        panel.tick_params(axis="y", length=0)


@styled
def explanation(estimator: Any, row: Any, *, label: Any = None) -> Figure:
    """Draw how one row's columns lead from the baseline to its prediction.

    For a classifier that is the probability of ``label``, by default of the predicted class.
    """
    if isinstance(row, pd.Series | dict):
        row = pd.DataFrame([dict(row)])
    row = _own_columns(estimator, [row] if np.ndim(row) == 1 else row)
    if len(row) != 1:
        raise DagnormError(f"An explanation shows one row, not {len(row):,}. Pass X.iloc[[i]].")
    if classes := hasattr(estimator, "classes_"):
        label = estimator.predict(row)[0] if label is None else label
    baseline, *found = (estimator.explain(row, label) if classes else estimator.explain(row)).iloc[
        0
    ]
    parts = np.array(found)
    order = np.argsort(-np.abs(parts), kind="stable")[: np.count_nonzero(parts)]
    names = [
        f"{name_text(row.columns[j], 22)} = {_cell_text(row.iloc[0, j])}"
        for j in order[:_MOST_BARS]
    ]
    steps = list(parts[order[:_MOST_BARS]])
    if len(rest := order[_MOST_BARS:]):
        names.append(format_count(len(rest), "other column"))
        steps.append(parts[rest].sum())

    written, total = percent if classes else format_number, baseline + parts.sum()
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
        *("+−"[int(it < 0)] + written(abs(it)) for it in steps),
        written(total),
    ]
    side = panel.secondary_yaxis("right")
    side.set_ticks(range(len(amounts)), amounts)
    side.spines[:].set_visible(False)
    for axes in panel, side:
        axes.tick_params(axis="y", length=0)
    panel.grid(False, axis="y")
    return figure


def _own_columns(estimator: Any, X: Any) -> pd.DataFrame:
    names = list(fitted(estimator, "column_kinds_"))
    return estimator._typed(X).set_axis(names, axis=1)


def _target(estimator: Any) -> str:
    return name_text(estimator.target_name_ or "the label", 20)


def _cell_text(cell: Any) -> str:
    if isinstance(cell, Real) and not isinstance(cell, bool) and not np.isnan(value := float(cell)):
        return f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e4 else format_number(value, 4)
    return name_text((spelling(cell) or "(missing)").removesuffix(" 00:00:00"), 20)
