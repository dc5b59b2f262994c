"""The logic of ``dagnorm bound``: evaluate each bound that the options allow, and invert it."""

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

# The options that must accompany each option, or it would go unused. Each string lists
# alternatives, so "norm": ["d", "n risk"] means that --norm needs --d, and --n or --risk.
_COMPANIONS = {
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
_LARGEST_BASE = 1e300
_EXCLUSIVE_PAIRS = [
    ("relus", "blocks"),
    ("classes", "barron_norm"),
    ("classes", "label_variance"),
    ("margin", "bits"),
]


class Query(SimpleNamespace):
    """The options of ``dagnorm bound`` as attributes. An option that was not given is None."""

    @property
    def largest_loss(self) -> float:
        return 0.5 if self.classes is None else 1.0

    @property
    def norm_base(self) -> float:
        return 3 if self.base is None else self.base


@dataclass(frozen=True)
class EvaluatedBound:
    """The value of a bound on ``quantity``, and its terms. It is vacuous if no loss is larger."""

    quantity: str
    value: float
    vacuous: bool
    terms: Terms


@dataclass(frozen=True)
class Requirement:
    """How many rows, ReLUs or blocks (``what``) a bound needs to reach the target risk.

    If no number is enough, ``count`` is None and ``note`` says why.
    """

    bound: str
    what: str
    count: int | None
    note: str
    terms: Terms


@dataclass(frozen=True)
class Plan:
    """The answers to a `Query`. Each bound uses all of δ, so each holds only on its own."""

    given: dict[str, Any]
    least_lambda: float | None
    bounds: dict[str, EvaluatedBound]
    r2: float | None
    needs: list[Requirement]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return to_plain(self)


@dataclass(frozen=True)
class _BoundOfRows:
    """A bound whose arguments are all fixed, except for the number of rows: ``terms(n=...)``."""

    name: str
    quantity: str
    terms: Callable[..., Terms]


def plan(query: Query) -> Plan:
    """Evaluate each bound whose numbers are given, and invert it if there is a target risk."""
    given = {name: value for name, value in vars(query).items() if value is not None}
    _check(query, {*given})
    relus = query.relus
    if query.blocks is not None:
        relus = paper.densenet_relus(width=query.width, blocks=query.blocks)
    candidates = [*_norm_bounds(query), *_mean_bounds(query)]
    if relus is not None and query.d is not None:
        candidates.append(_BoundOfRows("a_priori", "risk", _theorem_3(query, relus=relus)))

    def answer(quantity: str, terms: Terms) -> EvaluatedBound:
        # A single term is final already, and `total` would round it up a second time.
        value = total(terms) if len(terms) > 1 else sum(terms.values())
        return EvaluatedBound(quantity, value, value >= query.largest_loss, terms)

    answers = {}
    if relus is not None:
        answers["approximation"] = answer("least risk", _theorem_1(query, relus=relus))
    if query.n is not None:
        if query.norm is not None and query.classes is None and query.norm_base >= 3:
            complexity = paper.rademacher(query.norm, d=query.d, n=query.n)
            answers["rademacher"] = answer("Rademacher", {"complexity": complexity})
        for bound in candidates:
            answers[bound.name] = answer(bound.quantity, bound.terms(n=query.n))

    needs: list[Requirement] = []
    if query.risk is not None:
        needs += (_rows_required(bound, query.risk) for bound in candidates)
        if query.barron_norm is not None:
            needs += _sizes_required(query, relus)

    used = {*answers, *(need.bound for need in needs)}
    notes = [paper.A_PRIORI_CAVEAT] if "a_priori" in used else []
    if len(used - {"approximation", "rademacher"}) > 1:
        notes.append("Each bound takes all of delta. To quote the best, split delta among them.")
    least_lambda = None if query.d is None else paper.least_lambda(query.d)
    return Plan(given, least_lambda, answers, _r2(query), needs, notes)


def _check(query: Query, given: set[str]) -> None:
    def flags(names: str) -> str:
        return " or ".join(f"--{name.replace('_', '-')}" for name in names.split())

    if given == {"delta"}:
        raise DagnormError(
            "Give --norm, --barron-norm or --holdout-risk, as in: dagnorm bound --norm 6 --d 11 "
            "--n 100000. With --risk 0.1 in place of --n, it says how many rows that needs."
        )
    companions = dict(_COMPANIONS)
    if "norm" in given:
        companions["classes"] = ["margin"]
    if "barron_norm" in given:
        companions["n"] = ["d"]
    for name, groups in companions.items():
        missing = [flags(group) for group in groups if not given & {*group.split()}]
        if name in given and missing:
            raise DagnormError(f"{flags(name)} also needs {', and '.join(missing)}. Add it.")
    for pair in _EXCLUSIVE_PAIRS:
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
    if query.base is not None and not (1 <= query.base < _LARGEST_BASE):
        raise DagnormError(f"--base must be finite and at least 1, not {query.base}.")
    if query.base is not None and query.base <= sharper.LEAST_BASE and query.depth is None:
        raise DagnormError("At a base up to 1.2071 only the depth-aware bound holds. Add --depth.")


def _theorem_1(query: Query, *, relus: int) -> Terms:
    return {"approximation": paper.approximation(query.barron_norm, relus=relus)}


def _theorem_3(query: Query, **more: int) -> Callable[..., Terms]:
    return partial(
        paper.a_priori.terms, query.barron_norm, d=query.d, delta=query.delta, lam=query.lam, **more
    )


def _norm_bounds(query: Query) -> Iterator[_BoundOfRows]:
    """Yield the bounds that take a path norm.

    A norm grows with its base, so it also serves each bound that asks for a smaller base.
    """
    if query.norm is None:
        return
    is_classifier = query.classes is not None
    shared = {"d": query.d, "delta": query.delta}
    if is_classifier:
        shared |= {"margin": query.margin, "classes": query.classes}
    measured = {} if query.training_risk is None else {"empirical": query.training_risk}

    def bound(name: str, formula: Formula[...], **own: float) -> _BoundOfRows:
        def terms(n: int) -> Terms:
            return measured | formula.terms(query.norm, n=n, **shared, **own)

        return _BoundOfRows(name, "risk" if measured else "gap", terms)

    if query.norm_base >= 3 and not is_classifier:
        yield bound("a_posteriori", paper.a_posteriori)
    if query.norm_base > sharper.LEAST_BASE:
        by_base = sharper.base_aware_margin if is_classifier else sharper.base_aware
        yield bound("base_aware", by_base, base=query.norm_base)
    if query.depth is not None:
        by_depth = sharper.depth_aware_margin if is_classifier else sharper.depth_aware
        yield bound("depth_aware", by_depth, depth=query.depth)


def _mean_bounds(query: Query) -> Iterator[_BoundOfRows]:
    """Yield the bounds that take only a mean loss: compression, kl and Bernstein."""
    largest = query.largest_loss

    def inverted_kl(risk: float, bits: int, n: int) -> Terms:
        upper = means.compression(risk / largest, bits=bits, n=n, delta=query.delta)
        return means.deviation_terms(risk / largest, upper, largest)

    def bernstein(n: int) -> Terms:
        mean, variance = query.holdout_risk / largest, query.loss_variance / largest**2
        terms = means.bernstein.terms(mean, variance=variance, n=n, delta=query.delta)
        return {name: largest * term for name, term in terms.items()}

    if query.bits is not None:
        yield _BoundOfRows(
            "compression", "risk", partial(inverted_kl, query.training_risk, query.bits)
        )
    if query.holdout_risk is not None:
        yield _BoundOfRows("kl", "risk", partial(inverted_kl, query.holdout_risk, 0))
    if query.loss_variance is not None:
        yield _BoundOfRows("bernstein", "risk", bernstein)


def _r2(query: Query) -> float | None:
    """Return the lower bound on R². The bounds on the MSE and the variance each take half of δ."""
    if query.label_variance is None:
        return None
    mse = means.kl(2 * query.holdout_risk, n=query.n, delta=query.delta / 2)
    return means.r2(mse, variance=query.label_variance, n=query.n, delta=query.delta / 2)


def _solve(
    bound: str, what: str, least: Callable[[], int], terms: Callable[[int], Terms], note: str = ""
) -> Requirement:
    """Find a count by calling ``least``, and evaluate the bound's ``terms`` at that count."""
    try:
        found = least()
    except inverse.UnreachableError as error:
        return Requirement(bound, what, None, str(error), {})
    return Requirement(bound, what, found, note, terms(found))


def _rows_required(bound: _BoundOfRows, risk: float, note: str = "") -> Requirement:
    least = partial(inverse.rows_needed, lambda n: total(bound.terms(n=n)), risk=risk)
    if bound.quantity == "gap":
        note = "The training risk is taken to be 0. Give another with --training-risk."
    return _solve(bound.name, "rows", least, lambda n: bound.terms(n=n), note)


def _sizes_required(query: Query, relus: int | None) -> Iterator[Requirement]:
    """Yield the ReLUs and blocks that Theorem 1 needs, and those that Theorem 3 needs."""
    norm, risk, width = query.barron_norm, query.risk, query.width

    def sizes(bound: str, terms: Callable[..., Terms], **sample: Any) -> Iterator[Requirement]:
        least_relus = partial(inverse.relus_needed, norm, risk=risk, **sample)
        yield _solve(bound, "relus", least_relus, lambda found: terms(relus=found))
        if width is not None:

            def terms_at(blocks: int) -> Terms:
                return terms(relus=paper.densenet_relus(width=width, blocks=blocks))

            least_blocks = partial(inverse.blocks_needed, norm, risk=risk, width=width, **sample)
            yield _solve(bound, "blocks", least_blocks, terms_at)

    yield from sizes("approximation", partial(_theorem_1, query))
    if query.n is not None:
        sample = {"d": query.d, "n": query.n, "delta": query.delta, "lam": query.lam}
        yield from sizes("a_priori", _theorem_3(query, n=query.n), **sample)
    if query.d is None or relus is not None:
        return
    # No size was given. Choose the one at which Theorem 1 takes half of the risk, and find n.
    try:
        relus = inverse.relus_needed(norm, risk=risk / 2)
    except inverse.UnreachableError:
        return
    note = f"The rows are for {relus:,} ReLUs, which spend half of the risk. See --relus."
    bound = _BoundOfRows("a_priori", "risk", _theorem_3(query, relus=relus))
    yield _rows_required(bound, risk, note)
