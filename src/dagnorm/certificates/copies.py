"""Finding rows that are no new evidence: copies of each other, or of a model's training rows.

Independent draws from a discrete distribution are often equal, so equal rows alone prove nothing.
Each test here looks for more of them than chance explains, and needs only constant memory.
"""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.special import bdtrc

from dagnorm._common.arrays import Floats, Mask
from dagnorm.bounds.means import kl_low
from dagnorm.certificates.tallies import sum_by_key

Hashes = NDArray[np.uint64]
Counts = NDArray[np.int64]

NOT_NEW = (
    "Some of these rows trained the model, so they are no hold-out and certify nothing. Give "
    "only rows that it has not seen."
)
_TOLERATED_SHARE = 0.05  # Real tables hold a few records that were entered twice.
_FEWEST_ORIGINALS = 32  # Fewer distinct rows may be the levels of one category,
_FEWEST_CONTINUOUS = 12  # unless an input is continuous.
_STREAM_ROWS, _TABLE_ROWS, _SHARD_ROWS = 2**13, 2**16, 256  # the distinct rows that are examined
_MOST_COLUMNS = 64
_OPENING, _DIFFERENT = 16, 12
_HASH_BITS = 48
_SAVED_CHECKSUM_BITS = 16  # A longer checksum could be solved for the cells of a small table.
_NOISY_SHARE = 0.15  # of a noisy filter's bits are set, and twice that share of the training rows'
_NOISY_GAIN = 0.18  # at most: how much more often a training row finds its bit set than another
_FALSE_ALARM = 2e-4  # the probability that a noisy filter takes new rows for training rows


