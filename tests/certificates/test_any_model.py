"""Estimators, pipelines and functions, on rows that are not plain numbers."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from dagnorm import DagnormError, DagnormWarning
from dagnorm.certificates import certify

pytestmark = pytest.mark.filterwarnings("error::dagnorm.DagnormWarning")

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"town": RNG.choice(["Ely", "Rye", None], 900), "size": RNG.normal(size=900)})
VALUE = 50 + 10 * FRAME["size"] + 5 * (FRAME.town == "Ely") + RNG.normal(size=900)
FRAME.loc[::9, "size"] = np.nan
TRAIN, HELD = slice(400), slice(400, None)


def fitted(model, y):
    columns = make_column_transformer((OneHotEncoder(), ["town"]), (SimpleImputer(), ["size"]))
    return make_pipeline(columns, model).fit(FRAME[TRAIN], y[TRAIN])


def classes(names):
    return pd.Series(np.array(names)[pd.qcut(VALUE, len(names), labels=False)])


def test_a_pipeline_reads_a_frame_with_text_and_gaps():
    model = fitted(Ridge(), VALUE)
    cert = certify(model, FRAME[HELD], VALUE[HELD], sample="holdout", y_range=(0, 100))
    assert cert.measured.r2 == pytest.approx(model.score(FRAME[HELD], VALUE[HELD]))
    assert cert.measured.mae < cert.mae < cert.rmse


@pytest.mark.parametrize(
    "names",
    [[0, 1], [1.0, 0.0], [False, True], [-1, 1], [3, 1, 2], ["low", "high"], ["2", "10", "1"]],
    ids=str,
)
def test_a_classifier_is_read_the_same_in_every_form(names):
    y = classes(names)
    model = fitted(LogisticRegression(), y)
    error = 1 - model.score(FRAME[HELD], y[HELD])
    for subject in model, model.predict, model.predict_proba, model.decision_function:
        cert = certify(subject, FRAME[HELD], y[HELD].astype("category"), sample="holdout")
        assert cert.empirical_risk == pytest.approx(error) and cert.informative
    cert = certify(
        lambda rows: model.predict(rows),
        FRAME[HELD],
        y[HELD].tolist(),
        sample="holdout",
        task="classification",
    )
    assert cert.empirical_risk == pytest.approx(error)


def test_beside_scores_the_labels_may_be_positions():
    y = classes([1, 2, 3])
    model = fitted(LogisticRegression(), y)
    cert = certify(model.predict_proba, FRAME[HELD], y[HELD] - 1, sample="holdout")
    assert cert.empirical_risk == pytest.approx(1 - model.score(FRAME[HELD], y[HELD]))


def test_a_sign_is_a_logit_for_the_labels_0_and_1():
    x = RNG.normal(size=100)
    assert certify(np.sign, x, x > 0, sample="holdout", task="classification").empirical_risk == 0


def test_labels_that_the_model_cannot_give():
    y = classes(["low", "high"])
    model = fitted(LogisticRegression(), y)
    for subject in model, model.predict_proba:
        with pytest.warns(DagnormWarning, match="500 rows is a class that the model lacks"):
            cert = certify(subject, FRAME[HELD], y[HELD].str.upper(), sample="holdout")
        assert cert.empirical_risk == 1
        with pytest.raises(DagnormError, match="none would match"):
            certify(subject, FRAME[HELD], 5 + (y[HELD] == "low"), sample="holdout")
        with pytest.raises(DagnormError, match="missing or not text in row 7"):
            certify(subject, FRAME, y.mask(y.index == 7), sample="holdout")


def test_texts_and_sparse_rows():
    texts = [" ".join(RNG.choice(["good", "bad", "fine", "dull"], 9)) for _ in range(900)]
    y = np.array([text.count("good") > 2 for text in texts])
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts[TRAIN], y[TRAIN])
    counts = sparse.coo_matrix(model[0].transform(texts[HELD]))
    for subject, rows in (model, texts[HELD]), (model[1], counts):
        cert = certify(subject, rows, y[HELD], sample="holdout", batch_size=64)
        assert cert.empirical_risk == pytest.approx(1 - model.score(texts[HELD], y[HELD]))


@pytest.mark.parametrize("names", [None, [False, True], ["a", "b", "c"], [7, 8, 9]], ids=str)
def test_catboost(names):
    catboost = pytest.importorskip("catboost")
    kind = catboost.CatBoostRegressor if names is None else catboost.CatBoostClassifier
    X, y = FRAME.fillna({"town": "?"}), VALUE / 100 if names is None else classes(names)
    model = kind(20, cat_features=["town"], verbose=0, allow_writing_files=False, thread_count=1)
    model.fit(X[TRAIN], y[TRAIN])
    cert = certify(model, X[HELD], y[HELD], sample="holdout")
    score = cert.measured.r2 if names is None else 1 - cert.empirical_risk
    assert score == pytest.approx(model.score(X[HELD], y[HELD]))


def test_a_function_is_certified_without_loading_torch():
    code = (
        "import sys, dagnorm as dn; repr(dn.certify(abs, [0.1], [0.2], sample='holdout'));"
        "assert not {'torch', 'numba', 'matplotlib', 'pandas'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
