"""What a certificate holds, apart from how it is shown."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from dagnorm._common.magnitude import Magnitude
from dagnorm.bounds.formula import Terms, to_plain

Sample = Literal["holdout", "training"]
Task = Literal["regression", "classification"]
Status = Literal["certified", "indicative", "inapplicable"]
Outcome = Literal["held", "broken", "within chance"]

LARGEST_LOSS = {"regression": 0.5, "classification": 1.0}
QUANTILE = 0.9
"""The share of predictions that the error quantile is about."""
LOWEST_RATIO, HIGHEST_RATIO = 0.75, 1.25
TOTAL_CLAIM = "the total is right to within a quarter"
"""The claim that actual over predicted lies between those two ratios."""
_FEWEST_ROWS = 30  # that a segment needs for its bounds to be shown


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
        return to_plain(self)


@dataclass(frozen=True)
class Measured:
    """A regression's scores on the rows, in the label's units and with nothing clipped.

    ``constant_error_quantile`` is the least ``error_quantile`` that any constant achieves.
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


@dataclass(frozen=True)
class RareClass:
    """What was measured for the class that AUC, recall and precision are about.

    Attributes:
        rows: The rows with that label.
        found: Those of them that the model gives that class.
        flagged: All the rows that the model gives that class.
        auc: The measured AUC, or None if the model gives no scores.
        delta: The share of δ that each of the three statements has.
    """

    name: str
    rows: int
    found: int
    flagged: int
    auc: float | None
    delta: float


@dataclass(frozen=True)
class Check:
    """A claim of an earlier certificate, and how it fared on these rows.

    Attributes:
        outcome: ``"held"``, ``"broken"``, or ``"within chance"`` if the rows fall short of the
            claim by no more than chance explains.
        p_value: The probability of doing this badly or worse if the claim is true, at most.
    """

    claim: str
    measured: str
    outcome: Outcome
    p_value: float


@dataclass(frozen=True)
class Total:
    """The sum of the labels beside that of the predictions, or a class's rows and probabilities.

    Attributes:
        label: The class, or None for amounts.
        ratio: Actual over predicted. It is None where predictions of both signs cancel.
        margin: A confidence interval for the actual total that such rows have on average, or None
            if the rows cannot support one.
        p_value: The probability of being this far off if `TOTAL_CLAIM` is true, at most.
    """

    label: str | None
    actual: float
    predicted: float
    ratio: float | None
    margin: tuple[float, float] | None = None
    p_value: float | None = None

    @property
    def ratio_margin(self) -> tuple[float, float] | None:
        """The margin of error of ``ratio``."""
        if self.ratio is None or self.margin is None:
            return None
        return self.margin[0] / self.predicted, self.margin[1] / self.predicted

    @property
    def outcome(self) -> Outcome | None:
        """How `TOTAL_CLAIM` fared, or None if it cannot be tested."""
        if self.ratio is None or self.ratio_margin is None:
            return None
        if LOWEST_RATIO <= self.ratio <= HIGHEST_RATIO:
            return "held"
        low, high = self.ratio_margin
        return "broken" if low > HIGHEST_RATIO or high < LOWEST_RATIO else "within chance"

    @property
    def least_bias(self) -> float:
        """How far the ratio's margin stays from 1. It is negative if the margin includes 1."""
        if self.ratio is None:
            return -math.inf
        low, high = self.ratio_margin or (self.ratio, self.ratio)
        return max(low - 1, 1 - high)

    @property
    def badness(self) -> tuple[float, float]:
        """A key that sorts by the bias that is beyond chance, and then by the rows that are off."""
        return max(self.least_bias, 0.0), abs(self.actual - self.predicted)


def worst_total(totals: Sequence[Total]) -> Total | None:
    return max(totals, key=lambda total: total.badness, default=None)


@dataclass(frozen=True)
class Shift:
    """A column whose values differ from those in training by more than chance explains.

    Attributes:
        change: What differs, in words.
        effect: The mean distance between a row's prediction and the one that it gets with the
            column moved back to its training distribution. For two classes this is about the rarer
            one's probability, and for more about the probability that goes to another class.
        mean_effect: By how much the shift raises the mean prediction. None for over two classes.
        p_value: The probability of so large a difference in this column by chance.
    """

    column: str
    change: str
    effect: float
    mean_effect: float | None
    p_value: float


def level_text(level: Hashable) -> str:
    """Name a segment in print and in JSON. 3.0 is 3, as one missing cell turns ints to floats."""
    if isinstance(level, float) and level.is_integer():
        return str(int(level))
    return str(level)


