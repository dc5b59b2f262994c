"""Ordinary uses in which a certificate, an interval or a set must stay true, or be withheld."""

import tracemalloc
import warnings
from copy import copy

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dagnorm as dn
from dagnorm.tabular.estimators.scope import Scope

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
FAST = {"lam": 0.01, "width": 8, "n_jobs": 1}


def noisy(rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.random((rows, 3))
    return X, 4 * X[:, 0] + rng.normal(size=rows)


def visits(patients, each, seed):
    """Each patient has a level of their own, which the columns do not show."""
    rng, who = np.random.default_rng(seed), np.repeat(np.arange(patients), each)
    X = rng.random((len(who), 2))
    y = X[:, 0] + rng.normal(size=patients)[who] + 0.05 * rng.normal(size=len(who))
    return X, y, np.char.add(f"p{seed}-", who.astype(str))


def walk(days=1300):
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=days), "x": rng.random(days)})
    return X, rng.normal(size=days).cumsum()


def test_rows_of_weight_zero_count_in_a_training_certificate():
    X, y = noisy(1500)
    weights = 1.0 * (np.arange(1500) % 3 > 0)
    declared = {"x_range": (0, 1), "y_range": (-4, 8)}
    assert dn.PathNormRegressor(**FAST, **declared).fit(X, y, weights).certificate_.n == 1500
    coded = dn.PathNormRegressor(select="certificate", **FAST).fit(X, y, weights)
    assert coded.certificate_.n == 1500 - 300  # less the rows that fitted the encoding


