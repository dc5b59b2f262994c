"""Choosing the network: minimising J at a given λ, or blending what cross-validates best.

docs/learner.md describes the search step by step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training import candidates
from dagnorm.tabular.training.candidates import EarlyFindings
from dagnorm.tabular.training.context import FitContext
from dagnorm.tabular.training.descent import descend, steps_to_read_twice
from dagnorm.tabular.training.effects import column_effects
from dagnorm.tabular.training.minimise import minimise
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.problem import TableProblem
from dagnorm.tabular.training.surgery import convert_inputs, join_networks
from dagnorm.tabular.training.training_set import MOST_STEPS, SEARCH_ROWS, TrainingSet
from dagnorm.tabular.training.validation import CVResult, blend
from dagnorm.tabular.training.weights import Weights

# The most important columns get many ramps, as many again get a few, and the rest get none.
_LEADING_COLUMNS = 12
_FINE_RAMPS, _DEEP_RAMPS, _COARSE_RAMPS = (64, 12), (24, 4), (8, 4)  # (many, few)

_LEAST_IMPORTANCE = 0.02  # is added to every column's, so that no price is infinite
_FAINT = 0.03  # a column of less importance is left out of the later candidates
_EFFECT_ROWS = 500  # measure the importances
_MANY_FEATURES = 15  # a linear signal that is spread over more is called dense
_CLEARLY_BETTER = 0.93  # a candidate's loss must be below this share of another's
_UNDERFITTED = 0.25  # the least training loss, over the validation loss, for training longer
_QUICK_STEPS, _LONG_STEPS = 0.4, 5  # times the usual steps
_FINAL_STEPS = 3  # times the steps of one stage of a path, for the training on all rows


def train(data: TrainingSet, context: FitContext) -> tuple[Model, Floats | None]:
    """Minimise J at a fixed λ with one network, or else search by cross-validation.

    A search also returns the outputs on the first training rows from networks that did not train
    on them. They are NaN for a row that was not validated.
    """
    encoding = data.base_encoding
    lam = data.fixed_lambda(encoding)
    if lam is None and len(data) > 1:
        return _CandidateSearch(data, context).run()
    spec, shallow = data.spec(encoding), data.spec(encoding, "two_layer")
    network, path = minimise(context, data.problem(encoding), shallow, spec, lam or 0.0)
    return Model(encoding, data.target, network, path, trained_relus=sum(spec.widths)), None


class _CandidateSearch:
    """Tries the candidates in turn, and skips those that the earlier ones show to be useless."""

    def __init__(self, data: TrainingSet, context: FitContext) -> None:
        self.data, self.context = data, context
        self.results: list[CVResult] = []
        self.may_train_longer = data.settings.steps is None
        self.long_steps = min(_LONG_STEPS * context.steps, MOST_STEPS)

    def run(self) -> tuple[Model, Floats]:
        smooth = self._try_smooth()
        linear = self._try_linear(smooth)
        findings = _early_findings(smooth, linear)
        sharp = self._try_sharp(findings, _FINE_RAMPS, self.context.steps, ramp_price=3, top=0.1)
        self.results = [smooth, linear, sharp]

        is_nonlinear = min(smooth.error, sharp.error) < _CLEARLY_BETTER * linear.error
        if self._wants_depth(under_auto=is_nonlinear):
            self._add_deep(findings)
        if self._is_small_and_nearly_noise_free():
            # A smooth function is learnt from few rows best with few ramps and many steps.
            coarse = self._try_sharp(
                findings, _COARSE_RAMPS, self.long_steps, ramp_price=8, top=0.01
            )
            self.results.append(coarse)

        shares, left_out = blend(smooth.problem, self.results)
        encoding, network = self._train_blend(shares)
        smooth_share, _, sharp_share = shares[:3]
        path = _lambda_path(smooth if smooth_share > sharp_share else sharp)
        relus = sum(network.spec.widths)
        return Model(encoding, self.data.target, network, path, trained_relus=relus), left_out

    def _try_smooth(self) -> CVResult:
        problem = self._problem(candidates.smooth_ramps(self.data.base_encoding))
        spec = self.data.spec(problem.encoding, "two_layer")
        return candidates.smooth(self.context, problem, spec)

    def _try_linear(self, smooth: CVResult) -> CVResult:
        """Train briefly, and again for longer only if the linear model clearly beats ``smooth``."""
        problem = self._problem([0] * len(self.data.values))
        quick_steps = math.ceil(_QUICK_STEPS * self.context.steps)
        linear = candidates.linear(self.context, problem, quick_steps)
        if self.may_train_longer and linear.error < _CLEARLY_BETTER * smooth.error:
            return candidates.linear(self.context, problem, self.long_steps)
        return linear

    def _try_sharp(
        self,
        findings: EarlyFindings,
        ramps: tuple[int, int],
        steps: int,
        *,
        ramp_price: float,
        top: float,
    ) -> CVResult:
        problem = self._problem(_ramps_by_importance(findings, *ramps))
        spec = self.data.spec(problem.encoding, "two_layer")
        return candidates.sharp(
            self.context, problem, spec, findings, steps=steps, ramp_price=ramp_price, top=top
        )

    def _add_deep(self, findings: EarlyFindings) -> None:
        problem = self._problem(_ramps_by_importance(findings, *_DEEP_RAMPS))
        spec = self.data.deep_spec(problem.encoding)
        deep = candidates.deep(self.context, problem, spec, findings)
        self.results.append(deep)
        # Train longer only if the network is not overfitting: its training loss is still a large
        # share of its validation loss. The noisier the labels, the larger that share must be.
        needed = _UNDERFITTED + self._unexplained_share()
        if self.may_train_longer and deep.training_over_validation() > needed:
            longer = candidates.train_longer(self.context, deep)
            if longer is not None:
                self.results.append(longer)

    def _wants_depth(self, *, under_auto: bool) -> bool:
        """Tell whether the user chose a deep architecture. For "auto" the caller decides."""
        architecture = self.data.settings.architecture
        return under_auto if architecture == "auto" else architecture != "two_layer"

    def _is_small_and_nearly_noise_free(self) -> bool:
        is_small = self.may_train_longer and 2 * self.context.steps < self.long_steps
        return is_small and self._unexplained_share() < 1 / math.sqrt(len(self.data))

    def _unexplained_share(self) -> float:
        """Return the best validation loss so far, as a share of the constant's."""
        problem = self.results[0].problem
        constant = problem.errors(np.broadcast_to(problem.best_constant, problem.targets.shape))
        return min(result.error for result in self.results) / (constant.mean() or 1)

    def _problem(self, ramps: Sequence[int | None]) -> TableProblem:
        """Encode the search's rows with this many ramps for each column. None leaves one out."""
        if self.data.is_declared:
            ramps = [None if count is None else 0 for count in ramps]
        encoding = self.data.base_encoding.refine(self.data.training_values(SEARCH_ROWS), ramps)
        return self.data.problem(encoding, SEARCH_ROWS)

    def _train_blend(self, shares: Floats) -> tuple[Encoding, Weights]:
        """Train the networks that have a share on all rows, and add them up to one."""
        data = self.data
        # The later candidates take longest. They start first, so that no core waits at the end.
        chosen = [(self.results[k], shares[k]) for k in np.flatnonzero(shares)[::-1]]
        if len(data) > SEARCH_ROWS:
            # Go one candidate at a time, so that only one encoding of all rows is in memory.
            networks = []
            for result, _ in chosen:
                networks += self.context.run_all(self._final_runs(result))
        else:
            runs = [run for result, _ in chosen for run in self._final_runs(result)]
            networks = self.context.run_all(runs)

        encodings = [result.problem.encoding for result, _ in chosen]
        encoding = reduce(Encoding.merge, encodings, data.base_encoding)
        parts = []
        for result, share in chosen:
            count = len(self._final_members(result))
            convert = partial(result.problem.encoding.convert, finer=encoding)
            for network in networks[:count]:
                parts.append(convert_inputs(network.scale_outputs(share / count), convert))
            networks = networks[count:]

        has_deep_part = any(len(part.spec.widths) > 1 for part in parts)
        if self._wants_depth(under_auto=has_deep_part):
            return encoding, join_networks(parts, data.deep_spec(encoding))
        return encoding, join_networks(parts, data.spec(encoding))

    def _final_members(self, result: CVResult) -> list[Weights]:
        """On a large table the members hardly differ, so two of them are enough."""
        return result.members[:2] if len(self.data) > SEARCH_ROWS else result.members

    def _final_runs(self, result: CVResult) -> list[Callable[[], Weights]]:
        """Return the tasks that train a candidate's members further, on all rows."""
        stage, problem = result.stage, result.problem
        if len(self.data) > SEARCH_ROWS:
            problem = self.data.problem(problem.encoding)
        steps = stage.steps if stage.widths is None else _FINAL_STEPS * stage.steps
        steps = max(steps, steps_to_read_twice(len(self.data)))
        return [
            partial(descend, member, problem, stage.lam, steps, self.context.seed(), options=own)
            for member, own in zip(self._final_members(result), stage.options, strict=False)
        ]


