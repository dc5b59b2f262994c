import subprocess
import sys

import pytest

import dagnorm as dn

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
        ("openpyxl", ["fit", "t.xlsx", "--target", "y", "-o", "m"], "tables"),
    ],
)
def test_a_missing_extra_is_named(module, arguments, extra, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    for name in "t.onnx", "t.xlsx":
        (tmp_path / name).write_bytes(b"PK\x03\x04")
    run = cli(*arguments)
    assert run.code == 2 and f"[{extra}]" in run.err


def test_the_demo_certifies_a_risk_that_lies_between_the_truth_and_the_papers_bound(cli, tmp_path):
    found = cli("demo", "--json", "--report", tmp_path / "demo.html").json
    certificate = found["certificate"]
    assert certificate["informative"] and certificate["sample"] == "training"
    bounds = [certificate["bounds"][name]["value"] for name in ("base_aware", "a_posteriori")]
    assert found["true_risk"] < certificate["risk"] < bounds[0] < bounds[1] < 0.5
    assert (tmp_path / "demo.html").read_text().count("<img") == 2
