"""What every command shares: the common flags, and printing or writing a result."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from dagnorm._common.document import Document, printable
from dagnorm.io.disk import check_writable
from dagnorm.io.guard import declare_output


def check_output(path: Path | None, kind: str | None) -> None:
    """Refuse a bad output before the work is done. ``kind`` is as for `check_writable`."""
    if path is not None:
        declare_output(check_writable(path, kind))


def _check_report_path(path: Path | None) -> Path | None:
    check_output(path, "page")
    return path


JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document instead.")]
ReportOption = Annotated[
    Path | None,
    typer.Option(
        "--report",
        metavar="FILE.html",
        callback=_check_report_path,
        help="Also write a page with figures, which works offline.",
    ),
]


def deliver(document: Document, data: object, *, as_json: bool, report: Path | None = None) -> None:
    """Write the page if one was asked for, then print ``document``, or ``data`` as JSON.

    Write any other file before calling this, since printing fails if nobody reads it.
    """
    if report is not None:
        from dagnorm.report.page import write_page

        write_page(document, report)
        print(f"Wrote {printable(str(report))}", file=sys.stderr)
    if as_json:
        print_json(data)
    else:
        print(document)


def print_json(data: object) -> None:
    """Print one strict JSON document. Objects take part through their ``to_json``."""
    print(json.dumps(_to_json_types(data), indent=2, allow_nan=False))


def _to_json_types(data: object) -> object:
    """Call each ``to_json``. The ``default`` of ``json.dumps`` skips a `Magnitude`, as a float."""
    if hasattr(data, "to_json"):
        return _to_json_types(data.to_json())
    if isinstance(data, dict):
        return {key: _to_json_types(value) for key, value in data.items()}
    return list(map(_to_json_types, data)) if isinstance(data, list | tuple) else data
