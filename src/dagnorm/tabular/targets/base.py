"""What every kind of target provides: its labels, its link, and its intervals or sets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm._common.arrays import Floats
from dagnorm.io.tables.schema import Field
from dagnorm.tabular.losses import Loss

RowMatrix = Any
"""A NumPy array with one row for each row of a table, or the ONNX tensor that stands for one.

The export runs the functions that take a `RowMatrix` on such tensors, so those functions keep to
the operations that `dagnorm.tabular.estimators.export_graph.OnnxTensor` supports.
"""
Labels = NDArray[np.generic]
"""One label for each row: a float, or a class of any type."""
Scores = dict[str, float | None]
"""One predictor's scores by name, such as ``mae`` or ``auc``. A score that is undefined is None."""


class Target(ABC):
    """Translates between the user's labels and the network's outputs.

    A new target holds the user's options, and `fit` returns one that also knows the training
    labels. A label takes three forms on its way to the loss:

    1. ``labels``, from `read`: as the user gave them;
    2. ``y``, from `encode`: as floats. A class is its position, or −1 if training never saw it;
    3. ``targets``, from `loss_targets`: on the scale of the outputs, for the `loss` to compare.

    The *link*, `predictions`, leads back from outputs to numbers or probabilities.

    Attributes:
        name: The loss's name in arguments and in model files.
        kind: What a certificate calls the problem.
        offset: What is added to an output to give a prediction on the unit scale, if anything does.
        norm_bounds_apply: Whether the bounds on training rows, by norm or by code, cover the loss.
    """

    name: ClassVar[str]
    kind: ClassVar[Literal["regression", "classification"]]
    offset: ClassVar[float | None] = None
    norm_bounds_apply: ClassVar[bool] = True

    # From labels to the loss

    @abstractmethod
    def read(self, y: ArrayLike, rows: int, expected: Field | None = None) -> tuple[Labels, Field]:
        """Return the labels, which must number ``rows``, and how they were read.

        Refuse a label that the loss cannot take, or that contradicts the ``expected`` reading.
        """

    @abstractmethod
    def fit(self, labels: Labels, weights: Floats, exposure: Floats) -> Target:
        """Return the target with the range or the classes of these training labels."""

    def encode(self, labels: Labels) -> Floats:
        """Return ``y``."""
        return np.asarray(labels, float)

    @abstractmethod
    def loss_targets(self, y: Floats, exposure: Floats) -> Floats:
        """Return the targets, as (rows, outputs)."""

    def row_weights(self, y: Floats, weights: Floats, exposure: Floats) -> Floats:
        """Return each row's weight in the loss, given the user's weights."""
        return weights

    @property
    def is_declared(self) -> bool:
        """Whether the map from labels to targets is fixed without looking at the labels."""
        return True

    @property
    def label_range(self) -> tuple[float, float] | None:
        """The range to which a certificate clips the labels, if they are numbers."""
        return None

    @property
    def class_texts(self) -> list[str]:
        """The classes as text, if there are any."""
        return []

    @property
    @abstractmethod
    def loss(self) -> Loss:
        """What training minimises."""

    @property
    def outputs(self) -> int:
        """How many outputs the network has."""
        return 1

    # From outputs to predictions

    @abstractmethod
    def predictions(self, outputs: RowMatrix, exposure: RowMatrix = 1.0) -> RowMatrix:
        """Apply the link. Return the numbers as one column, or the probability of each class."""

    @property
    @abstractmethod
    def link_slope(self) -> float:
        """The most that a prediction moves when the outputs move by 1 in all.

        Under a log link it bounds the move in the prediction's logarithm.
        """

    @abstractmethod
    def explained_column(self, predictions: RowMatrix, label: object = None) -> RowMatrix:
        """Mark with a 1 the column of the predictions that each row's explanation adds up to."""

    def link_gradient(self, start: Floats, outputs: RowMatrix, explained: RowMatrix) -> RowMatrix:
        """Estimate the explained prediction's mean gradient between two outputs.

        An explanation corrects the estimate along the line between those outputs. With one output
        that line is the only direction, so any estimate will do.
        """
        return 0.0 * outputs

    @abstractmethod
    def scores(self, predictions: Floats, y: Floats) -> Scores:
        """Score one predictor. Each row counts once."""

    @abstractmethod
    def certificate_inputs(self, predictions: Floats) -> dict[str, Any]:
        """Return the arguments of `collect_predictions` that describe these predictions."""

    # Intervals and sets

    @abstractmethod
    def conformal_scores(self, predictions: Floats, reach: Floats | None, y: Floats) -> Floats:
        """Return, for each row, the least threshold at which `cover` holds its label.

        ``reach`` holds how far each row's label is likely to fall below and above its prediction.
        """

    @abstractmethod
    def cover(
        self,
        predictions: RowMatrix,
        reach: RowMatrix,
        thresholds: Floats,
        out_of_scope: RowMatrix,
        coverage: float,
    ) -> RowMatrix:
        """Return the intervals or sets, given the ``thresholds`` for this ``coverage``.

        A row that is ``out_of_scope`` gets every label.
        """

    # Model files

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the target's ``name`` and the fields that `from_json` needs."""

    @classmethod
    @abstractmethod
    def from_json(cls, fields: dict[str, Any]) -> Self: ...
