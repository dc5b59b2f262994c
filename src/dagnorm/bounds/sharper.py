"""Our bounds on the training sample. They are proved in docs/theory.md and not peer reviewed.

Each rests on ``Rad ≤ Q C/√n`` for networks of norm at most Q, and on a union over a grid of Q.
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
    # In whole numbers, because η² − 2 cancels near the least base.
    top, bottom = float(base).as_integer_ratio()
    square = (2 * top - bottom) ** 2
    kappa = square / (square - 2 * bottom**2)
    return math.sqrt(2 * (math.log(2 * kappa) + math.log(d)))


def _depth_constant(d: int, depth: int) -> float:
    """Return ``√(2 log(2d K_D))``, where ``K_0 = 1`` and ``K_k = √(K_{k−1} (2 K_{k−1} + 1))``."""
    # After 128 gates 1/K is lost in rounding, and each further gate multiplies K by √2.
    growth, early = 1.0, min(depth, 128)
    for _ in range(early):
        growth = math.sqrt(growth * (2 * growth + 1))
    return math.sqrt(2 * (math.log(2 * d) + math.log(growth)) + (depth - early) * math.log(2))


def _gap(norm: float, constant: float, n: int, cost: float, largest_loss: float) -> Terms:
    """Return ``c (4 Q_j C/√n + √(log(1/(δw)) / (2n)))``. ``cost`` is all of the log but j's."""
    n = count(n, "n")
    if norm == math.inf:
        return {"complexity": math.inf, "confidence": math.inf}
    j = _grid_index(norm)
    return {
        "complexity": radius(j) * (4 * largest_loss * constant / math.sqrt(n)),
        "confidence": largest_loss * math.sqrt((cost + _union_cost(j)) / (2 * n)),
    }


def _per_margin(norm: Size, margin: float) -> float:
    if not 0 < number(margin, "margin") < math.inf:
        raise DagnormError(f"margin must be finite and above 0, not {margin}.")
    if isinstance(norm, Magnitude):
        return size(norm / float(margin), "norm")
    return size(norm, "norm") / float(margin)


def _contraction(outputs: int) -> float:
    """One output needs only the scalar contraction inequality, which saves a factor of 2."""
    return 0.5 if outputs == 1 else 1.0


def base_aware_rademacher(norm: Size, *, d: int, n: int, base: float = 3) -> float:
    """``Rad ≤ P √(2 log(2κd) / n)`` at any depth, with ``κ = η²/(η² − 2)`` and ``η = 2ξ − 1``."""
    constant = _base_constant(count(d, "d"), base)
    return above(size(norm, "norm") * (constant / math.sqrt(count(n, "n"))))


def depth_aware_rademacher(norm: Size, *, d: int, n: int, depth: int) -> float:
    """``Rad ≤ P1 √(2 log(2d K_D) / n)`` for the norm at base 1 and at most D gates on a path."""
    constant = _depth_constant(count(d, "d"), count(depth, "depth", least=0))
    return above(size(norm, "norm") * (constant / math.sqrt(count(n, "n"))))


@summed
def base_aware(norm: Size, *, d: int, n: int, delta: float = 0.05, base: float = 3) -> Terms:
    """``R − R_S ≤ 2 Q_j √(2 log(2κd) / n) + ½ √(log(1/(δw)) / (2n))``, for all networks at once.

    ``norm`` is taken at ``base``, which is chosen before the data is seen. ``Q_j`` is the first
    point of the grid ``0.01 · 1.05^j`` to reach the norm, and ``w = 1/((j + 1)(j + 2))``.
    """
    return _gap(size(norm, "norm"), _base_constant(count(d, "d"), base), n, check_delta(delta), 0.5)


@summed
def depth_aware(norm: Size, *, d: int, n: int, delta: float = 0.05, depth: int) -> Terms:
    """``R − R_S ≤ 2 Q_j √(2 log(2d K_D) / n) + ½ √(log(1/(δw)) / (2n))``, for all networks at once.

    ``norm`` is taken at base 1, and ``depth`` is the most gates on any path. The weight w of
    `base_aware` is divided by ``(D + 1)(D + 2)``, so the depth may be chosen afterwards.
    """
    depth = count(depth, "depth", least=0)
    cost = check_delta(delta) + _union_cost(depth)
    return _gap(size(norm, "norm"), _depth_constant(count(d, "d"), depth), n, cost, 0.5)


@summed
def base_aware_margin(
    norm: Size, *, margin: float, classes: int, d: int, n: int, delta: float = 0.05, base: float = 3
) -> Terms:
    """``error − mean clip(1 − m/γ, 0, 1) ≤ 4 Q_j C_K/√n + √(log(1/(δw)) / (2n))``, for all γ.

    ``norm`` is summed over the K outputs, ``margin`` is γ, ``Q_j ≥ norm/γ``, and ``C_K`` is the
    constant of `base_aware` with dK in place of d. ``classes=1`` stands for a single logit, for
    which the first term is ``2 Q_j C/√n``.
    """
    classes = count(classes, "classes")
    constant = _base_constant(count(d, "d") * classes, base) * _contraction(classes)
    return _gap(_per_margin(norm, margin), constant, n, check_delta(delta), 1)


@summed
def depth_aware_margin(
    norm: Size, *, margin: float, classes: int, d: int, n: int, delta: float = 0.05, depth: int
) -> Terms:
    """The bound of `base_aware_margin`, with the norm, constant and weight of `depth_aware`."""
    depth, classes = count(depth, "depth", least=0), count(classes, "classes")
    constant = _depth_constant(count(d, "d") * classes, depth) * _contraction(classes)
    return _gap(_per_margin(norm, margin), constant, n, check_delta(delta) + _union_cost(depth), 1)