@dataclass(frozen=True, repr=False)
class Findings:
    """What holds with probability ``1 − delta`` over the draw of the rows, all of it at once.

    Risk is half the MSE with labels and predictions on the unit scale, or the error rate.

    Attributes:
        empirical_risk: The mean loss on the ``n`` rows.
        empirical_mae, empirical_rmse, empirical_r2: Those scores on the same rows, after clipping.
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
        has_rare_events: Whether the model has a log link, and the labels are small counts or
            mostly 0. One row's error then says little about the model.
        doubt: Why nothing is certified, where the rows cannot support a guarantee.
        scope: Which new rows the guarantee is for, in words that follow "for rows".
        auc: For two classes on a hold-out, a lower bound on the AUC, if the model gives scores.
        recall: A lower bound on the share of the rarer class that the model finds.
        precision: A lower bound on the share of rows given that class that truly have it.
        rare_class: That class, and what was measured for it.
        checks: From an estimator's ``certify``: whether its own certificate held on these rows,
            and whether the totals are right to within a quarter.
        loss_scores: Also from there: the measured scores of a loss that the bounds are not about,
            such as a deviance, as text by their titles.
        totals: Also from there: actual beside predicted, for the amounts, for the rarer of two
            classes, or for each of more. A quantile has none.
        shifts: Also from there: the columns that have shifted since training, the largest effect
            first. It is None if the model does not know its training columns.
        segments: With ``by``, a certificate for each level, the worst first. They share ``delta``,
            so they hold together.
        segmented_by: The name of the column that gave those levels, if it had one.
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
    error_quantile: float | None = None
    quantile_delta: float = 0.0
    rows_for_quantile: int | None = None
    mae: float | None = None
    mae_delta: float = 0.0
    y_range: tuple[float, float] | None = None
    empirical_mae: float | None = None
    empirical_r2: float | None = None
    measured: Measured | None = None
    has_rare_events: bool = False
    doubt: str | None = None
    means: SampleMeans | None = None
    scope: str | None = None
    auc: float | None = None
    recall: float | None = None
    precision: float | None = None
    rare_class: RareClass | None = None
    checks: tuple[Check, ...] = ()
    loss_scores: dict[str, str] = field(default_factory=dict)
    totals: tuple[Total, ...] = ()
    shifts: tuple[Shift, ...] | None = None
    segments: Mapping[Hashable, Findings] = field(default_factory=dict)
    segmented_by: str | None = None

    @property
    def failed(self) -> bool:
        """Whether one of the ``checks`` is broken."""
        return any(check.outcome == "broken" for check in self.checks)

    @property
    def quantile_says_nothing(self) -> bool:
        """Whether a useless model would have as small an ``error_quantile``. It is not printed."""
        are_mostly_equal = self.measured is not None and self.measured.constant_error_quantile == 0
        return self.has_rare_events or are_mostly_equal

    @property
    def has_too_few_rows(self) -> bool:
        """Whether the rows are too few for the bounds to say anything of use."""
        return self.n < max(self.rows_for_quantile or 0, _FEWEST_ROWS)

    @property
    def guaranteed(self) -> bool:
        """Whether anything is certified, and not merely indicative."""
        certified = (bound.status == "certified" for bound in self.bounds.values())
        return self.quantile_delta > 0 or any(certified)


def from_plain(value: Any, kind: Any) -> Any:
    """Undo `to_plain` for a value whose type annotation is ``kind``. Refuse a wrong type."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        if value is None and NoneType in parts:
            return None
        is_magnitude = Magnitude in parts and type(value) is dict
        return from_plain(value, Magnitude if is_magnitude else parts[0])
    if kind is Magnitude:
        huge = value["value"] is None
        return Magnitude.from_log10(value["log10"]) if huge else Magnitude(value["value"])
    if isinstance(kind, type) and is_dataclass(kind):
        kinds = _annotations(kind)
        return kind(**{name: from_plain(item, kinds[name]) for name, item in value.items()})
    if origin is dict:
        return {name: from_plain(item, parts[1]) for name, item in value.items()}
    if origin is tuple and type(value) is list and (... in parts or len(value) == len(parts)):
        return tuple(from_plain(item, parts[0]) for item in value)
    if kind is float and (value is None or type(value) in (int, float)):
        return math.inf if value is None else value
    if type(value) is kind or (origin is Literal and value in parts):
        return value
    raise TypeError(f"{value!r} is no {getattr(kind, '__name__', kind)}")


_annotations = cache(get_type_hints)
