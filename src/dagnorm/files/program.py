"""The archive that ``torch.export.save`` writes: a graph as JSON, and tensors as raw bytes.

``torch.export.load`` unpickles parts of it and evaluates others as Python, so it is not used.
"""

import json
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dagnorm.errors import DagnormError
from dagnorm.files.checkpoint import MAX_BYTES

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


def size_of(size: dict[str, Any]) -> int:
    """Return a size, or the one that the example had where it is left open."""
    return int(size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"])
