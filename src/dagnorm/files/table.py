"""Tables as people save them, read into typed columns; and CSV that is safe in a spreadsheet."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm.errors import DagnormError, notify
from dagnorm.files.columns import categories, infer
from dagnorm.files.delimited import MAX_BYTES, read_delimited, write_rows
from dagnorm.files.disk import PathLike, existing_file, replacing
from dagnorm.files.grid import Grid, listed, shown
from dagnorm.files.numbers import Numbers, certain, read_numbers
from dagnorm.files.typed_formats import read_parquet, read_workbook

__all__ = ["read_table", "write_csv"]

_TOTAL = re.compile(r"(?:grand |sub)?totals?|sum|summe|gesamt|totale|average|mean|合计|合計|итого")
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")


def read_table(
    path: PathLike,
    *,
    target: str | None = None,
    columns: Mapping[str, Sequence[str] | None] | None = None,
    numeric: Sequence[str] = (),
    categorical: Sequence[str] = (),
    ignore: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet or xlsx file into float64 and categorical columns.

    The frame's index is each row's line in the file, and a missing cell is NaN. Categories are
    text. Messages name the last six options as a command spells them: ``--numeric``,
    ``--categorical``, ``--ignore``, ``--decimal``, ``--encoding`` and ``--sheet``.

    Args:
        target: A numeric column, which comes last, under this name. Rows without it are left out.
        columns: The features of a fitted model: each name with its known categories, or with None
            if it is numeric. The frame has just these, in this order. Without it the types are
            inferred, and ID, date, free-text and empty columns are left out with a notice.
        numeric, categorical, ignore: Columns for which to overrule that inference.
        decimal: "." or ",", for a file whose numbers do not show it.
        encoding: Of a text file that is neither Unicode nor Windows-1252.
        sheet: Of a workbook; by default the first that has the columns.
    """
    targets = [] if target is None else [target]
    grid = _open(path, [*targets, *(columns or ())], encoding, sheet)
    # Look every name up before any work, so that a mistyped one is reported at once.
    wanted = {name: grid.find(name) for name in (*targets, *(columns or ()))}
    if len(set(wanted.values())) < len(wanted):
        raise DagnormError(f"{grid.file} has one column for two of {listed(list(wanted))}. Add it.")
    overruled = {"numeric": numeric, "category": categorical, "ignore": ignore}
    kinds = {grid.find(name): kind for kind, names in overruled.items() for name in names}
    if not len(grid.lines):
        raise DagnormError(f"{grid.file} has a header but no rows. Save the table again.")

    _refuse_units_row(grid)
    grid = _without_total(grid, decimal)
    last: dict[str, Any] = {}
    labelled = np.ones(len(grid.lines), bool)
    if target is not None:
        last[target] = _numeric(grid, wanted[target], read_numbers(grid, wanted[target], decimal))
        labelled = ~np.isnan(last[target])
        kinds[wanted[target]] = "ignore"
        if not labelled.any():
            raise DagnormError(f"{grid.file} has no value of {target!r}. Choose another target.")
        if not labelled.all():
            notify(
                f"Left out {(~labelled).sum():,} of {len(labelled):,} rows, which have no "
                f"{target!r}; the first is {grid.where(int(labelled.argmin()))}."
            )
            grid, last[target] = grid.select(labelled), last[target][labelled]

    if columns is None:
        features = _infer_features(grid, kinds, decimal)
    else:
        features = {
            name: _numeric(grid, wanted[name], read_numbers(grid, wanted[name], decimal))
            if known is None
            else categories(grid, wanted[name], known)
            for name, known in columns.items()
        }
        if empty := [name for name, values in features.items() if pd.isna(values).all()]:
            notify(f"{grid.file} has no values in {listed(empty)}.")
    return pd.DataFrame(features | last, index=pd.Index(grid.lines, name="line"), copy=False)


def write_csv(frame: pd.DataFrame, destination: PathLike | TextIO) -> None:
    """Write a frame, without its index, to a file or a stream.

    Text that a spreadsheet would take for a formula gets an apostrophe before it.
    """
    if isinstance(destination, str | os.PathLike):
        with replacing(destination) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            write_csv(frame, file)
        return
    columns = []
    for _, column in frame.items():
        cells = column.astype(object).where(column.notna(), None).tolist()
        columns.append(cells if column.dtype.kind in "biuf" else map(_inert, cells))
    header = [_inert(name) for name in frame.columns]
    write_rows(destination, chain([header], zip(*columns, strict=True)))


def _inert(cell: object) -> str:
    text = "" if cell is None else str(cell)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if formula else text


def _open(path: PathLike, expected: list[str], encoding: str | None, sheet: str | None) -> Grid:
    """Tell the format by the contents, for files are often saved under the wrong extension."""
    file = existing_file(path, "table", max_bytes=MAX_BYTES)
    data = file.read_bytes()
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(str(file), data, expected, sheet)
    if sheet is not None:
        raise DagnormError(f"{file} is not an xlsx workbook, and has no sheets. Drop --sheet.")
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or data[4:5] < b"\t" or data[4] == 21):
        return read_parquet(str(file), data)
    return read_delimited(str(file), data, expected, encoding)