def find_copies(columns: Sequence[Floats], y: Floats) -> str | None:
    """Return why the rows of a table are not independent draws, or None if they may be."""
    finder, step = CopyFinder(_TABLE_ROWS), max(2**22 // max(len(columns), 1), 1)
    for rows in (slice(at, at + step) for at in range(0, len(y), step)):
        finder.add(np.column_stack([cells[rows] + 0.0 for cells in columns]), y[rows])
    return finder.doubt()


class CopyFinder:
    """Looks for copies among rows that arrive in batches.

    It keeps the ``limit`` distinct rows with the least hashes. They are a random sample of the
    distinct rows, and every occurrence of each is counted.
    """

    def __init__(self, limit: int = _STREAM_ROWS) -> None:
        self._limit, self._highest = limit, np.uint64(2**64 - 1)
        self._parts: list[tuple[Hashes, Counts, Hashes]] = []
        self._first = self._last = np.zeros(0, np.uint64)
        self._rows = self._kept = self._checksum = 0
        self._second_pass: int | None = None

    def add(self, inputs: NDArray[Any], labels: Floats) -> None:
        """Take a batch: numbers of shape (rows, columns), and a number for each label."""
        labels = np.ascontiguousarray(labels, np.float64)
        hashes = splitmix64(_linear_hash(inputs) + labels.view(np.uint64))
        self._look_for_second_pass(hashes)
        self._rows += len(hashes)
        self._checksum = (self._checksum + int(hashes.sum())) % 2**64
        if len(kept := np.flatnonzero(hashes <= self._highest)):
            cells = _cells(inputs.take(kept, axis=0), labels[kept])
            self._parts.append((hashes[kept], np.ones(len(kept), np.int64), cells))
            self._kept += len(kept)
        if self._kept > self._limit or len(self._parts) > 1000:
            self._sample()

    def doubt(self) -> str | None:
        """Return why the rows so far are not independent draws, or None if they may be."""
        _, counts, cells = self._sample()
        rate = float(self._highest) / 2**64
        if _holds_copies(cells, counts, rate):
            exact = f"{self._rows - len(counts):,} of the {self._rows:,}"
            many = exact if rate == 1 else f"About {1 - len(counts) / counts.sum():.0%} of the"
            return (
                f"{many} rows are copies of other rows, so they are not independent draws. Drop "
                "the copies."
            )
        if self._second_pass is not None:
            return (
                f"The rows start over after the first {self._second_pass:,}, so they are not "
                "independent draws. Pass each row once."
            )
        return None

    def summary(self) -> RowSummary:
        """Return the little that shards need in order to tell whether they share rows."""
        hashes, counts, _ = self._sample()
        least = np.argpartition(hashes, min(_SHARD_ROWS, len(hashes) - 1))[:_SHARD_ROWS]
        signs = (
            {hash(tuple(self._first.tolist())), self._checksum} if self._first_rows_vary() else ()
        )
        return RowSummary(self._rows, *sum_by_key(hashes[least], counts[least]), frozenset(signs))

    def _sample(self) -> tuple[Hashes, Counts, Hashes]:
        """Reduce what was kept to the sample: its hashes, its counts and its cells."""
        if self._kept:
            hashes, counts, cells = map(np.concatenate, zip(*self._parts, strict=True))
            ordered = np.sort(hashes)
            distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
            if len(distinct) > self._limit:
                self._highest = distinct[self._limit - 1]
            kept = np.flatnonzero(hashes <= self._highest)
            if len(distinct) < len(hashes):
                _, first, which = np.unique(hashes[kept], return_index=True, return_inverse=True)
                counts[kept[first]] = np.bincount(which, counts[kept])
                kept = kept[first]
            self._parts, self._kept = [(hashes[kept], counts[kept], cells.take(kept, axis=0))], 0
        return self._parts[0]

    def _first_rows_vary(self) -> bool:
        """Whether the first rows vary so much that they recur by chance less than once in 1e15."""
        return len(self._first) == _OPENING and len({*self._first.tolist()}) >= _DIFFERENT

    def _look_for_second_pass(self, hashes: Hashes) -> None:
        """Find where the first rows come again in the same order, perhaps across two batches."""
        recent, offset = np.append(self._last, hashes), self._rows - len(self._last)
        self._last = recent[1 - _OPENING :].copy()
        if len(self._first) < _OPENING:
            self._first = recent[:_OPENING].copy()
        starts = np.flatnonzero(recent[: 1 - _OPENING] == self._first[0])
        if len(starts) and self._second_pass is None and self._first_rows_vary():
            again = (sliding_window_view(recent, _OPENING)[starts] == self._first).all(axis=1)
            self._second_pass = next(filter(None, (offset + starts[again]).tolist()), None)


@dataclass(frozen=True, eq=False)
class RowSummary:
    """A shard's number of rows, the counts of its least hashes, and checksums of its rows."""

    n: int = 0
    hashes: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: NDArray[Any] = field(default_factory=lambda: np.zeros(0, np.uint8))
    checksums: frozenset[int] = frozenset()

    def __add__(self, other: RowSummary) -> RowSummary:
        both = np.append(self.hashes, other.hashes), np.append(self.counts, other.counts)
        hashes, counts = (values[:_SHARD_ROWS].copy() for values in sum_by_key(*both))
        return RowSummary(self.n + other.n, hashes, counts, self.checksums | other.checksums)

    def overlaps(self, other: RowSummary) -> bool:
        """Tell whether two shards share rows.

        Of two draws that are equal by chance, each falls in a shard in proportion to its size.
        Shared rows fall one in each.
        """
        both = self + other
        pairs = both.hashes[both.counts == 2]
        split = int((np.isin(pairs, self.hashes) & np.isin(pairs, other.hashes)).sum())
        shared = bool(self.checksums & other.checksums)
        if shared or not split:
            return shared
        least_rate = kl_low(split / len(pairs), math.log(1e6) / len(pairs))
        return least_rate > 2 * self.n * other.n / both.n**2


def times_copied(counts: NDArray[Any]) -> int:
    """Return the m > 1 that divides far too many counts of distinct rows, or else 1.

    Among independent draws a row's count is a multiple of m at most about half of the time,
    however discrete the rows are. By Hoeffding, chance passes this test once in a million. It
    needs 29 distinct rows.
    """
    enough = len(counts) / 2 + math.sqrt(7 * len(counts))
    if (counts > 1).sum() <= enough:
        return 1
    values, frequency = np.unique(counts[counts > 1], return_counts=True)
    candidates = int(values[frequency.argmax()]), int(np.gcd.reduce(counts)), 5, 3, 2
    return next((m for m in candidates if m > 1 and (counts % m == 0).sum() > enough), 1)


def _holds_copies(cells: Hashes, counts: Counts, rate: float) -> bool:
    """Tell whether too many rows are repeated where chance would not repeat them.

    ``rate`` is the share of the distinct rows that are here. A near copy is seen only that often,
    so each row that has one stands for ``1/rate`` such rows.
    """
    surplus, tolerated = counts - 1, _TOLERATED_SHARE * counts.sum()
    if surplus.sum() <= tolerated or len(counts) < _FEWEST_CONTINUOUS:
        return False
    if times_copied(counts) > 1:
        return True
    blank = (cells[:, 1:] == 0) | (cells[:, 1:] == np.float64("nan").view(np.uint64))
    surplus[blank.all(axis=1)] = 0  # Rows of zeros and gaps may well recur: a sensor at rest.
    near = _has_near_copy(cells, counts, rate)
    explained = surplus[near].sum()
    if explained >= 20 and explained / near.sum() > 1.5 * surplus.mean():
        tolerated *= 3  # Repeats gather where rows lie close together, as those of chance do.
    return bool(surplus.sum() - explained / rate > tolerated)


def _has_near_copy(cells: Hashes, counts: Counts, rate: float) -> Mask:
    """Mark the distinct rows that chance may well repeat. The label is the first column.

    Where rows are equal by chance, more still are near copies: equal but for the label and one
    discrete input. That input may be spread over the columns of a one-hot code.
    """
    labels, *inputs = cells.T
    every_row = np.ones(len(counts), bool)
    salted = zip(inputs, _multipliers(len(inputs)), strict=True)
    parts = [np.where(column, splitmix64(column + salt), np.uint64(0)) for column, salt in salted]
    whole: Any = np.sum(parts, axis=0, dtype=np.uint64)
    ties = rate * (counts.sum() - len(counts))
    if _is_continuous(labels, ties):
        # Equal inputs with different labels show noise in the label, which chance never repeats.
        repeated = whole[counts > 1]
        if len(repeated) - len(np.unique(repeated)) >= 4:
            return ~every_row
    else:
        # If most rows of the rarer labels share their inputs, the inputs name a town or a product.
        values, frequency = np.unique(labels, return_counts=True)
        rarer = labels != values[frequency.argmax()]
        if _recurs(whole)[rarer].sum() >= max(rate * rarer.sum() / 2, 1):
            return every_row
    discrete = [
        part for part, it in zip(parts, inputs, strict=True) if not _is_continuous(it, ties)
    ]
    all_discrete = len(discrete) == len(inputs)
    if all_discrete and math.prod(len(np.unique(it)) for it in inputs) < 100 * len(counts) / rate:
        return every_row  # The inputs lie on a small grid.
    # Near copies have the same hash once one input of each is set to zero.
    rows = [np.arange(len(counts)), *map(np.flatnonzero, discrete)]
    keys = np.concatenate([whole, *((whole - part)[part != 0] for part in discrete)])
    near = np.bincount(np.concatenate(rows), _recurs(keys)) > 0
    fewest = _FEWEST_ORIGINALS if all_discrete else _FEWEST_CONTINUOUS
    return near if (~near).sum() >= fewest else every_row


def _recurs(keys: Hashes) -> Mask:
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[which] > 1


def _is_continuous(column: Hashes, ties: float) -> bool:
    """Whether a column of the distinct rows is too fine for chance to give so many ``ties``.

    Nearly every row must have a value of its own. Where chance gives ties, it also gives values
    that different rows share, and neighbours on the grid that the values were rounded to.
    """
    values = column.view(np.float64)
    values = values[np.abs(values) < 1e38]
    gaps = np.diff(np.unique(values.astype(np.float32)).astype(np.float64))
    if len(values) < 8 or (shared := len(values) - len(gaps) - 1) > 0.1 * len(values):
        return False
    neighbours = np.count_nonzero(gaps < 1.5 * gaps.min())
    return bool(np.median(gaps) > 3.5 * gaps.min() and ties > 3 * (neighbours + shared))


def _cells(inputs: NDArray[Any], labels: Floats) -> Hashes:
    """Return the bits of each row's label and inputs. A wide row is hashed into fewer columns."""
    if inputs.shape[1] > _MOST_COLUMNS:
        folded = [_linear_hash(inputs[:, j::_MOST_COLUMNS]) for j in range(_MOST_COLUMNS)]
        inputs = (np.column_stack(folded) >> np.uint64(11)).astype(np.float64)
    return np.column_stack([np.asarray(labels, np.float64), inputs]).view(np.uint64)


def _linear_hash(inputs: NDArray[Any]) -> Hashes:
    """Hash every byte of each row, by one product in wrapping integers."""
    words = np.ascontiguousarray(inputs).view(f"u{min(inputs.itemsize, 4)}")
    return words @ _multipliers(words.shape[1])


@cache
def _multipliers(count: int) -> Hashes:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def splitmix64(state: Hashes) -> Hashes:
    """Scramble 64 bits. Model files rely on this exactly as it is."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state


@dataclass(frozen=True)
class KnownRows:
    """What a model remembers of its training rows. Labels are numbers, or class indices.

    Attributes:
        bits: A Bloom filter of the rows that were drawn only once.
        probes: How many of its bits stand for each row.
        chance: A generous estimate of the probability that a new row equals one of those.
        tables: Checksums of whole tables in any order, which also serve where all rows repeat.
        as_float32: Whether cells are rounded before they are hashed.
        with_labels: Whether a row's label is part of its hash. Where the inputs alone tell the rows
            apart it is not, so that a row is known even with its label rounded or transformed.
        noisy: Whether the bits are random, and only somewhat more often set for a training row.
            Then hundreds of rows can be recognised together, but no single one.
        noisy_bits: Such bits with one probe, kept beside the exact ones for the model file.
    """

    bits: bytes
    probes: int
    chance: float
    tables: tuple[int, ...]
    as_float32: bool
    with_labels: bool = True
    noisy: bool = False
    noisy_bits: bytes = b""

    @classmethod
    def fit(cls, columns: Sequence[Floats], y: Floats, held: Mask | None = None) -> KnownRows:
        """Remember a table. Rows that are ``held`` out count as known only with all the others."""
        table = _row_hashes(columns, np.float32)
        if with_labels := len(np.unique(table)) < (1 - _TOLERATED_SHARE) * len(y):
            table = _row_hashes([*columns, y], np.float32)
        rows = np.arange(len(y)) if held is None else np.flatnonzero(~held)
        distinct, counts = np.unique(table[rows], return_counts=True)
        if counts.max() > 1 and find_copies([cells[rows] for cells in columns], y[rows]):
            times = times_copied(counts)  # Count the draws, and not their copies.
            counts = np.maximum(counts // times, 1) if times > 1 else np.ones_like(counts)
        # Good and Turing: the rows drawn once have a probability of about 2 · twice/n in all.
        twice = int((counts == 2).sum())
        chance = 2 * (twice + 3 * math.sqrt(twice) + 4) / int(counts.sum())
        tables = [int(hashes.sum()) % 2**_HASH_BITS for hashes in (table[rows], table)]
        once = distinct[counts == 1]
        bits = _bloom_filter(once, 1, 8 * max(len(once), 16))
        secret = table[rows].tobytes() + table.tobytes() + y.tobytes()
        noisy_bits = _randomised(bits, _NOISY_SHARE, _NOISY_SHARE, secret)
        return replace(cls.of(once, chance, tables), with_labels=with_labels, noisy_bits=noisy_bits)

    @classmethod
    def of(
        cls, hashes: Any, chance: float, tables: Sequence[int], as_float32: bool = True
    ) -> KnownRows:
        """Store hashes in 2 to 64 kilobytes, or in two bits each if that is more."""
        hashes = np.asarray(hashes, np.uint64).ravel()
        size = 8 * max(min(2 * len(hashes), 2**16), len(hashes) // 4, 2**11)
        probes = min(round(math.log(2) * size / max(len(hashes), 1)), 16)
        bits = _bloom_filter(hashes, probes, size)
        return cls(np.packbits(bits).tobytes(), probes, chance, tuple(tables), as_float32)

    def with_noise(self) -> KnownRows:
        """Return what a file may hold. Exact bits would confirm a guess at a row's secret cell."""
        if self.noisy:
            return self
        tables = tuple(map(_short_checksum, self.tables))
        if self.noisy_bits:
            return replace(self, bits=self.noisy_bits, probes=1, tables=tables, noisy=True)
        # The filter came from an older file. All its probes together may tell as little as one.
        exact = np.unpackbits(np.frombuffer(self.bits, np.uint8)).astype(bool)
        bits = _randomised(exact, 0.5, 0.14 / math.sqrt(self.probes), secret=self.bits)
        return replace(self, bits=bits, tables=tables, noisy=True)

    def among(self, columns: Sequence[Floats], y: Floats) -> bool:
        """Tell whether training rows are among these rows."""
        search = KnownRowSearch(self)
        search.add(columns, y)
        return search.found()

    def to_json(self) -> dict[str, Any]:
        document = vars(self) | {"bits": base64.b64encode(self.bits).decode()}
        del document["noisy_bits"]
        return document

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> KnownRows:
        stored = cls(**document)
        bits, tables = base64.b64decode(stored.bits, validate=True), tuple(map(int, stored.tables))
        if not (bits and stored.probes in range(1, 17) and stored.chance >= 0):
            raise ValueError("the memory of the training rows is not a Bloom filter")
        return replace(stored, bits=bits, tables=tables)


class KnownRowSearch:
    """Looks for a model's training rows among rows that arrive in batches."""

    def __init__(self, known: KnownRows) -> None:
        self._known, self._bits = known, np.unpackbits(np.frombuffer(known.bits, np.uint8))
        self._hits: dict[int, int] = {}  # for each distinct row, how many of its bits are set
        self._rows = self._checksum = 0
        self._found = False

    def add(self, columns: Sequence[Floats], y: Floats) -> None:
        if self._rows > 2**18:  # A long stream is judged in parts, to keep memory constant.
            self._found, self._hits, self._rows = self._found or self._too_many(), {}, 0
        columns = [*columns, y] if self._known.with_labels else columns
        hashes = _row_hashes(columns, np.float32 if self._known.as_float32 else np.float64)
        probed = _positions(hashes, self._known.probes, len(self._bits))
        hits = np.sum([self._bits[at] for at in probed], axis=0)
        self._hits.update(zip(hashes.tolist(), hits.tolist(), strict=True))
        self._rows += len(hashes)
        self._checksum = (self._checksum + int(hashes.sum())) % 2**_HASH_BITS

    def found(self) -> bool:
        """Tell whether these rows are the whole table, or hold too many known rows for chance."""
        checksum = _short_checksum(self._checksum) if self._known.noisy else self._checksum
        return self._found or checksum in self._known.tables or self._too_many()

    def _too_many(self) -> bool:
        known, hits = self._known, list(self._hits.values())
        share = float(self._bits.mean())
        if known.noisy and hits:
            equal_by_chance = min(known.chance * self._rows / len(hits), 1)
            rate = min(share + equal_by_chance * _NOISY_GAIN / math.sqrt(known.probes), 1)
            return bool(bdtrc(sum(hits) - 1, known.probes * len(hits), rate) < _FALSE_ALARM)
        chance = min(known.chance + share**known.probes, 1)
        expected = chance * self._rows
        return hits.count(known.probes) > expected + 4 * math.sqrt(expected * (1 - chance)) + 3


def _bloom_filter(hashes: Hashes, probes: int, size: int) -> Mask:
    bits = np.zeros(size, bool)
    for positions in _positions(hashes, probes, size):
        bits[positions] = True
    return bits


def _randomised(bits: Mask, share: float, gain: float, secret: bytes) -> bytes:
    """Draw new bits: ``share`` of all are set, and ``share + gain`` of those that were set.

    The draw is seeded by a ``secret`` that is not stored. So it cannot be undone, and saving a
    model twice gives the same bits and not a second clue.
    """
    rng = np.random.default_rng(int.from_bytes(hashlib.sha256(secret).digest()))
    unset_rate = share - gain * bits.sum() / max((~bits).sum(), 1)
    return np.packbits(rng.random(len(bits)) < np.where(bits, share + gain, unset_rate)).tobytes()


def _short_checksum(checksum: int) -> int:
    return int(splitmix64(np.array([checksum], np.uint64))[0]) % 2**_SAVED_CHECKSUM_BITS


def _positions(hashes: Hashes, probes: int, size: int) -> Iterator[Hashes]:
    """Yield, for each probe, the bit of a Bloom filter that stands for each hash."""
    for _ in range(probes):
        hashes = splitmix64(hashes)
        yield hashes % np.uint64(size)


def _row_hashes(columns: Sequence[Floats], precision: Any) -> Hashes:
    state = np.zeros(len(columns[0]), np.uint64)
    with np.errstate(over="ignore"):
        for cells in columns:
            values = np.asarray(cells, precision).astype(np.float64) + 0.0
            state = splitmix64(state + np.where(np.isnan(values), np.inf, values).view(np.uint64))
    return state >> np.uint64(64 - _HASH_BITS)
