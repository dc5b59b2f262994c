"""From statistics to a certificate: the statements, their shares of δ, and the best bound."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError
from dagnorm.bounds.arguments import check_delta
from dagnorm.bounds.bets import betting_from_costs
from dagnorm.bounds.formula import finite
from dagnorm.bounds.means import auc_low, binomial_low, quantile_rank, quantile_rows, r2_from
from dagnorm.bounds.rounding import above
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.eligibility import RowFacts, find_doubt
from dagnorm.certificates.projection import baseline_from
from dagnorm.certificates.records import LARGEST_LOSS, QUANTILE, Measured, RareClass, SampleMeans
from dagnorm.certificates.risk_bounds import (
    VARIANCE_SLACK,
    APriori,
    Statement,
    as_indicative,
    evaluate_bound,
    list_statements,
    theorem_3,
)
from dagnorm.certificates.statistics import Statistics, Sums

# How δ is split among the statements, in twentieths.
_HOLDOUT_SHARES = {"betting": 7, "baseline": 5, "quantile": 3, "mae": 2, "kl": 2, "bernstein": 1}
_CLASS_SHARES = {"binomial": 15, "baseline": 5}
_TWO_CLASS_SHARES = {"binomial": 6, "baseline": 2, "auc": 4, "recall": 4, "precision": 4}
_CODE_SHARES = {
    "compression": 8,
    "baseline": 6,
    "a_posteriori": 2,
    "base_aware": 2,
    "depth_aware": 2,
}


def conclude(
    statistics: Statistics,
    *,
    delta: float = 0.05,
    bits: int | None = None,
    a_priori: APriori | str | None = None,
    indicative: str | None = None,
    conditions: Iterable[str] = (),
    scope: str | None = None,
) -> Certificate:
    """Apply every bound to the statistics, with δ split among them before any error is seen.

    Args:
        bits: The model's length in a prefix code that was fixed beforehand. It adds the
            compression bound on the training sample.
        a_priori: Shows Theorem 3 beside those bounds, or gives the reason that it does not apply.
        indicative: A reason why the rows cannot support a guarantee. The bounds are then shown
            with that reason, and none of them is the result.
        conditions: Further sentences on which the certificate rests.
        scope: Which rows the guarantee is for, such as ``"dated 2020-01-01 to 2023-12-31"``. The
            headline puts it after the words "for rows".
    """
    check_delta(delta)
    _check(statistics, bits, a_priori)
    setting, sums, n = statistics.setting, statistics.sums, statistics.n
    largest = LARGEST_LOSS[setting.task]
    facts = statistics.facts
    if not facts.copies:
        facts |= RowFacts(copies=statistics.rows.describe_copies())
    doubt = find_doubt(facts) if indicative is None else indicative

    listed = list_statements(statistics, bits)
    shares = _shares(statistics, listed, float(delta))
    deltas = {"kl": shares.get("binomial", 0.0)} | shares  # The binomial bound implies kl.
    results = {
        name: evaluate_bound(name, how, deltas.get(name, 0), largest)
        for name, how in listed.items()
    }
    if "binomial" in results:
        note = "It follows from the binomial bound, at the same share of delta."
        results["kl"] = replace(results["kl"], note=f"{results['kl'].note} {note}".strip())
    if a_priori is not None:
        results["a_priori"] = theorem_3(a_priori, statistics, shares["a_posteriori"])
    if doubt is not None:
        results = {name: as_indicative(bound, doubt) for name, bound in results.items()}

    useful = [b for b in results.values() if b.status == "certified" and not b.vacuous]
    best = min(useful, key=lambda bound: bound.value, default=None)
    risk = best.value if best else largest
    means = _sample_means(statistics)
    baseline_delta = shares.get("baseline", 0.0) if n > 1 or means.classes else 0.0
    baseline = baseline_from(means, n, baseline_delta) if baseline_delta else 0.0

    figures: dict[str, Any] = {"risk": risk, "empirical_risk": largest * sums.loss.mean}
    figures |= dict.fromkeys(["r2", "rmse", "empirical_rmse"])
    if setting.task == "regression":
        figures["measured"] = _measured(statistics)
        if setting.y_range.bounded:
            figures |= _clipped_figures(statistics, risk)
            figures["r2"] = r2_from(risk, baseline) if doubt is None else None
        else:
            figures |= {"risk": math.inf, "empirical_risk": math.inf}
        if doubt is None:
            figures |= _absolute_errors(statistics, shares)
    elif setting.may_have_two_classes:
        figures |= _two_class_figures(statistics, shares["recall"], certified=doubt is None)

    return Certificate(
        sample=setting.sample,
        task=setting.task,
        n=n,
        delta=float(delta),
        best=best.name if best else None,
        baseline=baseline,
        baseline_delta=baseline_delta,
        informative=risk < baseline,
        bounds=results,
        clipped_inputs=sums.clipped_inputs,
        clipped_labels=sums.clipped_labels,
        conditions=(*_conditions(statistics), *conditions),
        doubt=doubt,
        means=means,
        scope=scope,
        **figures,
    )


def _check(statistics: Statistics, bits: int | None, a_priori: APriori | str | None) -> None:
    if not isinstance(statistics, Statistics):
        raise DagnormError("conclude takes what collect returned. For shards, pass sum(shards).")
    setting = statistics.setting
    ambiguous = setting.outputs == 1 and statistics.sums.binary_labels == statistics.n
    if ambiguous and not setting.task_is_certain:
        raise DagnormError(
            "The model has one output and every label is 0 or 1. Pass task='classification' if "
            "the output is a logit, or task='regression' if it predicts the label's value."
        )
    if bits is not None and setting.sample != "training":
        raise DagnormError("bits is for the training sample. Leave it out.")
    if a_priori is not None and (setting.sample, setting.task) != ("training", "regression"):
        raise DagnormError("a_priori is for regression on the training sample. Leave it out.")


def _shares(statistics: Statistics, listed: dict[str, Statement], delta: float) -> dict[str, float]:
    """Divide δ by the setting alone. Each share is rounded down."""
    setting = statistics.setting
    if not setting.y_range.bounded:
        parts = {"quantile": 1}
    elif setting.may_have_two_classes:
        parts = _TWO_CLASS_SHARES
    elif setting.sample == "holdout":
        parts = _HOLDOUT_SHARES if setting.task == "regression" else _CLASS_SHARES
    elif setting.task == "regression" and callable(listed["compression"]):
        parts = _CODE_SHARES
    else:
        parts = {name: 1 for name, how in listed.items() if callable(how)}
        if setting.task == "classification" or statistics.n > 1:
            parts["baseline"] = 1
    unit = Fraction(delta) / sum(parts.values())
    return {name: _round_down(unit * part) for name, part in parts.items()}


def _round_down(share: Fraction) -> float:
    nearest = float(share)
    return nearest if nearest <= share else math.nextafter(nearest, 0)


def _sample_means(statistics: Statistics) -> SampleMeans:
    setting, sums, n = statistics.setting, statistics.sums, statistics.n
    if setting.task == "classification":
        return SampleMeans(top_frequency=max(sums.labelled.values()) / n, classes=setting.classes)
    return SampleMeans(
        sums.loss_bets.costs(n),
        max(sums.label.central(2) * n / max(n - 1, 1) - VARIANCE_SLACK, 0.0),
        sums.label.central(4) + VARIANCE_SLACK,
    )


def _clipped_figures(statistics: Statistics, risk: float) -> dict[str, Any]:
    sums, scale = statistics.sums, statistics.setting.y_range
    variance = sums.label.central(2)
    return {
        "y_range": (scale.low, scale.high),
        "rmse": min(above(scale.width * math.sqrt(2 * risk)), scale.width),
        "empirical_rmse": scale.width * math.sqrt(sums.loss.mean),
        "empirical_mae": scale.width * sums.error.mean,
        "empirical_r2": 1 - sums.loss.mean / variance if variance > VARIANCE_SLACK else None,
    }


def _absolute_errors(statistics: Statistics, shares: dict[str, float]) -> dict[str, Any]:
    """Return the bounds on the absolute error's quantile and mean, where they have a share."""
    sums, n = statistics.sums, statistics.n
    figures: dict[str, Any] = {}
    if delta := shares.get("quantile"):
        rank = quantile_rank(n, share=QUANTILE, delta=delta)
        figures["error_quantile"] = rank and finite(sums.raw_errors.value_at_rank(rank))
        figures["rows_for_quantile"] = quantile_rows(share=QUANTILE, delta=delta)
        figures["quantile_delta"] = delta
    if delta := shares.get("mae"):
        upper = betting_from_costs(sums.error_bets.costs(n), n=n, delta=delta)
        width = statistics.setting.y_range.width
        figures |= {"mae": min(above(width * upper), width), "mae_delta": delta}
    return figures


