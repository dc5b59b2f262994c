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
    """Return ``λ* = 6 √(2 log 2d) + 1/(2√2)``, the least penalty weight in Theorem 3.

    ``d`` is the number of inputs, plus 1 if the network has biases.
    """
    return 6 * _linear_constant(d) + 1 / (2 * math.sqrt(2))


def approximation(barron_norm: Size, *, relus: int) -> float:
    """Return ``3B²/(2N)``, a risk that some network with N ``relus`` achieves (Theorem 1).

    B is the target function's ``barron_norm``. That network's path norm is at most 6B.
    """
    norm = size(barron_norm, "barron_norm")
    # Rounding up is not needed: `BarronFunction.sample` achieves a third of this bound.
    return 1.5 * norm * norm / count(relus, "relus")


def rademacher(norm: Size, *, d: int, n: int) -> float:
    """Return ``3P √(2 log 2d / n)``, a bound on the Rademacher complexity (Theorem 5).

    It holds on ``n`` rows for the networks with ``d`` inputs whose path norm is at most
    P = ``norm``.
    """
    return above(size(norm, "norm") * (3 * _linear_constant(d) / math.sqrt(count(n, "n"))))


@summed
def uniform_deviation(
    complexity: Size, *, n: int, delta: float = 0.05, largest_loss: float = 0.5
) -> Terms:
    """Return ``2 Rad + c √(log(2/δ) / (2n))``, a bound on ``|R − R_S|`` (Theorem 6).

    It holds on ``n`` rows for a whole class of losses in [0, c], where c is ``largest_loss``.
    ``complexity`` is a bound Rad on the expected Rademacher complexity of that class.
    """
    spread = math.sqrt((math.log(2) + check_delta(delta)) / (2 * count(n, "n")))
    return {
        "complexity": 2 * size(complexity, "complexity"),
        "confidence": size(largest_loss, "largest_loss") * spread,
    }


@summed
def a_posteriori(norm: Size, *, d: int, n: int, delta: float = 0.05) -> Terms:
    """Return a bound on ``|R − R_S|`` from a trained network's path norm (Theorem 2).

    The bound is ``(P + 1) λ*/√n + ½ √(log(π²/(3δ)) / (2n))``, and holds for all networks at once.

    Args:
        norm: The path norm P at base 3.
        d: The number of inputs, plus 1 if the network has biases.
        n: The number of training rows.
        delta: The probability that the bound fails.
    """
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
    """Return a bound on the true risk R that is known before training (Theorem 3).

    The bound is ``3B²/(2N) + (6B + 1)(λ + λ*)/√n + √(log(2π²/(3δ)) / (2n)) + ε``. It is about a
    network that meets Assumption 2, trained on noise-free labels to minimise ``J = R_S + λP/√n``.

    Args:
        barron_norm: The Barron norm B of the target function.
        d: The number of inputs, plus 1 if the network has biases.
        n: The number of training rows.
        relus: The number N of ReLUs in the network.
        delta: The probability that the bound fails.
        lam: The penalty weight λ. It is at least `least_lambda`, which is the default.
        epsilon: How far the trained J is above its global minimum. A training run can bound this
            only by its own J.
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
    """Return the number of ReLUs, ``m L (L + 1) / 2``, in a DenseNet of L blocks and width m."""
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
    """Return `a_priori` for a DenseNet of L ``blocks`` and ``width`` m (Corollary 1)."""
    relus = densenet_relus(width=width, blocks=blocks)
    return a_priori.terms(barron_norm, d=d, n=n, relus=relus, delta=delta, lam=lam, epsilon=epsilon)
