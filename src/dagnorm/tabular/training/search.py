"""Choosing the network: minimising J at a given λ, or blending what cross-validates best.

docs/background/learner.md describes the search.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training import candidates
from dagnorm.tabular.training.candidates import EarlyFindings
from dagnorm.tabular.training.context import FitContext
from dagnorm.tabular.training.descent import descend, steps_to_read_twice
from dagnorm.tabular.training.effects import column_effects
from dagnorm.tabular.training.items import Items, add_twins, find_items, remove_twins
from dagnorm.tabular.training.minimise import minimise
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.problem import TableProblem
from dagnorm.tabular.training.surgery import convert_inputs, join_networks
from dagnorm.tabular.training.training_set import MOST_STEPS, SEARCH_ROWS, TrainingSet
from dagnorm.tabular.training.validation import PROGRESS_PER_STAGE, CVResult, blend
from dagnorm.tabular.training.weights import Weights

# The most important columns get many ramps, as many again get a few, and the rest get none.
_LEADING_COLUMNS = 12
_FINE_RAMPS, _DEEP_RAMPS, _COARSE_RAMPS = (64, 12), (24, 4), (8, 4)  # (many, few)
_ROWS_FOR_A_RAMP = 30

_LEAST_IMPORTANCE = 0.02  # is added to every column's, so that no price is infinite
_KEPT_COLUMNS, _FAINT = 200, 0.03  # beyond that many, a column of less importance is left out
_EFFECT_ROWS = 500  # measure the importances
_MANY_FEATURES = 15  # a linear signal that is spread over more is called dense
_CLEARLY_BETTER = 0.93  # a candidate's loss must be below this share of another's
_QUICK_STEPS, _LONG_STEPS = 0.4, 5  # times the usual steps
_FINAL_STEPS = 3  # times the steps of one stage of a path, for the training on all rows

_MANY_ROWS = 5000
_UNDERFITTED = 0.25  # the least training loss, over the validation loss, for training longer
_LITTLE_NOISE, _MUCH_NOISE = 0.25, 0.45  # validation losses, as shares of the constant's

# Under a time limit, each part may use this share of the time that is left when it starts.
_VALIDATION_TIME = 0.8
_SMOOTH_TIME, _LINEAR_TIME, _SHARP_TIME, _DEEP_TIME = 0.4, 0.2, 0.7, 0.8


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
        self.data, self.final_context = data, context
        self.context = context.with_time_share(_VALIDATION_TIME)
        self.results: list[CVResult] = []
        self.may_train_longer = data.settings.steps is None
        self.long_steps = min(_LONG_STEPS * context.steps, MOST_STEPS)

    def run(self) -> tuple[Model, Floats]:
        smooth, items = self._try_items(self._try_smooth(self.data))
        self.results = [smooth]
        if self.may_train_longer and self._unexplained_share() > _MUCH_NOISE:
            # Noise limits the accuracy here, and more steps would not help.
            self.context = replace(self.context, steps=self.context.steps // 2)
        sharp = self._add_later_candidates(smooth) if self._has_time else smooth

        shares, left_out = blend(smooth.problem, self.results)
        encoding, network = self._train_blend(shares)
        if items:
            encoding, network = remove_twins(encoding, network, items)
        path = _lambda_path(min(smooth, sharp, key=lambda result: result.error))
        relus = sum(network.spec.widths)
        return Model(encoding, self.data.target, network, path, trained_relus=relus), left_out

    def _try_smooth(self, data: TrainingSet) -> CVResult:
        problem = _problem(data, candidates.smooth_ramps(data.base_encoding))
        spec = data.spec(problem.encoding, "two_layer")
        return candidates.smooth(self.context.with_time_share(_SMOOTH_TIME), problem, spec)

    def _try_items(self, smooth: CVResult) -> tuple[CVResult, list[Items]]:
        """Also read numbers that identify items as categories, if that validates better."""
        if self.data.is_declared or not self._has_time:
            return smooth, []
        if items := find_items(self.data, smooth):
            data = add_twins(self.data, items)
            with_twins = self._try_smooth(data)
            if with_twins.error < smooth.error:
                self.data = data
                return with_twins, items
        return smooth, []

    def _add_later_candidates(self, smooth: CVResult) -> CVResult:
        """Add what else is worth blending to the results, and return the sharp candidate."""
        linear = self._try_linear(smooth)
        if linear.error < smooth.error:
            self.results.append(linear)
        findings = _early_findings(smooth, linear)
        sharp = self._try_sharp(findings, _fine_ramps(len(self.data)), self.context.steps, top=0.1)
        self.results.append(sharp)

        is_nonlinear = min(smooth.error, sharp.error) < _CLEARLY_BETTER * linear.error
        if self._wants_depth(under_auto=is_nonlinear) and self._has_time:
            self._add_deep(findings, smooth.stage.lam)
        if self._is_small_and_nearly_noise_free() and self._has_time:
            # A smooth function is learnt from few rows best with few ramps and many steps.
            self.results.append(self._try_sharp(findings, _COARSE_RAMPS, self.long_steps, top=0.01))
        return sharp

    def _try_linear(self, smooth: CVResult) -> CVResult:
        """Train briefly, and again for longer only if the linear model clearly beats ``smooth``."""
        problem = _problem(self.data, [0] * len(self.data.values))
        quick_steps = math.ceil(_QUICK_STEPS * self.context.steps)
        linear = candidates.linear(self.context.with_time_share(_LINEAR_TIME), problem, quick_steps)
        if self.may_train_longer and linear.error < _CLEARLY_BETTER * smooth.error:
            context = self.context.with_time_share(_LINEAR_TIME)
            longer = candidates.linear(context, problem, self.long_steps)
            return min(linear, longer, key=lambda result: result.error)
        return linear

    def _try_sharp(
        self, findings: EarlyFindings, ramps: tuple[int, int], steps: int, top: float
    ) -> CVResult:
        problem = _problem(self.data, _ramps_by_importance(findings, *ramps))
        spec = self.data.spec(problem.encoding, "two_layer")
        context = self.context.with_time_share(_SHARP_TIME)
        return candidates.sharp(context, problem, spec, findings, steps=steps, top=top)

    def _add_deep(self, findings: EarlyFindings, smooth_lam: float) -> None:
        problem = _problem(self.data, _ramps_by_importance(findings, *_DEEP_RAMPS))
        spec, context = self.data.deep_spec(problem.encoding), self.context
        if self.data.settings.architecture == "auto" and not self._may_underfit():
            spec = candidates.lighter(spec, findings)
        deep = candidates.deep(
            context.with_time_share(_DEEP_TIME), problem, spec, findings, smooth_lam
        )
        self.results.append(deep)
        if self._is_worth_training_longer(deep) and self._has_time:
            longer = candidates.train_longer(context, deep)
            if longer is not None:
                self.results.append(longer)

    def _is_worth_training_longer(self, deep: CVResult) -> bool:
        """Tell whether it is already the best, or is far from overfitting."""
        if not self.may_train_longer:
            return False
        noise = self._unexplained_share()
        if deep.error <= min(result.error for result in self.results) and noise < _LITTLE_NOISE:
            return True
        if not self._may_underfit():
            return False
        # The noisier the labels, the closer the training loss is to the validation loss anyway.
        return deep.training_over_validation() > _UNDERFITTED + noise

    @property
    def _has_time(self) -> bool:
        return not self.context.deadline.has_passed

    def _wants_depth(self, *, under_auto: bool) -> bool:
        """Tell whether the user chose a deep architecture. For "auto" the caller decides."""
        architecture = self.data.settings.architecture
        return under_auto if architecture == "auto" else architecture != "two_layer"

    def _is_small_and_nearly_noise_free(self) -> bool:
        is_small = self.may_train_longer and 2 * self.context.steps < self.long_steps
        return is_small and self._is_nearly_noise_free()

    def _may_underfit(self) -> bool:
        """Tell whether a larger network, or a longer training, has a chance to do better."""
        return len(self.data) >= _MANY_ROWS or self._is_nearly_noise_free()

    def _is_nearly_noise_free(self) -> bool:
        return self._unexplained_share() < 1 / math.sqrt(len(self.data))

    def _unexplained_share(self) -> float:
        """Return the best validation loss so far, as a share of the constant's."""
        problem = self.results[0].problem
        constant = problem.errors(np.broadcast_to(problem.best_constant, problem.targets.shape))
        return min(result.error for result in self.results) / (constant.mean() or 1)

    def _train_blend(self, shares: Floats) -> tuple[Encoding, Weights]:
        """Train the networks that have a share on all rows, and add them up to one."""
        data = self.data
        chosen = [(self.results[k], shares[k]) for k in np.flatnonzero(shares)]
        encodings = [result.problem.encoding for result, _ in chosen]
        encoding = reduce(Encoding.merge, encodings, data.base_encoding)

        parts = []
        for done, (result, share) in enumerate(chosen):
            context = self.final_context.with_time_share(1 / (len(chosen) - done))
            networks = self._train_on_all_rows(context, result)
            convert = partial(result.problem.encoding.convert, finer=encoding)
            for network in networks:
                parts.append(convert_inputs(network.scale_outputs(share / len(networks)), convert))

        has_deep_part = any(len(part.spec.widths) > 1 for part in parts)
        if self._wants_depth(under_auto=has_deep_part):
            return encoding, join_networks(parts, data.deep_spec(encoding))
        return encoding, join_networks(parts, data.spec(encoding))

    def _train_on_all_rows(self, context: FitContext, result: CVResult) -> list[Weights]:
        stage, problem, members = result.stage, result.problem, result.members
        if context.deadline.has_passed:
            return members
        if len(self.data) > SEARCH_ROWS:
            # On a large table the members hardly differ, so two of them are enough.
            problem, members = self.data.problem(problem.encoding), members[:2]
        steps = stage.steps if stage.widths is None else _FINAL_STEPS * stage.steps
        steps = max(steps, steps_to_read_twice(len(self.data)))
        run = partial(descend, seconds=context.seconds_for_each(len(members)))
        networks = context.run_all(
            partial(run, member, problem, stage.lam, steps, context.seed(), options=options)
            for member, options in zip(members, stage.options, strict=False)
        )
        context.advance(PROGRESS_PER_STAGE)
        return networks


def _problem(data: TrainingSet, ramps: Sequence[int | None]) -> TableProblem:
    """Encode the search's rows with this many ramps for each column. None leaves one out."""
    if data.is_declared:
        ramps = [None if count is None else 0 for count in ramps]
    encoding = data.base_encoding.refine(data.training_values(SEARCH_ROWS), ramps)
    return data.problem(encoding, SEARCH_ROWS)


def _fine_ramps(rows: int) -> tuple[int, int]:
    many, few = _FINE_RAMPS
    return min(max(rows // _ROWS_FOR_A_RAMP, few), many), few


def _ramps_by_importance(findings: EarlyFindings, many: int, few: int) -> list[int | None]:
    """Return the ramps of each column, or None for one that is left out to save time."""
    importances = findings.importances.mean(axis=0)
    ranks = np.argsort(np.argsort(-importances, kind="stable"))
    ramps = np.select([ranks < _LEADING_COLUMNS, ranks < 2 * _LEADING_COLUMNS], [many, few])
    # The linear model's shortcuts read every column.
    is_kept = (ranks < _KEPT_COLUMNS) | (importances >= _FAINT) | (findings.linear is not None)
    return [int(count) if kept else None for count, kept in zip(ramps, is_kept, strict=True)]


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
