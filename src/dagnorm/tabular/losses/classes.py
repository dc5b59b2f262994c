"""The log loss: of one logit for two classes, and of a logit for each of more."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, holding_notices, notify
from dagnorm._common.wording import argument, percent, quote_list
from dagnorm.io.tables.categories import spelled, spelling
from dagnorm.io.tables.frames import as_array, as_vector, read_vector
from dagnorm.io.tables.schema import Field
from dagnorm.tabular.losses.base import (
    Float32s,
    Matrix,
    Metric,
    Scores,
    Task,
    three_decimals,
)

MOST_CLASSES = 1000
UNSEEN_CLASS = 2.0
"""The conformal score of a label that is none of the model's classes, so that no set holds it."""
_FEWEST_OWN_ROWS = 10  # classes that expect fewer calibration rows share one threshold
_RARE = 0.2  # below this share, being right says little, so the headline leads with the AUC
_ROUNDING = 1e-12  # of a probability, between a row alone and in a batch
_LEAST_PROBABILITY = 1e-15
_GRADIENT_POINTS = (np.arange(8) + 0.5) / 8


@dataclass(frozen=True, eq=False)
class ManyClasses(Task):
    """The ``classes``, in order, and each one's share of the training rows."""

    name = "softmax"
    kind = "classification"
    lipschitz_of = "a probability"
    at_zero = "equal probabilities"
    metrics: ClassVar[dict[str, Metric]] = {
        "accuracy": Metric("right", percent),
        "log_loss": Metric(
            "log loss", three_decimals, "A lower log loss means better probabilities."
        ),
    }
    classes: NDArray[Any] = field(default_factory=lambda: np.zeros(0))
    shares: Floats = field(default_factory=lambda: np.zeros(0))
    threshold: float | None = None
    class_weight: Any = None

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        threshold = settings.threshold
        if threshold is not None and not (isinstance(threshold, Real) and 0 < float(threshold) < 1):
            raise DagnormError(
                f"{argument('threshold')} is a probability strictly between 0 and 1, not "
                f"{threshold!r}. Try the rarer class's share of the rows."
            )
        threshold = None if threshold is None else float(threshold)
        return cls(threshold=threshold, class_weight=settings.class_weight)

    def read(self, y: Any, rows: int, expected: Field | None = None) -> tuple[NDArray[Any], Field]:
        series = as_vector(y, "y", rows)
        # A list or an array keeps its own dtype, which a Series of text would lose.
        labels = as_array(y if isinstance(y, list | tuple | np.ndarray) else series).reshape(-1)
        floats = labels.dtype.kind == "f"
        with holding_notices():  # `encode` gives them
            missing = self._named(series).isna() | (np.isinf(labels) if floats else False)
        if missing.any():
            raise DagnormError(
                f"y has no class in {missing.sum():,} of its rows, where it is blank, NaN or "
                "infinite. Drop those rows, or give them a class of their own."
            )
        if floats and not (series.dtype == "category" or len(self.classes)) and (labels % 1).any():
            raise DagnormError(
                "Unknown label type: y holds continuous numbers, not classes. Fit a regressor, or "
                'make them classes with .astype("category").'
            )
        if isinstance(self.class_weight, Mapping):  # checked on all rows, held out or not
            for label in self.class_weight:
                ManyClasses(pd.unique(labels)).position(label, "class_weight")
        return labels, Field("y", "category")

    def fit(self, labels: NDArray[Any], weights: Floats, exposure: Floats) -> ManyClasses:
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
        self._check_threshold(len(classes))
        shares = np.bincount(ManyClasses(classes).encode(labels).astype(np.intp)) / len(labels)
        if ManyClasses(classes).class_texts == self.class_texts:
            shares = self.shares  # a second fit on more rows must keep the class that was scored
        kind = TwoClasses if len(classes) == 2 else ManyClasses
        return kind(classes, shares, self.threshold, self.class_weight)

    def _check_threshold(self, classes: int) -> None:
        if self.threshold is not None and classes > 2:
            raise DagnormError(
                f"{argument('threshold')} is for two classes, and y has {classes:,}. Leave it out, "
                "or fit one class against the rest."
            )

    def encode(self, labels: NDArray[Any]) -> Floats:
        positions = self._positions(given := pd.Series(labels))
        if unseen := given[positions < 0].unique().tolist():
            notify(
                f"y has classes that the model never saw, which count as errors: {quote_list(unseen)}."
            )
        return positions

    def position(self, label: Any, named_by: str) -> int:
        (position,) = self._positions(pd.Series([label]))
        if position < 0:
            raise DagnormError(
                f"{argument(named_by)} names {label!r}. Give one of {quote_list(list(self.classes))}."
            )
        return int(position)

    def _named(self, labels: pd.Series) -> pd.Categorical:
        """Return the labels as text, spelled as the classes are where they mean one."""
        known = tuple(map(spelling, pd.Series(self.classes)))
        return read_vector(labels, "y", Field("y", "category", levels=known), labels=True)[0]

    def _positions(self, labels: pd.Series) -> Floats:
        known = {spelling(label): k for k, label in enumerate(pd.Series(self.classes))}
        codes, spellings = spelled(pd.Series(self._named(labels)))
        return np.array([known.get(label, -1) for label in spellings], float)[codes]

    def targets(self, y: Floats, exposure: Floats) -> Floats:
        return (y[:, None] == np.arange(len(self.classes))[-self.outputs :]).astype(np.float64)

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

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            highest, odds = outputs[i, 0], np.float32(0)
            for k in range(outputs.shape[1]):
                highest = max(highest, outputs[i, k])
            for k in range(outputs.shape[1]):
                outputs[i, k] = np.exp(max(outputs[i, k] - highest, np.float32(-30)))
                odds += outputs[i, k]
            for k in range(outputs.shape[1]):
                outputs[i, k] = outputs[i, k] / odds - targets[i, k]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        below = outputs - outputs.max(axis=1, keepdims=True)
        return np.log(np.exp(below).sum(axis=1)) - (below * targets).sum(axis=1)

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        logits = np.log(np.average(targets, 0, weights) + 1e-6)
        return logits - np.median(logits)

    def predictions(self, outputs: Matrix, exposure: Matrix = 1.0) -> Matrix:
        odds = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    @property
    def link_slope(self) -> float:
        return 0.25

    def predicted(self, probabilities: Matrix) -> Matrix:
        """Return the position of each row's predicted class, as one column."""
        return probabilities.argmax(axis=1, keepdims=True)

    def answers(self, predictions: Floats) -> NDArray[Any]:
        return self.classes[self.predicted(predictions)[:, 0]]

    def explained(self, predictions: Matrix, label: Any = None) -> Matrix:
        if label is not None:
            return np.eye(1, len(self.classes), self.position(label, "label"))
        return np.where(self.predicted(predictions) == np.arange(len(self.classes)), 1.0, 0.0)

    def link_gradient(self, start: Floats, outputs: Matrix, explained: Matrix) -> Matrix:
        total = 0.0 * outputs
        for point in _GRADIENT_POINTS if self.outputs > 1 else ():
            shares = self.predictions(start + point * (outputs - start))
            total = total + (shares * explained).sum(axis=1, keepdims=True) * (explained - shares)
        return total / len(_GRADIENT_POINTS)

    def certificate_inputs(self, predictions: Floats) -> dict[str, Any]:
        return {"predictions": self.predicted(predictions)[:, 0], "classes": self.class_texts}

    def recalibrated(self, settings: Any) -> Self:
        task = replace(self, threshold=self.from_settings(settings).threshold)
        task._check_threshold(len(self.classes))
        return task

    def strata(self, rows: int) -> NDArray[np.intp]:
        own = self.shares * rows >= _FEWEST_OWN_ROWS
        return np.where(own, 1 + np.cumsum(own), 1)

    def stratum_of_rows(self, y: Floats, strata: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.where(y < 0, 0, strata[y.astype(np.intp)])

    def conformal_scores(self, predictions: Floats, reach: Floats | None, y: Floats) -> Floats:
        own = predictions[np.arange(len(y)), y.astype(np.intp)]
        return np.where(y < 0, UNSEEN_CLASS, 1 - own)

    def cover(
        self, predictions: Matrix, reach: Matrix, thresholds: Floats, out_of_scope: Matrix
    ) -> Matrix:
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

    def headline(self, target: str, ours: Scores, linear: Scores, constant: Scores) -> str:
        right = [percent(scores["accuracy"]) for scores in (ours, linear, constant)]
        return (
            f"the model gets {target} right {right[0]} of the time. A linear model scores "
            f"{right[1]}, and always giving the same answer scores {right[2]}."
        )

    def export(self, graph: Any, predictions: Matrix, covered: Matrix) -> None:
        classes = self.classes.tolist()
        kinds = set(map(type, classes)) if self.classes.dtype.kind not in "mM" else {str}
        if len(kinds) > 1 or not kinds <= {bool, int, float} or self.classes.dtype == np.uint64:
            classes = self.class_texts
        columns = f"with one column for each of {quote_list(classes)}"
        label = graph.pick(classes, self.predicted(predictions))
        graph.output("probabilities", predictions, float, [len(classes)], f"float64, {columns}")
        graph.output("label", label, type(classes[0]), [], "the predicted class, shaped (rows,)")
        if covered is not None:
            graph.output("set", covered, bool, [len(classes)], f"boolean, {columns}")
        graph.metadata["classes"] = json.dumps(classes)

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
    metrics: ClassVar[dict[str, Metric]] = ManyClasses.metrics | {
        "auc": Metric(
            "AUC", three_decimals, "AUC is 1 if every row is ranked right, and 0.5 by chance."
        ),
        "recall": Metric(
            "recall", percent, "Recall is the share of the rarer class that is found."
        ),
        "precision": Metric(
            "precision", percent, "Precision is the share of the finds that are right."
        ),
    }

    @property
    def rarer(self) -> int:
        """The position of the class with fewer training rows."""
        return int(self.shares[1] <= self.shares[0])

    @property
    def outputs(self) -> int:
        return 1

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            odds_against = np.exp(-max(outputs[i, 0], np.float32(-30)))
            outputs[i, 0] = 1 / (1 + odds_against) - targets[i, 0]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        return (np.logaddexp(0, outputs) - outputs * targets)[:, 0]

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        means = np.average(targets, 0, weights)
        return np.log((means + 1e-6) / (1 - means + 1e-6))

    def predictions(self, outputs: Matrix, exposure: Matrix = 1.0) -> Matrix:
        return super().predictions(outputs * np.array([0.0, 1.0]))

    def predicted(self, probabilities: Matrix) -> Matrix:
        if self.threshold is None:
            return super().predicted(probabilities)
        chance = probabilities[:, self.rarer : self.rarer + 1]
        return np.where(chance > self.threshold, self.rarer, 1 - self.rarer)

    @property
    def decision_shift(self) -> float:
        log_odds = (
            0.0 if self.threshold is None else math.log(self.threshold / (1 - self.threshold))
        )
        return -log_odds if self.rarer else log_odds

    def certificate_inputs(self, predictions: Floats) -> dict[str, Any]:
        ranking = {"scores": predictions[:, 1], "positive": self.rarer}
        return super().certificate_inputs(predictions) | ranking

    def scores(self, predictions: Floats, y: Floats) -> Scores:
        actual, found = y == self.rarer, self.predicted(predictions)[:, 0] == self.rarer
        positives, hits, auc = int(actual.sum()), int((actual & found).sum()), None
        if 0 < positives < len(y):
            ranks = pd.Series(predictions[:, self.rarer]).rank().to_numpy()[actual]
            auc = float(ranks.mean() - (positives + 1) / 2) / (len(y) - positives)
        return {
            **super().scores(predictions, y),
            "auc": auc,
            "recall": hits / positives if positives else None,
            "precision": hits / int(found.sum()) if found.any() else None,
        }

    def headline(self, target: str, ours: Scores, linear: Scores, constant: Scores) -> str:
        if ours["auc"] is None or (self.threshold is None and self.shares[self.rarer] >= _RARE):
            return super().headline(target, ours, linear, constant)
        rare, cut = repr(self.class_texts[self.rarer]), self.threshold or 0.5
        precision = f", and {percent(ours['precision'] or 0)} of its finds are right"
        return (
            f"the model ranks a row with {rare} as {target} above another row "
            f"{percent(ours['auc'])} of the time (the AUC). A linear model scores "
            f"{percent(linear['auc'])}, and chance 50%. At a threshold of {cut:g} it finds "
            f"{percent(ours['recall'])} of the {rare} rows"
            f"{precision * (ours['precision'] is not None)}."
        )

    def advice(self, y: Floats) -> str:
        share = float(self.shares[self.rarer])
        if self.threshold is not None or self.class_weight is not None or share >= _RARE:
            return ""
        return (
            f"{self.class_texts[self.rarer]!r} is rare. To find more of it, lower the threshold: "
            f"{argument('threshold', float(f'{share:.2g}'))} flags each row of above-average risk."
        )