def _measured(statistics: Statistics) -> Measured:
    sums, n = statistics.sums, statistics.n
    r2, quantile, constant = None, None, None
    if math.inf not in (sums.raw_error_squares, sums.raw_label_squares):
        spread = sums.raw_label_squares - sums.raw_label_sum**2 / n
        if spread > Fraction(VARIANCE_SLACK) * sums.raw_label_squares:  # Less may be rounding.
            r2 = 1 - float(min(sums.raw_error_squares / spread, 1e300))
    if statistics.setting.sample == "holdout":
        rank = math.ceil(n * Fraction(str(QUANTILE)))
        quantile = finite(sums.raw_errors.value_at_rank(rank))
        constant = sums.raw_labels.least_radius(rank)
    mae, rmse = float(sums.raw_error_sum / n), math.sqrt(sums.raw_error_squares / n)
    return Measured(mae, rmse, r2, quantile, constant)


def rare_class_key(statistics: Statistics) -> Any:
    """Return the key of the class that recall and precision are for, if there are two classes."""
    names, labelled = _class_names(statistics), statistics.sums.labelled
    if len(names) != 2:
        return None
    if statistics.setting.positive is not None:
        return statistics.setting.positive
    first, second = names
    return first if labelled[first] < labelled[second] else second


def _class_names(statistics: Statistics) -> dict[Any, Any]:
    """Return each class by its key in the counters of `Sums`."""
    setting, sums = statistics.setting, statistics.sums
    if setting.predicts_labels and not setting.class_names:
        return {label: label for label in sorted(sums.labelled | sums.predicted)}
    return dict(enumerate(setting.class_names or (0, 1)))


