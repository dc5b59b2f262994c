"""Writing a table of results, in which a user's text stays text."""

from __future__ import annotations

import csv
import re
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from dagnorm._common.document import printable
from dagnorm.io.disk import PathLike, replacing

_FORMULA = re.compile(r"(?![+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\Z)\s*[-=+@－＝＋＠]")


def write_table(frame: pd.DataFrame, path: PathLike) -> None:
    """Write a frame without its index: as Parquet or TSV if the name says so, and else as CSV."""
    suffix = Path(path).suffix.lower()
    with replacing(path) as draft:
        if suffix == ".parquet":
            frame.to_parquet(draft, index=False)
        else:
            with draft.open("w", encoding="utf-8", newline="") as file:
                write_csv(frame, file, "\t" if suffix == ".tsv" else ",")


def write_csv(frame: pd.DataFrame, stream: TextIO, separator: str = ",") -> None:
    """Write CSV in which no cell starts a row, a formula or a terminal sequence."""
    escape = partial(_escaped, terminal=stream.isatty())
    safe = frame.apply(lambda cells: cells if cells.dtype.kind in "biuf" else cells.map(escape))
    safe = safe.rename(columns=escape)
    # The csv module quotes a cell for a line feed, but not for a carriage return alone.
    texts = [safe.columns, *(cells for _, cells in safe.items() if cells.dtype.kind not in "biuf")]
    returns = any("\r" in str(cell) for cells in texts for cell in cells.unique())
    quoting = csv.QUOTE_NONNUMERIC if returns else csv.QUOTE_MINIMAL
    safe.to_csv(stream, sep=separator, index=False, lineterminator="\n", quoting=quoting)


def _escaped(cell: Any, terminal: bool) -> Any:
    """Spell out control characters, and put an apostrophe before what looks like a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell) if terminal else "\r".join(map(printable, cell.split("\r")))
    return f"'{text}" if _FORMULA.match(text) else text