def _infer_features(grid: Grid, kinds: dict[int, str], decimal: str | None) -> dict[str, Any]:
    features: dict[str, Any] = {}
    unused: list[str] = []
    for column, name in enumerate(grid.names):
        kind = kinds.get(column)
        if kind in (None, "numeric"):
            numbers = read_numbers(grid, column, decimal)
            kind = kind or infer(grid, column, numbers)
        if kind == "numeric":
            remedy = "; or, if these are categories, pass --categorical " + shown(name)
            features[name] = _numeric(grid, grid.find(name), numbers, remedy)
        elif kind == "category":
            features[name] = categories(grid, grid.find(name), None)
        elif kind != "ignore":
            unused.append(f"{shown(name)} ({kind})")
    left_out = ", ".join(unused[:20]) + (f" and {len(unused) - 20} more" if unused[20:] else "")
    remedy = "To use such a column, name it with --numeric or --categorical."
    if not features:
        cause = f"all it has is {left_out}. {remedy}" if unused else "add one beside the target."
        raise DagnormError(f"{grid.file} has no column to learn from: {cause}")
    if unused:
        notify(f"{grid.file}: left out {left_out}. {remedy}")
    return features


def _numeric(grid: Grid, column: int, numbers: Numbers, remedy: str = "") -> NDArray[np.float64]:
    values, cells = certain(grid, column, numbers, remedy), grid.columns[column]
    name = shown(grid.names[column])
    if numbers.unit:
        how = "as fractions, 50% as 0.5" if numbers.unit == "%" else f"without {numbers.unit!r}"
        notify(f"{grid.file}: read the numbers in {name} {how}.")
    gaps = np.flatnonzero(np.isnan(values))
    if len(marked := gaps[~np.isin(cells[gaps], ["", "NA", "NaN", "nan"])]):
        notify(
            f"{grid.where(marked[0])}: read {shown(cells[marked[0]])} in {name} as a missing "
            f"number ({len(marked):,} in all)."
        )
    return values


def _refuse_units_row(grid: Grid) -> None:
    """A first row with a sign or word over every numeric column is a part of the header."""
    if any(re.fullmatch(r"[^A-Za-z]*\d[^A-Za-z]*", column[0]) for column in grid.columns):
        return
    head = grid.select(slice(20))
    read = [read_numbers(head, column, None) for column in range(len(grid.columns))]
    numeric = [(j, n) for j, n in enumerate(read) if np.isfinite(n.values[1:]).sum() > 2]
    marked = [
        grid.columns[j][0] for j, n in numeric if np.isnan(n.values[0]) and not n.words[1:].any()
    ]
    if (
        len(marked) == len(numeric)
        and sum(map(bool, marked)) > 1
        and any(n.words[0] for _, n in numeric)
    ):
        raise DagnormError(
            f"{grid.where(0)} has {listed(list(filter(None, marked)))} where the rows below have "
            "numbers. If it is a row of units or a second header, delete it."
        )


def _without_total(grid: Grid, decimal: str | None) -> Grid:
    """Drop the last rows that sum up the others. A label is no proof: it may be a category."""
    for _ in range(3):
        last = [column[-1] for column in grid.columns]
        label = next((cell for cell in last if _TOTAL.fullmatch(cell.lower().rstrip(": "))), None)
        if len(grid.lines) < (3 if label else 6) or not (label or "" in last):
            break
        verdicts = (_sums_up(grid, j, decimal, bool(label)) for j, cell in enumerate(last) if cell)
        checked = (verdict for verdict in verdicts if verdict is not None)
        if not (any(checked) if label else next(checked, False) and all(checked)):
            if label and (grid.columns[last.index(label)] == label).sum() == 1:
                notify(f"{grid.where(-1)} says {shown(label)}, but does not add up, so it is data.")
            break
        notify(f"{grid.where(-1)}: left out a row of totals.")
        grid = grid.select(slice(-1))
    return grid


def _sums_up(grid: Grid, column: int, decimal: str | None, labelled: bool) -> bool | None:
    """Whether the last cell is the sum of those above, or None if it is no number."""
    values = read_numbers(grid, column, decimal).values
    last, above = values[-1], values[:-1][~np.isnan(values[:-1])]
    if np.isnan(last):
        return None if labelled else False
    if np.count_nonzero(above) < (2 if labelled else 5):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        summaries = [above.sum()]
        if labelled and len(above) >= 10 and above.min() < above.max():
            label_seen = any((c[:-1] == c[-1]).any() for c in grid.columns if c[-1].isalpha())
            summaries += [] if label_seen else [above.mean()]
        return bool(np.isclose(summaries, last, rtol=1e-3 if labelled else 1e-9, atol=0).any())