def _ramps_by_importance(findings: EarlyFindings, many: int, few: int) -> list[int | None]:
    """Return the ramps of each column, or None for one that is left out."""
    importances = findings.importances.mean(axis=0)
    ranks = np.argsort(np.argsort(-importances, kind="stable"))
    keeps_all = findings.linear is not None  # the linear model's shortcuts read every column
    ramps: list[int | None] = []
    for importance, rank in zip(importances, ranks, strict=True):
        if importance < _FAINT and rank > 0 and not keeps_all:
            ramps.append(None)
        elif rank < _LEADING_COLUMNS:
            ramps.append(many)
        elif rank < 2 * _LEADING_COLUMNS:
            ramps.append(few)
        else:
            ramps.append(0)
    return ramps


def _early_findings(smooth: CVResult, linear: CVResult) -> EarlyFindings:
    """Measure the columns' importances, and decide whether to build on the linear model."""
    problem = linear.problem
    shares, _ = blend(problem, [smooth, linear])
    effects = np.zeros((len(linear.members), len(problem.encoding.columns)))
    for result, share in zip((smooth, linear), shares, strict=True):
        if share:
            encoding, x = result.problem.encoding, result.problem.sample[:_EFFECT_ROWS]
            effects += share * np.array([column_effects(encoding, it, x) for it in result.members])

    # A fold whose network is a constant gives every column that has features an importance of 1.
    largest = effects.max(axis=1, keepdims=True)
    importances = np.zeros_like(effects)
    importances[:, problem.encoding.owners] = 1
    np.divide(effects, largest, out=importances, where=largest > 0)

    builds_on_linear = _is_dense(linear) or linear.error < _CLEARLY_BETTER * smooth.error
    return EarlyFindings(importances + _LEAST_IMPORTANCE, linear if builds_on_linear else None)


def _is_dense(linear: CVResult) -> bool:
    """Tell whether the linear signal is spread over many features.

    The path norm is an L1 penalty, which fits such a signal badly.
    """
    problem = linear.problem
    if problem.encoding.size >= problem.n:  # noise alone would look dense
        return False
    shortcuts, _ = linear.members[0].pairs[-1]
    variances = (shortcuts**2).sum(axis=0) * problem.sample.var(axis=0)
    # (Σv)²/Σv² is k if k features share the variance evenly.
    return bool(variances.sum() ** 2 > _MANY_FEATURES * (variances**2).sum())


def _lambda_path(best: CVResult) -> LambdaPath:
    stages = [(result.stage.lam, result.error, result.members) for result in best.tried]
    chosen = int(np.argmin([result.error for result in best.tried]))
    return LambdaPath.from_stages(stages, chosen, "validation", best.problem.base)
