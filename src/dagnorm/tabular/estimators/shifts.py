"""Finding the columns that have shifted since training, and what that does to the predictions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.certificates.records import Shift
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.features.columns import Exposure, Ordered, number_of
from dagnorm.tabular.features.encoding import ColumnValues, take_rows

_MOST_SHIFTS = 20  # Each costs a prediction of the sample below.
_SAMPLE_ROWS = 5000  # on which the effects are measured
_LEAST_EFFECT = 0.03  # as a share of the mean distance of a prediction from the mean one


def find_shifts(
    fitted: Fitted, values: ColumnValues, predict: Callable[[ColumnValues], Floats], delta: float
) -> tuple[Shift, ...] | None:
    """Return the shifts that matter, the largest effect first, or None without profiles.

    If no column has shifted, one is named with probability at most ``delta``. ``predict`` gives
    one number for each row, or a probability for each of several classes.
    """
    if fitted.profiles is None:
        return None
    columns, compared = fitted.model.encoding.columns, []
    for j, (column, profile) in enumerate(zip(columns, fitted.profiles, strict=True)):
        importance = 1.0 if isinstance(column, Exposure) else float(fitted.importances[j])
        is_expected_to_rise = isinstance(column, Ordered) and number_of(column).is_trend
        if profile is not None and importance > 0 and not is_expected_to_rise:
            difference = profile.compare(column, values[j])
            compared.append((importance * difference.size, j, profile, difference))
    shifted = [it for it in compared if it[-1].p_value <= delta / len(compared)]
    if not shifted:
        return ()

    rng = np.random.default_rng(0)
    sample = take_rows(values, rng.permutation(len(values[0]))[:_SAMPLE_ROWS])
    predictions = predict(sample)
    least = _LEAST_EFFECT * _mean_distance(predictions - predictions.mean(axis=0))
    shifts = []
    for _, j, profile, difference in sorted(shifted, reverse=True)[:_MOST_SHIFTS]:
        moved = [*sample[:j], profile.move_back(columns[j], sample[j], rng), *sample[j + 1 :]]
        moves = predictions - predict(moved)
        mean_move = float(moves.mean()) if moves.shape[1] == 1 else None
        if (effect := _mean_distance(moves)) > least:
            name = columns[j].name
            shifts.append(Shift(name, difference.text, effect, mean_move, difference.p_value))
    return tuple(sorted(shifts, key=lambda shift: shift.effect, reverse=True))


def _mean_distance(moves: Floats) -> float:
    """Probability that moves between classes shows in two columns, so count it once."""
    return float(np.abs(moves).sum(axis=1).mean()) / min(moves.shape[1], 2)
