"""The plain sweep of the tensor level: masses forward through the symbol, and gains backward.

The *gain* of a neuron is the mass that one unit there would bring to the summed outputs.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dagnorm._common.magnitude import Magnitude
from dagnorm.network import scaled_sum
from dagnorm.network.contract import Contract
from dagnorm.network.maps import Scale
from dagnorm.network.rule import Rule
from dagnorm.network.scaled_sum import Band, ScaledSum
from dagnorm.network.symbol import Symbol, Term

_SUM_BITS = 48  # a sum has fewer than 2**48 terms
_SINGLE_LOW, _SINGLE_HIGH = -149, 128  # log2 of every non-zero float32, bfloat16 and float16

Act = Callable[[Tensor, Any], Tensor]


class Sweep:
    """A symbol with its weights under one rule, in float64 and with no limit on range."""

    def __init__(self, symbol: Symbol, rule: Rule, factors: Mapping[Term, Any]) -> None:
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
        act = term.map.largest if self.rule.largest else term.map.forward
        return self._apply(term, act, mass, _SUM_BITS * (term.map.fan > 1))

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
        """Return the derivative in each ``abs(w)**q`` of a term, or with ``shares`` its product
        with ``abs(w)**q``. The tensor is an ordinary one, which may hold 0 or infinity.
        """
        parts = [self._weight_gain(term, x, g) for x in mass for g in gain]
        if shares:
            weights = self._weights(term)
            parts = [
                Band(
                    term.map.weighted(
                        part.values.clone() if weights[1:] else part.values, w.values
                    ),
                    part.exponent + w.exponent,
                )
                for part in parts
                for w in weights
            ]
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

    def _apply(self, term: Term, act: Act, operand: ScaledSum, growth: int) -> list[Band]:
        results = []
        for w in self._weights(term) if term.factor is not None else [None]:
            for x in operand:
                if w is None:
                    band = Band(act(x.values, None), x.exponent, x.low, x.high + growth)
                else:
                    band = self._product(term, act, x, w, growth)
                results += scaled_sum.settled(band)
        return results

    def _product(self, term: Term, act: Act, x: Band, w: Band, growth: int) -> Band:
        if isinstance(term.map, Scale) and w.is_power_of_two:  # it moves the exponent alone
            values = act(x.values, None)
        elif term.source == Symbol.CONSTANT and x.is_power_of_two:
            values = w.values
        else:
            values = act(x.values, w.values)
        return Band(values, x.exponent + w.exponent, x.low + w.low, x.high + w.high + growth)

    def _weights(self, term: Term) -> ScaledSum:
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
                return [Band(factor, 0, _SINGLE_LOW, _SINGLE_HIGH)]
            return scaled_sum.of_tensor(factor, q)
        return self._bands.setdefault(term, scaled_sum.of_tensor(factor, q))

    def _weight_gain(self, term: Term, x: Band, gain: Band) -> Band:
        """Fold the exponents into the operands where they fit, as the result is far larger."""
        if isinstance(term.map, Contract):
            x, gain = x.measured(), gain.measured()
            if math.isfinite(x.high + gain.high):
                top = math.ceil(x.high)
                bits = x.exponent + gain.exponent + top
                low, high = x.low - top + min(gain.low + bits, 0), gain.high + bits + _SUM_BITS
                if low > -2 * scaled_sum.REACH and high < 2 * scaled_sum.REACH:
                    operands = scaled_sum.ldexp(x.values, -top), scaled_sum.ldexp(gain.values, bits)
                    return Band(term.map.weight_gain(*operands))
        return Band(term.map.weight_gain(x.values, gain.values), x.exponent + gain.exponent)
