"""Opening and replacing files, with errors that a user can act on."""

import os
import signal
import stat
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dagnorm._common.errors import DagnormError, suggestion
from dagnorm.io.guard import check_is_no_input, declare_input

PathLike = str | os.PathLike[str]

_LFS_POINTER_START = b"version https://git-lfs"
_FATAL_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
# The suffixes under which each kind of file may be written. An unknown suffix is allowed too.
_SUFFIXES = {
    "page": ".html .htm",
    "model": ".dagnorm .safetensors .bin",
    "table": ".csv .tsv .parquet .txt",
    "edge list": ".csv .txt",
    "result": ".txt .csv",
    "ONNX model": ".onnx",
    "exported program": ".pt2",
    "checkpoint": ".safetensors .pt .pth .bin .ckpt .tar",
}
# Suffixes that promise a format which dagnorm does not write.
_OTHER_SUFFIXES = (
    ".json .jsonl .xml .yaml .yml .md .tex .pdf .png .jpg .jpeg .svg .docx .xlsx .xlsm .xlsb .xls "
    ".ods .feather .arrow .pq .orc .db .sqlite .npy .npz .h5 .hdf5 .pkl .pickle .joblib .pt2 .ort "
    ".keras .tflite .pb .gguf .py .ipynb .zip .7z .gz .tgz .bz2 .xz .zst"
)


def expanded(path: PathLike) -> Path:
    """Expand ``~``. As in a shell, the ``~name`` of no known user is an ordinary name."""
    return Path(os.path.expanduser(path))


def existing_file(path: PathLike, what: str, *, max_bytes: int | None = None) -> Path:
    """Return ``path`` if it is a readable file that is neither empty nor too large.

    Every reader calls this first. Within a command, it protects the file from being replaced.
    """
    file = expanded(path)
    try:
        if file.is_dir():
            raise DagnormError(f"{file} is a folder. Give the path of the {what}.")
        if not file.is_file():
            nearby = os.listdir(file.parent) if file.parent.is_dir() else []
            hint = suggestion(file.name, nearby) or " Check the path."
            raise DagnormError(f"There is no {what} at {file}.{hint}")
        with file.open("rb") as handle:
            if handle.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
                raise DagnormError(f"{file} is a Git LFS pointer. Fetch it with git lfs pull.")
            size = handle.seek(0, os.SEEK_END)
    except OSError as error:
        raise DagnormError(
            f"Cannot read {file}: {error.strerror}. Check the path and its permissions."
        ) from None
    declare_input(file)
    if size == 0:
        raise DagnormError(f"{file} is empty. Save the {what} again.")
    if max_bytes is not None and size > max_bytes:
        raise DagnormError(
            f"{file} holds {size / 2**20:,.0f} MiB, past the limit of {max_bytes / 2**20:,.0f} MiB "
            f"for this kind of {what}. Use a smaller file, or pass the data from Python."
        )
    return file


def check_writable(path: PathLike, kind: str | None = None) -> Path:
    """Refuse a destination that cannot be written, or whose name promises another format.

    ``kind`` is what will be written, as a key of ``_SUFFIXES``.
    """
    target = Path(os.path.realpath(expanded(path)))
    try:
        if not stat.S_ISREG(target.stat().st_mode):
            raise DagnormError(f"{path} is a folder or a device. Give a file name to write to.")
        if not os.access(target, os.W_OK):
            raise DagnormError(f"{path} is read-only. Give a new file name to write to.")
    except FileNotFoundError:
        pass
    except OSError as error:
        raise DagnormError(f"Cannot write {path}: {error.strerror}. Check the path.") from None
    if not os.path.isdir(target.parent):
        raise DagnormError(f"The folder {target.parent} does not exist. Create it first.")
    if not os.access(target.parent, os.W_OK):
        raise DagnormError(f"The folder {target.parent} is read-only. Write somewhere else.")
    if kind:
        _check_suffix(path, kind)
    return target


def _check_suffix(path: PathLike, kind: str) -> None:
    suffix, allowed = Path(path).suffix.lower(), _SUFFIXES[kind].split()
    known = " ".join([*_SUFFIXES.values(), _OTHER_SUFFIXES]).split()
    if suffix in known and suffix not in allowed:
        raise DagnormError(
            f"The {kind} would not be the {suffix} file that the name {path} promises. End the "
            f"name in {' or '.join(allowed[:3])}."
        )


@contextmanager
def replacing(path: PathLike, kind: str | None = None) -> Iterator[Path]:
    """Yield a private draft to write. It replaces ``path`` only if the block ends normally."""
    target = check_writable(path, kind)
    check_is_no_input(target)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with _removed_afterwards(draft):
            draft.touch(exist_ok=False)  # only to learn the permissions that a new file gets here
            mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
            draft.unlink()
            draft.touch(0o600, exist_ok=False)
            yield draft
            with draft.open("ab") as handle:
                os.fsync(handle.fileno())
            draft.chmod(mode)
            draft.replace(target)
    except OSError as error:
        raise DagnormError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file is untouched; "
            "free some space or write somewhere else."
        ) from None


@contextmanager
def _removed_afterwards(draft: Path) -> Iterator[None]:
    """Remove the draft when the block ends, or when a signal ends the process inside it."""

    def remove() -> None:
        with suppress(OSError):
            draft.unlink()

    def terminate(number: int, _: object) -> None:
        remove()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # Only the main thread may set a handler, and a program's own handlers stay.
    fatal = []
    if threading.current_thread() is threading.main_thread():
        fatal = [number for number in _FATAL_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, terminate)
    try:
        yield
    finally:
        remove()
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
