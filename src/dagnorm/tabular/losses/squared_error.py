"""The squared error, whose predictions estimate the mean."""

from __future__ import annotations

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.wording import argument, format_number
from dagnorm.tabular.losses.base import Float32s, Scores
from dagnorm.tabular.losses.numbers import NumberTask

_SKEWED = 1.5  # an exponential distribution has a skewness of 2


class SquaredError(NumberTask):
    """Half the squared error on the unit scale: the paper's loss."""

    name = "squared_error"
    tail_power = 2

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            for k in range(outputs.shape[1]):
                outputs[i, k] -= targets[i, k]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        return ((outputs.clip(*self.output_limits) - targets) ** 2).sum(axis=1) / 2

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        return np.average(targets, 0, weights)

    def headline(self, target: str, ours: Scores, linear: Scores, constant: Scores) -> str:
        return (
            f"the model's predictions of {target} are off by {format_number(ours['mae'])} on average. A "
            f"linear model is off by {format_number(linear['mae'])}, and always guessing the mean by "
            f"{format_number(constant['mae'])}."
        )

    def advice(self, y: Floats) -> str:
        if y.min() < 0 or np.isin(y, [y.min(), y.max()]).all():  # two values are classes
            return ""
        centred = y / y.max() - np.mean(y / y.max())
        skewness, zeros = np.mean(centred**3) / np.mean(centred**2) ** 1.5, np.mean(y == 0)
        if not (y % 1).any() and y.min() <= 1 < y.max() and np.median(y) < 100 and skewness > 0.3:
            found, loss = "counts", "poisson"
        elif skewness > _SKEWED and zeros:
            found, loss = "skewed amounts with zeros", "tweedie"
        elif skewness > _SKEWED:
            found, loss = "skewed amounts", "gamma"
        else:
            return ""
        return f"The labels look like {found}, which {argument('loss', loss)} may fit better."
