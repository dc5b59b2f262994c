"""``dagnorm norm`` and ``dagnorm prune``, and the checkpoints that they read and write."""

import argparse
import runpy

import pytest
import torch
from garbling import survivors
from network_cases import norm_of, scrambled
from safetensors.torch import load_file, save_file

import dagnorm as dn
from dagnorm.frontends.torch.weights import load_weights

FACTORY = """
from torch import nn

def build():
    print("building")
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))

def conv():
    return nn.Conv1d(2, 2, 3)

def broken():
    return 1 / 0
"""
EDGES = "source,target,weight,kind\nx,h,-2,param\nh,r,,relu\nr,y,0.5,fixed\nx,y,0.25,param\n"


@pytest.fixture
def trained(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "net.py").write_text(FACTORY)
    (tmp_path / "edges.csv").write_text(EDGES)
    model = scrambled(runpy.run_path("net.py")["build"]())
    capsys.readouterr()
    return model


def test_an_edge_list_gives_both_norms_the_depth_and_the_counts(cli, trained):
    found = cli("norm", "edges.csv", "--base", 2, "--q", 2, "--paths", 1, "--json").json
    assert found["weighted_path_norm"]["value"] == pytest.approx((2**2 + 0.25**2) ** 0.5)
    assert found["path_norm"]["value"] == pytest.approx((1 + 0.25**2) ** 0.5)
    assert (found["relu_depth"], found["edges"]) == (1, {"param": 2, "fixed": 1, "relu": 1})
    assert found["heaviest_paths"][0]["neurons"] == ["x", "h", "r", "y"]
    assert "The weighted path norm is 3.25" in cli("norm", "edges.csv").out


@pytest.mark.parametrize("spec", ["net.py:build", "net:build"])
def test_a_factory_is_measured_and_says_where_its_weights_came_from(spec, cli, trained):
    found = cli("norm", spec, "--json").json
    torch.manual_seed(0)
    wanted = norm_of(runpy.run_path("net.py")["build"](), (3,))
    assert found["weighted_path_norm"]["value"] == pytest.approx(wanted)
    assert (found["parameters"], found["nonlinear"]) == (34, 4)
    assert "seed 0" in found["weights"]


@pytest.mark.parametrize("spec", ["timm:resnet10t", "torchvision:squeezenet1_1"])
def test_a_library_model_has_its_own_input_shape(spec, cli):
    pytest.importorskip(spec.partition(":")[0])
    found = cli("norm", spec, "--random-weights", "--json").json
    assert found["input_shapes"][0][0] == 3 and found["weights"].startswith("random")


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "save",
    [
        save_file,
        torch.save,
        lambda s, path: torch.save({"state_dict": prefixed(s, "model."), "epoch": 3}, path),
        lambda s, path: torch.save({"model": prefixed(s, "module._orig_mod.")}, path),
        lambda s, path: torch.save({"net": s, "args": argparse.Namespace(lr=1)}, path),
        lambda s, path: torch.save(s, path, _use_new_zipfile_serialization=False),
    ],
)
def test_a_checkpoint_as_people_save_it_is_the_one_measured(save, cli, trained):
    save(trained.state_dict(), "w.bin")
    found = cli("norm", "net.py:build", "--weights", "w.bin", "--json").json
    assert found["weighted_path_norm"]["value"] == pytest.approx(norm_of(trained, (3,)))
    assert found["weights"].startswith("w.bin")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda m: m, "torch.save(model.state_dict()"),
        (lambda m: m[:3].state_dict(), "Missing keys: 3.weight, 3.bias"),
        (lambda m: m.state_dict() | {"extra": torch.ones(1)}, "Unexpected keys: extra"),
        (lambda m: m.state_dict() | {"3.bias": torch.ones(5)}, "3.bias is (5,), not (2,)"),
        (lambda m: {"a": m.state_dict(), "b": m.state_dict()}, "several sets of weights"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_never_measured(content, cause, cli, trained):
    torch.save(content(trained), "w.pt")
    run = cli("norm", "net.py:build", "--weights", "w.pt")
    assert (run.code, run.out) == (2, "") and cause in run.err


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_damaged_checkpoint_gives_an_error_or_loads(save, trained, tmp_path):
    save(trained.state_dict(), "w.bin")
    assert set(survivors(lambda path: load_weights(trained, path), tmp_path / "w.bin")) <= {""}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["edgs.csv"], "Did you mean 'edges.csv'"),
        (["resnet18"], "timm:NAME"),
        (["net.py"], "net.py:factory"),
        (["net.py:biuld"], "Did you mean 'build'"),
        (["net.py:broken"], "net.py, line 12"),
        (["net.py:conv"], "--input-shape"),
        (["net.py:conv", "--input-shape", "3,9"], "fails on an input of shape (1, 3, 9)"),
        (["net.py:conv", "--input-shape", "2,-1"], "is not a shape"),
        (["edges.csv", "--random-weights"], "does not apply to an edge list"),
        (["edges.csv", "--q", "0"], "q must be above 0"),
    ],
)
def test_bad_input_exits_2_with_a_remedy(arguments, cause, cli, trained):
    run = cli("norm", *arguments)
    assert (run.code, run.out) == (2, "") and cause in run.err


def test_prune_writes_weights_that_the_plain_model_loads(cli, trained):
    save_file(trained.state_dict(), "w.safetensors")
    arguments = "prune", "net.py:build", "--weights", "w.safetensors", "--amount", 0.5
    found = cli(*arguments, "-o", "small.safetensors", "--json").json
    x, before = 2 * torch.rand(500, 3) - 1, dn.capture(trained, (3,))
    y = before(x)
    trained.load_state_dict(load_file("small.safetensors"))
    assert sum(int((trained[i].weight == 0).sum()) for i in (0, 3)) == found["removed"] == 10
    assert 0 < (before(x) - y).abs().sum(1).max() <= found["output_change"]["value"]
    assert "overwrite" in cli(*arguments, "-o", "w.safetensors").err


def test_prune_writes_an_edge_list_for_an_edge_list(cli, trained):
    run = cli("prune", "edges.csv", "--tolerance", 0.3, "-o", "small.csv")
    assert "at most 0.25" in run.out
    assert dn.path_norm(dn.Graph.from_csv("small.csv")) == 1
