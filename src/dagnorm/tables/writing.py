"""CSV that is safe in a spreadsheet."""

from __future__ import annotations

import os
import re
from typing import Any, TextIO

import pandas as pd

from dagnorm.files.disk import PathLike, replacing

_FORMULA = re.compile(r"(?![+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\Z)\s*[-=+@]")


def write_csv(frame: pd.DataFrame, destination: PathLike | TextIO) -> None:
    """Write a frame without its index. Text that looks like a formula gets an apostrophe first."""
    if isinstance(destination, str | os.PathLike):
        with replacing(destination) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            return write_csv(frame, file)
    safe = frame.apply(lambda cells: cells if cells.dtype.kind in "biuf" else cells.map(_inert))
    return safe.rename(columns=_inert).to_csv(destination, index=False, lineterminator="\n")


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
