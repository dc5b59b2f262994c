"""The pinball loss, whose predictions estimate a quantile."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.bounds.arguments import number
from dagnorm.errors import DagnormError
from dagnorm.tasks.base import Float32s, Metric, Scores
from dagnorm.tasks.numbers import NumberTask
from dagnorm.wording import argument, percent, plain


@dataclass(frozen=True)
class Quantile(NumberTask):
    """The share ``quantile`` of the labels should lie at or below their predictions."""

    name = "quantile"
    norm_bounds_apply = False
    metrics: ClassVar[dict[str, Metric]] = {
        "pinball_loss": Metric("pinball loss", plain, "A lower pinball loss is better."),
        "share_below": Metric("labels at or below", percent),
    }
    quantile: float = 0.5

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        if not 0 < number(settings.quantile, argument("quantile")) < 1:
            raise DagnormError(
                f"{argument('quantile')} must lie strictly between 0 and 1, not "
                f"{settings.quantile}. Pass 0.9 for a value that 9 labels in 10 stay below."
            )
        return replace(super().from_settings(settings), quantile=float(settings.quantile))

    @property
    def parameter(self) -> float:
        return self.quantile

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            outputs[i, 0] = (outputs[i, 0] > targets[i, 0]) - parameter

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        return self._pinball(outputs.clip(*self.output_limits)[:, 0], targets[:, 0])

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        found = np.quantile(targets[:, 0], self.quantile, weights=weights, method="inverted_cdf")
        return np.array([found])

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        """Take the mean distance, which a long tail inflates less than the standard deviation."""
        distances = np.abs(targets - self.constant(targets, weights))[:, 0]
        return float(np.average(distances, weights=weights))

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        return {
            **super().scores(predictions, y),
            "pinball_loss": float(self._pinball(predictions[:, 0], y).mean()),
            "share_below": float(np.mean(y <= predictions[:, 0])),
        }

    def headline(self, target: str, ours: Scores, linear: Scores, constant: Scores) -> str:
        losses = [plain(scores["pinball_loss"]) for scores in (ours, linear, constant)]
        return (
            f"{target} is at or below the model's prediction {percent(ours['share_below'])} of "
            f"the time, where the aim is {100 * self.quantile:g}%. Its pinball loss is "
            f"{losses[0]}. A linear model has {losses[1]}, and a constant {losses[2]}."
        )

    def _pinball(self, predictions: Floats, y: Floats) -> Floats:
        return (predictions - y) * ((predictions > y) - self.quantile)
