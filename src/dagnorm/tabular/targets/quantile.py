"""A quantile of a number, which the pinball loss estimates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument
from dagnorm.bounds.arguments import number
from dagnorm.tabular.losses import Pinball
from dagnorm.tabular.targets.base import Labels, RowMatrix, Scores
from dagnorm.tabular.targets.numbers import NumberTarget, RegressorOptions

_MOST_TRIMMED = 5  # labels at each end that are ignored when the link and the range are chosen
_NORMAL_ENOUGH = 0.93  # the correlation in a normal Q-Q plot above which labels need no link
_KNEE_LEVELS = 0.02, 0.1, 0.5, 0.9  # quantiles of the distance from the centre, tried as knees
_LEAST_KNEE = 1e-100  # of the greatest distance, so that the link cannot overflow


@dataclass(frozen=True)
class Quantile(NumberTarget):
    """The share ``quantile`` of the labels should lie at or below their predictions.

    Two steps keep long tails from setting the scale of training, and neither moves a quantile:

    - A few labels that lie far beyond all others are clipped. Only their side of the prediction
      matters to the loss's gradient.
    - Long-tailed labels are learnt as ``asinh((y - centre) / knee)``, which is linear near the
      centre and logarithmic far from it. Quantiles commute with any such rising map.

    Attributes:
        least, most: The range to which the labels are clipped.
        centre, knee: Those of the asinh link. An infinite knee stands for no link.
    """

    name = "quantile"
    norm_bounds_apply = False
    quantile: float = 0.5
    least: float = -math.inf
    most: float = math.inf
    centre: float = 0.0
    knee: float = math.inf

    @classmethod
    def from_settings(cls, settings: RegressorOptions) -> Self:
        if not 0 < number(settings.quantile, argument("quantile")) < 1:
            raise DagnormError(
                f"{argument('quantile')} must lie strictly between 0 and 1, not "
                f"{settings.quantile}. Pass 0.9 for a value that 9 labels in 10 stay below."
            )
        return replace(super().from_settings(settings), quantile=float(settings.quantile))

    def fit(self, labels: Labels, weights: Floats, exposure: Floats) -> Self:
        target = super().fit(labels, weights, exposure)
        y = np.sort(self.encode(labels).clip(target.floor, target.ceiling))
        trimmed = min(math.ceil(len(y) / 100), _MOST_TRIMMED, len(y) // 10)
        bulk = np.unique(y[trimmed : len(y) - trimmed])
        centre, knee = _choose_link(bulk)

        # Clip labels that lie more than half the bulk's width beyond it, on the link's scale.
        ends = _compress(bulk[[0, -1]], centre, knee)
        with np.errstate(over="ignore"):
            fences = _expand(ends + np.diff(ends) * [-0.5, 0.5], centre, knee)
        least, most = y[[0, -1]].clip(*fences).tolist()
        target = replace(target, least=least, most=most, centre=centre, knee=knee)
        if self.declared:
            return target
        scale = NumberTarget.fit(target, np.array([least, most]), weights, exposure)
        return replace(target, low=scale.low, high=scale.high)

    @property
    def _has_link(self) -> bool:
        return self.knee < math.inf

    @property
    def _link_range(self) -> tuple[float, float]:
        """The values of the link for which the outputs are −1/2 and 1/2."""
        start, stop = _compress(np.array([self.least, self.most]), self.centre, self.knee)
        return float(start), float(stop)

    def loss_targets(self, y: Floats, exposure: Floats) -> Floats:
        y = y.clip(self.least, self.most)
        if not self._has_link:
            return super().loss_targets(y, exposure)
        start, stop = self._link_range
        return ((_compress(y, self.centre, self.knee) - start) / (stop - start) - 0.5)[:, None]

    def predictions(self, outputs: RowMatrix, exposure: RowMatrix = 1.0) -> RowMatrix:
        if not self._has_link:
            return super().predictions(outputs)
        start, stop = self._link_range
        compressed = start + (np.clip(outputs, *self.output_limits) + 0.5) * (stop - start)
        return np.clip(_expand(compressed, self.centre, self.knee), self.least, self.most)

    @property
    def output_limits(self) -> tuple[float, float]:
        return (-0.5, 0.5) if self._has_link else super().output_limits

    @property
    def link_slope(self) -> float:
        if not self._has_link:
            return super().link_slope
        start, stop = self._link_range
        farthest = max(self.most - self.centre, self.centre - self.least)
        return (stop - start) * math.hypot(self.knee, farthest)

    def noise(self, predictions: RowMatrix) -> RowMatrix:
        """Under a link, expect errors in step with its slope at the prediction."""
        if not self._has_link:
            return 1.0
        return (np.abs(predictions - self.centre) + self.knee) / (self.high - self.low)

    @property
    def loss(self) -> Pinball:
        return Pinball(self.quantile, self.output_limits)

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        losses = Pinball(self.quantile).losses(predictions, y[:, None])
        return {
            **super().scores(predictions, y),
            "pinball_loss": float(losses.mean()),
            "share_below": float(np.mean(y <= predictions[:, 0])),
        }


def _choose_link(values: Floats) -> tuple[float, float]:
    """Return the centre and knee under which these sorted, distinct values look most normal."""
    normal_scores = ndtri((np.arange(len(values)) + 0.5) / len(values))

    def normality(link: tuple[float, float]) -> float:
        compressed = _compress(values, *link)
        return np.corrcoef(compressed / np.abs(compressed).max(), normal_scores)[0, 1]

    no_link = 0.0, math.inf
    if len(values) < 3 or normality(no_link) > _NORMAL_ENOUGH:
        return no_link
    links = [no_link]
    for centre in 0.0, values[0], np.median(values), values[-1]:
        distances = np.abs(values[values != centre] - centre)
        knees = np.quantile(distances, _KNEE_LEVELS, method="lower")
        knees = knees.clip(_LEAST_KNEE * distances.max())
        links += [(float(centre), float(knee)) for knee in knees]
    return max(links, key=normality)


def _compress(y: Floats, centre: float, knee: float) -> Floats:
    return y if knee == math.inf else np.arcsinh((y - centre) / knee)


def _expand(compressed: RowMatrix, centre: float, knee: float) -> RowMatrix:
    """Invert `_compress`. The sinh is written out, as onnxruntime has none for float64."""
    if knee == math.inf:
        return compressed
    growth = np.exp(compressed)
    return centre + knee / 2 * (growth - 1 / growth)
