"""The estimators with default settings, beside CatBoost with its own."""

import time
from functools import cache, partial
from statistics import geometric_mean, median
from timeit import timeit

import datasets
import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from datasets import split
from harness import duration, markdown, peak_memory, print_header
from sklearn.datasets import make_friedman1
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss, mean_squared_error

from dagnorm import PathNormClassifier, PathNormRegressor

CLASSIFIED = datasets.CLASSIFICATION + datasets.MORE_CLASSIFICATION


def ours(name, *arguments):
    return (PathNormClassifier if name in CLASSIFIED else PathNormRegressor)(*arguments)


def for_catboost(X):
    """It takes neither a missing category nor a date."""
    text = {k: X[k].astype(object).fillna("").astype(str) for k in X.select_dtypes("category")}
    return X.assign(**text, **{k: X[k].astype("int64") for k in X.select_dtypes("datetime")})


@cache
def warm_up():
    """Compile the trainer, which happens once for each install."""
    PathNormRegressor(lam=0.01).fit(*make_friedman1(50))


def trial(name, model, prepare=lambda X: X):
    """Return the test MSE or log loss, and the seconds of the fit. A short one is repeated."""
    X, X_test, y, y_test = split(name)
    X, X_test, times = prepare(X), prepare(X_test), []
    while sum(times) < 4:
        times.append(timeit(lambda: model.fit(X, y), number=1))
    seconds = median(times)
    if name in CLASSIFIED:
        return log_loss(y_test, model.predict_proba(X_test)), seconds
    return mean_squared_error(y_test, model.predict(X_test)), seconds


def compare(names):
    """Print one table of results, and return each row's ratio of times."""
    warm_up()
    score, ratios = "log loss" if names[0] in CLASSIFIED else "R²", []
    print_header(
        "Table", "Training rows", f"CatBoost's {score}", "Ours", "Ratio of errors",
        "CatBoost's fit", "Ours", "Ratio of times", "ReLUs",
    )  # fmt: skip
    for name in names:
        X, _, _, y_test = split(name)
        rival = (CatBoostClassifier if name in CLASSIFIED else CatBoostRegressor)(
            cat_features=list(X.select_dtypes("category")), verbose=0, allow_writing_files=False
        )
        errors, times = zip(
            trial(name, rival, for_catboost), trial(name, model := ours(name)), strict=True
        )
        shown = errors if name in CLASSIFIED else [1 - error / np.var(y_test) for error in errors]
        ratios.append((errors[1] / errors[0], times[1] / times[0]))
        cells = *(f"{it:.3f}" for it in shown), f"{ratios[-1][0]:.2f}", *map(duration, times)
        size = f"{len(X):,} × {X.shape[1]}"
        print(markdown(name, size, *cells, f"{ratios[-1][1]:.2f}", str(model.n_relus_)), flush=True)
    error, seconds = map(geometric_mean, zip(*ratios, strict=True))
    print(markdown("Geometric mean", "", "", "", f"{error:.3f}", "", "", f"{seconds:.2f}", ""))
    return [seconds for _, seconds in ratios]


def against_catboost():
    times = compare(datasets.REGRESSION) + compare(datasets.CLASSIFICATION)
    print(f"\nOver all {len(times)} tables the ratio of times is {geometric_mean(times):.2f}.")


def more_tables():
    compare(datasets.MORE_REGRESSION)
    compare(datasets.MORE_CLASSIFICATION)


def architectures():
    warm_up()
    kinds = "two_layer", "resnet", "densenet", "fully_connected"
    print_header("Table", *kinds)
    for name in datasets.REGRESSION:
        variance = np.var(split(name)[3])
        trials = (trial(name, ours(name, kind)) for kind in kinds)
        cells = (f"{1 - error / variance:.3f} in {duration(seconds)}" for error, seconds in trials)
        print(markdown(name, *cells), flush=True)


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
        model, scoring = ours(name).fit(X, y), "neg_log_loss" if name in CLASSIFIED else "r2"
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
    print_header("Friedman-1", "A default fit", "Peak extra memory", "Test R²")
    for rows, columns in (10**5, 10), (10**6, 10), (2000, 5000):
        X, y = make_friedman1(rows + 2000, columns, noise=1, random_state=0)
        model, start = PathNormRegressor(), time.perf_counter()
        memory = peak_memory(partial(model.fit, X[:rows], y[:rows]))
        cost = duration(time.perf_counter() - start), f"{memory / 2**20:,.0f} MiB"
        score = f"{model.score(X[rows:], y[rows:]):.3f}"
        print(markdown(f"{rows:,} × {columns:,}", *cost, score), flush=True)
