"""The kinds of network that the search tries. Their constants were chosen on public tables."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.context import Trainer
from dagnorm.tabular.training.descent import RunOptions
from dagnorm.tabular.training.effects import effects, sample_rows
from dagnorm.tabular.training.problem import Problem, lambda_grid
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import drawn_densely, on_other_inputs
from dagnorm.tabular.training.training_set import SEARCH_ROWS, TrainingSet
from dagnorm.tabular.training.validation import CrossValidation, CVResult, Stage, best
from dagnorm.tabular.training.weights import Weights

# With cheap biases and cheap weights to the outputs, more ReLUs survive and each reads fewer
# features. Their mean then varies less from one sample to the next.
_SPARSE = RunOptions(bias_price=0.2, output_penalty_factor=0.2)
_IMPORTANCE_POWER = 0.9  # a column's paths cost its importance to minus this power
_DEEP = RunOptions(dropout=0.1, weight_decay=0.3, rate=0.01)
_DEEP_STRENGTH = 1e-5  # the factor on P for two blocks at base 3, when the loss is of size 1
_WORTH_DOUBLING = 0.88  # the steps double again while the loss falls below this share of itself
_MOST_DOUBLINGS = 4
_MANY_ROWS = 50_000  # above this two folds validate a deep network well, at less cost


@dataclass(frozen=True, eq=False)
class Features:
    """One refinement of the encoding, and the rows of the search in its features."""

    data: TrainingSet
    trainer: Trainer
    encoding: Encoding

    @cached_property
    def problem(self) -> Problem:
        return self.data.problem(self.encoding, SEARCH_ROWS)

    @cached_property
    def validation(self) -> CrossValidation:
        return CrossValidation(self.problem, self.data.folds[:SEARCH_ROWS], self.trainer)

    @cached_property
    def sample(self) -> Floats:
        return self.problem.x[sample_rows(len(self.problem.x), self.encoding)].dense()

    @cached_property
    def centre(self) -> Floats:
        return self.sample.mean(axis=0, dtype=float)

    @cached_property
    def is_ramp(self) -> Mask:
        return self.problem.x.ramp_counts > 0

    @cached_property
    def is_level(self) -> Mask:
        kinds = np.array([column.kind for column in self.encoding.columns])
        return kinds[self.encoding.owners] == "category"

    @cached_property
    def scales(self) -> Floats:
        """The factors that standardise the numbers. Ramps and levels stay as they are."""
        spreads = np.maximum(self.sample.std(axis=0, dtype=float), 0.1)
        return np.where(self.is_ramp | self.is_level, 1, 1 / spreads)

    def ridge(self, strength: float) -> Floats:
        """Return an L2 penalty on the shortcuts from the standardised features, but for ramps."""
        return strength * ~self.is_ramp / self.scales**2


@dataclass(frozen=True, eq=False)
class Candidate:
    """One kind of network, with the result of each stage that it went through."""

    features: Features
    results: list[CVResult]

    @cached_property
    def best(self) -> CVResult:
        return best(self.results)

    def effects(self) -> Floats:
        """Return how far each column moves the outputs of each fold's network."""
        encoding, x = self.features.encoding, self.features.sample[:500]
        return np.array([effects(encoding, member, x) for member in self.best.members])


class Findings(NamedTuple):
    """What the first candidates found out, for the later ones to build on.

    Attributes:
        importances: Each column's, from 0 to about 1, as each fold found it without its own rows.
        linear: The linear candidate, if later networks are to start from it and keep its shortcuts.
    """

    importances: Floats
    linear: Candidate | None

    def starts(self, features: Features, spec: NetworkSpec) -> list[Weights]:
        """Return each fold's network without ReLUs: the linear model, or else the constant."""
        constant = features.problem.constant(spec)
        if self.linear is None or not spec.has_shortcuts:
            return [constant] * len(self.importances)
        convert = partial(self.linear.features.encoding.convert, finer=features.encoding)
        members = self.linear.best.members
        return [constant.like(on_other_inputs(member, convert).flat) for member in members]

    def ridge(self, features: Features) -> Floats | None:
        return None if self.linear is None else features.ridge(self.linear.best.stage.lam)