def _two_class_figures(statistics: Statistics, delta: float, *, certified: bool) -> dict[str, Any]:
    """Return the rarer class with its AUC, recall and precision, each at the share ``delta``."""
    sums, names, key = statistics.sums, _class_names(statistics), rare_class_key(statistics)
    if key is None:
        return {}
    rows, found, flagged = sums.labelled[key], sums.right[key], sums.predicted[key]
    bounds = {
        "recall": binomial_low(found, n=rows, delta=delta) if rows else None,
        "precision": binomial_low(found, n=flagged, delta=delta) if flagged else None,
    }
    measured_auc = None
    if sums.class_0_scores.counts.size and sums.class_1_scores.counts.size:
        least, measured_auc = sums.class_1_scores.share_above(sums.class_0_scores)
        bounds["auc"] = auc_low(least, n=min(sums.labelled[0], sums.labelled[1]), delta=delta)
    name = f"{names[key]:.15g}" if isinstance(names[key], float) else str(names[key])
    rare_class = RareClass(name, rows, found, flagged, measured_auc, delta)
    return {"rare_class": rare_class, **(bounds if certified else {})}


def unseen_class_notes(sums: Sums) -> Iterator[str]:
    """Yield the remark, if one is due, on labels that the model cannot give."""
    if sums.unseen_classes:
        rows = format_count(sums.unseen_classes, "row")
        yield f"The label of {rows} is a class that the model lacks: each is an error."


def _conditions(statistics: Statistics) -> Iterator[str]:
    """Yield what the certificate rests on."""
    setting, scale = statistics.setting, statistics.setting.y_range
    yield (
        "The rows are independent draws from one distribution, and the guarantee is about new rows "
        "from that distribution."
    )
    if setting.sample == "holdout":
        yield (
            "These rows were not used for training or tuning: they chose no weight, setting, "
            "stopping time, range or encoding, nor this model among others."
        )
    elif setting.norms is not None:
        yield (
            f"The base ({setting.norms.base:g}), the ranges, the choice and encoding of the "
            "inputs, and whether there are biases were fixed without looking at these rows."
        )
        yield "The bounds are about the stored weights in exact arithmetic."
    if setting.x_range is not None:
        yield "Inputs are clipped to x_range before the model sees them."
    elif setting.norms is not None:
        yield "Inputs lie in [-1, 1], or are clipped to it before the model sees them."
    if setting.task == "regression":
        if scale.bounded:
            but = ", except for the 9 in 10 statement" if setting.sample == "holdout" else ""
            span = f"the range {scale.low:,.12g} to {scale.high:,.12g}"
            yield f"Labels and predictions are clipped to {span}{but}."
    elif setting.predicts_labels:
        yield "The output is the predicted class, and it is an error unless it equals the label."
    elif setting.outputs == 1:
        low, high = setting.class_names or (0, 1)
        kind = {0: "a logit", 0.5: "a probability"}.get(setting.threshold, "a log-probability")
        at = f"{setting.threshold:.3g}"
        yield (
            f"The output is {kind}: above {at} is class {high}, below {at} is class {low}, and "
            f"{at} is an error."
        )
    else:
        yield "The prediction is the class with the largest output, and a tie is an error."
    yield from unseen_class_notes(statistics.sums)
