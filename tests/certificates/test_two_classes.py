"""AUC, recall and precision, and how a classifier's outputs are read."""

import json

import numpy as np
import pytest
import torch
from certificate_cases import linear
from scipy import special, stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from sklearn.svm import LinearSVC
from torch import nn

from dagnorm import DagnormError
from dagnorm.certificates import Certificate, certify, collect, collect_predictions, conclude
from dagnorm.certificates.display import verdict

TWO = {"sample": "holdout", "task": "classification"}


def events(n, share=0.05, shift=2.0, seed=0):
    """One input, which is ``shift`` deviations higher in the rows of class 1."""
    rng = np.random.default_rng(seed)
    y = rng.random(n) < share
    return rng.normal(shift * y)[:, None], y


def of_scores(scores, y, threshold, delta=0.05, **options):
    read = collect_predictions(
        scores > threshold, y, task="classification", classes=2, scores=scores, **options
    )
    return conclude(read, delta=delta)


def test_worked_values():
    y = np.arange(1100) < 100
    ranked = of_scores(np.where(y, 2.0 * (np.arange(1100) < 76), 1), y, 1.5)
    assert ranked.auc == pytest.approx(0.617322212593328, rel=1e-9)
    found = of_scores(1.0 * (np.arange(1100) < 80), y, 0.5)
    assert found.recall == pytest.approx(0.6907912865934349, rel=1e-9)
    assert found.precision == pytest.approx(0.01 ** (1 / 80))
    assert stats.binom.cdf(20, 1100, found.risk) == pytest.approx(0.015)
    assert found.baseline_delta == pytest.approx(0.005)


@pytest.mark.parametrize("names", [("no", "yes"), ("sound", "faulty"), (False, True)], ids=str)
@pytest.mark.parametrize(
    "model",
    [LogisticRegression(), LinearSVC(), RandomForestClassifier(10, random_state=0)],
    ids=["probabilities", "scores", "ties"],
)
def test_an_estimator_s_figures_equal_scikit_learn_s(model, names):
    (X, y), (X_new, y_new) = events(1000), events(6000, seed=1)
    model.fit(X, np.array(names)[y * 1])
    labels, predicted = np.array(names)[y_new * 1], model.predict(X_new) == names[1]
    scorer = getattr(model, "predict_proba", None) or model.decision_function
    auc = roc_auc_score(labels == model.classes_[1], scorer(X_new).reshape(6000, -1)[:, -1])
    cert = certify(model, X_new, labels, sample="holdout")
    rare = cert.rare_class
    assert rare.name == str(names[1])
    assert rare.found / rare.rows == pytest.approx(recall_score(y_new, predicted))
    assert rare.found / rare.flagged == pytest.approx(precision_score(y_new, predicted))
    assert rare.auc == pytest.approx(auc, abs=1e-3) and auc - 0.1 < cert.auc < auc
    assert certify(scorer, X_new, labels, sample="holdout").auc == pytest.approx(cert.auc, abs=2e-3)
    assert Certificate.from_json(json.loads(json.dumps(cert.to_json()))) == cert


def test_each_statement_fails_no_more_often_than_its_share():
    """The true figures are normal tails. The classes are so even that either may be the rarer."""
    shift, delta, draws = 1.0, 0.5, 600
    for share, n in (0.1, 300), (0.49, 60):
        failures, auc = np.zeros(4), stats.norm.cdf(shift / 2**0.5)
        recall = stats.norm.cdf(0.8), stats.norm.sf(0.8 - shift)
        right = np.multiply(recall, [1 - share, share])
        precision = right / (right + np.subtract([share, 1 - share], right[::-1]))
        for seed in range(draws):
            X, y = events(n, share, shift, seed)
            cert = of_scores(X[:, 0], y, 0.8, delta)
            k = int(cert.rare_class.name)
            failed = [cert.auc > auc, cert.recall > recall[k], cert.precision > precision[k]]
            failures += [*failed, cert.risk < 1 - right.sum()]
        allowed = stats.binom.isf(1e-3, draws, delta * np.array([0.2, 0.2, 0.2, 0.3]))
        assert (failures <= allowed).all() and (failures[1:] > 0).all(), failures


