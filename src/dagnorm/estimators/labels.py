"""The two kinds of label, and what each makes of a network's outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.utils.validation import check_array, column_or_1d

from dagnorm.arrays import Floats, on_host
from dagnorm.certificates.records import Task
from dagnorm.errors import DagnormError, notify
from dagnorm.tables.cells import spelled, spelling
from dagnorm.tables.frames import with_remedy
from dagnorm.trainer.losses import LogisticLoss, SoftmaxLoss, SquaredLoss
from dagnorm.trainer.problem import Loss
from dagnorm.wording import argument, listed

OFFSET = 0.5
"""What is added to a regressor's output, so that the zero network predicts the middle."""

MOST_CLASSES = 1000


@dataclass(frozen=True)
class NumberLabels:
    """Numbers in ``[low, high]``, which the network learns on the unit scale."""

    task: ClassVar[Task] = "regression"
    loss: ClassVar[Loss] = SquaredLoss()
    outputs: ClassVar[int] = 1
    low: float
    high: float

    @classmethod
    def fit(cls, y: Floats) -> NumberLabels:
        low, high = float(y.min()), float(y.max())
        if low == high:
            low, high = low - max(abs(low), 1) / 2, high + max(abs(high), 1) / 2
        if not math.isfinite(high - low):
            raise DagnormError("The labels span more than a float can hold. Rescale them.")
        return cls(low, high)

    @property
    def unit(self) -> float:
        """What a change of 1 in the output is worth."""
        return self.high - self.low

    @property
    def range(self) -> tuple[float, float]:
        return self.low, self.high

    @staticmethod
    def read(y: Any, rows: int) -> Floats:
        with with_remedy(
            "y must hold one finite number for each row. Drop the rows that have none, or fit a "
            "PathNormClassifier if these are classes."
        ):
            array = check_array(on_host(y), dtype=np.float64, ensure_2d=False, input_name="y")
        return _one_a_row(array, rows)

    def targets(self, y: Floats) -> Floats:
        """Return what the network should output."""
        return ((y.clip(self.low, self.high) - self.low) / self.unit - OFFSET)[:, None]

    def predictions(self, outputs: Floats) -> Floats:
        """Return the numbers that the outputs stand for, as one column."""
        return np.minimum(self.low + (outputs + OFFSET).clip(0, 1) * self.unit, self.high)

    def to_json(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high}


