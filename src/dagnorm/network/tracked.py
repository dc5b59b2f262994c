"""Arithmetic on non-negative tensors that keeps track of the error from underflow.

Each tensor carries its least and largest entries, and a bound on what any entry has lost to
underflow. A loss far below every entry is ordinary rounding, and is dropped. If the numbers leave
the range of the dtype, `ArithmeticError` is raised.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.arrays import Floats
from dagnorm.network.position_classes import Shape
from dagnorm.network.readers import channels_last


class _Limits(NamedTuple):
    top: int  # log2 of the size at which a tensor's largest entry is held
    floor: float  # smaller entries are set to 0, as subnormal numbers are slow
    tiny: float  # the most that one operation loses to underflow
    huge: float  # anything larger counts as an overflow
    negligible: float  # a relative error well below rounding
    faint: float  # gradients this far below the largest of their layer need not be exact


_LIMITS = {
    torch.float32: _Limits(60, 2.0**-80, 2.0**-126, 2.0**126, 2.0**-30, 2.0**-80),
    torch.float64: _Limits(300, 2.0**-700, 2.0**-1000, 2.0**1000, 2.0**-60, 2.0**-400),
}
_DRIFT = 24  # bits by which a tensor may stray from the top before it is scaled back
_SUM_DRIFT = _DRIFT - 4  # the same when a sum is formed, which leaves it room to grow
_SOURCE_REACH = 2.0**40  # input masses between this and its inverse are held without loss


@dataclass(slots=True)
class Tracked:
    """The numbers ``values · unit · 2**exponent``.

    Every entry of ``values`` lies in [least, most], and is too low by at most ``lost``. Scalar
    factors go into ``unit`` and ``exponent``, so that they cost no pass over the tensor.
    """

    values: Tensor
    least: float
    most: float
    lost: float = 0.0
    unit: float = 1.0
    exponent: int = 0


Product = tuple[Tracked, Tracked | None]
"""An entrywise product that is left for `Arithmetic.sum` to compute. None stands for 1."""


class Arithmetic:
    """Sums and products of `Tracked` tensors, in one dtype and on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self.limits = dtype, device, _LIMITS[dtype]
        self._zero = torch.zeros((), dtype=dtype, device=device)

    def source(self, masses: Floats, q: float) -> Tracked:
        """Return the mass of a source. Those of ordinary size can be held without loss."""
        least, most = float(masses.min()), float(masses.max())
        smallest = least or float(masses.min(initial=1, where=masses > 0))
        if smallest**q < 1 / _SOURCE_REACH or most**q > _SOURCE_REACH:
            raise ArithmeticError
        bits = self.limits.top - math.frexp(most**q)[1]
        values = torch.tensor(masses**q * 2.0**bits, dtype=self.dtype, device=self.device)
        return Tracked(values, least**q * 2.0**bits, most**q * 2.0**bits, 0, 1, -bits)

    def powers(self, tensors: Sequence[Tensor], q: float) -> list[Tracked]:
        """Return ``abs(tensor)**q`` for many small tensors, in as few calls as one would take."""
        if not tensors:
            return []
        device, tiny = self.device, self.limits.tiny
        flat = [(t if t.device == device else t.to(device)).reshape(-1) for t in tensors]
        sizes = [part.numel() for part in flat]
        given = torch.cat(flat).cpu().double().numpy()
        with np.errstate(all="ignore"):
            powers = np.abs(given) if q == 1 else np.abs(given) ** q
        flushed = (powers < tiny) & (given != 0)
        powers[flushed] = 0

        starts = [0, *accumulate(sizes[:-1])]
        least = np.minimum.reduceat(powers, starts)
        most = np.maximum.reduceat(powers, starts)
        if not most.max() < self.limits.huge:
            raise ArithmeticError
        lost = np.where(np.logical_or.reduceat(flushed, starts), tiny, 0.0)

        parts = torch.from_numpy(powers).to(device, self.dtype).split_with_sizes(sizes)
        views = (p if t.ndim == 1 else p.view(t.shape) for p, t in zip(parts, tensors, strict=True))
        return list(map(Tracked, views, least.tolist(), most.tolist(), lost.tolist()))

    def recentre(self, x: Tracked) -> Tracked:
        """Return the same numbers, with room above and below for a product."""
        strayed = x.most and abs(math.frexp(x.most)[1] - self.limits.top) > _DRIFT
        return self._add_products([(x, None)], x.values.shape) if strayed else x

    def sum(self, parts: Sequence[Product], shape: Shape) -> Tracked:
        """Add entrywise products, which broadcast to ``shape``."""
        x, w = parts[0]
        if len(parts) == 1 and w is None and x.values.shape == shape:
            return x
        return self._add_products(parts, shape)

    def _add_products(self, parts: Sequence[Product], shape: Shape) -> Tracked:
        """Add products in one call each, and scale the result to the top in the same calls."""
        exponent = self._common_exponent(parts)
        least = most = lost = 0.0
        calls: list[tuple[int, int, float, Tensor, Tensor | None]] = []
        for x, w in parts:
            times, low, high, missing = self._scaling(x, w, exponent)
            least, most, lost = least + low, most + high, lost + missing
            if high:
                # Scaling the first part takes a pass of its own, so the cheapest goes first.
                cost = 0 if times == 1 and w is None else x.values.numel()
                calls.append((cost, len(calls), times, x.values, w.values if w else None))
        total = None
        for cost, _, times, values, weights in sorted(calls):
            if total is not None and weights is not None:
                total = torch.addcmul(total, values, weights, value=times)
            elif total is not None:
                total = torch.add(total, values, alpha=times)
            elif weights is not None:
                total = torch.addcmul(self._zero, values, weights, value=times)
            else:
                total = values * times if cost else values
        total = self._zero if total is None else total
        total = total if total.shape == shape else total.expand(shape)
        return self.track(total, least, most, lost, 1, exponent)

    def concatenate(self, parts: Sequence[Tracked], shape: Shape, axis: int) -> Tracked:
        """Join tensors along an axis, under one exponent."""
        exponent, floor = self._common_exponent([(x, None) for x in parts]), self.limits.floor
        order = channels_last(len(shape))
        total = torch.empty_permuted(shape, order, dtype=self.dtype, device=self.device)
        least, most, lost = math.inf, 0.0, 0.0
        places = total.split_with_sizes([x.values.shape[axis] for x in parts], axis)
        for x, place in zip(parts, places, strict=True):
            times, low, high, missing = self._scaling(x, None, exponent)
            torch.mul(x.values, times if high else 0, out=place)
            # A DenseNet's early features get ever smaller beside the new ones. Set them to 0
            # before they become subnormal, and count that as lost.
            if times < 1 and low < floor and (low or x.lost):
                torch.threshold_(place, floor, 0)
                low, missing = 0, missing + floor
            least, most, lost = min(least, low), max(most, high), max(lost, missing)
        return self.track(total, least, most, lost, 1, exponent)

    def _common_exponent(self, parts: Sequence[Product]) -> int:
        """Return an exponent for a sum. A part's own is best, as that part needs no scaling."""
        top = None
        for x, w in parts:
            is_nonzero = x.unit and (x.most or x.lost) and (w is None or w.most or w.lost)
            if is_nonzero:
                bits = x.exponent + math.frexp(x.most + x.lost)[1]
                bits += math.frexp(w.most + w.lost)[1] if w else 0
                top = bits if top is None or bits > top else top
        exponent = (top or 0) - self.limits.top
        for x, w in parts:
            if w is None and x.unit == 1 and abs(x.exponent - exponent) < _SUM_DRIFT:
                return x.exponent
        return exponent

    def _scaling(
        self, x: Tracked, w: Tracked | None, exponent: int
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
        ceiling = max(times, sys.float_info.min)
        most = ceiling * x.most * high
        lost = ceiling * x.lost * (high + lost) + ceiling * x.most * lost
        if most < limits.floor or times < limits.tiny:
            return 0, 0, 0, lost + most + limits.tiny
        if times > limits.huge:
            raise ArithmeticError
        if w or times < 1:
            lost += limits.tiny * (1 + high + (times if w else 0))
        return times, times * x.least * low, most, lost

    def track(
        self, values: Tensor, least: float, most: float, lost: float, unit: float, exponent: int
    ) -> Tracked:
        """Return a result as a `Tracked` without a negligible loss, or raise if it overflowed."""
        if not (most < self.limits.huge and lost < self.limits.huge):
            raise ArithmeticError
        lost = 0 if lost <= least * self.limits.negligible else lost
        return Tracked(values, least, most, lost, unit, exponent)
