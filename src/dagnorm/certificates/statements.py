"""From statistics to a certificate: which bounds apply, their shares of δ, and the best one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

from dagnorm import bounds
from dagnorm.bounds.arguments import check_delta, count
from dagnorm.bounds.formula import Formula, Terms, total
from dagnorm.bounds.means import deviation_terms
from dagnorm.bounds.paper import A_PRIORI_CAVEAT
from dagnorm.bounds.rounding import SLACK, above, below, text_above
from dagnorm.bounds.sharper import LEAST_BASE, radius
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.conditions import standing_conditions
from dagnorm.certificates.records import Bound
from dagnorm.certificates.statistics import Margins, Statistics
from dagnorm.errors import DagnormError
from dagnorm.magnitude import Magnitude

# A loss or a label on the unit scale is computed to within SLACK, and so is their mean.
_VARIANCE_SLACK = 8 * SLACK
LARGEST_LOSS = {"regression": 0.5, "classification": 1.0}

Workings = tuple[Terms, dict[str, Any]]
Statement = Callable[[float], Workings] | str
"""A bound's terms and arguments at a share of δ, or the reason that it does not apply."""


@dataclass(frozen=True)
class APriori:
    """What Theorem 3 needs to know about the training run.

    ``barron_norm`` is the target's in the network's own coordinates, ``relus`` counts the ReLUs
    that were trained, and ``objective`` is the value of J reached, which bounds ε.
    """

    barron_norm: float
    relus: int
    lam: float
    objective: float


def conclude(
    statistics: Statistics,
    *,
    delta: float = 0.05,
    bits: int | None = None,
    a_priori: APriori | str | None = None,
    indicative: str | None = None,
    conditions: Iterable[str] = (),
) -> Certificate:
    """Apply every bound to the statistics, with δ split equally among those that apply.

    Args:
        bits: The model's length in a prefix code that was fixed beforehand. It adds the
            compression bound to a regression on the training sample.
        a_priori: Shows Theorem 3 beside those bounds, or gives the reason that it does not apply.
        indicative: A reason why the rows cannot support a guarantee. The bounds are then shown
            with that reason, and none of them is the result.
        conditions: Further sentences on which the certificate rests.
    """
    check_delta(delta)
    _check(statistics, trained=bits is not None or a_priori is not None)
    setting, sums, n = statistics.setting, statistics.sums, statistics.n
    largest = LARGEST_LOSS[setting.task]

    statements = _statements(statistics, bits)
    has_baseline = setting.task == "classification" or n > 1
    share = _share(float(delta), sum(map(callable, statements.values())) + has_baseline)
    results = {name: _bound(name, how, share, largest) for name, how in statements.items()}
    if a_priori is not None:
        results["a_priori"] = _theorem_3(a_priori, statistics, share)
    if indicative is not None:
        results = {name: _demoted(bound, indicative) for name, bound in results.items()}

    certified = [bound for bound in results.values() if bound.status == "certified"]
    useful = [bound for bound in certified if not bound.vacuous]
    best = min(useful, key=lambda bound: bound.value, default=None)
    risk, empirical = best.value if best else largest, largest * sums.loss.mean(n)

    baseline, r2, rmse, empirical_rmse = 0.0, None, None, None
    if setting.task == "classification":
        frequency = max(sums.classes.values()) / n
        baseline = bounds.baseline_error(frequency, classes=setting.classes, n=n, delta=share)
    else:
        width = setting.y_range.width
        rmse = min(above(width * math.sqrt(2 * risk)), width)
        empirical_rmse = width * math.sqrt(2 * empirical)
        if has_baseline:
            variance = max(sums.label.variance(n) - _VARIANCE_SLACK, 0.0)
            baseline = bounds.variance_low(variance, n=n, delta=share) / 2
            r2 = bounds.r2(2 * risk, variance=variance, n=n, delta=share) if certified else None

    return Certificate(
        sample=setting.sample,
        task=setting.task,
        n=n,
        delta=float(delta),
        empirical_risk=empirical,
        risk=risk,
        best=best.name if best else None,
        baseline=baseline,
        baseline_delta=share if has_baseline else 0.0,
        informative=risk < baseline,
        r2=r2,
        empirical_rmse=empirical_rmse,
        rmse=rmse,
        bounds=results,
        clipped_inputs=sums.clipped_inputs,
        clipped_labels=sums.clipped_labels,
        conditions=(*standing_conditions(statistics), *conditions),
    )


def _check(statistics: Statistics, *, trained: bool) -> None:
    if not isinstance(statistics, Statistics):
        raise DagnormError("conclude takes what collect returned. For shards, pass sum(shards).")
    setting = statistics.setting
    ambiguous = setting.outputs == 1 and statistics.sums.binary_labels == statistics.n
    if ambiguous and not setting.task_declaration:
        raise DagnormError(
            "The model has one output and every label is 0 or 1. Pass task='classification' if "
            "the output is a logit, or task='regression' if it predicts the label's value."
        )
    if trained and (setting.sample, setting.task) != ("training", "regression"):
        raise DagnormError(
            "bits and a_priori are for regression on the training sample. Leave them out."
        )


