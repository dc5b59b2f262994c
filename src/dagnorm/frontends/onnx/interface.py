"""Which inputs and outputs of a file count, and what shape each input has."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from onnx import ValueInfoProto

from dagnorm._common.errors import DagnormError, UnsupportedModelError, notify, suggestion
from dagnorm._common.wording import argument
from dagnorm.frontends.onnx.file import DTYPES, File
from dagnorm.frontends.torch.signature import Signature
from dagnorm.network.position_classes import Shape

OPEN = 0
"""Stands for a size that the file leaves open."""


@dataclass(frozen=True)
class FileInput:
    name: str
    dtype: torch.dtype
    shape: Shape  # of one row
    rows: int | None  # the size of its batch axis, which may be OPEN, or None if it has none

    def batch_shape(self, rows: int) -> Shape:
        """Return its shape when the model runs on some rows. Any input can be cut to one row."""
        if rows == 1 or self.rows is None:
            return (1, *self.shape)
        return (rows if self.rows == OPEN else self.rows, *self.shape)


def integer_input_reason() -> str:
    return (
        "a path norm is for real inputs; with an embedding, measure the layers after it, or pass "
        f"{argument('unsupported', 'open')}"
    )


def read_inputs(file: File, input_shape: object, *, opens: bool) -> list[FileInput]:
    """Return the inputs of floats, and for an opened model those of integers too."""
    infos = [
        info
        for info in _declared_inputs(file)
        if _holds_floats(info) or (opens and _element_type(info) in DTYPES)
    ]
    names = [info.name for info in infos]
    if not names:
        raise UnsupportedModelError(
            f"{file.path} has no input of floats, and {integer_input_reason()}."
        )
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
    return [_read_input(file, info, given.get(info.name)) for info in infos]


def refuse_empty_batch(file: File) -> None:
    """Refuse an input whose first axis is declared to have the size 0."""
    for info in _declared_inputs(file):
        _refuse_empty(file, info, axes=1)


def read_outputs(file: File, output: int | str | None) -> list[str]:
    """Return the name of the chosen output, or by default those of all the outputs of floats."""
    infos = {info.name: info for info in file.graph.output}
    names = list(infos)
    if output is None:
        # Such as a classifier's label beside its probabilities. A map or a sequence has type 0.
        labels = [n for n, info in infos.items() if _element_type(info) and not _holds_floats(info)]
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


def _declared_inputs(file: File) -> Sequence[ValueInfoProto]:
    """Return the inputs but for the initializers, which old exporters list among them."""
    return [info for info in file.graph.input if info.name not in file.initializers]


def _element_type(info: ValueInfoProto) -> int:
    return int(info.type.tensor_type.elem_type)


def _holds_floats(info: ValueInfoProto) -> bool:
    dtype = DTYPES.get(_element_type(info))
    return dtype is not None and dtype.is_floating_point


def _read_input(file: File, info: ValueInfoProto, given: Shape | None) -> FileInput:
    tensor = info.type.tensor_type
    if tensor.HasField("shape"):
        sizes = [dim.dim_value if dim.dim_value > 0 else OPEN for dim in tensor.shape.dim]
    else:
        sizes = [OPEN] * (2 if given is None else 1 + len(given))
    declared = ", ".join(str(d.dim_value or d.dim_param or "?") for d in tensor.shape.dim) or "?"
    description = f"The input {info.name!r} of {file.path} has the shape ({declared})"

    given_whole = given is not None and len(given) == len(sizes) > 1 and sizes[0] != OPEN
    has_batch_axis = not given_whole and (len(sizes) > 1 or sizes == [OPEN])
    row = sizes[1:] if has_batch_axis else sizes
    if given is None and OPEN in row:
        _refuse_empty(file, info, axes=len(sizes))
        raise DagnormError(
            f"{description}, which leaves sizes open. Give the shape of one row, without the batch "
            f"axis, as {argument('input_shape')}."
        )
    shape = Signature.read(tuple(row), None).shapes[0] if given is None else given
    if len(shape) != len(row) or any(n not in (OPEN, m) for n, m in zip(row, shape, strict=True)):
        raise DagnormError(
            f"{description}, so one row cannot have the shape {shape}. Leave out the batch axis, "
            "and export the model again to change a size that is fixed."
        )
    if given_whole and sizes[0] > 1:
        notify(f"{description}, and all of that was measured as one input, without a batch axis.")
    rows = sizes[0] if has_batch_axis else None
    return FileInput(info.name, DTYPES[_element_type(info)], shape, rows)


def _refuse_empty(file: File, info: ValueInfoProto, axes: int) -> None:
    """Refuse an input that is declared to have the size 0 along one of its first axes."""
    dims = info.type.tensor_type.shape.dim[:axes]
    if any(dim.HasField("dim_value") and not dim.dim_value for dim in dims):
        raise UnsupportedModelError(
            f"The input {info.name!r} of {file.path} has an axis of size 0, so it is empty. "
            f"If that stands for an open size, give {argument('input_shape')}."
        )
