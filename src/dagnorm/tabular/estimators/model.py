"""A fitted model of a table: an encoding, a network and a task, and what else a fit leaves."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.certificates import Certificate
from dagnorm.certificates.copies import KnownRows
from dagnorm.io.tables.schema import Schema
from dagnorm.tabular.estimators.calibration import Calibration
from dagnorm.tabular.estimators.groups import KnownGroups
from dagnorm.tabular.estimators.scope import Scope
from dagnorm.tabular.features.columns import Categorical, Exposure
from dagnorm.tabular.features.encoding import ColumnValues, Encoding
from dagnorm.tabular.losses import NumberTask, Task
from dagnorm.tabular.losses.base import Matrix
from dagnorm.tabular.training.effects import layer_sums
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.weights import Weights

ROUNDING = 1 + 1e-10  # covers the float64 sums in a mass
LOG_SCALE_UNIT = 10
"""The change in the logarithm of the error scale for a change of 1 in its network's output."""


def exposure_column(encoding: Encoding) -> int | None:
    columns = enumerate(encoding.columns)
    return next((j for j, column in columns if isinstance(column, Exposure)), None)


def exposures(encoding: Encoding, values: ColumnValues) -> Floats:
    """Return each row's exposure, which is 1 where the model has none."""
    column = exposure_column(encoding)
    return np.ones(len(values[0])) if column is None else values[column]


@dataclass(frozen=True, eq=False)
class Model:
    """What predicts. A ``code``, if there is one, decodes to the ``network``."""

    encoding: Encoding
    task: Task
    network: Weights
    code: str | None = None

    def outputs(self, values: ColumnValues) -> Floats:
        return np.concatenate([self.network.predict(x) for x in self.encoding.batches(values)])

    def predict(self, values: ColumnValues) -> Floats:
        """Return the prediction as one column, or the probability of each class."""
        exposure = exposures(self.encoding, values)[:, None]
        return self.task.predictions(self.outputs(values), exposure)

    def path_shares(self, base: float) -> Floats:
        """Return each column's share of the mass of the paths that start at an input."""
        masses = [part.sum() for part in self.encoding.by_column(self.network.input_masses(base))]
        return np.array(masses) / (sum(masses) or 1)

    def lipschitz_bounds(self) -> Floats:
        """Bound the change in the prediction for one unit of each column, or another value."""
        masses = self.encoding.by_column(self.network.input_masses(1))
        pairs = zip(self.encoding.columns, masses, strict=True)
        with np.errstate(over="ignore"):
            slopes = np.array([column.lipschitz(part) for column, part in pairs])
            return slopes * self.task.link_slope * ROUNDING


@dataclass(frozen=True, eq=False)
class ErrorScale:
    """How far below and above its prediction a label is likely to lie.

    Attributes:
        network: Gives the logarithm of a row's typical error, from the model's own features.
        knots: Some predictions, in rising order.
        factors: For each knot, the multiples of that error which reach down and up. They are
            interpolated between the knots, and give an interval its skew.
        open_ends: Up to the first of these predictions, labels often sit at their lowest value,
            and intervals reach down to it. From the second on, likewise up to the highest.
    """

    network: Weights | None
    knots: Floats
    factors: Floats
    open_ends: Floats

    @classmethod
    def symmetric(cls, network: Weights | None) -> ErrorScale:
        return cls(network, np.zeros(1), np.ones((1, 2)), np.array([-np.inf, np.inf]))

    def reach(self, task: Task, x: Matrix, predictions: Matrix) -> Matrix:
        """Return the reach down and up, as (rows, 2), for the features x."""
        assert isinstance(task, NumberTask)
        reach = 0.0 * predictions + self.factors[0]
        if len(self.knots) > 1:
            ramps = np.clip((predictions - self.knots[:-1]) / np.diff(self.knots), 0.0, 1.0)
            reach = reach + ramps @ np.diff(self.factors, axis=0)
        if self.network is not None:
            logs = np.clip(layer_sums(self.network, x)[-1], -0.5, 0.5)
            reach = reach * np.exp(LOG_SCALE_UNIT * logs)
        ends = np.where(np.isinf([task.lowest, task.highest]), [-np.inf, np.inf], self.open_ends)
        is_open = (predictions - ends) * np.array([-1.0, 1.0]) > 0.0
        return np.where(is_open, np.inf, reach * task.noise(predictions))


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a fit leaves, and a model file holds.

    Attributes:
        schema: How the training table was read.
        named: Whether the columns had names of their own.
        centre: The mean of each feature in training, which explanations start from.
        importances: Each column's share of the effect on the training rows.
        groups: What is known of the groups, if the rows came in groups.
        ordered: Whether the rows came in an order.
        importances_notice: What to tell a user who reads the importances, if they are stand-ins.
    """

    model: Model
    schema: Schema
    path: LambdaPath
    certificate: Certificate
    seen: KnownRows
    base: float
    target: str | None
    named: bool
    centre: Floats
    importances: Floats
    scope: Scope
    error_scale: ErrorScale | None = None
    calibration: Calibration | None = None
    groups: KnownGroups | None = None
    ordered: bool = False
    importances_notice: str | None = None

    @cached_property
    def full_schema(self) -> Schema:
        """The schema, with the categories and classes that the model knows."""
        columns = []
        for field, column in zip(self.schema.columns, self.model.encoding.columns, strict=True):
            levels = column.levels + column.pooled if isinstance(column, Categorical) else ()
            used = column.size > 0 or isinstance(column, Exposure)
            columns.append(replace(field, levels=levels, used=used))
        target, classes = self.schema.target, tuple(self.model.task.class_texts)
        return Schema(tuple(columns), target and replace(target, levels=classes))
