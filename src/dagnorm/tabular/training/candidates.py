"""The kinds of network that the search tries. Their constants were chosen on public tables.

Each function cross-validates one kind, and returns its best result.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.context import FitContext
from dagnorm.tabular.training.descent import RunOptions
from dagnorm.tabular.training.problem import TableProblem, lambda_grid
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import add_dense_neurons, convert_inputs
from dagnorm.tabular.training.validation import CVResult, Stage, best_along_path, cross_validate
from dagnorm.tabular.training.weights import Weights

_RIDGE_GRID = 4.0 ** np.arange(9)  # what the first L2 penalty is divided by
_LINEAR_TRAVEL, _MOST_LINEAR_RATE = 5, 0.05  # the learning rate is the travel over the steps
_LEAST_LEVEL_SHARE = 1e-3

# With cheap weights to the outputs, more ReLUs survive and each reads fewer features. Their mean
# then varies less from one sample to the next.
_SPARSE = RunOptions(output_penalty_factor=0.2)
_SMOOTH = replace(_SPARSE, dropout=0.1, weight_decay=0.2)
_SMOOTH_RAMP_PRICE, _SHARP_RAMP_PRICE = 1.5, 5
_SMOOTH_STEPS = 0.7  # times the usual steps
_SMOOTH_TOP, _SMOOTH_RATIO = 0.17, 4  # its path of λ, as `lambda_grid` takes it
_SMOOTH_RAMPS = ((30, 12), (200, 4))  # (up to this many columns, ramps for each)
_IMPORTANCE_POWER = 0.9  # a column's paths cost its importance to minus this power

_DEEP = RunOptions(dropout=0.1, weight_decay=0.3, rate=0.015)
_DEEP_STEPS = 1.5  # times the usual steps
_DEEP_LAMBDA = 0.01  # times the smooth candidate's, for two blocks at base 3
_DEEP_RAMP_PRICE = 2
_DEEP_RAMP_RATE, _DEEP_LEVEL_RATE = 0.3, 2  # fast ramps would learn the rows by heart
_LAYER_GROWTH = 6  # a dense layer multiplies the path norm by about this, and by the base
_WORTH_DOUBLING = 0.88  # the steps double again while the loss falls below this share of itself
_MOST_DOUBLINGS = 3


class EarlyFindings(NamedTuple):
    """What the smooth and the linear candidate found out, for the later ones to build on.

    Attributes:
        importances: Shaped (folds, columns), from 0 to about 1. Each fold's come from the network
            that did not train on it, so that its validation stays fair.
        linear: The linear candidate, if later networks are to start from it and keep its shortcuts.
    """

    importances: Floats
    linear: CVResult | None

    def starts(self, problem: TableProblem, spec: NetworkSpec) -> list[Weights]:
        """Return each fold's network without ReLUs: the linear model, or else the constant."""
        constant = problem.constant(spec)
        if self.linear is None or not spec.has_shortcuts:
            return [constant] * len(self.importances)
        convert = partial(self.linear.problem.encoding.convert, finer=problem.encoding)
        return [constant.like(convert_inputs(one, convert).flat) for one in self.linear.members]

    def prices(self, problem: TableProblem, ramp_price: float) -> Floats:
        """Return each fold's price of each feature. Unimportant columns cost more."""
        prices = self.importances[:, problem.encoding.owners] ** -_IMPORTANCE_POWER
        return prices * np.where(problem.is_ramp, ramp_price, 1)

    def ridge(self, problem: TableProblem) -> Floats | None:
        """Return the L2 penalty that the linear candidate chose, if its shortcuts are kept."""
        return None if self.linear is None else problem.ridge(self.linear.stage.lam)


def linear(context: FitContext, problem: TableProblem, steps: int) -> CVResult:
    """Only shortcuts, under an L2 penalty: ridge regression. It suits many columns that all matter.

    It pays no path norm, so each stage's ``lam`` holds the strength of the L2 penalty.
    """
    folds = problem.fold_count
    # A rare level is seldom in a batch, so its weight must move further when it is.
    level_rates = np.maximum(problem.centre, _LEAST_LEVEL_SHARE) ** -0.25
    options = RunOptions(
        centre=problem.centre,
        rate_factors=np.where(problem.is_level, level_rates, problem.scales),
        rate=min(_LINEAR_TRAVEL / steps, _MOST_LINEAR_RATE),
    )
    # Where a linear model explains a share R² of the variance, the best strength is about
    # columns/rows · (1 − R²)/R². This starts at R² = 1/4, where the last factor is 3.
    strengths = 3 * len(problem.encoding.columns) / problem.n / _RIDGE_GRID
    stages = (
        Stage(strength, steps, [replace(options, ridge=problem.ridge(strength))] * folds)
        for strength in strengths
    )
    start = problem.constant(NetworkSpec("densenet", problem.x.d, (0,), problem.targets.shape[1]))
    return best_along_path(context, problem, [start] * folds, stages)


def smooth_ramps(encoding: Encoding) -> list[int]:
    """Return how many ramps each column gets in the smooth candidate."""
    columns = len(encoding.columns)
    for most_columns, ramps in _SMOOTH_RAMPS:
        if columns <= most_columns:
            return [ramps] * columns
    return [0] * columns


def smooth(context: FitContext, problem: TableProblem, spec: NetworkSpec) -> CVResult:
    """Two layers with dropout and weight decay. It suits many weak columns."""
    folds, steps = problem.fold_count, math.ceil(_SMOOTH_STEPS * context.steps)
    prices = np.where(problem.is_ramp, _SMOOTH_RAMP_PRICE, 1)
    options = replace(_SMOOTH, prices=prices, centre=problem.centre, rate_factors=_speeds(problem))
    grid = lambda_grid(problem, _SMOOTH_TOP, _SMOOTH_RATIO)
    stages = (Stage(lam, steps, [options] * folds, spec.widths) for lam in grid)
    return best_along_path(context, problem, [problem.constant(spec)] * folds, stages)


def sharp(
    context: FitContext,
    problem: TableProblem,
    spec: NetworkSpec,
    findings: EarlyFindings,
    *,
    steps: int,
    top: float,
) -> CVResult:
    """Two layers in which unimportant columns cost more. It suits a few strong columns.

    The path of λ starts at ``top``, as `lambda_grid` takes it.
    """
    if findings.linear is not None:
        spec = replace(spec, architecture="densenet")  # one block, with shortcuts
    prices = findings.prices(problem, _SHARP_RAMP_PRICE)
    ridge = findings.ridge(problem)
    common = replace(_SPARSE, centre=problem.centre, ridge=ridge, rate_factors=_speeds(problem))
    options = [replace(common, prices=fold_prices) for fold_prices in prices]
    stages = (Stage(lam, steps, options, spec.widths) for lam in lambda_grid(problem, top))
    # Beside a linear model, hardly any ReLU pays for itself in the first stages.
    fewest_stages = 2 if findings.linear is None else 3
    return best_along_path(context, problem, findings.starts(problem, spec), stages, fewest_stages)


def lighter(spec: NetworkSpec, findings: EarlyFindings) -> NetworkSpec:
    """Halve the later layers, and leave out the shortcuts unless the linear model needs them."""
    first, *later = spec.widths
    spec = replace(spec, widths=(first, *(math.ceil(width / 2) for width in later)))
    if findings.linear is None and later:
        return replace(spec, architecture="fully_connected")
    return spec


def deep(
    context: FitContext,
    problem: TableProblem,
    spec: NetworkSpec,
    findings: EarlyFindings,
    smooth_lam: float,
) -> CVResult:
    """A deep network from a dense random start. It suits columns that act together."""
    owners = problem.encoding.owners
    rng = np.random.default_rng(context.seed())
    common = replace(_DEEP, centre=problem.centre, ridge=findings.ridge(problem))
    starts = findings.starts(problem, spec)
    members, options = [], []
    prices = findings.prices(problem, _DEEP_RAMP_PRICE)
    rates = np.select([problem.is_ramp, problem.is_level], [_DEEP_RAMP_RATE, _DEEP_LEVEL_RATE], 1)
    for start, importances, fold_prices in zip(starts, findings.importances, prices, strict=True):
        # An important column starts with larger weights, and they move faster.
        scales = problem.scales * np.sqrt(importances[owners])
        fan_in = importances[np.unique(owners)].sum()
        spreads = scales * ~problem.is_ramp
        members.append(add_dense_neurons(start, spec.widths, spreads, problem.centre, fan_in, rng))
        options.append(replace(common, prices=fold_prices, rate_factors=scales * rates))

    # Keep the penalty the same share of the loss, whatever the depth and the base.
    growth = (_LAYER_GROWTH * problem.base) ** (len(spec.widths) - 1) / (_LAYER_GROWTH * 3)
    stage = Stage(
        _DEEP_LAMBDA * smooth_lam / growth, math.ceil(_DEEP_STEPS * context.steps), options
    )
    return cross_validate(context, problem, members, stage)


def train_longer(context: FitContext, start: CVResult) -> CVResult | None:
    """Train on, each time twice as long and with less penalty. Return None if that gains nothing.

    Only two folds continue: where more training helps, longer runs help more than further folds.
    """
    best = start
    for _ in range(_MOST_DOUBLINGS):
        options = [
            replace(old, dropout=old.dropout / 2, weight_decay=old.weight_decay / 2)
            for old in best.stage.options
        ]
        stage = Stage(best.stage.lam / 4, 2 * best.stage.steps, options)
        result = cross_validate(context, best.problem, best.members[:2], stage)
        ratio = result.loss_over(best)
        if ratio < 1:
            best = result
        if ratio > _WORTH_DOUBLING or context.deadline.has_passed:
            break
    return None if best is start else best


def _speeds(problem: TableProblem) -> Floats:
    """Return factors on the learning rate, so that a number which varies little moves faster."""
    return np.sqrt(problem.scales)
