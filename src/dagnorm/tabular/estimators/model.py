"""All that a fit leaves: the model, and what its certificate, intervals and explanations need."""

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
from dagnorm.tabular.estimators.profiles import Profile
from dagnorm.tabular.estimators.scope import Scope
from dagnorm.tabular.features.columns import Categorical, Exposure
from dagnorm.tabular.targets import NumberTarget, Target
from dagnorm.tabular.targets.base import RowMatrix
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.weights import Weights

LOG_SCALE_UNIT = 10
"""The change in the logarithm of the error scale for a change of 1 in its network's output."""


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

    def reach(self, target: Target, x: RowMatrix, predictions: RowMatrix) -> RowMatrix:
        """Return the reach down and up, as (rows, 2), for the features x."""
        assert isinstance(target, NumberTarget)
        reach = 0.0 * predictions + self.factors[0]
        if len(self.knots) > 1:
            ramps = np.clip((predictions - self.knots[:-1]) / np.diff(self.knots), 0.0, 1.0)
            reach = reach + ramps @ np.diff(self.factors, axis=0)
        if self.network is not None:
            logs = np.clip(self.network.forward(x).outputs, -0.5, 0.5)
            reach = reach * np.exp(LOG_SCALE_UNIT * logs)
        # An interval can stay open on one side only if the labels have a limit there.
        has_no_limit = np.isinf([target.lowest, target.highest])
        ends = np.where(has_no_limit, [-np.inf, np.inf], self.open_ends)
        is_open = (predictions - ends) * np.array([-1.0, 1.0]) > 0.0
        return np.where(is_open, np.inf, reach * target.noise(predictions))


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a fit leaves, and a model file holds.

    Attributes:
        schema: How the training table was read.
        seen: Recognises the training rows, so that they are not certified as new.
        base: The factor by which a ReLU weighted the paths through it, in training.
        named: Whether the columns had names of their own.
        centre: The mean of each feature in training, which explanations start from.
        importances: Each column's share of the effect on the training rows.
        scope: The rows that the calibration covers.
        groups: What is known of the groups, if the rows came in groups.
        ordered: Whether the rows came in an order.
        importances_notice: What to tell a user who reads the importances, if they are stand-ins.
        profiles: How each column that the model reads was distributed in training, if known.
    """

    model: Model
    schema: Schema
    certificate: Certificate
    seen: KnownRows
    base: float
    target_name: str | None
    named: bool
    centre: Floats
    importances: Floats
    scope: Scope
    error_scale: ErrorScale | None = None
    calibration: Calibration | None = None
    groups: KnownGroups | None = None
    ordered: bool = False
    importances_notice: str | None = None
    profiles: tuple[Profile | None, ...] | None = None

    @cached_property
    def full_schema(self) -> Schema:
        """The schema, with the categories and classes that the model knows."""
        columns = []
        for field, column in zip(self.schema.columns, self.model.encoding.columns, strict=True):
            levels = column.levels + column.pooled if isinstance(column, Categorical) else ()
            used = column.size > 0 or isinstance(column, Exposure)
            columns.append(replace(field, levels=levels, used=used))
        labels = self.schema.target
        if labels is not None:
            labels = replace(labels, levels=tuple(self.model.target.class_texts))
        return Schema(tuple(columns), labels)
