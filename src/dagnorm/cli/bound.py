"""``dagnorm bound``: the bounds on plain numbers, and what a target risk needs."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated, Any

import typer

from dagnorm._common.document import Document, Items, Table
from dagnorm._common.magnitude import Magnitude
from dagnorm.bounds.formula import format_terms
from dagnorm.bounds.planner import Plan, Query, plan
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.cli.output import JsonFlag, deliver

_TITLES = {
    "approximation": "Theorem 1",
    "a_posteriori": "Theorem 2",
    "a_priori": "Theorem 3",
    "rademacher": "Theorem 5",
    "base_aware": "base-aware",
    "depth_aware": "depth-aware",
    "kl": "hold-out, kl",
    "bernstein": "hold-out, Bernstein",
    "compression": "compression",
}
_FLOAT_EXPONENT = 300  # a power of ten that a float can still hold
_MAX_PRINTED_IN_FULL = 10**15
_UNITS = {"rows": "rows", "relus": "ReLUs", "blocks": "DenseNet blocks"}


def _parse_decimal(text: str) -> Decimal:
    try:
        value = Decimal(text)
        if value.is_finite() and value >= 0:
            return value
    except ArithmeticError:
        pass
    raise typer.BadParameter(f"{text!r} is not a number from 0 up. Write it like 250000 or 2.5e5.")


def _parse_count(text: str) -> int:
    value = _parse_decimal(text)
    if value > Decimal("1e300") or value != value.to_integral_value():
        raise typer.BadParameter(f"{text!r} is not a whole number from 0 to 1e300.")
    return int(value)


def _parse_magnitude(text: str) -> Magnitude:
    value = _parse_decimal(text)
    if abs(value.adjusted()) < _FLOAT_EXPONENT or not value:
        return Magnitude(float(value))
    return Magnitude.from_log10(float(value.log10()))


def _count_option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, parser=_parse_count, metavar="COUNT")


def _norm_option(text: str) -> Any:
    return typer.Option(help=text, parser=_parse_magnitude, metavar="NUMBER")


def _real_option(text: str) -> Any:
    return typer.Option(help=text, metavar="NUMBER")


def bound(
    d: Annotated[
        int | None, _count_option("Inputs, plus 1 if there are biases.", "--d", "-d")
    ] = None,
    n: Annotated[int | None, _count_option("Rows.", "--n", "-n")] = None,
    risk: Annotated[float | None, _real_option("A target: how many rows, ReLUs or blocks?")] = None,
    delta: Annotated[float, _real_option("The probability that a bound fails.")] = 0.05,
    norm: Annotated[Magnitude | None, _norm_option("The network's path norm at --base.")] = None,
    base: Annotated[float | None, _real_option("The base of --norm.  [default: 3]")] = None,
    depth: Annotated[
        int | None, _count_option("The most gates on a path: depth-aware bound.")
    ] = None,
    training_risk: Annotated[
        float | None, _real_option("The risk on the training rows; with --margin, the ramp loss.")
    ] = None,
    bits: Annotated[
        int | None, _count_option("The model's code length: compression bound.")
    ] = None,
    classes: Annotated[int | None, _count_option("Classes. Risks are then error rates.")] = None,
    margin: Annotated[float | None, _real_option("The margin of a classifier with --norm.")] = None,
    barron_norm: Annotated[Magnitude | None, _norm_option("The target's Barron norm.")] = None,
    relus: Annotated[int | None, _count_option("The network's ReLUs.")] = None,
    width: Annotated[int | None, _count_option("A DenseNet's m: block l has l*m ReLUs.")] = None,
    blocks: Annotated[
        int | None, _count_option("A DenseNet's blocks, in place of --relus.")
    ] = None,
    lam: Annotated[float | None, _real_option("The penalty.  [default: the least allowed]")] = None,
    holdout_risk: Annotated[float | None, _real_option("The risk on hold-out rows.")] = None,
    loss_variance: Annotated[
        float | None, _real_option("That loss's variance: Bernstein bound.")
    ] = None,
    label_variance: Annotated[float | None, _real_option("The labels' variance: R² bound.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate the bounds, or find the rows or ReLUs a risk needs.

    Inputs lie in [-1, 1] and labels in [0, 1]. Risk is half the MSE, so the constant predictor
    1/2 always achieves 0.125.

    \b
      dagnorm bound --norm 6 --d 11 --n 100000
      dagnorm bound --norm 6 --d 10 --risk 0.125
      dagnorm bound --barron-norm 3 --d 11 --risk 0.05 --width 4
      dagnorm bound --holdout-risk 0.01 --n 1000
    """
    # Every flag but --json is a field of Query, under the same name.
    options = {name: value for name, value in locals().items() if name != "as_json"}
    query = Query(**options)
    result = plan(query)
    deliver(_describe(query, result), result, as_json=as_json)


def _describe(query: Query, result: Plan) -> Document:
    bounds = [
        (
            _TITLES[name],
            answer.quantity,
            text_above(answer.value) + (" (vacuous)" if answer.vacuous else ""),
            format_terms(answer.terms),
        )
        for name, answer in result.bounds.items()
    ]
    needs = [
        (
            _TITLES[need.bound],
            _UNITS[need.what],
            _format_needed(need.count),
            format_terms(need.terms),
        )
        for need in result.needs
    ]
    blocks: list[Table | Items] = [Table("", bounds, ("bound", "on", "at most", "terms"))]
    if needs:
        header = ("bound", "number of", "needed", "terms there")
        blocks.append(Table(f"For a risk of {text_above(query.risk, 6)}", needs, header))
    blocks.append(Items("Notes", _notes(query, result)))
    verdict = f"Each holds with probability 1 - delta, at delta = {text_above(query.delta, 6)}."
    return Document("Bounds", verdict, blocks)


def _notes(query: Query, result: Plan) -> list[str]:
    notes = [need.note for need in result.needs if need.note]
    if query.label_variance is not None:
        known = "is not certified" if result.r2 is None else f"is at least {text_below(result.r2)}"
        notes.append(f"R² {known}, with delta split between the kl bound and the variance.")
    if any(answer.quantity == "gap" for answer in result.bounds.values()):
        notes.append("The gap is the true risk less the risk on the training rows.")
    notes += result.notes
    if result.least_lambda is not None:
        notes.append(
            f"The least penalty lam at d = {query.d} is {text_above(result.least_lambda, 6)}."
        )
    return list(dict.fromkeys(notes))


def _format_needed(count: int | None) -> str:
    if count is None:
        return "out of reach"
    return f"{count:,}" if count < _MAX_PRINTED_IN_FULL else Magnitude(count).rounded_up(4)
