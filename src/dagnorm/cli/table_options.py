"""The arguments by which ``fit``, ``predict`` and ``certify`` name a table and a saved model."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument
from dagnorm.io.tables.options import Options
from dagnorm.io.tables.schema import Field, Kind

if TYPE_CHECKING:
    import pandas as pd

    from dagnorm.io.tables.grid import Grid
    from dagnorm.tabular.estimators.base import PathNormEstimator

TableArgument = Annotated[
    Path,
    typer.Argument(
        metavar="TABLE", help="A CSV, TSV, Parquet or Excel file, or - for standard input."
    ),
]
SavedArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model that fit saved.")]
DeltaOption = Annotated[float, typer.Option(help="The probability that the certificate fails.")]
DetailsFlag = Annotated[
    bool, typer.Option("--details", help="Also print the workings and each bound.")
]


def _switch(flags: str, help: str) -> Any:
    return Annotated[bool | None, typer.Option(flags, help=help, show_default=False)]


def _valued(kind: Any, metavar: str, help: str) -> Any:
    return Annotated[kind | None, typer.Option(metavar=metavar, help=help)]


_READING_FLAGS = {
    "header": _switch(
        "--header/--no-header",
        "--no-header numbers the columns from 1. --header takes names that look like data.",
    ),
    "decimal": _valued(str, "MARK", "'.' or ',', if the table's numbers do not show it."),
    "dayfirst": _switch(
        "--dayfirst/--no-dayfirst",
        "Whether 01/02/2024 is in February, if the table's dates do not show it.",
    ),
    "yearfirst": _switch("--yearfirst", "Read 24/02/01 as a date in 2024."),
    "century": _valued(int, "YEAR", "Two-digit years fall in the hundred years from this one."),
    "timezone": _valued(str, "NAME", "Of times without a zone, where they meet times with one."),
    "encoding": _valued(str, "NAME", "Of text that is neither Unicode nor Windows-1252."),
    "sheet": _valued(str, "NAME", "A workbook's sheet."),
}
_KIND_OF_FLAG = {
    "decimal": "number",
    "dayfirst": "date",
    "yearfirst": "date",
    "century": "date",
    "timezone": "date",
}


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that say how to read a table, in place of its ``reading``.

    Every command that reads a table has them all, so any remedy that the reader names is there.
    """

    @wraps(command)
    def with_flags(**given: Any) -> None:
        flags = {name: given.pop(name) for name in _READING_FLAGS}
        command(**given, reading=Options(**flags))

    parameters = []
    for it in inspect.signature(command, eval_str=True).parameters.values():
        flags = [
            it.replace(name=name, annotation=a, default=None) for name, a in _READING_FLAGS.items()
        ]
        parameters += flags if it.name == "reading" else [it]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {it.name: it.annotation for it in parameters}
    return with_flags


def label_field(name: str, task: str | None) -> Field | None:
    """Return how to read the labels of a ``--task``. Without one, their cells decide."""
    if task not in (None, "regression", "classification"):
        raise DagnormError(f"--task must be regression or classification, not {task!r}.")
    return None if task is None else Field(name, "number" if task == "regression" else "category")


def read_rows(
    estimator: PathNormEstimator, table: Path, reading: Options, target: str | None = None
) -> tuple[pd.DataFrame, Grid]:
    """Read a model's columns, and any labels, by its schema. The grid has the other columns."""
    from dagnorm.io.tables.reading import open_table, read_new_rows

    if not hasattr(estimator, "feature_names_in_"):
        raise DagnormError(
            "This model was fitted on an array, so it has no column names to look for in a "
            "table. Fit it on a DataFrame, or use it from Python."
        )
    schema = estimator.schema_
    if target is None:
        _refuse_idle_flags(reading, {field.kind for field in schema.columns})
    names = [*filter(None, [target]), *schema.names]
    grid = open_table(table, names, reading, keep_empty=target is None)
    expected = {field.name: field for field in schema.columns}
    rows = read_new_rows(grid, expected, target, schema.target)
    return rows, grid.on_lines(rows.index)


def _refuse_idle_flags(reading: Options, kinds: set[Kind]) -> None:
    """Refuse a flag for a kind of column that the model does not have."""
    for name, kind in _KIND_OF_FLAG.items():
        value = getattr(reading, name)
        if value is not None and kind not in kinds:
            raise DagnormError(
                f"{argument(name, value)} would have no effect, since the model has no column of "
                f"{kind}s. Drop it."
            )
