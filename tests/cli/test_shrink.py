import json
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import save_file

SOURCE = """from torch import nn
def build():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SOURCE)
    exec(SOURCE, names := {})
    model = names["build"]().eval()
    model[3].weight.data[:, :3] = 0
    save_file(model.state_dict(), "weights.safetensors")
    return model


def test_a_shrunk_model_loads_and_runs(cli, model):
    options = "--weights", "weights.safetensors", "--shrink", "-o", "small.pt2", "--json"
    run = cli("prune", "net.py:build", *options)
    assert json.loads(run.out)["parameters"] == {"before": 90, "after": 57}
    small = torch.export.load("small.pt2").module()
    for rows in 1, 7:
        X = torch.randn(rows, 6)
        torch.testing.assert_close(small(X), model(X))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch pickles a program's weights")
def test_a_shrunk_model_holds_no_pickle_and_is_measured(cli, model):
    cli("prune", "net.py:build", "--weights", "weights.safetensors", "--shrink", "-o", "small.pt2")
    with zipfile.ZipFile("small.pt2") as archive:
        assert not any(b".pkl" in archive.read(name) for name in archive.namelist())
    assert json.loads(cli("norm", "small.pt2", "--json").out)["live"] == 5


def test_what_does_not_go_with_shrink_is_refused(cli, model):
    command = "prune", "net.py:build", "--shrink", "-o"
    assert ".pt2" in cli(*command, "a.safetensors").err
    assert "only --amount" in cli(*command, "a.pt2", "--tolerance", 1).err


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("prune net.py:build -o a.pt2 --shrink --allocation layers", "--allocation"),
        ("prune net.py:build -o a.pt2 --shrink --x-range 0 9", "--x-range"),
        ("prune net.py:build -o a.pt --tolerance 1 --allocation layers", "--allocation"),
        ("prune net.py:build -o a.pt --tolerance 1 --open", "--open"),
        ("prune edges.csv -o a.csv --amount 0.5 --open", "--open"),
        ("norm edges.csv --open", "--open"),
        ("norm net.py:build --input-shape 4:int --open --x-range 0 9", "--x-range"),
    ],
)
def test_a_flag_without_effect_is_refused(cli, model, command, flag):
    run = cli(*command.split())
    assert flag in run.err and not run.out


OWN_OUTPUT = """from collections import namedtuple
from dataclasses import dataclass
from torch import nn
Pair = namedtuple("Pair", "low high")
@dataclass
class Output:
    logits: object
    ends: object
class Net(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return Output(y, Pair(y - 1, y + 1))
def build():
    return Net(nn.Linear(6, 40), nn.ReLU(), nn.Linear(40, 2))
"""


def test_the_file_runs_in_a_process_that_has_only_imported_torch(cli, model, tmp_path):
    (tmp_path / "own.py").write_text(OWN_OUTPUT)
    cli("prune", "own.py:build", "--shrink", "--amount", 0.5, "--x-range", 0, 255, "-o", "a.pt2")
    code = (
        "import torch; y = torch.export.load('a.pt2').module()(torch.ones(3, 6)); "
        "assert y['logits'].shape == y['ends'][1].shape == (3, 2)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
