"""Keeping a command's outputs off every file that it reads, and off each other.

No command lists its inputs. Python reports each file that is opened to an audit hook, so the
record also holds what a user's own code reads while it builds a model.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from dagnorm._common.errors import DagnormError

FileId = tuple[int, int]
"""A file's device and inode, which all its names and links share."""


@dataclass
class _Record:
    read: set[FileId | None]
    outputs: dict[Path, FileId | None] = field(default_factory=dict)
    """Each output, and the file that it would replace."""


_RECORD: ContextVar[_Record | None] = ContextVar("files of this command", default=None)


@contextmanager
def guarding_files() -> Iterator[None]:
    """Record the files that are read in this block. The standard streams count among them."""
    _listen()
    token = _RECORD.set(_Record({_file_id(stream) for stream in (0, 1, 2)}))
    try:
        yield
    finally:
        _RECORD.reset(token)


def declare_output(target: Path) -> None:
    """Note a file that will be written, so that a clash shows before the work and not after."""
    if (record := _RECORD.get()) is not None:
        if target in record.outputs:
            raise DagnormError(f"One output would overwrite another at {target}. Give two names.")
        record.outputs[target] = _file_id(target)


@contextmanager
def running_user_code() -> Iterator[None]:
    """Also notice an output that native code reads in this block, as safetensors does.

    No audit hook sees that. But reading a file renews its access time, if that was older than the
    file's content, so each output's is set back first.
    """
    record, watched = _RECORD.get(), []
    for path, file_id in record.outputs.items() if record else ():
        with suppress(OSError):
            os.utime(path, ns=(0, path.stat().st_mtime_ns))
            watched.append((path, file_id, path.stat().st_atime_ns))
    yield
    for path, file_id, before in watched:
        with suppress(OSError):
            if record and path.stat().st_atime_ns != before:
                record.read.add(file_id)


def check_no_input_is_replaced(target: Path | None = None) -> None:
    """Refuse if a declared output, or ``target``, is a file that has been read."""
    if (record := _RECORD.get()) is None:
        return
    outputs = ({target: _file_id(target)} if target else {}) | record.outputs
    if not any(outputs.values()):
        return
    # An import may open only the compiled copy of a module's source.
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    read = record.read | {_file_id(names.get("__file__")) for names in namespaces}
    for path, replaced in outputs.items():
        if replaced is not None and replaced in read:
            raise DagnormError(
                f"That would overwrite {path}, which this command uses. Give a new file name to "
                "write to."
            )


@cache  # a hook cannot be removed
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (record := _RECORD.get()) is not None:
        path, _, flags = arguments
        if not flags & (os.O_WRONLY | os.O_CREAT):
            record.read.add(_file_id(path))


def _file_id(file: Any) -> FileId | None:
    try:
        status = os.stat(file)
    except (OSError, TypeError, ValueError):
        return None
    return status.st_dev, status.st_ino
