"""The estimators with default settings, beside other learners with theirs.

Every fit runs on one thread, and its processor time is measured.
"""

import time
from functools import cache, partial
from statistics import geometric_mean

import datasets
import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from datasets import CLASSIFIED, split
from harness import duration, markdown, medians, peak_memory, print_header
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.datasets import make_friedman1
from sklearn.inspection import permutation_importance
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, mean_squared_error
from threadpoolctl import threadpool_limits

from dagnorm import PathNormClassifier, PathNormRegressor
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.losses import SquaredError
from dagnorm.tabular.training.descent import batch_rows, descend
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

# The directions that someone who knows each subject would ask for.
MONOTONE = {
    "concrete": {"cement": 1, "age": 1, "water": -1},
    "Computers": {"speed": 1, "hd": 1, "ram": 1, "screen": 1, "trend": -1},
    "SaratogaHouses": {"livingArea": 1, "landValue": 1, "lotSize": 1, "bathrooms": 1},
    "Auto": {"weight": -1, "horsepower": -1, "displacement": -1, "year": 1},
    "txhousing": {"year": 1, "volume": 1},
    "credit_data": {"Seniority": 1, "Income": 1, "Assets": 1, "Amount": -1, "Debt": -1},
    "wa_churn": {"tenure": -1, "monthly_charges": 1},
}


def ours(name, X, **options):
    return (PathNormClassifier if name in CLASSIFIED else PathNormRegressor)(n_jobs=1, **options)


def catboost(name, X):
    categories = list(X.select_dtypes("category"))
    return (CatBoostClassifier if name in CLASSIFIED else CatBoostRegressor)(
        cat_features=categories, thread_count=1, verbose=0, allow_writing_files=False
    )


def lightgbm(name, X, **options):
    return (LGBMClassifier if name in CLASSIFIED else LGBMRegressor)(
        n_jobs=1, verbose=-1, **options
    )


def realmlp(name, X):
    from pytabkit import RealMLP_TD_Regressor

    return RealMLP_TD_Regressor(device="cpu", n_threads=1, random_state=0)


LEARNERS = {
    "ours": ours,
    "CatBoost": catboost,
    "LightGBM": lightgbm,
    "RealMLP": realmlp,
    "two_layer": partial(ours, architecture="two_layer"),
    "fully_connected": partial(ours, architecture="fully_connected"),
    "ours, monotone": lambda name, X: ours(name, X, monotonic_cst=MONOTONE[name]),
    "LightGBM, monotone": lambda name, X: lightgbm(
        name, X, monotone_constraints=[MONOTONE[name].get(column, 0) for column in X]
    ),
}


def prepared(learner, X, training):
    """No rival takes a date, CatBoost no missing category, and RealMLP no missing number."""
    if learner.startswith(("CatBoost", "LightGBM", "RealMLP")):
        X = X.assign(**{k: X[k].astype("int64") for k in X.select_dtypes("datetime")})
    if learner == "CatBoost":
        categories = X.select_dtypes("category")
        return X.assign(**{k: X[k].astype(object).fillna("").astype(str) for k in categories})
    return X.fillna(training.median(numeric_only=True)) if learner == "RealMLP" else X


@cache
def warm_up():
    """Compile the trainer, which happens once for each install."""
    X, y = make_friedman1(50)
    PathNormRegressor(lam=0.01).fit(X, y)
    PathNormRegressor(lam=0.01, monotonic_cst={0: 1}).fit(X, y)
    for classes in 2, 3:
        PathNormClassifier(lam=0.01).fit(X, y.round() % classes)


@cache
def one_fit(learner, name, seed, rows=None):
    """Return the test MSE or log loss, and the seconds of the fit."""
    warm_up()
    X, X_test, y, y_test = split(name, seed)
    X, y = X[:rows], y[:rows]
    model = LEARNERS[learner](name, X)
    X, X_test = (prepared(learner, rows, X) for rows in (X, X_test))
    with threadpool_limits(1):
        start = time.process_time()
        model.fit(X, y)
        seconds = time.process_time() - start
    if name in CLASSIFIED:
        return log_loss(y_test, model.predict_proba(X_test), labels=model.classes_), seconds
    return mean_squared_error(y_test, model.predict(X_test)), seconds


