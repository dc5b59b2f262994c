"""``dagnorm prune``: write a model with fewer weights, or with fewer channels, to a new file."""

from __future__ import annotations

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dagnorm._common.errors import DagnormError
from dagnorm.cli.model_options import (
    OpenFlag,
    OutputOption,
    RandomFlag,
    RangeOption,
    ShapeOption,
    WeightsOption,
    check_range,
)
from dagnorm.cli.output import JsonFlag, ReportOption, check_output, deliver


class _Allocation(StrEnum):
    LAYERS = "layers"
    GLOBAL = "global"


def prune(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="timm:NAME, torchvision:NAME, file.py:factory, package.module:factory, or an "
            "edge list.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The new file: safetensors, a checkpoint if it ends in .pt, or an edge list. With "
            "--shrink, an exported program that ends in .pt2.",
        ),
    ],
    amount: Annotated[
        float | None, typer.Option(help="The fraction of the weights to remove, such as 0.9.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The most that the outputs may move, in ℓ1.")
    ] = None,
    shrink: Annotated[
        bool,
        typer.Option(
            "--shrink",
            help="Remove whole channels, which saves time and memory. Without --amount, only "
            "those that change nothing.",
        ),
    ] = False,
    rounds: Annotated[
        int | None, typer.Option(help="Prune in this many steps, scoring anew. Default: 1.")
    ] = None,
    allocation: Annotated[
        _Allocation | None,
        typer.Option(
            help="Score each weight against its own layer (the default), or by raw path mass."
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Spare a module or weight, with * as a wildcard; repeat."
        ),
    ] = None,
    x_range: RangeOption = None,
    input_shape: ShapeOption = None,
    weights: WeightsOption = None,
    random_weights: RandomFlag = False,
    select_output: OutputOption = None,
    opens: OpenFlag = False,
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Remove the weights that matter least, and bound the output's change."""
    from dagnorm.cli.models import Request
    from dagnorm.io.model_file import is_model_file
    from dagnorm.pruning.files import check_is_not_source, prune_to_file, shrink_to_file
    from dagnorm.pruning.masking import check_request
    from dagnorm.report.pruned import pruning_document, shrinking_document

    if shrink:
        amount = amount or 0
        others = tolerance, rounds, allocation, select_output
        if exclude or any(option is not None for option in others):
            raise DagnormError(
                "--shrink takes only --amount and --x-range. Leave out --tolerance, --rounds, "
                "--allocation, --exclude and --select-output."
            )
        if x_range and not amount:
            raise DagnormError("With --shrink, --x-range has no effect without an --amount.")
    if tolerance is not None and allocation == _Allocation.LAYERS:
        raise DagnormError("--tolerance always ranks by raw path mass. Leave out --allocation.")
    if tolerance is not None and opens:
        raise DagnormError("An opened model has no bound for --tolerance. Leave out --open.")
    rounds = 1 if rounds is None else rounds
    check_range(x_range, input_shape)
    check_output(output, "exported program" if shrink else None)
    check_request(amount, tolerance, rounds)
    if is_model_file(model):
        raise DagnormError(
            f"{model} was pruned as it was fitted, and cutting more would void its certificate. "
            "For a smaller model, fit again with a larger --lam."
        )
    if model.lower().endswith(".pt2"):
        raise DagnormError("An exported program is not pruned. Name its model: file.py:factory.")
    request = Request(
        model,
        input_shape,
        weights,
        random_weights,
        select_output,
        opens,
        opens_unasked=tolerance is None,  # only a bound needs the whole model to have a path norm
    )
    loaded = request.load()
    if loaded.from_user_code:
        check_is_not_source(loaded.network, output)
    data: dict[str, object] = {"model": model, "output": str(output)}
    if shrink:
        shrinkage = shrink_to_file(loaded.network, output, amount or 0, x_range)
        document = shrinking_document(loaded, shrinkage, output, exact=not amount)
        data |= shrinkage.to_json()
    else:
        pruning = prune_to_file(
            loaded.network,
            output,
            amount=amount,
            tolerance=tolerance,
            rounds=rounds,
            x_range=x_range,
            allocation=(allocation or _Allocation.LAYERS).value,
            exclude=exclude or (),
        )
        x_range = x_range or (-1, 1)
        document = pruning_document(loaded, pruning, output, x_range)
        data |= {"x_range": x_range, **pruning.to_json()}
        data["opened"] = [asdict(place) for place in loaded.opened]
    deliver(document, data, as_json=as_json, report=report)
