"""The one sweep of the tensor level: masses forward through the symbol, and gains backward.

The *gain* of a neuron is the mass that one unit there would bring to the summed outputs.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dagnorm.magnitude import Magnitude
from dagnorm.network import scaled_sum
from dagnorm.network.constants import Values
from dagnorm.network.maps import Contract, Scale
from dagnorm.network.rule import Rule
from dagnorm.network.scaled_sum import Band, ScaledSum
from dagnorm.network.symbol import Symbol, Term, factor_value

_SUM_BITS = 48  # a sum has fewer than 2**48 terms
_SINGLE_LOW, _SINGLE_HIGH = -149, 128  # log2 of every non-zero float32, bfloat16 and float16

Act = Callable[[Tensor, Any], Tensor]


class Sweep:
    """A symbol with its weights under one rule.

    Masses are always held in float64. With ``single``, matrix products run in float32 wherever
    that provably loses nothing but rounding.
    """

    def __init__(self, symbol: Symbol, rule: Rule, values: Values, *, single: bool = False) -> None:
        self.symbol, self.rule = symbol, rule
        self.single = single and _float32_is_exact(symbol.device)
        self.factors = {
            term: factor_value(term.factor, rule, values)
            for step in symbol.steps
            for term in step.terms
            if term.factor is not None
        }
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
        last_use = {term.source: site for site, step in enumerate(steps) for term in step.terms}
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
            for term in step.terms:
                if last_use[term.source] == site and term.source not in keep:
                    masses.pop(term.source, None)
        return masses

    def carry(self, term: Term, mass: ScaledSum) -> list[Band]:
        """Return bands that add up to one term of a step."""
        act = term.map.largest if self.rule.largest else term.map.forward
        return self._apply(term, act, mass, _SUM_BITS * term.map.sums)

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
        parts = [self._weight_gain(term, x, g, not shares) for x in mass for g in gain]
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
        if self.single and w.values.dtype != torch.float64 and (band := _in_single(act, x, w)):
            return band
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

    def _weight_gain(self, term: Term, x: Band, gain: Band, may_round: bool) -> Band:
        """Fold the exponents into the operands where they fit, as the result is far larger."""
        if isinstance(term.map, Contract):
            x, gain = x.measured(), gain.measured()
            if math.isfinite(x.high + gain.high):
                top = math.ceil(x.high)
                bits = x.exponent + gain.exponent + top
                low, high = x.low - top + min(gain.low + bits, 0), gain.high + bits + _SUM_BITS
                if low > -2 * scaled_sum.REACH and high < 2 * scaled_sum.REACH:
                    operands = scaled_sum.ldexp(x.values, -top), scaled_sum.ldexp(gain.values, bits)
                    if self.single and may_round and x.low - top > -120 and high < _SINGLE_HIGH:
                        operands = operands[0].float(), operands[1].float()
                    return Band(term.map.weight_gain(*operands))
        return Band(term.map.weight_gain(x.values, gain.values), x.exponent + gain.exponent)


def _in_single(act: Act, x: Band, w: Band) -> Band | None:
    """Try a matrix product in float32, and give up if range, not just rounding, was lost."""
    x = x if 0 <= x.high - x.low < 100 else x.measured()
    if not 0 <= x.high - x.low < 200:
        return None
    x = x.shifted(85 - math.ceil(x.high))
    product = act(x.values.float(), w.values)
    least, most = map(float, torch.aminmax(product))
    # Either no term can have underflowed, or every sum dwarfs those that did.
    if most < math.inf and (least > 2.0**-70 or x.low + _SINGLE_LOW >= -126):
        low, high = (math.log2(least), math.log2(most)) if least else (_SINGLE_LOW, _SINGLE_HIGH)
        return Band(product.double(), x.exponent, low, high)
    return None


def _float32_is_exact(device: torch.device) -> bool:
    """Whether float32 products keep all 24 bits. A user may have allowed TF32 or bfloat16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")
