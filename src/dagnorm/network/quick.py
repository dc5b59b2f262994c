"""The sweep on ordinary tensors of one dtype, in few calls, for as long as that is surely right.

Beside each tensor go its least and largest entries, and a bound on what underflow has taken from
any one of them. A loss that every entry dwarfs is mere rounding, and is forgotten. A result that it
could have changed raises `ArithmeticError`, and the caller turns to a wider dtype or to `Sweep`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dagnorm.arrays import Floats
from dagnorm.magnitude import Magnitude
from dagnorm.network.contract import Contract
from dagnorm.network.maps import Scale
from dagnorm.network.position_classes import Shape
from dagnorm.network.readers import channels_last
from dagnorm.network.sweep import Sweep
from dagnorm.network.symbol import Step, Symbol, Term


class _Limits(NamedTuple):
    top: int  # log2 of the size at which a tensor's largest entry is held
    floor: float  # smaller entries are set to 0, as subnormal numbers are slow
    tiny: float  # the most that one operation loses to underflow
    huge: float
    negligible: float  # a relative error well below rounding
    faint: float  # gradients this far below the largest of their layer need not be exact


_LIMITS = {
    torch.float32: _Limits(60, 2.0**-80, 2.0**-126, 2.0**126, 2.0**-30, 2.0**-80),
    torch.float64: _Limits(300, 2.0**-700, 2.0**-1000, 2.0**1000, 2.0**-60, 2.0**-400),
}
_DRIFT = 24  # bits by which a tensor may stray from the top before it is scaled back


@dataclass(slots=True)
class _Tracked:
    """``values · unit · 2**exponent``, with values in [least, most], each short by ``lost``."""

    values: Tensor
    least: float
    most: float
    lost: float = 0.0
    unit: float = 1.0
    exponent: int = 0


_Product = tuple[_Tracked, _Tracked | None]  # an entrywise product that is not yet worked out


class QuickSweep:
    """The total of a `Sweep` and its gradient, in ``dtype``."""

    def __init__(self, sweep: Sweep, sources: Mapping[int, Floats], dtype: torch.dtype) -> None:
        self.symbol, self.rule, self.factors = sweep.symbol, sweep.rule, sweep.factors
        self.dtype, self.limits = dtype, _LIMITS[dtype]
        self._numbers: dict[float, tuple[float, int]] = {}
        self._small = self._small_factors()
        self._sources = {site: self._started(masses) for site, masses in sources.items()}
        self._masses: dict[int, _Tracked] = {}

    def total(self, *, keep: bool) -> Magnitude:
        """Return the mass of the last step. ``keep`` holds all others for `weight_gains`."""
        steps, masses = self.symbol.steps, dict(self._sources)
        for site, (step, done) in enumerate(zip(steps, self.symbol.last_reads, strict=True)):
            if step.axis is not None:
                masses[site] = self._joined([masses[term.source] for term in step.terms], step)
            elif step.terms:
                parts = [self._carried(term, masses[term.source]) for term in step.terms]
                masses[site] = self._sum(parts, step.stored)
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
        start = _Tracked(one, 1, 1, 0, 2 * scale.mantissa, scale.exponent - 1)
        pending: dict[int, list[_Product]] = {len(steps) - 1: [(start, None)]}
        for site in range(len(steps) - 1, Symbol.CONSTANT, -1):
            if site not in pending:
                continue
            step = steps[site]
            gain = self._sum(pending.pop(site), step.stored)
            for term in step.terms:
                if term in wanted:
                    found.append((term, *self._balanced(self._masses[term.source], gain)))
            if len(found) == len(wanted):
                break
            for term in step.terms:
                if steps[term.source].terms:
                    pending.setdefault(term.source, []).append(self._carried_back(term, gain))
        return ((item[0], self._weight_gain(*item, shares)) for item in found)

    def _carried(self, term: Term, x: _Tracked) -> _Product:
        map = term.map
        if type(map) is not Scale:
            act = map.largest if self.rule.largest else map.forward
            return self._mapped(term, act, x, 0 if map.copies else map.fan), None
        if term.source == Symbol.CONSTANT and x.most and term in self._small:
            return self._small[term], None
        return self._scaled(term, x)

    def _carried_back(self, term: Term, gain: _Tracked) -> _Product:
        map, fan = term.map, gain.values.numel() * getattr(term.map, "taps", term.map.fan)
        if type(map) is not Scale:
            return self._mapped(term, map.backward, gain, 0 if map.one_to_one else fan), None
        if gain.values.shape == map.source:
            return self._scaled(term, gain)
        gain = self._sum([self._scaled(term, gain)], gain.values.shape)
        return self._mapped(None, map.backward, gain, fan), None

    def _scaled(self, term: Term, x: _Tracked) -> _Product:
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
        return _Tracked(x.values, x.least, x.most, x.lost, 2 * unit, exponent), None

    def _mapped(
        self, term: Term | None, act: Callable[..., Tensor], x: _Tracked, fan: int
    ) -> _Tracked:
        """Apply a map that adds up ``fan`` entries at most, or with 0 one that only moves them."""
        if not fan:
            return _Tracked(act(x.values, None), x.least, x.most, x.lost, x.unit, x.exponent)
        if x.most and abs(math.frexp(x.most)[1] - self.limits.top) > _DRIFT:
            x = self._added([(x, None)], x.values.shape)
        tiny, lost = self.limits.tiny, x.lost
        if term is None or term.factor is None:
            values = act(x.values, None)
        elif small := self._small.get(term):
            values = act(x.values, small.values)
            lost = lost * (small.most + small.lost) + x.most * small.lost + tiny * bool(x.most)
        else:
            weights, rounded = self._large_factor(term)
            values = act(x.values, weights)
            if lost := lost + tiny * bool(x.most) * term.map.averages:  # type: ignore[attr-defined]
                lost *= max(map(abs, _extremes(weights))) + tiny * rounded
            lost += tiny * (bool(x.most) + x.most * rounded)
        return self._checked(values, *_extremes(values), lost * fan, x.unit, x.exponent)

    def _sum(self, parts: Sequence[_Product], shape: Shape) -> _Tracked:
        if len(parts) == 1 and parts[0][1] is None and parts[0][0].values.shape == shape:
            return parts[0][0]
        return self._added(parts, shape)

    def _added(self, parts: Sequence[_Product], shape: Shape) -> _Tracked:
        """Add products in one call each, and scale the result to the top in the same calls."""
        exponent, limits = self._exponent(parts), self.limits
        least = most = lost = 0.0
        calls = []
        for x, w in parts:
            times, low, high, missing = self._rescaled(x, w, exponent)
            least, most, lost = least + low, most + high, lost + missing
            if high:
                # The first part takes a pass of its own, unless it needs no scaling.
                cost = 0 if times == 1 and w is None else x.values.numel()
                calls.append((cost, len(calls), times, x.values, w and w.values))
        total = None
        for cost, _, times, values, weights in sorted(calls):
            if total is not None and weights is not None:
                total = torch.addcmul(total, values, weights, value=times)
            elif total is not None:
                total = torch.add(total, values, alpha=times)
            elif weights is not None:
                total = torch.addcmul(values.new_zeros(()), values, weights, value=times)
            else:
                total = values * times if cost else values
        if total is None:
            total = parts[0][0].values.new_zeros(())
        total = total if total.shape == shape else total.expand(shape)
        return _Tracked(
            total, least, most, 0 if lost <= least * limits.negligible else lost, 1, exponent
        )

    def _joined(self, parts: Sequence[_Tracked], step: Step) -> _Tracked:
        exponent, floor = self._exponent([(x, None) for x in parts]), self.limits.floor
        order = channels_last(len(step.stored))
        total = torch.empty_permuted(
            step.stored, order, dtype=self.dtype, device=self.symbol.device
        )
        least, most, lost = math.inf, 0.0, 0.0
        for x, term in zip(parts, step.terms, strict=True):
            times, low, high, missing = self._rescaled(x, None, exponent)
            part = torch.mul(x.values, times if high else 0, out=term.map.backward(total, None))
            if times < 1 and low < floor and (low or x.lost):  # old features fade in a DenseNet
                torch.threshold_(part, floor, 0)
                low, missing = 0, missing + floor
            least, most, lost = min(least, low), max(most, high), max(lost, missing)
        return self._checked(total, least, most, lost, 1, exponent)

    def _exponent(self, parts: Sequence[_Product]) -> int:
        """Return one that puts the largest part near the top, and if it can, a part's own."""
        top = None
        for x, w in parts:
            if x.unit and (x.most or x.lost) and (w is None or w.most or w.lost):
                bits = x.exponent + math.frexp(x.most + x.lost)[1]
                bits += math.frexp(w.most + w.lost)[1] if w else 0
                top = bits if top is None or bits > top else top
        exponent = (top or 0) - self.limits.top
        for x, w in parts:
            if w is None and x.unit == 1 and abs(x.exponent - exponent) < _DRIFT - 4:
                return x.exponent
        return exponent

    def _rescaled(
        self, x: _Tracked, w: _Tracked | None, exponent: int
    ) -> tuple[float, float, float, float]:
        """Return the multiplier that gives a product this exponent, and then least, most and lost.

        A product that would lie wholly below the floor is all lost, and its ``most`` is 0.
        """
        low, high, lost = (w.least, w.most, w.lost) if w else (1, 1, 0)
        if not (x.unit and (x.most or x.lost) and (high or lost)):
            return 0, 0, 0, 0
        limits = self.limits
        times = math.ldexp(x.unit, x.exponent - exponent)
        # An underflow of the multiplier itself must not hide what was lost.
        ceiling = max(times, 2.0**-1022)
        most = ceiling * x.most * high
        lost = ceiling * x.lost * (high + lost) + ceiling * x.most * lost
        if most < limits.floor or times < limits.tiny:
            return 0, 0, 0, lost + most + limits.tiny
        if times > limits.huge:
            raise ArithmeticError
        if w or times < 1:
            lost += limits.tiny * (1 + high + times * bool(w))
        return times, times * x.least * low, most, lost

    def _checked(
        self, values: Tensor, least: float, most: float, lost: float, unit: float, exponent: int
    ) -> _Tracked:
        if not (most < self.limits.huge and lost < self.limits.huge):
            raise ArithmeticError
        lost = 0 if lost <= least * self.limits.negligible else lost
        return _Tracked(values, least, most, lost, unit, exponent)

    def _balanced(self, x: _Tracked, gain: _Tracked) -> tuple[_Tracked, _Tracked, int]:
        """Return two operands, with log2 of the size at which both can take their exponents in."""
        bits = (
            sum(math.frexp(t.most)[1] + t.exponent for t in (x, gain))
            if x.most and gain.most
            else 0
        )
        if abs(bits) > 900 or not all(t.lost <= t.most * self.limits.faint for t in (x, gain)):
            raise ArithmeticError
        return x, gain, bits

    def _weight_gain(
        self, term: Term, x: _Tracked, gain: _Tracked, bits: int, shares: bool
    ) -> Tensor:
        dtype = self.dtype if abs(bits) < 80 and not shares else torch.float64
        if term.source == Symbol.CONSTANT and x.most and dtype == self.dtype and not shares:
            times = math.ldexp(gain.unit, gain.exponent)  # the constant's mass is 1
            if self.limits.tiny < times < self.limits.huge:
                return gain.values.sum_to_size(term.map.weights) * times  # type: ignore[attr-defined]
        operands = []
        for t, top in (x, bits // 2), (gain, bits - bits // 2):
            times = math.ldexp(t.unit, top - math.frexp(t.most)[1])
            fits = self.limits.tiny < times < self.limits.huge and dtype == self.dtype
            operands.append(t.values * times if fits else (t.values.double() * times).to(dtype))
        found = term.map.weight_gain(*operands)
        if not shares:
            return found
        small = self._small.get(term)
        return term.map.weighted(found, small.values if small else self._large_factor(term)[0])

    def _large_factor(self, term: Term) -> tuple[Tensor, bool]:
        """Return the weights of a product, and whether some may have underflowed on the way."""
        weights: Any = self.factors[term]
        weights = weights.to(self.symbol.device)
        if self.rule.q == 1:
            return weights, weights.itemsize > self.dtype.itemsize
        wide = torch.promote_types(weights.dtype, self.dtype)
        return weights.to(wide).abs().pow_(self.rule.q), True

    def _small_factors(self) -> dict[Term, _Tracked]:
        """Prepare all biases and scales in one go, where each would take several calls."""
        found = {
            term: factor
            for term, factor in self.factors.items()
            if isinstance(factor, Tensor) and type(term.map) is not Contract
        }
        if not found:
            return {}
        device, tiny = self.symbol.device, self.limits.tiny
        flat = [(f if f.device == device else f.to(device)).reshape(-1) for f in found.values()]
        sizes = [len(factor) for factor in flat]
        given = torch.cat(flat).cpu().double().numpy()
        with np.errstate(all="ignore"):
            powers = np.abs(given) if self.rule.q == 1 else np.abs(given) ** self.rule.q
        starts = [0, *accumulate(sizes[:-1])]
        flushed = (powers < tiny) & (given != 0)
        powers[flushed] = 0
        least, most, lost = (
            join.reduceat(array, starts)
            for join, array in ((np.minimum, powers), (np.maximum, powers), (np.maximum, flushed))
        )
        if not most.max() < self.limits.huge:
            raise ArithmeticError
        parts = torch.from_numpy(powers).to(device, self.dtype).split_with_sizes(sizes)
        rows = zip(found.items(), parts, least.tolist(), most.tolist(), lost.tolist(), strict=True)
        return {
            term: _Tracked(
                part if factor.ndim == 1 else part.view(factor.shape), low, high, tiny * gone
            )
            for (term, factor), part, low, high, gone in rows
        }

    def _started(self, masses: Floats) -> _Tracked:
        """Return the mass of a source. Those of ordinary size can be held without loss."""
        least, most, q = float(masses.min()), float(masses.max()), self.rule.q
        smallest = least or float(masses.min(initial=1, where=masses > 0))
        if smallest**q < 2.0**-40 or most**q > 2.0**40:
            raise ArithmeticError
        bits = self.limits.top - math.frexp(most**q)[1]
        values = torch.tensor(masses**q * 2.0**bits, dtype=self.dtype, device=self.symbol.device)
        return _Tracked(values, least**q * 2.0**bits, most**q * 2.0**bits, 0, 1, -bits)


def _extremes(values: Tensor) -> tuple[float, float]:
    if not values.is_contiguous():  # aminmax would copy it
        values = values.permute(channels_last(values.ndim))
    least, most = torch.aminmax(values)
    return least.item(), most.item()
