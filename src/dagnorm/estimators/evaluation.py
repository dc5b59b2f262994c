"""A fit's accuracy on its hold-out, beside that of a linear model and of a constant."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from dagnorm.arrays import Floats
from dagnorm.bounds.formula import finite
from dagnorm.errors import DagnormWarning
from dagnorm.estimators.base import PathNormEstimator
from dagnorm.estimators.baselines import baselines
from dagnorm.estimators.labels import class_texts, read_weights
from dagnorm.estimators.model import ROUNDING
from dagnorm.magnitude import Magnitude
from dagnorm.tables.frames import as_frame

_TYPES = {"number": "numeric", "category": "categorical", "date": "date"}
_LEAST_PROBABILITY = 1e-15


@dataclass(frozen=True)
class NumberScore:
    """There is no R² where all labels are equal."""

    r2: float | None
    rmse: float
    mae: float

    @classmethod
    def of(cls, predictions: Floats, y: Floats) -> NumberScore:
        unit = float(np.abs([predictions[:, 0], y]).max()) or 1.0  # so that no square overflows
        errors = predictions[:, 0] / unit - y / unit
        mse, variance = float(np.mean(errors**2)), float(np.var(y / unit) * (y.min() < y.max()))
        r2 = 1 - mse / variance if variance else None
        return cls(r2, unit * math.sqrt(mse), unit * float(np.abs(errors).mean()))


@dataclass(frozen=True)
class ClassScore:
    """A label that training never saw is an error. Only two classes, both present, have an AUC."""

    accuracy: float
    log_loss: float
    auc: float | None

    @classmethod
    def of(cls, probabilities: Floats, y: Floats) -> ClassScore:
        own = np.where(y < 0, 0, probabilities[np.arange(len(y)), y.astype(np.intp)])
        auc, second = None, int((y == 1).sum())
        if probabilities.shape[1] == 2 and 0 < second < len(y):
            ranks = pd.Series(probabilities[:, 1]).rank().to_numpy()[y == 1]
            auc = float(ranks.mean() - (second + 1) / 2) / (len(y) - second)
        accuracy = float(np.mean(probabilities.argmax(axis=1) == y))
        return cls(accuracy, float(-np.log(own.clip(_LEAST_PROBABILITY)).mean()), auc)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A fitted estimator, and how it does on the hold-out, or on the training rows without one.

    Attributes:
        X, y: The rows that were scored. A class is its position, or −1 if it was never seen.
        predictions: By ``"network"``, ``"linear"`` and ``"constant"``: one column of numbers, or
            each class's probability.
    """

    estimator: PathNormEstimator
    training_rows: int
    holdout_rows: int
    X: pd.DataFrame
    y: Floats
    predictions: dict[str, Floats]

    @classmethod
    def of(
        cls,
        estimator: PathNormEstimator,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        conditions: Sequence[str] = (),
    ) -> Self:
        """Score an estimator just fitted on this table, and add conditions to its certificate."""
        frame, held, model = as_frame(X), estimator._held, estimator._model
        scored, weights = held if held.any() else ~held, read_weights(sample_weight, len(frame))
        with warnings.catch_warnings(action="ignore", category=DagnormWarning):  # given in the fit
            y, new = model.labels.read(y, len(frame)), frame[scored]
            trained = ~held & (weights > 0)
            predictions = {
                "network": model.predict(estimator._read(new)),
                **baselines(model.labels, frame[trained], y[trained], weights[trained], new),
            }
        known = estimator.certificate_
        certificate = replace(known, conditions=(*known.conditions, *conditions))
        estimator._adopt(replace(estimator._fitted, certificate=certificate))
        return cls(estimator, int(trained.sum()), int(held.sum()), new, y[scored], predictions)

    @cached_property
    def classes(self) -> list[str]:
        """The classes as text. A regressor has none."""
        return class_texts(self.estimator)

    @cached_property
    def scores(self) -> dict[str, Any]:
        """A `NumberScore` or `ClassScore` for each predictor. Each row counts once."""
        score = ClassScore if self.classes else NumberScore
        return {name: score.of(found, self.y) for name, found in self.predictions.items()}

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
            "classes": self.classes or None,
            "training_rows": self.training_rows,
            "holdout_rows": self.holdout_rows,
            "holdout_r2": getattr(score, "r2", None),
            "holdout_accuracy": getattr(score, "accuracy", None),
            "scores": {name: asdict(score) for name, score in self.scores.items()},
            **network,
            "features": self.features,
            "certificate": self.estimator.certificate_.to_json(),
        }
