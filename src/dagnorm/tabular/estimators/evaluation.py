"""A fit's accuracy on its hold-out, beside that of a linear model and of a constant."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import recording_notices
from dagnorm._common.magnitude import Magnitude
from dagnorm.bounds.formula import finite
from dagnorm.tabular.estimators.base import PathNormEstimator
from dagnorm.tabular.estimators.model import ROUNDING, exposures
from dagnorm.tabular.estimators.outliers import outlier_notice
from dagnorm.tabular.losses import Task

_STRETCHES = 10
_TYPES = {"number": "numeric", "category": "categorical", "date": "date"}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A fitted estimator, and how it does on the hold-out, or on the training rows without one.

    Attributes:
        task: That of the model that was scored.
        X, y: The rows that were scored. A class is its position, or −1 if it was never seen.
        predictions: By ``"network"``, ``"linear"`` and ``"constant"``: one column of numbers, or
            each class's probability.
        losses: By the same keys, the weighted loss of each row, group or stretch of time.
        advice: A loss or a threshold that may suit the labels better, or nothing.
        outlier: What to say of a label that dominates the loss, or nothing.
        notices: Those that the fit gave.
    """

    estimator: PathNormEstimator
    task: Task
    training_rows: int
    holdout_rows: int
    X: pd.DataFrame
    y: Floats
    predictions: dict[str, Floats]
    losses: dict[str, Floats]
    advice: str
    outlier: str
    notices: list[str]

    @classmethod
    def fit(
        cls, estimator: PathNormEstimator, X: Any, y: Any, weights: Any, groups: Any, order: Any
    ) -> Self:
        """Fit the estimator in place, and score it beside the baselines."""
        with recording_notices() as notices:
            table, run = estimator._fit(X, y, weights, groups, order)
        outlier = outlier_notice(table, run.model.task, y)
        from dagnorm.tabular.estimators.baselines import baselines  # loads Numba

        scored, task = run.held if run.held.any() else ~run.held, run.model.task
        new, weights = run.rows(scored), table.weights * ~run.held
        outputs = {
            "network": run.model.outputs(new),
            **baselines(task, run.plain, run.values, run.y, weights, new),
        }
        y, exposure = run.y[scored], exposures(run.plain, new)
        targets = task.targets(y, exposure)
        # All three predictors were fitted under the weights, so they are compared under them too.
        counts = task.row_weights(run.y, table.weights, table.exposure)[scored]
        # Rows of one group, or near each other in an order, tend to err together.
        if table.groups is not None:
            clusters = table.groups.codes[scored]
        elif table.order is not None:
            clusters = np.argsort(np.argsort(table.order[scored])) * _STRETCHES // len(y)
        else:
            clusters = np.arange(len(y))
        losses = {
            name: pd.Series(task.losses(found, targets) * counts).groupby(clusters).sum().to_numpy()
            for name, found in outputs.items()
        }
        return cls(
            estimator=estimator,
            task=task,
            training_rows=int(np.count_nonzero(weights)),
            holdout_rows=int(run.held.sum()),
            X=table.frame[scored],
            y=y,
            predictions={k: task.predictions(it, exposure[:, None]) for k, it in outputs.items()},
            losses=losses,
            advice=task.advice(run.y[weights > 0]),
            outlier=outlier,
            notices=notices,
        )

    def lead_over(self, baseline: str) -> int:
        """Return 1 if the model's loss is clearly below a baseline's, −1 if above, and else 0.

        That takes a paired t-test at the 5% level, and a difference of 1% of the loss.
        """
        gains = self.losses[baseline] - self.losses["network"]
        if len(gains) < 2 or abs(gains.sum()) <= 0.01 * self.losses[baseline].sum():
            return 0
        needed = stdtrit(len(gains) - 1, 0.975) * gains.std(ddof=1) / np.sqrt(len(gains))
        return int(np.sign(gains.mean())) * bool(abs(gains.mean()) > needed)

    @cached_property
    def scores(self) -> dict[str, SimpleNamespace]:
        """The task's scores for each predictor, such as ``mae`` or ``auc``. Rows count once."""
        return {
            name: SimpleNamespace(**self.task.scores(predictions, self.y))
            for name, predictions in self.predictions.items()
        }

    @cached_property
    def features(self) -> list[dict[str, Any]]:
        """The columns, from the largest effect down."""
        estimator, importances = self.estimator, self.estimator.feature_importances_
        features = [
            {
                "name": name,
                "type": _TYPES[kind],
                "importance": float(importances[j]),
                "path_share": float(estimator.path_shares_[j]),
                "lipschitz_bound": finite(float(estimator.lipschitz_bounds_[j])),
            }
            for j, (name, kind) in enumerate(estimator.column_kinds_.items())
        ]
        return sorted(features, key=lambda feature: -feature["importance"])

    @cached_property
    def network(self) -> dict[str, Any]:
        estimator, weights = self.estimator, self.estimator._model.network
        return {
            "architecture": weights.spec.architecture,
            "monotone": {str(name): sign for name, sign in estimator.monotone_.items()},
            "lam": estimator.lam_,
            "base": estimator.base,
            "relus": estimator.n_relus_,
            "weights": int(np.count_nonzero(weights.flat)),
            "bits": None if estimator.code_ is None else len(estimator.code_),
            "weighted_path_norm": Magnitude(weights.norm(estimator.base) * ROUNDING),
            "lambda_path": estimator.lambda_path_,
        }

    def to_json(self) -> dict[str, Any]:
        """Return plain values that strict JSON can hold."""
        score = self.scores["network"] if self.holdout_rows else None
        network = {
            name: value.to_json() if hasattr(value, "to_json") else value
            for name, value in self.network.items()
        }
        return {
            "target": self.estimator.target_name_,
            "task": self.estimator.certificate_.task,
            "loss": self.task.name,
            "classes": self.task.class_texts or None,
            "training_rows": self.training_rows,
            "holdout_rows": self.holdout_rows,
            "holdout_r2": getattr(score, "r2", None),
            "holdout_accuracy": getattr(score, "accuracy", None),
            "scores": {name: vars(score) for name, score in self.scores.items()},
            **network,
            "features": self.features,
            "certificate": self.estimator.certificate_.to_json(),
        }
