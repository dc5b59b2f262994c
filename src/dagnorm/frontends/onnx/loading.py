"""The steps from a file to a checked DAG of one row."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm._common.wording import argument
from dagnorm.frontends.common.opening import measured_part
from dagnorm.frontends.common.rows import affordable_batch, check_rows, works_along_rows
from dagnorm.frontends.onnx.file import File
from dagnorm.frontends.onnx.fixed_batch import OneRow
from dagnorm.frontends.onnx.interface import (
    OPEN,
    FileInput,
    read_inputs,
    read_outputs,
    refuse_empty_batch,
)
from dagnorm.frontends.onnx.module import OnnxModule, Rewrite
from dagnorm.frontends.onnx.operators.scikit_learn import drop_idle_normalizers
from dagnorm.frontends.onnx.tracing import TracedModule
from dagnorm.io.disk import PathLike
from dagnorm.network.collector import collector_paused
from dagnorm.network.constants import not_finite, without_autocast
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Node, Permute, Refused

MAX_ROWS = 2**16  # in a batch of fixed size

_TOLERANCE_POWER = 0.45  # results may differ by eps**0.45, so about half the digits must agree


def load(path: PathLike, input_shape: object, output: int | str | None, *, opens: bool) -> Dag:
    file = File(path)
    with (
        file.reading("it"),
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
        collector_paused(),
    ):
        drop_idle_normalizers(file.graph)
        inputs = read_inputs(file, input_shape, opens=opens)
        outputs = read_outputs(file, output)
        try:
            if all(entry.rows in (None, OPEN, 1) for entry in inputs):
                dag = _trace_one_row(file, inputs, outputs, opens)
            else:
                dag = _trace_fixed_batch(file, inputs, outputs, opens)
        except DagnormError as error:
            # Some exporters write 0 for an open batch size, so that reading was tried first.
            if input_shape is None and not isinstance(error, UnsupportedModelError):
                refuse_empty_batch(file)
            raise
        _check_finite(dag)
    dag = measured_part(dag)
    for constant in *dag.program, *dag.whole.program:
        constant.example = None
    return dag


def _trace_one_row(file: File, inputs: list[FileInput], outputs: list[str], opens: bool) -> Dag:
    """Trace a file whose batch has one row, or any number."""
    module = TracedModule(file, inputs, outputs)
    dag = module.trace(1, opens=opens)
    if any(entry.rows == OPEN for entry in inputs):
        sizes = [2]
        size_may_matter = module.computes_with_sizes or any(map(_reaches_across_rows, dag.nodes))
        if size_may_matter and not dag.opened:  # opened ops may run on NumPy, which is slow
            sizes.append(affordable_batch(dag))
        _check_rows(module, dag, sizes, "Work on the other axes only.")
    return dag


def _trace_fixed_batch(file: File, inputs: list[FileInput], outputs: list[str], opens: bool) -> Dag:
    """Trace the file's own batch to learn the shapes that its exporter fixed, and then one row."""
    sizes = {entry.rows for entry in inputs if entry.rows}
    rows = max(sizes)
    whole_batch = TracedModule(file, inputs, outputs)
    whole_batch.trace(rows, opens=opens)

    without_batch = f"if it has no batch axis, give the whole shape as {argument('input_shape')}."
    if len(sizes) > 1 or rows > MAX_ROWS:
        raise UnsupportedModelError(
            f"The inputs' first axes, of sizes {sorted(sizes)}, cannot be one batch. "
            f"Export the model with a batch of 1 and its weights inside; or, {without_batch}"
        )
    remedy = (
        f"The file's first axis, of size {rows}, was taken for the batch. Export it with a batch "
        f"of 1 or a dynamic one; or, {without_batch}"
    )
    module = TracedModule(file, inputs, outputs, OneRow(whole_batch.shapes, rows))
    try:
        dag = module.trace(1, opens=opens)
    except DagnormError:
        raise UnsupportedModelError(
            "The model cannot be read for one row: it mixes the rows of a batch, or their number "
            f"is written into its constants. {remedy}"
        ) from None
    _check_rows(module, dag, [rows], remedy)
    return dag


def _check_rows(traced: TracedModule, dag: Dag, sizes: Sequence[int], remedy: str) -> None:
    """Refuse a file unless a row gives in batches of these sizes what it gives alone."""
    suspects = [node for node in dag.whole.nodes if _may_mix_rows(node, opened=bool(dag.opened))]
    if not (suspects or traced.computes_with_sizes):
        return
    inputs = traced.inputs
    generator = torch.Generator().manual_seed(0)
    row = [_random_row(entry, generator) for entry in inputs]
    other = [_random_row(entry, generator) for entry in inputs]

    def run(batches: Sequence[Tensor], rewrite: Rewrite | None = None) -> list[Tensor]:
        results = OnnxModule(traced.file, inputs, traced.outputs, rewrite)(*batches)
        return [y for tensors in results.values() for y in tensors if y.numel()]

    def run_batch(batches: list[Tensor]) -> list[Tensor] | None:
        # An input that has one row in any batch is shared by all the rows.
        given = zip(inputs, batches, row, strict=True)
        fed = [own if entry.rows in (None, 1) else batch for entry, batch, own in given]
        try:
            return run(fed)
        except DagnormError as error:
            if isinstance(error, UnsupportedModelError) and dag.opened:
                raise
            return None  # it takes no batch of this size, so there is nothing to mix

    alone = run(row, traced.rewrite)
    tolerance = torch.finfo(dag.dtype).eps ** _TOLERANCE_POWER
    check_rows(
        run_batch, row, alone, other, sizes, tolerance=tolerance, suspects=suspects, remedy=remedy
    )


def _may_mix_rows(node: Node, *, opened: bool) -> bool:
    has_no_rule = opened and isinstance(node.op, Refused)
    return has_no_rule or node.shape[:1] != (1,) or _reaches_across_rows(node)


def _reaches_across_rows(node: Node) -> bool:
    """Whether a node works along the first axis, or moves it."""
    return works_along_rows(node) or (isinstance(node.op, Permute) and node.op.order[0] != 0)


def _random_row(entry: FileInput, generator: torch.Generator) -> Tensor:
    x = torch.randn(entry.batch_shape(1), generator=generator)
    if not entry.dtype.is_floating_point:  # 0 and 1 are valid as ids, and as a mask
        x = x > 0
        x[..., :1] = True
    return x.to(entry.dtype)


def _check_finite(dag: Dag) -> None:
    """Name a NaN or infinite weight now. An infinite end of a clamp is no weight."""
    values = dag.values()
    edge_weights = {c for node in dag.nodes if not node.op.nonlinear for c in node.op.constants}
    broken = []
    for constant in dag.weights:
        value = values[constant]
        if math.isfinite(value.sum()):  # this settles it for almost all, in one pass
            continue
        if value.isnan().any() or (constant in edge_weights and value.isinf().any()):
            broken.append(constant)
    if broken:
        raise not_finite(values, broken)
