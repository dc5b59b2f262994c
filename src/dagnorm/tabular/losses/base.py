"""What a kind of target must say about itself, so that no other code asks which kind it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.io.tables.schema import Field

Float32s = NDArray[np.float32]
Matrix = Any
"""A NumPy array with one row for each row of a table, or the ONNX tensor that stands for one.

The export runs the methods that take a `Matrix` on such tensors, so those methods keep to the
operations that `dagnorm.tabular.estimators.export_graph.Tensor` supports.
"""
Scores = Mapping[str, Any]
"""One predictor's scores, by the keys of `Task.metrics`. A score that is undefined is None."""


class Metric(NamedTuple):
    """A score's column in the report: its heading, its format, and a sentence on how to read it."""

    title: str
    write: Callable[[float], str]
    meaning: str = ""


class Task(ABC):
    """All that differs between kinds of target.

    A new task holds the user's options, and `fit` returns one that also knows the training labels.
    Three forms of a label occur: the *labels* as the user gave them, ``y`` as floats (a class is
    its position, or −1 if training never saw it), and the *targets* that the loss compares with
    the network's outputs.

    Attributes:
        name: The loss's name in arguments and in model files.
        kind: What a certificate calls the problem.
        parameter: The number that `gradient` is given, such as a power or a quantile.
        offset: What is added to an output to give a prediction on the unit scale, if anything does.
        norm_bounds_apply: Whether the bounds on training rows, by norm or by code, cover the task.
        takes_exposure: Whether a column may multiply the prediction.
        lipschitz_of: The quantity whose change `link_slope` bounds.
        at_zero: What the zero network predicts.
    """

    name: ClassVar[str]
    kind: ClassVar[Literal["regression", "classification"]]
    offset: ClassVar[float | None] = None
    norm_bounds_apply: ClassVar[bool] = True
    takes_exposure: ClassVar[bool] = False
    lipschitz_of: ClassVar[str]
    at_zero: ClassVar[str]
    metrics: ClassVar[dict[str, Metric]]

    # The labels

    @abstractmethod
    def read(self, y: Any, rows: int, expected: Field | None = None) -> tuple[NDArray[Any], Field]:
        """Return one label for each of so many rows, and how they were read.

        Refuse a label that the loss cannot take, or that contradicts the ``expected`` reading.
        """

    @abstractmethod
    def fit(self, labels: NDArray[Any], weights: Floats, exposure: Floats) -> Task:
        """Return the task with the range or the classes of these training labels."""

    def encode(self, labels: NDArray[Any]) -> Floats:
        """Return ``y``."""
        return labels

    @abstractmethod
    def targets(self, y: Floats, exposure: Floats) -> Floats:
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

    # The loss, as the trainers take it

    @property
    def outputs(self) -> int:
        return 1

    @property
    def parameter(self) -> float:
        return 0.0

    @staticmethod
    @abstractmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        """Overwrite the outputs with the derivative of each row's loss. Numba compiles this."""

    @abstractmethod
    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        """Return each row's loss, which is 0 for a perfect output."""

    @abstractmethod
    def constant(self, targets: Floats, weights: Floats) -> Floats:
        """Return the constant outputs with the least loss."""

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        """Return how far a typical output lies from that constant."""
        return 1.0

    # From outputs to answers

    @abstractmethod
    def predictions(self, outputs: Matrix, exposure: Matrix = 1.0) -> Matrix:
        """Apply the link. Return the numbers as one column, or the probability of each class."""

    def balanced(self, predict: Callable[[], Floats], y: Floats, weights: Floats) -> Self:
        """Return the task with a last correction to its link, given the training predictions."""
        return self

    @property
    @abstractmethod
    def link_slope(self) -> float:
        """The most that `lipschitz_of` moves when the outputs move by 1 in all."""

    @abstractmethod
    def answers(self, predictions: Floats) -> NDArray[Any]:
        """Return what ``predict`` gives: a number or a class for each row."""

    @abstractmethod
    def explained(self, predictions: Matrix, label: Any = None) -> Matrix:
        """Mark with a 1 the column of the predictions that each row's explanation adds up to."""

    def link_gradient(self, start: Floats, outputs: Matrix, explained: Matrix) -> Matrix:
        """Estimate the explained prediction's mean gradient between two outputs.

        An explanation adds whatever the estimate misses, so with one output 0 is exact.
        """
        return 0.0 * outputs

    @property
    def decision_shift(self) -> float:
        """What must be added to the output for its sign to give the predicted class."""
        return 0.0

    @abstractmethod
    def certificate_inputs(self, predictions: Floats) -> dict[str, Any]:
        """Return the arguments of `collect_predictions` that describe these predictions."""

    # Intervals and sets

    def recalibrated(self, settings: Any) -> Self:
        """Return the task for new calibration rows, under the estimator's present settings."""
        return self

    def strata(self, rows: int) -> NDArray[np.intp]:
        """Return the stratum of each column of the predictions, for so many calibration rows.

        Each stratum is calibrated on its own rows. Stratum 0 holds all rows.
        """
        return np.zeros(1, np.intp)

    def stratum_of_rows(self, y: Floats, strata: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.zeros(len(y), np.intp)

    @abstractmethod
    def conformal_scores(self, predictions: Floats, reach: Floats | None, y: Floats) -> Floats:
        """Return, for each row, the least threshold at which `cover` holds its label.

        ``reach`` holds how far each row's label is likely to fall below and above its prediction.
        """

    @abstractmethod
    def cover(
        self, predictions: Matrix, reach: Matrix, thresholds: Floats, out_of_scope: Matrix
    ) -> Matrix:
        """Return the intervals or sets. A row that is ``out_of_scope`` gets every label."""

    # The report and the files

    @abstractmethod
    def scores(self, predictions: Floats, y: Floats) -> Scores:
        """Score one predictor. Each row counts once."""

    @abstractmethod
    def headline(self, target: str, ours: Scores, linear: Scores, constant: Scores) -> str:
        """Say how good the model is, in words that follow "On 200 rows, "."""

    def advice(self, y: Floats) -> str:
        """Name a loss that suits these labels better, if there is one."""
        return ""

    @abstractmethod
    def export(self, graph: Any, predictions: Matrix, covered: Matrix) -> None:
        """Declare the outputs of an ONNX graph. ``covered`` is what `cover` gave, if anything."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the task's ``name`` and the fields that `from_json` needs."""

    @classmethod
    @abstractmethod
    def from_json(cls, fields: dict[str, Any]) -> Self: ...


def three_decimals(value: float) -> str:
    return f"{round(value, 3) + 0:,.3f}"
