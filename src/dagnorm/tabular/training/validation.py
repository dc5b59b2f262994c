"""Cross-validation: training one network for each fold, and blending the networks of several."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.training.context import FitContext
from dagnorm.tabular.training.descent import RunOptions, descend
from dagnorm.tabular.training.problem import Problem, TableProblem
from dagnorm.tabular.training.weights import Weights

_TIE = 1.005  # losses that differ by less than this factor count as equal
_TINY_LOSS = 1e-300  # makes the ratio of two losses of zero 1
PROGRESS_PER_STAGE = 0.05  # a typical search has about 20 stages
_STAGE_TIME_SHARE = 0.4  # the most that one stage takes of the time that its path has left
_PROBED_ROWS = 2000  # estimate a training loss
_BLEND_ROUNDS, _BLEND_CELLS = 10, 200_000


def assign_folds(n: int, folds: int, groups: NDArray[np.intp] | None = None) -> NDArray[np.intp]:
    """Return the fold of each of n shuffled rows. A group's rows all get the same one."""
    if groups is None:
        return np.arange(n) % folds
    codes = pd.factorize(groups)[0]
    group_sizes = np.bincount(codes)
    fold_sizes = np.zeros(folds, np.intp)
    fold_of_group = np.empty(len(group_sizes), np.intp)
    for group in np.argsort(-group_sizes, kind="stable"):  # the largest joins the smallest fold
        smallest = fold_sizes.argmin()
        fold_of_group[group] = smallest
        fold_sizes[smallest] += group_sizes[group]
    return fold_of_group[codes]


class Stage(NamedTuple):
    """One run of the optimiser for each fold.

    Attributes:
        options: Those of each fold's run.
        widths: If given, new neurons are added before the run, up to these widths.
    """

    lam: float
    steps: int
    options: Sequence[RunOptions]
    widths: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class CVResult:
    """The networks after a stage, and how they do on the rows that they did not train on.

    Attributes:
        members: One network for each fold, or for each of the first few folds.
        outputs: Each row's outputs from the member that left it out, or NaN if there is none.
        errors: Each row's weighted loss at those outputs, or NaN.
        tried: The result of every stage, if `best_along_path` chose this one.
    """

    problem: TableProblem
    stage: Stage
    members: list[Weights]
    outputs: Floats
    errors: Floats
    tried: Sequence[CVResult] = ()

    @property
    def error(self) -> float:
        """The validation loss."""
        return float(np.nanmean(self.errors))

    def loss_over(self, other: CVResult) -> float:
        """Return its loss over another's, on the rows that both validated."""
        rows = ~np.isnan(self.errors + other.errors)
        own, others = self.errors[rows].sum(), other.errors[rows].sum()
        return float((own + _TINY_LOSS) / (others + _TINY_LOSS))

    def training_over_validation(self) -> float:
        """Return the first member's training loss over the validation loss. Low means overfit."""
        problem = self.problem
        rows = np.flatnonzero(problem.folds != 0)[:_PROBED_ROWS]
        outputs = self.members[0].predict(problem.x[rows])
        losses = problem.loss.losses(outputs, problem.targets[rows])
        return float(np.mean(losses * problem.weights[rows]) / (self.error or 1))


def cross_validate(
    context: FitContext, problem: TableProblem, members: Sequence[Weights], stage: Stage
) -> CVResult:
    """Train each member further, without the rows of its fold, and score it on those rows."""
    seconds = context.seconds_for_each(len(members))
    tasks = [
        partial(_train_fold, member, problem, stage, fold, context.seed(), seconds)
        for fold, member in enumerate(members)
    ]
    trained = []
    outputs = np.zeros(problem.targets.shape)
    for fold, (member, left_out) in enumerate(context.run_all(tasks)):
        trained.append(member)
        outputs[problem.folds == fold] = left_out
    errors = problem.errors(outputs)
    unvalidated = problem.folds >= len(members)
    outputs[unvalidated] = errors[unvalidated] = np.nan
    context.advance(PROGRESS_PER_STAGE)
    return CVResult(problem, stage, trained, outputs, errors)


def best_along_path(
    context: FitContext,
    problem: TableProblem,
    members: Sequence[Weights],
    stages: Iterable[Stage],
    fewest_stages: int = 2,
) -> CVResult:
    """Go through the stages, each starting from the last, and return the best result.

    After the ``fewest_stages`` it stops as soon as the loss rises, or two stages gain nothing.
    """
    results: list[CVResult] = []
    for stage in stages:
        stage_context = context.with_time_share(_STAGE_TIME_SHARE)
        results.append(cross_validate(stage_context, problem, members, stage))
        members = results[-1].members
        if context.deadline.has_passed:
            break
        if len(results) >= fewest_stages and _has_stalled([result.error for result in results]):
            break
    best = min(results, key=lambda result: result.error)
    return replace(best, tried=results)


def _has_stalled(errors: Sequence[float]) -> bool:
    near_best = _TIE * min(errors)
    return errors[-1] > near_best or min(errors[:-2], default=math.inf) < near_best


def _train_fold(
    member: Weights, problem: TableProblem, stage: Stage, fold: int, seed: int, seconds: float
) -> tuple[Weights, Floats]:
    """Return the trained member, and its outputs on the rows of its fold."""
    left_out = problem.folds == fold
    member = descend(
        member,
        problem,
        stage.lam,
        stage.steps,
        seed,
        widths=stage.widths,
        rows=np.flatnonzero(~left_out),
        options=stage.options[fold],
        seconds=seconds,
    )
    return member, member.predict(problem.x[left_out])


def blend(problem: Problem, results: Sequence[CVResult]) -> tuple[Floats, Floats]:
    """Return the share of each result in the mean that validates best, and that mean's outputs.

    Each round adds one more vote for the result that helps most.
    """
    outputs = np.array([result.outputs for result in results])
    rows = np.flatnonzero(~np.isnan(outputs[:, :, 0]).any(axis=0))
    rows = rows[: _BLEND_CELLS // outputs.shape[2]]
    some, targets, weights = outputs[:, rows], problem.targets[rows], problem.weights[rows]

    def score(votes: Floats) -> float:
        shares = votes / votes.sum()
        return float(problem.loss.losses(np.tensordot(shares, some, 1), targets) @ weights)

    votes, rounds = np.zeros(len(results)), []
    for _ in range(_BLEND_ROUNDS):
        with_one_more = votes + np.eye(len(results))  # a row for each result that may get it
        votes = min(with_one_more, key=score)
        rounds.append(votes)
    votes = min(rounds, key=score)
    shares = votes / votes.sum()
    return shares, np.tensordot(shares[votes > 0], outputs[votes > 0], 1)
