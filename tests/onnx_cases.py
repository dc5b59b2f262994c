"""Small ONNX files, and what onnxruntime makes of them."""

import numpy as np
import pytest
import torch

from dagnorm import load_onnx

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def weights(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def floats(values):
    return np.array(values, np.float32)


def model(signature, body, opset=18, **initializers):
    """Build from ONNX's text form: ``model("(float[N,3] x) => (y)", "y = Relu(x)")``."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 1, "custom": 1]>'
    built = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    for name, array in initializers.items():
        built.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return built


def single(op, shape, *constants, opset=18, **attributes):
    """Build one operator on a batch of rows. A constant of None is an input left out."""
    named = {f"c{i}": value for i, value in enumerate(constants) if value is not None}
    inputs = ["x", *(f"c{i}" if f"c{i}" in named else "" for i in range(len(constants)))]
    built = model(f"(float[{','.join(map(str, ['N', *shape]))}] x) => (y)", "", opset, **named)
    built.graph.node.append(onnx.helper.make_node(op, inputs, ["y"], **attributes))
    return built


def saved(built, folder):
    onnx.save(built, folder / "model.onnx")
    return folder / "model.onnx"


def run(path, batches):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(
        None, {i.name: x for i, x in zip(session.get_inputs(), batches, strict=True)}
    )


def agreeing(path, *arguments, rows=3, oracle=run, **options):
    """Load a file, and check that the network computes what the oracle does."""
    network = load_onnx(path, *arguments, **options)
    shapes = enumerate(network.input_shapes, 100)
    batches = [3 * weights(rows, *shape, seed=seed) for seed, shape in shapes]
    ours = network(*map(torch.tensor, batches))
    for got, wanted in zip(
        ours if isinstance(ours, tuple) else [ours], oracle(path, batches), strict=True
    ):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5 * np.abs(wanted).max())
    return network
