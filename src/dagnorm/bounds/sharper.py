"""Bounds from the path norm that are sharper than the paper's.

They are proved in docs/background/theory.md, and not peer reviewed. Each starts from
``Rad ≤ Q C/√n`` for the networks of norm at most Q. A union bound over a grid of Q makes it hold
for all norms at once. A *gate* is a ReLU, or a maximum of two values.
"""

import math
from functools import lru_cache

from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude
from dagnorm.bounds.arguments import Size, check_delta, count, number, size
from dagnorm.bounds.formula import Terms, summed
from dagnorm.bounds.rounding import above

LEAST_BASE = (1 + math.sqrt(2)) / 2
"""The base-aware bound needs a base above this, about 1.2071."""

_FIRST_RADIUS, RADIUS_STEP = 0.01, 1.05
_EXACT_GATES = 128


@lru_cache(maxsize=1024)
def radius(j: int) -> float:
    """Return the grid point ``Q_j = 0.01 · 1.05^j``."""
    return float(Magnitude(RADIUS_STEP) ** j * _FIRST_RADIUS)


def _grid_index(norm: float) -> int:
    """Return the least j with ``Q_j ≥ norm``."""
    steps = (math.log(max(norm, _FIRST_RADIUS)) - math.log(_FIRST_RADIUS)) / math.log(RADIUS_STEP)
    j = max(math.floor(steps) - 1, 0)
    while radius(j) < norm:
        j += 1
    return j


def _union_cost(index: int) -> float:
    """Return ``log(1/w)`` for the weights ``w = 1/((i + 1)(i + 2))``, which add up to 1."""
    return math.log((index + 1) * (index + 2))


def _base_constant(d: int, base: float) -> float:
    """Return ``√(2 log(2κd))``, where ``κ = η²/(η² − 2)`` and ``η = 2ξ − 1``."""
    if not LEAST_BASE < number(base, "base") < math.inf:
        raise DagnormError(
            f"The base-aware bound needs a finite base above 1.2071, not {base}. "
            "For base 1, use the depth-aware bound."
        )
    # Use exact integers, because η² − 2 loses its digits near the least base.
    top, bottom = float(base).as_integer_ratio()
    square = (2 * top - bottom) ** 2
    kappa = square / (square - 2 * bottom**2)
    return math.sqrt(2 * (math.log(2 * kappa) + math.log(d)))


def _depth_constant(d: int, depth: int) -> float:
    """Return ``√(2 log(2d K_D))``, where ``K_0 = 1`` and ``K_k = √(K_{k−1} (2 K_{k−1} + 1))``."""
    # After _EXACT_GATES steps the "+ 1" is lost in rounding, so each further one multiplies by √2.
    k_depth, exact_gates = 1.0, min(depth, _EXACT_GATES)
    for _ in range(exact_gates):
        k_depth = math.sqrt(k_depth * (2 * k_depth + 1))
    return math.sqrt(
        2 * (math.log(2 * d) + math.log(k_depth)) + (depth - exact_gates) * math.log(2)
    )


def _gap_terms(norm: float, constant: float, n: int, cost: float, largest_loss: float) -> Terms:
    """Return the two terms of ``c (4 Q_j C/√n + √(log(1/(δw)) / (2n)))``.

    c is ``largest_loss`` and C is ``constant``. ``cost`` is ``log(1/δ)`` plus the cost of any
    other union bound. This function adds that of the union over j.
    """
    n = count(n, "n")
    if norm == math.inf:
        return {"complexity": math.inf, "confidence": math.inf}
    j = _grid_index(norm)
    return {
        "complexity": radius(j) * (4 * largest_loss * constant / math.sqrt(n)),
        "confidence": largest_loss * math.sqrt((cost + _union_cost(j)) / (2 * n)),
    }


def _norm_over_margin(norm: Size, margin: float) -> float:
    if not 0 < number(margin, "margin") < math.inf:
        raise DagnormError(f"margin must be finite and above 0, not {margin}.")
    if isinstance(norm, Magnitude):
        return size(norm / float(margin), "norm")
    return size(norm, "norm") / float(margin)


def _contraction_factor(outputs: int) -> float:
    """One output needs only the scalar contraction inequality, which saves a factor of 2."""
    return 0.5 if outputs == 1 else 1.0


def base_aware_rademacher(norm: Size, *, d: int, n: int, base: float = 3) -> float:
    """Return ``P √(2 log(2κd) / n)``, a bound on the Rademacher complexity at any depth.

    It holds on ``n`` rows for the networks with ``d`` inputs whose path norm at ``base`` ξ is at
    most P = ``norm``. Here ``κ = η²/(η² − 2)`` and ``η = 2ξ − 1``, so ξ must exceed 1.2071.
    """
    constant = _base_constant(count(d, "d"), base)
    return above(size(norm, "norm") * (constant / math.sqrt(count(n, "n"))))


