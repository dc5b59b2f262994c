"""The question that `verify` answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm.graph.edges import real_array

MOST_NUMBERS = 2**24  # in the boxes and unsafe sets of one property


@dataclass(frozen=True, eq=False)
class Property:
    """The claim that no input in a box gives unsafe outputs.

    Attributes:
        low: The lowest value of each input, in any form that `output_range` takes.
        high: The highest value of each input.
        unsafe: Pairs ``(A, b)``. The flat outputs y are unsafe if, for some pair, ``A @ y <= b``
            in every row. So ``[([[-1, 0]], [-3])]`` says that the first of two outputs must stay
            below 3.
    """

    low: ArrayLike
    high: ArrayLike
    unsafe: Sequence[tuple[ArrayLike, ArrayLike]]


def read_unsafe_sets(claim: Property, outputs: int) -> list[tuple[Floats, Floats]]:
    """Check a property's pairs, and return each as a matrix and a vector."""
    try:
        pairs = [(A, b) for A, b in claim.unsafe]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise DagnormError(
            "unsafe must be a list of one or more pairs (A, b), such as [([[1, -1]], [0])] for "
            "a first output that is at most the second."
        )
    sets = []
    for given_A, given_b in pairs:
        A, b = np.atleast_2d(real_array("A", given_A)), np.atleast_1d(real_array("b", given_b))
        if not len(A) or A.shape != (len(A), outputs) or b.shape != (len(A),):
            raise DagnormError(
                f"In unsafe, A has the shape {A.shape} and b the shape {b.shape}. A needs one "
                f"column for each of the {outputs:,} outputs, and b one entry for each row of A."
            )
        if not (np.isfinite(A).all() and np.isfinite(b).all()):
            raise DagnormError("In unsafe, A and b must be finite. Leave out a row with no limit.")
        sets.append((A, b))
    if len(sets) * max(A.size for A, _ in sets) > MOST_NUMBERS:
        raise DagnormError(
            f"unsafe holds more than {MOST_NUMBERS:,} numbers, with each set counted as large as "
            "the largest. Split it into several properties."
        )
    return sets
