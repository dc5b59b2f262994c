"""``dagnorm norm`` and ``dagnorm prune``, and the checkpoints that they read and write."""

import argparse
import json
import os
import pickle
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from garbling import survivors
from network_cases import Forward, norm_of, scrambled
from safetensors.torch import load_file, save_file
from torch import nn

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

def normalised():
    return nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))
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
        lambda s, path: torch.save(s, path, pickle_protocol=4),
        lambda s, path: torch.save(
            {"model": s, "loss": np.ones(2), "to": Path("."), "seen": {1}}, path, pickle_protocol=5
        ),
        lambda s, path: torch.save(
            s, path, pickle_protocol=4, _use_new_zipfile_serialization=False
        ),
        lambda s, path: Path(path).write_bytes(pickle.dumps(s)),
        lambda s, path: torch.save(prefixed(s, "module.") | {"n_averaged": torch.tensor(9)}, path),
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


class Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("form", ["archive", "old", "plain"])
def test_code_in_a_checkpoint_never_runs(protocol, form, cli, trained):
    content = trained.state_dict() | {"hook": Command()}
    zipped = form == "archive"
    torch.save(content, "w.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    if form == "plain":
        Path("w.pt").write_bytes(pickle.dumps(content, protocol))
    run = cli("norm", "net.py:build", "--weights", "w.pt")
    assert "mkdir" in run.err and "could run code" in run.err and not Path("ran").exists()


@pytest.mark.parametrize("given", ["w", "w/m.safetensors.index.json", "w/m-2-of-2.safetensors"])
def test_shards_are_read_from_their_folder_their_index_or_one_of_them(given, cli, trained):
    state, folder = trained.state_dict(), Path("w")
    shard = {key: f"m-{1 + i % 2}-of-2.safetensors" for i, key in enumerate(state)}
    folder.mkdir()
    (folder / "m.safetensors.index.json").write_text(json.dumps({"weight_map": shard}))
    for name in set(shard.values()):
        save_file({key: state[key] for key in state if shard[key] == name}, folder / name)
    arguments = "net.py:build", "--weights", given
    found = cli("norm", *arguments, "--json").json
    assert found["weighted_path_norm"]["value"] == pytest.approx(norm_of(trained, (3,)))
    first = folder / "m-1-of-2.safetensors"
    assert "overwrite" in cli("prune", *arguments, "--amount", 0.5, "-o", first).err
    first.unlink()
    assert "no shard" in cli("norm", *arguments).err


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize(("saved", "built"), [(0, 1), (1, 0), (0, 2), (1, 2), (0, 0)])
def test_weight_norm_loads_into_either_form_or_a_plain_layer(saved, built, dim, tmp_path):
    forms = nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, lambda layer, dim: layer
    source, model = (nn.Sequential(forms[i](nn.Conv1d(2, 3, 2), dim=dim)) for i in (saved, built))
    torch.save(prefixed(scrambled(source).state_dict(), "generator."), tmp_path / "w.pt")
    load_weights(model, tmp_path / "w.pt")
    x = torch.randn(4, 2, 5)
    torch.testing.assert_close(model(x), source(x))


class Gain(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * (self.gain["by"] if isinstance(self.gain, dict) else self.gain)

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


@pytest.mark.parametrize("gain", [7, {"by": 7.0}, {"by": torch.tensor(7.0)}, torch.full((1,), 7.0)])
def test_extra_state_is_loaded(gain, tmp_path):
    torch.save({"model": nn.Sequential(Gain(gain), Gain(2)).state_dict()}, tmp_path / "w.pt")
    model = nn.Sequential(Gain(), Gain())
    load_weights(model, tmp_path / "w.pt")
    assert dn.path_norm(model, (1,)) == 14


@pytest.mark.parametrize(
    ("second", "cause"),
    [(nn.Identity(), "Missing keys: 1._extra_state"), (Gain({"by": np.float32(2)}), "NumPy")],
)
def test_extra_state_that_cannot_be_loaded_is_an_error(second, cause, tmp_path):
    torch.save(nn.Sequential(Gain(), second).state_dict(), tmp_path / "w.pt")
    with pytest.raises(dn.DagnormError, match=cause):
        load_weights(nn.Sequential(Gain(), Gain()), tmp_path / "w.pt")


def two_heads(m, x):
    a, b = m.body(x).clamp(max=float("inf")).chunk(2, 1)
    token = m.token.expand(x.size(0), 1, 3)
    flat = torch.cat([token, a, b * torch.tensor([2.0])], 1).view(x.size(0), -1)
    return {"logits": m.head(flat), "most": flat.max(1)[0]}


def exported(model, rows, path, **options):
    if torch.__version__ < "2.9":
        pytest.skip("this torch pickles a program's weights")
    torch.export.save(torch.export.export(model.eval(), (torch.ones(rows, 2, 3),), **options), path)


@pytest.mark.parametrize(("rows", "dynamic"), [(1, False), (3, False), (3, True)])
def test_an_exported_program_measures_as_its_model(rows, dynamic, cli, tmp_path):
    body = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(), nn.Dropout())
    model = scrambled(Forward(two_heads, body=body, token=torch.ones(3), head=nn.Linear(9, 2)))
    shapes = {"inputs": ({0: torch.export.Dim.DYNAMIC},)} if dynamic else None
    exported(model, rows, tmp_path / "m.pt2", dynamic_shapes=shapes)
    for output in None, "logits":
        chosen = ("--select-output", output) if output else ()
        found = cli("norm", tmp_path / "m.pt2", *chosen, "--json").json
        network = dn.capture(model, (2, 3), output=output)
        assert found["path_norm"]["value"] == pytest.approx(float(dn.path_norm(network)))
        names = [layer.name for layer in dn.layer_masses(network)]
        assert [layer["name"] for layer in found["layers"]] == names


def test_an_exported_program_that_mixes_rows_or_reaches_files_is_refused(cli, tmp_path):
    path = tmp_path / "m.pt2"
    exported(Forward(lambda m, x: x.relu() - x.mean(0)), 3, path)
    assert "mixes the rows" in cli("norm", path).err
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    for target in b"os.system", b"torch.ops.aten.from_file.default":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data.replace(b"torch.ops.aten.relu.default", target))
        assert "not a plain tensor operator" in cli("norm", path).err
    path.write_bytes(path.read_bytes()[:-50])
    assert "torch.export.save" in cli("norm", path).err


