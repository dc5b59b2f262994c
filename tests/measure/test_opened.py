"""The measurements on an opened network."""

import copy
import pickle

import pytest
import torch
from network_cases import Forward, scrambled
from torch import nn
from torch.nn.utils import prune

import dagnorm as dn


def normalised():
    layers = nn.Linear(3, 4, bias=False), nn.LayerNorm(4), nn.Linear(4, 2, bias=False)
    return scrambled(nn.Sequential(*layers)).double()


def opened(model, example=(3,)):
    return dn.capture(model, example, unsupported="open")


def test_a_range_scales_the_models_inputs_and_leaves_the_cuts_at_1():
    model = normalised()
    A, scale, shift, C = (p.detach().abs() for p in model.parameters())
    expected = 5 * A.sum() + (C @ (scale + shift)).sum()
    assert float(dn.path_norm(opened(model), x_range=(-5, 2))) == pytest.approx(expected.item())


def test_the_paths_and_the_shares_add_up_and_a_cut_goes_by_its_modules_name():
    net = opened(normalised())
    paths = dn.heaviest_paths(net, k=100)
    assert sum(float(path.share) for path in paths) == pytest.approx(1)
    assert {path.neurons[0].partition("[")[0] for path in paths} == {"input", "1", "constant"}
    shares = dn.saliency(net)
    assert (shares["0.weight"].sum() + shares["2.weight"].sum()).item() == pytest.approx(1)


def test_every_record_and_picture_says_that_it_was_opened():
    net, whole = opened(normalised()), opened(nn.Linear(3, 2))
    facts = dn.summary(net)
    assert (facts.inputs, facts.outputs, facts.opened) == (3, 2, net.opened)
    assert "opened" in facts.to_json() and "opened" not in dn.summary(whole).to_json()
    for picture in dn.plots.layer_masses, dn.plots.adjacency, dn.plots.dag, dn.plots.symbol:
        assert "opened network" in picture(net).get_suptitle()
        assert "opened" not in picture(whole).get_suptitle()
    assert "opened network" in dn.plots.layer_masses(dn.layer_masses(net, base=1)).get_suptitle()


@pytest.mark.parametrize(
    ("ask", "name"),
    [
        (dn.output_bound, "output bound"),
        (lambda net: dn.prune(net, tolerance=1), "tolerance"),
        (lambda net: dn.prune(net, amount=0.5).output_change, "output_change"),
        (dn.check_assumption_2, "assumptions"),
    ],
)
def test_what_would_not_hold_for_the_model_is_refused_by_name(ask, name):
    with pytest.raises(dn.UnsupportedModelError, match=f"{name}.* opened"):
        ask(opened(normalised()))


def test_attention_trains_under_masks_that_it_would_bypass():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    result = dn.prune(opened(block, (5, 8)), amount=0.5)
    assert "self_attn.out_proj.weight" in result.weights and result.sparsity == 0.5
    assert pickle.loads(pickle.dumps(result)).to_json()["output_change"] is None
    block, X = copy.deepcopy(block), torch.randn(4, 5, 8)
    block(X)[..., 0].sum().backward()
    projection = block.self_attn.out_proj
    assert torch.equal(projection.weight_orig.grad != 0, projection.weight_mask.bool())
    before = block(X)
    prune.remove(projection, "weight")
    torch.testing.assert_close(block(X), before)


def test_an_embedding_is_not_pruned_through_the_layer_that_is_tied_to_it():
    parts = {"table": nn.Embedding(9, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 9)}
    model = Forward(lambda m, ids: m.head(m.mix(m.table(ids))), **parts)
    model.head.weight = model.table.weight
    with pytest.warns(dn.DagnormWarning, match="head is not pruned"):
        result = dn.prune(opened(model, torch.ones(1, 3, dtype=torch.long)), amount=0.5)
    assert list(result.weights) == ["mix.weight"] and not prune.is_pruned(model.table)


def test_a_gru_is_pruned_in_both_of_its_weights():
    gru, X = nn.GRU(3, 4, batch_first=True), torch.randn(2, 5, 3)
    plain = copy.deepcopy(gru)
    for name in dn.prune(opened(gru, (5, 3)), amount=0.5).weights:
        getattr(plain, name).data *= getattr(gru, f"{name}_mask")
    assert not plain.weight_hh_l0.all() and not plain.weight_ih_l0.all()
    torch.testing.assert_close(gru(X), plain(X))
