"""The scikit-learn classifier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

from dagnorm.arrays import Floats
from dagnorm.estimators.base import PathNormEstimator
from dagnorm.estimators.labels import ClassLabels
from dagnorm.ranges import Range


class PathNormClassifier(ClassifierMixin, PathNormEstimator):
    """A ReLU network that minimises the log loss plus ``λ P/√n``, with a certificate.

    It takes two or more classes, with labels of any type. Its arguments and attributes are those
    of `PathNormRegressor` that do not concern the labels' range. ``lipschitz_bounds_`` bounds the
    change in any one class's probability.

    Args:
        class_weight: A dict of weights by class, or ``"balanced"`` to give all the same in total.

    Attributes:
        classes_: The classes, in the order of the columns of `predict_proba` and `predict_set`.
    """

    def __init__(
        self,
        architecture: str = "two_layer",
        *,
        lam: float | str = "auto",
        select: str = "accuracy",
        base: float = 3,
        width: int = 64,
        depth: int = 2,
        folds: int = 5,
        steps: int | None = None,
        holdout: float = 0.0,
        x_range: Range | Mapping[Any, Range] | None = None,
        categories: Mapping[Any, Sequence[Any]] | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        delta: float = 0.05,
        device: Any = "cpu",
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.architecture = architecture
        self.lam = lam
        self.select = select
        self.base = base
        self.width = width
        self.depth = depth
        self.folds = folds
        self.steps = steps
        self.holdout = holdout
        self.x_range = x_range
        self.categories = categories
        self.class_weight = class_weight
        self.delta = delta
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state

    @property
    def classes_(self) -> NDArray[Any]:
        return self._labels.classes

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the likeliest class of each row. A DataFrame's columns are matched by name."""
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def predict_proba(self, X: Any) -> Floats:
        """Return the probabilities, as (rows, classes)."""
        return self._model.predict(self._read(X, predicting=True))

    def predict_set(self, X: Any, coverage: float = 0.9) -> NDArray[np.bool_]:
        """Mark, as (rows, classes), sets that hold a new label with probability ``coverage``.

        They need ``holdout`` or `calibrate`.
        """
        probabilities = self.predict_proba(X)
        return self._calibration().sets(probabilities, coverage)

    def explain(self, X: Any, label: Any = None) -> pd.DataFrame:
        """Split a probability into a ``baseline`` and a part for each column, which add up to it.

        It is that of the class ``label``, or by default of each row's predicted class. The
        baseline is that class's probability at the mean of the training rows' features.
        """
        if label is None:
            return self._explain(X, lambda probabilities: probabilities.argmax(axis=1))
        position = self._labels.position(label, "label")
        return self._explain(X, lambda probabilities: np.full(len(probabilities), position))

    @property
    def _labels(self) -> ClassLabels:
        labels = self._model.labels
        assert isinstance(labels, ClassLabels)
        return labels

    def _fit_labels(
        self, y: Any, rows: int, training: NDArray[np.intp], encoding: NDArray[np.intp]
    ) -> tuple[ClassLabels, Floats]:
        labels = ClassLabels.fit(y, rows, training)
        return labels, labels.read(y, rows)
