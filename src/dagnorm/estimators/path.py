"""The λ path: the record of it, and what every walk along it shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from joblib import Parallel, delayed

from dagnorm.arrays import Floats
from dagnorm.estimators.model import Model
from dagnorm.estimators.settings import Settings
from dagnorm.tables.encoding import ColumnValues, Encoding
from dagnorm.trainer.descent import FoldGroup, Problem, descend
from dagnorm.trainer.stack import Stack

STAGES = 12
Criterion = Literal["validation", "certificate", "training"]


@dataclass(frozen=True)
class LambdaPath:
    """The networks along the path, from the largest λ to the smallest.

    Attributes:
        lam: Each λ of ``J = R_S + λ P/√n``.
        error: A risk (half the MSE on the unit scale), as ``criterion`` says.
        norm: The weighted path norm.
        size: The number of weights and biases that are not zero.
        chosen: The index of the λ that was kept.
        criterion: Whether ``error`` is cross-validated, an estimate of the compression bound,
            or the risk on the training rows.
    """

    lam: tuple[float, ...]
    error: tuple[float, ...]
    norm: tuple[float, ...]
    size: tuple[int, ...]
    chosen: int
    criterion: Criterion

    @classmethod
    def through(
        cls, stops: Sequence[tuple[float, float, Stack]], chosen: int, by: Criterion, base: float
    ) -> LambdaPath:
        """Describe the λ, the error and the network at each stop."""
        lam, error, networks = zip(*stops, strict=True)
        norm = tuple(network.norm(base) for network in networks)
        size = tuple(int(network.flat.count_nonzero()) for network in networks)
        return cls(lam, error, norm, size, chosen, by)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> LambdaPath:
        series: dict[str, Any] = {k: tuple(document[k]) for k in ("lam", "error", "norm", "size")}
        return cls(**document | series)


@dataclass(frozen=True)
class Outcome:
    """What a search arrives at. ``relus`` counts those that were trained, dead or alive."""

    model: Model
    path: LambdaPath
    relus: int


@dataclass(frozen=True)
class FitContext:
    """The rows, in random order, and the settings of one fit."""

    values: ColumnValues
    y: Floats
    settings: Settings
    seeds: np.random.Generator
    advance: Callable[[float], None]

    @property
    def steps(self) -> int:
        """The optimiser's steps at each λ."""
        return self.settings.steps or min(max(round(6 * math.sqrt(len(self.y))), 20), 800)

    def problem(
        self, encoding: Encoding, features: Any = slice(None), rows: int | None = None
    ) -> Problem:
        """Encode some of the features on the first ``rows``."""
        x = encoding.features([cells[:rows] for cells in self.values], features)
        y = encoding.targets(self.y)
        spread = max(float(y.std()), 1e-6)
        return Problem(x, y[:rows], spread, len(y), self.settings.base, str(self.settings.device))

    def ladder(self, problem: Problem, *, top: float = 1.0) -> list[float]:
        """Return values of λ that halve from ``top`` times the level of pure noise.

        A neuron pays for itself when its correlation with the residual exceeds ``λ ξ/√n``, and
        noise has a correlation of about ``spread/√n``.
        """
        layout = self.settings.layout(1)
        gates = 1 if layout.states else len(layout.widths)
        first = top * problem.spread * math.exp(-gates * math.log(self.settings.base))
        return [first / 2**stage for stage in range(STAGES)]

    def descend(
        self,
        teams: Sequence[FoldGroup],
        problem: Problem,
        lam: float,
        steps: int,
        *,
        grow: bool = True,
    ) -> tuple[list[FoldGroup], Floats]:
        """Train each team in a task of its own. The seeds are drawn here, in one order."""
        seeds = self.seeds.integers(2**63, size=len(teams)).tolist()
        results = Parallel(self.settings.n_jobs if len(teams) > 1 else 1)(
            delayed(descend)(team, problem, lam, steps, seed, grow=grow)
            for team, seed in zip(teams, seeds, strict=True)
        )
        return [team for team, _ in results], np.sum([errors for _, errors in results], axis=0)
