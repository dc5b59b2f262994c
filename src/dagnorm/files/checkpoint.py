"""Reading and writing a model's weights: safetensors, or a PyTorch checkpoint of plain data."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from dagnorm.errors import DagnormError, first_line
from dagnorm.files.disk import PathLike, existing_file, replacing

State = dict[str, Tensor]

MAX_BYTES = 2**34
_MAX_NESTING = 3
_TORCH_SUFFIXES = ".pt", ".pth", ".bin", ".ckpt", ".tar"
_SAVE_STATE = (
    "Where the model's code is at hand and trusted, save its weights alone with "
    'torch.save(model.state_dict(), "weights.pt"), and pass that file.'
)
# Training scripts keep these beside the weights. They are read as `_Ignored`, so none of them runs.
_BESIDE_WEIGHTS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{c}.multiarray.{name}"
        for c in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *(f"pathlib.{m}{name}Path" for m in ("", "_local.") for name in ("Posix", "Windows")),
)


class _Ignored:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: PathLike) -> dict[str, State]:
    """Return each group of named tensors in a file, by the keys that lead to it."""
    file = existing_file(path, "checkpoint", max_bytes=MAX_BYTES)
    with file.open("rb") as handle:
        opening = handle.read(32)
    if opening.startswith(b"version https://git-lfs"):
        raise DagnormError(f"{file} is a Git LFS pointer. Fetch the weights with git lfs pull.")
    is_safetensors = opening[8:9] == b"{" and not opening.startswith(b"PK\x03\x04")
    if not is_safetensors and not opening.startswith((b"PK", b"\x80")):
        raise DagnormError(
            f"{file} is neither safetensors nor a PyTorch checkpoint. Unpack it if it is "
            "compressed, and give one file that holds all the weights."
        )
    try:
        content = load_file(file) if is_safetensors else _unpickled_data(file)
    except DagnormError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise DagnormError(
            f"{file} is damaged or cut short ({first_line(error, 150)}). Copy or save it again."
        ) from None
    groups = dict(_groups(content, ()))
    if not groups:
        raise DagnormError(f"{file} holds no named tensors. {_SAVE_STATE}")
    return groups


def write_checkpoint(path: PathLike, state: Mapping[str, Tensor]) -> None:
    """Write a PyTorch checkpoint if the name ends like one, and otherwise safetensors."""
    tensors = {name: t.detach().cpu().contiguous().clone() for name, t in state.items()}
    with replacing(path) as draft, draft.open("wb") as handle:
        if Path(path).suffix.lower() in _TORCH_SUFFIXES:
            torch.save(tensors, handle)
        else:
            handle.write(save(tensors, {"format": "pt"}))


def _unpickled_data(file: Path) -> Any:
    ignored: list[Any] = [(_Ignored, name) for name in _BESIDE_WEIGHTS]
    try:
        # A handle, since torch.load would otherwise choose its reader by the file's name.
        with torch.serialization.safe_globals(ignored), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with file.open("rb") as handle:
                return torch.load(handle, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        if "TorchScript" in str(error):
            raise DagnormError(f"{file} is a TorchScript program. {_SAVE_STATE}") from None
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise DagnormError(
                f"{file} holds a pickled object ({found[1]}), as a whole saved model does. "
                f"Loading it could run code, which dagnorm never does. {_SAVE_STATE}"
            ) from None
        if isinstance(error, pickle.UnpicklingError):  # torch's text advises an unsafe load
            raise ValueError("it is not a pickle of plain tensors") from None
        raise


def _groups(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, State]]:
    if not isinstance(content, Mapping) or len(keys) > _MAX_NESTING:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    if tensors := {key: value for key, value in named.items() if isinstance(value, Tensor)}:
        yield "/".join(keys), tensors
    for key, value in named.items():
        yield from _groups(value, (*keys, key))
