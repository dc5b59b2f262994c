"""Finding the few labels that would dominate a loss for the mean."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd

from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument, format_number, row_name
from dagnorm.tabular.estimators.inputs import TrainingTable
from dagnorm.tabular.targets import NumberTarget, Target

_GAP = 5  # an outlier lies this many times as far from the median as any ordinary label
_HOPELESS_GAP = 1e15  # beside such an outlier, float64 cannot tell the other labels apart
_MOST_OUTLIERS = 0.02  # of the rows: any more are a part of the distribution
_DOMINANT_SHARE = 0.2  # of the loss
_FEWEST_ROWS = 20  # among fewer, a wide gap is often chance


def outlier_notice(table: TrainingTable, target: Target, y: object) -> str:
    """Name the worst of the labels that dominate the loss, if any do. Refuse a hopeless one.

    Held-out rows count too, as they decide the scores. ``y`` is the labels as the user gave them.
    """
    rows = np.flatnonzero(table.weights)
    if (
        not isinstance(target, NumberTarget)
        or target.tail_power is None
        or len(rows) < _FEWEST_ROWS
    ):
        return ""
    labels = given = target.encode(table.labels)[rows]
    if target.declared:
        labels = labels.clip(target.low, target.high)
    rates = labels / (np.abs(labels).max() or 1) / table.exposure[rows]
    distances = np.abs(rates - np.median(rates))
    order = np.argsort(-distances, kind="stable")
    distances, rows = distances[order], rows[order]

    # The outliers come before the last wide gap. Labels at the median, such as the zeros among
    # rare counts, say nothing about the spread.
    top = distances[: math.ceil(_MOST_OUTLIERS * len(rows)) + 1]
    gaps = np.flatnonzero((top[:-1] > _GAP * top[1:]) & (top[1:] > 0))
    if not len(gaps):
        return ""
    count = gaps[-1] + 1
    losses = (distances / top[0]) ** target.tail_power * (table.weights * table.exposure)[rows]
    if losses[:count].sum() < _DOMINANT_SHARE * losses.sum():
        return ""

    row = row_name(y if isinstance(y, pd.Series | pd.DataFrame) else table.frame, rows[0])
    found = f"The label in {row}, {format_number(given[order[0]])}, is an outlier"
    if count > 1:
        found += f" (one of {count:,})"
    remedy = (
        f"Correct or drop such rows, clip them with {argument('y_range')}, or predict the median "
        f"with {argument('loss', 'quantile')}."
    )
    if top[0] > _HOPELESS_GAP * top[count]:
        raise DagnormError(f"{found}, too far from the other labels to fit their mean. {remedy}")
    return f"{found} that dominates the fit or its scores. {remedy}"
