"""An ONNX file on disk: its graph, its tensors and their external data, within limits."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from graphlib import CycleError, TopologicalSorter

import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, NodeProto, TensorProto
from torch import Tensor

from dagnorm._common.errors import DagnormError, UnsupportedModelError, first_line
from dagnorm._common.wording import argument
from dagnorm.io.disk import PathLike, existing_file

MAX_BYTES = 2**31 - 1  # the most that protobuf parses
MAX_EXTERNAL_BYTES = 2**34
MAX_NODES = 200_000
OLDEST_OPSET = 7  # before it, broadcasting had other rules

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT64: torch.int64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT16: torch.int16,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
}


def holds_floats(data_type: int) -> bool:
    return data_type in DTYPES and DTYPES[data_type].is_floating_point


class InvalidFile(Exception):
    """Something in a file that the ONNX specification does not allow."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidFile(fault)


class File:
    """A parsed model. Tensors are decoded one at a time, so that unused ones cost nothing."""

    def __init__(self, path: PathLike) -> None:
        self.path = existing_file(path, "ONNX model", max_bytes=MAX_BYTES)
        self._external_bytes = 0
        data = self.path.read_bytes()
        if data.startswith(b"PK\x03\x04"):
            raise DagnormError(
                f"{self.path} is a zip archive or a PyTorch checkpoint, not an ONNX model. Unpack "
                "it, or export the model with torch.onnx.export."
            )
        with self.reading("it"):
            model = onnx.load_model_from_string(data)
            self.opsets = {domain_of(entry.domain): entry.version for entry in model.opset_import}
            require(model.HasField("graph") and self.opsets, "it has no graph or no opset")
            self._check_size(model)
            if model.functions:
                model = onnx.inliner.inline_local_functions(model)
                self.opsets |= {domain_of(e.domain): e.version for e in model.opset_import}
            _make_names_unique(model.graph, {}, set())
        self.graph = model.graph
        if self.graph.sparse_initializer:
            raise UnsupportedModelError(f"{self.path} has sparse weights. Save them as dense ones.")
        if not self.graph.output:
            raise UnsupportedModelError(f"{self.path} declares no output. Export it with one.")
        if self.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
            raise DagnormError(
                f"{self.path} uses opset {self.opsets['']}, and {OLDEST_OPSET} is the oldest that "
                "can be read. Export it again, or convert it with onnx.version_converter."
            )

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Report any failure in the block as one in that part of the file."""
        try:
            yield
        except (DagnormError, Warning):
            raise
        except (InvalidFile, DecodeError) as fault:
            raise DagnormError(
                f"{self.path} is not a whole, valid ONNX model: {part} cannot be read ({fault}). "
                "Export or download it again, and check the input shape if you gave one."
            ) from None
        except Exception as error:  # an odd setting can make NumPy or torch raise anything
            raise DagnormError(
                f"In {self.path}, {part} cannot be read ({first_line(error)}). If a runtime takes "
                "the file, export it with other operators; if none does, get it again."
            ) from None

    def tensor(self, proto: TensorProto) -> Tensor:
        if proto.data_type not in DTYPES:
            kind = TensorProto.DataType.Name(proto.data_type).lower()
            raise UnsupportedModelError(f"tensors of the type {kind} are not read")
        require(min(proto.dims, default=0) >= 0, f"{proto.name!r} has a negative size")
        if proto.data_location == TensorProto.EXTERNAL:
            array = self._external(proto)
        else:
            array = np.array(onnx.numpy_helper.to_array(proto))
        if proto.data_type == TensorProto.BFLOAT16:  # which NumPy lacks
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def _external(self, proto: TensorProto) -> np.ndarray:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, offset = entries["location"], int(entries.get("offset", 0))
        # A download cache links both the model and its data into one other folder.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        data = self.path.parent / location
        if os.path.isabs(location) or not any(map(data.resolve().is_relative_to, folders)):
            raise DagnormError(
                f"{self.path} keeps {proto.name!r} in {location!r}, outside its own folder, which "
                "is not read. Save the model again with its data beside it."
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
        size = math.prod(proto.dims) * dtype.itemsize
        require(int(entries.get("length", size)) == size, f"{proto.name!r} has the wrong length")
        data = existing_file(data, f"external data of {self.path.name}")
        if not 0 <= offset <= data.stat().st_size - size:
            raise DagnormError(
                f"{data} ends before the tensor {proto.name!r} does. It was cut short or belongs "
                "to another model; copy it again."
            )
        self._external_bytes += size
        if self._external_bytes > MAX_EXTERNAL_BYTES:
            raise DagnormError(
                f"{self.path} has more than the limit of {MAX_EXTERNAL_BYTES >> 30} GiB of "
                f"external data. Measure a part of it, with {argument('output')}."
            )
        return np.fromfile(data, dtype, math.prod(proto.dims), offset=offset).reshape(proto.dims)

    def _check_size(self, model: onnx.ModelProto) -> None:
        """Count the nodes as they will be once functions are inlined, without inlining them."""
        bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

        @cache
        def called(key: tuple[str, str, str]) -> int:
            return count(bodies.get(key, ()))

        def count(nodes: Iterable[NodeProto]) -> int:
            return sum(
                1
                + called((node.domain, node.op_type, node.overload))
                + sum(count(setting.g.node) for setting in node.attribute)
                for node in nodes
            )

        if count(model.graph.node) > MAX_NODES:
            raise DagnormError(
                f"{self.path} is past the limit of {MAX_NODES:,} nodes. Export a part of the model."
            )


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _make_names_unique(graph: GraphProto, outer: dict[str, str], taken: set[str]) -> None:
    """Rename what a branch defines if the name is in use, as each branch has a scope of its own."""
    stored = [*graph.input, *graph.initializer]
    own = {*(part.name for part in stored), *(name for n in graph.node for name in n.output)} - {""}
    renamed = {old: new for old, new in outer.items() if old not in own}
    for name in sorted(own & taken):
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        renamed[name] = next(new for new in numbered if new not in taken and new not in own)
    taken.update(own, renamed.values())
    for part in [*stored, *graph.output] if renamed else ():
        part.name = renamed.get(part.name, part.name)
    for node in graph.node:
        for names in (node.input, node.output) if renamed else ():
            names[:] = [renamed.get(name, name) for name in names]
        for setting in node.attribute:
            if setting.HasField("g"):
                _make_names_unique(setting.g, renamed, taken)


def in_order(graph: GraphProto) -> Sequence[NodeProto]:
    """Return the nodes as they stand, but each after those whose results it reads."""
    nodes = list(graph.node)
    maker = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = {i: [maker[n] for n in names_read(node) if n in maker] for i, node in enumerate(nodes)}
    if all(j < i for i, before in needs.items() for j in before):
        return nodes
    try:
        return [nodes[i] for i in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise InvalidFile("its nodes form a cycle") from None


def names_read(node: NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and what its branches or its loop read from outside them."""
    yield from node.input
    for body in (setting.g for setting in node.attribute if setting.HasField("g")):
        own = {name for inner in body.node for name in inner.output}
        own.update(part.name for part in (*body.input, *body.initializer))
        read = [name for inner in body.node for name in names_read(inner)]
        yield from sorted({*read, *(info.name for info in body.output)} - own)
