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
            "value": _extended(document["value"]),
            "terms": {name: _extended(term) for name, term in document["terms"].items()},
            "given": {name: _size(value) for name, value in document["given"].items()},
        }
        return cls(**document | restored)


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


def plain(value: Any) -> Any:
    match value:
        case Bound() | Findings():
            return {item.name: plain(getattr(value, item.name)) for item in fields(value)}
        case Magnitude():
            return value.to_json()
        case dict():
            return {name: plain(item) for name, item in value.items()}
        case tuple():
            return list(value)
    return finite(value)


def _extended(value: float | None) -> float:
    return math.inf if value is None else value


def _size(value: Any) -> float | Magnitude:
    if not isinstance(value, dict):
        return _extended(value)
    if value["value"] is None:
        return Magnitude.from_log10(value["log10"])
    return Magnitude(value["value"])
