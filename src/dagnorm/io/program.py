"""The archive that ``torch.export.save`` writes: a graph as JSON, and tensors as raw bytes.

``torch.export.load`` unpickles parts of it and evaluates others as Python, so it is not used.
"""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, first_line
from dagnorm.io.checkpoint import MAX_BYTES, mark_archive
from dagnorm.io.disk import replacing

# The codes of ScalarType in the schema of torch.export.
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
_TORCH_OPERATORS = "aten", "prims", "higher_order"
_USE_PYTHON = "Call dagnorm.shrink in Python, and keep the module that it returns."


@dataclass(frozen=True)
class Archive:
    module: dict[str, Any]
    """The graph and its signature."""
    tensors: dict[str, Tensor]


def read_archive(file: Path) -> Archive:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if sum(entry.file_size for entry in entries.values()) > MAX_BYTES:
            raise DagnormError(f"{file} unpacks to more than {MAX_BYTES >> 30} GiB, the limit.")
        if "data/weights/model_weights_config.json" not in entries:
            raise DagnormError(
                f"{file} holds no exported program with plain weights. It may be compiled, or keep "
                "its weights in a pickle. Write it with torch.export.save from a current PyTorch."
            )

        @cache  # tied weights stay one tensor
        def tensor(name: str, description: str) -> Tensor:
            meta, data = json.loads(description), bytearray(archive.read(entries[name]))
            dtype = DTYPES[meta["dtype"]]
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            sizes, strides = (list(map(size_of, meta[key])) for key in ("sizes", "strides"))
            return flat.as_strided(sizes, strides, size_of(meta["storage_offset"]))

        tensors = {}
        for kind in "weights", "constants":
            config = json.loads(archive.read(entries[f"data/{kind}/model_{kind}_config.json"]))
            for name, item in config["config"].items():
                if item["use_pickle"] or item["tensor_meta"]["dtype"] not in DTYPES:
                    raise DagnormError(
                        f"{name} in {file} is a pickled object or a quantised tensor, which is not "
                        "read. Export a model of plain float tensors."
                    )
                place = f"data/{kind}/{item['path_name']}"
                tensors[name] = tensor(place, json.dumps(item["tensor_meta"]))
        module = json.loads(archive.read(entries["models/model.json"]))["graph_module"]
        return Archive(module, tensors)


def write_program(model: nn.Module, batch: list[Tensor], path: Path) -> None:
    """Write a model in eval mode, as a file that torch alone loads and runs at any batch size."""
    hook = model.eval().register_forward_hook(lambda _, inputs, result: _to_builtin_types(result))
    try:
        any_batch = tuple({0: torch.export.Dim.AUTO} for _ in batch)
        program = torch.export.export(model, tuple(batch), dynamic_shapes=any_batch, strict=False)
        program.module()(*(x[:1] for x in batch))  # the export may have fixed the batch size
    except Exception as error:
        raise DagnormError(
            f"torch.export cannot write this model for every batch size ({first_line(error)}). "
            f"{_USE_PYTHON}"
        ) from error
    finally:
        hook.remove()
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in _TORCH_OPERATORS:
            raise DagnormError(f"The model calls {node.target}, which torch lacks. {_USE_PYTHON}")
    # The example inputs would be pickled. The public setter of torch 2.6 does not take None.
    program._example_inputs = None
    with replacing(path) as draft, draft.open("w+b") as file:
        torch.export.save(program, file)
        mark_archive(file)


def _to_builtin_types(result: object) -> object:
    """Replace a library's output classes, which only that library can load, by dicts and tuples."""
    if isinstance(result, Mapping):
        return {key: _to_builtin_types(value) for key, value in result.items()}
    if is_dataclass(result):
        return {f.name: _to_builtin_types(getattr(result, f.name)) for f in fields(result)}
    if isinstance(result, list):
        return [_to_builtin_types(item) for item in result]
    if isinstance(result, tuple):
        return tuple(_to_builtin_types(item) for item in result)
    return result


def size_of(size: dict[str, Any]) -> int:
    """Return a size, or the one that the example had where it is left open."""
    return int(size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"])
