"""Checking that a PyTorch model gives a row the same result in a batch of any size.

A model that calls only functions known to work row by row needs no test. Any other is run on real
batches, and the results are compared.
"""

from collections.abc import Sequence

from torch import Tensor

from dagnorm._common.errors import DagnormError
from dagnorm.frontends.common import refusal, rows
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.state import Sandbox
from dagnorm.frontends.torch.watcher import Watcher
from dagnorm.network.dag import Dag

_ROW_BY_ROW = frozenset(
    [
        *("dim", "linear", "batch_norm", "dropout", "contiguous", "cat", "mean"),
        *("relu", "relu_", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "mish"),
        *("hardswish", "hardsigmoid", "sigmoid", "tanh"),
        *(f"{name}{n}d" for name in ("conv", "conv_transpose", "dropout") for n in "123"),
        *(f"{name}_pool{n}d" for name in ("max", "avg", "adaptive_avg") for n in "123"),
    ]
)
_MAX_TENSOR_ENTRIES = 2**28  # 1 GiB in float32
# Nothing is proved about an opened model, so its check gets a smaller budget, for all its tensors.
_MAX_OPENED_ENTRIES = 2**26


def is_row_by_row(function: str, args: Sequence[object]) -> bool:
    """Whether a torch function is sure to keep the batch on the first axis, and not read its size.

    One that works along that axis, such as ``mean(0)``, is found later among the nodes.
    """
    if function in ("add", "add_", "mul", "mul_", "sub"):
        # Broadcasting between different ranks could move the rows to another axis.
        return len({arg.ndim for arg in args if isinstance(arg, Tensor)}) == 1
    if function == "flatten":
        return args[1:] in ((1,), (1, -1))
    return function in _ROW_BY_ROW


def check_batch_sizes(
    signature: Signature,
    sandbox: Sandbox,
    dag: Dag,
    *,
    row_by_row: bool,
    row: Sequence[Tensor],
    row_outputs: Sequence[Tensor] | None,
    other_row: Sequence[Tensor],
    tolerance: float,
) -> None:
    """Refuse a model whose result for ``row`` depends on the batch around it.

    ``row_by_row`` says that the model called only functions that pass `is_row_by_row`.
    ``row_outputs`` are the outputs for that row alone, if they are known already.
    """
    nodes = dag.whole.nodes
    if any(getattr(n.op, "reason", "").startswith(refusal.BATCH_STATISTICS) for n in nodes):
        return  # it is known to mix the rows, and was opened at that op
    suspects = list(filter(rows.works_along_rows, nodes))
    if row_by_row and not suspects:
        return

    def run(batch: Sequence[Tensor]) -> list[Tensor] | None:
        try:
            return Watcher(sandbox).outputs(signature, batch)
        except DagnormError:  # the model takes no batch of this size
            return None

    if dag.opened:
        max_rows = _MAX_OPENED_ENTRIES // sum(node.size for node in nodes)
    else:
        max_rows = _MAX_TENSOR_ENTRIES // max(node.size for node in nodes)
    example_rows = max(2, min(signature.rows, max_rows))
    sizes = 2, rows.affordable_batch(dag.whole), example_rows
    alone = row_outputs or Watcher(sandbox).outputs(signature, row)
    rows.check_rows(run, row, alone, other_row, sizes, tolerance=tolerance, suspects=suspects)
