"""Telling the user why a fit ended as a constant."""

from __future__ import annotations

import math

import numpy as np

from dagnorm._common.errors import notify
from dagnorm._common.wording import argument
from dagnorm.report.loss_wording import WORDING
from dagnorm.tabular.training.minimise import zero_network_limit
from dagnorm.tabular.training.problem import TableProblem
from dagnorm.tabular.training.training_set import SEARCH_ROWS, TrainingSet

_CHECKED_CELLS, _FEWEST_CHECKED_ROWS = 10**7, 1000
_MARGIN = 2  # standard deviations above the largest score that chance would give


def note_constant_fit(data: TrainingSet, select: str) -> None:
    """Give a notice, unless the constant is right because no column tells anything."""
    problem = data.problem(data.base_encoding, SEARCH_ROWS)
    lam = data.fixed_lambda(data.base_encoding)
    auto = argument("lam", "auto")
    if lam is not None:
        limit = zero_network_limit(problem, lam)
        if problem.n <= limit < math.inf:
            notify(
                f"At lam = {lam:.4g} and {problem.n:,} rows the zero network minimises the "
                f"objective, so the model predicts {WORDING[data.target.name].at_zero}. That lasts "
                f"up to at least {limit:,.0f} rows. Use {auto}."
            )
            return

    column = _correlated_column(problem)
    if column is None:
        return
    if select == "certificate":
        remedy = f"No network earns its bits on so few rows: use {argument('holdout', 0.2)}"
    elif lam is None:
        remedy = "Use more steps"
    else:
        remedy = f"Use {auto}, or a smaller λ or depth"
    notify(
        f"The fit collapsed to a constant, although a linear model of {column!r} does better. "
        f"{remedy}."
    )


def _correlated_column(problem: TableProblem) -> str | None:
    """Name the column most correlated with the constant's residuals, if that is beyond chance."""
    encoding = problem.encoding
    rows = slice(max(_CHECKED_CELLS // encoding.size, _FEWEST_CHECKED_ROWS))
    x, weights = problem.x[rows].dense(), problem.weights[rows]
    x = x - weights @ x / (weights.sum() or 1)
    residuals = problem.residuals(rows=rows) * weights[:, None]
    z_scores = np.abs(x.T @ residuals) / (np.sqrt((x**2).T @ residuals**2) + 1e-12)
    largest_by_chance = math.sqrt(2 * math.log(2 * z_scores.size))
    if z_scores.max() > largest_by_chance + _MARGIN:
        return encoding.names[encoding.owners[z_scores.max(axis=1).argmax()]]
    return None
