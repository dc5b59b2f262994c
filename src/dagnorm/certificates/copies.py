"""Recognising a model's training rows among new ones, by a Bloom filter of their hashes."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import bdtrc

from dagnorm._common.arrays import Floats, Mask
from dagnorm.certificates.copy_detector import (
    TOLERATED_SHARE,
    Hashes,
    find_copies,
    splitmix64,
    times_copied,
)

_HASH_BITS = 48
_SAVED_CHECKSUM_BITS = 16  # A longer checksum could be solved for the cells of a small table.
_NOISY_SHARE = 0.15  # of a noisy filter's bits are set, and twice that share of the training rows'
_NOISY_GAIN = 0.18  # at most: how much more often a training row finds its bit set than another
_OLD_FILTER_GAIN = 0.14  # the same gain, for the filter of an older file
_FALSE_ALARM = 2e-4  # the probability that a noisy filter takes new rows for training rows
_FEWEST_BYTES, _USUAL_MOST_BYTES, _MOST_PROBES = 2**11, 2**16, 16  # of an exact filter
_PART_ROWS = 2**18  # A longer stream is judged in parts, to keep memory constant.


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
        with_labels = len(np.unique(table)) < (1 - TOLERATED_SHARE) * len(y)
        if with_labels:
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
        noisy_bits = _add_noise(bits, _NOISY_SHARE, _NOISY_SHARE, secret)
        return replace(cls.of(once, chance, tables), with_labels=with_labels, noisy_bits=noisy_bits)

    @classmethod
    def of(
        cls, hashes: Any, chance: float, tables: Sequence[int], as_float32: bool = True
    ) -> KnownRows:
        """Store hashes in 2 to 64 kilobytes, or in two bits each if that is more."""
        hashes = np.asarray(hashes, np.uint64).ravel()
        size = 8 * max(min(2 * len(hashes), _USUAL_MOST_BYTES), len(hashes) // 4, _FEWEST_BYTES)
        probes = min(round(math.log(2) * size / max(len(hashes), 1)), _MOST_PROBES)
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
        bits = _add_noise(exact, 0.5, _OLD_FILTER_GAIN / math.sqrt(self.probes), secret=self.bits)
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
        if not (bits and stored.probes in range(1, _MOST_PROBES + 1) and stored.chance >= 0):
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
        if self._rows > _PART_ROWS:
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
        # Allow four standard deviations above the false matches that chance gives, and three more.
        return hits.count(known.probes) > expected + 4 * math.sqrt(expected * (1 - chance)) + 3


def _bloom_filter(hashes: Hashes, probes: int, size: int) -> Mask:
    bits = np.zeros(size, bool)
    for positions in _positions(hashes, probes, size):
        bits[positions] = True
    return bits


def _add_noise(bits: Mask, share: float, gain: float, secret: bytes) -> bytes:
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


def _row_hashes(columns: Sequence[Floats], precision: type[np.floating[Any]]) -> Hashes:
    state = np.zeros(len(columns[0]), np.uint64)
    with np.errstate(over="ignore"):
        for cells in columns:
            values = np.asarray(cells, precision).astype(np.float64) + 0.0
            state = splitmix64(state + np.where(np.isnan(values), np.inf, values).view(np.uint64))
    return state >> np.uint64(64 - _HASH_BITS)
