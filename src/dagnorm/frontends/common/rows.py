"""Checking that a model treats each row of a batch on its own.

A `Network` describes what a model does to one row. That is true of a batch only if the model
neither mixes the rows nor computes with their number. Both front ends test it here.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.network.dag import Dag, as_real
from dagnorm.network.ops import Concatenate, Maximum, Node, Softmax, Stencil

_MOST_ROWS = 5000
_AFFORDABLE = 2**22  # values that are computed to try a large batch
_AMPLIFIED = 4096  # the other rows are this much larger, so that even a small leak shows


def large_batch(entries_per_row: int, budget: int) -> int:
    """Return as many rows as fit in a budget of tensor entries, and at least two."""
    return max(2, min(_MOST_ROWS, budget // entries_per_row))


def affordable_batch(dag: Dag) -> int:
    """Return the largest batch that it takes no noticeable time to compute."""
    return large_batch(sum(node.size for node in dag.nodes), _AFFORDABLE)


def works_along_rows(node: Node) -> bool:
    """Whether an op works along the first axis, which has one row in the DAG."""
    if isinstance(node.op, Maximum):
        return 0 in node.op.taps
    return isinstance(node.op, Stencil | Concatenate | Softmax) and node.op.axis == 0


def check_rows(
    run: Callable[[list[Tensor]], Sequence[Tensor] | None],
    row: Sequence[Tensor],
    alone: Sequence[Tensor],
    other: Sequence[Tensor],
    sizes: Iterable[int],
    *,
    tolerance: float,
    suspects: Sequence[Node],
    remedy: str = "Work on the other axes only.",
) -> None:
    """Refuse a model unless ``row`` gives the outputs ``alone`` in batches of these sizes too.

    The rest of each batch is made from ``other``. ``run`` returns the outputs for a batch, or None
    if the model cannot take that many rows. ``suspects`` are the nodes that may mix rows.
    """
    other = [_AMPLIFIED * x if x.is_floating_point() else x for x in other]
    smallest, *larger = sorted(set(sizes))
    trials = [(size, size - 1) for size in (smallest, *larger)] + [(smallest, 0)] * bool(suspects)
    for size, index in trials:
        batch = [x.repeat_interleave(size, 0) for x in other]
        for rows, own in zip(batch, row, strict=True):
            rows[index] = own[0]
        if (together := run(batch)) is None:
            continue
        pairs = zip(together, alone, strict=False)
        if len(together) != len(alone) or not all(
            _holds(*p, size, index, tolerance) for p in pairs
        ):
            places = ", ".join(list(dict.fromkeys(node.place for node in suspects))[:5])
            raise UnsupportedModelError(
                "The model mixes the rows of a batch, or reads how many there are, so one row has "
                f"no path norm: among {size:,} rows it gives another result than alone. Look at "
                f"{places or 'its reshapes and its uses of the batch size'}. {remedy}"
            )


def _holds(together: Tensor, alone: Tensor, size: int, index: int, tolerance: float) -> bool:
    """Whether a batch's output holds one row's, on whichever axis the rows have ended up."""
    if together.numel() == size * alone.numel():
        outers = {math.prod(together.shape[:axis]) for axis in range(together.ndim)}
        parts = [together.reshape(n, size, -1)[:, index] for n in outers if alone.numel() % n == 0]
    else:  # only an output that ignores the input may lack a batch axis
        parts = [together] * (together.numel() == alone.numel())
    wanted, *found = (as_real(y).flatten().nan_to_num(0, 0, 0) for y in (alone, *parts))
    slack = max(tolerance * float(wanted.abs().max()), torch.finfo(wanted.dtype).tiny)
    return any(float((part - wanted).abs().max()) <= slack for part in found)
