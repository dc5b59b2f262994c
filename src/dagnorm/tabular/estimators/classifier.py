"""The scikit-learn classifier."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from dagnorm._common.arrays import Floats
from dagnorm.tabular.estimators.base import PathNormEstimator
from dagnorm.tabular.targets import ManyClasses, Target
from dagnorm.tabular.targets.base import Labels
from dagnorm.tabular.targets.classes import ClassWeight


@dataclass(eq=False, repr=False, kw_only=True)
class PathNormClassifier(ClassifierMixin, PathNormEstimator):
    """A small ReLU network that predicts a class, with a certificate and prediction sets.

    It takes two or more classes, with labels of any type, and trains on the log loss. Its other
    arguments and attributes are those of `PathNormRegressor` that do not concern the loss or the
    labels' range. ``lipschitz_bounds_`` bounds the change in any one class's probability.
    ``monotonic_cst`` and ``monotone_`` are for two classes, and about the second's probability.

    Args:
        threshold: For two classes, the probability above which the rarer one is predicted. By
            default the likelier class is. The certificate is about the predictions that result.
        class_weight: A dict of weights by class, or ``"balanced"`` to give all the same in total.

    Attributes:
        classes_: The classes, in the order of the columns of `predict_proba` and `predict_set`.
        rarer_class_: Of two classes, the one with fewer training rows, which ``threshold`` is for.
            Else None.
    """

    threshold: float | None = None
    class_weight: ClassWeight = None

    @property
    def classes_(self) -> Labels:
        return self._classes_target.classes

    @property
    def _classes_target(self) -> ManyClasses:
        target = self._model.target
        assert isinstance(target, ManyClasses)
        return target

    def predict(self, X: Any) -> Labels:
        """Return a class for each row. A DataFrame or a record is matched by name."""
        return self._classes_target.predicted_labels(self.predict_proba(X))

    def predict_proba(self, X: Any) -> Floats:
        """Return the probabilities, as (rows, classes)."""
        return self._answer(X).predictions

    def predict_set(self, X: Any, coverage: float = 0.9) -> NDArray[np.bool_]:
        """Mark, as (rows, classes), sets that hold a new label with probability ``coverage``.

        That holds within each class, except that the classes which can expect fewer than 10
        calibration rows are covered only as one group. A set always has the predicted class. Sets
        need ``holdout`` or `calibrate`.
        """
        return self._answer(X, coverage=coverage).covered

    def explain(self, X: Any, label: Any = None) -> pd.DataFrame:
        """Split a probability into a ``baseline`` and a part for each column, which add up to it.

        It is that of the class ``label``, or by default of each row's predicted class. The
        baseline is that class's probability at the mean of the training rows' features.
        """
        return self._explain(X, label)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. The labels are read as `fit` reads them."""
        predicted = self._model.target.encode(self.predict(X))
        labels = self._read_labels(y, len(predicted))
        return float(accuracy_score(labels, predicted, sample_weight=sample_weight))

    def _checked_target(self) -> Target:
        return ManyClasses(class_weight=self.class_weight).with_threshold(self.threshold)
