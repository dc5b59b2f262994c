"""Learning where a regressor errs more, so that its intervals can widen there."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.estimators.context import SEARCH_ROWS, FitContext
from dagnorm.estimators.model import LOG_SCALE_UNIT, Outcome
from dagnorm.trainer.context import ladder
from dagnorm.trainer.problem import Regulariser
from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.surgery import on_other_inputs, weighted_sum
from dagnorm.trainer.validation import Walk
from dagnorm.trainer.weights import Weights

_FEWEST_ROWS = 50
_FLOOR = 0.5  # of the median error: how small a tiny error was says nothing
_COLUMNS, _WIDTH = 16, 32


def fit_error_scale(context: FitContext, outcome: Outcome, importances: Floats) -> Weights | None:
    """Fit a small network to the logarithm of the errors, on the columns that matter most.

    The errors are those on left-out rows, where the search validated.
    """
    model = outcome.model
    if len(context.y) < _FEWEST_ROWS:
        return None
    # A column that does not move the prediction may still drive the noise.
    usable = [j for j in np.argsort(-importances, kind="stable") if model.encoding.columns[j].size]
    kept = [0 if j in usable[:_COLUMNS] else None for j in range(len(importances))]
    encoding = model.encoding.refined(context.values, kept)
    problem, outputs = context.problem(encoding, SEARCH_ROWS), outcome.left_out
    if outputs is None:
        outputs = model.outputs([cells[:SEARCH_ROWS] for cells in context.values])
    errors = np.abs(outputs.clip(-0.5, 0.5) - problem.targets)
    logs = np.log(errors + _FLOOR * np.median(errors) + 1e-3 * errors.mean() + 1e-12)
    targets = ((logs - logs.mean()) / LOG_SCALE_UNIT).clip(-0.5, 0.5)
    problem = replace(problem, targets=targets, weights=np.ones(len(targets)))

    trainer = replace(context.trainer, steps=context.trainer.steps // 2 + 1)
    walk = Walk(problem, context.folds[:SEARCH_ROWS] % 2, [Regulariser(dropout=0.1)] * 2)
    walk.take(
        trainer, NetworkSpec("two_layer", encoding.size, (_WIDTH,)), ladder(problem, top=1)[:7]
    )
    both = weighted_sum(walk.best.members, [0.5, 0.5])
    return on_other_inputs(both, partial(encoding.convert, finer=model.encoding))
