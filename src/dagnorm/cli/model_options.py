"""The arguments by which ``norm``, ``range`` and ``prune`` name a model."""

import re
from pathlib import Path
from typing import Annotated

import typer

from dagnorm._common.errors import DagnormError

ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        metavar="3,224,224",
        help="One input, without the batch axis; repeat for several. Token ids are 128:int. "
        "Default: the model's own.",
    ),
]
WeightsOption = Annotated[
    Path | None,
    typer.Option(
        "--weights",
        metavar="FILE",
        help="Load safetensors, whole or in shards, or a PyTorch checkpoint.",
    ),
]
RandomFlag = Annotated[
    bool, typer.Option("--random-weights", help="Keep the initial weights; download nothing.")
]
OutputOption = Annotated[
    str | None,
    typer.Option("--select-output", metavar="NAME", help="One output, by name or position."),
]
OpenFlag = Annotated[
    bool,
    typer.Option(
        "--open", help="Open the model at gates, attention and normalisation, in place of refusing."
    ),
]
RangeOption = Annotated[
    tuple[float, float] | None,
    typer.Option("--x-range", metavar="LOW HIGH", help="Where the inputs lie. Default: -1 1."),
]


def check_range(x_range: tuple[float, float] | None, shapes: list[str] | None) -> None:
    """Refuse a range where the model has no real input for it to describe."""
    if x_range and shapes and all(shape.endswith(":int") for shape in shapes):
        raise DagnormError("--x-range does not apply to token ids. Leave it out.")


def read_shape(text: str) -> tuple[int, ...]:
    """Read ``3,224,224``, ``3x224x224`` or ``(3, 224, 224)``."""
    sizes = re.split(r"\s*[,x×\s]\s*", text.strip("()[], ").lower())
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", size) for size in sizes):
        raise DagnormError(
            f"--input-shape {text!r} is not a shape. Give whole numbers from 1 up, without the "
            "batch axis, such as 3,224,224."
        )
    return tuple(map(int, sizes))