def trial(learner, name):
    """Return the mean loss and seconds: over five splits for a table of under 2,000 rows.

    The unseen tables are many, so each gets one split and at most 6,000 training rows.
    """
    if name in datasets.UNSEEN_REGRESSION + datasets.UNSEEN_CLASSIFICATION:
        return one_fit(learner, name, 0, rows=6000)
    splits = 5 if len(datasets.table(name)[0]) < 2000 else 1
    return np.mean([one_fit(learner, name, seed) for seed in range(splits)], axis=0)


def compare(names):
    """Print one table of results, and return each row's ratio of times."""
    loss = "log loss" if names[0] in CLASSIFIED else "MSE"
    print_header(
        "Table", "Rows × columns", f"Our {loss}", "Over CatBoost's", "Over LightGBM's", "Our fit",
        "Over CatBoost's",
    )  # fmt: skip
    ratios = []
    for name in names:
        own, cat, light = (trial(learner, name) for learner in ("ours", "CatBoost", "LightGBM"))
        ratios.append((own[0] / cat[0], own[0] / light[0], own[1] / cat[1]))
        *losses, times = (f"{ratio:.2f}" for ratio in ratios[-1])
        size = "{:,} × {}".format(*datasets.table(name)[0].shape)
        print(markdown(name, size, f"{own[0]:.3g}", *losses, duration(own[1]), times), flush=True)
    *losses, times = (f"{geometric_mean(column):.3f}" for column in zip(*ratios, strict=True))
    print(markdown("Geometric mean", "", "", *losses, "", times))
    return [row[-1] for row in ratios]


def against_catboost():
    times = compare(datasets.REGRESSION) + compare(datasets.CLASSIFICATION)
    print(f"\nOver all {len(times)} tables the ratio of times is {geometric_mean(times):.2f}.")


def more_tables():
    compare(datasets.MORE_REGRESSION)
    compare(datasets.MORE_CLASSIFICATION)


def unseen_tables():
    compare(datasets.UNSEEN_REGRESSION)
    compare(datasets.UNSEEN_CLASSIFICATION)


def where_depth_pays():
    learners = "ours", "two_layer", "fully_connected", "CatBoost", "LightGBM", "RealMLP"
    print_header("Test RMSE", *learners)
    for name in datasets.DEEP:
        trials = (trial(learner, name) for learner in learners)
        cells = (f"{error**0.5:.2f} in {duration(seconds)}" for error, seconds in trials)
        print(markdown(name, *cells), flush=True)


def kernel_rate():
    """Set the trainer's multiply-adds in a second beside those of a large matrix product."""
    X, _, y, _ = split("storms")
    values = (encoding := Encoding.fit(X)).read(X)
    x = encoding.refine(values, [24] * X.shape[1]).features(values, dtype=np.float32)
    targets, steps = ((y - y.mean()) / y.std()).to_numpy()[:, None], 1000
    problem = Problem(x, targets, np.ones(len(y)), SquaredError(), len(y), 3.0)
    square = np.ones((1000, 1000), np.float32)
    print_header("ReLUs in each block", "One step", "Share of the matrix product's rate")
    for widths in (64,), (64, 64), (64, 64, 64), (128, 128, 128):
        spec = NetworkSpec("densenet" if widths[1:] else "two_layer", x.d, widths)
        start = Weights(spec, np.random.default_rng(0).normal(0, 0.1, spec.size))
        with threadpool_limits(1):
            run, product = medians(
                partial(descend, start, problem, 1e-4, steps, 0),
                lambda: square @ square,
                repeats=3,
                clock=time.process_time,
            )
        # A weight between neurons is used three times for each row, and a feature's twice.
        between = (sum(widths) ** 2 - sum(w * w for w in widths)) / 2 + sum(widths)
        work = steps * batch_rows(len(y)) * (3 * between + 2 * x.index.shape[1] * sum(widths))
        share = work / run / (len(square) ** 3 / product)
        print(markdown(", ".join(map(str, widths)), f"{run / steps * 1e6:.0f} µs", f"{share:.0%}"))


