"""Tensors of masses that never overflow or underflow.

A scaled sum is a sum of *bands*. A band is a float64 tensor times one power of two, whose
non-zero entries lie within ``2**±REACH``, so that a product of three bands still fits a float.
The symbol is linear, which lets any op work band by band on ordinary tensors. Nearly every real
model needs one band; entries too far apart for that are split over several.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude, Magnitudes
from dagnorm.network.readers import extremes

REACH = 300
_FLOAT_REACH = 1000  # a float64 holds every power of two up to this, and its inverse
# A product multiplies each band by each, so more than a few are allowed only for small tensors.
_FEW_BANDS = 8
_MOST_WORK = 2**24  # entries, over all pairs of bands
_CALL_COST = 4096  # the overhead of one call, in entries
_ABSENT = -(2**60)  # the exponent of a zero, below every real one


class NotFiniteError(ArithmeticError):
    """A NaN or an infinity turned up. The sweep's caller finds out which weight holds it."""


class Band(NamedTuple):
    """``values · 2**exponent``, where log2 of each non-zero value lies in [low, high]."""

    values: Tensor
    exponent: int = 0
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_power_of_two(self) -> bool:
        return self.low == self.high == 0 and self.values.ndim == 0

    def with_tight_bounds(self) -> "Band":
        """Return the same band with the tightest bounds. Those of zeros are (inf, −inf)."""
        least, most = extremes(self.values)
        if not most < math.inf:
            raise NotFiniteError
        if most == 0:
            return Band(self.values, 0, math.inf, -math.inf)
        if least == 0:
            least = torch.where(self.values > 0, self.values, most).min().item()
        return Band(self.values, self.exponent, math.log2(least), math.log2(most))

    def shift(self, bits: int) -> "Band":
        """Return the same numbers, with ``bits`` moved from the exponent into the values."""
        return Band(
            ldexp(self.values, bits), self.exponent - bits, self.low + bits, self.high + bits
        )


ScaledSum = list[Band]


def ldexp(values: Tensor, bits: int) -> Tensor:
    """Return ``values · 2**bits`` for any integer, saturating at 0 and infinity."""
    bits = max(-3 * _FLOAT_REACH, min(bits, 3 * _FLOAT_REACH))
    while bits:
        step = max(-_FLOAT_REACH, min(bits, _FLOAT_REACH))
        values, bits = values * 2.0**step, bits - step
    return values


def rescale(band: Band) -> ScaledSum:
    """Return the same numbers as bands whose values lie within ``2**±REACH``."""
    if band.low >= -REACH and band.high <= REACH:
        return [band]
    band = band.with_tight_bounds()
    if band.low >= -REACH / 3 and band.high <= REACH / 3:
        return [band]
    if band.high - band.low < 2 * REACH - 2:
        return [band.shift(-round((band.low + band.high) / 2))]
    return _split(*entries([band]))


def of_number(number: Magnitude, device: torch.device | None = None) -> ScaledSum:
    """Return one number as a scaled sum."""
    values = torch.full((), 2 * number.mantissa, dtype=torch.float64, device=device)
    if not number:
        return [Band(values, 0, math.inf, -math.inf)]
    size = math.log2(2 * number.mantissa)
    return [Band(values, number.exponent - 1, size, size)]


def of_tensor(tensor: Tensor, power: float) -> ScaledSum:
    """Return ``abs(tensor)**power``."""
    band = Band(tensor.double().abs()).with_tight_bounds()
    if power == 1:
        return rescale(band)
    if max(-band.low, band.high) * power < _FLOAT_REACH:
        return rescale(Band(band.values.pow_(power), 0, band.low * power, band.high * power))
    # The power is out of a float's range. Take it in logarithms, with the whole part kept apart.
    mantissas, exponents = torch.frexp(band.values)
    coarse = exponents.double() * power
    fine = coarse - coarse.floor() + power * torch.where(mantissas > 0, mantissas, 1).log2()
    values = torch.exp2(fine - fine.floor()) * (mantissas > 0)
    return _split(*_frexp(values, (coarse.floor() + fine.floor()).long()))