@dataclass(frozen=True, eq=False)
class ClassLabels:
    """Two ``classes``, with one logit for the second, or more, with a logit each."""

    task: ClassVar[Task] = "classification"
    range: ClassVar[None] = None
    unit: ClassVar[float] = 0.25  # the most that a probability moves when the logits move by 1
    classes: NDArray[Any]

    @classmethod
    def fit(cls, y: Any, rows: int, used: Any) -> ClassLabels:
        """Find the classes of the ``used`` ones among so many rows."""
        declared = isinstance(getattr(y, "dtype", None), pd.CategoricalDtype)
        labels = _class_array(y, rows)[used]
        try:
            classes = np.unique(pd.unique(labels)).astype(labels.dtype)
        except TypeError:  # labels that cannot be compared
            classes = pd.unique(labels)
            classes = classes[np.argsort([repr(label) for label in classes])]
        if classes.dtype.kind == "f" and not declared and (classes % 1).any():
            raise DagnormError(
                "Unknown label type: y holds continuous numbers, not classes. Fit a regressor, or "
                'make them classes with .astype("category").'
            )
        if len(classes) < 2:
            raise DagnormError(
                f"y has one class, {listed(list(classes))}. Give rows of two or more."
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
        return cls(classes)

    @property
    def outputs(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def loss(self) -> Loss:
        return SoftmaxLoss() if self.outputs > 1 else LogisticLoss()

    def read(self, y: Any, rows: int) -> Floats:
        """Return each label's position among the classes, or −1."""
        labels = pd.Series(_class_array(y, rows))
        positions = self._positions(labels)
        if unseen := labels[positions < 0].unique().tolist():
            notify(
                f"y has classes that the model never saw, which count as errors: {listed(unseen)}."
            )
        return positions

    def targets(self, y: Floats) -> Floats:
        return (y[:, None] == np.arange(len(self.classes))[-self.outputs :]).astype(np.float64)

    def predictions(self, outputs: Floats) -> Floats:
        """Return the probability of each class."""
        return softmax(np.pad(outputs, ((0, 0), (self.outputs == 1, 0))), axis=1)

    def weights(self, y: Floats, class_weight: Any, weights: Floats) -> Floats:
        """Multiply each row's weight by that of its class."""
        positions, factors = y.astype(np.intp), np.ones(len(self.classes))
        if isinstance(class_weight, Mapping):
            for label, factor in class_weight.items():
                if not (isinstance(factor, Real) and 0 <= float(factor) < math.inf):
                    raise DagnormError(
                        f"class_weight[{label!r}] must be a finite number, at least 0."
                    )
                factors[self.position(label, "class_weight")] = factor
        elif isinstance(class_weight, str) and class_weight == "balanced":
            factors = 1 / np.bincount(positions, weights)
        elif class_weight is not None:
            raise DagnormError(
                f"class_weight must be None, 'balanced' or a dict by class, not {class_weight!r}."
            )
        if not factors.any():
            raise DagnormError(
                "class_weight is zero for every class. Give one a weight above zero."
            )
        return weights * factors[positions]

    def position(self, label: Any, named_by: str) -> int:
        (position,) = self._positions(pd.Series([label]))
        if position < 0:
            raise DagnormError(
                f"{named_by} names {label!r}. Give one of {listed(list(self.classes))}."
            )
        return int(position)

    def _positions(self, labels: pd.Series) -> Floats:
        known = {spelling(label): k for k, label in enumerate(pd.Series(self.classes))}
        codes, spellings = spelled(labels, known)
        return np.array([known.get(label, -1) for label in spellings], float)[codes]

    def to_json(self) -> dict[str, Any]:
        """Keep numbers, text and dates as they are. Any other object is kept as its text."""
        if self.classes.dtype.kind in "mM":
            return {
                "classes": self.classes.astype(np.int64).tolist(),
                "dtype": self.classes.dtype.str,
            }
        labels = [
            label.item() if isinstance(label, np.generic) else label for label in self.classes
        ]
        if not all(isinstance(label, str | int | float) for label in labels):
            notify("A model file keeps classes as numbers, text or dates. These become their text.")
            return {"classes": [*map(spelling, labels)], "dtype": "O"}
        return {"classes": labels, "dtype": self.classes.dtype.str}


Labels = NumberLabels | ClassLabels


def class_texts(estimator: Any) -> list[str]:
    """Return a fitted estimator's classes as text. A regressor has none."""
    return [str(spelling(label)) for label in getattr(estimator, "classes_", ())]


def labels_from_json(document: dict[str, Any]) -> Labels:
    if "classes" in document:
        return ClassLabels(np.array(document["classes"], document["dtype"]))
    return NumberLabels(float(document["low"]), float(document["high"]))


def read_weights(sample_weight: Any, rows: int) -> Floats:
    """Return one weight for each row."""
    if sample_weight is None:
        return np.ones(rows)
    name = argument("sample_weight")
    with with_remedy(f"{name} must hold one finite number for each row."):
        given = on_host(sample_weight)
        given = np.full(rows, given) if np.isscalar(given) else given
        weights = check_array(given, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,):
        raise DagnormError(f"{name} has shape {weights.shape}. Give one for each of {rows:,} rows.")
    if weights.min() < 0 or not weights.any():
        raise DagnormError(f"{name} must hold no negative weight, and at least one above zero.")
    return weights / weights.max()


def _class_array(y: Any, rows: int) -> NDArray[Any]:
    if hasattr(y, "detach"):
        y = y.detach().cpu()
    mixed = isinstance(y, list | tuple) and len(set(map(type, y))) > 1 and str in set(map(type, y))
    labels = _one_a_row(np.asarray(y, object if mixed else None), rows)
    if (missing := pd.isna(labels)).any() or (labels.dtype.kind == "f" and np.isinf(labels).any()):
        raise DagnormError(
            f"y has no class in {missing.sum():,} of its rows, where it holds NaN or infinity. "
            "Drop those rows, or give them a class of their own."
        )
    return labels


def _one_a_row(y: NDArray[Any], rows: int) -> NDArray[Any]:
    if y.ndim != 1:
        with with_remedy("y must hold one label for each row."):
            y = column_or_1d(y, warn=True)
    if len(y) != rows:
        raise DagnormError(f"X has {rows:,} rows and y has {len(y):,}. Give one label a row.")
    return y
