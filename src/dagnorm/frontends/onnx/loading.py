"""A file's inputs and outputs, and the steps from the file to a checked DAG."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from onnx import ValueInfoProto

from dagnorm._common.errors import DagnormError, UnsupportedModelError, notify, suggestion
from dagnorm._common.wording import argument
from dagnorm.frontends.common import moves
from dagnorm.frontends.common.opening import measured_part, opened_or_refused
from dagnorm.frontends.common.rows import affordable_batch
from dagnorm.frontends.onnx.file import DTYPES, File, holds_floats
from dagnorm.frontends.onnx.reader import Initializers, Reader
from dagnorm.frontends.onnx.rows import OneRowReader, check_batch, may_mix_rows
from dagnorm.frontends.torch.signature import Signature
from dagnorm.io.disk import PathLike
from dagnorm.network.constants import Constant, not_finite, without_autocast
from dagnorm.network.dag import Dag, IntegerInput, coarsest
from dagnorm.network.ops import Input, Node, Origin, Refused
from dagnorm.network.position_classes import Shape

MAX_ROWS = 2**16


@dataclass(frozen=True)
class _FileInput:
    """One input of a file."""

    name: str
    op: Input
    shape: Shape  # of one row
    rows: int | None  # the size of its batch axis: 0 if that is left open, None if it has none

    def batch(self, rows: int) -> Shape:
        """Return its shape for one row, or else for its own batch, which is ``rows`` if open."""
        return (1 if rows == 1 or self.rows is None else self.rows or rows, *self.shape)


def load(path: PathLike, input_shape: Any, output: int | str | None, *, opens: bool) -> Dag:
    file = File(path)
    with file.reading("it"), torch.inference_mode(False), torch.no_grad(), without_autocast():
        initializers = Initializers(file)
        infos = [info for info in file.graph.input if info.name not in initializers.protos]
        taken = [i for i in infos if _is_float(i) or (opens and _type(i) in DTYPES)]
        entries = _file_inputs(file, taken, input_shape)
        read = partial(_read, file, infos, entries, _outputs(file, output), opens)
        try:
            dag = _one_row(read, initializers, entries)
        except DagnormError as error:
            if input_shape is None and not isinstance(error, UnsupportedModelError):
                _refuse_empty(file, infos, 1)  # tried first as an open batch, which some write so
            raise
        _check_finite(dag, initializers)
    dag = measured_part(dag)
    for constant in *dag.program, *dag.whole.program:
        constant.example = None
    return dag


def _one_row(
    read: Callable[..., Any], initializers: Initializers, entries: list[_FileInput]
) -> Dag:
    plain, sizes = (
        partial(Reader, initializers),
        {entry.rows for entry in entries} - {None},
    )
    if sizes <= {0, 1}:
        reader, dag = read(plain, 1)
        if 0 in sizes and may_mix_rows(reader, dag):
            # Ops without a rule run on NumPy, where a large batch is slow.
            for rows in sorted({2, 2 if dag.opened else affordable_batch(dag)}):
                try:
                    _, batch = read(plain, rows)
                except DagnormError:
                    break  # it takes no batch of this size, so there is nothing to mix
                check_batch(batch, dag, rows, "Work on the other axes only.")
        return dag

    rows = max(size or 0 for size in sizes)
    whole = f"if it has no batch axis, give the whole shape as {argument('input_shape')}."
    reader, batch = read(plain, rows)
    if not sizes <= {0, rows} or rows > MAX_ROWS:
        raise UnsupportedModelError(
            f"The inputs' first axes, of sizes {sorted(filter(None, sizes))}, cannot be one batch. "
            f"Export the model with a batch of 1 and its weights inside; or, {whole}"
        )
    remedy = (
        f"The file's first axis, of size {rows}, was taken for the batch. Export it with a batch "
        f"of 1 or a dynamic one; or, {whole}"
    )
    try:
        one_row, dag = read(partial(OneRowReader, reader, rows), 1)
    except DagnormError:
        raise UnsupportedModelError(
            f"The model cannot be read for one row: it mixes the rows of a batch, or their number "
            f"is written into its constants. {remedy}"
        ) from None
    if may_mix_rows(one_row, dag):
        check_batch(batch, dag, rows, remedy)
    return dag


def _read(
    file: File,
    infos: Sequence[ValueInfoProto],
    entries: Sequence[_FileInput],
    outputs: Sequence[str],
    opens: bool,
    make_reader: Callable[[dict[str, Node]], Reader],
    rows: int,
) -> tuple[Reader, Dag]:
    """Translate the graph for a batch of some rows, or list what is in the way."""
    nodes = [
        Node(entry.op, (), entry.batch(rows), Origin(entry.name, "input")) for entry in entries
    ]
    inputs = {i.name: Node(Refused(_integers()), (), (), Origin(i.name, "input")) for i in infos}
    for entry, node in zip(entries, nodes, strict=True):
        inputs[entry.name] = moves.reshape(node, entry.shape) if entry.rows is None else node
        moves.label(inputs[entry.name], entry.name, "input")
    reader = make_reader(inputs)
    reader.walk(file.graph)
    ends = []
    for name in outputs:
        values = reader[name] if isinstance(reader[name], list) else [reader[name]]
        for value in values:
            ends.append(moves.broadcast(value, value.shape))
            moves.label(ends[-1], name, "output")
    dag = Dag(nodes, [end for end in ends if end.size], dtype=coarsest(reader.dtypes))
    dag = _supported(dag, reader, opens)
    if not dag.outputs:
        raise UnsupportedModelError(f"The outputs of {file.path} are empty, so it has no path.")
    return reader, dag


def _supported(dag: Dag, reader: Reader, opens: bool) -> Dag:
    """Refuse what is in the way, or open the network there."""
    why = ". It cannot be opened, as it branches, is random or has an unknown size" * opens
    cannot_open = [
        Node(Refused(node.op.reason + why), (), (), node.origin)  # type: ignore[attr-defined]
        for node in dag.nodes
        if node in reader.cannot_open
    ]
    return opened_or_refused(dag, cannot_open, reader.reruns, opens=opens)


def _type(info: ValueInfoProto) -> int:
    return int(info.type.tensor_type.elem_type)


def _is_float(info: ValueInfoProto) -> bool:
    return holds_floats(_type(info))


def _integers() -> str:
    return (
        "a path norm is for real inputs; with an embedding, measure the layers after it, or pass "
        f"{argument('unsupported', 'open')}"
    )


def _file_inputs(file: File, infos: Sequence[ValueInfoProto], input_shape: Any) -> list[_FileInput]:
    names = [info.name for info in infos]
    if not names:
        raise UnsupportedModelError(f"{file.path} has no input of floats, and {_integers()}.")
    given: dict[str, Shape] = {}
    if input_shape is not None:
        signature = Signature.read(input_shape, None)
        keys = signature.keywords or names
        if len(keys) != len(signature.shapes) or not set(keys) <= set(names):
            raise DagnormError(
                f"The inputs of {file.path} are {', '.join(map(repr, names))}. Give one shape for "
                "each, in that order or by name."
            )
        given = dict(zip(keys, signature.shapes, strict=True))
    return [_file_input(file, info, given.get(info.name)) for info in infos]


def _file_input(file: File, info: ValueInfoProto, given: Shape | None) -> _FileInput:
    tensor = info.type.tensor_type
    sizes = [max(dim.dim_value, 0) for dim in tensor.shape.dim]  # 0 where it is left open
    if not tensor.HasField("shape"):
        sizes = [0] * (2 if given is None else 1 + len(given))
    declared = ", ".join(str(d.dim_value or d.dim_param or "?") for d in tensor.shape.dim) or "?"
    has = f"The input {info.name!r} of {file.path} has the shape ({declared})"
    whole = given is not None and len(given) == len(sizes) > 1 and sizes[0] > 0
    batched = not whole and (len(sizes) > 1 or sizes == [0])
    row = sizes[batched:]
    if given is None and not all(row):
        _refuse_empty(file, [info], len(sizes))
        raise DagnormError(
            f"{has}, which leaves sizes open. Give the shape of one row, without the batch axis, "
            f"as {argument('input_shape')}."
        )
    shape = Signature.read(tuple(row), None).shapes[0] if given is None else given
    if len(shape) != len(row) or any(n and n != m for n, m in zip(row, shape, strict=True)):
        raise DagnormError(
            f"{has}, so one row cannot have the shape {shape}. Leave out the batch axis, and "
            "export the model again to change a size that is fixed."
        )
    if whole and sizes[0] > 1:
        notify(f"{has}, and all of that was measured as one input, without a batch axis.")
    return _FileInput(
        info.name,
        Input() if _is_float(info) else IntegerInput(),
        shape,
        sizes[0] if batched else None,
    )


def _refuse_empty(file: File, infos: Sequence[ValueInfoProto], axes: int) -> None:
    """Refuse an input that is declared to have the size 0 along one of its first axes."""
    for info in infos:
        dims = info.type.tensor_type.shape.dim[:axes]
        if any(dim.HasField("dim_value") and not dim.dim_value for dim in dims):
            raise UnsupportedModelError(
                f"The input {info.name!r} of {file.path} has an axis of size 0, so it is empty. "
                f"If that stands for an open size, give {argument('input_shape')}."
            )


def _outputs(file: File, output: int | str | None) -> list[str]:
    infos = {info.name: info for info in file.graph.output}
    names = list(infos)
    if output is None:
        # Such as a classifier's label beside its probabilities. A map or a sequence has type 0.
        labels = [n for n, i in infos.items() if _type(i) and not _is_float(i)]
        if labels and len(labels) < len(names):
            notify(f"Left out {', '.join(map(repr, labels))}: only outputs of floats are measured.")
            return [name for name in names if name not in labels]
        return names
    if isinstance(output, str) and output in infos:
        return [output]
    if str(output).removeprefix("-").isdecimal() and -len(names) <= int(output) < len(names):
        return [names[int(output)]]
    raise DagnormError(
        f"{file.path} has no output {output!r}.{suggestion(str(output), names)} "
        f"Choose from: {', '.join(names)}."
    )


def _check_finite(dag: Dag, initializers: Initializers) -> None:
    """Name a NaN or infinite weight now. An infinite end of a clamp is no weight."""
    values = dag.values()
    weights = [c for node in dag.nodes if not node.op.nonlinear for c in node.op.constants]
    broken = [c for c in weights if not values[c].isfinite().all()]
    broken += [c for c in dag.weights if values[c].isnan().any()]
    if broken:
        raise not_finite(values, broken)
    for name, value in initializers.items():  # one of rank 0 has become a plain number
        if isinstance(value, Constant) and not value.shape and value.example.isnan():
            named = Constant.of(value.example, name)
            raise not_finite({named: value.example}, [named])
