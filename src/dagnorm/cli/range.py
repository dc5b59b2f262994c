"""``dagnorm range``: the least and greatest outputs of a model over a box of inputs."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import dagnorm as dn
from dagnorm._common.document import Document, Table
from dagnorm._common.errors import DagnormError
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.cli.model_options import (
    OutputOption,
    RandomFlag,
    RangeOption,
    ShapeOption,
    WeightsOption,
)
from dagnorm.cli.output import JsonFlag, deliver
from dagnorm.io.disk import expanded

if TYPE_CHECKING:
    from dagnorm.verification.search import OutputRange

_DIGITS = 6
_LISTED_OUTPUTS = 20
_ROUNDING = 1e-3  # a gap below this share of the outputs' size may be rounding alone
_MOST_LISTED = 10**5  # numbers, in the inputs that JSON lists
_ENDS = "low", "seen_low", "seen_high", "high"
_WIDE, _VACUOUS = 1.01, 1000  # the proved width over the width that was reached


def output_range(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A model that fit saved, or any that norm takes."),
    ],
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=VALUE",
            help="For a model of a table: age=30..40, age=35 or fuel=gas. Repeat it for more "
            "columns or categories. Other columns range over what training saw.",
        ),
    ] = None,
    x_range: RangeOption = None,
    low: Annotated[
        str | None, typer.Option(metavar="0,0,-1", help="The low end of each input, in order.")
    ] = None,
    high: Annotated[
        str | None, typer.Option(metavar="1,2,1", help="The high end of each input, in order.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="Spend up to this long closing the gap.")] = 0,
    input_shape: ShapeOption = None,
    weights: WeightsOption = None,
    random_weights: RandomFlag = False,
    select_output: OutputOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Prove how low and how high a model's outputs can go over a box of inputs."""
    from dagnorm.io.model_file import is_model_file

    if os.path.isfile(path := expanded(model)) and is_model_file(path):
        if any([x_range, low, high, input_shape, weights, random_weights, select_output]):
            raise DagnormError(
                f"{model} is a model of a table. Give its columns' ranges by name, as in --where "
                "age=30..40, and leave the options for networks out."
            )
        result = _range_of_table(dn.load(path), where or [], seconds)
    else:
        if where:
            raise DagnormError(
                "--where is for a model of a table. Use --x-range, or --low and --high."
            )
        if (low is None) != (high is None) or (low is not None and x_range):
            raise DagnormError("Give the box as --x-range, or else as both --low and --high.")
        from dagnorm.cli.models import Request

        request = Request(model, input_shape, weights, random_weights, select_output, False)
        if low is None or high is None:
            low, high = (repr(end).removesuffix(".0") for end in x_range or (-1, 1))
        result = _range_of_network(request.load().network, low, high, seconds)
    deliver(result.document(model), result, as_json=as_json)


@dataclass(frozen=True)
class _Result:
    found: OutputRange
    names: list[str]
    box: str
    """The box, in words that follow "for all inputs with"."""
    places: dict[str, Any]
    """The inputs at which the ends were reached, unless they are too large to list."""
    headline: int = 0
    """The first output that the headline speaks of. With two classes it skips the first."""

    def to_json(self) -> dict[str, Any]:
        """An infinite end is null."""
        ends = {key: getattr(self.found, key).ravel().tolist() for key in _ENDS}
        ends = {key: [x if math.isfinite(x) else None for x in end] for key, end in ends.items()}
        return {"outputs": self.names, **ends, "argmin": None, "argmax": None, **self.places}

    def document(self, model: str) -> Document:
        """Round the proved ends outward and the reached ones inward, so that all stay true."""
        low, seen_low, seen_high, high = ends = [getattr(self.found, key).ravel() for key in _ENDS]
        at = slice(self.headline, None)
        subject = "every output" if len(self.names[at]) > 1 else self.names[-1]
        verdict = (
            f"For all inputs with {self.box}, {subject} is proved to lie between "
            f"{text_below(low[at].min(), _DIGITS)} and {text_above(high[at].max(), _DIGITS)}."
        )
        proved, seen = (high - low).sum(), (seen_high - seen_low).sum()
        rounding = _ROUNDING * (abs(seen_low) + abs(seen_high)).sum()
        if not proved <= _VACUOUS * (seen + rounding):
            verdict += " That is vacuous: far wider than the values reached. Try a smaller box."
        elif proved > _WIDE * seen + rounding:
            verdict += (
                " Each true end lies between a proved and a reached one. More --seconds may close "
                "the gap."
            )
        writers = text_below, text_above, text_below, text_above
        rows = [
            (name, *(write(end[i], _DIGITS) for write, end in zip(writers, ends, strict=True)))
            for i, name in enumerate(self.names[:_LISTED_OUTPUTS])
        ]
        header = "output", "proved low", "reached low", "reached high", "proved high"
        notes = []
        if len(self.names) > _LISTED_OUTPUTS:
            notes.append(f"--json lists all {len(self.names):,} outputs.")
        if self.places:
            notes.append("--json gives the inputs at which these were reached.")
        table = Table("", rows, header, caption=" ".join(notes))
        return Document(f"Output range of {model}", verdict, [table])


