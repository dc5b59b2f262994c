"""What each option of a run does to a single step, which has a closed form.

Adam's first step moves every weight by the learning rate, whatever the size of its gradient. The
penalty then pulls it towards zero, by a distance in proportion to its threshold.
"""

import numpy as np
import pytest

from dagnorm.tabular.features.sparse import SparseFeatures
from dagnorm.tabular.losses import SquaredError
from dagnorm.tabular.training.descent import RunOptions, descend
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

RATE, RELUS = 0.01, 400
X = np.array([[1.0, 2.0, 1.5], [2.0, 1.0, 1.25]])
SPEC = NetworkSpec("two_layer", 3, (RELUS,))
# Every ReLU is on and the outputs lie above the targets, so every gradient is positive.
START = Weights(SPEC, np.random.default_rng(0).uniform(0.5, 1, SPEC.size))


def one_step(lam=0.0, start=START, x=X, **options):
    index = np.tile(np.arange(3, dtype=np.uint16), (2, 1))
    lookup = SparseFeatures(index, x, np.zeros((0, 2), int), np.zeros(3))
    problem = Problem(lookup, np.array([[-1.0], [1.0]]), np.ones(2), SquaredError(), 2, 3.0)
    return descend(start, problem, lam, steps=1, seed=0, options=RunOptions(rate=RATE, **options))


def moves(**options):
    """Return how far each weight falls in a step without a penalty."""
    return START.like(START.flat - one_step(**options).flat)


def pull_factors(**options):
    """Return by what factor the options change the penalty's pull on each weight."""
    free = one_step().flat
    pulls = free - one_step(lam=1000, **options).flat
    return START.like(pulls / (free - one_step(lam=1000).flat))


def test_a_plain_step_moves_each_weight_by_the_learning_rate():
    np.testing.assert_allclose(moves().flat, RATE, rtol=0.01)


def test_weight_decay_shrinks_each_weight_in_proportion():
    shrinkage = moves(weight_decay=3).flat - moves().flat
    np.testing.assert_allclose(shrinkage, 3 * RATE * START.flat, rtol=0.01)


def test_rate_factors_scale_the_steps_of_the_weights_from_each_feature():
    factors = np.array([0.5, 1, 3])
    (from_features, _), (to_output, _) = moves(rate_factors=factors).pairs
    np.testing.assert_allclose(from_features / factors, RATE, rtol=0.01)
    np.testing.assert_allclose(to_output, RATE, rtol=0.01)


def test_a_relu_that_is_dropped_for_both_rows_does_not_move():
    (from_features, _), _ = moves(dropout=0.3).pairs
    unmoved = np.abs(from_features).max(axis=1) < RATE / 100
    assert unmoved.mean() == pytest.approx(0.3**2, abs=0.04)


def test_prices_scale_the_pull_on_the_weights_from_each_feature():
    prices = np.array([0.5, 1, 3])
    (from_features, biases), _ = pull_factors(prices=prices).pairs
    np.testing.assert_allclose(from_features / prices, 1, rtol=0.01)
    np.testing.assert_allclose(biases, 1, rtol=0.01)


def test_the_output_penalty_factor_scales_the_pull_on_the_weights_to_the_output():
    (from_features, _), (to_output, _) = pull_factors(output_penalty_factor=0.2).pairs
    np.testing.assert_allclose(to_output, 0.2, rtol=0.01)
    np.testing.assert_allclose(from_features, 1, rtol=0.01)


def test_a_centre_acts_as_if_it_had_been_subtracted_from_the_table():
    centre = np.array([3.0, 0.5, -1.0])
    shifted = START.like(START.flat.copy())
    weights, biases = shifted.pairs[0]
    biases += weights @ centre  # the same function, of the centred features
    expected = one_step(start=shifted, x=X - centre).predict(X - centre)
    np.testing.assert_allclose(one_step(centre=centre).predict(X), expected, rtol=1e-5)
    assert not np.allclose(one_step().predict(X), expected, rtol=1e-3)
