"""The fast sweep, on ordinary float32 or float64 tensors.

A result that underflow could have changed raises `ArithmeticError`, and the caller turns to a wider
dtype or to the plain `Sweep`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from dagnorm._common.arrays import Floats
from dagnorm._common.magnitude import Magnitude
from dagnorm.network.contract import Contract
from dagnorm.network.maps import Scale
from dagnorm.network.readers import extremes
from dagnorm.network.rule import Rule
from dagnorm.network.symbol import Symbol, Term
from dagnorm.network.tracked import Arithmetic, Product, Tracked


class QuickSweep:
    """The total of a `Sweep` and its gradient, in ``dtype``."""

    def __init__(
        self,
        symbol: Symbol,
        rule: Rule,
        factors: Mapping[Term, Any],
        sources: Mapping[int, Floats],
        dtype: torch.dtype,
    ) -> None:
        self.symbol, self.rule, self.factors = symbol, rule, factors
        self.arithmetic = Arithmetic(dtype, self.symbol.device)
        self.dtype, self.limits = dtype, self.arithmetic.limits
        self._numbers: dict[float, tuple[float, int]] = {}
        small = {
            term: factor
            for term, factor in self.factors.items()
            if isinstance(factor, Tensor) and type(term.map) is not Contract
        }
        powers = self.arithmetic.powers(list(small.values()), self.rule.q)
        self._small = dict(zip(small, powers, strict=True))
        self._sources = {
            site: self.arithmetic.source(masses, self.rule.q) for site, masses in sources.items()
        }
        self._masses: dict[int, Tracked] = {}

    def total(self, *, keep: bool) -> Magnitude:
        """Return the mass of the last step. ``keep`` holds all others for `weight_gains`."""
        steps, masses = self.symbol.steps, dict(self._sources)
        for site, (step, done) in enumerate(zip(steps, self.symbol.last_reads, strict=True)):
            if step.axis is not None:
                masses[site] = self.arithmetic.joined(
                    [masses[term.source] for term in step.terms], step.stored, step.axis
                )
            elif step.terms:
                parts = [self._carried(term, masses[term.source]) for term in step.terms]
                masses[site] = self.arithmetic.sum(parts, step.stored)
            for source in () if keep else done:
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
        start = Tracked(one, 1, 1, 0, 2 * scale.mantissa, scale.exponent - 1)
        pending: dict[int, list[Product]] = {len(steps) - 1: [(start, None)]}
        for site in range(len(steps) - 1, Symbol.CONSTANT, -1):
            if site not in pending:
                continue
            step = steps[site]
            gain = self.arithmetic.sum(pending.pop(site), step.stored)
            for term in step.terms:
                if term in wanted:
                    found.append((term, self._operands(self._masses[term.source], gain)))
            if len(found) == len(wanted):
                break
            for term in step.terms:
                if steps[term.source].terms:
                    pending.setdefault(term.source, []).append(self._carried_back(term, gain))
        return ((term, self._weight_gain(term, pair, shares)) for term, pair in found)

    def _carried(self, term: Term, x: Tracked) -> Product:
        map = term.map
        if type(map) is not Scale:
            act = map.largest if self.rule.largest else map.forward
            return self._mapped(term, act, x, 0 if map.copies else map.fan), None
        if term.source == Symbol.CONSTANT and x.most and term in self._small:
            return self._small[term], None
        return self._scaled(term, x)

    def _carried_back(self, term: Term, gain: Tracked) -> Product:
        map, fan = term.map, gain.values.numel() * getattr(term.map, "taps", term.map.fan)
        if type(map) is not Scale:
            return self._mapped(term, map.backward, gain, 0 if map.one_to_one else fan), None
        if gain.values.shape == map.source:
            return self._scaled(term, gain)
        gain = self.arithmetic.sum([self._scaled(term, gain)], gain.values.shape)
        return self._mapped(None, map.backward, gain, fan), None

    def _scaled(self, term: Term, x: Tracked) -> Product:
        """Multiply by a term's factor. A number costs no pass over the tensor."""
        if term.factor is None or term in self._small:
            return x, self._small.get(term)
        number: Any = self.factors[term]
        if number not in self._numbers:
            if not math.isfinite(number):
                raise ArithmeticError
            power = Magnitude(abs(number)) ** self.rule.q
            self._numbers[number] = power.mantissa, power.exponent
        mantissa, bits = self._numbers[number]
        unit, carry = math.frexp(x.unit * mantissa)
        exponent = x.exponent + bits + carry - 1
        return Tracked(x.values, x.least, x.most, x.lost, 2 * unit, exponent), None

    def _mapped(
        self, term: Term | None, act: Callable[..., Tensor], x: Tracked, fan: int
    ) -> Tracked:
        """Apply a map that adds up ``fan`` entries at most, or with 0 one that only moves them."""
        if not fan:
            return Tracked(act(x.values, None), x.least, x.most, x.lost, x.unit, x.exponent)
        x = self.arithmetic.centred(x)
        tiny, lost = self.limits.tiny, x.lost
        if term is None or term.factor is None:
            values = act(x.values, None)
        elif small := self._small.get(term):
            values = act(x.values, small.values)
            lost = lost * (small.most + small.lost) + x.most * small.lost + tiny * bool(x.most)
        else:
            weights, rounded = self._large_factor(term)
            values = act(x.values, weights)
            if x.most and x.least < self.limits.floor and getattr(term.map, "averages", False):
                lost += tiny  # in the means, before the product
            if lost:
                lost *= max(map(abs, extremes(weights))) + tiny * rounded
            lost += tiny * (bool(x.most) + x.most * rounded)
        return self.arithmetic.checked(values, *extremes(values), lost * fan, x.unit, x.exponent)

    def _operands(self, x: Tracked, gain: Tracked) -> list[tuple[Tracked, float]]:
        """Return each with a multiplier that scales both to the same size, to avoid overflow."""
        if not all(t.lost <= t.most * self.limits.faint for t in (x, gain)):
            raise ArithmeticError
        if not (x.most and gain.most):
            return [(x, 0), (gain, 0)]
        ours, theirs = math.frexp(x.most)[1], math.frexp(gain.most)[1]
        bits = ours + x.exponent + theirs + gain.exponent
        shifts = bits // 2 - ours, bits - bits // 2 - theirs
        if max(abs(bits), *map(abs, shifts)) > 900:
            raise ArithmeticError
        return [(t, math.ldexp(t.unit, shift)) for t, shift in zip((x, gain), shifts, strict=True)]

    def _weight_gain(self, term: Term, pair: list[tuple[Tracked, float]], shares: bool) -> Tensor:
        """Work in float32 only where the result can neither overflow nor vanish as a whole."""
        (x, ours), (gain, theirs) = pair
        moderate = 2.0**-40 < gain.most * theirs < 2.0**40 and all(
            2.0**-120 < t < 2.0**120 for _, t in pair
        )
        dtype = self.dtype if moderate and not shares else torch.float64
        masses, gains = x.values, gain.values
        if dtype != self.dtype:
            masses, gains = masses.to(dtype), gains.to(dtype)
        whole = theirs * x.most * ours
        if term.source == Symbol.CONSTANT and 2.0**-120 < whole < 2.0**120:
            found = gains.sum_to_size(cast(Scale, term.map).weights) * whole
        else:
            found = term.map.weight_gain(masses * ours, gains * theirs)
        if not shares:
            return found
        small = self._small.get(term)
        return term.map.weighted(found, small.values if small else self._large_factor(term)[0])

    def _large_factor(self, term: Term) -> tuple[Tensor, bool]:
        """Return the weights of a product, and whether some may have underflowed on the way."""
        weights: Any = self.factors[term]
        if weights.device != self.symbol.device:
            weights = weights.to(self.symbol.device)
        if self.rule.q == 1:
            return weights, weights.itemsize > self.dtype.itemsize
        wide = torch.promote_types(weights.dtype, self.dtype)
        return weights.to(wide).abs().pow_(self.rule.q), True