def linear(features: Features, steps: int) -> Candidate:
    """Only shortcuts, under an L2 penalty: ridge regression. It suits many columns that all matter.

    It has no path norm to pay, so each stage's ``lam`` holds the strength of the L2 penalty.
    """
    problem, folds = features.problem, features.data.fold_count
    # A rare level is seldom in a batch, so its weight must move further when it is.
    for_levels = np.maximum(features.centre, 1e-3) ** -0.25
    options = RunOptions(
        centre=features.centre,
        rate_factors=np.where(features.is_level, for_levels, features.scales),
        rate=min(5 / steps, 0.05),
    )
    # Where a linear model explains a share R² of the variance, the best strength is about
    # columns/rows · (1 − R²)/R². This starts at R² = 1/4.
    strengths = 3 * len(features.encoding.columns) / problem.n / 4.0 ** np.arange(9)
    stages = (
        Stage(strength, steps, [replace(options, ridge=features.ridge(strength))] * folds)
        for strength in strengths
    )
    start = problem.constant(NetworkSpec("densenet", problem.x.d, (0,), problem.targets.shape[1]))
    return Candidate(features, features.validation.path([start] * folds, stages))


def smooth_ramps(encoding: Encoding) -> int:
    """Return how many ramps each column gets in the smooth candidate."""
    columns = len(encoding.columns)
    return 12 if columns <= 30 else 4 if columns <= 200 else 0


def smooth(features: Features, steps: int) -> Candidate:
    """Two layers with dropout and weight decay. It suits many weak columns."""
    problem, folds = features.problem, features.data.fold_count
    spec = features.data.spec(features.encoding, "two_layer")
    prices = np.where(features.is_ramp, 1.5, 1)
    options = [replace(_SPARSE, prices=prices, dropout=0.1, weight_decay=0.2)] * folds
    stages = (Stage(lam, steps, options, spec.widths) for lam in lambda_grid(problem, top=0.5))
    return Candidate(features, features.validation.path([problem.constant(spec)] * folds, stages))


def sharp(
    features: Features, findings: Findings, steps: int, *, ramp_price: float, top: float
) -> Candidate:
    """Two layers in which unimportant columns cost more. It suits a few strong columns.

    The path of λ starts at ``top``, as `lambda_grid` takes it.
    """
    spec = features.data.spec(features.encoding, "two_layer")
    spec = spec if findings.linear is None else replace(spec, architecture="densenet")
    prices = findings.importances[:, features.encoding.owners] ** -_IMPORTANCE_POWER
    prices *= np.where(features.is_ramp, ramp_price, 1)
    common = replace(_SPARSE, centre=features.centre, ridge=findings.ridge(features))
    options = [replace(common, prices=own) for own in prices]
    stages = (Stage(lam, steps, options, spec.widths) for lam in lambda_grid(features.problem, top))
    return Candidate(features, features.validation.path(findings.starts(features, spec), stages))


def deep(features: Features, findings: Findings, steps: int) -> Candidate:
    """A deep network from a dense random start. It suits columns that act together."""
    problem, owners = features.problem, features.encoding.owners
    spec, rng = (
        features.data.deep_spec(features.encoding),
        np.random.default_rng(features.trainer.seed()),
    )
    common = replace(_DEEP, centre=features.centre, ridge=findings.ridge(features))
    members, options = [], []
    for start, own in zip(findings.starts(features, spec), findings.importances, strict=True):
        # An important column starts with larger weights, and they move faster.
        scales, fan_in = features.scales * np.sqrt(own[owners]), own[np.unique(owners)].sum()
        spreads = scales * ~features.is_ramp
        members.append(drawn_densely(start, spec.widths, spreads, features.centre, fan_in, rng))
        options.append(replace(common, rate_factors=scales * (1 + features.is_level)))
    members = members[:2] if problem.n > _MANY_ROWS else members
    # Each further layer multiplies the norm of a dense network by the base, and by about 6 more.
    growth = (6 * problem.base) ** len(spec.widths) / (6 * 3) ** 2
    lam = _DEEP_STRENGTH / growth * problem.noise * math.sqrt(problem.n)
    return Candidate(features, [features.validation.train(members, Stage(lam, steps, options))])


def trained_longer(candidate: Candidate) -> Candidate | None:
    """Train on, each time twice as long and with less penalty. Return None if that gains nothing.

    Only two folds go on. Where this pays, a long run is worth more than many short ones.
    """
    last, results = candidate.best, []
    for _ in range(_MOST_DOUBLINGS):
        lam, steps, options, _ = last.stage
        options = [
            replace(it, dropout=it.dropout / 2, weight_decay=it.weight_decay / 2) for it in options
        ]
        result = candidate.features.validation.train(
            last.members[:2], Stage(lam / 4, 2 * steps, options)
        )
        if (ratio := result.loss_over(last)) < 1:
            results.append(last := result)
        if ratio > _WORTH_DOUBLING:
            break
    return Candidate(candidate.features, results) if results else None
