"""``dagnorm range``: the least and greatest outputs of a model over a box of inputs."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import dagnorm as dn
from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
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
    from dagnorm.report.ranges import RangeReport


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
    rounding: Annotated[
        bool, typer.Option(help="Allow for a network's rounding, or else use exact arithmetic.")
    ] = True,
    input_shape: ShapeOption = None,
    weights: WeightsOption = None,
    random_weights: RandomFlag = False,
    select_output: OutputOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Prove how low and how high a model's outputs can go over a box of inputs."""
    from dagnorm.io.model_file import is_model_file

    if os.path.isfile(path := expanded(model)) and is_model_file(path):
        if any(
            [x_range, low, high, input_shape, weights, random_weights, select_output, not rounding]
        ):
            raise DagnormError(
                f"{model} is a model of a table. Give its columns' ranges by name, as in --where "
                "age=30..40, and leave the options for networks out."
            )
        result = _of_table(path, where or [], seconds)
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
        result = _of_network(request.load().network, low, high, seconds, rounding)
    deliver(result.document(model), result, as_json=as_json)


def _of_table(path: Path, where: list[str], seconds: float) -> RangeReport:
    from dagnorm.report.ranges import RangeReport

    fitted = dn.load(path)
    found = fitted.output_range(_column_ranges(where, fitted.column_kinds_), seconds)
    classes = list(getattr(fitted, "classes_", ()))
    return RangeReport.of_table(found, fitted.target_name_ or "label", classes, where)


def _of_network(
    network: dn.Graph | dn.Network, low: str, high: str, seconds: float, rounding: bool
) -> RangeReport:
    from dagnorm.report.ranges import RangeReport

    if isinstance(network, dn.Graph):
        shapes: list[tuple[int, ...]] = [(len(network.inputs),)]
        names = list(map(str, network.outputs))
    else:
        shapes, names = list(network.input_shapes), []
    size = sum(map(math.prod, shapes))
    ends = _read_end("--low", low, size), _read_end("--high", high, size)
    found = dn.output_range(network, *ends, seconds=seconds, rounding=rounding)
    box = f"entries from {low} to {high}"
    return RangeReport.of_network(found, names, shapes, box, is_exact=not rounding)


def _column_ranges(where: list[str], kinds: Mapping[str, str]) -> dict[str, Any]:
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


def _read_end(flag: str, text: str, size: int) -> Floats:
    """Read one number for all entries, or one for each, with several inputs laid end to end."""
    try:
        return np.broadcast_to([float(part) for part in text.split(",")], size)
    except ValueError:
        raise DagnormError(
            f"{flag} must be one number, or {size:,} with commas between: one for each entry of "
            "the input."
        ) from None
