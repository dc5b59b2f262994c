"""``dagnorm fit``: from a table to a saved model, its accuracy and its certificate."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import dagnorm as dn
from dagnorm._common.document import Paragraph
from dagnorm._common.errors import DagnormError, recording_notices
from dagnorm._common.wording import argument
from dagnorm.cli.output import JsonFlag, ReportOption, check_output, deliver
from dagnorm.cli.table_options import (
    DeltaOption,
    DetailsFlag,
    TableArgument,
    with_reading_flags,
)
from dagnorm.io.tables.options import Options

_SIGNS = {"1": 1, "+1": 1, "+": 1, "-1": -1, "-": -1}


def _column(help: str) -> Any:
    return typer.Option(metavar="COLUMN", help=help)


def _columns(help: str) -> Any:
    return _column(f"{help} Repeat for several.")


def _range(help: str) -> Any:
    return typer.Option(metavar="LOW HIGH", help=help)


@with_reading_flags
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
    loss: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For numbers: squared_error (the default); poisson for counts; gamma for positive "
            "amounts; tweedie for amounts with zeros; or quantile.",
        ),
    ] = None,
    exposure: Annotated[
        str | None, _column("It multiplies the prediction, under poisson, gamma or tweedie.")
    ] = None,
    power: Annotated[
        float | None, typer.Option(help="The tweedie loss's power, from 1 to 2. Default: 1.5.")
    ] = None,
    quantile: Annotated[
        float | None, typer.Option(help="The quantile loss's quantile. Default: 0.5.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="For two classes: predict the rarer above this probability."),
    ] = None,
    monotone: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=SIGN",
            help="age=1: the prediction never falls as age rises. age=-1: it never rises. For two "
            "classes, the probability of the later one in sorted order. Repeat for more columns.",
        ),
    ] = None,
    holdout: Annotated[
        float,
        typer.Option(metavar="SHARE", help="The rows set aside to score and certify the model."),
    ] = 0.2,
    select: Annotated[
        str,
        typer.Option(
            metavar="GOAL",
            help="accuracy, or certificate for a small model with a guarantee from its training "
            "rows.",
        ),
    ] = "accuracy",
    weight: Annotated[str | None, _column("Each row's weight in training.")] = None,
    group: Annotated[str | None, _column("Hold out whole groups, such as patients.")] = None,
    order_by: Annotated[
        str | None, _column("Score on the latest rows by this, then fit on all.")
    ] = None,
    architecture: Annotated[
        str,
        typer.Option(metavar="NAME", help="auto, two_layer, fully_connected, resnet or densenet."),
    ] = "auto",
    lam: Annotated[
        str, typer.Option(metavar="LAMBDA", help="The penalty: a number, auto or theory.")
    ] = "auto",
    base: Annotated[float, typer.Option(help="The factor for each ReLU on a path.")] = 3,
    width: Annotated[int, typer.Option(help="The most ReLUs in each layer or block.")] = 64,
    depth: Annotated[
        int | None, typer.Option(help="The layers or blocks, but for two_layer. Default: 2.")
    ] = None,
    delta: DeltaOption = 0.05,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the split and model.")] = 0,
    x_range: Annotated[
        tuple[float, float] | None,
        _range("Clip numeric columns to this, and not to their range in training."),
    ] = None,
    y_range: Annotated[
        tuple[float, float] | None, _range("The limits of labels and predictions.")
    ] = None,
    numeric: Annotated[list[str] | None, _columns("Read it as numbers.")] = None,
    categorical: Annotated[list[str] | None, _columns("Read it as categories.")] = None,
    date: Annotated[list[str] | None, _columns("Read it as dates.")] = None,
    ignore: Annotated[list[str] | None, _columns("Leave it out.")] = None,
    *,
    reading: Options,
    seconds: Annotated[
        float | None, typer.Option(help="A time limit for the fit. It keeps the best model so far.")
    ] = None,
    jobs: Annotated[int, typer.Option(help="The cores to train on; -1 uses them all.")] = -1,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to train.")] = "cpu",
    details: DetailsFlag = False,
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Train a small network on a table, save it, and certify it."""
    from dagnorm.io.tables.reading import read_overrides
    from dagnorm.io.tables.roles import Roles, read_roles
    from dagnorm.io.tables.schema import kind_of
    from dagnorm.tabular.estimators.settings import Settings, check_settings
    from dagnorm.tabular.features.encoding import MOST_FEATURES

    check_output(output, "model")
    settings: dict[str, Any] = {
        "architecture": architecture,
        "monotonic_cst": _read_directions(monotone) if monotone else None,
        "lam": _number_or_word(lam),
        "select": select,
        "base": base,
        "width": width,
        **_given(depth=depth),
        "holdout": holdout,
        "x_range": x_range,
        "delta": delta,
        "device": device,
        "seconds": seconds,
        "n_jobs": jobs,
        "verbose": sys.stderr.isatty(),
        "random_state": seed,
    }
    for_numbers = _given(
        loss=loss, exposure=exposure, power=power, quantile=quantile, y_range=y_range
    )
    for_classes = _given(threshold=threshold)
    check_settings(Settings(**settings))  # before a large table is read
    _refuse_idle_flags(settings, for_numbers)
    if exposure is not None and exposure in (weight, group, target):
        raise DagnormError(
            f"{exposure!r} is the exposure, which already weights the rows, so it can play no "
            "other part. Name it only once."
        )
    numeric = [*(numeric or ()), *filter(None, [exposure])]
    roles = Roles(
        target, weight, group, order_by, *read_overrides(numeric, categorical, date, ignore)
    )
    if not task and for_classes:
        task = "classification"
    elif not task and loss:
        task = "regression"
    with recording_notices() as notices:
        rows = read_roles(table, roles, task, reading, MOST_FEATURES)
    if misplaced := list(for_numbers if rows.has_classes else for_classes):
        held, wanted = ("classes", "numbers") if rows.has_classes else ("numbers", "classes")
        raise DagnormError(
            f"{argument(misplaced[0])} is for {wanted}, and {target!r} holds {held}. Drop it."
        )
    features = rows.X.drop(columns=exposure or [], errors="ignore")
    if x_range and not any(kind_of(cells) == "number" for _, cells in features.items()):
        raise DagnormError("--x-range has no effect, as no feature is a number. Leave it out.")
    estimator = (
        dn.PathNormClassifier(**settings, **for_classes)
        if rows.has_classes
        else dn.PathNormRegressor(**settings, **for_numbers)
    )
    found = dn.evaluate(estimator, rows.X, rows.y, rows.weights, rows.groups, order=rows.order)
    estimator.save(output)
    source = "standard input" if str(table) == "-" else table.name
    document = found.document(source, notices)
    saved = Paragraph("", f"The model is saved as {output}, for dagnorm predict and export.")
    document = replace(document, blocks=[*document.blocks, saved])
    data = {"table": str(table), "model": str(output), **found.to_json()}
    deliver(document.unfolded() if details else document, data, as_json=as_json, report=report)


