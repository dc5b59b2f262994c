"""Files from skl2onnx, against the estimators that they were made from."""

import numpy as np
import pytest
from onnx_cases import agreeing, saved, weights
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

import dagnorm as dn

skl2onnx = pytest.importorskip("skl2onnx")
pytestmark = pytest.mark.filterwarnings("ignore")

X = weights(60, 4)
LABELS = {2: np.where(X[:, 0] > 0, "yes", "no"), 3: np.digitize(X[:, 0], [-0.5, 0.5])}


def converted(estimator, folder, **options):
    return saved(skl2onnx.to_onnx(estimator, X[:1], options=options or None), folder)


@pytest.mark.parametrize("classes", LABELS)
@pytest.mark.parametrize(
    "estimator", [LogisticRegression(), MLPClassifier((8,), max_iter=5, random_state=0)]
)
def test_a_classifier_gives_its_probabilities(estimator, classes, tmp_path):
    estimator.fit(X, LABELS[classes])
    agreeing(converted(estimator, tmp_path), oracle=lambda _, x: [estimator.predict_proba(x[0])])


@pytest.mark.parametrize("estimator", [LinearSVC(), RidgeClassifier()])
def test_a_linear_classifier_has_the_norm_of_its_coefficients(estimator, tmp_path):
    path = converted(estimator.fit(X, LABELS[3]), tmp_path)
    network = agreeing(path, oracle=lambda _, x: [estimator.decision_function(x[0])])
    wanted = abs(estimator.coef_).sum() + abs(estimator.intercept_).sum()
    assert float(dn.path_norm(network)) == pytest.approx(wanted, rel=1e-6)


def test_one_output_for_each_class_is_read_as_one_softmax(tmp_path):
    estimator = MLPClassifier((8,), max_iter=5, random_state=0).fit(X, LABELS[3])
    path = converted(estimator, tmp_path, zipmap="columns")
    network = agreeing(path, oracle=lambda _, x: [estimator.predict_proba(x[0])])
    assert network.final_activation == "softmax"


def test_a_forest_is_refused_for_its_trees(tmp_path):
    forest = RandomForestRegressor(2, random_state=0).fit(X, X[:, 0])
    with pytest.raises(dn.UnsupportedModelError, match="tree model"):
        dn.load_onnx(converted(forest, tmp_path))
