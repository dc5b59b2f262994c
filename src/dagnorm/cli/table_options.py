"""The arguments by which ``fit``, ``predict`` and ``certify`` name a table and a saved model."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from dagnorm._common.errors import DagnormError
from dagnorm.io.tables.options import Options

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


def _switch_flag(flags: str, help: str) -> Any:
    return Annotated[bool | None, typer.Option(flags, help=help, show_default=False)]


def _value_flag(kind: Any, metavar: str, help: str) -> Any:
    return Annotated[kind | None, typer.Option(metavar=metavar, help=help)]


_READING_FLAGS = {
    "header": _switch_flag(
        "--header/--no-header",
        "--no-header numbers the columns from 1. --header takes names that look like data.",
    ),
    "decimal": _value_flag(str, "MARK", "'.' or ',', if the table's numbers do not show it."),
    "dayfirst": _switch_flag(
        "--dayfirst/--no-dayfirst",
        "Whether 01/02/2024 is in February, if the table's dates do not show it.",
    ),
    "yearfirst": _switch_flag("--yearfirst", "Read 24/02/01 as a date in 2024."),
    "century": _value_flag(int, "YEAR", "Two-digit years fall in the hundred years from this one."),
    "timezone": _value_flag(
        str, "NAME", "Of times without a zone, where they meet times with one."
    ),
    "encoding": _value_flag(str, "NAME", "Of text that is neither Unicode nor Windows-1252."),
    "sheet": _value_flag(str, "NAME", "A workbook's sheet."),
}


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that say how to read a table, in place of its ``reading``.

    Every command that reads a table has them all, so any remedy that the reader names is there.
    """

    @wraps(command)
    def with_flags(**given: Any) -> None:
        flags = {name: given.pop(name) for name in _READING_FLAGS}
        command(**given, reading=Options(**flags))

    # Typer makes the flags from the signature.
    parameters = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if parameter.name != "reading":
            parameters.append(parameter)
            continue
        for name, annotation in _READING_FLAGS.items():
            parameters.append(parameter.replace(name=name, annotation=annotation, default=None))
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {it.name: it.annotation for it in parameters}
    return with_flags


def require_names(named: bool) -> None:
    if not named:
        raise DagnormError(
            "This model was fitted on an array, so it has no column names to look for in a "
            "table. Fit it on a DataFrame, or use it from Python."
        )
