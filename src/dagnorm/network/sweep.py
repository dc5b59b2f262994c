"""The sweep with no limit on range: masses forward through the symbol, and gains backward.

The *gain* of a neuron is the mass that one unit there would bring to the summed outputs. A total or
a gradient comes here only if the `QuickSweep` fails. All other questions come here at once.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dagnorm._common.magnitude import Magnitude
from dagnorm.network import scaled_sum
from dagnorm.network.contract import Contract
from dagnorm.network.maps import Multiply
from dagnorm.network.rule import Rule
from dagnorm.network.scaled_sum import Band, ScaledSum
from dagnorm.network.symbol import Symbol, Term

_SUM_BITS = 48  # a sum has fewer than 2**48 terms
_FLOAT32_LOW, _FLOAT32_HIGH = -149, 128  # log2 of any non-zero float of 32 bits or fewer

MapFunction = Callable[[Tensor, Any], Tensor]


class WideSweep:
    """A symbol with its weights under one rule, in float64 and with no limit on range."""

    def __init__(self, symbol: Symbol, rule: Rule, factors: Mapping[Term, Tensor | float]) -> None:
        self.symbol, self.rule, self.factors = symbol, rule, factors
        self._bands: dict[Term | float, ScaledSum] = {}

    def masses(
        self,
        sources: Mapping[int, ScaledSum],
        *,
        keep: Container[int],
        extra: Mapping[Term, ScaledSum] | None = None,
    ) -> dict[int, ScaledSum]:
        """Return the mass of the sites in ``keep`` and of the last, given that of the sources.

        ``extra`` is added to the result of the terms that it names.
        """
        steps, masses = self.symbol.steps, dict(sources)
        for site, step in enumerate(steps):
            if not step.terms:
                continue
            parts = [self.carry(term, masses[term.source]) for term in step.terms]
            if extra:
                parts += [extra[term] for term in step.terms if term in extra]
            if step.axis is None:
                masses[site] = scaled_sum.add([band for part in parts for band in part])
            else:
                masses[site] = scaled_sum.concatenate(
                    [scaled_sum.add(part) for part in parts], step.axis
                )
            for source in self.symbol.last_reads[site]:
                if source not in keep:
                    del masses[source]
        return masses

    def carry(self, term: Term, mass: ScaledSum) -> list[Band]:
        """Return bands that add up to one term of a step."""
        function = term.map.largest if self.rule.largest else term.map.forward
        growth = _SUM_BITS if term.map.fan > 1 else 0
        return self._apply(term, function, mass, growth)

    def gains(self, end: int, scale: Magnitude) -> Iterator[tuple[int, ScaledSum]]:
        """Yield each site with ``scale`` times its gain toward the scalar ``end``, last first."""
        pending = {end: scaled_sum.of_number(scale, self.symbol.device)}
        for site in range(end, Symbol.CONSTANT, -1):
            if site not in pending:
                continue
            gain = scaled_sum.add(pending.pop(site))
            yield site, gain
            for term in self.symbol.steps[site].terms:
                if term.source != Symbol.CONSTANT:
                    back = self._apply(term, term.map.backward, gain, _SUM_BITS)
                    pending.setdefault(term.source, []).extend(back)

    def weight_gain(self, term: Term, mass: ScaledSum, gain: ScaledSum, *, shares: bool) -> Tensor:
        """Return the derivative in each ``abs(w)**q`` of a term, with ``shares`` times that power.

        The tensor is an ordinary one, which may hold 0 or infinity.
        """
        parts = [self._weight_gain(term, x, g) for x in mass for g in gain]
        if shares:
            weights, products = self._weights(term), []
            for part in parts:
                for w in weights:
                    # The product is made in place, so copy a part that is needed again.
                    values = part.values.clone() if len(weights) > 1 else part.values
                    values = term.map.multiply_by_weights(values, w.values)
                    products.append(Band(values, part.exponent + w.exponent))
            parts = products
        first, *rest = (scaled_sum.ldexp(part.values, part.exponent) for part in parts)
        return sum(rest, first)

    def heaviest(
        self, sources: Mapping[int, Tensor], cost: Callable[[Term], Tensor | None]
    ) -> dict[int, Tensor]:
        """Return for each neuron the greatest sum of edge costs on a path that ends there."""
        best = dict(sources)
        for site, step in enumerate(self.symbol.steps):
            parts = [term.map.heaviest(best[term.source], cost(term)) for term in step.terms]
            if step.axis is not None:
                best[site] = torch.cat(parts, step.axis)
            elif parts:
                best[site] = torch.stack(torch.broadcast_tensors(*parts)).amax(0)
        return best

    def _apply(
        self, term: Term, function: MapFunction, operand: ScaledSum, growth: int
    ) -> list[Band]:
        """Apply a map to each band. Its sums can enlarge an entry by ``growth`` bits."""
        results = []
        if term.factor is None:
            for x in operand:
                band = Band(function(x.values, None), x.exponent, x.low, x.high + growth)
                results += scaled_sum.rescale(band)
        else:
            for w in self._weights(term):
                for x in operand:
                    results += scaled_sum.rescale(self._product(term, function, x, w, growth))
        return results

    def _product(self, term: Term, function: MapFunction, x: Band, w: Band, growth: int) -> Band:
        """Apply a map to one band with one band of weights. A factor of 2**k costs no pass."""
        if isinstance(term.map, Multiply) and w.is_power_of_two:  # it moves the exponent alone
            values = function(x.values, None)
        elif term.source == Symbol.CONSTANT and x.is_power_of_two:
            values = w.values
        else:
            values = function(x.values, w.values)
        return Band(values, x.exponent + w.exponent, x.low + w.low, x.high + w.high + growth)

    def _weights(self, term: Term) -> ScaledSum:
        """Return ``abs(factor)**q`` of a term. Small ones are kept for the next use."""
        factor, q = self.factors[term], self.rule.q
        if not isinstance(factor, Tensor):
            if not math.isfinite(factor):
                raise scaled_sum.NotFiniteError
            if factor not in self._bands:
                self._bands[factor] = scaled_sum.of_number(
                    Magnitude(abs(factor)) ** q, self.symbol.device
                )
            return self._bands[factor]
        if term in self._bands:
            return self._bands[term]
        factor = factor.to(self.symbol.device)
        if isinstance(term.map, Contract):  # too large to keep a copy of
            if q == 1 and factor.dtype != torch.float64:
                return [Band(factor, 0, _FLOAT32_LOW, _FLOAT32_HIGH)]
            return scaled_sum.of_tensor(factor, q)
        return self._bands.setdefault(term, scaled_sum.of_tensor(factor, q))

    def _weight_gain(self, term: Term, x: Band, gain: Band) -> Band:
        """Return the derivative in a term's weights, for one band of mass and one of gain."""
        if isinstance(term.map, Contract):
            # The result is far larger than the operands, so scale those instead, if they fit.
            x, gain = x.with_tight_bounds(), gain.with_tight_bounds()
            if math.isfinite(x.high + gain.high):  # neither is all zeros
                top = math.ceil(x.high)
                bits = x.exponent + gain.exponent + top
                low = x.low - top + min(gain.low + bits, 0)
                high = gain.high + bits + _SUM_BITS
                if low > -2 * scaled_sum.REACH and high < 2 * scaled_sum.REACH:
                    masses = scaled_sum.ldexp(x.values, -top)
                    gains = scaled_sum.ldexp(gain.values, bits)
                    return Band(term.map.weight_gain(masses, gains))
        return Band(term.map.weight_gain(x.values, gain.values), x.exponent + gain.exponent)
