"""An estimator knows its training rows on every route, and checks its guarantee on new ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from table_cases import houses

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
QUICK = {"lam": 0.01, "width": 8, "steps": 100, "n_jobs": 1}


def draw(n, seed, noise=1.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.random((n, 2)), columns=["a", "b"])
    return X, (10 * X.a + rng.normal(0, noise, n)).rename("y")


@pytest.fixture(scope="module")
def regressor():
    return dn.PathNormRegressor(holdout=0.3, **QUICK).fit(*draw(5000, 0))


@pytest.fixture(scope="module")
def classifier():
    X, y = draw(5000, 0)
    return dn.PathNormClassifier(holdout=0.3, **QUICK).fit(X, y > 9)


def test_a_few_training_rows_are_known_on_every_route(regressor):
    (X, y), inner = draw(5000, 0), dn.PathNormRegressor(holdout=0.3, **QUICK)
    pipeline = make_pipeline(StandardScaler(), inner).fit(X, y)
    search = GridSearchCV(inner, {"lam": [0.01]}, cv=2).fit(X, y)
    options = {"sample": "holdout", "y_range": (-9, 19)}
    routes = [
        regressor.certify,
        lambda X, y: dn.certify(pipeline, X, y, sample="holdout"),
        lambda X, y: dn.certify(search, X, y, sample="holdout"),
        lambda X, y: dn.certify(lambda rows: regressor.predict(rows) + 0.1, X, y, **options),
        lambda X, y: dn.certify(regressor, [(X[:7], y[:7]), (X[7:], y[7:])], sample="holdout"),
    ]
    for route in routes:
        assert "trained the model" in route(X[3000:3020], y[3000:3020]).doubt
        assert route(*draw(500, 1)).guaranteed
    with pytest.raises(dn.DagnormError, match="trained the model"):
        regressor.calibrate(X[3000:3020], y[3000:3020])


def test_a_classifier_knows_its_rows_and_certifies_the_rarer_class(classifier):
    X, y = draw(5000, 0)
    assert not dn.certify(classifier.predict_proba, X[:50], y[:50] > 9, sample="holdout").guaranteed
    X, y = draw(3000, 1)
    own, outside = classifier.certify(X, y > 9), dn.certify(classifier, X, y > 9, sample="holdout")
    assert (own.auc, own.recall, own.precision) == (outside.auc, outside.recall, outside.precision)
    assert own.auc > 0.85 and classifier.certificate_.auc > 0.8


def test_a_wrapper_does_not_hide_that_rows_come_in_groups():
    X, y = draw(600, 0)
    model = dn.PathNormRegressor(**QUICK).fit(X, y, groups=np.arange(600) // 3)
    assert "in groups" in dn.certify(make_pipeline(model), *draw(100, 1), sample="holdout").doubt


@pytest.mark.parametrize("name", ["v1-accuracy", "v1-certificate", "v2-accuracy", "v2-certificate"])
def test_earlier_model_files_still_know_their_rows(name):
    model = dn.load(Path(__file__).parent / "fixtures" / f"{name}.dagnorm")
    X, y = houses(6000)
    assert not model.certify(X[:600], y[:600]).guaranteed
    assert model.certify(*houses(3000, seed=1)).guaranteed
    assert model.certificate_.y_range is not None


def test_true_claims_are_seldom_called_broken(regressor, classifier):
    for seed in range(1, 20):
        X, y = draw(300, seed)
        for cert in regressor.certify(X, y), classifier.certify(X, y > 9):
            assert len(cert.checks) >= 4 and "did not hold" not in str(cert)


def test_drift_breaks_the_saved_guarantee(regressor, classifier):
    X, y = draw(1000, 1, noise=2.5)
    quantile, *_ = checks = regressor.certify(X, y).checks
    within = np.mean(abs(regressor.predict(X) - y) <= regressor.certificate_.error_quantile)
    assert [check.outcome for check in checks] == ["broken"] * 4 + ["held"]  # the total is right
    assert quantile.measured == f"{100 * within:.3g}%"
    assert classifier.certify(X, y > 9).checks[0].outcome == "broken"
    assert not regressor.certify(*draw(5000, 0)).checks


def test_an_auc_no_better_than_chance_is_no_saved_claim():
    X, y = draw(1000, 0)
    model = dn.PathNormClassifier(holdout=0.1, **QUICK).fit(X[["b"]], y > 8)
    X, y = draw(1000, 1)
    assert 0 < model.certificate_.auc < 0.5
    assert not any("AUC" in check.claim for check in model.certify(X[["b"]], y > 8).checks)


def test_the_command_says_whether_it_held_and_uses_the_fitted_groups(cli, tmp_path):
    def table(seed, noise):
        X, y = draw(1500, seed, noise)
        return X.assign(y=y, owner=[f"{seed}-{i // 3}" for i in range(1500)])

    rows, path = table(0, 1), tmp_path / "new.csv"
    model = dn.PathNormRegressor(holdout=0.3, **QUICK)
    model.fit(rows[["a", "b"]], rows.y, groups=rows.owner).save(tmp_path / "m.dagnorm")
    for noise, verdict in (1, "guarantee held"), (3, "guarantee did not hold"):
        table(1, noise).to_csv(path, index=False)
        out = " ".join(cli("certify", tmp_path / "m.dagnorm", path).out.split())
        assert verdict in out and "on 500 hold-out rows" in out
