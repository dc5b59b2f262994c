"""The record of how a table's columns were read, by which new rows are read the same way."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, get_args

if TYPE_CHECKING:
    import pandas as pd

Kind = Literal["number", "category", "date"]

_ATTRIBUTE = "dagnorm"
_FROM_THE_MODEL = "levels", "used"


@dataclass(frozen=True)
class Field:
    """How one column was read. What is None or empty is not known, and new rows may settle it.

    Attributes:
        unit: What the numbers were written with, such as ``"kg"``, ``"$"`` or ``"%"``. It is
            ``"days"`` for durations and times of day, and ``""`` for bare numbers.
        decimal: The decimal mark.
        date_formats: How dates in figures may be meant: ``"dmy"``, ``"mdy"`` or ``"ymd"``, or a
            way of counting such as ``"spreadsheet days"``.
        years: The first and last year that a two-digit year can mean.
        zone: The time zone, or ``""`` for times without one.
        lenient: False for some older models. In a data frame their categories must match in case
            and spacing, and blank text or an unknown ``NA`` is no missing category.
        levels: The categories that the model knows. None stands for a missing one.
        used: False if the model ignores the column, which may then hold anything.
    """

    name: str
    kind: Kind
    unit: str | None = None
    decimal: str | None = None
    date_formats: tuple[str, ...] = ()
    years: tuple[int, int] | None = None
    zone: str | None = None
    lenient: bool = True
    levels: tuple[str | None, ...] = ()
    used: bool = True

    @cached_property
    def known_texts(self) -> frozenset[str]:
        """The ``levels`` that are not missing or empty. A cell that spells one means that one."""
        return frozenset(filter(None, self.levels))

    def to_json(self) -> dict[str, Any]:
        """Leave out the defaults, and what a model's encoding already holds."""
        stored = (it for it in fields(self) if it.name not in _FROM_THE_MODEL)
        return {it.name: value for it in stored if (value := getattr(self, it.name)) != it.default}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Field:
        if document["kind"] not in get_args(Kind):
            raise ValueError(f"{document['kind']!r} is no kind of column")
        values: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in document.items()}
        return cls(**values)


@dataclass(frozen=True)
class Schema:
    """A `Field` for each of a model's ``columns``, in order, and one for its ``target``."""

    columns: tuple[Field, ...]
    target: Field | None = None

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.columns]

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [field.to_json() for field in self.columns],
            "target": self.target and self.target.to_json(),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Schema:
        columns, target = tuple(map(Field.from_json, document["columns"])), document["target"]
        return cls(columns, target and Field.from_json(target))


def kind_of(column: pd.Series) -> Kind:
    """Return the kind of a column that has been read."""
    letter = column.dtype.kind
    return "date" if letter == "M" else "number" if letter in "biuf" else "category"


def attach(frame: pd.DataFrame, read: Iterable[Field]) -> None:
    """Keep the fields with a data frame. pandas hands ``attrs`` on to the frame's parts.

    They are one JSON text, since pandas copies ``attrs`` often and writes them to Parquet files.
    """
    frame.attrs[_ATTRIBUTE] = json.dumps([field.to_json() for field in read])


def attached_fields(data: pd.DataFrame | pd.Series) -> dict[str, Field]:
    """Return, by name, the fields that a data frame or a Series has kept from being read."""
    stored = data.attrs.get(_ATTRIBUTE, "[]")
    return {field.name: field for field in map(Field.from_json, json.loads(stored))}
