import math
from fractions import Fraction

import numpy as np
import pytest

from dagnorm import DagnormError, bounds
from dagnorm.bounds.bets import variance_by_moments
from dagnorm.bounds.means import binomial, quantile_rank, quantile_rows

GRID = np.arange(1000) / 1000


def variance_floor(y, delta=0.05):
    return variance_by_moments(
        y.var(ddof=1), fourth=np.mean((y - y.mean()) ** 4), n=len(y), delta=delta
    )


def test_worked_values():
    assert bounds.betting(GRID**8 / 4) == pytest.approx(0.03281608870387399, rel=1e-10)
    assert bounds.betting(GRID**8 / 4, bits=20) == pytest.approx(0.046325825219902056, rel=1e-10)
    assert variance_floor(GRID**2) == pytest.approx(0.06716450243378308, rel=1e-10)
    assert binomial(20, n=1000, delta=0.05) == pytest.approx(0.028930122851398708, rel=1e-10)
    assert quantile_rank(1000, share=0.9, delta=0.05) == 916


@pytest.mark.parametrize(
    ("losses", "bits"), [([0] * 9, 0), ([0.25, 0, 0.5] * 20, 7), ([1e-3] * 40, 0)]
)
def test_the_betting_bound_is_just_past_the_root_in_exact_arithmetic(losses, bits):
    bets = {Fraction(0.99): Fraction(1, 2)} | {
        Fraction(1, 2**j): Fraction(1, 20) for j in range(1, 11)
    }

    def stake(p):
        return sum(
            weight * math.prod((1 - rate * Fraction(x)) / (1 - rate * Fraction(p)) for x in losses)
            for rate, weight in bets.items()
        )

    bound = bounds.betting(losses, 0.125, bits)
    assert stake(bound * (1 - 1e-10)) < 8 * 2**bits <= stake(bound)


def test_bounds_without_a_root_say_nothing():
    assert bounds.betting([1, 1]) == bounds.betting([0.1], bits=10**400) == 1
    assert binomial(5, n=5, delta=0.05) == 1
    assert variance_floor(np.array([0.0, 1.0])) == variance_floor(np.ones(999)) == 0


@pytest.mark.parametrize("losses", [[], [1.5], [-0.1], [np.nan], [[0.5]], 0.5, "few"])
def test_losses_lie_in_the_unit_interval(losses):
    with pytest.raises(DagnormError, match=r"in \[0, 1\]"):
        bounds.betting(losses)


@pytest.mark.parametrize(("delta", "rows"), [(0.0075, 47), (0.05, 29), (1e-9, 197)])
def test_the_fewest_rows_for_a_quantile_take_their_largest_error(delta, rows):
    assert quantile_rows(share=0.9, delta=delta) == rows
    assert quantile_rank(rows, share=0.9, delta=delta) == rows
    assert quantile_rank(rows - 1, share=0.9, delta=delta) is None


def test_a_single_logit_has_the_constant_of_a_regression():
    sizes = {"d": 5, "n": 999}
    margin = bounds.base_aware_margin.terms(6, margin=0.25, classes=1, **sizes)
    plain = bounds.base_aware.terms(24, **sizes)
    assert margin == pytest.approx(plain | {"confidence": 2 * plain["confidence"]})
