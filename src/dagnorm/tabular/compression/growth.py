"""The search for the coded network with the least compression bound.

The bound holds for all bit strings at once, so the search may look at the rows as it likes. It
grows a network by one ReLU at a time, and rounds each candidate before it is judged.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dagnorm import bounds
from dagnorm._common.arrays import Floats, Mask
from dagnorm.bounds.bets import LOG_WEIGHTS, RATES
from dagnorm.tabular.compression.code import Code
from dagnorm.tabular.compression.ridges import Ridges, SearchRows
from dagnorm.tabular.compression.rounding import Rounder

_PATIENCE = 1
_TYPICAL_BITS = 50
_NEW_FEATURES = 32
_RANDOM_DIRECTIONS = 48
_QUANTILES = np.array([0, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95])
_ERRORS_PER_LOG_LOSS = 0.4
# The bound ignores a classifier's probabilities, so the search adds this much of the log loss.
_LOG_LOSS_SHARE = 0.05


class Found(NamedTuple):
    """Coded ridges, with the score that the search lowers and the bound that it estimates."""

    score: float
    bound: float
    coded: Ridges


def best_of(*found: Found) -> Found:
    return min(found, key=lambda it: it.score)


@dataclass(frozen=True, eq=False)
class Search:
    """Fits on ``few`` rows and judges on ``many``, for a bound on ``n`` rows at this ``delta``."""

    few: SearchRows
    many: SearchRows
    code: Code
    n: int
    delta: float
    most_relus: int
    rng: np.random.Generator
    _explored: set[bytes] = field(default_factory=set, init=False)

    def _bound(self, outputs: Floats, sample: SearchRows, bits: float) -> float:
        """Return the kl bound on errors, or nearly the betting bound: that of its best one bet."""
        if not sample.is_regression:
            if len(outputs) == 1:
                wrong = outputs[0] * (sample.targets[0] - 0.5) <= 0
            else:
                wrong = (outputs >= (outputs * sample.targets).sum(axis=0)).sum(axis=0) > 1
            mean = min(float(wrong @ sample.weights), 1.0)
            return bounds.compression(mean, bits=bits, n=self.n, delta=self.delta)
        losses = (outputs[0].clip(-0.5, 0.5) - sample.targets[0].clip(-0.5, 0.5)) ** 2
        costs, power = np.zeros(len(RATES)), sample.weights
        for order in 1, 2, 3, 4:
            power = power * losses
            costs += RATES**order * power.sum() / order
        goal = bits * math.log(2) - math.log(self.delta) - LOG_WEIGHTS
        return float((-np.expm1(-costs - goal / self.n) / RATES).min()) / 2

    def judged(self, coded: Ridges) -> Found:
        outputs = self.code.expanded(coded).outputs(self.many.x)
        bound = self._bound(outputs, self.many, self.code.length(coded) + 1)
        log_loss_penalty = (
            0 if self.many.is_regression else _LOG_LOSS_SHARE * self.many.risk(outputs)
        )
        return Found(bound + log_loss_penalty, bound, coded)

    def _price(self, ridges: Ridges, bits: float) -> float:
        """Return the risk that one more bit is worth, to a network this good and this long."""
        outputs = ridges.outputs(self.few.x)
        more, less = (self._bound(outputs, self.few, bits + extra) for extra in (21, 20))
        unit = 1 if self.few.is_regression else _ERRORS_PER_LOG_LOSS
        return max((more - less) / unit / 1.3, 0.1 / self.n)

    def rounded(
        self,
        ridges: Ridges,
        bits: float,
        bit_price_factor: float = 1,
        sample: SearchRows | None = None,
    ) -> Found:
        rounder = Rounder(
            sample or self.few, self.code, bit_price_factor * self._price(ridges, bits)
        )
        return self.judged(rounder(ridges))

    def grown(self, start: Found, patience: int = _PATIENCE) -> Found:
        """Take the best of a few changes in turn, until several have led to nothing better."""
        best, last, waited = start, start, 0
        while waited <= patience and (key := last.coded.flat.tobytes()) not in self._explored:
            self._explored.add(key)
            ridges, bits = self.code.expanded(last.coded), self.code.length(last.coded)
            tried = [
                self.rounded(change, bits) for change in self._changes(ridges, grow_only=waited > 0)
            ]
            if waited:  # Only a larger network leads anywhere new.
                tried = [
                    it
                    for it in tried
                    if len(it.coded.knots) > len(ridges.knots) or it.score < best.score
                ]
            if not tried:
                break
            last = best_of(*tried)
            waited = 0 if last.score < best.score * (1 - 2e-3) else waited + 1
            best = best_of(best, last)
        return best

    def _blind_to(self, features: Mask) -> Search:
        """Return a search that cannot see some features."""
        return replace(self, few=replace(self.few, x=self.few.x * ~features[:, None]))

    def adopted(self, ridges: Ridges) -> Found:
        """Round a network that was trained elsewhere. It has far to go, so try several prices."""
        tried = (
            self.rounded(ridges, _TYPICAL_BITS, bit_price_factor)
            for bit_price_factor in (0.1, 0.3, 1)
        )
        return best_of(self._constant(), *tried)

    def _constant(self) -> Found:
        offsets = self.many.loss.constant(self.many.targets.T, self.many.weights)
        return self.rounded(Ridges.constant(len(self.few.x), offsets), bits=0)

    def from_nothing(self) -> Found:
        """Grow from the constant. Single levels come last, as a category's rank costs less."""
        found = self._constant()
        if self.code.is_level.any():
            found = self._blind_to(self.code.is_level).grown(found)
        return self.grown(found)

    def regrow_without_column(self, found: Found) -> Found:
        """Take a column from the network, and let it make do with others before it may return."""
        ridges = self.code.expanded(found.coded)
        if not len(ridges.knots):
            return found
        column = self.rng.choice(np.unique(self.code.columns[ridges.directions.any(axis=0)]))
        banned = self.code.columns == column
        lesser, bits = self._blind_to(banned), self.code.length(found.coded)
        ridges = replace(ridges, directions=ridges.directions * ~banned).tidied()
        start = lesser.rounded(lesser._widened(ridges, range(len(ridges.directions))), bits)
        return self.grown(lesser.grown(start, patience=0), patience=0)

    def _changes(self, ridges: Ridges, grow_only: bool) -> Iterator[Ridges]:
        few, d = self.few, len(self.few.x)
        if len(ridges.knots) and not grow_only:
            yield self._widened(ridges, range(len(ridges.directions)))
            yield self._without_weakest(ridges)
        if len(ridges.knots) >= self.most_relus:
            return
        if len(ridges.knots):
            owner, knot, slopes = self._best_bend(ridges, ridges.directions)
            yield (bent := ridges.with_relu(owner, knot, slopes))
            yield self._widened(bent, [owner])
        singles = np.vstack([np.eye(d), -np.eye(d)])[np.tile(few.spreads > 0, 2)]
        if not len(singles):
            return
        pairs = self.rng.normal(size=(_RANDOM_DIRECTIONS, 2, 1)) * self.rng.choice(
            singles, (_RANDOM_DIRECTIONS, 2)
        )
        for candidates in singles, pairs.sum(axis=1), self._linear_fits(ridges):
            index, knot, slopes = self._best_bend(ridges, candidates)
            larger = ridges.with_relu(candidates[index], knot, slopes).tidied()
            if candidates is singles:
                yield larger
            yield self._widened(larger, range(len(ridges.directions), len(larger.directions)))

    def _linear_fits(self, ridges: Ridges) -> Floats:
        """Return the least-squares direction for what is left of each output, both ways round."""
        first, _ = self.few.slope(ridges.outputs(self.few.x))
        x = self.few.x - (self.few.x @ self.few.weights)[:, None]
        gram = (x * self.few.weights) @ x.T
        fits = np.linalg.solve(gram + np.diag(0.02 * gram.diagonal() + 1e-6), x @ first.T).T
        sizes = np.abs(fits) * self.few.spreads
        fits[sizes < np.sort(sizes)[:, -_NEW_FEATURES:][:, :1]] = 0
        fits /= np.abs(fits).max(axis=1, keepdims=True) + 1e-300
        return np.vstack([fits, -fits])

    def _best_bend(self, ridges: Ridges, directions: Floats) -> tuple[int, float, Floats]:
        """Return the direction, knot and slopes of the ReLU that best adds to the present ones."""
        few = self.few.first_rows(2048)
        first, second = few.slope(ridges.outputs(few.x))
        root = np.sqrt(second.mean(axis=0))
        basis = np.linalg.qr((np.vstack([ridges.hidden(few.x), np.ones(len(root))]) * root).T)[0]
        left = first / (root + 1e-300)
        left -= left @ basis @ basis.T
        along = directions @ few.x
        knots = np.sort(along)[:, (_QUANTILES * len(root)).astype(int)]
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

    def _widened(self, ridges: Ridges, units: range | list[int]) -> Ridges:
        """Let some directions read the features that best explain the residual."""
        few = self.few
        ridges = few.fitted(ridges, few.movable(ridges), 0, steps=2)
        first, second = few.slope(ridges.outputs(few.x))
        active, directions = ridges.hidden(few.x) > 0, ridges.directions.copy()
        for unit in units:
            own = ridges.owners == unit
            gates = ridges.slopes[own].T @ active[own]
            mass = (gates**2 * second).sum(axis=0)
            x = few.x - (few.x @ mass / (mass.sum() + 1e-300))[:, None]
            residual_correlation = (x @ (gates * first).sum(axis=0)) ** 2 / (x**2 @ mass + 1e-12)
            residual_correlation[(directions[unit] != 0) | (few.spreads == 0)] = 0
            chosen = np.argsort(-residual_correlation)[: max(_NEW_FEATURES // len(units), 4)]
            directions[unit, chosen[residual_correlation[chosen] > 0]] = 1e-9
        return replace(ridges, directions=directions)

    def _without_weakest(self, ridges: Ridges) -> Ridges:
        """Drop the ReLU that the others can best stand in for, and let them."""
        hidden = np.vstack([ridges.hidden(self.few.x), np.ones(len(self.few.weights))])
        gram = (hidden * self.few.weights) @ hidden.T
        inverse = np.linalg.inv(gram + np.diag(1e-6 * gram.diagonal() + 1e-12))
        j = int(((ridges.slopes**2).sum(axis=1) / inverse.diagonal()[:-1]).argmin())
        moved = np.vstack([ridges.slopes, ridges.offsets]) - np.outer(
            inverse[j] / inverse[j, j], ridges.slopes[j]
        )
        return replace(ridges, slopes=moved[:-1], offsets=moved[-1]).only(
            np.arange(len(ridges.knots)) != j
        )

    def polished(self, found: Found, *, widen: bool) -> Found:
        """Round again on all the rows and at other prices, and then move single numbers."""
        ridges, bits = self.code.expanded(found.coded), self.code.length(found.coded)
        starts = [ridges, self._widened(ridges, range(len(ridges.directions)))][: 1 + widen]
        again = [
            self.rounded(start, bits, bit_price_factor, self.many)
            for start in starts
            for bit_price_factor in (0.5, 1, 1.6)
        ]
        best = sorted([found, *again], key=lambda it: it.score)[:2]
        return best_of(*map(self._nudged, best))

    def _nudged(self, found: Found) -> Found:
        for _ in range(3):
            before, shape = found, found.coded
            whole, places = shape.directions.size, shape.directions.size + len(shape.knots)
            for entry in np.flatnonzero(shape.flat):
                value = found.coded.flat[entry]
                step = 1 if entry < whole else 1 / float(value).as_integer_ratio()[1]
                options = {
                    value + k * step for k in ((-1, 1) if entry < whole else (-1, -0.5, 0.5, 1))
                } | {0.0}
                for option in sorted(options):
                    flat = found.coded.flat
                    flat[entry] = option
                    trial = shape.like(flat)
                    valid = not whole <= entry < places or 0 <= option < 1
                    if (
                        valid
                        and trial.directions.any(axis=1).all()
                        and trial.slopes.any(axis=1).all()
                    ):
                        found = best_of(found, self.judged(trial))
            if found is before:
                break
        return found
