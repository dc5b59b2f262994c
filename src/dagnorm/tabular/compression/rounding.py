"""Rounding real weights to ones with a short code, trading the risk against the bits.

Weights are fixed one at a time. After each, those still free move to compensate, by a quadratic
model of the risk (the rule of Hassibi and Stork's Optimal Brain Surgeon).
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm.tabular.compression.arithmetic import length
from dagnorm.tabular.compression.code import Code, fraction_choices, number_choices
from dagnorm.tabular.compression.ridges import Ridges, SearchRows

_SCALES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48)  # integer weights to try for an anchor
_MOST_DIGITS = 8  # binary digits of a place or a mantissa
_WEIGHT_BITS = 2  # the sign and size of the cheapest nonzero weight
_LINEAR_MARGIN = 0.02  # a knot this close to the lowest row makes its ReLU almost linear
_PRUNING_ROUNDS = 8
_PREDICTION_SLACK = 20  # how far the risk may exceed the quadratic model's, priced in bits


class _Quadratic:
    """A quadratic model of the risk around its minimum ``flat``, given the inverse Hessian."""

    def __init__(self, flat: Floats, free: Mask, inverse: np.ndarray) -> None:
        self.flat, self.free, self._inverse = flat.copy(), free.copy(), inverse.copy()
        self._entries = np.flatnonzero(free)
        self._at = np.cumsum(free) - 1

    def copy(self) -> _Quadratic:
        other = _Quadratic(self.flat, self.free, self._inverse)
        other._entries, other._at = self._entries, self._at
        return other

    def stiffness(self, entries: np.ndarray) -> Floats:
        """Return what moving each entry by 1 adds to the risk."""
        return 0.5 / np.maximum(self._inverse.diagonal()[self._at[entries]], 1e-300)

    def cost_of_zeroing(self, entries: np.ndarray) -> float:
        at, values = self._at[entries], self.flat[entries]
        return float(values @ np.linalg.solve(self._inverse[np.ix_(at, at)], values)) / 2

    def fix(self, entry: int, value: float) -> None:
        """Set an entry for good, and move the free entries to the new minimum."""
        column = self._inverse[self._at[entry]].copy()
        response = column / max(column[self._at[entry]], 1e-300)
        self.free[entry] = False
        self.flat[self._entries] += (value - self.flat[entry]) * response * self.free[self._entries]
        self.flat[entry] = value
        self._inverse -= np.outer(response, column)

    def fix_best(self, entry: int, options: Iterable[tuple[float, float]], price: float) -> float:
        """Fix an entry at the cheapest of the options (value, bits). Return the added risk."""
        real, stiffness = self.flat[entry], float(self.stiffness(np.array(entry)))
        value = min(options, key=lambda it: stiffness * (it[0] - real) ** 2 + price * it[1])[0]
        self.fix(entry, value)
        return stiffness * (value - real) ** 2


@dataclass(frozen=True, eq=False)
class Rounder:
    """Rounds networks for a code, where one bit is worth ``price`` of the sample's risk."""

    sample: SearchRows
    code: Code
    price: float

    def __call__(self, ridges: Ridges) -> Ridges:
        """Fit the weights that are not zero, drop those not worth their bits, round the rest."""
        ridges = self._prune(ridges)
        return self._round_numbers(self._round_directions(ridges))

    def _fit_quadratic(self, sample: SearchRows, ridges: Ridges, free: Mask) -> _Quadratic:
        ridges = sample.fit(ridges, free, self.price / 2)
        inverse = (
            np.linalg.inv(sample.derivatives(ridges, free)[1]) if free.any() else np.zeros((0, 0))
        )
        return _Quadratic(ridges.flat, free, inverse)

    @cached_property
    def _naming_bits(self) -> Floats:
        """The approximate number of bits that it takes to name each feature in a direction."""
        sizes = np.array(self.code.sizes)
        among = np.where(self.code.one_hot, sizes, sizes * len(sizes))
        return np.log2(among / 4).clip(0.5)[self.code.columns]

    def _prune(self, ridges: Ridges) -> Ridges:
        """Drop weights while the quadratic model predicts the risk well, then refit and repeat."""
        for _ in range(_PRUNING_ROUNDS):
            model = self._fit_quadratic(self.sample, ridges, self.sample.movable(ridges))
            ridges, dropped = ridges.with_flat(model.flat.copy()), False
            limit = self._risk(ridges) + _PREDICTION_SLACK * self.price
            while worst := self._next_to_prune(model, ridges.directions.size):
                entries, cost = worst
                for entry in entries:
                    model.fix(entry, 0.0)
                limit += 2 * cost
                if self._risk(trial := ridges.with_flat(model.flat.copy())) > limit:
                    if not dropped:
                        # The model failed at its first step. Also try zeroing the weights
                        # without moving the others, and keep the better result.
                        zeroed_only = ridges.flat
                        zeroed_only[entries] = 0
                        ridges, dropped = (
                            min(trial, ridges.with_flat(zeroed_only), key=self._risk),
                            True,
                        )
                    break
                ridges, dropped = trial, True
            if not dropped:
                break
        return ridges.without_dead_relus()

    def _risk(self, ridges: Ridges) -> float:
        return self.sample.risk(ridges.outputs(self.sample.x))

    def _next_to_prune(self, model: _Quadratic, weights: int) -> tuple[np.ndarray, float] | None:
        """Return a weight, or a category's weights, not worth their bits, and the risk added."""
        if not len(entries := np.flatnonzero(model.free[:weights])):
            return None
        units, features = np.divmod(entries, len(self.code.columns))
        bits = self._naming_bits[features] + _WEIGHT_BITS
        costs = model.stiffness(entries) * model.flat[entries] ** 2
        if costs[k := (costs / bits).argmin()] <= self.price * bits[k]:
            return entries[[k]], costs[k]
        columns = units * len(self.code.sizes) + self.code.columns[features]
        for column in np.unique(columns[self.code.is_level[features]]):
            own = columns == column
            cost = model.cost_of_zeroing(entries[own])
            if cost <= self.price * (bits[own].sum() + math.log2(len(self.code.sizes)) + 2):
                return entries[own], cost
        return None

    def _round_directions(self, ridges: Ridges) -> Ridges:
        """Round each direction to integers, at the scale that costs least in risk plus bits."""
        anchors, (units, d) = self.sample.anchors(ridges), ridges.directions.shape
        ridges = ridges.rescale(1 / np.abs(ridges.directions[np.arange(units), anchors]))
        free, naming = self.sample.movable(ridges), self._naming_bits
        model, scales = self._fit_quadratic(self.sample, ridges, free), np.ones(units)
        for unit in range(units):
            own = slice(unit * d, (unit + 1) * d)
            entries = unit * d + np.flatnonzero(free[own])
            entries = entries[np.argsort(model.stiffness(entries) * model.flat[entries] ** 2)]
            trials = []
            for scale in _SCALES if len(entries) else (1,):
                trial, added = model.copy(), 0.0
                for entry in entries:
                    near = math.floor(trial.flat[entry] * scale)
                    options = [
                        (m / scale, _integer_bits(m, naming[entry % d]))
                        for m in (0, near, near + 1)
                    ]
                    added += trial.fix_best(entry, options, self.price)
                bits = length(self.code.direction_choices((trial.flat[own] * scale).round()))
                trials.append((added + self.price * bits, scale, trial))
                if self.price * (bits - 3) > min(it[0] for it in trials):
                    break  # the bits alone cost too much, and larger scales need still more
            _, scales[unit], model = min(trials, key=lambda it: it[:2])
        ridges = ridges.with_flat(model.flat).rescale(scales)
        return replace(ridges, directions=ridges.directions.round() + 0.0)

    def _round_numbers(self, ridges: Ridges) -> Ridges:
        """Round the knots, then the rises and the offsets, on the directions' own values."""
        low, span = self.code.ranges(ridges.directions)
        along = (ridges.directions @ self.sample.x - low[:, None]) / span[:, None]
        sample, own = replace(self.sample, x=along), ridges.owners
        places, rises = (ridges.knots - low[own]) / span[own], ridges.slopes * span[own, None]
        rises[places >= along.max(axis=1)[own]] = 0
        # A knot below all rows affects only the offsets. Move it to 0, which has the shortest code.
        straight = places <= along.min(axis=1)[own] + _LINEAR_MARGIN
        offsets = ridges.offsets - (places * straight) @ rises
        coded = Ridges(np.eye(len(low)), own, places * ~straight, rises, offsets)
        free = sample.movable(coded)
        coded.with_flat(free).knots[straight] = False
        model = self._fit_quadratic(sample, coded, free)
        for entry in (coded.directions.size + np.flatnonzero(~straight)).tolist():
            model.fix_best(entry, _places_near(model.flat[entry]), self.price)
        # A knot with few rows beyond it can move far, where the quadratic model is wrong. So also
        # try the rounded knots with the other numbers as they were.
        moved = coded.with_flat(model.flat)
        starts = moved, replace(coded, knots=moved.knots)
        start = min(starts, key=lambda it: sample.risk(it.outputs(along)))
        model = self._fit_quadratic(sample, start, model.free)
        for entry in np.flatnonzero(model.free).tolist():
            model.fix_best(entry, _numbers_near(model.flat[entry]), self.price)
        return replace(
            coded.with_flat(model.flat), directions=ridges.directions
        ).without_dead_relus()


