"""Choosing the rows to hold out."""

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Mask
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument

FEWEST_TRAINING_ROWS = 10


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
    if groups is not None:  # Draw groups whatever their size, so that they are a fair sample.
        count = int(groups.max()) + 1
        held_groups = min(max(round(share * count), 1), count - 1)
        held = rng.permutation(count)[groups] < held_groups
    elif order is not None:  # Take the last places whose rows come nearest to the wanted number.
        rows_from_the_end = np.cumsum(np.bincount(order)[:0:-1])
        held = order >= order.max() - np.abs(rows_from_the_end - wanted).argmin()
    else:
        held = rng.permutation(n) < wanted
    if n - held.sum() < FEWEST_TRAINING_ROWS:
        raise DagnormError(
            f"Training needs {FEWEST_TRAINING_ROWS} rows, and the table has {n:,} with a target, "
            f"of which the hold-out takes {held.sum():,}. Add rows or lower {argument('holdout')}."
        )
    return held
