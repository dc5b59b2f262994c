"""Choosing the network: minimising J at a given λ, or blending what cross-validates best.

docs/learner.md describes the search step by step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training import candidates
from dagnorm.tabular.training.candidates import Candidate, Features, Findings
from dagnorm.tabular.training.context import Trainer
from dagnorm.tabular.training.descent import descend, steps_to_read_twice
from dagnorm.tabular.training.minimise import minimise
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.surgery import joined, on_other_inputs
from dagnorm.tabular.training.training_set import MOST_STEPS, SEARCH_ROWS, Trained, TrainingSet
from dagnorm.tabular.training.validation import blend
from dagnorm.tabular.training.weights import Weights

_LEADING_COLUMNS = 12  # so many get most ramps, and as many again get a few
_FINE_RAMPS = 64
_LEAST_IMPORTANCE, _FAINT = 0.02, 0.03  # a column is left out if its importance is faint
_MANY_FEATURES = 15  # a linear signal that is spread over so many is called dense
_NONLINEAR = 0.93  # depth is tried if two layers have less than this share of the linear loss
_UNDERFITTED = 0.25  # the least training loss, over the validation loss, for training longer


def train(data: TrainingSet, trainer: Trainer, encoding: Encoding, *, refine: bool) -> Trained:
    """Minimise J at a fixed λ with one network, or else search by cross-validation.

    If it may ``refine`` the encoding, the search adds ramps.
    """
    if (lam := data.fixed_lambda(encoding)) is None and len(data) > 1:
        return _Search(data, trainer, encoding, refine).run()
    spec, shallow = data.spec(encoding), data.spec(encoding, "two_layer")
    network, path = minimise(trainer, data.problem(encoding), shallow, spec, lam or 0.0)
    return Trained(encoding, network, path, sum(spec.widths))


class _Search:
    """Tries the candidates in turn, and skips those that the earlier ones show to be useless."""

    def __init__(self, data: TrainingSet, trainer: Trainer, plain: Encoding, refine: bool) -> None:
        self.data, self.trainer, self.plain, self.refine = data, trainer, plain, refine
        self.found: list[Candidate] = []
        self.may_train_longer = data.settings.steps is None
        self.long_steps = min(5 * trainer.steps, MOST_STEPS)

    def run(self) -> Trained:
        smooth = self._smooth()
        linear = self._linear(smooth)
        findings = _findings(smooth, linear)
        fine = self._ramps_by_importance(findings, _FINE_RAMPS, 12)
        sharp = candidates.sharp(fine, findings, self.trainer.steps, ramp_price=3, top=0.1)
        self.found = [smooth, linear, sharp]
        nonlinear = min(smooth.best.error, sharp.best.error) < _NONLINEAR * linear.best.error
        architecture = self.data.settings.architecture
        if nonlinear if architecture == "auto" else architecture != "two_layer":
            self._add_deep(findings)
        if self._is_small_and_nearly_noise_free():
            # Few rows pin a smooth function down best with few ramps, and that takes many steps.
            coarse = self._ramps_by_importance(findings, 8, 4)
            self.found += [
                candidates.sharp(coarse, findings, self.long_steps, ramp_price=8, top=0.01)
            ]
        shares, left_out = blend(smooth.features.problem, [it.best for it in self.found])
        encoding, network = self._joined(shares)
        path = _path(smooth if shares[0] > shares[2] else sharp)
        return Trained(encoding, network, path, sum(network.spec.widths), left_out)

    def _smooth(self) -> Candidate:
        features = self._features([candidates.smooth_ramps(self.plain)] * len(self.plain.columns))
        return candidates.smooth(features, math.ceil(0.7 * self.trainer.steps))

    def _linear(self, smooth: Candidate) -> Candidate:
        """Take a quick look, and fit with care only if the linear model is a contender."""
        features = self._features([0] * len(self.plain.columns))
        linear = candidates.linear(features, math.ceil(0.4 * self.trainer.steps))
        if self.may_train_longer and linear.best.error < _NONLINEAR * smooth.best.error:
            return candidates.linear(features, self.long_steps)
        return linear

    def _add_deep(self, findings: Findings) -> None:
        features = self._ramps_by_importance(findings, 24, 4)
        self.found.append(
            deep := candidates.deep(features, findings, math.ceil(1.5 * self.trainer.steps))
        )
        # Longer training pays while the network is far from knowing its own rows by heart. The
        # noisier the labels, the further it must be.
        closeness = features.validation.training_over_validation(deep.best)
        if self.may_train_longer and closeness > _UNDERFITTED + self._unexplained():
            self.found += filter(None, [candidates.trained_longer(deep)])

    def _is_small_and_nearly_noise_free(self) -> bool:
        is_small = self.may_train_longer and 2 * self.trainer.steps < self.long_steps
        return is_small and self._unexplained() < 1 / math.sqrt(len(self.data))

    def _features(self, ramps: Sequence[int | None]) -> Features:
        """Add so many ramps to each column, if that is allowed. None leaves a column out."""
        ramps = [count and count * self.refine for count in ramps]
        searched = [cells[:SEARCH_ROWS] for cells in self.data.values]
        return Features(self.data, self.trainer, self.plain.refined(searched, ramps))

    def _ramps_by_importance(self, findings: Findings, most: int, few: int) -> Features:
        importances = findings.importances.mean(axis=0)
        ranks = np.argsort(np.argsort(-importances, kind="stable"))
        counts = np.select([ranks < _LEADING_COLUMNS, ranks < 2 * _LEADING_COLUMNS], [most, few], 0)
        faint = (importances < _FAINT) & (ranks > 0) & (findings.linear is None)
        return self._features(
            [None if out else int(n) for n, out in zip(counts, faint, strict=True)]
        )

    def _unexplained(self) -> float:
        """Return the best validation loss so far, as a share of the constant's."""
        problem = self.found[0].features.problem
        constant = problem.errors(np.broadcast_to(problem.best_constant, problem.targets.shape))
        return min(it.best.error for it in self.found) / (constant.mean() or 1)

    def _joined(self, shares: Floats) -> tuple[Encoding, Weights]:
        """Train the networks that have a share on all rows, and add them up to one."""
        data, is_large = self.data, len(self.data) > SEARCH_ROWS
        tasks, networks, encodings, factors = [], [], [], []
        # The later candidates take longest. They start first, so that no core waits at the end.
        for k in np.flatnonzero(shares)[::-1]:
            features, (stage, members, _, _) = self.found[k].features, self.found[k].best
            members = members[:2] if is_large else members  # on so many rows they hardly differ
            whole = data.problem(features.encoding) if is_large else features.problem
            steps = max(stage.steps * (3 if stage.widths else 1), steps_to_read_twice(len(data)))
            for member, options in zip(members, stage.options, strict=False):
                run = partial(descend, member, whole, stage.lam, steps, options=options)
                tasks.append(partial(run, self.trainer.seed()))
                encodings.append(features.encoding)
                factors.append(shares[k] / len(members))
            if is_large:  # so that only one encoding of all rows is in memory at a time
                networks += self.trainer.run_all(tasks)
                del tasks[:], run, whole
        networks += self.trainer.run_all(tasks)
        encoding = reduce(Encoding.merged, encodings, self.plain)
        parts = [
            on_other_inputs(network.scaled(factor), partial(own.convert, finer=encoding))
            for network, factor, own in zip(networks, factors, encodings, strict=True)
        ]
        name = data.settings.architecture
        has_depth = any(len(part.spec.widths) > 1 for part in parts)
        is_deep = has_depth if name == "auto" else name != "two_layer"
        return encoding, joined(parts, (data.deep_spec if is_deep else data.spec)(encoding))


