"""The fast sweep, on ordinary float32 or float64 tensors. Nearly every norm is computed here.

`QuickSweep.total` goes through the steps of the symbol. For each term it applies the term's map to
the mass of its source, and then it adds the results. The rest of the file bounds the error from
underflow. If that could have changed a result, `ArithmeticError` is raised, and the caller turns to
a wider dtype or to the `WideSweep`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dagnorm._common.arrays import Floats
from dagnorm._common.magnitude import Magnitude
from dagnorm.network.contract import Contract
from dagnorm.network.maps import Multiply
from dagnorm.network.readers import extremes
from dagnorm.network.rule import Rule
from dagnorm.network.symbol import Symbol, Term
from dagnorm.network.tracked import Arithmetic, Product, Tracked

_MOST_SHIFT = 900  # bits; a larger power of two is too near the end of float64's range
_MODERATE = 2.0**40  # a product of two numbers up to this size is safe in float32
_FLOAT32_REACH = 2.0**120


class _Operand(NamedTuple):
    """A mass or a gain whose true value is ``tracked.values · multiplier``, up to a power of two.

    That power cancels in the product of the two.
    """

    tracked: Tracked
    multiplier: float


class QuickSweep:
    """The total of a `WideSweep` and its gradient, in ``dtype``."""

    def __init__(
        self,
        symbol: Symbol,
        rule: Rule,
        factors: Mapping[Term, Tensor | float],
        sources: Mapping[int, Floats],
        dtype: torch.dtype,
    ) -> None:
        self.symbol, self.rule, self.factors = symbol, rule, factors
        self.arithmetic = Arithmetic(dtype, self.symbol.device)
        self.dtype, self.limits = dtype, self.arithmetic.limits
        self._number_factors: dict[float, tuple[float, int]] = {}
        # Biases and batch norms are small, so all their powers are taken now, in one call. The
        # weights of products are read as they are needed.
        small = {
            term: factor
            for term, factor in self.factors.items()
            if isinstance(factor, Tensor) and type(term.map) is not Contract
        }
        powers = self.arithmetic.powers(list(small.values()), self.rule.q)
        self._small_factors = dict(zip(small, powers, strict=True))
        self._sources = {
            site: self.arithmetic.source(masses, self.rule.q) for site, masses in sources.items()
        }
        self._masses: dict[int, Tracked] = {}

    def total(self, *, keep: bool) -> Magnitude:
        """Return the mass of the last step. ``keep`` holds all others for `weight_gains`."""
        steps, masses = self.symbol.steps, dict(self._sources)
        for site, step in enumerate(steps):
            if step.axis is not None:
                pieces = [masses[term.source] for term in step.terms]
                masses[site] = self.arithmetic.concatenate(pieces, step.stored, step.axis)
            elif step.terms:
                parts = [self._forward(term, masses[term.source]) for term in step.terms]
                masses[site] = self.arithmetic.sum(parts, step.stored)
            if not keep:
                for source in self.symbol.last_reads[site]:
                    del masses[source]
        end = masses[len(steps) - 1]
        value = end.values.item()
        if not (value < math.inf and end.lost <= value * self.limits.negligible):
            raise ArithmeticError
        self._masses = masses if keep else {}
        return Magnitude(value * end.unit, end.exponent)

    def weight_gains(
        self, terms: Sequence[Term], scale: Magnitude, *, shares: bool
    ) -> Iterator[tuple[Term, Tensor]]:
        """Sweep the gains, and return an iterator over the results, which can no longer fail."""
        if not self._masses:
            self.total(keep=True)
        steps, wanted, found = self.symbol.steps, set(terms), []
        one = torch.ones((), dtype=self.dtype, device=self.symbol.device)
        start = Tracked(one, least=1, most=1, unit=2 * scale.mantissa, exponent=scale.exponent - 1)
        pending: dict[int, list[Product]] = {len(steps) - 1: [(start, None)]}
        for site in range(len(steps) - 1, Symbol.CONSTANT, -1):
            if site not in pending:
                continue
            step = steps[site]
            gain = self.arithmetic.sum(pending.pop(site), step.stored)
            for term in step.terms:
                if term in wanted:
                    found.append((term, self._balance(self._masses[term.source], gain)))
            if len(found) == len(wanted):
                break
            for term in step.terms:
                if steps[term.source].terms:  # a source needs no gain
                    pending.setdefault(term.source, []).append(self._backward(term, gain))
        return ((term, self._weight_gain(term, *pair, shares)) for term, pair in found)

    def _forward(self, term: Term, x: Tracked) -> Product:
        """Return the value of a term, given the mass of its source."""
        linear = term.map
        if type(linear) is not Multiply:
            function = linear.largest if self.rule.largest else linear.forward
            return self._apply_map(term, function, x, 0 if linear.copies else linear.fan), None
        if term.source == Symbol.CONSTANT and x.most and term in self._small_factors:
            return self._small_factors[term], None  # a bias times the constant 1
        return self._multiply(term, x)

    def _backward(self, term: Term, gain: Tracked) -> Product:
        """Return what a term adds to the gain of its source, given the gain of its step."""
        linear = term.map
        taps = linear.taps if isinstance(linear, Contract) else linear.fan
        fan = gain.values.numel() * taps  # at worst, everything adds up in one entry
        if type(linear) is not Multiply:
            return self._apply_map(
                term, linear.backward, gain, 0 if linear.one_to_one else fan
            ), None
        if gain.values.shape == linear.source:
            return self._multiply(term, gain)
        # The source was broadcast, so multiply first and then sum over the copies.
        gain = self.arithmetic.sum([self._multiply(term, gain)], gain.values.shape)
        return self._apply_map(None, linear.backward, gain, fan), None

    def _multiply(self, term: Term, x: Tracked) -> Product:
        """Multiply by a term's factor. A number costs no pass over the tensor."""
        if term.factor is None or term in self._small_factors:
            return x, self._small_factors.get(term)
        number = cast(float, self.factors[term])
        if number not in self._number_factors:
            if not math.isfinite(number):
                raise ArithmeticError
            power = Magnitude(abs(number)) ** self.rule.q
            self._number_factors[number] = power.mantissa, power.exponent
        mantissa, bits = self._number_factors[number]
        unit, carry = math.frexp(x.unit * mantissa)
        exponent = x.exponent + bits + carry - 1
        return Tracked(x.values, x.least, x.most, x.lost, 2 * unit, exponent), None

    def _apply_map(
        self, term: Term | None, function: Callable[..., Tensor], x: Tracked, fan: int
    ) -> Tracked:
        """Apply a map that adds up ``fan`` entries at most, or with 0 one that only moves them."""
        if not fan:
            return Tracked(function(x.values, None), x.least, x.most, x.lost, x.unit, x.exponent)
        x = self.arithmetic.recentre(x)
        tiny, lost = self.limits.tiny, x.lost
        product_underflow = tiny if x.most else 0.0
        if term is None or term.factor is None:
            values = function(x.values, None)
        elif small := self._small_factors.get(term):
            values = function(x.values, small.values)
            lost = lost * (small.most + small.lost) + x.most * small.lost + product_underflow
        else:
            weights, may_underflow = self._large_factor(term)
            weight_underflow = tiny if may_underflow else 0.0
            values = function(x.values, weights)
            if x.most and x.least < self.limits.floor and cast(Contract, term.map).averages:
                lost += tiny  # in the means, before the product
            if lost:
                lost *= max(map(abs, extremes(weights))) + weight_underflow
            lost += product_underflow + x.most * weight_underflow
        return self.arithmetic.track(values, *extremes(values), lost * fan, x.unit, x.exponent)

    def _balance(self, mass: Tracked, gain: Tracked) -> tuple[_Operand, _Operand]:
        """Return each with a multiplier that scales both to the same size, to avoid overflow."""
        if not all(x.lost <= x.most * self.limits.faint for x in (mass, gain)):
            raise ArithmeticError
        if not (mass.most and gain.most):
            return _Operand(mass, 0), _Operand(gain, 0)
        mass_bits, gain_bits = math.frexp(mass.most)[1], math.frexp(gain.most)[1]
        product_bits = mass_bits + mass.exponent + gain_bits + gain.exponent
        half = product_bits // 2
        mass_shift, gain_shift = half - mass_bits, product_bits - half - gain_bits
        if max(abs(product_bits), abs(mass_shift), abs(gain_shift)) > _MOST_SHIFT:
            raise ArithmeticError
        return (
            _Operand(mass, math.ldexp(mass.unit, mass_shift)),
            _Operand(gain, math.ldexp(gain.unit, gain_shift)),
        )

    def _weight_gain(self, term: Term, mass: _Operand, gain: _Operand, shares: bool) -> Tensor:
        """Return the derivative in a term's weights, or with ``shares`` its product with them."""
        # Work in float32 only where the result can neither overflow nor vanish as a whole.
        moderate = (
            _within(gain.tracked.most * gain.multiplier, _MODERATE)
            and _within(mass.multiplier, _FLOAT32_REACH)
            and _within(gain.multiplier, _FLOAT32_REACH)
        )
        dtype = self.dtype if moderate and not shares else torch.float64
        masses, gains = mass.tracked.values, gain.tracked.values
        if dtype != self.dtype:
            masses, gains = masses.to(dtype), gains.to(dtype)
        # The mass of the constant is one number, so a bias needs only one multiplication.
        bias_multiplier = gain.multiplier * mass.tracked.most * mass.multiplier
        if term.source == Symbol.CONSTANT and _within(bias_multiplier, _FLOAT32_REACH):
            found = gains.sum_to_size(cast(Multiply, term.map).weights) * bias_multiplier
        else:
            found = term.map.weight_gain(masses * mass.multiplier, gains * gain.multiplier)
        if not shares:
            return found
        small = self._small_factors.get(term)
        weights = small.values if small else self._large_factor(term)[0]
        return term.map.multiply_by_weights(found, weights)

    def _large_factor(self, term: Term) -> tuple[Tensor, bool]:
        """Return the weights of a product, and whether some may have underflowed on the way."""
        weights = cast(Tensor, self.factors[term])
        if weights.device != self.symbol.device:
            weights = weights.to(self.symbol.device)
        if self.rule.q == 1:
            return weights, weights.itemsize > self.dtype.itemsize
        wide = torch.promote_types(weights.dtype, self.dtype)
        return weights.to(wide).abs().pow_(self.rule.q), True


def _within(size: float, reach: float) -> bool:
    return 1 / reach < size < reach
