"""What every command shares: the common flags, and the ways that a result leaves."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dagnorm.document import Document, printable
from dagnorm.errors import DagnormError
from dagnorm.files.disk import check_writable
from dagnorm.files.guard import declare_output

_SUFFIXES = {
    "page": ".html .htm",
    "model": ".dagnorm .safetensors .bin",
    "table": ".csv .tsv .parquet .txt",
    "edge list": ".csv .txt",
    "ONNX model": ".onnx",
    "checkpoint": ".safetensors .pt .pth .bin .ckpt .tar",
}
_OTHER_SUFFIXES = (
    ".json .jsonl .xml .yaml .yml .md .tex .pdf .png .jpg .jpeg .svg .docx .xlsx .xlsm .xlsb .xls "
    ".ods .feather .arrow .pq .orc .db .sqlite .npy .npz .h5 .hdf5 .pkl .pickle .joblib .pt2 .ort "
    ".keras .tflite .pb .gguf .py .ipynb .zip .7z .gz .tgz .bz2 .xz .zst"
)


def check_output(path: Path | None, kind: str) -> None:
    """Refuse an output that cannot be written, or whose name promises another format.

    Call it once for each output, before the work. ``kind`` is a key of ``_SUFFIXES``.
    """
    if path is None:
        return
    own, known = _SUFFIXES[kind].split(), " ".join([*_SUFFIXES.values(), _OTHER_SUFFIXES]).split()
    declare_output(check_writable(path))
    if (suffix := path.suffix.lower()) in known and suffix not in own:
        raise DagnormError(
            f"The {kind} would not be the {suffix} file that the name {path} promises. End the "
            f"name in {' or '.join(own[:3])}."
        )


def _checked_report(path: Path | None) -> Path | None:
    check_output(path, "page")
    return path


JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document instead.")]
ReportOption = Annotated[
    Path | None,
    typer.Option(
        "--report",
        metavar="FILE.html",
        callback=_checked_report,
        help="Also write a page with figures, which works offline.",
    ),
]


def deliver(document: Document, data: Any, *, as_json: bool, report: Path | None = None) -> None:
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


def print_json(data: Any) -> None:
    """Print one strict JSON document. Objects take part through their ``to_json``."""
    print(json.dumps(_plain(data), indent=2, allow_nan=False))


def _plain(data: Any) -> Any:
    """Call each ``to_json``. The ``default`` of ``json.dumps`` skips a `Magnitude`, as a float."""
    if hasattr(data, "to_json"):
        return _plain(data.to_json())
    if isinstance(data, dict):
        return {key: _plain(value) for key, value in data.items()}
    return list(map(_plain, data)) if isinstance(data, list | tuple) else data
