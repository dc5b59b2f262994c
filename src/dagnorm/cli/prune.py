"""``dagnorm prune``: write a model with fewer weights, or with fewer channels, to a new file."""

from __future__ import annotations

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dagnorm as dn
from dagnorm._common.document import Document, Items, Picture, Table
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
from dagnorm.io.disk import check_writable

if TYPE_CHECKING:
    from dagnorm.cli.models import Loaded
    from dagnorm.pruning.masking import Pruning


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
    from dagnorm.frontends.torch.weights import folded_masks
    from dagnorm.io.checkpoint import write_checkpoint
    from dagnorm.io.model_file import is_model_file
    from dagnorm.pruning.masking import check_request

    if shrink:
        if exclude or any(it is not None for it in (tolerance, rounds, allocation, select_output)):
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
    check_request(amount or 0 if shrink else amount, tolerance, rounds)
    if is_model_file(model):
        raise DagnormError(
            f"{model} was pruned as it was fitted, and cutting more would void its certificate. "
            "For a smaller model, fit again with a larger --lam."
        )
    if model.lower().endswith(".pt2"):
        raise DagnormError("An exported program is not pruned. Name its model: file.py:factory.")
    unasked = tolerance is None  # only a bound needs the whole model to have a path norm
    request = Request(model, input_shape, weights, random_weights, select_output, opens, unasked)
    loaded = request.load()
    network = loaded.network
    if shrink:
        deliver(
            *_shrink(model, loaded, amount or 0, x_range, output), as_json=as_json, report=report
        )
        return
    check_writable(output, "edge list" if isinstance(network, dn.Graph) else "checkpoint")
    module = getattr(network, "model", None)
    names = [] if module is None else list(module.state_dict())
    result = dn.prune(
        network,
        amount=amount,
        tolerance=tolerance,
        rounds=rounds,
        x_range=x_range,
        allocation=(allocation or _Allocation.LAYERS).value,
        exclude=exclude or (),
    )
    if isinstance(network, dn.Graph):
        network.to_csv(output)
    elif module is not None:
        write_checkpoint(output, folded_masks(module.state_dict(), names))
    x_range = x_range or (-1, 1)
    data = {"model": model, "output": str(output), "x_range": x_range, **result.to_json()}
    data["opened"] = [asdict(place) for place in loaded.opened]
    deliver(_document(model, loaded, result, output, x_range), data, as_json=as_json, report=report)


def _shrink(
    name: str, loaded: Loaded, amount: float, x_range: tuple[float, float] | None, output: Path
) -> tuple[Document, Any]:
    """Write the narrower model, and describe it."""
    from dagnorm.io.program import write_program
    from dagnorm.pruning.shrinking import Shrinking

    if not isinstance(loaded.network, dn.Network) or (model := loaded.network.model) is None:
        raise DagnormError("--shrink needs a PyTorch model. Name it: file.py:factory or timm:NAME.")
    job = Shrinking(loaded.network, x_range)
    small = job.run(amount)
    write_program(small, job.batch, output)
    sizes = [sum(p.numel() for p in own.parameters()) for own in (model, small)]
    shapes = {key: list(p.shape) for key, p in job.model.named_parameters()}
    narrowed = {
        key: {"before": shapes[key], "after": list(p.shape)}
        for key, p in small.named_parameters()
        if p.ndim > 1 and list(p.shape) != shapes[key]
    }
    verdict = f"The model has {sizes[1]:,} of its {sizes[0]:,} parameters left. " + (
        "Nothing was retrained, so check it on data. The file is for inference only: for a model "
        "to fine-tune, call dagnorm.shrink in Python."
        if amount
        else "Its outputs are as they were."
    )
    rows = [
        (key, *(" × ".join(map(str, s)) for s in own.values())) for key, own in narrowed.items()
    ]
    facts = [
        ("weights", loaded.weights),
        ("written to", output),
        ("load it with", f"torch.export.load({str(output)!r}).module()"),
    ]
    blocks: list[Table | Items] = [
        Table("", facts),
        Table("What was narrowed", rows, ("weight", "before", "after")),
    ]
    data = {
        "model": name,
        "output": str(output),
        "parameters": {"before": sizes[0], "after": sizes[1]},
        "narrowed": narrowed,
        "left_whole": job.left_whole,
    }
    return Document(f"Shrinking of {name}", verdict, blocks), data


def _document(
    name: str, loaded: Loaded, result: Pruning, output: Path, x_range: tuple[float, float]
) -> Document:
    masked = f"which leaves {result.sparsity:.1%} of the eligible ones at 0"
    verdict = f"{result.removed:,} weights were removed, {masked}"
    ranking = "within each layer" if result.allocation == "layers" else "by raw path mass"
    facts = [("weights", loaded.weights), ("ranked", ranking), ("written to", output)]
    conditions = [
        "Only the weights of linear ops and convolutions were cut, and nothing was retrained."
    ]
    if result.opened:
        verdict += (
            ". They were ranked by the norm of the opened network, which gives no bound on the "
            "change, so check the pruned model on data."
        )
    elif not result.bounded:
        verdict += ". No bound holds in half precision, so check the pruned model on data."
    else:
        change, (low, high) = result.output_change.rounded_up(), x_range
        verdict += f", and the outputs move by at most {change}."
        verdict += " That bound is vacuous, so check the pruned model on data." * result.vacuous
        facts += [
            ("change in the outputs (ℓ1)", f"at most {change}"),
            ("size of the outputs before (ℓ1)", f"at most {result.output_bound.rounded_up()}"),
            ("largest seen on random inputs", f"{result.output_seen:.4g}"),
        ]
        conditions.append(
            f"The bounds hold for every input with entries in [{low:.15g}, {high:.15g}], in "
            "eval mode and in exact arithmetic."
        )
    kept = [(n, f"{k:,}", f"{t:,}", f"{k / t:.1%}") for n, (k, t) in result.weights.items() if t]
    if emptied := [n for n, (k, t) in result.weights.items() if t and not k]:
        conditions.append(f"Nothing is left of {', '.join(emptied)}. --exclude spares a layer.")
    picture = Picture(
        "The mass after each layer of the pruned model.",
        lambda: dn.plots.layer_masses(dn.layer_masses(loaded.network, base=1, x_range=x_range)),
    )
    blocks: list[Table | Items] = [
        Table("", facts),
        loaded.openings(),
        Table("What is left", kept, ("weight", "kept", "of", "share")),
        Items("Conditions", conditions),
    ]
    return Document(f"Pruning of {name}", verdict, blocks, [picture])
