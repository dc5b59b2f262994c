"""Means under a log link: of counts, of amounts, and of amounts with zeros."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, pdtri

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument, row_name
from dagnorm.bounds.arguments import number
from dagnorm.io.tables.schema import Field
from dagnorm.tabular.losses.tweedie import LARGEST_OUTPUT, TweedieDeviance
from dagnorm.tabular.targets.base import Labels, RowMatrix, Scores
from dagnorm.tabular.targets.numbers import NumberTarget, RegressorOptions

_EXACT_COUNTS = 24  # a Poisson quantile below this is exact, and any other is approximated


@dataclass(frozen=True)
class Tweedie(NumberTarget):
    """The prediction is ``exposure · rate · exp(output)``, and the variance grows as its ``power``.

    The network learns each label per unit of exposure, and a row's weight is its exposure.
    """

    name = "tweedie"
    offset = None
    tail_power = 1
    norm_bounds_apply = False
    power: float = 1.5
    rate: float = 1.0

    @classmethod
    def from_settings(cls, settings: RegressorOptions) -> Self:
        target = super().from_settings(settings)
        if cls is not Tweedie:  # `Poisson` and `Gamma` fix the power
            return target
        if not 1 <= number(settings.power, argument("power")) <= 2:
            raise DagnormError(
                f"{argument('power')} must lie from 1 (Poisson) to 2 (gamma), not "
                f"{settings.power}. Try 1.5."
            )
        return replace(target, power=float(settings.power))

    def read(self, y: ArrayLike, rows: int, expected: Field | None = None) -> tuple[Floats, Field]:
        labels, field = super().read(y, rows, expected)
        if self.power == 2:
            is_wrong, needed = labels <= 0, "above 0"
        else:
            is_wrong, needed = labels < 0, "of at least 0"
        if not is_wrong.any():
            return labels, field
        if labels.min() == 0:
            other_loss = f"{argument('loss', 'tweedie')} with a power below 2"
        else:
            other_loss = argument("loss", "squared_error")
        first = int(is_wrong.argmax())
        raise DagnormError(
            f"The {self.name} loss needs labels {needed}, and {row_name(y, first)} has "
            f"{labels[first]:g}. Correct such rows ({is_wrong.sum():,} in all), or use "
            f"{other_loss}."
        )

    def fit(self, labels: Labels, weights: Floats, exposure: Floats) -> Self:
        target = super().fit(labels, weights, exposure)
        if not self.declared:  # a floor above 0, or a ceiling, would not scale with the exposure
            target = replace(target, floor=0.0, ceiling=math.inf, lowest=0.0, highest=math.inf)
        total = np.average(self.encode(labels).clip(target.floor, target.ceiling), weights=weights)
        if not total > 0:
            raise DagnormError(
                f"Every training label is 0, and the {self.name} loss predicts positive numbers. "
                "Add rows with a label above 0."
            )
        return replace(target, rate=float(total / np.average(exposure, weights=weights)))

    def loss_targets(self, y: Floats, exposure: Floats) -> Floats:
        return (y.clip(self.floor, self.ceiling) / exposure / self.rate)[:, None]

    def row_weights(self, y: Floats, weights: Floats, exposure: Floats) -> Floats:
        return weights * exposure

    @property
    def loss(self) -> TweedieDeviance:
        return TweedieDeviance(self.power)

    def predictions(self, outputs: RowMatrix, exposure: RowMatrix = 1.0) -> RowMatrix:
        rates = self.rate * np.exp(np.clip(outputs, -LARGEST_OUTPUT, LARGEST_OUTPUT))
        return np.clip(rates * exposure, self.floor, self.ceiling)

    def match_total(self, predictions: Floats, y: Floats, weights: Floats) -> Self:
        """Return the target whose predictions for these rows have the labels' weighted total."""
        actual = y.clip(self.floor, self.ceiling) @ weights
        return replace(self, rate=self.rate * float(actual / (predictions[:, 0] @ weights)))

    @property
    def link_slope(self) -> float:
        return 1.0

    def noise(self, predictions: RowMatrix) -> RowMatrix:
        return (predictions / self.rate) ** (self.power / 2)

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        return {
            **super().scores(predictions, y),
            "deviance": float(self.loss.deviances(predictions[:, 0], y).mean()),
            "predicted_over_actual": float(predictions.sum() / y.sum()) if y.any() else None,
        }


@dataclass(frozen=True)
class Poisson(Tweedie):
    """For counts. If every training label is a ``whole`` number, so are an interval's ends."""

    name = "poisson"
    power: float = 1.0
    whole: bool = False

    def fit(self, labels: Labels, weights: Floats, exposure: Floats) -> Self:
        whole = not (self.encode(labels) % 1).any()
        return replace(super().fit(labels, weights, exposure), whole=whole)

    def conformal_scores(self, predictions: Floats, reach: Floats | None, y: Floats) -> Floats:
        scores = super().conformal_scores(predictions, reach, y)
        if self.whole:  # rounding an interval's ends may drop a fraction, so count it as missed
            return np.where(y % 1 == 0, scores, np.inf)
        return scores

    def cover(
        self,
        predictions: RowMatrix,
        reach: RowMatrix,
        thresholds: Floats,
        out_of_scope: RowMatrix,
        coverage: float,
    ) -> RowMatrix:
        """Widen each interval to hold a Poisson count with the predicted mean, and round it.

        Where most labels are 0, the conformal intervals reach their coverage by holding 0 alone,
        and so miss the risky rows.
        """
        ends = super().cover(predictions, reach, thresholds, out_of_scope, coverage)
        if not self.whole:
            return ends
        least, most = _poisson_interval(predictions, coverage)
        lower = np.minimum(ends[:, 0:1], np.maximum(least, self.lowest))
        upper = np.maximum(ends[:, 1:2], np.minimum(most, self.highest))
        return np.hstack([0.0 - np.floor(0.0 - lower), np.floor(upper)])  # the first is a ceiling


@dataclass(frozen=True)
class Gamma(Tweedie):
    """For positive amounts whose spread grows in step with their size."""

    name = "gamma"
    power: float = 2.0


def _poisson_interval(means: RowMatrix, coverage: float) -> tuple[RowMatrix, RowMatrix]:
    """Return the ends of an interval that holds a Poisson count with this probability or more."""
    tail = (1 - coverage) / 2
    least = _poisson_quantile(means, tail)
    # No count lies below an interval that starts at 0, so both tails may lie above it.
    most = np.where(
        least > 0.0, _poisson_quantile(means, 1 - tail), _poisson_quantile(means, coverage)
    )
    return least, most


def _poisson_quantile(means: RowMatrix, level: float) -> RowMatrix:
    """Return ``scipy.stats.poisson.ppf(level, means)``, in operations that ONNX has.

    Large quantiles come from the Cornish-Fisher expansion, which is now and then 1 further out.
    """
    steps = pdtri(np.arange(_EXACT_COUNTS), level)  # the means at which the quantile rises by 1
    exact = np.where(means > steps, 1.0, 0.0).sum(axis=1, keepdims=True)
    z = float(ndtri(level))
    approximate = np.floor(means + z * means**0.5 + (z**2 + 2) / 6)
    return np.where(exact < _EXACT_COUNTS, exact, approximate)
