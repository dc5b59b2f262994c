"""The model file: float64 arrays and one JSON record in a safetensors file, with a checksum."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dagnorm._common.errors import DagnormError, first_line
from dagnorm.io.disk import PathLike, existing_file, expanded, replacing

FORMAT, VERSION = "dagnorm-model", 4
MAX_BYTES = 2**31
_OPENING_BYTES = 4096

Arrays = Mapping[str, NDArray[np.float64]]


def write_model(path: PathLike, arrays: Arrays, record: Mapping[str, Any]) -> None:
    """Write the file. The same model always gives the same bytes."""
    text = json.dumps(record, allow_nan=False)
    arrays = {name: np.ascontiguousarray(array, "<f8") for name, array in arrays.items()}
    # One entry, since safetensors writes several in no fixed order.
    envelope = {"version": VERSION, "sha256": _checksum(text, arrays), "record": record}
    with replacing(path) as draft:
        draft.write_bytes(save(dict(arrays), {FORMAT: json.dumps(envelope)}))


def is_model_file(path: PathLike) -> bool:
    """Tell a model file, even a damaged one, from any other file by its first bytes."""
    try:
        file = expanded(path)
        if not file.is_file():
            return False
        with file.open("rb") as handle:
            opening = handle.read(_OPENING_BYTES)
    except OSError:
        return False
    return opening[8:9] == b"{" and f'"{FORMAT}"'.encode() in opening


def read_model(path: PathLike) -> tuple[int, Arrays, dict[str, Any]]:
    """Return the version, the arrays and the record. Refuse a foreign, newer or damaged file."""
    file = existing_file(path, "model file", max_bytes=MAX_BYTES)
    try:
        with safe_open(file, "np") as content:
            entry = (content.metadata() or {}).get(FORMAT)
            if entry is None:
                raise DagnormError(
                    f"{file} is a safetensors file, but not a dagnorm model. Give a file that "
                    "`dagnorm fit` or an estimator's save wrote."
                )
            envelope = json.loads(entry)
            if envelope["version"] > VERSION:
                raise DagnormError(
                    f"{file} has format version {envelope['version']}, which is newer than the "
                    f"version {VERSION} that this dagnorm reads. Upgrade dagnorm."
                )
            names = content.keys()
            if any(content.get_slice(name).get_dtype() != "F64" for name in names):
                raise damaged(file, "its weights are not float64")
            arrays = {name: content.get_tensor(name) for name in names}
        if envelope["version"] not in range(1, VERSION + 1):
            raise damaged(file, "it has no known format version")
        if envelope["sha256"] != _checksum(json.dumps(envelope["record"]), arrays):
            raise damaged(file, "its checksum does not match")
        return envelope["version"], arrays, envelope["record"]
    except DagnormError:
        raise
    except (SafetensorError, OSError, LookupError, TypeError, ValueError, RecursionError) as error:
        if is_model_file(file):
            raise damaged(file, first_line(error)) from None
        raise DagnormError(
            f"{file} is not a dagnorm model file, or its start is damaged. Give a file that "
            "`dagnorm fit` or an estimator's save wrote."
        ) from None


def damaged(path: PathLike, cause: str) -> DagnormError:
    return DagnormError(f"{path} is damaged ({cause}). Copy it again, or fit the model again.")


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(json.dumps([name, arrays[name].shape]).encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
