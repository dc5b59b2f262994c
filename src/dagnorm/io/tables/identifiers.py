"""Recognising the columns that say nothing about new rows: IDs, row counters and free text."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from dagnorm._common.arrays import Floats

FREE_TEXT = "free text or an ID"

_MOST_RARE_LEVELS = 20  # Text with more distinct values must repeat them to be categories.
_FEWEST_UNIQUE_TEXTS = 5  # A column whose every cell differs is an ID from this many rows on.
_FEWEST_COUNTED_ROWS = 20  # In fewer rows, 1, 2, 3 and so on may be a real feature.
_MOST_LISTED = 20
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


def unusable_reason(name: str, values: Floats | ExtensionArray, width: int) -> str | None:
    """Return "an ID", `FREE_TEXT` or None, for a column of a table with ``width`` columns."""
    if isinstance(values, pd.Categorical):
        filled = int((values.codes >= 0).sum())
        is_text = is_mostly_distinct(len(values.categories), filled, len(values))
        return FREE_TEXT if is_text else None
    is_number = isinstance(values, np.ndarray) and values.dtype == float
    return "an ID" if is_number and _is_id(name, np.asarray(values), width) else None


def is_mostly_distinct(distinct: int, filled: int, rows: int) -> bool:
    """Whether a column's ``filled`` cells repeat too seldom to be categories."""
    if distinct == rows and rows >= _FEWEST_UNIQUE_TEXTS:
        return True
    return distinct > max(_MOST_RARE_LEVELS, filled / 2)


def list_unusable(reasons: dict[str, str]) -> str:
    """List columns, each with the reason why it is unusable, for a notice."""
    entries = [f"{name!r} ({reason})" for name, reason in reasons.items()]
    text = ", ".join(entries[:_MOST_LISTED])
    if len(entries) > _MOST_LISTED:
        text += f" and {len(entries) - _MOST_LISTED:,} more"
    return text


def _is_id(name: str, values: Floats, width: int) -> bool:
    """Unique integers may be prices. An ID also has a telling name, or counts from 0 or 1."""
    counter = _COUNTER_NAME.fullmatch(name_words(name))
    # Beside only a target, a column that counts the rows is the one feature.
    may_count = width > 2 and len(values) >= _FEWEST_COUNTED_ROWS
    counting = may_count and values[0] in (0, 1) and values[1] == values[0] + 1
    if not (counter or counting or _named_as_id(name)):
        return False
    values = values[~np.isnan(values)]
    if len(values) < 2 or (values != np.floor(values)).any():
        return False
    if _named_as_id(name):
        return len(pd.unique(values)) > len(values) / 2
    return bool((np.diff(values) > 0).all() if counter else (np.diff(values) == 1).all())