WRAPPERS = {
    "a pipeline": lambda inner: make_pipeline(SelectKBest(k=2), inner),
    "a search": lambda inner: GridSearchCV(inner, {"width": [4]}, cv=2),
    "a label transform": lambda inner: TransformedTargetRegressor(
        inner, transformer=StandardScaler()
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_fit_that_another_estimator_calls_is_only_measured(name):
    outer = WRAPPERS[name](dn.PathNormRegressor(holdout=0.3, **FAST)).fit(*noisy(300))
    inner = getattr(outer, "best_estimator_", None) or getattr(outer, "regressor_", None)
    inner = inner or outer[-1]
    assert not inner.certificate_.guaranteed
    assert "calibrate" in inner.certificate_.doubt and "dn.certify" in inner.certificate_.doubt
    X, y = noisy(300, seed=1)
    X = X[:, : inner.n_features_in_]
    with pytest.raises(dn.DagnormError, match=r"no intervals.*calibrate"):
        inner.predict_interval(X)
    assert inner.calibrate(X, y).certificate_.guaranteed and len(inner.predict_interval(X)) == 300


class OwnEnsemble(BaseEstimator):
    """A user's wrapper, which clones only once it is in the worker."""

    def __init__(self, members):
        self.members = members

    def fit(self, X, y):
        jobs = (joblib.delayed(lambda it: clone(it).fit(X, y))(it) for it in self.members)
        self.estimators_ = joblib.Parallel(2)(jobs)
        return self


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_a_fit_in_a_worker_is_certified_only_if_no_wrapper_sent_it_there(backend):
    X, y = noisy(150)
    y, ours = np.digitize(y, [1, 3]), dn.PathNormClassifier(holdout=0.3, steps=20, **FAST)
    six = [(name, clone(ours)) for name in "abcdef"]  # joblib sends later jobs from another thread
    wrappers = [
        VotingClassifier(six, n_jobs=2),
        StackingClassifier(six[:1], cv=2, n_jobs=2),
        BaggingClassifier(ours, 2, bootstrap=False, n_jobs=2),
        OneVsRestClassifier(ours, n_jobs=2),
        OwnEnsemble([ours, ours]),
    ]
    with joblib.parallel_config(backend=backend):
        for wrapper in wrappers:
            members = make_pipeline(SelectKBest(k=2), wrapper).fit(X, y)[-1].estimators_
            assert all("called this fit" in it.certificate_.doubt for it in members)
        honest = cross_validate(ours, X, y, cv=2, n_jobs=2, return_estimator=True)["estimator"]
    honest += [clone(members[0]).fit(X, y), members[0].fit(X, y), ours.fit(X, y)]
    assert all(it.certificate_.guaranteed for it in honest)


def test_a_pipeline_without_earlier_steps_keeps_the_guarantee():
    pipeline = make_pipeline("passthrough", dn.PathNormRegressor(holdout=0.3, **FAST))
    assert pipeline.fit(*noisy(300))[-1].certificate_.guaranteed


def test_groups_are_certified_from_one_row_of_each(tmp_path):
    X, y, who = visits(400, 5, seed=0)
    dn.PathNormRegressor(holdout=0.25, **FAST).fit(X, y, groups=who).save(tmp_path / "m")
    model, (X_new, y_new, _) = dn.load(tmp_path / "m"), visits(20_000, 1, seed=1)
    errors = np.abs(model.predict(X_new) - y_new)
    assert model.certificate_.n == 100 and "new groups" in str(model.certificate_)
    assert np.mean(errors <= model.certificate_.error_quantile) >= 0.9
    found = [model.certify(*visits(60, 20, seed)) for seed in range(2, 42)]
    assert {it.n for it in found} == {60}
    assert sum(np.mean(errors <= it.error_quantile) < 0.9 for it in found) <= 2

    X_new, y_new, _ = visits(400, 5, seed=1)
    for doubted in model.certify(X_new, y_new), dn.certify(model, X_new, y_new, sample="holdout"):
        assert not doubted.guaranteed and "groups" in doubted.doubt
    assert "groups trained the model" in model.certify(X_new, y_new, who).doubt
    with pytest.raises(dn.DagnormError, match="each row's group"):
        model.calibrate(X_new, y_new)


def test_groups_that_are_only_counted_are_told_apart_by_their_predictions(tmp_path):
    def panel(customers, rows):
        """A customer's columns stay the same, so a model can learn the customer by heart."""
        who, traits = (
            np.repeat(np.arange(150), 4),
            np.random.default_rng(customers).random((150, 3)),
        )
        noise = np.random.default_rng(rows).normal(size=(600, 3)) / 100
        return traits[who] + noise, traits[who].sum(axis=1) + noise[:, 0], who + 1

    X, y, who = panel(0, 0)
    model = dn.PathNormRegressor(**FAST).fit(X, y, groups=who)
    assert model.certify(*panel(1, 1)).guaranteed
    assert "groups trained the model" in model.certify(*panel(0, 1)).doubt
    model.save(tmp_path / "m")  # the file goes by the names alone
    loaded, (X, y, who) = dn.load(tmp_path / "m"), panel(1, 1)
    assert "rename" in loaded.certify(X, y, who).doubt
    assert loaded.certify(X, y, who + 150).guaranteed


def test_training_rows_are_known_under_other_labels():
    X, y = noisy(300)
    assert not dn.PathNormRegressor(**FAST).fit(X, y).certify(X[:50], y[:50].round(1)).guaranteed


@pytest.mark.parametrize("rarer", [0, 1])
def test_a_training_certificate_is_about_the_predictions_at_the_threshold(rarer):
    X, y = noisy(3000)
    y = (y > 4) == rarer
    model = dn.PathNormClassifier(threshold=0.02, x_range=(0, 1), **FAST).fit(X, y)
    assert model.certificate_.empirical_risk == pytest.approx(1 - model.score(X, y))


def test_calibrate_takes_up_a_new_threshold():
    (X, y), (X_new, y_new) = noisy(500), noisy(500, seed=1)
    model = dn.PathNormClassifier(**FAST).fit(X, y > 3)
    model.set_params(threshold=0.1).calibrate(X_new, y_new > 3)
    assert (model.predict(X) == (model.predict_proba(X)[:, 1] > 0.1)).all()
    assert model.certificate_.empirical_risk == pytest.approx(1 - model.score(X_new, y_new > 3))


def test_a_refit_keeps_the_class_that_the_threshold_was_scored_for():
    X, y = noisy(1000)
    y = (y > 2.3) | (np.arange(1000) >= 800)
    model = dn.PathNormClassifier(threshold=0.2, holdout=0.2, **FAST).fit(X, y, order=range(1000))
    assert y[:800].mean() < 0.5 < y.mean()
    assert (model.predict(X) == (model.predict_proba(X)[:, 1] > 0.2)).all()


@pytest.mark.parametrize("beyond", [3, 5, 20])
def test_each_row_calibrated_by_the_others_is_covered_even_if_labels_pass_a_limit(beyond):
    (X, y), (X_new, y_new) = noisy(500), noisy(50, seed=1)
    model = dn.PathNormRegressor(**FAST).fit(X, y.clip(0, 3))
    y_new = np.where(np.arange(50) < beyond, 3.001, y_new.clip(0, 3))
    covered = 0
    for row in range(50):
        others = np.arange(50) != row
        calibrated = copy(model).calibrate(X_new[others], y_new[others])
        low, high = calibrated.predict_interval(X_new[[row]], 0.9)[0]
        covered += low <= y_new[row] <= high
    assert covered >= 45


def test_unbounded_intervals_do_not_count_as_a_coverage_that_held():
    X, y = walk()
    model = dn.PathNormRegressor(holdout=0.2, **FAST).fit(X[:1000], y[:1000])
    assert not any("cover" in check.claim for check in model.certify(X[1000:], y[1000:]).checks)


@pytest.mark.parametrize("as_years", [False, True])
def test_a_random_split_names_its_dates_and_covers_no_others(as_years):
    X, y = walk()
    X = pd.DataFrame({"Jahr": 2000 + np.arange(1300) / 100}) if as_years else X
    model = dn.PathNormRegressor(holdout=0.2, **FAST)
    text = str(dn.evaluate(model, X[:1000], y[:1000]))
    span = "2000 to 2009.99" if as_years else "2020-01-01 to 2022-09-26"
    assert span in " ".join(text.split()) and "order" in text
    with pytest.warns(dn.DagnormWarning, match="says nothing about 300 rows.*order"):
        bounded = np.isfinite(model.predict_interval(X)).all(axis=1)
    assert bounded[:1000].all() and not bounded[1000:].any()


DAY, DAYS = np.timedelta64(1, "D"), np.datetime64("2018-01-01", "us")
FAR_VALUES = {
    "dates": (lambda t: DAYS + (1500 * t).astype(int) * DAY, ["9999-12-31", "1900-01-01"]),
    "a nearer date": (lambda t: DAYS + (1500 * t).astype(int) * DAY, ["2050-01-01"]),
    "years": (lambda t: 2015 + np.floor(8 * t), [9999, 0]),
    "Thai years": (lambda t: 2558 + np.floor(8 * t), [9999]),
    "amounts": (lambda t: 100 * t, [99_999]),
}


@pytest.mark.parametrize("each", [1, 100])
@pytest.mark.parametrize("name", FAR_VALUES)
def test_a_far_placeholder_covers_itself_and_not_the_values_before_it(name, each):
    column, placeholders = FAR_VALUES[name]
    cells = column(t := np.random.default_rng(0).random(600))
    far = np.repeat(np.array(placeholders, cells.dtype), each)
    cells[: len(far)] = far
    model = dn.PathNormRegressor(holdout=0.2, steps=50, **FAST).fit(pd.DataFrame({"c": cells}), t)
    assert np.isfinite(model.predict_interval(pd.DataFrame({"c": cells}))).all()
    others = pd.DataFrame({"c": column(np.array([-0.5, 1.3, 3]))})
    assert np.isinf(model.predict_interval(others)[:, 1]).all()
    if name == "dates":
        assert "or at 9999-12-31" in model.certificate_.scope


def test_an_ordered_fit_learns_its_latest_rows_and_covers_only_the_horizon_it_tested():
    X, noise = walk()
    y = np.arange(1300) + noise / 10
    model = dn.PathNormRegressor(holdout=0.2, **FAST)
    y[800:] += 200  # a step that only a model which saw the latest rows can know
    found = dn.evaluate(model, X[:1000], y[:1000], order=X.day[:1000])
    assert found.scores["network"].mae > 150 > abs(model.predict(X[990:991])[0] - y[990])
    assert not model.certificate_.guaranteed and not model.certify(X[1000:], y[1000:]).guaranteed
    low, high = model.predict_interval(X[1000:]).T
    assert np.isfinite(high[:200]).all() and np.isinf(high[200:]).all()
    assert ((low <= y[1000:]) & (y[1000:] <= high))[:200].mean() > 0.85  # of the bounded rows


def test_an_ordered_classifier_may_meet_a_class_only_in_its_latest_rows():
    X, _ = noisy(300)
    y = np.where(np.arange(300) > 290, "a", np.where(X[:, 0] > 0.5, "b", "c"))
    model = dn.PathNormClassifier(holdout=0.2, **FAST).fit(X, y, order=np.arange(300))
    assert model.predict_set(X, 0.8).shape == (300, 3)


def test_only_a_column_that_matters_takes_a_row_out_of_scope():
    X, y = noisy(1000)
    X = pd.DataFrame({"a": X[:, 0], "idle": X[:, 1], "kind": np.where(X[:, 2] > 0.5, "p", "q")})
    y = y / 10 + 3 * X.a + 2 * (X.kind == "p") - 2
    changes = [{}, {"a": 1.02}, {"idle": 50.0}, {"a": 3.0}, {"a": np.nan}, {"kind": "new"}]
    rows = pd.concat([X[:1].assign(**change) for change in changes])
    model = dn.PathNormRegressor(holdout=0.2, **FAST).fit(X, y)
    assert np.isinf(model.predict_interval(rows)).all(axis=1).tolist() == [0, 0, 0, 1, 1, 1]
    classifier = dn.PathNormClassifier(holdout=0.2, **FAST).fit(X, y > 1)
    assert classifier.predict_set(rows)[3:].all()


@pytest.mark.parametrize("rows", [60, 400])
def test_few_ordinary_rows_are_out_of_scope_even_with_long_tails(rows):
    X = np.random.default_rng(0).lognormal(size=(rows + 5000, 8))
    y = np.log(X).sum(axis=1)
    model = dn.PathNormRegressor(holdout=0.2, **FAST).fit(X[:rows], y[:rows])
    assert np.isinf(model.predict_interval(X[rows:])[:, 1]).mean() <= 0.02


WIDE_TABLES = {
    "rare gaps": lambda rng, n: np.where(rng.random(n) < 0.002, np.nan, rng.random(n)),
    "rare categories": lambda rng, n: np.where(
        rng.random(n) < 0.002, rng.integers(999, size=n), rng.integers(2, size=n)
    ).astype(str),
    "heavy tails": lambda rng, n: rng.standard_cauchy(n),
    "dates": lambda rng, n: DAYS + rng.integers(3000, size=n) * DAY,
}


@pytest.mark.parametrize("name", WIDE_TABLES)
def test_few_ordinary_rows_are_out_of_scope_however_many_columns_matter(name):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({f"c{j}": WIDE_TABLES[name](rng, 5500) for j in range(60)})
    model = dn.PathNormRegressor(steps=5, **FAST).fit(X[:500], rng.random(500))
    scope = Scope.fit(model._model.encoding, model._read(X[:500]), importances=np.ones(60))
    assert scope.outside_rows(model._read(X[500:]))[0].mean() <= 0.02


def test_predictions_stop_only_at_a_declared_limit_or_where_labels_pile_up():
    X = np.random.default_rng(0).random((2000, 8))
    y, corners = X.sum(axis=1) - 4, np.full((2, 8), [[0.05], [0.95]])

    def ends(y, **options):
        return dn.PathNormRegressor(folds=2, width=16, **options).fit(X, y).predict(corners)

    assert ends(y) == pytest.approx([-3.6, 3.6], abs=0.4) and np.abs(y).max() < 3.1
    assert ends(y, y_range=(-2, 2)).tolist() == [-2, 2]
    low, high = ends(y.clip(-0.5))
    assert low >= -0.5 and high > 3.1


def test_tied_scores_survive_predicting_one_row_at_a_time():
    cells, truth = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0.0, 5, 3, 12]) - 1
    for seed in range(6):
        which = np.random.default_rng(seed).integers(0, 4, 400)
        model = dn.PathNormRegressor(holdout=0.3, **FAST).fit(cells[which], truth[which])
        low, high = np.vstack([model.predict_interval(cell[None], 0.9) for cell in cells]).T
        assert ((low <= truth) & (truth <= high)).all()


