"""Every bound that some given numbers allow, and what a target risk needs: ``dagnorm bound``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from dagnorm._common.errors import DagnormError
from dagnorm.bounds import inverse, means, paper, sharper
from dagnorm.bounds.arguments import check_delta, count
from dagnorm.bounds.formula import Formula, Terms, to_plain, total

# Each number that is given needs one of each group beside it, or it would go unused.
_NEEDS = {
    "norm": ["d", "n risk"],
    "base": ["norm"],
    "depth": ["norm"],
    "margin": ["norm", "classes"],
    "classes": ["margin holdout_risk bits"],
    "barron_norm": ["relus blocks risk"],
    "relus": ["barron_norm"],
    "width": ["barron_norm", "blocks risk"],
    "blocks": ["barron_norm", "width"],
    "lam": ["barron_norm", "d", "n risk"],
    "training_risk": ["norm bits"],
    "bits": ["training_risk", "n risk"],
    "holdout_risk": ["n risk"],
    "loss_variance": ["holdout_risk"],
    "label_variance": ["holdout_risk", "n"],
    "risk": ["norm barron_norm holdout_risk bits"],
    "n": ["norm barron_norm holdout_risk bits"],
}
_CLASHES = [
    ("relus", "blocks"),
    ("classes", "barron_norm"),
    ("classes", "label_variance"),
    ("margin", "bits"),
]


class Query(SimpleNamespace):
    """The options of ``dagnorm bound``, by the same names. None is a number not given."""

    @property
    def largest_loss(self) -> float:
        return 0.5 if self.classes is None else 1.0

    @property
    def norm_base(self) -> float:
        return 3 if self.base is None else self.base


@dataclass(frozen=True)
class Answer:
    """A bound on ``quantity``, and its terms."""

    quantity: str
    value: float
    vacuous: bool
    terms: Terms


@dataclass(frozen=True)
class Need:
    """The least ``count`` of ``what`` at which a bound reaches the risk, or None and why not."""

    bound: str
    what: str
    count: int | None
    note: str
    terms: Terms


@dataclass(frozen=True)
class Plan:
    """The answers to a `Query`. Each bound takes the whole of δ, and stands on its own."""

    given: dict[str, Any]
    least_lambda: float | None
    bounds: dict[str, Answer]
    r2: float | None
    needs: list[Need]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return to_plain(self)


@dataclass(frozen=True)
class _Bound:
    """A bound with all its arguments but n."""

    name: str
    quantity: str
    terms: Callable[..., Terms]


def plan(q: Query) -> Plan:
    """Evaluate each bound whose numbers are given, and invert it if there is a target risk."""
    given = {name: value for name, value in vars(q).items() if value is not None}
    _check(q, {*given})
    relus = q.relus if q.blocks is None else paper.densenet_relus(width=q.width, blocks=q.blocks)
    listed = [*_by_norm(q), *_by_mean(q)]
    if relus is not None and q.d is not None:
        listed.append(_Bound("a_priori", "risk", _theorem_3(q, relus=relus)))

    def answer(quantity: str, terms: Terms) -> Answer:
        value = total(terms) if len(terms) > 1 else sum(terms.values())
        return Answer(quantity, value, value >= q.largest_loss, terms)

    answers = {}
    if relus is not None:
        answers["approximation"] = answer("least risk", _theorem_1(q, relus=relus))
    if q.n is not None:
        if q.norm is not None and q.classes is None and q.norm_base >= 3:
            complexity = paper.rademacher(q.norm, d=q.d, n=q.n)
            answers["rademacher"] = answer("Rademacher", {"complexity": complexity})
        answers |= {bound.name: answer(bound.quantity, bound.terms(n=q.n)) for bound in listed}

    needs: list[Need] = []
    if q.risk is not None:
        needs += (_rows_need(bound, q.risk) for bound in listed)
        needs += _size_needs(q, relus) if q.barron_norm is not None else ()

    used = {*answers, *(need.bound for need in needs)}
    notes = [paper.A_PRIORI_CAVEAT] if "a_priori" in used else []
    if len(used - {"approximation", "rademacher"}) > 1:
        notes.append("Each bound takes all of delta. To quote the best, split delta among them.")
    least_lambda = None if q.d is None else paper.least_lambda(q.d)
    return Plan(given, least_lambda, answers, _r2(q), needs, notes)


def _check(query: Query, given: set[str]) -> None:
    def flags(names: str) -> str:
        return " or ".join(f"--{name.replace('_', '-')}" for name in names.split())

    if given == {"delta"}:
        raise DagnormError(
            "Give --norm, --barron-norm or --holdout-risk, as in: dagnorm bound --norm 6 --d 11 "
            "--n 100000. With --risk 0.1 in place of --n, it says how many rows that needs."
        )
    needs = _NEEDS | ({"classes": ["margin"]} if "norm" in given else {})
    needs |= {"n": ["d"]} if {"n", "barron_norm"} <= given else {}
    for name, groups in needs.items():
        missing = [flags(group) for group in groups if not given & {*group.split()}]
        if name in given and missing:
            raise DagnormError(f"{flags(name)} also needs {', and '.join(missing)}. Add it.")
    for pair in _CLASHES:
        if given >= {*pair}:
            raise DagnormError(f"Give {flags(' '.join(pair))}, not both.")
    check_delta(query.delta)
    for name in given & {"d", "n", "width", "classes"}:
        count(getattr(query, name), flags(name), least=2 if name == "classes" else 1)
    for name in given & {"training_risk", "holdout_risk", "risk"}:
        if not 0 <= getattr(query, name) <= query.largest_loss:
            raise DagnormError(
                f"{flags(name)} must lie in [0, {query.largest_loss:g}]. A risk is half the MSE of "
                "labels in [0, 1], or with --classes an error rate."
            )
    if query.risk == 0:
        raise DagnormError("--risk must be above 0.")
    if query.base is not None and not (1 <= query.base < 1e300):
        raise DagnormError(f"--base must be finite and at least 1, not {query.base}.")
    if query.base is not None and query.base <= sharper.LEAST_BASE and query.depth is None:
        raise DagnormError("At a base up to 1.2071 only the depth-aware bound holds. Add --depth.")


def _theorem_1(q: Query, *, relus: int) -> Terms:
    return {"approximation": paper.approximation(q.barron_norm, relus=relus)}


def _theorem_3(q: Query, **more: int) -> Callable[..., Terms]:
    return partial(paper.a_priori.terms, q.barron_norm, d=q.d, delta=q.delta, lam=q.lam, **more)


def _by_norm(q: Query) -> Iterator[_Bound]:
    """A norm grows with its base, so it also serves each bound that asks for a smaller base."""
    if q.norm is None:
        return
    margins = q.classes is not None
    shared = {"d": q.d, "delta": q.delta}
    shared |= {"margin": q.margin, "classes": q.classes} if margins else {}
    measured = {} if q.training_risk is None else {"empirical": q.training_risk}

    def bound(name: str, formula: Formula[...], **own: float) -> _Bound:
        def terms(n: int) -> Terms:
            return measured | formula.terms(q.norm, n=n, **shared, **own)

        return _Bound(name, "risk" if measured else "gap", terms)

    if q.norm_base >= 3 and not margins:
        yield bound("a_posteriori", paper.a_posteriori)
    if q.norm_base > sharper.LEAST_BASE:
        by_base = sharper.base_aware_margin if margins else sharper.base_aware
        yield bound("base_aware", by_base, base=q.norm_base)
    if q.depth is not None:
        by_depth = sharper.depth_aware_margin if margins else sharper.depth_aware
        yield bound("depth_aware", by_depth, depth=q.depth)


def _by_mean(q: Query) -> Iterator[_Bound]:
    largest = q.largest_loss

    def inverted_kl(risk: float, bits: int, n: int) -> Terms:
        upper = means.compression(risk / largest, bits=bits, n=n, delta=q.delta)
        return means.deviation_terms(risk / largest, upper, largest)

    def bernstein(n: int) -> Terms:
        mean, variance = q.holdout_risk / largest, q.loss_variance / largest**2
        terms = means.bernstein.terms(mean, variance=variance, n=n, delta=q.delta)
        return {name: largest * term for name, term in terms.items()}

    if q.bits is not None:
        yield _Bound("compression", "risk", partial(inverted_kl, q.training_risk, q.bits))
    if q.holdout_risk is not None:
        yield _Bound("kl", "risk", partial(inverted_kl, q.holdout_risk, 0))
    if q.loss_variance is not None:
        yield _Bound("bernstein", "risk", bernstein)


def _r2(q: Query) -> float | None:
    """The kl bound and the variance take half of δ each."""
    if q.label_variance is None:
        return None
    mse = means.kl(2 * q.holdout_risk, n=q.n, delta=q.delta / 2)
    return means.r2(mse, variance=q.label_variance, n=q.n, delta=q.delta / 2)


def _need(
    bound: str, what: str, least: Callable[[], int], terms: Callable[[int], Terms], note: str = ""
) -> Need:
    try:
        found = least()
    except inverse.UnreachableError as error:
        return Need(bound, what, None, str(error), {})
    return Need(bound, what, found, note, terms(found))


def _rows_need(bound: _Bound, risk: float, note: str = "") -> Need:
    least = partial(inverse.rows_needed, lambda n: total(bound.terms(n=n)), risk=risk)
    if bound.quantity == "gap":
        note = "The training risk is taken to be 0. Give another with --training-risk."
    return _need(bound.name, "rows", least, lambda n: bound.terms(n=n), note)


def _size_needs(q: Query, relus: int | None) -> Iterator[Need]:
    """Yield the ReLUs and blocks that Theorem 1 needs, and those that Theorem 3 needs."""

    def sizes(bound: str, terms: Callable[..., Terms], **sample: Any) -> Iterator[Need]:
        least = partial(inverse.relus_needed, q.barron_norm, risk=q.risk, **sample)
        yield _need(bound, "relus", least, lambda found: terms(relus=found))
        if q.width is not None:
            least = partial(inverse.blocks_needed, *least.args, **least.keywords, width=q.width)
            held = partial(paper.densenet_relus, width=q.width)
            yield _need(bound, "blocks", least, lambda found: terms(relus=held(blocks=found)))

    yield from sizes("approximation", partial(_theorem_1, q))
    if q.n is not None:
        yield from sizes("a_priori", _theorem_3(q, n=q.n), d=q.d, n=q.n, delta=q.delta, lam=q.lam)
    if q.d is not None and relus is None:
        half = partial(inverse.relus_needed, q.barron_norm, risk=q.risk / 2)
        if enough := _need("a_priori", "relus", half, lambda _: {}).count:
            note = f"The rows are for {enough:,} ReLUs, which spend half of the risk. See --relus."
            yield _rows_need(_Bound("a_priori", "risk", _theorem_3(q, relus=enough)), q.risk, note)
