"""The figures of a fit, as plain data. `dagnorm.evaluate` fills them in."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from dagnorm._common.arrays import Floats
from dagnorm._common.magnitude import Magnitude
from dagnorm.report.estimator import FittedEstimator, PathRecord

_SIGNIFICANCE = 0.05
_LEAST_LEAD = 0.01  # of the baseline's loss


class RarerClass(NamedTuple):
    """The rarer of two classes, its share of the training rows, and the user's threshold."""

    position: int
    name: str
    share: float
    threshold: float | None


class ColumnFacts(TypedDict):
    name: str
    type: str
    importance: float
    path_share: float
    lipschitz_bound: float | None


class NetworkFacts(TypedDict):
    architecture: str
    monotone: dict[str, int]
    lam: float
    base: float
    relus: int
    weights: int
    bits: int | None
    weighted_path_norm: Magnitude
    lambda_path: PathRecord


@dataclass(frozen=True, eq=False, kw_only=True)
class FitResults:
    """A fitted estimator, and how it does on the hold-out, or on the training rows without one.

    Attributes:
        loss: The loss's name, which is a key of `loss_wording.WORDING`.
        quantile: The one that is predicted, under the quantile loss.
        classes: The classes as text. A regressor has none.
        rarer: It is set if there are two classes.
        ordered: Whether the rows came in an order.
        time_columns: The columns that hold dates or years.
        constraints: The direction that was asked of each column: 1, −1, or 0 for none.
        X, y: The rows that were scored. A class is its position, or −1 if it was never seen.
        predictions: By ``"network"``, ``"linear"`` and ``"constant"``: one column of numbers, or
            each class's probability.
        predicted_classes: The position of the class that the network predicts for each row.
        losses: By the same keys, the weighted loss of each row, group or stretch of time.
        scores: By the same keys, scores such as ``mae`` or ``auc``. Each row counts once.
        features: The columns, from the largest effect down.
        advice: A loss or a threshold that may suit the labels better, or nothing.
        outlier: What to say of a label that dominates the loss, or nothing.
        notices: Those that the fit gave.
    """

    estimator: FittedEstimator
    loss: str
    quantile: float | None
    classes: list[str]
    rarer: RarerClass | None
    training_rows: int
    holdout_rows: int
    ordered: bool
    time_columns: list[str]
    constraints: dict[str, int]
    X: pd.DataFrame
    y: Floats
    predictions: dict[str, Floats]
    predicted_classes: NDArray[np.intp] | None
    losses: dict[str, Floats]
    scores: dict[str, SimpleNamespace]
    features: list[ColumnFacts]
    network: NetworkFacts
    advice: str
    outlier: str
    notices: list[str]

    @property
    def target_name(self) -> str:
        return self.estimator.target_name_ or "the label"

    def lead_over(self, baseline: str) -> int:
        """Return 1 if the model's loss is clearly below a baseline's, −1 if above, and else 0.

        That takes a paired t-test at the 5% level, and a difference of 1% of the loss.
        """
        gains = self.losses[baseline] - self.losses["network"]
        if len(gains) < 2 or abs(gains.sum()) <= _LEAST_LEAD * self.losses[baseline].sum():
            return 0
        standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
        if abs(gains.mean()) > stdtrit(len(gains) - 1, 1 - _SIGNIFICANCE / 2) * standard_error:
            return int(np.sign(gains.mean()))
        return 0

    def to_json(self) -> dict[str, Any]:
        """Return values that strict JSON can hold."""
        holdout_scores = vars(self.scores["network"]) if self.holdout_rows else {}
        certificate = self.estimator.certificate_
        return {
            "target": self.estimator.target_name_,
            "task": certificate.task,
            "loss": self.loss,
            "classes": self.classes or None,
            "training_rows": self.training_rows,
            "holdout_rows": self.holdout_rows,
            "holdout_r2": holdout_scores.get("r2"),
            "holdout_accuracy": holdout_scores.get("accuracy"),
            "scores": {name: vars(score) for name, score in self.scores.items()},
            **self.network,
            "weighted_path_norm": self.network["weighted_path_norm"].to_json(),
            "lambda_path": self.network["lambda_path"].to_json(),
            "features": self.features,
            "certificate": certificate.to_json(),
        }
