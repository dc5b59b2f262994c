"""Keeping a command's outputs off its inputs, and off each other.

A command declares its outputs before it starts. Every reader in dagnorm opens its file through
`disk.existing_file`, which declares an input. Outside a command, these functions do nothing.

What a user's own code reads cannot be known. So a command that runs such code may replace only a
file that carries dagnorm's `MARK`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from dagnorm._common.errors import DagnormError

MARK = "Written by dagnorm"
"""In the footer of a page, the metadata of safetensors, and the comment of a zip archive."""

_MARK_WITHIN = 256  # bytes from either end of the file
_STANDARD_STREAMS = 0, 1, 2

FileId = tuple[int, int]
"""A file's device and inode, which all its names and links share."""


@dataclass
class _CommandFiles:
    inputs: set[FileId | None]
    outputs: list[Path] = field(default_factory=list)


_FILES: ContextVar[_CommandFiles | None] = ContextVar("files of this command", default=None)


@contextmanager
def guarding_files() -> Iterator[None]:
    """Run a command. A file that is redirected to a standard stream counts as an input."""
    token = _FILES.set(_CommandFiles(set(map(_file_id, _STANDARD_STREAMS))))
    try:
        yield
    finally:
        _FILES.reset(token)


def declare_input(file: Path) -> None:
    """Note a file that is about to be read, and refuse if it is also an output."""
    if (files := _FILES.get()) is not None:
        files.inputs.add(_file_id(file))
        for output in files.outputs:
            check_is_no_input(output)


def declare_output(target: Path) -> None:
    """Note a file that will be written, so that a clash shows before the work and not after."""
    if (files := _FILES.get()) is not None:
        if target in files.outputs:
            raise DagnormError(f"One output would overwrite another at {target}. Give two names.")
        check_is_no_input(target)
        files.outputs.append(target)


def check_is_no_input(target: Path) -> None:
    files, file_id = _FILES.get(), _file_id(target)
    if files is not None and file_id is not None and file_id in files.inputs:
        raise DagnormError(
            f"That would overwrite {target}, which this command uses. Give a new file name to "
            "write to."
        )


def check_outputs_are_marked() -> None:
    """Before a user's code runs, refuse to replace any file that dagnorm did not write."""
    if (files := _FILES.get()) is None:
        return
    for output in files.outputs:
        if output.exists() and output.stat().st_size > 0 and not _has_mark(output):
            raise DagnormError(
                f"That would overwrite {output}, which your model's code may read. Give a new "
                "file name to write to, or delete that file first."
            )


def _has_mark(file: Path) -> bool:
    with file.open("rb") as handle:
        start = handle.read(_MARK_WITHIN)
        handle.seek(max(0, file.stat().st_size - _MARK_WITHIN))
        end = handle.read()
    return MARK.encode() in start or MARK.encode() in end


def _file_id(file: Path | int) -> FileId | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino
