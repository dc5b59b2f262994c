"""Reading PyTorch's pickles as plain data. Nothing that a file names is imported or run."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

# Harmless objects that training scripts save beside the weights. Each is read as an `Unread`.
_BESIDE_WEIGHTS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{core}.{name}"
        for core in ("core", "_core")
        for name in ("multiarray.scalar", "multiarray._reconstruct", "numeric._frombuffer")
    ),
    *(f"pathlib.{m}{name}Path" for m in ("", "_local.") for name in ("Posix", "Windows")),
)


class HoldsCode(Exception):
    """A pickle names a class or a function that is not one of plain data."""


class Unread:
    """A placeholder for a harmless object that no weight needs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_pickle(file: Path) -> Any:
    """Return what `torch.save` or `pickle.dump` wrote, if it is tensors and plain containers."""
    # A handle, since torch.load would otherwise choose its reader by the file's name.
    with file.open("rb") as handle:
        return _read(handle)


def _read(handle: IO[bytes]) -> Any:
    unread: list[Any] = [(Unread, name) for name in _BESIDE_WEIGHTS]
    try:
        with torch.serialization.safe_globals(unread):
            return torch.load(handle, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # PyTorch's safe reader knows only protocol 2, so go on with our own. A TorchScript
        # program, which torch.load would run, raises another error and never gets here.
        handle.seek(0)
    is_archive = handle.read(2) == b"PK"
    handle.seek(0)
    if not is_archive and not isinstance(first := _DataUnpickler(handle).load(), int):
        return first  # from pickle.dump: a file of torch.save starts with a magic number
    handle.seek(0)
    module = SimpleNamespace(
        __name__=__name__,
        Unpickler=_DataUnpickler,
        load=lambda file, **how: _DataUnpickler(file, **how).load(),
    )
    return torch.load(handle, map_location="cpu", weights_only=False, pickle_module=module)


_BUILDERS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.storage._load_from_bytes": lambda data: _read(io.BytesIO(data)),
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    **dict.fromkeys(["builtins.set", "__builtin__.set"], set),
    **dict.fromkeys(["builtins.complex", "__builtin__.complex"], complex),
    **{
        f"torch._utils._rebuild_{kind}": getattr(torch._utils, f"_rebuild_{kind}")
        for kind in ("tensor", "tensor_v2", "tensor_v3", "parameter")
    },
}


class _DataUnpickler(pickle._Unpickler):
    """An unpickler of any protocol that resolves only the names of plain data.

    It extends the Python unpickler, as the C one allocates any size that a damaged file states.
    """

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if full in _BUILDERS:  # a fresh wrapper, since a pickle can set attributes on what it gets
            return lambda *arguments: _BUILDERS[full](*arguments)
        if full in _BESIDE_WEIGHTS:
            return type("Unread", (Unread,), {})
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module in ("torch", "torch.storage") and name.endswith("Storage"):
            return torch.serialization.StorageType(name.replace("Untyped", "Byte"))
        raise HoldsCode(full)
