"""``dagnorm certify``: bound the true error of a saved model, or of a table's predictions."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import dagnorm as dn
from dagnorm._common.document import Folded, Picture
from dagnorm._common.errors import DagnormError, holding_notices
from dagnorm.cli.output import JsonFlag, ReportOption, deliver
from dagnorm.cli.table_options import (
    DeltaOption,
    DetailsFlag,
    read_rows,
    with_reading_flags,
)
from dagnorm.io.tables.options import Options

_FORMS = (
    "Give a model and a table, or one table with --predictions COLUMN and --target COLUMN. "
    "--y-range, --task, --positive and --threshold go with --predictions, as a model knows its own."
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
        typer.Option(
            metavar="COLUMN", help="Any model's predictions or scores, in place of MODEL."
        ),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Count one row of each customer or other group. Default: the column that fit had.",
        ),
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
    positive: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The class that the scores rise with.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="SCORE", help="Higher scores predict that class. Default: 0.5, or 0 for logits."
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

    For a saved model, it also says whether the model's own guarantee held on these rows.

    \b
      dagnorm certify houses.dagnorm new.csv
      dagnorm certify scored.csv --predictions guess --target price
      dagnorm certify scored.csv --predictions risk --target outcome --positive default
    """
    from dagnorm.certificates.display import describe
    from dagnorm.cli.scored_table import Meaning, certify_scored_table

    meaning = Meaning(task, y_range, positive, threshold)
    if predictions is None and len(files) == 2 and meaning == Meaning():
        model = dn.load(files[0])
        if (target := target or model.target_name_) is None:
            raise DagnormError(
                f"{files[0]} does not know the name of its labels. Pass --target COLUMN."
            )
        rows, grid = read_rows(model, files[1], reading, target)
        if group is None and model._fitted.groups and model._fitted.groups.column in grid.names:
            group = model._fitted.groups.column
        groups = grid.series(group) if group else None
        certificate = model.certify(rows, rows[target], groups, delta=delta)
        source, own_scores = {"model": str(files[0])}, _own_scores(model, rows, target)
    elif predictions is not None and target is not None and len(files) == 1:
        columns = predictions, target, group
        certificate = certify_scored_table(files[0], *columns, meaning, delta, reading)
        source, own_scores = {"predictions": predictions}, ""
    else:
        raise DagnormError(_FORMS)

    document = describe(certificate)
    document = replace(document, verdict=f"{document.verdict}\n{own_scores}".strip())
    *plain, folded = document.blocks
    if isinstance(folded, Folded) and (certificate.y_range or certificate.task != "regression"):
        curves = Picture("Each bound against the rows.", lambda: dn.plots.bounds(certificate))
        document = replace(
            document, blocks=[*plain, replace(folded, blocks=[*folded.blocks, curves])]
        )
    data = source | {"table": str(files[-1]), "target": target, "certificate": certificate}
    deliver(document.unfolded() if details else document, data, as_json=as_json, report=report)


def _own_scores(model: Any, rows: Any, target: str) -> str:
    """Add the scores of a loss that the certificate does not speak of, such as the deviance."""
    if (task := model._model.task).norm_bounds_apply:
        return ""
    with holding_notices():  # certifying gave them
        values, y = model._read_labelled(rows, rows[target])
    scores = task.scores(model._model.predict(values), y)
    known = [
        (metric, scores[key]) for key, metric in task.metrics.items() if scores[key] is not None
    ]
    return f"Measured here: {'; '.join(f'{it.title} {it.write(score)}' for it, score in known)}."
