"""Over 1,000 seeded draws with a known true risk, each statement fails at most as δ allows."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from dagnorm.certificates import certify, collect, collect_predictions, conclude
from dagnorm.graph import Graph

DRAWS = 1000


def assert_covers(certificates, delta):
    """Each item is a certificate, the true risk, the true risk of the best constant, and perhaps
    the true mean and 9-in-10 quantile of the absolute error."""
    failures, allowed, useful = Counter(), {}, 0
    for cert, risk, constant, *absolute in certificates:
        failed = {name: risk > bound.value for name, bound in cert.bounds.items()}
        failed["baseline"] = constant < cert.baseline
        if absolute:
            failed["mae"] = absolute[0] > cert.mae
            failed["quantile"] = absolute[1] > cert.error_quantile
        wrong_r2 = cert.r2 is not None and 1 - risk / constant < cert.r2
        wrong_verdict = cert.informative and risk >= constant
        failed["whole"] = any(failed.values()) or risk > cert.risk or wrong_r2 or wrong_verdict
        failures.update(name for name, fault in failed.items() if fault)
        allowed = {name: bound.delta for name, bound in cert.bounds.items()}
        allowed |= {"baseline": cert.baseline_delta, "whole": delta}
        allowed |= {"mae": cert.mae_delta}
        useful += cert.best is not None
    assert useful > DRAWS / 2, "a vacuous bound would pass for nothing"
    assert all(failures[name] <= share * DRAWS for name, share in allowed.items()), failures
    # The quantile's bound is exact, so its failures scatter around their share.
    assert failures["quantile"] <= stats.binom.isf(1e-3, DRAWS, cert.quantile_delta)
    return failures


def draws():
    return map(np.random.default_rng, range(DRAWS))


@pytest.mark.parametrize(
    ("labels", "chances", "n", "delta"),
    [
        ([0.05, 1.0], [0.98, 0.02], 60, 0.05),  # skewed: most samples miss the large loss
        ([0.0, 0.5, 1.0], [0.4, 0.3, 0.3], 5, 0.3),
    ],
)
def test_hold_out_regression(labels, chances, n, delta):
    labels, settings = np.array(labels), {"sample": "holdout", "task": "regression", "delta": delta}
    risk = np.dot(chances, labels**2) / 2
    constant = risk - np.dot(chances, labels) ** 2 / 2
    samples = (rng.choice(labels, n, p=chances) for rng in draws())
    certs = (certify(lambda x: x, np.zeros(n), y, **settings) for y in samples)
    assert_covers(((cert, risk, constant) for cert in certs), delta)


@pytest.mark.parametrize(
    ("noise", "n", "delta"),
    [
        (lambda rng, size: rng.standard_t(1.5, size), 50, 0.05),
        (lambda rng, size: rng.pareto(1.2, size), 2000, 0.4),
        (lambda rng, size: rng.poisson(1.1, size).astype(float), 200, 0.4),
    ],
    ids=["heavy tails", "rare and huge", "ties"],
)
def test_all_statements_of_a_hold_out_hold_together(noise, n, delta):
    """Rows are drawn from a finite population, whose own figures are the truth."""
    rng = np.random.default_rng(0)
    predictions = rng.integers(30, size=100_000).astype(float)
    labels = predictions + noise(rng, 100_000)
    errors = abs(predictions - labels.clip(0, 40))
    truth = (errors**2).mean() / 3200, labels.clip(0, 40).var() / 3200, errors.mean()
    quantile = np.quantile(abs(predictions - labels), 0.9, method="inverted_cdf")

    def one(rng):
        rows = rng.integers(100_000, size=n)
        read = collect_predictions(
            predictions[rows], labels[rows], task="regression", y_range=(0, 40)
        )
        return conclude(read, delta=delta)

    assert_covers(((one(rng), *truth, quantile) for rng in draws()), delta)


@pytest.mark.parametrize(("error", "n"), [(0.3, 10), (0.03, 120)])
def test_hold_out_classification(error, n):
    def one(rng):
        guesses = rng.integers(2, size=n)
        labels = guesses ^ (rng.random(n) < error)
        return certify(lambda x: x, np.eye(2)[guesses], labels, sample="holdout", delta=0.2)

    failures = assert_covers(((one(rng), error, 0.5) for rng in draws()), 0.2)
    assert failures["binomial"] > 0, "the bound is tight enough to fail now and then"


def neuron(column, weight):
    edges = [(j, "h", weight * (j == column), "param") for j in range(8)] + [("h", "y", 1, "relu")]
    return Graph.from_edges(edges, inputs=range(8), outputs=["y"])


@pytest.mark.parametrize(("n", "high"), [(30, 0.5), (1000, 0.05)])
def test_training_regression_with_a_network_chosen_on_the_sample(n, high):
    """The label is independent of eight signs, and the neuron that looks best is kept."""
    neurons = [neuron(column, 0.1) for column in range(8)]
    risk = (high * (0.81 + 1) + (1 - high) * 0.01) / 4

    def one(rng):
        X, y = rng.choice([-1.0, 1.0], (n, 8)), rng.random(n) < high
        best = ((0.1 * np.maximum(X, 0) - y[:, None]) ** 2).sum(axis=0).argmin()
        read = collect(neurons[best], X, y, sample="training", task="regression")
        return conclude(read, delta=0.3, bits=3)

    assert_covers(((one(rng), risk, high * (1 - high) / 2) for rng in draws()), 0.3)


def test_training_classification_with_a_network_chosen_on_the_sample():
    """Each of four inputs is the label's sign, flipped one time in ten."""
    edges = [(j, "y", 0, "param") for j in range(4)]
    logit = Graph.from_edges(edges, inputs=range(4), outputs=["y"])

    def one(rng):
        y = rng.integers(2, size=800)
        agrees = rng.random((800, 4)) > 0.1
        X = np.where(agrees == y[:, None], 1.0, -1.0)
        model = logit.with_weights(np.eye(4)[agrees.sum(axis=0).argmax()])
        return certify(model, X, y, sample="training", task="classification", delta=0.3)

    assert_covers(((one(rng), 0.1, 0.5) for rng in draws()), 0.3)
