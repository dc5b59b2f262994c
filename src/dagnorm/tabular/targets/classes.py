"""Targets that are classes: two of them share one logit, and more have a logit each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, holding_notices, notify
from dagnorm._common.wording import argument, quote_list
from dagnorm.io.tables.categories import factorize_spellings, spelling
from dagnorm.io.tables.frames import as_array, as_vector, read_vector
from dagnorm.io.tables.schema import Field
from dagnorm.tabular.losses import Logistic, Loss, Softmax
from dagnorm.tabular.targets.base import Labels, RowMatrix, Scores, Target

ClassWeight = Mapping[Any, float] | str | None

MOST_CLASSES = 1000
UNSEEN_CLASS = 2.0
"""The conformal score of a label that is none of the model's classes, so that no set holds it."""
_ROUNDING = 1e-12  # of a probability, between a row alone and in a batch
_LEAST_PROBABILITY = 1e-15
_GRADIENT_POINTS = (np.arange(8) + 0.5) / 8  # the midpoint rule, for a mean along a line


@dataclass(frozen=True, eq=False)
class ManyClasses(Target):
    """The ``classes``, in order, and each one's share of the training rows."""

    name = "softmax"
    kind = "classification"
    classes: Labels = field(default_factory=lambda: np.zeros(0))
    shares: Floats = field(default_factory=lambda: np.zeros(0))
    threshold: float | None = None
    class_weight: ClassWeight = None

    def with_threshold(self, threshold: float | None) -> Self:
        """Return the target with this threshold, after checking it."""
        if threshold is None:
            return replace(self, threshold=None)
        if not (isinstance(threshold, Real) and 0 < float(threshold) < 1):
            raise DagnormError(
                f"{argument('threshold')} is a probability strictly between 0 and 1, not "
                f"{threshold!r}. Try the rarer class's share of the rows."
            )
        if len(self.classes) > 2:
            raise DagnormError(
                f"{argument('threshold')} is for two classes, and y has {len(self.classes):,}. "
                "Leave it out, or fit one class against the rest."
            )
        return replace(self, threshold=float(threshold))

    def read(self, y: ArrayLike, rows: int, expected: Field | None = None) -> tuple[Labels, Field]:
        series = as_vector(y, "y", rows)
        # A list or an array keeps its own dtype, which a Series of text would lose.
        labels = as_array(y if isinstance(y, list | tuple | np.ndarray) else series).reshape(-1)
        are_floats = labels.dtype.kind == "f"
        with holding_notices():  # `encode` gives them
            missing = self._as_text(series).isna()
        if are_floats:
            missing = missing | np.isinf(labels)
        if missing.any():
            raise DagnormError(
                f"y has no class in {missing.sum():,} of its rows, where it is blank, NaN or "
                "infinite. Drop those rows, or give them a class of their own."
            )
        known_as_classes = series.dtype == "category" or len(self.classes) > 0
        if are_floats and not known_as_classes and np.mod(labels, 1).any():
            raise DagnormError(
                "Unknown label type: y holds continuous numbers, not classes. Fit a regressor, or "
                'make them classes with .astype("category").'
            )
        if isinstance(self.class_weight, Mapping):  # checked on all rows, held out or not
            for label in self.class_weight:
                ManyClasses(pd.unique(labels)).position(label, "class_weight")
        return labels, Field("y", "category")

    def fit(self, labels: Labels, weights: Floats, exposure: Floats) -> ManyClasses:
        try:
            classes = np.unique(pd.unique(labels)).astype(labels.dtype)
        except TypeError:  # labels that cannot be compared
            classes = pd.unique(labels)
            classes = classes[np.argsort([repr(label) for label in classes])]
        if len(classes) < 2:
            raise DagnormError(
                f"y has one class, {quote_list(list(classes))}. Give rows of two or more."
            )
        if len(classes) > MOST_CLASSES:
            raise DagnormError(
                f"y has {len(classes):,} classes, past the limit of {MOST_CLASSES:,}. Merge rare "
                "ones, or fit a regressor if they are numbers."
            )
        if len(set(map(spelling, classes))) < len(classes):
            raise DagnormError(
                "y has two classes that read the same, as 1 and '1' do. Make them one."
            )
        shares = np.bincount(ManyClasses(classes).encode(labels).astype(np.intp)) / len(labels)
        if ManyClasses(classes).class_texts == self.class_texts:
            shares = self.shares  # a second fit on more rows must keep the class that was scored
        kind = TwoClasses if len(classes) == 2 else ManyClasses
        return kind(classes, shares, class_weight=self.class_weight).with_threshold(self.threshold)

    def encode(self, labels: Labels) -> Floats:
        given = pd.Series(labels)
        positions = self._positions(given)
        if unseen := given[positions < 0].unique().tolist():
            notify(
                f"y has classes that the model never saw, which count as errors: "
                f"{quote_list(unseen)}."
            )
        return positions

    def position(self, label: object, named_by: str) -> int:
        """Return a class's position. If it is none, blame the argument ``named_by``."""
        (position,) = self._positions(pd.Series([label]))
        if position < 0:
            raise DagnormError(
                f"{argument(named_by)} names {label!r}. Give one of "
                f"{quote_list(list(self.classes))}."
            )
        return int(position)

    def _as_text(self, labels: pd.Series) -> pd.Categorical:
        """Return the labels as text, spelled as the classes are where they mean one."""
        known = tuple(map(spelling, pd.Series(self.classes)))
        return read_vector(labels, "y", Field("y", "category", levels=known), labels=True)[0]

    def _positions(self, labels: pd.Series) -> Floats:
        known = {spelling(label): k for k, label in enumerate(pd.Series(self.classes))}
        codes, spellings = factorize_spellings(pd.Series(self._as_text(labels)))
        return np.array([known.get(label, -1) for label in spellings], float)[codes]

    def loss_targets(self, y: Floats, exposure: Floats) -> Floats:
        with_logit = np.arange(len(self.classes))[-self.outputs :]  # of two, only the second
        return (y[:, None] == with_logit).astype(np.float64)

    def row_weights(self, y: Floats, weights: Floats, exposure: Floats) -> Floats:
        given, positions = self.class_weight, y.astype(np.intp)
        factors = np.ones(len(self.classes) + 1)  # the last is for classes that were held out whole
        if isinstance(given, Mapping):
            for label, factor in given.items():
                if not (isinstance(factor, Real) and 0 <= float(factor) < math.inf):
                    raise DagnormError(
                        f"class_weight[{label!r}] must be a finite number, at least 0."
                    )
                factors[int(self._positions(pd.Series([label]))[0])] = factor
        elif isinstance(given, str) and given == "balanced":
            factors[:-1] = 1 / np.bincount(positions[y >= 0], weights[y >= 0])
        elif given is not None:
            raise DagnormError(
                f"class_weight must be None, 'balanced' or a dict by class, not {given!r}."
            )
        if not factors[positions].any():
            raise DagnormError(
                "class_weight is zero for every class. Give one a weight above zero."
            )
        return weights * factors[positions]

    @property
    def class_texts(self) -> list[str]:
        return [str(spelling(label)) for label in self.classes]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def loss(self) -> Loss:
        return Softmax()

    def predictions(self, outputs: RowMatrix, exposure: RowMatrix = 1.0) -> RowMatrix:
        odds = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    @property
    def link_slope(self) -> float:
        return 0.25  # the greatest value of p (1 − p)

    def predicted(self, probabilities: RowMatrix) -> RowMatrix:
        """Return the position of each row's predicted class, as one column."""
        return probabilities.argmax(axis=1, keepdims=True)

    def predicted_labels(self, predictions: Floats) -> Labels:
        return self.classes[self.predicted(predictions)[:, 0]]

    def explained_column(self, predictions: RowMatrix, label: object = None) -> RowMatrix:
        if label is not None:
            return np.eye(1, len(self.classes), self.position(label, "label"))
        return np.where(self.predicted(predictions) == np.arange(len(self.classes)), 1.0, 0.0)

    def link_gradient(self, start: Floats, outputs: RowMatrix, explained: RowMatrix) -> RowMatrix:
        total = 0.0 * outputs
        if self.outputs == 1:
            return total
        for point in _GRADIENT_POINTS:
            shares = self.predictions(start + point * (outputs - start))
            total = total + (shares * explained).sum(axis=1, keepdims=True) * (explained - shares)
        return total / len(_GRADIENT_POINTS)

    def certificate_inputs(self, predictions: Floats) -> dict[str, Any]:
        return {"predictions": self.predicted(predictions)[:, 0], "classes": self.class_texts}

    def conformal_scores(self, predictions: Floats, reach: Floats | None, y: Floats) -> Floats:
        own = predictions[np.arange(len(y)), y.astype(np.intp)]
        return np.where(y < 0, UNSEEN_CLASS, 1 - own)

    def cover(
        self,
        predictions: RowMatrix,
        reach: RowMatrix,
        thresholds: Floats,
        out_of_scope: RowMatrix,
        coverage: float,
    ) -> RowMatrix:
        if (thresholds == UNSEEN_CLASS).any():
            raise DagnormError(
                "No sets reach that coverage: too many calibration rows have a class that the "
                "model never saw. Lower the coverage, or fit on rows of every class."
            )
        predicted = self.predicted(predictions) == np.arange(len(self.classes))
        return (1 - predictions <= thresholds + _ROUNDING) | predicted | out_of_scope

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        own = np.where(y < 0, 0, predictions[np.arange(len(y)), y.astype(np.intp)])
        return {
            "accuracy": float(np.mean(self.predicted(predictions)[:, 0] == y)),
            "log_loss": float(-np.log(own.clip(_LEAST_PROBABILITY)).mean()),
            "auc": None,
        }

    def to_json(self) -> dict[str, Any]:
        """Keep numbers, text and dates as they are. Any other object is kept as its text."""
        dtype = self.classes.dtype.str
        labels = [it.item() if isinstance(it, np.generic) else it for it in self.classes]
        if self.classes.dtype.kind in "mM":
            labels = self.classes.astype(np.int64).tolist()
        elif not all(isinstance(label, str | int | float) for label in labels):
            notify("A model file keeps classes as numbers, text or dates. These become their text.")
            labels, dtype = self.class_texts, "O"
        facts = {"shares": self.shares.tolist(), "threshold": self.threshold}
        return {"name": self.name, "classes": labels, "dtype": dtype, **facts}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        classes = np.array(fields["classes"], fields["dtype"])
        shares = np.array(fields["shares"], float).reshape(classes.shape)
        return cls(classes, shares, fields["threshold"] and float(fields["threshold"]))


