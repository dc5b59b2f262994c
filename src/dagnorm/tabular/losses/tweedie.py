"""The Tweedie deviances under a log link: for counts, for amounts, and for amounts with zeros."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import xlogy

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument, format_number, percent, row_name
from dagnorm.bounds.arguments import number
from dagnorm.io.tables.schema import Field
from dagnorm.tabular.losses.base import Float32s, Matrix, Metric, Scores, three_decimals
from dagnorm.tabular.losses.numbers import NumberTask

_LARGEST_OUTPUT = 30.0  # keeps every prediction positive and finite


@dataclass(frozen=True)
class Tweedie(NumberTask):
    """The prediction is ``exposure · rate · exp(output)``, and the variance grows as its ``power``.

    The network learns each label per unit of exposure, and a row's weight is its exposure.
    """

    name = "tweedie"
    offset = None
    tail_power = 1
    norm_bounds_apply = False
    takes_exposure = True
    lipschitz_of = "the logarithm of the predicted rate"
    at_zero = "the mean rate"
    metrics: ClassVar[dict[str, Metric]] = {
        "deviance": Metric(
            "mean deviance", lambda it: format_number(it, 4), "A lower deviance is better."
        ),
        "predicted_over_actual": Metric(
            "predicted / actual", three_decimals, "At 1 the predictions add up to the actual total."
        ),
    }
    power: float = 1.5
    rate: float = 1.0

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        task = super().from_settings(settings)
        if cls is not Tweedie:
            return task
        if not 1 <= number(settings.power, argument("power")) <= 2:
            raise DagnormError(
                f"{argument('power')} must lie from 1 (Poisson) to 2 (gamma), not "
                f"{settings.power}. Try 1.5."
            )
        return replace(task, power=float(settings.power))

    def read(self, y: Any, rows: int, expected: Field | None = None) -> tuple[Floats, Field]:
        labels, field = super().read(y, rows, expected)
        if (wrong := labels <= 0 if self.power == 2 else labels < 0).any():
            first, zero = int(wrong.argmax()), labels.min() == 0
            other = argument("loss", "tweedie" if zero else "squared_error")
            raise DagnormError(
                f"The {self.name} loss needs labels {'above' if self.power == 2 else 'of at least'}"
                f" 0, and {row_name(y, first)} has {labels[first]:g}. Correct such rows "
                f"({wrong.sum():,} in all), or use {other}{' with a power below 2' * bool(zero)}."
            )
        return labels, field

    def fit(self, labels: Floats, weights: Floats, exposure: Floats) -> Self:
        task = super().fit(labels, weights, exposure)
        if not self.declared:  # a floor above 0, or a ceiling, would not scale with the exposure
            task = replace(task, floor=0.0, ceiling=math.inf, lowest=0.0, highest=math.inf)
        total = np.average(labels.clip(task.floor, task.ceiling), weights=weights)
        if not total > 0:
            raise DagnormError(
                f"Every training label is 0, and the {self.name} loss predicts positive numbers. "
                "Add rows with a label above 0."
            )
        return replace(task, rate=float(total / np.average(exposure, weights=weights)))

    def targets(self, y: Floats, exposure: Floats) -> Floats:
        return (y.clip(self.floor, self.ceiling) / exposure / self.rate)[:, None]

    def row_weights(self, y: Floats, weights: Floats, exposure: Floats) -> Floats:
        return weights * exposure

    @property
    def parameter(self) -> float:
        return self.power

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            log_mean = min(max(outputs[i, 0], -12.0), 12.0)
            error = math.exp(log_mean) - targets[i, 0]
            outputs[i, 0] = error * math.exp((1 - parameter) * log_mean)

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        means = np.exp(outputs[:, 0].clip(-_LARGEST_OUTPUT, _LARGEST_OUTPUT))
        return self._deviances(means, targets[:, 0]) / 2

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        return np.log(np.average(targets, 0, weights) + 1e-12)

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        """Take the spread of the logarithm, as a log-normal label would have it, up to 1."""
        return min(math.sqrt(math.log1p(super().output_scale(targets, weights) ** 2)), 1.0)

    def predictions(self, outputs: Matrix, exposure: Matrix = 1.0) -> Matrix:
        rates = self.rate * np.exp(np.clip(outputs, -_LARGEST_OUTPUT, _LARGEST_OUTPUT))
        return np.clip(rates * exposure, self.floor, self.ceiling)

    def balanced(self, predict: Callable[[], Floats], y: Floats, weights: Floats) -> Self:
        """Scale the predictions so that they add up to the labels' weighted total."""
        actual = y.clip(self.floor, self.ceiling) @ weights
        return replace(self, rate=self.rate * float(actual / (predict()[:, 0] @ weights)))

    @property
    def link_slope(self) -> float:
        return 1.0

    def noise(self, predictions: Matrix) -> Matrix:
        return (predictions / self.rate) ** (self.power / 2)

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        return {
            **super().scores(predictions, y),
            "deviance": float(self._deviances(predictions[:, 0], y).mean()),
            "predicted_over_actual": float(predictions.sum() / y.sum()) if y.any() else None,
        }

    def headline(self, target: str, ours: Scores, linear: Scores, constant: Scores) -> str:
        deviances = [format_number(scores["deviance"], 4) for scores in (ours, linear, constant)]
        ratio = ours["predicted_over_actual"]
        total = f" The predicted total is {percent(ratio or 0)} of the actual one." * bool(ratio)
        return (
            f"the model's predictions of {target} have a mean {self.name.title()} deviance of "
            f"{deviances[0]}, where lower is better. A linear model has {deviances[1]}, and a "
            f"constant rate {deviances[2]}.{total}"
        )

    def _deviances(self, means: Floats, y: Floats) -> Floats:
        p, ratios = self.power, y / means
        if p == 1:
            halves = xlogy(ratios, ratios) - ratios + 1
        elif p == 2:
            halves = ratios - np.log(ratios) - 1
        else:
            halves = ratios ** (2 - p) / ((1 - p) * (2 - p)) - ratios / (1 - p) + 1 / (2 - p)
        return 2 * means ** (2 - p) * halves.clip(0)


@dataclass(frozen=True)
class Poisson(Tweedie):
    """For counts."""

    name = "poisson"
    power: float = 1.0


@dataclass(frozen=True)
class Gamma(Tweedie):
    """For positive amounts whose spread grows in step with their size."""

    name = "gamma"
    power: float = 2.0