def _share(delta: float, statements: int) -> float:
    share = delta / statements
    return share if Fraction(share) * statements <= delta else math.nextafter(share, 0)


def _statements(statistics: Statistics, bits: int | None) -> dict[str, Statement]:
    """List the bounds. The list depends on the setting and on n, and on no loss."""
    setting, sums, n = statistics.setting, statistics.sums, statistics.n
    norms, largest = setting.norms, LARGEST_LOSS[setting.task]
    mean = min(sums.loss.mean(n) + SLACK, 1.0)

    def inverted_kl(delta: float, **given: int) -> Workings:
        upper = bounds.compression(mean, bits=given.get("bits", 0), n=n, delta=delta)
        return deviation_terms(sums.loss.mean(n), upper, largest), given

    def bernstein(delta: float) -> Workings:
        variance = sums.loss.variance(n) + _VARIANCE_SLACK
        terms = bounds.bernstein.terms(mean, variance=variance, n=n, delta=delta)
        return {name: largest * term for name, term in terms.items()}, {}

    if norms is None:
        if setting.task == "classification":
            return {"kl": inverted_kl}
        return {"kl": inverted_kl, "bernstein": bernstein if n > 1 else "It needs two rows."}

    def gap(formula: Formula[...], norm: Magnitude, delta: float, **given: float) -> Workings:
        terms = formula.terms(norm, d=norms.d, n=n, delta=delta, **given)
        return {"empirical": largest * mean, **terms}, {"norm": norm, "d": norms.d, **given}

    def margin(
        formula: Formula[...], norm: Magnitude, margins: Margins, delta: float, **given: float
    ) -> Workings:
        given = {"d": norms.d, "classes": setting.classes, **given}
        least = math.inf
        chosen: Workings = {}, {}
        for j, ramp in enumerate(margins.ramp_losses(n)):
            terms = formula.terms(radius(j), margin=1, n=n, delta=delta, **given)
            if total(terms) >= least:  # Both terms only grow with j.
                break
            terms = {"ramp loss": ramp + SLACK, **terms}
            if total(terms) < least:
                least = total(terms)
                chosen = terms, {"norm": norm, "margin": norm / radius(j), **given}
        return chosen

    listed: dict[str, Statement]
    if setting.task == "classification":
        by_base = bounds.base_aware_margin, norms.at_base, sums.base_margins
        by_depth = bounds.depth_aware_margin, norms.at_1, sums.depth_margins
        listed = {
            "base_aware": partial(margin, *by_base, base=norms.base),
            "depth_aware": partial(margin, *by_depth, depth=norms.depth),
        }
    else:
        listed = {
            "a_posteriori": partial(gap, bounds.a_posteriori, norms.at_3),
            "base_aware": partial(gap, bounds.base_aware, norms.at_base, base=norms.base),
            "depth_aware": partial(gap, bounds.depth_aware, norms.at_1, depth=norms.depth),
            "compression": "No code for the model was given."
            if bits is None
            else partial(inverted_kl, bits=count(bits, "bits", least=0)),
        }
    if norms.base <= LEAST_BASE:
        listed["base_aware"] = f"It needs a base above 1.2071, and the base is {norms.base:g}."
    return listed


def _bound(name: str, statement: Statement, delta: float, largest: float) -> Bound:
    if isinstance(statement, str):
        return Bound(name, math.inf, 0.0, "inapplicable", False, statement)
    terms, given = statement(delta)
    vacuous = total(terms) >= largest
    note = f"Vacuous, because no risk can exceed {largest:g}." if vacuous else ""
    return Bound(name, total(terms), delta, "certified", vacuous, note, terms, given)


def _demoted(bound: Bound, reason: str) -> Bound:
    if bound.status == "inapplicable":
        return bound
    return replace(bound, status="indicative", note=f"{bound.note} {reason}".strip())


def _theorem_3(run: APriori | str, statistics: Statistics, delta: float) -> Bound:
    """Theorem 3 holds whenever Theorem 2 does, so it is shown at that share and costs no δ."""
    norms, largest = statistics.setting.norms, LARGEST_LOSS["regression"]
    assert norms is not None
    if isinstance(run, str):
        return _bound("a_priori", run, delta, largest)
    least = bounds.least_lambda(norms.d)
    if norms.base != 3:
        return _theorem_3(f"It needs base 3, and the base is {norms.base:g}.", statistics, delta)
    if run.lam < below(least):
        return _theorem_3(f"It needs lam of at least {text_above(least)}.", statistics, delta)
    given: dict[str, Any] = {
        "barron_norm": float(run.barron_norm),
        "d": norms.d,
        "relus": int(run.relus),
        "lam": float(run.lam),
    }
    terms = bounds.a_priori.terms(**given, n=statistics.n, delta=delta)
    caveat = f"{A_PRIORI_CAVEAT} Here J is {text_above(run.objective)}."
    return _demoted(_bound("a_priori", lambda _: (terms, given), delta, largest), caveat)
