"""A fit's accuracy on its hold-out, beside that of a linear model and of a constant."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pandas as pd

from dagnorm.arrays import Floats
from dagnorm.bounds.formula import finite
from dagnorm.errors import holding_notices, notify
from dagnorm.estimators.base import PathNormEstimator
from dagnorm.estimators.model import ROUNDING
from dagnorm.magnitude import Magnitude
from dagnorm.tasks import Task

_TYPES = {"number": "numeric", "category": "categorical", "date": "date"}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A fitted estimator, and how it does on the hold-out, or on the training rows without one.

    Attributes:
        task: That of the model that was scored.
        X, y: The rows that were scored. A class is its position, or −1 if it was never seen.
        predictions: By ``"network"``, ``"linear"`` and ``"constant"``: one column of numbers, or
            each class's probability.
        advice: A loss or a threshold that may suit the labels better, or nothing.
        notices: Those that the fit gave.
    """

    estimator: PathNormEstimator
    task: Task
    training_rows: int
    holdout_rows: int
    X: pd.DataFrame
    y: Floats
    predictions: dict[str, Floats]
    advice: str
    notices: list[str]

    @classmethod
    def fit(
        cls, estimator: PathNormEstimator, X: Any, y: Any, weights: Any, groups: Any, order: Any
    ) -> Self:
        """Fit the estimator in place, and score it beside the baselines."""
        try:
            with holding_notices() as notices:
                table, run = estimator._fit(X, y, weights, groups, order)
        finally:
            for notice in notices:
                notify(notice)
        from dagnorm.estimators.baselines import baselines  # loads Numba

        scored, task = run.held if run.held.any() else ~run.held, run.model.task
        new, weights = run.rows(scored), table.weights * ~run.held
        predictions = {
            "network": run.model.predict(new),
            **baselines(task, run.plain, run.values, run.y, weights, new),
        }
        counts = int(np.count_nonzero(weights)), int(run.held.sum())
        rows, advice = (table.frame[scored], run.y[scored]), task.advice(run.y[weights > 0])
        return cls(estimator, task, *counts, *rows, predictions, advice, notices)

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
            "architecture": estimator.architecture,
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
