"""``dagnorm certify``: bound the true error of a saved model, or of a table's predictions."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import dagnorm as dn
from dagnorm._common.document import Document, Folded, Picture
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import quote_text
from dagnorm.bounds.formula import to_plain
from dagnorm.cli.output import JsonFlag, ReportOption, deliver
from dagnorm.cli.table_options import DeltaOption, DetailsFlag, require_names, with_reading_flags
from dagnorm.io.tables.options import Options

if TYPE_CHECKING:
    import pandas as pd

    from dagnorm.certificates import Certificate
    from dagnorm.io.tables.grid import Grid
    from dagnorm.tabular.estimators.base import PathNormEstimator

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
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Also certify each region or other segment."),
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

    For a saved model, it also checks the totals and the model's own guarantee, and exits 1 if one
    fails. It names the columns that have shifted since training, which needs no labels.

    \b
      dagnorm certify houses.dagnorm new.csv
      dagnorm certify loans.dagnorm march.csv --by region
      dagnorm certify scored.csv --predictions guess --target price
      dagnorm certify scored.csv --predictions risk --target outcome --positive default
    """
    from dagnorm.certificates.monitoring import describe_shifts
    from dagnorm.certificates.scored_table import PredictionOptions, certify_scored_table

    options = PredictionOptions(task, y_range, positive, threshold)
    if predictions is None and len(files) == 2 and options == PredictionOptions():
        model, source = dn.load(files[0]), {"model": str(files[0]), "table": str(files[1])}
        rows, grid, target = _read_rows(model, files[1], reading, target)
        if group is None and model.groups_name_ in grid.names:
            group = model.groups_name_
        groups = grid.series(group) if group else None
        if target is None:
            reason = _why_unlabelled(model, grid)
            if by is not None:
                raise DagnormError(f"{reason}, and --by needs labels. Leave it out, or add them.")
            shifts = model.shifts(rows, groups, delta=delta)
            found = source | {"target": None, "certificate": None, "shifts": to_plain(shifts)}
            document = describe_shifts(shifts, len(rows), reason)
            deliver(document, found, as_json=as_json, report=report)
            return
        segments = None if by is None else _segment_labels(rows, grid, by, target)
        certificate = model.certify(rows, rows[target], groups, delta=delta, by=segments)
    elif predictions is not None and target is not None and len(files) == 1:
        columns = predictions, target, group, by
        certificate = certify_scored_table(files[0], *columns, options, delta, reading)
        source = {"predictions": predictions, "table": str(files[0])}
    else:
        raise DagnormError(_FORMS)

    document = _with_pictures(certificate, for_page=report is not None)
    names = ", ".join(file.name for file in files)
    document = replace(document, title=f"{document.title} ({names})")
    data = source | {"target": target, "certificate": certificate}
    deliver(document.unfolded() if details else document, data, as_json=as_json, report=report)
    if certificate.failed:
        raise typer.Exit(1)


def _read_rows(
    model: PathNormEstimator, table: Path, reading: Options, target: str | None
) -> tuple[pd.DataFrame, Grid, str | None]:
    """Return the model's columns and any labels, the table with its other columns, and the target.

    A ``target`` that the user names must be there. The model's own may be absent or empty.
    """
    from dagnorm.io.tables.cells import fold
    from dagnorm.io.tables.reading import open_table, read_new_rows

    require_names(hasattr(model, "feature_names_in_"))
    schema, own = model.schema_, model.target_name_
    grid = open_table(table, schema.names if target is None else [target, *schema.names], reading)
    if target is None and own is not None and fold(own) in map(fold, grid.names):
        has_labels = grid.series(own).fillna("").ne("").any()
        target = own if has_labels else None
    expected = {field.name: field for field in schema.columns}
    rows = read_new_rows(grid, expected, target, schema.target)
    return rows, grid.on_lines(rows.index), target


def _why_unlabelled(model: PathNormEstimator, grid: Grid) -> str:
    if model.target_name_ is None:
        return "The model does not know the name of its labels, and no --target names them"
    return f"{grid.file} has no values of {quote_text(model.target_name_)}"


def _segment_labels(rows: pd.DataFrame, grid: Grid, by: str, target: str) -> pd.Series:
    """Return a column as text. One of the model's categories is spelled as in training."""
    from dagnorm.certificates.segments import check_not_labels

    texts = grid.series(by)
    check_not_labels(str(texts.name), grid.names[grid.find(target)])
    is_category = texts.name in rows and rows[texts.name].dtype == "category"
    return rows[texts.name] if is_category else texts


def _with_pictures(certificate: Certificate, *, for_page: bool) -> Document:
    from dagnorm.certificates.monitoring import describe_review

    document = describe_review(certificate)
    if not for_page:
        return document
    from dagnorm.report.totals import draw_ratios, ratios_to_draw

    if len(ratios := ratios_to_draw(certificate)) > 1:
        caption = "Each line is a margin of error. In the grey band, a total is within a quarter."
        picture = Picture(caption, lambda: draw_ratios(ratios, bool(certificate.checks)))
        document = replace(document, pictures=[picture])
    *plain, folded = document.blocks
    if isinstance(folded, Folded) and (certificate.y_range or certificate.task != "regression"):
        curves = Picture("Each bound against the rows.", lambda: dn.plots.bounds(certificate))
        document = replace(
            document, blocks=[*plain, replace(folded, blocks=[*folded.blocks, curves])]
        )
    return document
