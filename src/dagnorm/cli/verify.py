"""``dagnorm verify``: whether a property holds, for one network or for a list of instances."""

import math
from pathlib import Path
from typing import Annotated

import typer

import dagnorm as dn
from dagnorm._common.errors import DagnormError
from dagnorm._common.progress import progress
from dagnorm.cli.model_options import OutputOption, RandomFlag, ShapeOption, WeightsOption
from dagnorm.cli.output import JsonFlag, check_output, deliver
from dagnorm.io.disk import expanded, replacing
from dagnorm.io.guard import declare_input

_DEFAULT_SECONDS = 60
_EXIT_CODES = {"error": 2, "violated": 1, "unknown": 3, "holds": 0}  # the first that occurs is used


def verify(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A network, as for norm. Or, without a PROPERTY, a CSV file whose lines name an "
            "ONNX file, a VNN-LIB file and a time limit.",
        ),
    ],
    prop: Annotated[
        Path | None, typer.Argument(metavar="[PROPERTY]", help="A VNN-LIB file.")
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(help="Give up after this long. Default: 60, or each instance's own limit."),
    ] = None,
    rounding: Annotated[
        bool, typer.Option("--rounding", help="Cover the model's rounding in the proof too.")
    ] = False,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write VNN-COMP's result file, or for a list a table of results."
        ),
    ] = None,
    input_shape: ShapeOption = None,
    weights: WeightsOption = None,
    random_weights: RandomFlag = False,
    select_output: OutputOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Prove that no input in a box gives unsafe outputs, or find one that does.

    Exits 0 if the property holds, 1 if it is violated, and 3 if that is unknown.
    """
    if prop is None:
        if not model.lower().endswith((".csv", ".txt")):
            raise DagnormError(f"Give a VNN-LIB file after {model}, or else a list of instances.")
        if any([input_shape, weights, random_weights, select_output]):
            raise DagnormError("The options for one network have no effect on a list. Drop them.")
        verdicts = _verify_list(expanded(model), seconds, rounding, results, as_json)
    else:
        from dagnorm.cli.models import Request
        from dagnorm.io.model_file import is_model_file
        from dagnorm.verification.competition import result_text

        check_output(results, "result")
        if expanded(model).is_file() and is_model_file(expanded(model)):
            raise DagnormError(
                f"{model} is a model of a table, whose columns VNN-LIB cannot name. Bound its "
                "predictions with dagnorm range."
            )
        loaded = Request(model, input_shape, weights, random_weights, select_output, False).load()
        limit = _DEFAULT_SECONDS if seconds is None else seconds
        found = dn.verify(loaded.network, prop, limit, rounding)
        if results is not None:
            with replacing(results) as draft:
                draft.write_text(result_text(found), "ascii")
        deliver(found.document(f"{prop} on {model}"), found, as_json=as_json)
        verdicts = {found.verdict}
    raise typer.Exit(next(code for verdict, code in _EXIT_CODES.items() if verdict in verdicts))


def _verify_list(
    path: Path, seconds: float | None, rounding: bool, results: Path | None, as_json: bool
) -> set[str]:
    """Run a list of instances, and return the verdicts that occurred."""
    from dagnorm.verification import competition

    check_output(results, "table")
    instances = competition.read_instances(path)
    for name in {name for instance in instances for name in (instance.network, instance.prop)}:
        declare_input(competition.locate(path.parent, name))  # so that a clash shows at once
    outcomes = []
    with progress("Verifying", len(instances)) as advance:
        limit = math.inf if seconds is None else seconds
        for outcome in competition.run_instances(instances, path.parent, limit, rounding):
            outcomes.append(outcome)
            advance(1)
    outcomes.sort(key=lambda outcome: outcome.instance.line)
    if results is not None:
        import pandas as pd

        from dagnorm.io.writing import write_table

        write_table(pd.DataFrame([outcome.as_row() for outcome in outcomes]), results)
    deliver(competition.summarise(outcomes, rounding), {"instances": outcomes}, as_json=as_json)
    return {outcome.found.verdict if outcome.found else "error" for outcome in outcomes}