def _findings(smooth: Candidate, linear: Candidate) -> Findings:
    features = linear.features
    shares, _ = blend(features.problem, [smooth.best, linear.best])
    effects = sum(
        share * it.effects() for it, share in zip((smooth, linear), shares, strict=True) if share
    )
    largest = np.max(effects, axis=1, keepdims=True)
    usable = np.tile([column.size > 0 for column in features.encoding.columns], (len(largest), 1))
    importances = np.divide(effects, largest, out=usable.astype(float), where=largest > 0)
    # The path norm is an L1 penalty, which fits a signal that is spread over many features badly.
    shortcuts = linear.best.members[0].pairs[-1][0]
    variances = (shortcuts**2).sum(axis=0) * features.sample.var(axis=0)
    is_dense = variances.sum() ** 2 > _MANY_FEATURES * (variances**2).sum()
    is_dense &= features.encoding.size < len(features.data)  # else noise alone would look dense
    builds_on_linear = is_dense or linear.best.error < _NONLINEAR * smooth.best.error
    return Findings(importances + _LEAST_IMPORTANCE, linear if builds_on_linear else None)


def _path(candidate: Candidate) -> LambdaPath:
    stages = [(result.stage.lam, result.error, result.members) for result in candidate.results]
    chosen = int(np.argmin([result.error for result in candidate.results]))
    return LambdaPath.through(stages, chosen, "validation", candidate.features.problem.base)
