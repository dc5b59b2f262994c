"""Arithmetic coding in exact fractions, so that a choice of probability p costs −log2 p bits.

Each choice narrows an interval. The bits name a binary interval inside the final one, so no
message's bits are a prefix of another's.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

Choice = tuple[int, int, int]
"""``(start, size, total)``: the part from ``start/total`` to ``(start + size)/total``."""


def uniform(value: int, options: int) -> Choice:
    """One of ``0, ..., options − 1``, all equally likely."""
    return value, 1, options


def natural(value: int) -> Choice:
    """A number from 1 up, with probability ``1/(m(m + 1))``."""
    return value * value - 1, 1, value * (value + 1)


def geometric(value: int) -> Choice:
    """A number from 0 up, with probability ``(3/4)^m / 4``."""
    return 4 * (4**value - 3**value), 3**value, 4 ** (value + 1)


def subset(members: Sequence[int], among: int) -> Choice:
    """One of all sets of this many of ``0, ..., among − 1``. The members are sorted."""
    rank = sum(math.comb(member, i + 1) for i, member in enumerate(members))
    return uniform(rank, math.comb(among, len(members)))


def length(choices: Iterable[Choice]) -> float:
    """Return the bits that the choices cost. `write` takes up to 2 more."""
    return sum(math.log2(total) - math.log2(size) for _, size, total in choices)


def write(choices: Iterable[Choice]) -> str:
    """Return the shortest string of 0s and 1s that stands for the choices."""
    low, width = Fraction(0), Fraction(1)
    for start, size, total in choices:
        low, width = low + width * start / total, width * size / total
    bits = max(width.denominator.bit_length() - width.numerator.bit_length() - 1, 1)
    while (first := math.ceil(low * 2**bits)) + 1 > (low + width) * 2**bits:
        bits += 1
    return f"{first:0{bits}b}"


class BitReader:
    """Reads choices back, in the order in which they were written."""

    def __init__(self, bits: str) -> None:
        self._point = Fraction(int(bits, 2), 2 ** len(bits))

    def uniform(self, options: int) -> int:
        value = math.floor(self._point * options)
        return self._consume(value, uniform(value, options))

    def natural(self) -> int:
        value = math.floor(1 / (1 - self._point))
        return self._consume(value, natural(value))

    def geometric(self) -> int:
        value = 0
        while 1 - self._point <= Fraction(3, 4) ** (value + 1):
            value += 1
        return self._consume(value, geometric(value))

    def subset(self, count: int, among: int) -> list[int]:
        rank, members = self.uniform(math.comb(among, count)), []
        for size in range(count, 0, -1):
            among = next(top for top in reversed(range(among)) if math.comb(top, size) <= rank)
            rank -= math.comb(among, size)
            members.append(among)
        return members[::-1]

    def _consume(self, value: int, choice: Choice) -> int:
        """Rescale the chosen part to [0, 1), ready for the next choice, and return ``value``."""
        start, size, total = choice
        self._point = (self._point * total - start) / size
        return value