class TwoClasses(ManyClasses):
    """One logit, for the second class. The rarer class is predicted above ``threshold``, if set."""

    name = "logistic"

    @property
    def rarer(self) -> int:
        """The position of the class with fewer training rows."""
        return int(self.shares[1] <= self.shares[0])

    @property
    def outputs(self) -> int:
        return 1

    @property
    def loss(self) -> Loss:
        return Logistic()

    def predictions(self, outputs: RowMatrix, exposure: RowMatrix = 1.0) -> RowMatrix:
        return super().predictions(outputs * np.array([0.0, 1.0]))

    def predicted(self, probabilities: RowMatrix) -> RowMatrix:
        if self.threshold is None:
            return super().predicted(probabilities)
        chance = probabilities[:, self.rarer : self.rarer + 1]
        return np.where(chance > self.threshold, self.rarer, 1 - self.rarer)

    @property
    def decision_shift(self) -> float:
        """What must be added to the output for its sign to give the predicted class."""
        if self.threshold is None:
            return 0.0
        log_odds = math.log(self.threshold / (1 - self.threshold))
        return -log_odds if self.rarer else log_odds

    def certificate_inputs(self, predictions: Floats) -> dict[str, Any]:
        ranking = {"scores": predictions[:, 1], "positive": self.rarer}
        return super().certificate_inputs(predictions) | ranking

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        actual = y == self.rarer
        found = self.predicted(predictions)[:, 0] == self.rarer
        positives, hits = int(actual.sum()), int((actual & found).sum())
        auc = None
        if 0 < positives < len(y):  # the Mann-Whitney statistic
            ranks = pd.Series(predictions[:, self.rarer]).rank().to_numpy()[actual]
            auc = float(ranks.mean() - (positives + 1) / 2) / (len(y) - positives)
        return {
            **super().scores(predictions, y),
            "auc": auc,
            "recall": hits / positives if positives else None,
            "precision": hits / int(found.sum()) if found.any() else None,
        }
