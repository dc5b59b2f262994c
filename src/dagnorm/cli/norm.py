"""``dagnorm norm``: the norms of a model, and where they come from."""

from typing import Annotated

import typer

from dagnorm.cli.model_options import (
    OpenFlag,
    OutputOption,
    RandomFlag,
    RangeOption,
    ShapeOption,
    WeightsOption,
    check_range,
)
from dagnorm.cli.output import JsonFlag, ReportOption, deliver


def norm(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="timm:NAME, torchvision:NAME, file.py:factory, package.module:factory, an edge "
            "list, an ONNX or .pt2 file, or a model that fit saved.",
        ),
    ],
    input_shape: ShapeOption = None,
    weights: WeightsOption = None,
    random_weights: RandomFlag = False,
    select_output: OutputOption = None,
    opens: OpenFlag = False,
    base: Annotated[float, typer.Option(help="The factor for each ReLU on a path.")] = 3,
    q: Annotated[float, typer.Option("--q", "-q", help="Take the ℓq norm over paths.")] = 1,
    x_range: RangeOption = None,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer's mass.")] = False,
    paths: Annotated[int, typer.Option(metavar="K", help="List the K heaviest paths.")] = 0,
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Measure a model's path norms and Lipschitz bound."""
    from dagnorm.cli.models import Request
    from dagnorm.report.norms import check_norm_options, report_norms

    check_range(x_range, input_shape)
    check_norm_options(base, q)  # before anything is downloaded
    loaded = Request(model, input_shape, weights, random_weights, select_output, opens).load()
    result = report_norms(loaded, base=base, q=q, x_range=x_range, paths=paths)
    deliver(result.document(all_layers=layers), result, as_json=as_json, report=report)
