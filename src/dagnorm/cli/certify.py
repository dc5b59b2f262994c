"""``dagnorm certify``: bound the true error of a saved model, or of a table's predictions."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dagnorm as dn
from dagnorm.cli.output import JsonFlag, ReportOption, deliver
from dagnorm.cli.table_options import (
    DeltaOption,
    DetailsFlag,
    label_field,
    read_rows,
    with_reading_flags,
)
from dagnorm.document import Folded, Picture
from dagnorm.errors import DagnormError
from dagnorm.tables.options import Options

if TYPE_CHECKING:
    import pandas as pd

    from dagnorm.certificates import Certificate

_MOST_NUMBERED_CLASSES = 20
_FORMS = (
    "Give a model and a table, or one table with --predictions COLUMN and --target COLUMN. "
    "--y-range and --task go with --predictions, as a model knows its own."
)


@with_reading_flags
def certify(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="[MODEL] TABLE",
            help="A model that fit saved and a table of new rows, or just a table of predictions.",
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The labels. Default: the column that fit learnt."),
    ] = None,
    predictions: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Any model's predictions, in place of MODEL."),
    ] = None,
    y_range: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Clip to this, to certify the mean errors and R²."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="regression or classification, if numbers may be either."
        ),
    ] = None,
    delta: DeltaOption = 0.05,
    *,
    reading: Options,
    details: DetailsFlag = False,
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Bound a model's true error from rows not used for training or tuning.

    \b
      dagnorm certify houses.dagnorm new.csv
      dagnorm certify scored.csv --predictions guess --target price
    """
    from dagnorm.certificates.display import describe
    from dagnorm.tables.reading import read_predictions

    if predictions is None and len(files) == 2 and y_range is None and task is None:
        model = dn.load(files[0])
        if (target := target or model.target_name_) is None:
            raise DagnormError(
                f"{files[0]} does not know the name of its labels. Pass --target COLUMN."
            )
        rows, _ = read_rows(model, files[1], reading, target)
        certificate = model.certify(rows, rows[target], delta=delta)
        source = {"model": str(files[0])}
    elif predictions is not None and target is not None and len(files) == 1:
        labels = label_field(target, task)
        predicted, y = read_predictions(files[0], predictions, target, labels, reading)
        certificate = _of_predictions(predicted, y, task, y_range, delta)
        source = {"predictions": predictions}
    else:
        raise DagnormError(_FORMS)

    document = describe(certificate)
    *plain, folded = document.blocks
    if isinstance(folded, Folded) and (certificate.y_range or certificate.task != "regression"):
        curves = Picture("Each bound against the rows.", lambda: dn.plots.bounds(certificate))
        document = replace(
            document, blocks=[*plain, replace(folded, blocks=[*folded.blocks, curves])]
        )
    data = source | {"table": str(files[-1]), "target": target, "certificate": certificate}
    deliver(document.unfolded() if details else document, data, as_json=as_json, report=report)


def _of_predictions(
    predicted: pd.Series, y: pd.Series, task: Any, y_range: tuple[float, float] | None, delta: float
) -> Certificate:
    from dagnorm.certificates import collect_predictions, conclude
    from dagnorm.certificates.setting import NO_RANGE

    if (missing := predicted.isna()).any():
        raise DagnormError(
            f"Line {missing.idxmax()} has a label and no prediction. Leaving out the rows that a "
            "model could not answer would flatter it, so fill them in."
        )
    if y.dtype == "category":
        predicted, y, task = predicted.astype(object), y.astype(object), "classification"
    elif task is None:
        whole = (y % 1 == 0).all() and (predicted % 1 == 0).all()
        if y.isin([0, 1]).all() or (whole and y.nunique() <= _MOST_NUMBERED_CLASSES):
            raise DagnormError(
                "The labels are a few whole numbers, which may be classes or amounts. Pass --task "
                "classification or --task regression."
            )
        task = "regression"
    labels = NO_RANGE if y_range is None and task == "regression" else y_range
    return conclude(collect_predictions(predicted, y, task=task, y_range=labels), delta=delta)
