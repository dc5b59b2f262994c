"""``dagnorm export``: a saved model as an ONNX file, which runs without Python."""

from pathlib import Path
from typing import Annotated

import typer

from dagnorm._common.document import Document, Table
from dagnorm.cli.output import JsonFlag, check_output, deliver
from dagnorm.cli.predict import CoverageOption, ExplainFlag, LabelOption, explained_class
from dagnorm.cli.table_options import SavedArgument
from dagnorm.io.disk import expanded


def export(
    model: SavedArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: MODEL, ending in .onnx."),
    ] = None,
    coverage: CoverageOption = None,
    explain: ExplainFlag = False,
    label: LabelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a saved model, with its encoding, as an ONNX file."""
    from dagnorm.tabular.estimators.export import write_onnx
    from dagnorm.tabular.estimators.prediction import PredictionRequest
    from dagnorm.tabular.estimators.saving import load_fit

    fitted, _ = load_fit(model)  # as in `predict`, without importing scikit-learn
    output = output or model.with_suffix(".onnx")
    check_output(output, "ONNX model")
    label = explained_class(fitted, label, explain)
    write_onnx(fitted, output, PredictionRequest(coverage, explain, label))

    import onnx

    graph = onnx.load_model_from_string(expanded(output).read_bytes()).graph
    inputs, outputs = (
        {it.name: it.doc_string for it in side} for side in (graph.input, graph.output)
    )
    blocks = [
        Table("Inputs, each shaped (rows, 1)", list(inputs.items())),
        Table("Outputs", list(outputs.items())),
    ]
    document = Document(
        f"Export of {model}", f"Wrote {output}, which onnxruntime runs alone.", blocks
    )
    data = {"model": str(model), "output": str(output), "inputs": inputs, "outputs": outputs}
    deliver(document, data, as_json=as_json)
