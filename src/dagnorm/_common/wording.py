"""Formatting argument names, users' text and numbers for messages."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_LONGEST_QUOTE = 40  # characters
_USE_FLAGS = ContextVar("flags", default=False)
# Arguments whose command-line flag has a different name.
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
    """Make `argument` return command-line flags within this block."""
    token = _USE_FLAGS.set(True)
    try:
        yield
    finally:
        _USE_FLAGS.reset(token)


def argument(name: str, value: object = None) -> str:
    """Return ``y_range=(0, 1)`` in library use, and ``--y-range 0 1`` in a command."""
    if not _USE_FLAGS.get():
        return name if value is None else f"{name}={value!r}"
    if name == "unsupported":  # each value of this argument has a flag of its own
        return f"--{value}"
    prefix = "--no-" if value is False else "--"
    flag = prefix + _FLAG_OF.get(name, name).replace("_", "-")
    if value is None or isinstance(value, bool):
        return flag
    values = value if isinstance(value, list | tuple) else [value]
    return shlex.join([flag, *map(str, values)])


def quote_text(text: object) -> str:
    """Return a user's text in quotes, shortened if it is long."""
    text = str(text)
    if len(text) > _LONGEST_QUOTE:
        text = text[: _LONGEST_QUOTE - len("...")] + "..."
    return repr(text)


def row_name(cells: object, position: int) -> str:
    """Name a row for a message: by its line in a file, its label in a frame, or its position."""
    index: Any = getattr(cells, "index", None)
    if index is None or callable(index):  # a list's `index` is a method
        return f"row {position}"
    return f"{'line' if index.name == 'line' else 'row'} {index[position]}"


def quote_list(texts: Sequence[object], most: int = 5) -> str:
    """Return the first ``most`` texts in quotes, as in ``'a', 'b' and 3 more``."""
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quote_text, texts[:most])) + more


def percent(share: float) -> str:
    """Format 0.123 as "12.3%". A share strictly between 0 and 1 never shows as 0% or 100%."""
    if not 0 < share < 1:
        return f"{share:.0%}"
    if share < 0.001:
        return "under 0.1%"
    if share > 0.999:
        return "over 99.9%"
    return f"{share:.1%}"


def format_number(value: float, digits: int = 3) -> str:
    """Format a number to ``digits`` significant digits, as in 149,060 or 8.3 or 0.00412.

    Digits before the point are never dropped. Only extreme values get an exponent.
    """
    value = float(value) + 0.0  # the sum turns −0.0 into 0.0
    if not 1e-6 <= abs(value) < 1e15:
        return f"{value:.{digits}g}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
