"""An ONNX file on disk: its graph, its tensors and their external data, within limits."""

import io
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, NodeProto, TensorProto
from torch import Tensor
from xopen import xopen

from dagnorm._common.errors import DagnormError, UnsupportedModelError, first_line
from dagnorm._common.wording import argument
from dagnorm.frontends.onnx.graphs import InvalidFile, domain_of, make_names_unique, require
from dagnorm.io.disk import PathLike, existing_file

MAX_BYTES = 2**31 - 1  # the most that protobuf parses
MAX_EXTERNAL_BYTES = 2**34
MAX_NODES = 200_000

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

_CHUNK_BYTES = 2**24
_ZIP_MAGIC = b"PK\x03\x04"


class File:
    """A parsed model. Tensors are decoded on first use, so that unused ones cost nothing."""

    def __init__(self, path: PathLike) -> None:
        self.path = existing_file(path, "ONNX model", max_bytes=MAX_BYTES)
        data = _decompressed_bytes(self.path)
        if data.startswith(_ZIP_MAGIC):
            raise DagnormError(
                f"{self.path} is a zip archive or a PyTorch checkpoint, not an ONNX model. Unpack "
                "it, or export the model with torch.onnx.export."
            )
        with self.reading("it"):
            model = onnx.load_model_from_string(data)
            self.opsets = _opsets(model)
            require(model.HasField("graph") and self.opsets, "it has no graph or no opset")
            self._check_node_count(model)
            if model.functions:
                model = onnx.inliner.inline_local_functions(model)
                self.opsets |= _opsets(model)
            make_names_unique(model.graph, {}, set())
        self.graph = model.graph
        if self.graph.sparse_initializer:
            raise UnsupportedModelError(f"{self.path} has sparse weights. Save them as dense ones.")
        if not self.graph.output:
            raise UnsupportedModelError(f"{self.path} declares no output. Export it with one.")
        self.initializers = {proto.name: proto for proto in self.graph.initializer}
        self._decoded: dict[str, Tensor] = {}
        self._external_bytes = 0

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

    def initializer(self, name: str) -> Tensor:
        if name not in self._decoded:
            require(name in self.initializers, f"nothing before it defines {name!r}")
            self._decoded[name] = self.tensor(self.initializers[name])
        return self._decoded[name]

    def tensor(self, proto: TensorProto) -> Tensor:
        if proto.data_type not in DTYPES:
            kind = TensorProto.DataType.Name(proto.data_type).lower()
            raise UnsupportedModelError(f"tensors of the type {kind} are not read")
        require(min(proto.dims, default=0) >= 0, f"{proto.name!r} has a negative size")
        if proto.data_location == TensorProto.EXTERNAL:
            array = self._external_array(proto)
        else:
            array = np.array(onnx.numpy_helper.to_array(proto))
        if proto.data_type == TensorProto.BFLOAT16:  # which NumPy lacks
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def _external_array(self, proto: TensorProto) -> np.ndarray:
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

    def _check_node_count(self, model: ModelProto) -> None:
        """Count the nodes as they will be once functions are inlined, without inlining them."""
        bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

        @cache
        def count_in_function(key: tuple[str, str, str]) -> int:
            return count(bodies.get(key, ()))

        def count(nodes: Iterable[NodeProto]) -> int:
            return sum(
                1
                + count_in_function((node.domain, node.op_type, node.overload))
                + sum(count(setting.g.node) for setting in node.attribute)
                for node in nodes
            )

        if count(model.graph.node) > MAX_NODES:
            raise DagnormError(
                f"{self.path} is past the limit of {MAX_NODES:,} nodes. Export a part of the model."
            )


def _opsets(model: ModelProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in model.opset_import}


def _decompressed_bytes(path: Path) -> bytes:
    chunks: list[bytes] = []
    size = 0
    try:
        # Given bytes, xopen tells the format from the content and not from the file's name.
        with xopen(io.BytesIO(path.read_bytes()), "rb", threads=0) as stream:
            while size <= MAX_BYTES and (chunk := stream.read(_CHUNK_BYTES)):
                chunks.append(chunk)
                size += len(chunk)
    except Exception as error:  # each decompressor has errors of its own
        raise DagnormError(
            f"{path} cannot be decompressed ({first_line(error)}). Download it again."
        ) from None
    if size > MAX_BYTES:
        raise DagnormError(
            f"{path} decompresses to more than the limit of {MAX_BYTES / 2**20:,.0f} MiB. Save "
            "the model with external data."
        )
    return b"".join(chunks)
