"""Tables need no PyTorch, and what does need it names the extra."""

import subprocess
import sys
import tomllib
from pathlib import Path

from table_cases import houses

PROGRAM = """
import importlib.machinery, pydoc, sys

class WithoutTorch(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "torch" else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutTorch

import dagnorm as dn
from dagnorm.cli.app import main

for command in [
    "fit old.csv --target price -o m --lam 0.003 --width 8 --jobs 1 --report m.html",
    "predict m new.csv --coverage 0.9 --explain -o p.csv",
    "certify m new.csv --report c.html",
    "export m --coverage 0.9 --explain -o m.onnx",
    "norm timm:resnet18",
]:
    try:
        main(command.split())
    except SystemExit as end:
        assert bool(end.code) == command.startswith("norm"), command

pydoc.render_doc(dn)
model = dn.load("m")
dn.plots.importances(model)
graph = dn.Graph.from_arrays([0], [1], [-2.0], [0], inputs=[0], outputs=[1])
for call in "dn.capture", "dn.ProximalAdam", "model.network_", "dn.load_onnx", "graph.as_module()":
    try:
        eval(call)
    except dn.DagnormError as error:
        print(error, file=sys.stderr)
"""


def test_the_table_commands_run_and_the_others_name_the_extra(tmp_path):
    for seed, name in enumerate(["old.csv", "new.csv"]):
        X, y = houses(200, seed)
        X.assign(price=y).to_csv(tmp_path / name, index=False)
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stderr.count('pip install ".[torch]"') == 6, run.stderr
    assert {"m.html", "p.csv", "c.html", "m.onnx"} < {path.name for path in tmp_path.iterdir()}


def test_only_the_extras_for_networks_bring_torch():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = {"": project["dependencies"], **project["optional-dependencies"]}
    with_torch = {name for name, needs in extras.items() if "torch" in " ".join(needs)}
    assert {"torch", "vision", "onnx"} <= with_torch and not with_torch & {"", "export", "tables"}
