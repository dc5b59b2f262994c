"""Which columns have nothing to teach: one judgement for a file's columns and a frame's."""

from __future__ import annotations

import re
from functools import lru_cache

import numpy as np
import pandas as pd

from dagnorm.arrays import Floats

MAX_CATEGORIES = 1000
FREE_TEXT = "free text or an ID"

_ID_NAME = re.compile(r"(?:.* )?(?:id|uuid|guid)|id .*|row ?(?:names?|id)|unnamed \d+")
_COUNTER_NAME = re.compile(r"(?:row |serial |case |record |order )?(?:no|nr|number|index|idx)|row|")


@lru_cache(1)
def spoken(name: str) -> str:
    """Split ``customerID`` and ``customer_id`` alike into lower-case words."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def named_as_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(spoken(name)))


def named_as_date(name: str) -> bool:
    return not {"date", "datetime", "timestamp", "datum"}.isdisjoint(spoken(name).split())


def numbers_fault(name: str, values: Floats, width: int) -> str | None:
    """Distinct whole numbers make no ID, for prices are such: that takes a name or a count."""
    counter = _COUNTER_NAME.fullmatch(spoken(name))
    counting = width > 2 and len(values) >= 20 and values[1] - 1 == values[0] in (0, 1)
    if not (counter or counting or named_as_id(name)):
        return None
    values = values[~np.isnan(values)]
    if len(values) < 2 or (values != np.floor(values)).any():
        return None
    if named_as_id(name):
        found = len(pd.unique(values)) > min(len(values) / 2, MAX_CATEGORIES)
    else:
        found = bool((np.diff(values) > 0).all() if counter else (np.diff(values) == 1).all())
    return "an ID" if found else None


def text_fault(distinct: int, filled: int, rows: int) -> str | None:
    many = distinct == rows > 4 or distinct > min(max(20, filled / 2), MAX_CATEGORIES)
    return FREE_TEXT if many else None


def with_faults(faults: dict[str, str]) -> str:
    """List columns with what is wrong with each, for a notice."""
    listed = [f"{name!r} ({fault})" for name, fault in faults.items()]
    return ", ".join(listed[:20]) + (f" and {len(listed) - 20:,} more" if listed[20:] else "")
