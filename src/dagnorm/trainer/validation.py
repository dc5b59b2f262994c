"""Choosing λ by cross-validation, and blending the networks of several such searches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.trainer.context import Trainer
from dagnorm.trainer.descent import descend
from dagnorm.trainer.path import LambdaPath
from dagnorm.trainer.problem import MOST_STEPS, Problem, Regulariser
from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.surgery import laid_out, path_price
from dagnorm.trainer.weights import Weights

_NOISE = 1.005  # errors that differ by less than this factor count as level
_BLEND_PARTS = 8
_BETTER, _FAR_BETTER = 0.85, 0.5
_PRICE_OF_A_WALK = 1.005  # each one in a blend makes the model larger, and must earn that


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


class Stop(NamedTuple):
    """One network for each fold, each row's output from the one that left it out, and its loss."""

    lam: float
    members: list[Weights]
    outputs: Floats
    errors: Floats

    @property
    def error(self) -> float:
        return float(self.errors.mean())

    def beats(self, other: Stop) -> bool:
        """Tell whether its error is lower by more than two standard errors, row for row."""
        gains = other.errors - self.errors
        return bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))


@dataclass(frozen=True, eq=False)
class Walk:
    """A walk down the λ path, with one regulariser for each fold."""

    problem: Problem
    folds: NDArray[np.intp]
    regularisers: Sequence[Regulariser]
    stops: list[Stop] = field(default_factory=list)

    @property
    def chosen(self) -> int:
        return int(np.argmin([stop.error for stop in self.stops]))

    @property
    def best(self) -> Stop:
        return self.stops[self.chosen]

    def take(
        self,
        trainer: Trainer,
        spec: NetworkSpec,
        levels: Sequence[float],
        start: Sequence[Weights] = (),
    ) -> Walk:
        """Train at each level in turn, each time from the last, until the error stops falling."""
        members = list(start) or [self.problem.constant(spec)] * len(self.regularisers)
        for lam in levels:
            results = trainer.run_all(
                partial(_train_fold, member, self.problem, self.folds == fold, lam, trainer.steps,
                        trainer.seed(), widths=spec.widths, regulariser=self.regularisers[fold])
                for fold, member in enumerate(members)
            )  # fmt: skip
            members, outputs = (
                [member for member, _ in results],
                np.empty(self.problem.targets.shape),
            )
            for fold, (_, left_out) in enumerate(results):
                outputs[self.folds == fold] = left_out
            self.stops.append(Stop(lam, members, outputs, self.problem.errors(outputs)))
            trainer.advance(0.035)
            errors = [stop.error for stop in self.stops]
            rises = errors[-1] > _NOISE * min(errors)
            if len(errors) > 2 and (rises or _NOISE * min(errors) > min(errors[:-2])):
                break
        return self

    def wants_more_steps(self, trainer: Trainer, spec: NetworkSpec) -> bool:
        """Whether longer runs at lower λ validate far better, as with collinear columns.

        A short trial, which most tables fail, comes before the costly one.
        """
        if 3 * trainer.steps > MOST_STEPS:
            return False
        seeds = np.random.default_rng(0)  # so that the later seeds do not depend on the trials
        best = trial = self.best
        for steps, share in (3 * trainer.steps, _BETTER), (MOST_STEPS, _FAR_BETTER):
            longer = replace(trainer, steps=steps, seeds=seeds)
            trial = replace(self, stops=[]).take(longer, spec, [trial.lam / 9], trial.members).best
            if not (trial.beats(best) and trial.error < share * best.error):
                return False
        return True

    def laid_into(self, spec: NetworkSpec) -> Walk:
        """Return a walk of two-layer networks as the same functions in another architecture."""
        if self.best.members[0].spec.architecture == spec.architecture:
            return self
        price = path_price(spec, self.problem.base)
        stops = [
            Stop(lam / price, [laid_out(member, spec) for member in members], outputs, errors)
            for lam, members, outputs, errors in self.stops
        ]
        return replace(self, stops=stops)

    def finish(self, trainer: Trainer, problem: Problem) -> list[Weights]:
        """Return the best members after they have trained on all rows of a problem like ours."""
        steps = trainer.final_steps(problem.n)
        return trainer.run_all(
            partial(descend, member, problem, self.best.lam, steps, trainer.seed(), regulariser=own)
            for member, own in zip(self.best.members, self.regularisers, strict=True)
        )

    def path(self) -> LambdaPath:
        stops = [(stop.lam, stop.error, stop.members) for stop in self.stops]
        return LambdaPath.through(stops, self.chosen, "validation", self.problem.base)


def _train_fold(
    member: Weights, problem: Problem, left_out: NDArray[np.bool_], *given: Any, **options: Any
) -> tuple[Weights, Floats]:
    member = descend(member, problem, *given, rows=np.flatnonzero(~left_out), **options)
    return member, member.predict(problem.x[left_out])


def blend(walks: Sequence[Walk]) -> tuple[Floats, Stop]:
    """Return the shares of the walks whose mixture validates best, and that mixture's results."""
    problem, outputs = walks[0].problem, np.array([walk.best.outputs for walk in walks])

    def mixed(shares: Floats) -> Stop:
        together = np.tensordot(shares, outputs, 1)
        return Stop(math.nan, [], together, problem.errors(together))

    picks = combinations_with_replacement(range(len(walks)), _BLEND_PARTS)
    options = [np.bincount(pick, minlength=len(walks)) / _BLEND_PARTS for pick in picks]
    shares = min(options, key=lambda s: mixed(s).error * _PRICE_OF_A_WALK ** np.count_nonzero(s))
    return shares, mixed(shares)
