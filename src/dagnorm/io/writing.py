"""Writing a table of results, in which a user's text stays text."""

from __future__ import annotations

import csv
import re
from functools import partial
from pathlib import Path
from typing import TextIO

import pandas as pd

from dagnorm._common.document import printable
from dagnorm.io.disk import PathLike, replacing

# What a spreadsheet would run: a cell that starts with - = + or @, unless it is just a number.
_FORMULA = re.compile(r"(?![+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\Z)\s*[-=+@－＝＋＠]")
_NUMERIC_KINDS = "biuf"  # NumPy's codes for booleans, integers and floats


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
    escape = partial(_escape_cell, terminal=stream.isatty())
    safe = frame.apply(
        lambda cells: cells if cells.dtype.kind in _NUMERIC_KINDS else cells.map(escape)
    )
    safe = safe.rename(columns=escape)
    # The csv module quotes a cell for a line feed, but not for a carriage return alone.
    texts = [
        safe.columns,
        *(cells for _, cells in safe.items() if cells.dtype.kind not in _NUMERIC_KINDS),
    ]
    has_returns = any("\r" in str(cell) for cells in texts for cell in cells.unique())
    quoting = csv.QUOTE_NONNUMERIC if has_returns else csv.QUOTE_MINIMAL
    safe.to_csv(stream, sep=separator, index=False, lineterminator="\n", quoting=quoting)


def _escape_cell(cell: object, terminal: bool) -> object:
    """Spell out control characters, and put an apostrophe before what looks like a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell) if terminal else "\r".join(map(printable, cell.split("\r")))
    return f"'{text}" if _FORMULA.match(text) else text
