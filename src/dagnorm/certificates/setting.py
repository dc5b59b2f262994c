"""What is settled before any loss is read: the task, the scale of the loss, and the norms."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dagnorm._common.declared_ranges import Range, read_label_range
from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude
from dagnorm._common.wording import argument
from dagnorm.certificates.records import Sample, Task

_NORM_BITS = 36  # Norms are rounded up to this many significant bits.
NO_RANGE = (-math.inf, math.inf)
"""The ``y_range`` of labels that have none. Only the error quantile is certified for them."""


@dataclass(frozen=True)
class Norms:
    """A network's size as the training-sample bounds see it. Norms are in the loss's units."""

    d: int
    depth: int
    base: float
    at_base: Magnitude
    at_3: Magnitude
    at_1: Magnitude

    @classmethod
    def from_sweeps(cls, d: int, depth: int, base: float, *norms: float | Magnitude) -> Norms:
        """Round norms up past the sweep's own rounding, which also makes those of shards equal."""

        def round_up(norm: Magnitude) -> Magnitude:
            steps = math.ceil(math.ldexp(norm.mantissa, _NORM_BITS) + 0.5) if norm else 0
            return Magnitude(steps, norm.exponent - _NORM_BITS)

        return cls(int(d), int(depth), float(base), *map(round_up, map(Magnitude.of, norms)))


@dataclass(frozen=True)
class LabelScale:
    """The map of labels and predictions to the unit scale.

    With an ``offset``, the model's output plus that offset is on the unit scale already.
    """

    low: float = 0.0
    high: float = 1.0
    declared: bool = False
    offset: float | None = None

    @classmethod
    def read(cls, y_range: Range | None, offset: float | None) -> LabelScale:
        if y_range is None:
            return cls(offset=offset)
        with suppress(TypeError, ValueError, RuntimeError):  # read_label_range explains those
            if tuple(y_range) == NO_RANGE and offset is None:
                return cls(*NO_RANGE, True)
        return cls(*read_label_range(y_range), True, offset)

    @property
    def bounded(self) -> bool:
        return self.width < math.inf

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def output_unit(self) -> float:
        """The change in the model's output that spans the unit scale."""
        return self.width if self.offset is None else 1.0


@dataclass(frozen=True)
class Setting:
    """What shards must have in common. ``weights`` and ``x_range`` are checksums.

    Attributes:
        task_is_certain: Whether the task was declared, or follows from several outputs.
        predicts_labels: Whether a classifier names a class. Otherwise it gives scores.
        class_names: Its classes in the order of its scores, if it knows them.
        probabilities: Whether the scores for two classes are probabilities.
        threshold: Where a classifier with one output changes class.
        positive: The position of the class that recall and precision are for. By default they are
            for the one with fewer rows.
    """

    sample: Sample
    task: Task
    task_is_certain: bool
    outputs: int
    y_range: LabelScale
    x_range: str | None = None
    weights: str = ""
    norms: Norms | None = None
    predicts_labels: bool = False
    class_names: tuple[Any, ...] = ()
    probabilities: bool = False
    threshold: float = 0.0
    positive: int | None = None

    @property
    def classes(self) -> int:
        """The number of classes. A single logit f stands for the two outputs (0, f)."""
        return max(self.outputs, len(self.class_names), 2)

    @property
    def may_have_two_classes(self) -> bool:
        """Whether AUC, recall and precision get shares of δ. The labels have no say in this."""
        return (self.sample, self.task, self.classes) == ("holdout", "classification", 2)


def resolve_task(task: Task | None, outputs: int, scale: LabelScale) -> Task:
    """Return the task that the number of outputs implies, unless one was declared."""
    if task == "regression" and outputs > 1:
        raise DagnormError(
            f"Regression is certified for one output, and the model has {outputs}. "
            "Certify each output as a model of its own, and share delta among them."
        )
    task = task or ("regression" if outputs == 1 else "classification")
    if task == "classification" and scale != LabelScale():
        raise DagnormError(
            f"{argument('y_range')} is for regression, and this is a classifier. Leave it out."
        )
    return task
