"""What every command shares: the common flags, and the ways that a result leaves."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dagnorm.document import Document, printable
from dagnorm.errors import DagnormError
from dagnorm.files.disk import check_writable


def _writable(path: Path | None) -> Path | None:
    if path is not None:
        check_writable(path)
    return path


JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document instead.")]
ReportOption = Annotated[
    Path | None,
    typer.Option(
        "--report",
        metavar="FILE.html",
        callback=_writable,
        help="Also write a page with figures, which works offline.",
    ),
]


def check_is_new(destination: Path | None, *others: str | Path | None) -> None:
    """Refuse a destination that cannot be written, or that is another of the command's files."""
    if destination is None:
        return
    target = check_writable(destination)
    for other in filter(None, others):
        path = os.path.realpath(os.path.expanduser(other))
        if str(target) == path or (
            os.path.exists(path) and target.exists() and target.samefile(path)
        ):
            raise DagnormError(f"That would overwrite {other}. Give a new file name to write to.")


def deliver(document: Document, data: Any, *, as_json: bool, report: Path | None = None) -> None:
    """Print ``document``, or ``data`` as JSON, and write the page if one was asked for."""
    if as_json:
        print_json(data)
    else:
        print(document)
    if report is not None:
        from dagnorm.report.page import write_page

        write_page(document, report)
        print(f"Wrote {printable(str(report))}", file=sys.stderr)


def print_json(data: Any) -> None:
    """Print one strict JSON document. Objects take part through their ``to_json``."""
    print(json.dumps(data, indent=2, allow_nan=False, default=lambda item: item.to_json()))