def _integer_bits(value: int, naming: float) -> float:
    return naming + 1 + math.log2(abs(value) * (abs(value) + 1)) if value else 0.0


@lru_cache(maxsize=4096)
def _place_bits(place: float) -> float:
    return length(fraction_choices(place))


@lru_cache(maxsize=4096)
def _number_bits(value: float) -> float:
    return length(number_choices(value))


def _fractions_near(value: float) -> set[float]:
    steps = (2**digits for digits in range(_MOST_DIGITS + 1))
    return {(math.floor(value * step) + up) / step for step in steps for up in (0, 1)}


def _places_near(real: float) -> list[tuple[float, float]]:
    """Return (place, bits) for the neighbours of a knot's place at each precision."""
    near = sorted(_fractions_near(min(max(real, 0), 0.999)) - {1.0})
    return [(place, _place_bits(place)) for place in near]


def _numbers_near(real: float) -> list[tuple[float, float]]:
    """Return (value, bits) for 0, and for the neighbours of a number at each precision."""
    exponent = math.frexp(real)[1] - 1
    near = sorted(_fractions_near(math.ldexp(real, -exponent)) - {0.0})
    values = (math.ldexp(mantissa, exponent) for mantissa in near)
    return [(0.0, 0.0), *((value, _number_bits(value)) for value in values)]
