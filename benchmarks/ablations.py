"""What each part of the search gains: the test loss and the time without it, over those with it.

A part stays if it lowers the mean loss by 1%, or some table's by 10%, or saves time at no loss.
"""

import time
from contextlib import ExitStack
from dataclasses import replace
from statistics import geometric_mean
from unittest.mock import patch

import datasets
from harness import markdown, print_header
from sklearn.metrics import log_loss, mean_squared_error

from dagnorm import PathNormClassifier, PathNormRegressor
from dagnorm.tabular.training import descent, search, validation

SEEDS = range(2)
ROWS, ROWS_OF_DEEP_TABLES = 2000, 6000
Search = search._CandidateSearch


def without_option(**changes):
    """Change an option in every run of the search."""

    def changed(*arguments, options, **others):
        return descent.descend(*arguments, options=replace(options, **changes), **others)

    return [(validation, "descend", changed), (search, "descend", changed)]


def without_linear_start(smooth, linear, early_findings=search._early_findings):
    return early_findings(smooth, linear)._replace(linear=None)


# For each part, the attributes to replace, as (owner, name, value).
ABLATIONS = {
    "Items": [(search, "find_items", lambda *_: [])],
    "Starting from the linear model": [(search, "_early_findings", without_linear_start)],
    "The sharp candidate": [(Search, "_try_sharp", lambda self, *_, **__: self.results[0])],
    "The deep candidate": [(Search, "_add_deep", lambda *_: None)],
    "Training it longer": [(Search, "_is_worth_training_longer", lambda *_: False)],
    "The sharp and long candidate": [(Search, "_is_small_and_nearly_noise_free", lambda _: False)],
    "Cheap weights to the outputs": without_option(output_penalty_factor=1),
    "Weight decay": without_option(weight_decay=0),
    "Halving the steps on noisy tables": [(search, "_MUCH_NOISE", float("inf"))],
    "Dropout": without_option(dropout=0),
    "Prices of columns and ramps": without_option(prices=None),
    "Centred features": without_option(centre=None),
    "A learning rate for each feature": without_option(rate_factors=None),
    "Guiding new ReLUs by the residuals": [
        (descent, "_feature_scores", lambda _, problem, *__: 1.0 * (problem.x.ramp_counts == 0))
    ],
    "The last training, on all rows": [
        (Search, "_train_on_all_rows", lambda _, context, result: result.members)
    ],
}


def one_fit(name, seed):
    """Return the test loss and the processor time."""
    X, X_test, y, y_test = datasets.split(name, seed)
    rows = ROWS_OF_DEEP_TABLES if name in datasets.DEEP else ROWS
    is_classified = name in datasets.CLASSIFIED
    model = (PathNormClassifier if is_classified else PathNormRegressor)(
        random_state=seed, n_jobs=1
    )
    start = time.process_time()
    model.fit(X[:rows], y[:rows])
    seconds = time.process_time() - start
    if is_classified:
        return log_loss(y_test, model.predict_proba(X_test), labels=model.classes_), seconds
    return mean_squared_error(y_test, model.predict(X_test)), seconds


def measure(part=None):
    """Return the losses and the times by table, without this part."""
    losses, times = {}, {}
    with ExitStack() as stack:
        for replacement in ABLATIONS.get(part, []):
            stack.enter_context(patch.object(*replacement))
        for name in datasets.TUNED:
            fits = [one_fit(name, seed) for seed in SEEDS]
            losses[name], times[name] = map(geometric_mean, zip(*fits, strict=True))
    return losses, times


def each_heuristic():
    one_fit("OJ", 0)  # loads the trainer
    print_header("Without", "Loss", "Highest", "Time")
    usual_losses, usual_times = measure()
    for part in ABLATIONS:
        losses, times = measure(part)
        ratios = {name: loss / usual_losses[name] for name, loss in losses.items()}
        worst = max(ratios, key=ratios.get)
        loss_ratio = geometric_mean(ratios.values())
        time_ratio = geometric_mean(times.values()) / geometric_mean(usual_times.values())
        cells = f"{loss_ratio:.3f}", f"{ratios[worst]:.2f}, {worst}", f"{time_ratio:.2f}"
        print(markdown(part, *cells), flush=True)
