"""What all losses for numbers share: the labels' range, the intervals, and the usual scores."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.declared_ranges import read_label_range
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument, format_number, row_name
from dagnorm.io.tables.frames import as_vector, read_vector, with_remedy
from dagnorm.io.tables.schema import Field
from dagnorm.tabular.losses.base import Matrix, Metric, Scores, Task, three_decimals

_PILE_SHARE, _PILE_ROWS = 0.02, 5  # this many equal labels at an end show that it is a limit
_TINY = 1e-300
_NEEDS_NUMBERS = (
    "y must hold one finite number for each row. Drop the rows that have none, or fit a "
    "PathNormClassifier if these are classes."
)


@dataclass(frozen=True)
class NumberTask(Task):
    """Numbers that the network learns on the unit scale, where ``low`` is 0 and ``high`` is 1.

    Attributes:
        tail_power: The power of a far label's distance by which its loss grows. It is None for a
            loss that does not predict a mean, which no label can dominate.
        declared: Whether the user gave ``low`` and ``high``. Otherwise they span the labels.
        floor, ceiling: The limits of a prediction: the declared range, an end where the labels
            pile up, or 0 where none is negative.
        lowest, highest: The limits of an interval. No training label lies beyond them.
        rounding: The share of a prediction's size by which intervals are widened. A row rounds
            differently alone and in a batch, and would otherwise lose a tie with the threshold.
    """

    kind = "regression"
    offset: ClassVar[float | None] = 0.5
    tail_power: ClassVar[int | None] = None
    lipschitz_of = "the prediction"
    at_zero = "the middle of the labels' range"
    metrics: ClassVar[dict[str, Metric]] = {
        "mae": Metric("mean absolute error", format_number),
        "rmse": Metric("RMSE", format_number, "RMSE stresses large errors."),
        "r2": Metric("R²", three_decimals, "R² is 1 if perfect, and about 0 for a constant."),
    }
    low: float = 0.0
    high: float = 1.0
    declared: bool = False
    floor: float = -math.inf
    ceiling: float = math.inf
    lowest: float = -math.inf
    highest: float = math.inf
    rounding: float = 1e-10

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        """Take the options that concern this loss from a regressor's arguments."""
        if settings.y_range is None:
            return cls()
        low, high = read_label_range(settings.y_range)
        return cls(low, high, declared=True, floor=low, ceiling=high)

    def read(self, y: Any, rows: int, expected: Field | None = None) -> tuple[Floats, Field]:
        series = as_vector(y, "y", rows)
        with with_remedy(_NEEDS_NUMBERS):
            labels, field = read_vector(series, "y", expected or Field("y", "number"))
        if (missing := np.isnan(labels)).any():
            raise DagnormError(
                f"{_NEEDS_NUMBERS} It is NaN or missing in {missing.sum():,} of the rows, and "
                f"first in {row_name(series, int(missing.argmax()))}."
            )
        return labels, field

    def fit(self, labels: Floats, weights: Floats, exposure: Floats) -> Self:
        least, most = float(labels.min()), float(labels.max())
        lowest = 0.0 if least >= 0 else -math.inf
        if self.declared:
            return replace(
                self,
                lowest=max(lowest, self.low) if least >= self.low else lowest,
                highest=self.high if most <= self.high else math.inf,
            )
        pile = max(_PILE_SHARE * len(labels), _PILE_ROWS)
        lowest = least if least < most and (labels == least).sum() >= pile else lowest
        highest = most if least < most and (labels == most).sum() >= pile else math.inf
        if least == most:
            least, most = least - max(abs(least), 1) / 2, most + max(abs(most), 1) / 2
        if not math.isfinite(most - least):
            raise DagnormError("The labels span more than a float can hold. Rescale them.")
        limits: Any = {"floor": lowest, "ceiling": highest, "lowest": lowest, "highest": highest}
        return replace(self, low=least, high=most, **limits)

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

    def targets(self, y: Floats, exposure: Floats) -> Floats:
        return ((y.clip(self.floor, self.ceiling) - self.low) / self.link_slope - 0.5)[:, None]

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        squares = (targets - np.average(targets, 0, weights)) ** 2
        return float(np.sqrt(np.average(squares, 0, weights).mean()))

    def predictions(self, outputs: Matrix, exposure: Matrix = 1.0) -> Matrix:
        return np.clip(self.low + (outputs + 0.5) * self.link_slope, self.floor, self.ceiling)

    def answers(self, predictions: Floats) -> NDArray[Any]:
        return predictions[:, 0]

    def explained(self, predictions: Matrix, label: Any = None) -> Matrix:
        if label is not None:
            raise DagnormError(f"{argument('label')} is for a model of classes. Leave it out.")
        return np.ones((1, 1))

    def certificate_inputs(self, predictions: Floats) -> dict[str, Any]:
        return {"predictions": predictions[:, 0], "y_range": self.label_range}

    def noise(self, predictions: Matrix) -> Matrix:
        """Return how the loss expects the labels' spread to grow with the prediction."""
        return 1.0

    def conformal_scores(self, predictions: Floats, reach: Floats | None, y: Floats) -> Floats:
        assert reach is not None
        errors = y - predictions[:, 0]
        scores = np.maximum(-errors / reach[:, 0], errors / reach[:, 1])
        return np.where((y < self.lowest) | (y > self.highest), np.inf, scores + 0.0)

    def cover(
        self, predictions: Matrix, reach: Matrix, thresholds: Floats, out_of_scope: Matrix
    ) -> Matrix:
        threshold = float(thresholds[0])
        margins = reach * max(threshold * (1 + self.rounding), _TINY)  # a reach may be infinite
        margins = margins + self.rounding * (np.abs(predictions) + (self.high - self.low))
        ends = predictions + margins * np.array([-1.0, 1.0])
        if threshold == math.inf:  # too many calibration labels lay beyond the limits
            return ends
        everything = np.array([0.0 if self.lowest >= 0 else -math.inf, math.inf])
        return np.where(out_of_scope, everything, np.clip(ends, self.lowest, self.highest))

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        unit = float(np.abs([predictions[:, 0], y]).max()) or 1.0  # so that no square overflows
        errors = predictions[:, 0] / unit - y / unit
        mse, variance = float(np.mean(errors**2)), float(np.var(y / unit) * (y.min() < y.max()))
        return {
            "r2": 1 - mse / variance if variance else None,
            "rmse": unit * math.sqrt(mse),
            "mae": unit * float(np.abs(errors).mean()),
        }

    def export(self, graph: Any, predictions: Matrix, covered: Matrix) -> None:
        graph.output("prediction", predictions, float, [1], "float64, shaped (rows, 1)")
        for end, name in enumerate(["lower", "upper"] * (covered is not None)):
            meaning = f"float64, shaped (rows, 1): the interval's {name} end"
            graph.output(name, covered[:, end : end + 1], float, [1], meaning)

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so that is written as text."""
        fields = {k: v if math.isfinite(v) else str(v) for k, v in asdict(self).items()}
        return {"name": self.name, **fields}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        numbers: Any = {k: v if isinstance(v, bool) else float(v) for k, v in fields.items()}
        return cls(**numbers)
