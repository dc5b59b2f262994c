"""What every command shares: the common flags, and the ways that a result leaves."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from dagnorm.document import Document, printable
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


def print_text(text: str = "") -> None:
    print(printable(text))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] | None = None) -> None:
    """Print aligned columns. Cells are plain text, never markup, and are never cut short."""
    from rich.cells import cell_len

    cells = [[printable(str(cell)) for cell in row] for row in ([header] if header else [])]
    cells += [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True))
        print(f"  {'  '.join(padded)}".rstrip())