def depth_aware_rademacher(norm: Size, *, d: int, n: int, depth: int) -> float:
    """Return ``P √(2 log(2d K_D) / n)``, a bound on the Rademacher complexity.

    It holds on ``n`` rows for the networks with ``d`` inputs whose path norm at base 1 is at most
    P = ``norm``, with at most D = ``depth`` gates on a path. ``K_0 = 1``, and
    ``K_k = √(K_{k−1} (2 K_{k−1} + 1))``.
    """
    constant = _depth_constant(count(d, "d"), count(depth, "depth", least=0))
    return above(size(norm, "norm") * (constant / math.sqrt(count(n, "n"))))


@summed
def base_aware(norm: Size, *, d: int, n: int, delta: float = 0.05, base: float = 3) -> Terms:
    """Return a bound on ``R − R_S`` from the path norm at some base, for all networks at once.

    The bound is ``2 Q_j √(2 log(2κd) / n) + ½ √(log(1/(δw)) / (2n))``. ``Q_j`` is the first point
    of the grid ``0.01 · 1.05^j`` to reach the norm, ``w = 1/((j + 1)(j + 2))``, and κ is as in
    `base_aware_rademacher`.

    Args:
        norm: The path norm at ``base``.
        d: The number of inputs, plus 1 if the network has biases.
        n: The number of training rows.
        delta: The probability that the bound fails.
        base: A base above 1.2071, chosen before the data is seen.
    """
    norm, constant = size(norm, "norm"), _base_constant(count(d, "d"), base)
    return _gap_terms(norm, constant, n, check_delta(delta), largest_loss=0.5)


@summed
def depth_aware(norm: Size, *, d: int, n: int, delta: float = 0.05, depth: int) -> Terms:
    """Return a bound on ``R − R_S`` from the path norm and the depth, for all networks at once.

    The bound is ``2 Q_j √(2 log(2d K_D) / n) + ½ √(log(1/(δw)) / (2n))``. The weight w of
    `base_aware` is divided by ``(D + 1)(D + 2)``, so the depth may be chosen after seeing the data.

    Args:
        norm: The path norm at base 1.
        d: The number of inputs, plus 1 if the network has biases.
        n: The number of training rows.
        delta: The probability that the bound fails.
        depth: The most gates D on any path. A gate is a ReLU, or a maximum of two values.
    """
    depth = count(depth, "depth", least=0)
    cost = check_delta(delta) + _union_cost(depth)
    norm, constant = size(norm, "norm"), _depth_constant(count(d, "d"), depth)
    return _gap_terms(norm, constant, n, cost, largest_loss=0.5)


@summed
def base_aware_margin(
    norm: Size, *, margin: float, classes: int, d: int, n: int, delta: float = 0.05, base: float = 3
) -> Terms:
    """Return a bound on a classifier's true error rate minus its ramp loss on the sample.

    The ramp loss is the mean of ``clip(1 − m/γ, 0, 1)`` over the rows' margins m. The bound is
    ``4 Q_j C_K/√n + √(log(1/(δw)) / (2n))``, where ``Q_j ≥ norm/γ`` and ``C_K`` is the constant of
    `base_aware` with dK in place of d. It holds for all γ at once.

    Args:
        norm: The path norm at ``base``, summed over the outputs.
        margin: The margin γ.
        classes: The number K of outputs. 1 stands for a single logit, which halves the first term.
        d: The number of inputs, plus 1 if the network has biases.
        n: The number of training rows.
        delta: The probability that the bound fails.
        base: A base above 1.2071, chosen before the data is seen.
    """
    classes = count(classes, "classes")
    constant = _base_constant(count(d, "d") * classes, base) * _contraction_factor(classes)
    return _gap_terms(
        _norm_over_margin(norm, margin), constant, n, check_delta(delta), largest_loss=1
    )


@summed
def depth_aware_margin(
    norm: Size, *, margin: float, classes: int, d: int, n: int, delta: float = 0.05, depth: int
) -> Terms:
    """Return the bound of `base_aware_margin`, with ``norm`` and ``depth`` as in `depth_aware`."""
    depth, classes = count(depth, "depth", least=0), count(classes, "classes")
    constant = _depth_constant(count(d, "d") * classes, depth) * _contraction_factor(classes)
    cost = check_delta(delta) + _union_cost(depth)
    return _gap_terms(_norm_over_margin(norm, margin), constant, n, cost, largest_loss=1)