def linear_signal():
    """``y = X w + noise``, all standard normal; and shops of ten rows, each with its own mean."""
    print_header("Table", "Ours", "The simple model")
    for rows, columns, draws in (400, 100, 5), (3000, 300, 1):
        errors = []
        for rng in map(np.random.default_rng, range(draws)):
            X = rng.normal(size=(rows + 5000, columns))
            y = X @ rng.normal(size=columns) + rng.normal(size=len(X))
            models = (model.fit(X[:rows], y[:rows]) for model in (PathNormRegressor(), RidgeCV()))
            errors.append([mean_squared_error(y[rows:], it.predict(X[rows:])) for it in models])
        own, ridge = np.mean(errors, axis=0)
        print(markdown(f"{rows:,} × {columns}, MSE", f"{own:.2f}", f"`RidgeCV`, {ridge:.2f}"))
    rng, shops = np.random.default_rng(0), np.repeat(np.arange(600), 10)
    truth, X = rng.normal(size=600), pd.DataFrame({"shop": [f"shop {i}" for i in shops]})
    y = truth[shops] + 0.3 * rng.normal(size=len(shops))
    guesses = PathNormRegressor().fit(X, y).predict(X[::10]), y.reshape(600, 10).mean(axis=1)
    own, means = (np.abs(guess - truth).mean() for guess in guesses)
    print(markdown("600 shops, mean error", f"{own:.3f}", f"each shop's mean, {means:.3f}"))


def monotone():
    print_header("Table", "Constrained columns", "Loss over LightGBM's", "Over our free model's")
    ratios = []
    for name, directions in MONOTONE.items():
        own = trial("ours, monotone", name)[0]
        ratios.append([own / trial(other, name)[0] for other in ("LightGBM, monotone", "ours")])
        print(markdown(name, str(len(directions)), *(f"{it:.2f}" for it in ratios[-1])), flush=True)
    means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print(markdown("Geometric mean", "", *means))


def importances():
    """Add a random category of 60 levels, and rank the columns in three ways."""
    print_header(
        "Table", "Top column", "Its rank by permutation", "The random one's rank", "By path mass"
    )
    for name in datasets.REGRESSION + datasets.CLASSIFICATION:
        X, X_test, y, y_test = split(name)
        rng = np.random.default_rng(0)
        X, X_test = (
            it.assign(random=pd.Categorical(rng.integers(60, size=len(it)))) for it in (X, X_test)
        )
        model, scoring = ours(name, X).fit(X, y), "neg_log_loss" if name in CLASSIFIED else "r2"
        shuffled = permutation_importance(
            model, X_test[:2000], y_test[:2000], scoring=scoring, n_repeats=3, random_state=0
        )
        by_effect, by_permutation, by_mass = (
            pd.Series(shares, X.columns).rank(ascending=False, method="max").astype(int)
            for shares in (
                model.feature_importances_,
                shuffled.importances_mean,
                model.path_shares_,
            )
        )
        top = by_effect.idxmin()
        random = (f"{ranks['random']} of {len(ranks)}" for ranks in (by_effect, by_mass))
        print(markdown(name, top, str(by_permutation[top]), *random), flush=True)


def scaling():
    warm_up()
    print_header("Friedman-1", "A default fit, processor time", "Peak extra memory", "Test R²")
    for rows, columns in (10**5, 10), (10**6, 10), (2000, 5000):
        X, y = make_friedman1(rows + 2000, columns, noise=1, random_state=0)
        model, start = PathNormRegressor(), time.process_time()
        memory = peak_memory(partial(model.fit, X[:rows], y[:rows]))
        cost = duration(time.process_time() - start), f"{memory / 2**20:,.0f} MiB"
        score = f"{model.score(X[rows:], y[rows:]):.3f}"
        print(markdown(f"{rows:,} × {columns:,}", *cost, score), flush=True)
