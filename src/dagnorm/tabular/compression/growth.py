"""The search for the coded network with the least compression bound.

The bound holds for all bit strings at once, so the search may use the training rows freely. It
grows a network by one ReLU at a time, and rounds each candidate before it evaluates the bound.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple, TypeVar

import numpy as np

from dagnorm import bounds
from dagnorm._common.arrays import Floats, Mask
from dagnorm.bounds.bets import LOG_WEIGHTS, RATES
from dagnorm.tabular.compression.code import Code
from dagnorm.tabular.compression.ridges import Ridges, SearchRows
from dagnorm.tabular.compression.rounding import Rounder
from dagnorm.tabular.training.deadline import NEVER, Deadline

_T = TypeVar("_T")

_PATIENCE = 1  # rounds without progress before growth stops
_LEAST_PROGRESS = 2e-3  # the relative fall in the score that counts as progress
_TYPICAL_BITS = 50  # the code length assumed for a network that is not yet rounded
_NEW_FEATURES = 32  # offered to the directions in one change
_KNOT_SEARCH_ROWS = 2048
_NUDGE_PASSES = 3
_SEED_WEIGHT = 1e-9  # a nonzero weight, so that the next fit may move it
_RANDOM_DIRECTIONS = 48
_KNOT_QUANTILES = np.array([0, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95])
_ERRORS_PER_LOG_LOSS = 0.4  # roughly how much the error rate changes for a unit of log loss
# The bound ignores a classifier's probabilities, so the search adds this much of the log loss.
_LOG_LOSS_SHARE = 0.05


class Candidate(NamedTuple):
    """Coded ridges, with the score that the search lowers and the bound that it estimates."""

    score: float
    bound: float
    coded: Ridges


def best_of(*found: Candidate) -> Candidate:
    return min(found, key=lambda it: it.score)


@dataclass(frozen=True, eq=False)
class CodeSearch:
    """A search for a small bound on ``n`` rows at this ``delta``.

    Weights are fitted on the small sample ``few``, and bounds are estimated on ``many``.
    """

    few: SearchRows
    many: SearchRows
    code: Code
    n: int
    delta: float
    most_relus: int
    rng: np.random.Generator
    deadline: Deadline = NEVER
    _explored: set[bytes] = field(default_factory=set, init=False)

    def _bound(self, outputs: Floats, sample: SearchRows, bits: float) -> float:
        """Estimate the bound: by kl for a classifier, and by the best single bet otherwise."""
        if not sample.is_regression:
            if len(outputs) == 1:
                wrong = outputs[0] * (sample.targets[0] - 0.5) <= 0
            else:
                wrong = (outputs >= (outputs * sample.targets).sum(axis=0)).sum(axis=0) > 1
            mean = min(float(wrong @ sample.weights), 1.0)
            return bounds.compression(mean, bits=bits, n=self.n, delta=self.delta)
        losses = (outputs[0].clip(-0.5, 0.5) - sample.targets[0].clip(-0.5, 0.5)) ** 2
        costs, power = np.zeros(len(RATES)), sample.weights
        for order in 1, 2, 3, 4:  # the Taylor series of −log(1 − rate · loss)
            power = power * losses
            costs += RATES**order * power.sum() / order
        goal = bits * math.log(2) - math.log(self.delta) - LOG_WEIGHTS
        return float((-np.expm1(-costs - goal / self.n) / RATES).min()) / 2

    def evaluate(self, coded: Ridges) -> Candidate:
        """Estimate the bound of coded ridges, and their score."""
        outputs = self.code.to_network(coded).outputs(self.many.x)
        bound = self._bound(outputs, self.many, self.code.length(coded) + 1)
        log_loss_penalty = (
            0 if self.many.is_regression else _LOG_LOSS_SHARE * self.many.risk(outputs)
        )
        return Candidate(bound + log_loss_penalty, bound, coded)

    def _bit_price(self, ridges: Ridges, bits: float) -> float:
        """Return the fall in risk that pays for one more bit, at this risk and code length."""
        outputs = ridges.outputs(self.few.x)
        more, less = (self._bound(outputs, self.few, bits + extra) for extra in (21, 20))
        unit = 1 if self.few.is_regression else _ERRORS_PER_LOG_LOSS
        return max((more - less) / unit / 1.3, 0.1 / self.n)

    def round(
        self,
        ridges: Ridges,
        bits: float,
        bit_price_factor: float = 1,
        sample: SearchRows | None = None,
    ) -> Candidate:
        """Prune, round and evaluate a network whose code has about this many ``bits``."""
        rounder = Rounder(
            sample or self.few, self.code, bit_price_factor * self._bit_price(ridges, bits)
        )
        return self.evaluate(rounder(ridges))

    def grow(self, start: Candidate, patience: int = _PATIENCE) -> Candidate:
        """Move to the best neighbour repeatedly, until ``patience`` more rounds bring no gain."""
        best, last, failures = start, start, 0
        while failures <= patience and (key := last.coded.flat.tobytes()) not in self._explored:
            self._explored.add(key)
            ridges, bits = self.code.to_network(last.coded), self.code.length(last.coded)
            tried = [
                self.round(change, bits)
                for change in self._in_time(self._neighbours(ridges, grow_only=failures > 0))
            ]
            if failures:  # after a failed round, accept only a larger or a better network
                tried = [
                    it
                    for it in tried
                    if len(it.coded.knots) > len(ridges.knots) or it.score < best.score
                ]
            if not tried:
                break
            last = best_of(*tried)
            failures = 0 if last.score < best.score * (1 - _LEAST_PROGRESS) else failures + 1
            best = best_of(best, last)
        return best

    def _in_time(self, items: Iterable[_T]) -> Iterator[_T]:
        """Yield the items until the deadline passes."""
        return takewhile(lambda _: not self.deadline.has_passed, items)

    def _without_features(self, features: Mask) -> CodeSearch:
        """Return a search that cannot see some features."""
        return replace(self, few=replace(self.few, x=self.few.x * ~features[:, None]))

    def adopt(self, ridges: Ridges) -> Candidate:
        """Round a network that was trained elsewhere, at several prices of a bit."""
        tried = (
            self.round(ridges, _TYPICAL_BITS, bit_price_factor)
            for bit_price_factor in (0.1, 0.3, 1)
        )
        return best_of(self._constant(), *tried)

    def _constant(self) -> Candidate:
        offsets = self.many.loss.constant(self.many.targets.T, self.many.weights)
        return self.round(Ridges.constant(len(self.few.x), offsets), bits=0)

    def grow_from_constant(self) -> Candidate:
        """Grow from a constant, at first without single levels, since a rank takes fewer bits."""
        found = self._constant()
        if self.code.is_level.any():
            found = self._without_features(self.code.is_level).grow(found)
        return self.grow(found)

    def regrow_without_column(self, found: Candidate) -> Candidate:
        """Escape a local minimum: ban a random column in use, regrow, then lift the ban."""
        ridges = self.code.to_network(found.coded)
        if not len(ridges.knots) or self.deadline.has_passed:
            return found
        column = self.rng.choice(np.unique(self.code.columns[ridges.directions.any(axis=0)]))
        banned = self.code.columns == column
        restricted, bits = self._without_features(banned), self.code.length(found.coded)
        ridges = replace(ridges, directions=ridges.directions * ~banned).without_dead_relus()
        start = restricted.round(restricted._widen(ridges, range(len(ridges.directions))), bits)
        return self.grow(restricted.grow(start, patience=0), patience=0)

    def _neighbours(self, ridges: Ridges, grow_only: bool) -> Iterator[Ridges]:
        """Yield variants of a network: with more features, one ReLU fewer, or one ReLU more."""
        few, d = self.few, len(self.few.x)
        if len(ridges.knots) and not grow_only:
            yield self._widen(ridges, range(len(ridges.directions)))
            yield self._without_weakest(ridges)
        if len(ridges.knots) >= self.most_relus:
            return
        if len(ridges.knots):
            owner, knot, slopes = self._best_new_relu(ridges, ridges.directions)
            bent = ridges.with_relu(owner, knot, slopes)
            yield bent
            yield self._widen(bent, [owner])
        singles = np.vstack([np.eye(d), -np.eye(d)])[np.tile(few.spreads > 0, 2)]
        if not len(singles):
            return
        pairs = self.rng.normal(size=(_RANDOM_DIRECTIONS, 2, 1)) * self.rng.choice(
            singles, (_RANDOM_DIRECTIONS, 2)
        )
        for candidates in singles, pairs.sum(axis=1), self._linear_fits(ridges):
            index, knot, slopes = self._best_new_relu(ridges, candidates)
            larger = ridges.with_relu(candidates[index], knot, slopes).without_dead_relus()
            if candidates is singles:
                yield larger
            yield self._widen(larger, range(len(ridges.directions), len(larger.directions)))

    def _linear_fits(self, ridges: Ridges) -> Floats:
        """Return the least-squares direction for each output's residual, with both signs."""
        first, _ = self.few.loss_derivatives(ridges.outputs(self.few.x))
        x = self.few.x - (self.few.x @ self.few.weights)[:, None]
        gram = (x * self.few.weights) @ x.T
        fits = np.linalg.solve(gram + np.diag(0.02 * gram.diagonal() + 1e-6), x @ first.T).T
        sizes = np.abs(fits) * self.few.spreads
        fits[sizes < np.sort(sizes)[:, -_NEW_FEATURES:][:, :1]] = 0
        fits /= np.abs(fits).max(axis=1, keepdims=True) + 1e-300
        return np.vstack([fits, -fits])

    def _best_new_relu(self, ridges: Ridges, directions: Floats) -> tuple[int, float, Floats]:
        """Return the direction, knot and slopes of the ReLU that best adds to the present ones."""
        few = self.few.first_rows(_KNOT_SEARCH_ROWS)
        first, second = few.loss_derivatives(ridges.outputs(few.x))
        root = np.sqrt(second.mean(axis=0))
        basis = np.linalg.qr((np.vstack([ridges.hidden(few.x), np.ones(len(root))]) * root).T)[0]
        left = first / (root + 1e-300)
        left -= left @ basis @ basis.T
        along = directions @ few.x
        knots = np.sort(along)[:, (_KNOT_QUANTILES * len(root)).astype(int)]
        best = (-1.0, 0, 0.0, np.zeros(len(first)))
        for level in knots.T:
            relus = np.maximum(along - level[:, None], 0) * root
            whole = np.einsum("ij,ij->i", relus, relus)
            sizes = np.maximum(whole - ((relus @ basis) ** 2).sum(axis=1), 0) + 1e-4 * whole + 1e-12
            pulls = relus @ left.T
            gains = (pulls**2).sum(axis=1) / sizes
            if gains[i := int(gains.argmax())] > best[0]:
                best = gains[i], i, level[i], -0.5 * pulls[i] / sizes[i]
        return best[1:]

    def _widen(self, ridges: Ridges, units: range | list[int]) -> Ridges:
        """Let some directions read the features that best explain the residual."""
        few = self.few
        ridges = few.fit(ridges, few.movable(ridges), 0, steps=2)
        first, second = few.loss_derivatives(ridges.outputs(few.x))
        active, directions = ridges.hidden(few.x) > 0, ridges.directions.copy()
        for unit in units:
            own = ridges.owners == unit
            gates = ridges.slopes[own].T @ active[own]
            mass = (gates**2 * second).sum(axis=0)
            x = few.x - (few.x @ mass / (mass.sum() + 1e-300))[:, None]
            residual_correlation = (x @ (gates * first).sum(axis=0)) ** 2 / (x**2 @ mass + 1e-12)
            residual_correlation[(directions[unit] != 0) | (few.spreads == 0)] = 0
            chosen = np.argsort(-residual_correlation)[: max(_NEW_FEATURES // len(units), 4)]
            directions[unit, chosen[residual_correlation[chosen] > 0]] = _SEED_WEIGHT
        return replace(ridges, directions=directions)

    def _without_weakest(self, ridges: Ridges) -> Ridges:
        """Drop the ReLU that the others can best replace, and adjust their slopes to do so."""
        hidden = np.vstack([ridges.hidden(self.few.x), np.ones(len(self.few.weights))])
        gram = (hidden * self.few.weights) @ hidden.T
        inverse = np.linalg.inv(gram + np.diag(1e-6 * gram.diagonal() + 1e-12))
        j = int(((ridges.slopes**2).sum(axis=1) / inverse.diagonal()[:-1]).argmin())
        moved = np.vstack([ridges.slopes, ridges.offsets]) - np.outer(
            inverse[j] / inverse[j, j], ridges.slopes[j]
        )
        return replace(ridges, slopes=moved[:-1], offsets=moved[-1]).select(
            np.arange(len(ridges.knots)) != j
        )

    def polish(self, found: Candidate, *, widen: bool) -> Candidate:
        """Round again on all the rows and at other prices, and then move single numbers."""
        ridges, bits = self.code.to_network(found.coded), self.code.length(found.coded)
        starts = [ridges]
        if widen:
            starts.append(self._widen(ridges, range(len(ridges.directions))))
        again = [
            self.round(start, bits, bit_price_factor, self.many)
            for start in starts
            for bit_price_factor in self._in_time((0.5, 1, 1.6))
        ]
        best = sorted([found, *again], key=lambda it: it.score)[:2]
        return best_of(*map(self._nudge, best))

    def _nudge(self, found: Candidate) -> Candidate:
        """Try each coded number at its neighbouring values and at 0, and keep every gain."""
        for _ in range(_NUDGE_PASSES):
            before, shape = found, found.coded
            knots_start = shape.directions.size
            knots_end = knots_start + len(shape.knots)
            for entry in self._in_time(np.flatnonzero(shape.flat)):
                value = found.coded.flat[entry]
                if entry < knots_start:  # a direction's weight is an integer
                    options = {0.0, value - 1, value + 1}
                else:
                    last_digit = 1 / float(value).as_integer_ratio()[1]
                    options = {value + k * last_digit for k in (-1, -0.5, 0.5, 1)} | {0.0}
                if knots_start <= entry < knots_end:
                    options = {place for place in options if 0 <= place < 1}
                for option in sorted(options):
                    flat = found.coded.flat
                    flat[entry] = option
                    trial = shape.with_flat(flat)
                    # The code cannot hold a ReLU that has no input or no output.
                    if trial.directions.any(axis=1).all() and trial.slopes.any(axis=1).all():
                        found = best_of(found, self.evaluate(trial))
            if found is before:
                break
        return found
