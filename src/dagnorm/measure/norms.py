"""Path norms and the output bound: one sweep under two substitutions."""

from typing import Any

import torch

from dagnorm.errors import DagnormError
from dagnorm.measure.subject import Per, Subject, is_single, measurable
from dagnorm.network.rule import Rule
from dagnorm.ranges import Range


def weighted_path_norm(
    subject: Subject,
    example: Any = None,
    *,
    base: float = 3,
    q: float = 1,
    dtype: torch.dtype = torch.float64,
    x_range: Range = None,
    per: Per = None,
) -> Any:
    """Return ``(Σ_paths (base**relus · Π abs(w))**q)**(1/q)`` as a `Magnitude` (Definition 2).

    ``subject`` is a `Graph`, a `Network`, or a module followed by its example input. An input
    declared to lie in ``x_range=(lo, hi)`` starts its paths with ``max(abs lo, abs hi)``.
    ``dtype=torch.float32`` runs a network's matrix products in float32, with the same range.

    ``per="output"`` or ``"input"`` returns `Magnitudes`: the norm of the paths that end, or
    start, at each entry. Paths that start at a bias belong to no input.
    """
    return swept(subject, example, Rule("norm", base, q), is_single(dtype), x_range, per)


def path_norm(
    subject: Subject,
    example: Any = None,
    *,
    q: float = 1,
    dtype: torch.dtype = torch.float64,
    x_range: Range = None,
    per: Per = None,
) -> Any:
    """Return the classical path norm: `weighted_path_norm` at base 1."""
    return swept(subject, example, Rule("norm", 1, q), is_single(dtype), x_range, per)


def output_bound(
    subject: Subject, example: Any = None, *, x_range: Range = None, per: Per = None
) -> Any:
    """Return a bound on ``‖f(x)‖₁`` for every x in ``x_range``, by default [−1, 1].

    ``per="output"`` bounds the size of each output.
    """
    return swept(subject, example, Rule("output"), False, x_range, per)


def swept(
    subject: Subject, example: Any, rule: Rule, single: bool, x_range: Range, per: Per
) -> Any:
    if per not in (None, "input", "output"):
        raise DagnormError(f'per must be None, "input" or "output", not {per!r}.')
    network = measurable(subject, example, x_range)
    if rule.question != "norm":
        return network.bound(rule, per)
    return network.mass(rule, per, single=single) ** (1 / rule.q)
