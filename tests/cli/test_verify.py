"""``dagnorm verify``, with its counterexamples replayed by onnxruntime."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import helper, numpy_helper

from dagnorm import frontends


def write_property(name, limit):
    """The output is unsafe from this limit up."""
    text = "".join(f"(declare-const {it} Real)\n" for it in ("X_0", "X_1", "Y_0"))
    text += "".join(f"(assert (>= X_{k} -0.1))\n(assert (<= X_{k} 0.1))\n" for k in range(2))
    Path(name).write_text(f"{text}(assert (>= Y_0 {limit}))\n")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A network that computes ``|a − b|``, whose greatest value on the box is 0.2."""
    monkeypatch.chdir(tmp_path)
    weights = {"W": [[1, -1], [-1, 1]], "V": [[1], [1]]}
    nodes = [
        helper.make_node("MatMul", ["x", "W"], ["z"]),
        helper.make_node("Relu", ["z"], ["h"]),
        helper.make_node("MatMul", ["h", "V"], ["y"]),
    ]
    x, y = ([helper.make_tensor_value_info(n, 1, [1, size])] for n, size in (("x", 2), ("y", 1)))
    tensors = [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()]
    graph, opsets = helper.make_graph(nodes, "g", x, y, tensors), [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "net.onnx")
    for name, limit in ("true", 0.21), ("false", 0.19), ("close", 0.2):
        write_property(f"{name}.vnnlib", limit)


@pytest.mark.parametrize(
    ("name", "code", "word"), [("true", 0, "unsat"), ("false", 1, "sat"), ("close", 3, "unknown")]
)
def test_each_verdict_has_its_exit_code_and_result_file(cli, name, code, word):
    run = cli("verify", "net.onnx", f"{name}.vnnlib", "--results", "out.txt")
    assert (run.code, Path("out.txt").read_text().split()[0]) == (code, word)


def test_the_result_files_counterexample_holds_in_onnxruntime(cli):
    run = cli("verify", "net.onnx", "false.vnnlib", "--results", "out.txt", "--json")
    values = dict(re.findall(r"\((\w+) (\S+?)\)", Path("out.txt").read_text()))
    x = np.array([[values["X_0"], values["X_1"]]], float)
    (y,) = onnxruntime.InferenceSession("net.onnx").run(None, {"x": x.astype(np.float32)})
    assert np.abs(x).max() <= 0.1 and y.item() == float(values["Y_0"]) >= 0.19
    assert json.loads(run.out)["counterexample"] == x[0].tolist()


def test_the_headline_says_what_a_proof_covers(cli):
    assert "exact arithmetic" in " ".join(cli("verify", "net.onnx", "true.vnnlib").out.split())
    assert "exact" not in cli("verify", "net.onnx", "true.vnnlib", "--rounding").out


def test_a_list_loads_each_network_once_and_survives_a_bad_line(cli, monkeypatch):
    Path("packed.vnnlib.gz").write_bytes(gzip.compress(Path("true.vnnlib").read_bytes()))
    lines = [
        "net.onnx,packed.vnnlib,5",
        "",
        "gone.onnx,true.vnnlib,5",
        "net.onnx, false.vnnlib, 5.0",
    ]
    Path("instances.csv").write_text("\r\n".join(lines))
    loads, load = [], frontends.load_onnx
    monkeypatch.setattr(frontends, "load_onnx", lambda path: loads.append(path.name) or load(path))
    run = cli("verify", "instances.csv", "--results", "out.csv")
    assert (run.code, loads) == (2, ["net.onnx", "gone.onnx"])
    assert "1 proved, 1 violated" in run.out and "Line 3: There is no" in run.out
    assert pd.read_csv("out.csv").result.tolist() == ["unsat", "error", "sat"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.onnx", "Give a VNN-LIB file"),
        ("list.csv", "line 1: expected a network"),
        ("list.csv --input-shape 2", "no effect on a list"),
        ("list.csv --results list.csv", "would overwrite"),
        ("net.onnx true.vnnlib --results true.vnnlib", "would overwrite"),
        ("net.onnx true.vnnlib --seconds -1", "--seconds must be"),
    ],
)
def test_a_bad_call_is_explained(cli, arguments, message):
    Path("list.csv").write_text("network,property,seconds\n")
    run = cli("verify", *arguments.split())
    assert run.code == 2 and message in run.err
