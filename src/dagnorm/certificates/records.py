"""What a certificate holds, apart from how it is shown."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from dagnorm.bounds.formula import Terms, finite
from dagnorm.magnitude import Magnitude

Sample = Literal["holdout", "training"]
Task = Literal["regression", "classification"]
Status = Literal["certified", "indicative", "inapplicable"]

LARGEST_LOSS = {"regression": 0.5, "classification": 1.0}
QUANTILE = 0.9
"""The share of predictions that the error quantile is about."""


@dataclass(frozen=True)
class Bound:
    """One upper bound on the true risk.

    Attributes:
        value: The bound, which is the sum of ``terms``. It is ``inf`` if it does not apply.
        delta: Its share of the certificate's δ.
        status: Only a ``"certified"`` bound can be the result. An ``"indicative"`` one rests on
            a hypothesis that fails or cannot be checked.
        vacuous: Whether it says no more than that the loss is bounded.
        note: Why it is vacuous, indicative or inapplicable.
        given: What went into its formula: norms in the loss's units, d, depth, margin, bits.
    """

    name: str
    value: float
    delta: float
    status: Status
    vacuous: bool
    note: str = ""
    terms: Terms = field(default_factory=dict)
    given: dict[str, float | Magnitude] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return plain values, with None for ``inf``."""
        return plain(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Bound:
        """Undo `to_json`."""
        restored: dict[str, Any] = {
            "value": extended(document["value"]),
            "terms": {name: extended(term) for name, term in document["terms"].items()},
            "given": {name: _size(value) for name, value in document["given"].items()},
        }
        return cls(**document | restored)


@dataclass(frozen=True)
class Measured:
    """A regression's scores on the rows, in the label's units and with nothing clipped.

    ``constant_error_quantile`` is the ``error_quantile`` of the constant that has the least.
    """

    mae: float
    rmse: float
    r2: float | None
    error_quantile: float | None
    constant_error_quantile: float | None


@dataclass(frozen=True)
class SampleMeans:
    """What the betting bound and the baseline follow from, on the unit scale, besides n and δ."""

    bet_costs: tuple[float, ...] = ()
    label_variance: float = 0.0
    label_fourth_moment: float = 0.0
    top_frequency: float = 0.0
    classes: int = 0


@dataclass(frozen=True, repr=False)
class Findings:
    """What holds with probability ``1 − delta`` over the draw of the rows, all of it at once.

    Risk is half the MSE with labels and predictions on the unit scale, or the error rate.

    Attributes:
        empirical_risk: The mean loss on the ``n`` rows.
        risk: The least certified bound on the true risk, or the largest loss if none is below it.
        best: The name of that bound, or None.
        baseline: A lower bound on the risk of the best constant predictor.
        baseline_delta: Its share of δ.
        informative: Whether ``risk`` is below ``baseline``.
        r2: A lower bound on the true R². It is None for a classifier, where the labels' variance
            may be 0, and where no bound is certified.
        rmse: ``risk`` as an RMSE in the label's units, or None for a classifier.
        bounds: Each `Bound` by name.
        clipped_inputs: The rows that had an input outside ``x_range``.
        clipped_labels: The rows that had a label outside ``y_range``.
        conditions: What the certificate rests on.
        error_quantile: At least 9 in 10 new predictions lie within this of their label, with
            nothing clipped. It is for regression on a hold-out of ``rows_for_quantile`` or more.
        mae: A bound on the mean absolute error in the label's units, on such a hold-out.
        y_range: What labels and predictions are clipped to, for ``risk``, ``mae``, ``rmse``,
            ``r2`` and their empirical values. Without one, ``risk`` is ``inf``.
        measured: The scores without that clipping.
        doubt: Why nothing is certified, where the rows cannot support a guarantee.
        scope: Which new rows the guarantee is for, in words that follow "for rows".
    """

    sample: Sample
    task: Task
    n: int
    delta: float
    empirical_risk: float
    risk: float
    best: str | None
    baseline: float
    baseline_delta: float
    informative: bool
    r2: float | None
    empirical_rmse: float | None
    rmse: float | None
    bounds: dict[str, Bound]
    clipped_inputs: int
    clipped_labels: int
    conditions: tuple[str, ...]
    # Version 1 model files end here.
    error_quantile: float | None = None
    quantile_delta: float = 0.0
    rows_for_quantile: int | None = None
    mae: float | None = None
    mae_delta: float = 0.0
    y_range: tuple[float, float] | None = None
    empirical_mae: float | None = None
    empirical_r2: float | None = None
    measured: Measured | None = None
    doubt: str | None = None
    means: SampleMeans | None = None
    scope: str | None = None

    @property
    def guaranteed(self) -> bool:
        """Whether anything is certified, and not merely indicative."""
        certified = (bound.status == "certified" for bound in self.bounds.values())
        return self.quantile_delta > 0 or any(certified)


def plain(value: Any) -> Any:
    """Return a record as values that strict JSON can hold, with None for ``inf``."""
    match value:
        case Bound() | Findings() | Measured() | SampleMeans():
            return {item.name: plain(getattr(value, item.name)) for item in fields(value)}
        case Magnitude():
            return value.to_json()
        case dict():
            return {name: plain(item) for name, item in value.items()}
        case tuple():
            return list(value)
    return finite(value)


def extended(value: float | None) -> float:
    """Undo `plain` for a number."""
    return math.inf if value is None else value


def _size(value: Any) -> float | Magnitude:
    if not isinstance(value, dict):
        return extended(value)
    if value["value"] is None:
        return Magnitude.from_log10(value["log10"])
    return Magnitude(value["value"])
