"""The figures of a fit, as plain data. `dagnorm.evaluate` fills them in."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.magnitude import Magnitude
from dagnorm.certificates.totals import are_rare_events
from dagnorm.report.estimator import FittedEstimator, PathRecord, exposure_name

MOST_LARGE_LABELS = 3
"""So many labels may be capped, so that they decide no comparison. More are a part of the data."""
_LABELS_FOR_A_CAP = 20  # labels above 0 that it takes for each one that is capped
BAND_COVERAGE = 0.9
_SIGNIFICANCE = 0.05
# The least gap that counts, as a share of the baseline's loss. A deviance is mostly noise that no
# model removes: a good tariff for claim counts gains less than 1% of it.
_LEAST_GAP, _LEAST_DEVIANCE_GAP = 0.01, 0.001
_LEAST_LOG_LOSS_GAP = (
    0.005  # of the constant's loss, as two flawless classifiers may differ tenfold
)


class RarerClass(NamedTuple):
    """The rarer of two classes, its share of the training rows, and the user's threshold."""

    position: int
    name: str
    share: float
    threshold: float | None


class Timeline(NamedTuple):
    """Every row of a table that has an order and a hold-out.

    Attributes:
        name, times: The column that tells the time, with its dates or numbers.
        band: The interval around each ``held`` row's prediction, if there are intervals.
    """

    name: str
    times: NDArray[np.datetime64] | Floats
    y: Floats
    held: Mask
    band: Floats | None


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
        power: The Tweedie power, under a log link.
        classes: The classes as text. A regressor has none.
        rarer: It is set if there are two classes.
        ordered: Whether the rows came in an order.
        timeline: It is set if they did, and the latest were held out.
        time_columns: The columns that hold dates or years.
        constraints: The direction that was asked of each column: 1, −1, or 0 for none.
        X, y: The rows that were scored. A class is its position, or −1 if it was never seen.
        weights, exposure: Those of the scored rows, or 1 for each.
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
    power: float | None
    classes: list[str]
    rarer: RarerClass | None
    training_rows: int
    holdout_rows: int
    ordered: bool
    timeline: Timeline | None
    time_columns: list[str]
    constraints: dict[str, int]
    X: pd.DataFrame
    y: Floats
    weights: Floats
    exposure: Floats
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

    @property
    def exposure_name(self) -> str | None:
        return exposure_name(self.estimator)

    @property
    def class_weighted(self) -> bool:
        return self.estimator.get_params().get("class_weight") is not None

    @property
    def has_weighted_loss(self) -> bool:
        """Whether the verdict weighs the rows, where the usual scores count each one once."""
        # The Poisson deviance of a count already weighs its rate by the exposure.
        by_exposure = self.power != 1 and self.exposure.min() < self.exposure.max()
        is_weighted = by_exposure or self.weights.min() < self.weights.max()
        return bool(is_weighted and not self.class_weighted and self.losses["constant"].any())

    @property
    def has_margins(self) -> bool:
        """Whether the scored rows are new and independent, as a margin of error supposes."""
        is_grouped = len(self.losses["network"]) < len(self.y)
        return self.holdout_rows > 0 and not self.ordered and not is_grouped

    @property
    def has_rare_events(self) -> bool:
        return are_rare_events(self.y, self.power)

    def gain_over(self, baseline: str) -> float:
        """Return the share of a baseline's loss that the model saves. It may be negative."""
        theirs = self.losses[baseline].sum()
        return float((theirs - self.losses["network"].sum()) / theirs) if theirs else 0.0

    def is_gap_large(self, baseline: str) -> bool:
        """Whether the model's loss is far enough from a baseline's to matter."""
        gap = abs(self.losses[baseline].sum() - self.losses["network"].sum())
        if self.classes and gap <= _LEAST_LOG_LOSS_GAP * self.losses["constant"].sum():
            return False
        return abs(self.gain_over(baseline)) > self._least_gap

    def lead_over(self, baseline: str) -> int:
        """Return 1 if the model's loss is clearly below a baseline's, −1 if above, and else 0."""
        lead = self.typical_lead_over(baseline)
        agrees_with_total = lead * self.gain_over(baseline) > 0 and self.is_gap_large(baseline)
        return lead if agrees_with_total else 0

    def typical_lead_over(self, baseline: str) -> int:
        """Compare the losses by a paired t-test at the 5% level, with the largest gaps capped.

        Without the cap, one huge label makes t about 1, whatever the other rows show.
        """
        gains, theirs = self.losses[baseline] - self.losses["network"], self.losses[baseline]
        if len(gains) < 2:
            return 0
        if not self.classes:
            labels = min(int(np.count_nonzero(self.y)), len(gains))
            capped = min(labels // _LABELS_FOR_A_CAP, MOST_LARGE_LABELS)
            gains, theirs = _cap_largest(gains, capped), _cap_largest(theirs, capped)
        if abs(gains.sum()) <= self._least_gap * theirs.sum():
            return 0
        standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
        if abs(gains.mean()) > stdtrit(len(gains) - 1, 1 - _SIGNIFICANCE / 2) * standard_error:
            return int(np.sign(gains.mean()))
        return 0

    @property
    def _least_gap(self) -> float:
        return _LEAST_GAP if self.power is None else _LEAST_DEVIANCE_GAP

    def to_json(self) -> dict[str, Any]:
        """Return what ``dagnorm fit --json`` prints, as values that strict JSON can hold.

        ``task``, ``loss``, ``classes``, ``training_rows`` and ``holdout_rows`` say what was fitted.
        The headline score is ``holdout_r2`` or ``holdout_accuracy``, and ``scores`` has them all.
        ``features`` has each column's ``name``, ``type``, ``importance``, ``path_share`` and
        ``lipschitz_bound``. The other keys describe the network and its ``certificate``.
        """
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


def _cap_largest(values: Floats, count: int) -> Floats:
    """Shrink the ``count`` largest values to the size of the next one."""
    cap = np.sort(np.abs(values))[-count - 1]
    return np.clip(values, -cap, cap)
