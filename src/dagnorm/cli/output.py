"""What every command shares: the common flags, and printing that leaves users' text alone."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document instead.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_json(document: Any) -> None:
    """Print one strict JSON document. Objects take part through their ``to_json``."""
    print(json.dumps(document, indent=2, allow_nan=False, default=lambda item: item.to_json()))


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