def add(bands: Sequence[Band]) -> ScaledSum:
    """Return the sum of bands that are each within reach. They broadcast."""
    if len(bands) == 1:
        return list(bands)
    lead, *rest = sorted(bands, key=lambda band: band.exponent + band.high, reverse=True)
    total, low = lead.values, lead.low
    for band in rest:
        gap = band.exponent - lead.exponent
        scale = math.ldexp(1.0, gap) if band.high > -math.inf else 0.0
        total, low = torch.add(total, band.values, alpha=scale), min(low, band.low + gap)
    # A term that underflowed is harmless only if every entry of the sum is far larger.
    if low < -_FLOAT_REACH and total.min().item() < 2.0 ** (-2 * REACH):
        return _split(*entries(bands))
    return rescale(Band(total, lead.exponent, low, lead.high + math.log2(len(bands))))


def concatenate(parts: Sequence[ScaledSum], axis: int) -> ScaledSum:
    """Join scaled sums along an axis."""
    bands = [band for part in parts for band in part]
    lead = max(bands, key=lambda band: band.exponent + band.high)
    low = min(band.low + band.exponent - lead.exponent for band in bands)
    if len(bands) == len(parts) and low > -_FLOAT_REACH:
        aligned = [ldexp(band.values, band.exponent - lead.exponent) for band in bands]
        return rescale(Band(torch.cat(aligned, axis), lead.exponent, low, lead.high))
    mantissas, exponents = zip(*map(entries, parts), strict=True)
    return _split(torch.cat(mantissas, axis), torch.cat(exponents, axis))


def entries(bands: Sequence[Band]) -> tuple[Tensor, Tensor]:
    """Return the sum of bands as a mantissa and an exponent for each entry."""
    mantissas, exponents = _frexp(bands[0].values, bands[0].exponent)
    for band in bands[1:]:
        theirs, their_exponents = _frexp(band.values, band.exponent)
        top = torch.maximum(exponents, their_exponents)
        ours = mantissas * torch.exp2((exponents - top).double())
        theirs = theirs * torch.exp2((their_exponents - top).double())
        mantissas, exponents = _frexp(ours + theirs, top)
    return mantissas, exponents


def to_magnitudes(bands: ScaledSum) -> Magnitudes:
    """Return the entries of a scaled sum, on the CPU."""
    mantissas, exponents = entries(bands)
    return Magnitudes(mantissas.cpu().numpy(), exponents.cpu().numpy())


def to_magnitude(scalar: ScaledSum) -> Magnitude:
    """Return a scaled sum of one entry as a number."""
    values = [band.values.item() for band in scalar]
    if not all(map(math.isfinite, values)):
        raise NotFiniteError
    return sum(map(Magnitude, values, (band.exponent for band in scalar)), Magnitude())


def _frexp(values: Tensor, exponents: Tensor | int) -> tuple[Tensor, Tensor]:
    """Return ``values · 2**exponents`` as mantissas and exponents."""
    if not values.isfinite().all():
        raise NotFiniteError
    mantissas, shifts = torch.frexp(values)
    return mantissas, torch.where(mantissas > 0, shifts.long() + exponents, _ABSENT)


def _split(mantissas: Tensor, exponents: Tensor) -> ScaledSum:
    """Cut entries into as few bands as hold them, largest first."""
    bands: ScaledSum = []
    while (top := int(exponents.max())) > _ABSENT:
        work = len(bands) ** 2 * (mantissas.numel() + _CALL_COST)
        if len(bands) > _FEW_BANDS and work > _MOST_WORK:
            raise DagnormError(
                "The weights, raised to the power q, spread over too wide a range to add up in "
                "reasonable time. Use a smaller q; heaviest_paths gives the limit of large q."
            )
        centre = top - REACH
        inside = exponents > centre - REACH
        shifts = (exponents - centre).clamp(min=-REACH).double()
        bands.append(Band(mantissas * torch.exp2(shifts) * inside, centre, -REACH, REACH))
        exponents = exponents.masked_fill(inside, _ABSENT)
    return bands or [Band(mantissas, 0, math.inf, -math.inf)]
