"""What each heuristic of the search gains: the test loss without it, over the loss with it.

A single run says little, because its loss changes with the seed and even with the processor.
"""

from dataclasses import replace
from statistics import geometric_mean
from unittest.mock import patch

import datasets
from harness import markdown, print_header
from sklearn.metrics import log_loss, mean_squared_error

from dagnorm import PathNormClassifier, PathNormRegressor
from dagnorm.tabular.training import candidates, search, validation

TABLES = ("concrete", "Boston", "meats", "friedman1", "friedman3", "breast_cancer")
SEEDS = range(3)


def without_option(**changes):
    """Change an option in every run of the search."""
    descend = validation.descend

    def changed(*arguments, options, **others):
        return descend(*arguments, options=replace(options, **changes), **others)

    return patch.object(validation, "descend", changed)


ABLATIONS = {
    "Dropout": without_option(dropout=0),
    "Weight decay": without_option(weight_decay=0),
    "Prices of columns and ramps": without_option(prices=None),
    "Cheap biases": without_option(bias_price=1),
    "Cheap weights to the outputs": without_option(output_penalty_factor=1),
    "Centred features": without_option(centre=None),
    "A learning rate for each feature": without_option(rate_factors=None),
    "Shortcuts for a dense linear signal": patch.object(search, "_MANY_FEATURES", 10**9),
    "Training a deep network longer": patch.object(candidates, "train_longer", lambda _: None),
    "Long runs on small, noise-free tables": patch.object(
        search._CandidateSearch, "_is_small_and_nearly_noise_free", lambda _: False
    ),
}


def loss_of_one_fit(name, seed):
    X_train, X_test, y_train, y_test = datasets.split(name, seed)
    if name in datasets.CLASSIFICATION:
        model = PathNormClassifier(random_state=seed, n_jobs=1).fit(X_train, y_train)
        return log_loss(y_test, model.predict_proba(X_test))
    model = PathNormRegressor(random_state=seed, n_jobs=1).fit(X_train, y_train)
    return mean_squared_error(y_test, model.predict(X_test))


def losses():
    return {name: geometric_mean(loss_of_one_fit(name, seed) for seed in SEEDS) for name in TABLES}


def each_heuristic():
    print_header("Without", "Loss over the default's", "Lowest", "Highest")
    default = losses()
    for heuristic, switched_off in ABLATIONS.items():
        with switched_off:
            ratios = {name: loss / default[name] for name, loss in losses().items()}
        ends = [min(ratios, key=ratios.get), max(ratios, key=ratios.get)]
        cells = [f"{ratios[name]:.2f}, {name}" for name in ends]
        print(markdown(heuristic, f"{geometric_mean(ratios.values()):.2f}", *cells), flush=True)
