"""Reading and writing a model's weights: safetensors, or a PyTorch checkpoint of plain data."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dagnorm._common.errors import DagnormError, first_line
from dagnorm.io.disk import PathLike, existing_file, expanded, replacing
from dagnorm.io.guard import MARK
from dagnorm.io.pickles import HoldsCode, Unread, read_pickle

State = dict[str, Any]
"""Tensors by name, and whatever a module's ``get_extra_state`` returned."""

MAX_BYTES = 2**34
_MAX_INDEX_BYTES = 2**26
_MAX_NESTING = 3
_TORCH_SUFFIXES = ".pt", ".pth", ".bin", ".ckpt", ".tar"
_IN_A_FOLDER = "*.safetensors.index.json", "*.safetensors", "*.index.json", "pytorch_model.bin"
_SAVE_STATE = (
    "Where the model's code is at hand and trusted, save its weights alone with "
    'torch.save(model.state_dict(), "weights.pt"), and pass that file.'
)


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def checkpoint_files(path: PathLike) -> list[Path]:
    """Return the files of a checkpoint, given one of them, their index or their folder."""
    file = expanded(path)
    if file.is_dir():
        for pattern in _IN_A_FOLDER:
            if found := sorted(file.glob(pattern)):
                break
        if len(found) != 1:
            raise DagnormError(f"{file} is a folder without one checkpoint in it. Name the file.")
        (file,) = found
    file = existing_file(file, "checkpoint", max_bytes=MAX_BYTES)
    if file.suffix == ".json":
        return _shards(file)
    if "-of-" in file.name:  # such as model-00001-of-00002.safetensors
        for index in sorted(file.parent.glob(f"*{file.suffix}.index.json")):
            if file in (shards := _shards(index)):
                return shards
    return [file]


def read_checkpoint(path: PathLike) -> dict[str, State]:
    """Return each group of named tensors in a checkpoint, by the keys that lead to it."""
    groups: dict[str, State] = {}
    for file in checkpoint_files(path):
        for place, state in tensor_groups(read_content(file)):
            if twice := groups.setdefault(place, {}).keys() & state.keys():
                raise DagnormError(f"{min(twice)} is in two shards of {path}. Save it again.")
            groups[place] |= state
    if not groups:
        raise DagnormError(f"{path} holds no named tensors. {_SAVE_STATE}")
    return groups


def check_was_read(state: State, path: PathLike) -> None:
    """Refuse extra state with an object in it that `read_pickle` did not build."""
    for key in filter(is_extra_state, state):
        if any(isinstance(leaf, Unread) for leaf in tree_leaves(state[key])):
            raise DagnormError(
                f"{key} in {path} holds a NumPy value, a path or a namespace, which is not read. "
                "Make get_extra_state return tensors and plain Python values."
            )


def write_checkpoint(path: PathLike, state: Mapping[str, Any]) -> None:
    """Write a PyTorch checkpoint if the name ends like one, and otherwise safetensors."""
    others = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
    tensors = {
        k: t.detach().cpu().contiguous().clone() for k, t in state.items() if k not in others
    }
    buffer = io.BytesIO()  # torch would report a full disk as a fault of its own
    if Path(path).suffix.lower() in _TORCH_SUFFIXES:
        torch.save(tensors | others, buffer)
        mark_archive(buffer)
    elif others:
        raise DagnormError(f"Safetensors cannot hold {min(others)}. End the file's name in .pt.")
    else:
        buffer.write(save(tensors, {"format": "pt", "note": MARK}))
    with replacing(path) as draft:
        draft.write_bytes(buffer.getbuffer())


def mark_archive(file: IO[bytes]) -> None:
    """Put dagnorm's mark in the comment of a zip archive that PyTorch has written."""
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = MARK.encode()


def _shards(index: Path) -> list[Path]:
    text = existing_file(index, "index of shards", max_bytes=_MAX_INDEX_BYTES).read_bytes()
    try:
        names = sorted({Path(name).name for name in json.loads(text)["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DagnormError(
            f"{index} is no index of shards, with a weight_map. Give the checkpoint itself."
        ) from None
    shards = [existing_file(index.parent / name, "shard") for name in names]
    if sum(shard.stat().st_size for shard in shards) > MAX_BYTES:
        raise DagnormError(
            f"The shards of {index} are past the limit of {MAX_BYTES >> 30} GiB. Load them in a "
            "factory."
        )
    return shards


def read_content(file: Path) -> object:
    """Return all that one file holds. Its first bytes tell the format, whatever its name."""
    with file.open("rb") as handle:
        opening = handle.read(32)
    # Safetensors has 8 bytes of length and then JSON. A zip starts with PK, a pickle with 0x80.
    is_safetensors = opening[8:9] == b"{" and not opening.startswith(b"PK\x03\x04")
    if not is_safetensors and not opening.startswith((b"PK", b"\x80")):
        raise DagnormError(
            f"{file} is neither safetensors nor a PyTorch checkpoint. If compressed, unpack it."
        )
    try:
        return load_file(file) if is_safetensors else read_pickle(file)
    except HoldsCode as name:
        raise DagnormError(
            f"{file} holds a pickled object ({str(name)[:150]}), as a whole saved model does. "
            f"Loading it could run code, which dagnorm never does. {_SAVE_STATE}"
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        if "TorchScript" in str(error):
            raise DagnormError(f"{file} is a TorchScript program. {_SAVE_STATE}") from None
        raise DagnormError(
            f"{file} is damaged or cut short ({first_line(error, 150)}). Copy or save it again."
        ) from None


def tensor_groups(content: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, State]]:
    """Yield the tensors of each nested dict, with the keys that lead to it joined by "/"."""
    if not isinstance(content, Mapping) or len(keys) > _MAX_NESTING:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    state = {k: v for k, v in named.items() if isinstance(v, Tensor) or is_extra_state(k)}
    if state:
        yield "/".join(keys), state
    for key, value in named.items():
        if key not in state:
            yield from tensor_groups(value, (*keys, key))
