"""A prefix code for networks whose weights lie on grids.

Given the numbers of inputs and outputs, no network's bit string begins another's, as the
decoder always knows where to stop. That is all the compression bound asks.
In order, the string holds:

1. the number of ReLUs of a two-layer network;
2. for each weight matrix and each bias: how many entries are not zero and, if any are, the grid,
   the gap before each entry, and each entry as a signed multiple of the grid's step.

Numbers are in exponential Golomb codes. This format must never depend on the data.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.weights import Weights


def grid_step(grid: int) -> float:
    """Return the step of a grid: 1, 1.5, 2, 3, 4, ... for 0, 1, 2, 3, 4, ..., exact in binary."""
    return math.ldexp(2 + grid % 2, grid // 2 - 1)


@dataclass(frozen=True)
class Quantised:
    """A network as a grid and whole multiples of its step, for each of the spec's shapes."""

    spec: NetworkSpec
    grids: tuple[int, ...]
    multiples: tuple[NDArray[np.int64], ...]

    def network(self) -> Weights:
        weights = [m * grid_step(grid) for grid, m in zip(self.grids, self.multiples, strict=True)]
        return Weights(self.spec, np.concatenate(weights))


def encode(quantised: Quantised) -> str:
    """Return the network as a string of 0s and 1s."""
    parts = [_golomb(*quantised.spec.widths)]
    for grid, multiples in zip(quantised.grids, quantised.multiples, strict=True):
        places = np.flatnonzero(multiples)
        parts.append(_golomb(len(places)))
        if not len(places):
            continue
        values, gaps = multiples[places].tolist(), (np.diff(places, prepend=-1) - 1).tolist()
        order = max(int(np.median(np.abs(values)) - 1).bit_length() - 1, 0)
        parts += [_golomb(abs(grid), 3), f"{grid < 0:d}", _golomb(order)]
        if len(places) < len(multiples):
            parts += [_golomb(gap, _gap_order(len(multiples), len(places))) for gap in gaps]
        parts += [_golomb(abs(value) - 1, order) + f"{value < 0:d}" for value in values]
    return "".join(parts)


def decode(bits: str, d: int, outputs: int = 1) -> tuple[Quantised, int]:
    """Read a network on ``d`` inputs from the start of ``bits``, and say how many it took."""
    reader = _Reader(bits)
    spec, grids, tensors = NetworkSpec("two_layer", d, (reader.golomb(),), outputs), [], []
    for shape in spec.shapes:
        multiples, count, grid = np.zeros(math.prod(shape), np.int64), reader.golomb(), 0
        if count:
            grid, order = reader.golomb(3) * reader.sign(), reader.golomb()
            gaps = [0] * count
            if count < len(multiples):
                gaps = [reader.golomb(_gap_order(len(multiples), count)) for _ in gaps]
            values = [(reader.golomb(order) + 1) * reader.sign() for _ in gaps]
            multiples[np.cumsum(gaps) + np.arange(count)] = values
        grids.append(grid)
        tensors.append(multiples)
    return Quantised(spec, tuple(grids), tuple(tensors)), reader.position


def _gap_order(size: int, count: int) -> int:
    return max(((size - count) // count).bit_length() - 1, 0)


def _golomb(number: int, order: int = 0) -> str:
    digits = f"{number + (1 << order):b}"
    return "0" * (len(digits) - 1 - order) + digits


class _Reader:
    def __init__(self, bits: str) -> None:
        self.bits, self.position = bits, 0

    def take(self, count: int) -> int:
        self.position += count
        return int(self.bits[self.position - count : self.position], 2)

    def sign(self) -> int:
        return 1 - 2 * self.take(1)

    def golomb(self, order: int = 0) -> int:
        zeros = self.bits.index("1", self.position) - self.position
        return self.take(2 * zeros + 1 + order) - (1 << order)
