"""Checking that a model treats each row of a batch on its own.

A `Network` describes what a model does to one row. That is true of a batch only if the model
neither mixes the rows nor computes with their number.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.network.dag import Dag, as_real
from dagnorm.network.ops import Concatenate, Maximum, Node, Softmax, Stencil

_MAX_ROWS = 5000
_AFFORDABLE_ENTRIES = 2**22  # over all the tensors that a large batch computes
_AMPLIFICATION = 4096  # the other rows are this much larger, so that even a small leak shows
_SUSPECTS_SHOWN = 5


def affordable_batch(dag: Dag) -> int:
    """Return the largest batch that it takes no noticeable time to compute, and at least 2."""
    entries_per_row = sum(node.size for node in dag.nodes)
    return max(2, min(_MAX_ROWS, _AFFORDABLE_ENTRIES // entries_per_row))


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
    other = [_AMPLIFICATION * x if x.is_floating_point() else x for x in other]
    sizes = sorted(set(sizes))
    trials = [(size, size - 1) for size in sizes]  # a batch size, and the row's place in the batch
    if suspects:  # an op along the rows may leave the last one alone, and change the first
        trials.append((sizes[0], 0))
    for size, index in trials:
        batch = [x.repeat_interleave(size, 0) for x in other]
        for rows, own in zip(batch, row, strict=True):
            rows[index] = own[0]
        together = run(batch)
        if together is None:
            continue
        agrees = len(together) == len(alone) and all(
            _contains_row(ours, wanted, size, index, tolerance)
            for ours, wanted in zip(together, alone, strict=True)
        )
        if not agrees:
            places = list(dict.fromkeys(node.place for node in suspects))[:_SUSPECTS_SHOWN]
            where = ", ".join(places) or "its reshapes and its uses of the batch size"
            raise UnsupportedModelError(
                "The model mixes the rows of a batch, or reads how many there are, so one row has "
                f"no path norm: among {size:,} rows it gives another result than alone. Look at "
                f"{where}. {remedy}"
            )


def _contains_row(together: Tensor, alone: Tensor, size: int, index: int, tolerance: float) -> bool:
    """Whether a batch's output holds one row's, on whichever axis the rows have ended up."""
    candidates = []
    if together.numel() == size * alone.numel():
        for entries_ahead in {math.prod(together.shape[:axis]) for axis in range(together.ndim)}:
            if alone.numel() % entries_ahead == 0:
                candidates.append(together.reshape(entries_ahead, size, -1)[:, index])
    elif together.numel() == alone.numel():  # an output that ignores the input has no batch axis
        candidates.append(together)
    wanted = _finite_entries(alone)
    slack = max(tolerance * float(wanted.abs().max()), torch.finfo(wanted.dtype).tiny)
    return any(float((_finite_entries(y) - wanted).abs().max()) <= slack for y in candidates)


def _finite_entries(y: Tensor) -> Tensor:
    """Flatten a tensor, with 0 in place of each NaN or infinity."""
    return as_real(y).flatten().nan_to_num(0, 0, 0)
