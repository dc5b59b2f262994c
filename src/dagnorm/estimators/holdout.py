"""Choosing the rows to hold out, and looking for copies that would void their certificate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm.arrays import Floats, Mask
from dagnorm.certificates.copies import times_copied
from dagnorm.errors import DagnormError
from dagnorm.estimators.seen import mixed
from dagnorm.wording import argument

FEWEST_TRAINING_ROWS = 10
_TOLERATED_SHARE = 0.05  # of the rows: real tables hold a few records that were entered twice
_FEWEST_ORIGINALS = 32  # fewer distinct rows than this may be the levels of one category


def held_rows(
    n: int,
    share: float,
    seed: int,
    groups: NDArray[np.intp] | None = None,
    order: NDArray[np.intp] | None = None,
) -> Mask:
    """Mark ``share`` of the rows at random, or of the ``groups``, or the last rows in ``order``.

    Groups and places in the order are numbered from 0. Rows with one number stay on one side.
    """
    if not share:
        return np.zeros(n, bool)
    if groups is not None and order is not None:
        raise DagnormError("Rows are held out by group or by order, not by both. Give one.")
    for name, codes in ("groups", groups), ("order", order):
        if codes is not None and not codes.any():
            raise DagnormError(
                f"{argument(name)} has only one value, so no rows can be held out. Give another."
            )
    wanted, rng = max(round(share * n), 2), np.random.default_rng(seed)
    if groups is not None:  # their sizes have no say, so that the held groups are a fair sample
        count = int(groups.max()) + 1
        held = rng.permutation(count)[groups] < min(max(round(share * count), 1), count - 1)
    elif order is not None:
        taken = np.cumsum(np.bincount(order)[:0:-1])
        held = order >= order.max() - np.abs(taken - wanted).argmin()
    else:
        held = rng.permutation(n) < wanted
    if n - held.sum() < FEWEST_TRAINING_ROWS:
        raise DagnormError(
            f"Training needs {FEWEST_TRAINING_ROWS} rows, and the table has {n:,} with a target, "
            f"of which the hold-out takes {held.sum():,}. Add rows or lower {argument('holdout')}."
        )
    return held


@dataclass(frozen=True)
class Copies:
    """Copied rows: what to tell the user, and why the certificate is then only indicative."""

    notice: str
    reason: str = "The table holds copies of rows, so its rows are not independent draws."


def find_copies(values: Sequence[Floats], y: Floats, held: Mask | None = None) -> Copies | None:
    """Look for more equal rows than discrete data explains, in the whole table and across a split.

    Two signs count: nearly every row occurs a multiple of m times, or many rows have exact copies
    and no near ones.
    """
    inputs = np.zeros(len(y), np.uint64)
    for j, cells in enumerate(values):
        inputs += _column_hashes(j, cells)
    _, first, which, counts = np.unique(
        mixed(inputs, np.asarray(y, np.float64)),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    surplus = counts - 1
    leaked = np.zeros_like(counts)  # of each distinct row: the held rows that training also has
    if held is not None:
        aside = np.bincount(which[held], minlength=len(counts))
        leaked = np.where(aside < counts, aside, 0)
    held_count = 0 if held is None else int(held.sum())

    def material(rows: Any) -> bool:
        return bool(
            surplus[rows].sum() > _TOLERATED_SHARE * len(y)
            or leaked[rows].sum() > 2 * _TOLERATED_SHARE * held_count
        )

    if not material(slice(None)):
        return None
    if times_copied(counts) == 1:
        lone = _without_near_copies([cells[first] for cells in values], inputs[first])
        if lone.sum() < _FEWEST_ORIGINALS or not material(lone):
            return None
    across = f", and {leaked.sum():,} of the {held_count:,} held-out rows are also training rows"
    return Copies(
        f"{surplus.sum():,} of the {len(y):,} rows are copies of other rows"
        f"{across * bool(leaked.any())}. Scores may be too good, and nothing is certified. Drop "
        "the copies."
    )


def _column_hashes(position: int, cells: Floats) -> NDArray[np.uint64]:
    salt = mixed(np.zeros(1, np.uint64), np.array([float(position)]))
    return mixed(salt, np.asarray(cells, np.float64))


def _without_near_copies(values: Sequence[Floats], inputs: NDArray[np.uint64]) -> Mask:
    """Mark the distinct rows that differ from each other one in two inputs or more.

    Where rows are equal by chance, more still are equal but for the label and one input.
    """
    lone = np.ones(len(inputs), bool)
    for j, cells in enumerate(values):
        lone &= ~pd.Index(inputs - _column_hashes(j, cells)).duplicated(keep=False)
    return lone
