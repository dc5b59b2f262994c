import json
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


def test_a_shrunk_model_loads_runs_and_is_measured(cli, model):
    options = "--weights", "weights.safetensors", "--shrink", "-o", "small.pt2", "--json"
    run = cli("prune", "net.py:build", *options)
    assert json.loads(run.out)["parameters"] == {"before": 90, "after": 57}
    small = torch.export.load("small.pt2").module()
    for rows in 1, 7:
        X = torch.randn(rows, 6)
        torch.testing.assert_close(small(X), model(X))
    with zipfile.ZipFile("small.pt2") as archive:
        assert not any(b".pkl" in archive.read(name) for name in archive.namelist())
    assert json.loads(cli("norm", "small.pt2", "--json").out)["live"] == 5


def test_what_does_not_go_with_shrink_is_refused(cli, model):
    command = "prune", "net.py:build", "--shrink", "-o"
    assert ".pt2" in cli(*command, "a.safetensors").err
    assert "only --amount" in cli(*command, "a.pt2", "--tolerance", 1).err
