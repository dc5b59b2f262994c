"""Seeded damage to a file's bytes, for the property tests of the readers."""

import random
import warnings

from dagnorm import DagnormError


def damaged_copies(data, count):
    """Yield the bytes cut short, or with stretches overwritten, dropped or repeated."""
    pick = random.Random(0)
    for trial in range(count):
        copy = bytearray(data)
        for _ in range(pick.choice([1, 1, 2, 8])):
            at, size = pick.randrange(len(copy) + 1), pick.choice([1, 1, 2, 16])
            copy[at : at + size] = pick.choice(
                [pick.randbytes(size), b"", copy[at : at + size] * 3, *b'" , \n # - 9'.split(b" ")]
            )
        yield bytes(data[: pick.randrange(len(data))] if trial % 4 == 0 else copy)


def survivors(read, path, count=200):
    """Read damaged copies of a file. Return what was read; all else must be a DagnormError."""
    results = []
    for data in damaged_copies(path.read_bytes(), count):
        path.write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results.append(read(path))
        except DagnormError as error:
            assert len(str(error)) < 5000
    assert len(results) < count
    return results
