"""The bounds on the risk: which of them apply, and the value of each at a share of δ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dagnorm import bounds
from dagnorm._common.magnitude import Magnitude
from dagnorm.bounds.arguments import count
from dagnorm.bounds.bets import betting_from_costs
from dagnorm.bounds.formula import Formula, Terms, total
from dagnorm.bounds.means import binomial, deviation_terms
from dagnorm.bounds.paper import A_PRIORI_CAVEAT
from dagnorm.bounds.rounding import SLACK, below, text_above
from dagnorm.bounds.sharper import LEAST_BASE, RADIUS_STEP, radius
from dagnorm.certificates.records import LARGEST_LOSS, Bound
from dagnorm.certificates.setting import Norms
from dagnorm.certificates.statistics import Statistics
from dagnorm.certificates.tallies import Margins

VARIANCE_SLACK = 8 * SLACK
"""A loss or a label on the unit scale is computed to within SLACK, and so is their mean."""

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


def list_statements(statistics: Statistics, bits: int | None) -> dict[str, Statement]:
    """List the bounds. The list depends on the setting and on n, and on no loss."""
    setting = statistics.setting
    if setting.norms is not None:
        return _training_statements(statistics, setting.norms, bits)
    if setting.sample == "training":
        names = "a_posteriori", "base_aware", "depth_aware", "compression"
        return dict.fromkeys(names, "It needs predictions that are the network's own output.")
    if setting.task == "classification":
        return {"binomial": partial(_binomial, statistics), "kl": partial(_inverted_kl, statistics)}
    if not setting.y_range.bounded:
        return dict.fromkeys(["betting", "kl", "bernstein"], "It needs a range.")
    return {
        "betting": partial(_betting, statistics),
        "kl": partial(_inverted_kl, statistics),
        "bernstein": partial(_bernstein, statistics) if statistics.n > 1 else "It needs two rows.",
    }


def _mean_loss(statistics: Statistics) -> float:
    """Return the mean loss as a share of the largest loss, raised past its rounding error."""
    return min(statistics.sums.loss.mean + SLACK, 1.0)


def _deviation(statistics: Statistics, upper: float) -> Terms:
    """Split a bound on the mean loss into the measured mean and the rest."""
    return deviation_terms(statistics.sums.loss.mean, upper, LARGEST_LOSS[statistics.setting.task])


def _inverted_kl(statistics: Statistics, delta: float, **given: int) -> Workings:
    bits = given.get("bits", 0)
    upper = bounds.compression(_mean_loss(statistics), bits=bits, n=statistics.n, delta=delta)
    return _deviation(statistics, upper), given


def _betting(statistics: Statistics, delta: float, **given: int) -> Workings:
    n = statistics.n
    upper = betting_from_costs(statistics.sums.loss_bets.costs(n), n=n, delta=delta, **given)
    return _deviation(statistics, upper), given


def _binomial(statistics: Statistics, delta: float) -> Workings:
    errors = round(statistics.sums.loss.mean * statistics.n)
    return _deviation(statistics, binomial(errors, n=statistics.n, delta=delta)), {}


def _bernstein(statistics: Statistics, delta: float) -> Workings:
    n, largest = statistics.n, LARGEST_LOSS[statistics.setting.task]
    variance = statistics.sums.loss.central(2) * n / (n - 1) + VARIANCE_SLACK
    terms = bounds.bernstein.terms(_mean_loss(statistics), variance=variance, n=n, delta=delta)
    return {name: largest * term for name, term in terms.items()}, {}


def _training_statements(
    statistics: Statistics, norms: Norms, bits: int | None
) -> dict[str, Statement]:
    """List the bounds from the network's norms, and from the length of its code if it has one."""
    setting, sums, n = statistics.setting, statistics.sums, statistics.n
    empirical_risk = LARGEST_LOSS[setting.task] * _mean_loss(statistics)

    def gap(formula: Formula[...], norm: Magnitude, delta: float, **given: float) -> Workings:
        terms = formula.terms(norm, d=norms.d, n=n, delta=delta, **given)
        return {"empirical": empirical_risk, **terms}, {"norm": norm, "d": norms.d, **given}

    def margin(
        formula: Formula[...], norm: Magnitude, margins: Margins, delta: float, **given: float
    ) -> Workings:
        """Try each margin on the grid of `Margins`, and keep the one with the least bound."""
        given = {"d": norms.d, "classes": setting.outputs, **given}

        def at(j: int) -> Terms:
            terms = formula.terms(radius(j), margin=1, n=n, delta=delta, **given)
            return {"ramp loss": margins.ramp_loss(j, n), **terms}

        best, least = margins.median_group(), 1.0  # A vacuous bound is shown at the median margin.
        for j in itertools.count():
            terms = at(j)
            if total(terms) < least:
                best, least = j, total(terms)
            elif terms["complexity"] + terms["confidence"] >= least:  # Both only grow with j.
                break
        gamma = norm / radius(0) / Magnitude(RADIUS_STEP) ** best
        return at(best), {"norm": norm, "margin": gamma, **given}

    listed: dict[str, Statement]
    if setting.task == "classification":
        by_base = bounds.base_aware_margin, norms.at_base, sums.base_margins
        by_depth = bounds.depth_aware_margin, norms.at_1, sums.depth_margins
        listed = {
            "base_aware": partial(margin, *by_base, base=norms.base),
            "depth_aware": partial(margin, *by_depth, depth=norms.depth),
        }
        if bits is not None:  # For a loss that is 0 or 1, no bet does better than kl.
            listed["compression"] = partial(
                _inverted_kl, statistics, bits=count(bits, "bits", least=0)
            )
    else:
        listed = {
            "a_posteriori": partial(gap, bounds.a_posteriori, norms.at_3),
            "base_aware": partial(gap, bounds.base_aware, norms.at_base, base=norms.base),
            "depth_aware": partial(gap, bounds.depth_aware, norms.at_1, depth=norms.depth),
            "compression": "No code for the model was given."
            if bits is None
            else partial(_betting, statistics, bits=count(bits, "bits", least=0)),
        }
    if norms.base <= LEAST_BASE:
        listed["base_aware"] = f"It needs a base above 1.2071, and the base is {norms.base:g}."
    return listed


