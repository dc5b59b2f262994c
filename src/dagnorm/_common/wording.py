"""How messages write an argument, a user's text and a number."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_FLAGS = ContextVar("flags", default=False)
_FLAG_OF = {
    "monotonic_cst": "monotone",
    "dates": "date",
    "groups": "group",
    "n_jobs": "jobs",
    "order": "order-by",
    "output": "select-output",
    "random_state": "seed",
    "sample_weight": "weight",
}


@contextmanager
def naming_flags() -> Iterator[None]:
    """Within this block, `argument` speaks of the command line."""
    token = _FLAGS.set(True)
    try:
        yield
    finally:
        _FLAGS.reset(token)


def argument(name: str, value: object = None) -> str:
    """Write ``y_range=(0, 1)`` for a caller of the library, and ``--y-range 0 1`` for a command."""
    if not _FLAGS.get():
        return name if value is None else f"{name}={value!r}"
    if name == "unsupported":
        return f"--{value}"
    flag = f"--{'no-' * (value is False)}{_FLAG_OF.get(name, name).replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return flag
    return shlex.join([flag, *map(str, value if isinstance(value, list | tuple) else [value])])


def quote_text(text: object) -> str:
    """Quote a cell in a message, which a long one must not swamp."""
    text = str(text)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def row_name(cells: object, position: int) -> str:
    """Name a row for a message: by its line in a file, its label in a frame, or its position."""
    index: Any = getattr(cells, "index", None)
    if index is None or callable(index):
        return f"row {position}"
    return f"{'line' if index.name == 'line' else 'row'} {index[position]}"


def quote_list(texts: Sequence[object], most: int = 5) -> str:
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quote_text, texts[:most])) + more


def percent(share: float) -> str:
    """Write 12.3%, and never round to 0% or 100%."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}" if 0 < share < 1 else f"{share:.0%}"


def format_number(value: float, digits: int = 3) -> str:
    """Write a number as people do: 149,060 and 8.3 and 0.00412. Whole digits are all kept."""
    value = float(value)
    if not (math.isfinite(value) and 1e-6 <= abs(value) < 1e15):
        return f"{value + 0:.{digits}g}"
    text = f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
