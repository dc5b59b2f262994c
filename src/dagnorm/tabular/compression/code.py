"""A prefix code for `Ridges` whose directions are integers and whose other numbers are short.

Given the columns and the number of outputs, no network's bits are a prefix of another's, which is
all that the compression bound needs. The format must not depend on the data, and must not change,
since model files store these bits. In order, it holds:

1. the number of directions;
2. for each: the columns that it reads, the features within each, and their integer weights;
3. then its ReLUs, each as the place of its knot and its rise at each output;
4. the offsets.

A knot's *place* runs from 0 to 1 over the values that its direction can take, and a *rise* is the
slope times the length of that range.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.compression.arithmetic import (
    BitReader,
    Choice,
    geometric,
    length,
    natural,
    subset,
    uniform,
    write,
)
from dagnorm.tabular.compression.ridges import Ridges


@dataclass(frozen=True)
class Code:
    """The code for a table whose columns have these numbers of features (``sizes``).

    In a ``one_hot`` column, at most one feature of a row is 1 and the others are 0.

    The methods take *coded* ridges, whose knots are places and whose slopes are rises. To write
    ridges that hold only some of the features, list those as ``kept``. The bits are the same.
    """

    sizes: tuple[int, ...]
    one_hot: tuple[bool, ...]
    outputs: int
    kept: tuple[int, ...] | None = None

    @cached_property
    def _features(self) -> NDArray[np.intp]:
        return np.arange(sum(self.sizes)) if self.kept is None else np.array(self.kept)

    @cached_property
    def _starts(self) -> NDArray[np.intp]:
        return np.cumsum([0, *self.sizes[:-1]])

    @cached_property
    def columns(self) -> NDArray[np.intp]:
        """The column of each kept feature."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)[self._features]

    @cached_property
    def is_level(self) -> NDArray[np.bool_]:
        """Whether each kept feature is a level of a one-hot column."""
        return np.array(self.one_hot)[self.columns]

    def ranges(self, directions: Floats) -> tuple[Floats, Floats]:
        """Return the least value that each direction can take, and the length of its range."""
        # Numeric features lie in [−1, 1]. A one-hot column adds at most one of its weights.
        reach = np.abs(directions[:, ~self.is_level]).sum(axis=1)
        firsts = np.flatnonzero(np.diff(self.columns, prepend=-1))
        below, above = (
            reach + np.maximum.reduceat(side.clip(0) * self.is_level, firsts, axis=1).sum(axis=1)
            for side in (-directions, directions)
        )
        return -below, below + above

    def to_network(self, coded: Ridges) -> Ridges:
        """Return the network that coded ridges stand for."""
        low, span = (end[coded.owners] for end in self.ranges(coded.directions))
        return replace(coded, knots=low + coded.knots * span, slopes=coded.slopes / span[:, None])

    def length(self, coded: Ridges) -> float:
        """Return the length of the code in bits, before it is rounded up to a whole number."""
        return length(self._choices(coded))

    def encode(self, coded: Ridges) -> str:
        return write(self._choices(coded))

    def _choices(self, coded: Ridges) -> Iterator[Choice]:
        yield geometric(len(coded.directions))
        for unit, direction in enumerate(coded.directions):
            yield from self.direction_choices(direction)
            relus = np.flatnonzero(coded.owners == unit)
            yield natural(len(relus))
            for j in relus:
                yield from fraction_choices(coded.knots[j])
                yield from _vector_choices(coded.slopes[j], least=1)
        yield from _vector_choices(coded.offsets, least=0)

    def direction_choices(self, direction: Floats) -> Iterator[Choice]:
        features = np.flatnonzero(direction)
        by_column: dict[int, list[int]] = {}
        for feature, column in zip(
            self._features[features].tolist(), self.columns[features].tolist(), strict=True
        ):
            by_column.setdefault(column, []).append(feature - int(self._starts[column]))
        yield from (natural(len(by_column)), subset([*by_column], len(self.sizes)))
        for column, members in by_column.items():
            yield from _member_choices(members, self.sizes[column], least=1)
        for weight in direction[features].tolist():
            yield from (uniform(int(weight < 0), 2), natural(int(abs(weight))))

    def decode(self, bits: str) -> Ridges:
        """Read coded ridges, on all features, from the start of ``bits``."""
        reader = BitReader(bits)
        directions = np.zeros((reader.geometric(), sum(self.sizes)))
        owners, places, rises = [], [], []
        for unit, direction in enumerate(directions):
            features = [
                self._starts[column] + member
                for column in reader.subset(reader.natural(), len(self.sizes))
                for member in _read_members(reader, self.sizes[column], least=1)
            ]
            direction[features] = [_read_sign(reader) * reader.natural() for _ in features]
            for _ in range(reader.natural()):
                owners.append(unit)
                places.append(_read_fraction(reader))
                rises.append(_read_vector(reader, self.outputs, least=1))
        slopes = np.reshape(rises, (-1, self.outputs))
        offsets = _read_vector(reader, self.outputs, least=0)
        return Ridges(directions, np.array(owners, np.intp), np.array(places), slopes, offsets)


def _member_choices(members: Sequence[int], among: int, least: int) -> Iterator[Choice]:
    """A subset of ``range(among)`` with at least ``least`` members: its size, then which one."""
    yield from (uniform(len(members) - least, among + 1 - least), subset(members, among))


def _read_members(reader: BitReader, among: int, least: int) -> list[int]:
    return reader.subset(reader.uniform(among + 1 - least) + least, among)


def _vector_choices(values: Floats, least: int) -> Iterator[Choice]:
    """A vector with at least ``least`` nonzero entries: their positions, then their values."""
    members = np.flatnonzero(values).tolist()
    yield from _member_choices(members, len(values), least)
    for member in members:
        yield from number_choices(values[member])


def _read_vector(reader: BitReader, size: int, least: int) -> Floats:
    values = np.zeros(size)
    for member in _read_members(reader, size, least):
        sign, index = _read_sign(reader), reader.geometric()
        exponent = -(index + 1) // 2 if index % 2 else index // 2
        values[member] = sign * math.ldexp(1 + _read_fraction(reader), exponent)
    return values


def number_choices(value: float) -> Iterator[Choice]:
    """A float other than 0: its sign, its exponent among 0, −1, 1, −2, ..., and its mantissa."""
    half, above = math.frexp(abs(value))
    exponent = above - 1
    yield uniform(int(value < 0), 2)
    yield geometric(2 * exponent if exponent >= 0 else -2 * exponent - 1)
    yield from fraction_choices(2 * half - 1)


def fraction_choices(value: float) -> Iterator[Choice]:
    """A binary fraction in [0, 1): the number of its digits, and all but the last, which is 1."""
    top, bottom = float(value).as_integer_ratio()
    yield from (geometric(bottom.bit_length() - 1), uniform(top // 2, max(bottom // 2, 1)))


def _read_fraction(reader: BitReader) -> float:
    digits = reader.geometric()
    return (2 * reader.uniform(2 ** (digits - 1)) + 1) / 2**digits if digits else 0.0


def _read_sign(reader: BitReader) -> int:
    return 1 - 2 * reader.uniform(2)
