"""The theorems of Li, Luo and Ma (arXiv 2103.16355), with explicit constants.

The norm P is the weighted path norm at base 3, and the loss is half the squared error on [0, 1].
"""

import math

from dagnorm._common.errors import DagnormError
from dagnorm.bounds.arguments import Size, check_delta, count, number, size
from dagnorm.bounds.formula import Terms, summed
from dagnorm.bounds.rounding import above, below

A_PRIORI_CAVEAT = (
    "Theorem 3 assumes noise-free labels from a target of this Barron norm. Its optimisation term "
    "is the gap to the global minimum of the objective J. That gap is shown as 0, but a training "
    "run can bound it only by the J that it reached."
)


def _linear_constant(d: int) -> float:
    return math.sqrt(2 * math.log(2 * count(d, "d")))


def least_lambda(d: int) -> float:
    """Return ``λ* = 6 √(2 log 2d) + 1/(2√2)``, the least penalty that Theorem 3 allows."""
    return 6 * _linear_constant(d) + 1 / (2 * math.sqrt(2))


def approximation(barron_norm: Size, *, relus: int) -> float:
    """Theorem 1: some network with N ReLUs and ``P ≤ 6B`` has risk at most ``3B²/(2N)``."""
    norm = size(barron_norm, "barron_norm")
    # Not rounded up, so that round numbers stay round: sampling by mass leaves a factor 3 to spare.
    return 1.5 * norm * norm / count(relus, "relus")


def rademacher(norm: Size, *, d: int, n: int) -> float:
    """Theorem 5: networks of norm at most P have Rademacher complexity ``≤ 3P √(2 log 2d / n)``."""
    return above(size(norm, "norm") * (3 * _linear_constant(d) / math.sqrt(count(n, "n"))))


@summed
def uniform_deviation(
    complexity: Size, *, n: int, delta: float = 0.05, largest_loss: float = 0.5
) -> Terms:
    """Theorem 6: ``|R − R_S| ≤ 2 Rad + c √(log(2/δ) / (2n))`` for a class of losses in [0, c].

    ``complexity`` bounds the expected Rademacher complexity of the class.
    """
    spread = math.sqrt((math.log(2) + check_delta(delta)) / (2 * count(n, "n")))
    return {
        "complexity": 2 * size(complexity, "complexity"),
        "confidence": size(largest_loss, "largest_loss") * spread,
    }


@summed
def a_posteriori(norm: Size, *, d: int, n: int, delta: float = 0.05) -> Terms:
    """Theorem 2: ``|R − R_S| ≤ (P + 1) λ*/√n + ½ √(log(π²/(3δ)) / (2n))``, for all networks."""
    n = count(n, "n")
    return {
        "complexity": (size(norm, "norm") + 1) * (least_lambda(d) / math.sqrt(n)),
        "confidence": math.sqrt((math.log(math.pi**2 / 3) + check_delta(delta)) / (2 * n)) / 2,
    }


@summed
def a_priori(
    barron_norm: Size,
    *,
    d: int,
    n: int,
    relus: int,
    delta: float = 0.05,
    lam: float | None = None,
    epsilon: float = 0.0,
) -> Terms:
    """Theorem 3: ``R ≤ 3B²/(2N) + (6B + 1)(λ + λ*)/√n + √(log(2π²/(3δ)) / (2n)) + ε``.

    It is about a network under Assumption 2, trained on noise-free labels to within ε of the
    global minimum of ``J = R_S + λP/√n``. A run can bound ε only by its own J. ``lam`` is at
    least λ*, which is its default.
    """
    n, least = count(n, "n"), least_lambda(d)
    lam = least if lam is None else number(lam, "lam")
    if not lam >= below(least):
        raise DagnormError(
            f"Theorem 3 needs lam of at least {least} at d = {d}, not {lam}. "
            "Leave lam out to use that value."
        )
    return {
        "approximation": approximation(barron_norm, relus=relus),
        "complexity": (6 * size(barron_norm, "barron_norm") + 1) * ((lam + least) / math.sqrt(n)),
        "confidence": math.sqrt((math.log(2 * math.pi**2 / 3) + check_delta(delta)) / (2 * n)),
        "optimisation": size(epsilon, "epsilon"),
    }


def densenet_relus(*, width: int, blocks: int) -> int:
    """Return ``N = m L (L + 1) / 2``: block l of a DenseNet has ``l m`` ReLUs."""
    blocks = count(blocks, "blocks")
    return count(width, "width") * blocks * (blocks + 1) // 2


@summed
def densenet_a_priori(
    barron_norm: Size,
    *,
    d: int,
    n: int,
    width: int,
    blocks: int,
    delta: float = 0.05,
    lam: float | None = None,
    epsilon: float = 0.0,
) -> Terms:
    """Corollary 1: Theorem 3 for a DenseNet of L ``blocks`` and ``width`` m."""
    relus = densenet_relus(width=width, blocks=blocks)
    return a_priori.terms(barron_norm, d=d, n=n, relus=relus, delta=delta, lam=lam, epsilon=epsilon)