def test_sets_cover_a_rare_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 3))
    y = rng.random(30_000) < 1 / (1 + np.exp(4.5 - 1.5 * X[:, 0]))
    model = dn.PathNormClassifier(holdout=0.4, **FAST).fit(X[:10_000], y[:10_000])
    sets = model.predict_set(X[10_000:], 0.9)
    assert sets[y[10_000:], 1].mean() > 0.82 and sets[:, 1].mean() < 0.6 and sets.any(axis=1).all()


def test_a_class_weight_may_name_a_class_that_the_holdout_took():
    X, y = noisy(20)[0], np.array(["a", "b"] * 10)
    y[3] = "c"  # a row that this split holds out
    model = dn.PathNormClassifier(holdout=0.2, class_weight={"c": 5}, **FAST).fit(X, y)
    assert model.classes_.tolist() == ["a", "b"]


def test_explaining_takes_memory_for_its_result_and_one_batch():
    x = np.random.default_rng(0).normal(size=(100_000, 1))
    model = dn.PathNormRegressor(lam=1e-6, width=128, steps=30).fit(x[:500], np.sin(5 * x[:500, 0]))
    tracemalloc.start()
    model.explain(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.n_relus_ > 50 and peak < 50 * 2**20


def test_a_report_gives_each_notice_once_and_leaves_the_fit_as_it_was(tmp_path):
    X, y = noisy(200)
    X = pd.DataFrame(X).assign(id=np.arange(200))
    with warnings.catch_warnings(record=True, action="always") as heard:
        dn.evaluate(reported := dn.PathNormRegressor(holdout=0.2, **FAST), X, y)
    assert len(heard) == len({str(it.message) for it in heard}) > 0
    reported.save(tmp_path / "a")
    dn.PathNormRegressor(holdout=0.2, **FAST).fit(X, y).save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