@pytest.mark.parametrize("rare", [0, 1])
def test_binned_scores_never_overstate_the_auc_and_lose_little(rare):
    X, y = events(100_000, 0.01)
    probability = special.expit((2 * X[:, 0] - 12) * (1 if rare else -1))
    shards = np.split(np.arange(100_000), [700, 40_000])
    read = sum(collect(np.asarray, probability[at], y[at] == rare, **TWO) for at in shards)
    least, _ = read.sums.class_1_scores.share_above(read.sums.class_0_scores)
    assert 0 < roc_auc_score(y == rare, probability) - least < 0.002
    assert conclude(read) == certify(np.asarray, probability, y == rare, **TWO)


def test_where_they_do_not_apply_they_are_none():
    X, y = events(2000)
    labels_only = certify(lambda x: x[:, 0] > 2, X, y, sample="holdout")
    assert labels_only.auc is None and 0 < labels_only.recall < 0.5
    assert certify(lambda x: x[:, 0] - 99, X, y, **TWO).precision is None
    three = certify(lambda x: (x[:, 0] > 1) * 2, X, y * 1, **TWO)
    trained = certify(linear([[1.0]]), X.clip(-1, 1), y, sample="training", task="classification")
    doubted = conclude(collect(lambda x: x - 2, X, y, **TWO), indicative="They were chosen.")
    for cert in three, trained, doubted:
        assert (cert.auc, cert.recall, cert.precision) == (None, None, None)
    assert "at least" not in str(doubted) and "AUC" in str(doubted)


def test_a_rare_class_leads_the_headline():
    X, y = events(4000)
    assert verdict(of_scores(X[:, 0], y, 1.2)).startswith(
        "With 95% confidence, it finds at least 7"
    )
    never_flags = verdict(of_scores(X[:, 0], y, 9))
    assert never_flags.startswith("With 95% confidence, its AUC is at least 0.8")
    assert "It finds 0 of the" in never_flags and "lower threshold" in never_flags
    X, y = events(4000, share=0.5)
    assert verdict(of_scores(X[:, 0], y, 1)).startswith("With 95% confidence, at most 1")


def test_only_a_model_that_ranks_no_better_than_chance_is_called_a_constant():
    for n in 150, 5000:
        X, y = events(n, shift=1.0)
        assert "no better than a constant" not in verdict(of_scores(X[:, 0], y, 9))
    assert "no better" not in verdict(certify(lambda x: x[:, 0] > 9, X, y, sample="holdout"))
    X, y = events(5000, shift=0.0)
    assert "no better than a constant" in verdict(of_scores(X[:, 0], y, 9))
    assert "no better than a constant" in verdict(of_scores(X[:, 0], y, -9))


@pytest.mark.parametrize("sample", ["holdout", "training"])
@pytest.mark.parametrize("final", [nn.Identity(), nn.Sigmoid(), nn.LogSigmoid(), nn.Hardsigmoid()])
def test_one_output_is_read_with_its_final_activation(final, sample):
    """Every logit lies in [0, 1] or below it, so the first outputs alone would not tell."""
    rng = np.random.default_rng(0)
    X, y = rng.random((500, 1)), rng.random(500) < 0.9
    for weight in 0.9, -9.0:
        model = nn.Sequential(linear([[weight]], torch.float32), final)
        cert = certify(model, X, y, sample=sample, task="classification", batch_size=8)
        assert cert.empirical_risk == np.mean(y != (weight > 0))


def test_a_function_s_probabilities_change_class_at_one_half():
    X, y = events(40_000, share=0.5)
    cert = certify(lambda x: special.expit(x - 1), X, y, **TWO)
    assert cert.empirical_risk == np.mean((X[:, 0] > 1) != y) and "probability" in str(cert)
    with pytest.raises(DagnormError, match="later ones"):
        certify(np.asarray, np.append(special.expit(X), -1), np.append(y, True), **TWO)


def test_a_tie_counts_against_precision():
    cert = certify(lambda x: x, np.repeat([1.5, 0, -1.5], 50), np.arange(150) < 50, **TWO)
    assert (cert.rare_class.found, cert.rare_class.flagged) == (50, 100)
