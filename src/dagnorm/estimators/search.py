"""Fitting for accuracy: at a given λ, or at the one that cross-validation picks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.estimators.model import Model
from dagnorm.estimators.path import STAGES, FitContext, LambdaPath, Outcome
from dagnorm.tables.encoding import Encoding
from dagnorm.tables.features import Numeric
from dagnorm.trainer.descent import FoldGroup, Problem, batch_rows
from dagnorm.trainer.stack import Stack
from dagnorm.trainer.surgery import spread_inputs, zero_network

SEARCH_ROWS = 100_000
_FAINT = 0.1  # a column is screened out below this share of the strongest one's effect
_RAMPED_COLUMNS, _MOST_RAMPS, _ROWS_PER_RAMP = 16, 16, 50


def forces_zero(targets: Floats, lam: float) -> bool:
    """Tell whether the zero network minimises J, as it does when ``λ/√n ≥ mean |y − 1/2|``."""
    return lam / math.sqrt(len(targets)) >= float(np.abs(targets).mean())


def unit_risk(network: Stack, problem: Problem) -> float:
    """Return half the MSE of the clipped output."""
    single = network.like(network.flat.float())
    output = single.predict(torch.from_numpy(problem.x))[0].numpy().clip(-0.5, 0.5)
    return float(np.mean((output - problem.y) ** 2)) / 2


def fit_at(job: FitContext, encoding: Encoding, lam: float) -> Outcome:
    """Minimise J at one λ with one network, warm-started from larger values."""
    problem, layout = job.problem(encoding), job.settings.layout(encoding.size)
    if forces_zero(problem.y, lam):
        stops = [(lam, zero_network(layout))]
    else:
        teams, stops = [FoldGroup.untrained(layout, 1, problem)], []
        ladder = [larger for larger in job.ladder(problem) if larger > lam]
        for level in [*ladder, lam]:
            steps = job.steps if level > lam else _final_steps(job)
            teams, _ = job.descend(teams, problem, level, steps)
            stops.append((level, problem.network(teams)))
            job.advance(1 / (len(ladder) + 1))
    risks = [(level, unit_risk(network, problem), network) for level, network in stops]
    path = LambdaPath.through(risks, len(stops) - 1, "training", job.settings.base)
    return Outcome(Model(encoding, stops[-1][1]), path, sum(layout.widths))


@dataclass(frozen=True)
class _Walk:
    """One walk along the path, in which each fold's member reads its own choice of ``columns``."""

    encoding: Encoding
    columns: NDArray[np.bool_]
    features: NDArray[np.intp]
    problem: Problem
    stops: list[tuple[float, list[FoldGroup], Floats]]

    @property
    def best(self) -> int:
        return int(np.argmin([errors.mean() for _, _, errors in self.stops]))

    def beats(self, other: _Walk) -> bool:
        """Tell whether its error is lower by more than one standard error, row for row."""
        gains = other.stops[other.best][2] - self.stops[self.best][2]
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))

    def effects(self) -> Floats:
        """Return how much each column moves each member: its RMS slope times its spread."""
        effects, owners = np.zeros(self.columns.shape), self.encoding.owners[self.features]
        x = torch.tensor(self.problem.x[:2000], requires_grad=True)
        members = [
            t.stack.like(row[None]) for t in self.stops[self.best][1] for row in t.stack.flat
        ]
        for member, effect in zip(members, effects, strict=True):
            with torch.enable_grad():
                (slopes,) = torch.autograd.grad(member.predict(x).sum(), x)
            np.add.at(effect, owners, (slopes.square().mean(0) * x.var(0)).numpy())
        return np.sqrt(effects)


def fit_validated(job: FitContext, encoding: Encoding, *, refine: bool) -> Outcome:
    """Choose λ, the columns and, if it may ``refine`` the encoding, whether to add ramps.

    Each fold screens the columns with its own member, so that its left-out rows stay fair. The
    members at the best λ then go on to train on every row, and their mean is the model.
    """
    everything = np.ones((min(job.settings.folds, len(job.y)), len(encoding.columns)), bool)
    kept = _walk(job, encoding, everything)
    effects = kept.effects()

    strong = effects >= _FAINT * effects.max(axis=1, keepdims=True)
    if strong.mean() <= 0.5 and (trial := _walk(job, encoding, strong)).beats(kept):
        kept = trial

    ramps = min(_MOST_RAMPS, len(job.y) // _ROWS_PER_RAMP)
    if refine and ramps > 1:
        ranked = np.argsort(-effects.mean(axis=0), kind="stable").tolist()
        numeric = [i for i in ranked if isinstance(encoding.columns[i], Numeric)]
        chosen = [i for i in numeric if kept.columns[:, i].any()][:_RAMPED_COLUMNS]
        finer = encoding.with_ramps(job.values, chosen, ramps)
        if finer != encoding and (trial := _walk(job, finer, kept.columns)).beats(kept):
            kept = trial

    lam, teams, _ = kept.stops[kept.best]
    problem = job.problem(kept.encoding, kept.features)
    teams = [replace(team, folds=None) for team in teams]
    teams, _ = job.descend(teams, problem, lam, _final_steps(job), grow=False)
    network = spread_inputs(problem.network(teams), torch.tensor(kept.features), kept.encoding.size)
    stops = [(at, float(errors.mean()) / 2, problem.network(t)) for at, t, errors in kept.stops]
    path = LambdaPath.through(stops, kept.best, "validation", job.settings.base)
    return Outcome(
        Model(kept.encoding, network), path, len(everything) * sum(teams[0].stack.layout.widths)
    )


def _walk(job: FitContext, encoding: Encoding, columns: NDArray[np.bool_]) -> _Walk:
    readable = columns[:, encoding.owners]
    features = np.flatnonzero(readable.any(axis=0))
    problem, layout = (
        job.problem(encoding, features, SEARCH_ROWS),
        job.settings.layout(len(features)),
    )
    # The teams depend on the data alone, never on n_jobs, so neither does the result.
    size, teams = len(columns) if problem.n < 1000 else 3, []
    for first in range(0, len(columns), size):
        folds = range(first, min(first + size, len(columns)))
        team = FoldGroup.untrained(layout, len(folds), problem)
        team.allowed.pairs[0][0].mul_(torch.tensor(readable[folds][:, None, features]))
        teams.append(replace(team, folds=folds, fold_count=len(columns)))
    walk = _Walk(encoding, columns, features, problem, [])
    for stage, lam in enumerate(job.ladder(problem)):
        teams, errors = job.descend(teams, problem, lam, job.steps)
        walk.stops.append((lam, teams, errors))
        job.advance(0.3 / STAGES)
        if stage - walk.best >= 2 and errors.mean() > 1.01 * walk.stops[walk.best][2].mean():
            break
    job.advance(0.3 * (1 - len(walk.stops) / STAGES))
    return walk


def _final_steps(job: FitContext) -> int:
    """Train for longer at the end, and see every row of a large table at least twice."""
    return max(3 * job.steps, 2 * len(job.y) // batch_rows(len(job.y)))