def _refuse_idle_flags(settings: dict[str, Any], for_numbers: dict[str, Any]) -> None:
    """Refuse a flag that the other flags leave without effect."""
    for name, loss in ("power", "tweedie"), ("quantile", "quantile"):
        if name in for_numbers and for_numbers.get("loss") != loss:
            raise DagnormError(f"--{name} has no effect without --loss {loss}. Add that.")
    architecture, is_lam_fixed = settings["architecture"], settings["lam"] != "auto"
    has_depth = "depth" in settings
    if settings["select"] == "certificate" and (
        architecture != "auto" or is_lam_fixed or has_depth
    ):
        raise DagnormError(
            "--architecture, --lam and --depth have no effect with --select certificate, which "
            "chooses its own network. Leave them out."
        )
    if has_depth and (architecture == "two_layer" or (architecture == "auto" and is_lam_fixed)):
        raise DagnormError(
            "--depth has no effect on two layers, which are also the default for a fixed --lam. "
            "Pass --architecture densenet, resnet or fully_connected, or leave it out."
        )


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _read_directions(given: list[str]) -> dict[str, int]:
    directions: dict[str, int] = {}
    for text in given:
        name, _, sign = text.rpartition("=")
        if not name or sign not in _SIGNS:
            raise DagnormError(
                f"--monotone takes a column and a sign, such as {name or text}=1 for rising or "
                f"{name or text}=-1 for falling, not {text!r}."
            )
        if directions.setdefault(name, _SIGNS[sign]) != _SIGNS[sign]:
            raise DagnormError(f"--monotone gives {name!r} both directions. Keep one.")
    return directions


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
