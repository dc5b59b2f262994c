"""Targets that are numbers: their range, their intervals and their usual scores."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats
from dagnorm._common.declared_ranges import Range, read_label_range
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument, row_name
from dagnorm.io.tables.frames import as_vector, read_vector, with_remedy
from dagnorm.io.tables.schema import Field
from dagnorm.tabular.losses import SquaredError
from dagnorm.tabular.targets.base import Labels, RowMatrix, Scores, Target

# The least or greatest label is a hard limit if this share of the rows, and this many, have it.
_LIMIT_SHARE, _LIMIT_ROWS = 0.02, 5
_LEAST_THRESHOLD = 1e-300  # a threshold of 0 times an infinite reach would be NaN
_NEEDS_NUMBERS = (
    "y must hold one finite number for each row. Drop the rows that have none, or fit a "
    "PathNormClassifier if these are classes."
)


class RegressorOptions(Protocol):
    """The arguments of `PathNormRegressor` that a target reads."""

    y_range: Range | None
    power: float
    quantile: float


@dataclass(frozen=True)
class NumberTarget(Target):
    """Numbers that the network learns on the unit scale, where ``low`` is 0 and ``high`` is 1.

    Attributes:
        tail_power: A far label's loss grows as its distance to this power. It is None for a
            quantile, which no single label can dominate.
        declared: Whether the user gave ``low`` and ``high``. Otherwise they span the labels.
        floor, ceiling: The limits of a prediction: the declared range, an end that many
            labels share, or 0 where none is negative.
        lowest, highest: The limits of an interval. No training label lies beyond them.
        rounding: The share of a prediction's size by which intervals are widened. A row rounds
            differently alone and in a batch, and would otherwise lose a tie with the threshold.
    """

    kind = "regression"
    offset: ClassVar[float | None] = 0.5
    tail_power: ClassVar[int | None] = None
    low: float = 0.0
    high: float = 1.0
    declared: bool = False
    floor: float = -math.inf
    ceiling: float = math.inf
    lowest: float = -math.inf
    highest: float = math.inf
    rounding: float = 1e-10

    @classmethod
    def from_settings(cls, settings: RegressorOptions) -> Self:
        """Take the options that concern this loss from a regressor's arguments."""
        if settings.y_range is None:
            return cls()
        low, high = read_label_range(settings.y_range)
        return cls(low, high, declared=True, floor=low, ceiling=high)

    def read(self, y: ArrayLike, rows: int, expected: Field | None = None) -> tuple[Floats, Field]:
        series = as_vector(y, "y", rows)
        with with_remedy(_NEEDS_NUMBERS):
            labels, field = read_vector(series, "y", expected or Field("y", "number"))
        if (missing := np.isnan(labels)).any():
            raise DagnormError(
                f"{_NEEDS_NUMBERS} It is NaN or missing in {missing.sum():,} of the rows, and "
                f"first in {row_name(series, int(missing.argmax()))}."
            )
        return labels, field

    def fit(self, labels: Labels, weights: Floats, exposure: Floats) -> Self:
        y = self.encode(labels)
        least, most = float(y.min()), float(y.max())
        lowest = 0.0 if least >= 0 else -math.inf
        highest = math.inf
        if self.declared:
            if least >= self.low:
                lowest = max(lowest, self.low)
            if most <= self.high:
                highest = self.high
            return replace(self, lowest=lowest, highest=highest)

        enough_rows = max(_LIMIT_SHARE * len(y), _LIMIT_ROWS)
        if least < most and (y == least).sum() >= enough_rows:
            lowest = least
        if least < most and (y == most).sum() >= enough_rows:
            highest = most
        if least == most:  # the unit scale needs a range of some width
            margin = max(abs(least), 1) / 2
            least, most = least - margin, most + margin
        if not math.isfinite(most - least):
            raise DagnormError("The labels span more than a float can hold. Rescale them.")
        return replace(
            self,
            low=least,
            high=most,
            floor=lowest,
            ceiling=highest,
            lowest=lowest,
            highest=highest,
        )

    @property
    def is_declared(self) -> bool:
        return self.declared

    @property
    def label_range(self) -> tuple[float, float]:
        if self.declared or self.norm_bounds_apply:
            return self.low, self.high
        return -math.inf, math.inf  # a bound on the squared error says little about other losses

    @property
    def link_slope(self) -> float:
        return self.high - self.low

    @property
    def output_limits(self) -> tuple[float, float]:
        """The outputs beyond which the prediction stays at its floor or its ceiling."""
        width = self.high - self.low
        return (self.floor - self.low) / width - 0.5, (self.ceiling - self.low) / width - 0.5

    def loss_targets(self, y: Floats, exposure: Floats) -> Floats:
        return ((y.clip(self.floor, self.ceiling) - self.low) / self.link_slope - 0.5)[:, None]

    def predictions(self, outputs: RowMatrix, exposure: RowMatrix = 1.0) -> RowMatrix:
        return np.clip(self.low + (outputs + 0.5) * self.link_slope, self.floor, self.ceiling)

    def explained_column(self, predictions: RowMatrix, label: object = None) -> RowMatrix:
        if label is not None:
            raise DagnormError(f"{argument('label')} is for a model of classes. Leave it out.")
        return np.ones((1, 1))

    def certificate_inputs(self, predictions: Floats) -> dict[str, Any]:
        return {"predictions": predictions[:, 0], "y_range": self.label_range}

    def noise(self, predictions: RowMatrix) -> RowMatrix:
        """Return how the loss expects the labels' spread to grow with the prediction."""
        return 1.0

    def conformal_scores(self, predictions: Floats, reach: Floats | None, y: Floats) -> Floats:
        assert reach is not None
        errors = y - predictions[:, 0]
        scores = np.maximum(-errors / reach[:, 0], errors / reach[:, 1])
        return np.where((y < self.lowest) | (y > self.highest), np.inf, scores + 0.0)

    def cover(
        self,
        predictions: RowMatrix,
        reach: RowMatrix,
        thresholds: Floats,
        out_of_scope: RowMatrix,
        coverage: float,
    ) -> RowMatrix:
        threshold = float(thresholds[0])
        margins = reach * max(threshold * (1 + self.rounding), _LEAST_THRESHOLD)
        margins = margins + self.rounding * (np.abs(predictions) + (self.high - self.low))
        ends = predictions + margins * np.array([-1.0, 1.0])
        if threshold == math.inf:  # too many calibration labels lay beyond the limits
            return ends
        everything = np.array([0.0 if self.lowest >= 0 else -math.inf, math.inf])
        return np.where(out_of_scope, everything, np.clip(ends, self.lowest, self.highest))

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        unit = float(np.abs([predictions[:, 0], y]).max()) or 1.0  # so that no square overflows
        errors = predictions[:, 0] / unit - y / unit
        mse = float(np.mean(errors**2))
        variance = float(np.var(y / unit)) if y.min() < y.max() else 0.0
        return {
            "r2": 1 - mse / variance if variance else None,
            "rmse": unit * math.sqrt(mse),
            "mae": unit * float(np.abs(errors).mean()),
        }

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so that is written as text."""
        document: dict[str, Any] = {"name": self.name}
        for key, value in asdict(self).items():
            document[key] = value if math.isfinite(value) else str(value)
        return document

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        numbers: dict[str, Any] = {
            key: value if isinstance(value, bool) else float(value) for key, value in fields.items()
        }
        return cls(**numbers)


class Mean(NumberTarget):
    """The mean of a number, which the squared error estimates."""

    name = "squared_error"
    tail_power = 2

    @property
    def loss(self) -> SquaredError:
        return SquaredError(self.output_limits)
