from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from table_cases import houses

from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.features.sparse import SparseFeatures
from dagnorm.tabular.losses import Logistic, Softmax, SquaredError
from dagnorm.tabular.training import compiled, descent, general
from dagnorm.tabular.training.descent import RunOptions, descend
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.spec import ARCHITECTURES, NetworkSpec
from dagnorm.tabular.training.validation import assign_folds
from dagnorm.tabular.training.weights import Weights

LOSSES = {
    "squared": (SquaredError(), lambda y: y[:, None] - 0.5),
    "two outputs": (SquaredError(), lambda y: np.c_[y, y**2] - 0.5),
    "logistic": (Logistic(), lambda y: (y[:, None] > 0.5) * 1.0),
    "more classes than lanes": (Softmax(), lambda y: np.eye(37)[(y * 36.9).astype(int)]),
    "softmax": (Softmax(), lambda y: np.eye(4)[(y * 3.99).astype(int)]),
}


def house_problem(name):
    """Ramps, a flag and a category, so that every kind of entry is read."""
    (X, y), (loss, targets) = houses(300), LOSSES[name]
    plain = Encoding.fit(X)
    x = plain.refine(plain.read(X), [8, 5, 0, 0]).features(plain.read(X), dtype=np.float32)
    y, weights = ((y - y.min()) / np.ptp(y)).to_numpy(), np.random.default_rng(0).uniform(0, 2, 300)
    return Problem(x, targets(y), weights / weights.mean(), loss, 300, 3.0)


def short_run(problem, architecture="two_layer"):
    spec = NetworkSpec.plan(architecture, problem.x.d, 70, 3, problem.targets.shape[1])
    start = Weights(spec, np.random.default_rng(1).normal(0, 0.1, spec.size))
    options = RunOptions(
        prices=np.linspace(1, 3, spec.d),
        output_penalty_factor=0.3,
        dropout=0.2,
        weight_decay=0.3,
        ridge=np.linspace(0, 1, spec.d) if architecture == "resnet" else None,
        centre=np.linspace(-0.2, 0.4, spec.d),
    )
    trained = descend(start, problem, 0.02, 20, seed=0, options=options)
    assert np.abs(trained.predict(problem.x) - start.predict(problem.x)).mean() > 0.01
    return trained


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_compiled_loop_takes_the_steps_of_the_general_one(architecture, loss, monkeypatch):
    fast = short_run(house_problem(loss), architecture)
    monkeypatch.setattr(compiled, "train", general.train)
    slow = short_run(house_problem(loss), architecture)
    np.testing.assert_allclose(fast.flat, slow.flat, atol=2e-4)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("device", ["cpu:0", "cuda"])
def test_a_torch_device_takes_the_steps_of_numpy(loss, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    problem = house_problem(loss)
    on_device = short_run(replace(problem, device=device), "densenet")
    np.testing.assert_allclose(on_device.flat, short_run(problem, "densenet").flat, atol=2e-4)


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_the_log_losses_are_scikit_learns(loss):
    problem = house_problem(loss)
    x, classes = (
        problem.x.dense(),
        problem.targets.argmax(1) + problem.targets[:, 0] * (loss == "logistic"),
    )
    linear = LogisticRegression().fit(x, classes)
    logits = linear.decision_function(x).reshape(len(x), -1)
    expected = log_loss(classes, linear.predict_proba(x))
    assert problem.loss.losses(logits, problem.targets).mean() == pytest.approx(expected, rel=1e-5)


def plain_problem(x, targets):
    rows, d = x.shape
    index = np.tile(np.arange(d, dtype=np.uint16), (rows, 1))
    lookup = SparseFeatures(index, x, np.zeros((0, 2), int), np.zeros(d))
    return Problem(lookup, targets, np.ones(rows), SquaredError(), rows, 3.0)


def test_new_neurons_let_a_constant_start_learn():
    x = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    problem = plain_problem(x, np.abs(x[:, :1]) - 0.5)
    start = problem.constant(NetworkSpec("two_layer", 2, (8,)))
    assert problem.risk(descend(start, problem, 1e-3, 300, 0, widths=(8,))) < 0.01 * problem.risk(
        start
    )
    assert descend(start, problem, 1e-3, 300, 0).relus == 0


def test_a_group_stays_in_one_fold_and_the_folds_are_even():
    groups = np.random.default_rng(0).zipf(1.3, 2000) % 97
    folds = assign_folds(2000, 5, groups)
    assert all(len(set(folds[groups == group])) == 1 for group in set(groups))
    sizes = np.bincount(folds)
    assert np.sort(sizes)[-2] - sizes.min() < 10  # the largest group fills a fold alone


def test_new_neurons_find_the_one_feature_in_thousands_that_matters(monkeypatch):
    x = np.random.default_rng(0).uniform(-1, 1, (400, 3000))
    problem = plain_problem(x, x[:, 1234:1235].clip(0) - 0.5)
    start = problem.constant(NetworkSpec("two_layer", 3000, (8,)))

    def share_left():
        return problem.risk(descend(start, problem, 0.12, 100, 0, widths=(8,))) / problem.risk(
            start
        )

    assert share_left() < 0.2
    monkeypatch.setattr(descent, "_feature_scores", lambda *_: 1)
    assert share_left() > 0.9
