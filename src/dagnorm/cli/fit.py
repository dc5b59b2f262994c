"""``dagnorm fit``: from a table to a saved model, its accuracy and its certificate."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import dagnorm as dn
from dagnorm.cli.output import JsonFlag, ReportOption, check_output, deliver
from dagnorm.cli.table_options import (
    DayfirstOption,
    DecimalOption,
    DeltaOption,
    DetailsFlag,
    EncodingOption,
    HeaderOption,
    SheetOption,
    TableArgument,
)
from dagnorm.document import Paragraph
from dagnorm.errors import DagnormError, DagnormWarning

_TYPES = (
    "Which columns are numbers, categories or left out was read from the whole file, and is taken "
    "as known beforehand."
)


def _column(help: str) -> Any:
    return typer.Option(metavar="COLUMN", help=help)


def _columns(help: str) -> Any:
    return _column(f"{help} Repeat for several.")


def _range(help: str) -> Any:
    return typer.Option(metavar="LOW HIGH", help=f"{help} Default: that of the training rows.")


def fit(
    table: TableArgument,
    target: Annotated[str, _column("The numbers or classes to predict.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="MODEL", help="The model file to write.")
    ],
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="regression or classification. Default: classes if the target is text or boolean.",
        ),
    ] = None,
    holdout: Annotated[
        float,
        typer.Option(
            metavar="SHARE",
            help="The rows set aside to score and certify the model. With 0, a small model is "
            "chosen for its certificate on the training rows.",
        ),
    ] = 0.2,
    weight: Annotated[str | None, _column("Each row's weight in training.")] = None,
    group: Annotated[str | None, _column("Hold out whole groups, such as patients.")] = None,
    order_by: Annotated[str | None, _column("Hold out the latest rows by this.")] = None,
    architecture: Annotated[
        str, typer.Option(metavar="NAME", help="two_layer, fully_connected, resnet or densenet.")
    ] = "two_layer",
    lam: Annotated[
        str, typer.Option(metavar="LAMBDA", help="The penalty: a number, auto or theory.")
    ] = "auto",
    base: Annotated[float, typer.Option(help="The factor for each ReLU on a path.")] = 3,
    width: Annotated[int, typer.Option(help="The ReLUs of each network that is trained.")] = 64,
    depth: Annotated[int, typer.Option(help="The layers or blocks, but for two_layer.")] = 2,
    delta: DeltaOption = 0.05,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the split and model.")] = 0,
    x_range: Annotated[tuple[float, float] | None, _range("Clip numeric columns to this.")] = None,
    y_range: Annotated[tuple[float, float] | None, _range("Clip the labels to this.")] = None,
    numeric: Annotated[list[str] | None, _columns("Read it as numbers.")] = None,
    categorical: Annotated[list[str] | None, _columns("Read it as categories.")] = None,
    ignore: Annotated[list[str] | None, _columns("Leave it out.")] = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    dayfirst: DayfirstOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    jobs: Annotated[int, typer.Option(help="The cores to train on; -1 uses them all.")] = -1,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to train.")] = "cpu",
    details: DetailsFlag = False,
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Train a small network on a table, save it, and certify it."""
    from dagnorm.cli.training_rows import Roles, read_training_rows
    from dagnorm.tables.grid import Options

    check_output(output, "model")
    settings: dict[str, Any] = {
        "architecture": architecture,
        "lam": _number_or_word(lam),
        "select": "accuracy" if holdout else "certificate",
        "base": base,
        "width": width,
        "depth": depth,
        "holdout": holdout,
        "x_range": x_range,
        "delta": delta,
        "device": device,
        "n_jobs": jobs,
        "random_state": seed,
    }
    _check(settings)
    told = {"number": numeric, "category": categorical, "ignore": ignore}
    kinds = {name: kind for kind, names in told.items() for name in names or ()}
    options = Options(header, decimal, dayfirst, encoding, sheet)
    with _noted() as notices:
        rows = read_training_rows(
            table, Roles(target, weight, group, order_by), task, kinds, options
        )
        if rows.has_classes and y_range:
            raise DagnormError(f"--y-range is for numbers, and {target!r} holds classes. Drop it.")
        estimator: Any = (
            dn.PathNormClassifier(**settings)
            if rows.has_classes
            else dn.PathNormRegressor(**settings, y_range=y_range)
        )
        estimator.fit(rows.X, rows.y, rows.weights, rows.groups, order=rows.order)
    from dagnorm.report.summary import FitReport

    found = FitReport.of(estimator, rows.X, rows.y, rows.weights, [_TYPES])
    estimator.save(output)
    source = "standard input" if str(table) == "-" else table.name
    document = found.document(source, notices)
    saved = Paragraph("", f"The model is saved as {output}, for dagnorm predict and export.")
    document = replace(document, blocks=[*document.blocks, saved])
    data = {"table": str(table), "model": str(output), **found.to_json()}
    deliver(document.unfolded() if details else document, data, as_json=as_json, report=report)


def _check(settings: dict[str, Any]) -> None:
    """Refuse a bad option before a large table is read."""
    from dagnorm.estimators.settings import Settings

    Settings(**settings, folds=2, steps=None, categories=None)


@contextmanager
def _noted() -> Iterator[list[str]]:
    """Show notices as usual, and keep them for the page."""
    notices, show = [], warnings.showwarning

    def keep(message: Warning | str, category: type[Warning], *more: Any, **named: Any) -> None:
        if issubclass(category, DagnormWarning):
            notices.append(str(message))
        show(message, category, *more, **named)

    with warnings.catch_warnings():
        warnings.showwarning = keep
        yield notices


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