def evaluate_bound(name: str, statement: Statement, delta: float, largest: float) -> Bound:
    if isinstance(statement, str):
        return Bound(name, math.inf, 0.0, "inapplicable", False, statement)
    terms, given = statement(delta)
    vacuous = total(terms) >= largest
    note = f"Vacuous, because no risk can exceed {largest:g}." if vacuous else ""
    return Bound(name, total(terms), delta, "certified", vacuous, note, terms, given)


def as_indicative(bound: Bound, reason: str) -> Bound:
    if bound.status == "inapplicable":
        return bound
    return replace(bound, status="indicative", note=f"{bound.note} {reason}".strip())


def theorem_3(run: APriori | str, statistics: Statistics, delta: float) -> Bound:
    """Return Theorem 3's bound at Theorem 2's ``delta``. It holds on that event, so costs no δ."""
    norms, largest = statistics.setting.norms, LARGEST_LOSS["regression"]
    assert norms is not None
    if isinstance(run, str):
        return evaluate_bound("a_priori", run, delta, largest)
    least = bounds.least_lambda(norms.d)
    if norms.base != 3:
        return theorem_3(f"It needs base 3, and the base is {norms.base:g}.", statistics, delta)
    if run.lam < below(least):
        return theorem_3(f"It needs lam of at least {text_above(least)}.", statistics, delta)
    given: dict[str, Any] = {
        "barron_norm": float(run.barron_norm),
        "d": norms.d,
        "relus": int(run.relus),
        "lam": float(run.lam),
    }
    terms = bounds.a_priori.terms(**given, n=statistics.n, delta=delta)
    caveat = f"{A_PRIORI_CAVEAT} Here J is {text_above(run.objective)}."
    return as_indicative(
        evaluate_bound("a_priori", lambda _: (terms, given), delta, largest), caveat
    )
