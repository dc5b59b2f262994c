"""Recognising the columns that say nothing about new rows: IDs, row counters and free text."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from dagnorm._common.arrays import Floats

FREE_TEXT = "free text or an ID"

_ID_NAME = re.compile(r"(?:.* )?(?:id|uuid|guid)|id .*|row ?(?:names?|id)|unnamed \d+")
_COUNTER_NAME = re.compile(r"(?:row |serial |case |record |order )?(?:no|nr|number|index|idx)|row|")


def name_words(name: str) -> str:
    """Split ``customerID`` and ``customer_id`` alike into lower-case words."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _named_as_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name_words(name)))


def is_recurring_id(name: str, values: Floats) -> bool:
    """Whether numbers name things that have several rows each, as a ``store_id`` does."""
    if not _named_as_id(name) or name.startswith("Unnamed"):
        return False
    known = values[~np.isnan(values)]
    return 0 < 2 * len(pd.unique(known)) <= len(known) and bool((known == known.round()).all())


def unusable_reason(name: str, values: Any, width: int) -> str | None:
    """Return "an ID", `FREE_TEXT` or None, for a column of a table with ``width`` columns."""
    if isinstance(values, pd.Categorical):
        return text_fault(len(values.categories), int((values.codes >= 0).sum()), len(values))
    return "an ID" if values.dtype == float and _is_id(name, values, width) else None


def text_fault(distinct: int, filled: int, rows: int) -> str | None:
    many = distinct == rows > 4 or distinct > max(20, filled / 2)
    return FREE_TEXT if many else None


def with_faults(faults: dict[str, str]) -> str:
    """List columns with what is wrong with each, for a notice."""
    listed = [f"{name!r} ({fault})" for name, fault in faults.items()]
    return ", ".join(listed[:20]) + (f" and {len(listed) - 20:,} more" if listed[20:] else "")


def _is_id(name: str, values: Floats, width: int) -> bool:
    """Unique integers may be prices. An ID also has a telling name, or counts from 0 or 1."""
    counter = _COUNTER_NAME.fullmatch(name_words(name))
    counting = width > 2 and len(values) >= 20 and values[1] - 1 == values[0] in (0, 1)
    if not (counter or counting or _named_as_id(name)):
        return False
    values = values[~np.isnan(values)]
    if len(values) < 2 or (values != np.floor(values)).any():
        return False
    if _named_as_id(name):
        return len(pd.unique(values)) > len(values) / 2
    return bool((np.diff(values) > 0).all() if counter else (np.diff(values) == 1).all())