def _range_of_table(fitted: Any, where: list[str], seconds: float) -> _Result:
    found = fitted.output_range(_column_ranges(where, fitted.column_kinds_), seconds)
    target = fitted.target_name_ or "label"
    names = [f"P({target} = {label})" for label in getattr(fitted, "classes_", ())]
    rest = f"every {'other column' if where else 'column'} within what training saw"
    places = {
        key: json.loads(rows.to_json(orient="records", date_format="iso", double_precision=15))
        for key, rows in (("argmin", found.argmin), ("argmax", found.argmax))
    }
    box = " and ".join([*where, rest])
    headline = 1 if len(names) == 2 else 0
    return _Result(found, names or [f"predicted {target}"], box, places, headline)


def _range_of_network(network: Any, low: str, high: str, seconds: float) -> _Result:
    shapes = getattr(network, "input_shapes", None) or [(len(network.inputs),)]
    box = _read_box_end("--low", low, shapes), _read_box_end("--high", high, shapes)
    found, places = dn.output_range(network, *box, seconds=seconds), {}
    if len(shapes) == 1 and found.low.size * math.prod(shapes[0]) <= _MOST_LISTED:
        places = {"argmin": found.argmin.tolist(), "argmax": found.argmax.tolist()}
    names = getattr(network, "outputs", None) or [f"output {i}" for i in range(found.low.size)]
    return _Result(found, list(map(str, names)), f"entries from {low} to {high}", places)


def _column_ranges(where: list[str], kinds: dict[str, str]) -> dict[str, Any]:
    """Read ``--where``. Nothing after the equals sign stands for a missing value."""
    ranges: dict[str, Any] = {}
    for text in where:
        if "=" not in text:
            raise DagnormError(f"--where {text!r} has no value. Write age=30..40 or fuel=gas.")
        known = [name for name in kinds if text.startswith(f"{name}=")]
        name = max(known, key=len, default=text.partition("=")[0])
        value = text[len(name) + 1 :]
        if kinds.get(name) == "category":
            ranges.setdefault(name, []).append(value or None)
        elif name in ranges:
            raise DagnormError(f"--where names {name!r} twice. Give it one range, as LOW..HIGH.")
        elif kinds.get(name) == "number" and re.fullmatch(r"[\d.]+ *[-:] *[\d.]+", value):
            raise DagnormError(f"Write the range of {name!r} as LOW..HIGH, not as {value!r}.")
        else:
            ranges[name] = tuple(value.split("..")) if ".." in value else value or None
    return ranges


def _read_box_end(flag: str, text: str, shapes: Any) -> Any:
    """Read one number for all entries, or one for each, with several inputs laid end to end."""
    sizes = list(map(math.prod, shapes))
    try:
        flat = np.broadcast_to([float(part) for part in text.split(",")], sum(sizes))
    except ValueError:
        raise DagnormError(
            f"{flag} must be one number, or {sum(sizes):,} with commas between: one for each entry "
            "of the input."
        ) from None
    parts = tuple(map(np.reshape, np.split(flat, np.cumsum(sizes)[:-1]), shapes))
    return parts if len(parts) > 1 else parts[0]