@pytest.mark.parametrize(
    "save", [save_file, torch.save, lambda state, path: torch.save(state, path, pickle_protocol=4)]
)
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
        (["edges.csv", "--q", "0"], "q must be from"),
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


OPENED = "net.py:normalised", "--input-shape", "2:int", "--open"


def test_an_opened_model_says_where_and_has_no_lipschitz_bound(cli, trained):
    assert "--open" in cli("norm", *OPENED[:-1]).err
    found, text = cli("norm", *OPENED, "--json").json, cli("norm", *OPENED).out
    torch.manual_seed(0)
    _, first, _, last = runpy.run_path("net.py")["normalised"]()
    mass = sum(p.abs().sum().item() for layer in (first, last) for p in layer.parameters())
    assert found["path_norm"]["value"] == pytest.approx(2 * mass)
    assert [place["kind"] for place in found["opened"]] == ["embedding", "normalisation"]
    assert found["lipschitz_bound"] is found["tight_lipschitz_bound"] is None
    assert "norm of the opened network is" in text and "layer_norm" in text and "ℓ∞" not in text


def test_an_opened_model_is_pruned_by_amount_and_without_a_bound(cli, trained):
    run = cli("prune", *OPENED, "--amount", 0.5, "-o", "w.pt")
    assert "opened network" in run.out and "at most" not in run.out
    assert sum(int((torch.load("w.pt")[f"{i}.weight"] == 0).sum()) for i in (1, 3)) == 10
    assert "--tolerance" in cli("prune", *OPENED, "--tolerance", 1, "-o", "w.pt").err


def test_the_tight_lipschitz_bound_stands_beside_the_default(cli, tmp_path):
    (tmp_path / "pool.py").write_text("import torch\nmodel = torch.nn.MaxPool2d(4)")
    found = cli("norm", f"{tmp_path}/pool.py:model", "--input-shape", "1,4,4", "--json").json
    assert found["lipschitz_bound"]["value"] == 16
    assert found["tight_lipschitz_bound"]["value"] == pytest.approx(1)


def test_prune_takes_an_allocation_and_spares_what_is_excluded(cli, trained):
    arguments = "prune", "net.py:build", "--amount", 0.5, "-o", "w.pt", "--json"
    assert cli(*arguments).json["allocation"] == "layers"
    found = cli(*arguments, "--allocation", "global", "--exclude", "3").json
    assert (found["allocation"], found["removed"]) == ("global", 6)
    assert torch.load("w.pt")["3.weight"].all()


def test_a_saved_model_with_a_log_link_says_what_its_output_is(cli, tmp_path):
    X = torch.rand(60, 2, generator=torch.manual_seed(0)).numpy()
    model = dn.PathNormRegressor(loss="poisson", lam=0.1, width=4, n_jobs=1)
    model.fit(X, (4 * X[:, 0]).round()).save(tmp_path / "counts.dagnorm")
    assert "logarithm" in cli("norm", tmp_path / "counts.dagnorm").out
