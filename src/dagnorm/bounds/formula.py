"""Bounds that are sums of named terms, and converting results to JSON."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, ParamSpec, Protocol

from dagnorm._common.magnitude import Magnitude
from dagnorm.bounds.rounding import above, text_above

Terms = dict[str, float]
P = ParamSpec("P")


class Formula(Protocol[P]):
    """A function that returns a bound, whose ``terms`` returns the parts that add up to it."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> float: ...

    def terms(self, *args: P.args, **kwargs: P.kwargs) -> Terms: ...


def total(terms: Terms) -> float:
    """Return the sum of the terms, rounded up."""
    return above(sum(terms.values()))


def finite(value: float) -> float | None:
    """Return the value, or None if it is infinite, since strict JSON has no infinity."""
    return None if value == math.inf else value


def to_plain(value: Any) -> Any:
    """Convert dataclasses, magnitudes and containers to JSON values, with None for ``inf``."""
    match value:
        case Magnitude():
            return value.to_json()
        case dict():
            return {name: to_plain(item) for name, item in value.items()}
        case tuple() | list():
            return [to_plain(item) for item in value]
    if is_dataclass(value):
        return {item.name: to_plain(getattr(value, item.name)) for item in fields(value)}
    return finite(value)


def format_terms(terms: Terms) -> str:
    """Return text such as "complexity 0.31 + confidence 0.002", with each term rounded up."""
    return " + ".join(f"{name} {text_above(value)}" for name, value in terms.items())


def summed(terms: Callable[P, Terms]) -> Formula[P]:
    """Decorate a function that returns terms: calling it gives their sum, and ``.terms`` them."""

    @functools.wraps(terms)
    def bound(*args: P.args, **kwargs: P.kwargs) -> float:
        return total(terms(*args, **kwargs))

    formula: Any = bound
    formula.terms = terms
    formula.__signature__ = inspect.signature(terms).replace(return_annotation=float)
    return formula
