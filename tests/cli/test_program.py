import os
import subprocess
import sys
import zipfile

import pytest

import dagnorm as dn
from dagnorm.cli.app import main

LIGHT = """
import sys, dagnorm
from dagnorm.cli.app import main
for arguments in ["--help"], ["fit", "--help"], "bound --norm 6 --d 11 --n 1000".split():
    try:
        main(arguments)
    except SystemExit as stop:
        assert not stop.code
print("loaded:", sorted({"torch", "numba", "sklearn", "pandas", "matplotlib"} & set(sys.modules)))
"""


def test_help_bound_and_the_import_load_nothing_heavy():
    run = subprocess.run([sys.executable, "-c", LIGHT], capture_output=True, text=True, check=True)
    assert run.stdout.endswith("loaded: []\n")


def test_every_public_name_resolves_and_is_documented():
    assert [name for name in dn.__all__ if not getattr(dn, name).__doc__] == []


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("timm", ["norm", "timm:resnet18"], "vision"),
        ("torchvision.models", ["norm", "torchvision:resnet18"], "vision"),
        ("onnx", ["norm", "t.onnx"], "onnx"),
        ("python_calamine", ["fit", "t.xlsx", "--target", "y", "-o", "m"], "tables"),
    ],
)
def test_a_missing_extra_is_named(module, arguments, extra, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    for name in "t.onnx", "t.xlsx":
        with zipfile.ZipFile(name, "w") as workbook:
            workbook.writestr("[Content_Types].xml", "")
    run = cli(*arguments)
    assert run.code == 2 and f"[{extra}]" in run.err


def test_the_demo_gains_from_depth_and_each_bound_lies_above_the_truth(cli, tmp_path):
    found = cli("demo", "--json", "--report", tmp_path / "demo.html").json
    assert min(found["relus_by_layer"]) > 0
    assert found["true_risk"] < 0.1 * found["two_layer"]["true_risk"]
    held, bounds = found["holdout_certificate"], found["certificate"]["bounds"]
    by_norm = [bounds[name]["value"] for name in ("base_aware", "a_posteriori")]
    assert held["informative"] and found["true_risk"] < held["risk"] < by_norm[0] < by_norm[1]
    assert (tmp_path / "demo.html").read_text().count("<img") == 2


BOUND = [sys.executable, "-m", "dagnorm", "bound", "--norm", "6", "--d", "11", "--n", "1000"]


def test_output_in_a_narrow_code_page_loses_nothing(monkeypatch, tmp_path):
    (tmp_path / "e.csv").write_text("source,target,weight,kind\nλ,y,2,param\n", encoding="utf-8")
    with open(tmp_path / "out", "w", encoding="cp1252") as out, pytest.raises(SystemExit):
        monkeypatch.setattr(sys, "stdout", out)
        main(["norm", str(tmp_path / "e.csv"), "--paths", "1"])
    assert "λ → y" in (tmp_path / "out").read_text(encoding="utf-8")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device that is always full")
@pytest.mark.parametrize("command", [BOUND, [*BOUND, "--help"]])
def test_a_full_standard_output_is_one_message(command):
    with open("/dev/full", "w") as full:
        run = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1) and "No space" in run.stderr


@pytest.mark.parametrize("path", ["x" * 300 + ".csv", "x/" * 3000, "~nobody-at-all/e.csv"], ids=len)
@pytest.mark.parametrize(
    "command",
    ["norm {}", "norm {}.py:f", "norm e.csv --report {}", "prune e.csv --amount 0.5 -o {}"],
)
def test_an_impossible_path_is_one_message(command, path, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e.csv").write_text("source,target,weight,kind\nx,y,2,param\n")
    run = cli(*command.format(path).split())
    assert (run.code, run.out, run.err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("body", ["torch.empty(2**60, dtype=torch.int8)", "bytearray(2**60)"])
def test_memory_that_runs_out_is_one_message(body, cli, tmp_path):
    (tmp_path / "big.py").write_text(f"import torch\ndef build(): return {body}\n")
    run = cli("norm", f"{tmp_path}/big.py:build")
    assert run.code == 2 and run.err.startswith("Error: Memory ran out")
