"""Cross-validation: training one network for each fold, and blending the networks of several."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm.tabular.training.context import Trainer
from dagnorm.tabular.training.descent import RunOptions, descend
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.weights import Weights

_LEVEL = 1.005  # losses that differ by less than this factor count as equal
_PROBED_ROWS = 4000
_BLEND_ROUNDS, _BLEND_CELLS = 10, 200_000
_PREFERENCE_FOR_EVEN_SHARES = 2.0


def assign_folds(n: int, folds: int, groups: NDArray[Any] | None = None) -> NDArray[np.intp]:
    """Return the fold of each of n shuffled rows. A group's rows all get the same one."""
    if groups is None:
        return np.arange(n) % folds
    codes = pd.factorize(groups)[0]
    sizes, loads = np.bincount(codes), np.zeros(folds, np.intp)
    fold_of = np.empty(len(sizes), np.intp)
    for group in np.argsort(-sizes, kind="stable"):
        fold_of[group] = lightest = loads.argmin()
        loads[lightest] += sizes[group]
    return fold_of[codes]


class Stage(NamedTuple):
    """One run for each fold. New neurons are drawn first, up to the ``widths``, if it has any."""

    lam: float
    steps: int
    options: Sequence[RunOptions]
    widths: tuple[int, ...] | None = None


class CVResult(NamedTuple):
    """The networks after a stage: one *member* for each fold, or for each of the first few.

    Attributes:
        outputs: Each row's, from the member that left it out, or NaN if there is none.
        errors: Each row's weighted loss at those outputs, or NaN.
    """

    stage: Stage
    members: list[Weights]
    outputs: Floats
    errors: Floats

    @property
    def error(self) -> float:
        return float(np.nanmean(self.errors))

    def loss_over(self, other: CVResult) -> float:
        """Return its loss over another's, on the rows that both validated."""
        rows = ~np.isnan(self.errors + other.errors)
        return float((self.errors[rows].sum() + 1e-300) / (other.errors[rows].sum() + 1e-300))


class CrossValidation(NamedTuple):
    problem: Problem
    folds: NDArray[np.intp]
    trainer: Trainer

    def train(self, members: Sequence[Weights], stage: Stage) -> CVResult:
        """Train each member on from where it is, without the rows of its fold."""
        results = self.trainer.run_all(
            partial(_train_fold, member, self.problem, self.folds == fold, stage, fold, seed)
            for fold, member in enumerate(members)
            for seed in [self.trainer.seed()]
        )
        outputs = np.zeros(self.problem.targets.shape)
        for fold, (_, left_out) in enumerate(results):
            outputs[self.folds == fold] = left_out
        errors, unvalidated = self.problem.errors(outputs), self.folds >= len(members)
        outputs[unvalidated] = errors[unvalidated] = np.nan
        self.trainer.advance(0.04)
        return CVResult(stage, [member for member, _ in results], outputs, errors)

    def path(self, members: Sequence[Weights], stages: Iterable[Stage]) -> list[CVResult]:
        """Train at each stage in turn, each time from the last, until the loss stops falling."""
        results: list[CVResult] = []
        for stage in stages:
            results.append(self.train(results[-1].members if results else members, stage))
            errors = [result.error for result in results]
            bar = _LEVEL * min(errors)
            if len(errors) > 2 and (errors[-1] > bar or min(errors[:-2]) < bar):
                break
        return results

    def training_over_validation(self, result: CVResult) -> float:
        """Return the first member's loss on some of its own rows, over the validation loss."""
        problem, rows = self.problem, np.flatnonzero(self.folds != 0)[:_PROBED_ROWS]
        losses = problem.loss.losses(
            result.members[0].predict(problem.x[rows]), problem.targets[rows]
        )
        return float(np.mean(losses * problem.weights[rows]) / (result.error or 1))


def best(results: Sequence[CVResult]) -> CVResult:
    return min(results, key=lambda result: result.error)


def _train_fold(
    member: Weights, problem: Problem, left_out: Mask, stage: Stage, fold: int, seed: int
) -> tuple[Weights, Floats]:
    rows, options = np.flatnonzero(~left_out), stage.options[fold]
    member = descend(
        member,
        problem,
        stage.lam,
        stage.steps,
        seed,
        widths=stage.widths,
        rows=rows,
        options=options,
    )
    return member, member.predict(problem.x[left_out])


def blend(problem: Problem, results: Sequence[CVResult]) -> tuple[Floats, Floats]:
    """Return the share of each result in the mean that validates best, and that mean's outputs.

    Each round adds one more vote for the result that helps most. On few rows the validation is
    noisy, so even shares are preferred, by an amount that fades as ``1/√rows``.
    """
    outputs = np.array([result.outputs for result in results])
    rows = np.flatnonzero(~np.isnan(outputs[:, :, 0]).any(axis=0))
    rows = rows[: _BLEND_CELLS // outputs.shape[2]]
    some, targets, weights = outputs[:, rows], problem.targets[rows], problem.weights[rows]

    def score(votes: Floats) -> float:
        shares = votes / votes.sum()
        loss = problem.loss.losses(np.tensordot(shares, some, 1), targets) @ weights
        return loss * (1 + _PREFERENCE_FOR_EVEN_SHARES * (shares @ shares) / math.sqrt(len(rows)))

    rounds = [np.zeros(len(results))]
    for _ in range(_BLEND_ROUNDS):
        rounds.append(min(rounds[-1] + np.eye(len(results)), key=score))
    votes = min(rounds[1:], key=score)
    shares = votes / votes.sum()
    return shares, np.tensordot(shares[votes > 0], outputs[votes > 0], 1)
