"""The default ranking of `prune`. Each of its three steps has a test that fails without it."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from network_cases import Forward, scrambled
from torch import nn

import dagnorm as dn


def mlp(*sizes, bias=True):
    torch.manual_seed(0)
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair, bias), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).double()


def cnn():
    layers = nn.Conv1d(2, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.Conv1d(6, 4, 3, groups=2)
    return scrambled(nn.Sequential(*layers)).double().eval()


def kept(model, shape, **options):
    dn.prune(model, shape, **options)
    return [mask for name, mask in model.named_buffers() if name.endswith("_mask")]


def rescale(before, after, seed):
    scale = 10 ** (6 * torch.rand(len(before.bias), generator=torch.manual_seed(seed)).double() - 3)
    before.weight.data *= scale.view(-1, *[1] * (before.weight.ndim - 1))
    before.bias.data *= scale
    groups = getattr(after, "groups", 1)
    after.weight.data.unflatten(0, (groups, -1)).div_(
        scale.view(groups, 1, -1, *[1] * (after.weight.ndim - 2))
    )


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize(
    ("build", "shape", "pairs"),
    [(lambda: mlp(6, 9, 7, 3), (6,), [(0, 2), (2, 4)]), (cnn, (2, 8), [(1, 3)])],
)
def test_rescaling_neurons_changes_no_mask(build, shape, pairs, rounds):
    first, second = build(), build()
    for before, after in pairs:
        rescale(second[before], second[after], before)
    X = torch.randn(5, *shape).double()
    torch.testing.assert_close(first(X), second(X))
    masks = (kept(model, shape, amount=0.6, rounds=rounds) for model in (first, second))
    torch.testing.assert_close(*masks)


def test_a_graph_is_pruned_as_its_model_is():
    model = mlp(6, 9, 7, 3, bias=False)
    graph = dn.capture(model, (6,)).expand()
    dn.prune(graph, amount=0.6)
    expected = torch.cat([mask.flatten() for mask in kept(model, (6,), amount=0.6)])
    np.testing.assert_array_equal(graph.weight[graph.trainable] != 0, expected)


def test_a_shortcut_is_not_starved_by_the_branch_beside_it():
    block = Forward(lambda m, x: m.skip(x) + m.branch(x), branch=mlp(*[64] * 5), skip=mlp(64, 64))
    raw = dn.prune(copy.deepcopy(block), (64,), amount=0.3, allocation="global")
    assert raw.weights["skip.0.weight"][0] == 0
    assert dn.prune(block, (64,), amount=0.3).weights["skip.0.weight"][0] > 0.6 * 64**2


def test_no_layer_is_emptied_while_another_has_weights_to_spare():
    result = dn.prune(mlp(40, 40, 40, 1), (40,), amount=0.998)
    assert all(left for left, _ in result.weights.values())


def test_neurons_of_overstated_mass_do_not_crowd_out_the_others():
    """A neuron's mass overstates it wherever terms cancel, as they do around batch norm."""
    model = mlp(8, 32, 32, 32)
    offset = 10 ** torch.linspace(-1, 1, 32).double()
    first = model[0]
    model[0] = Forward(lambda m, x: m.first(x) + offset - offset, first=first)
    for allocation, cut_off in ("global", True), ("layers", False):
        options = {"amount": 0.5, "exclude": ["0", "4"], "allocation": allocation}
        (mask,) = kept(copy.deepcopy(model), (8,), **options)
        assert (mask.sum(0) == 0).any() == cut_off


def test_a_neuron_that_hardly_matters_goes_first():
    model = mlp(10, 10, 4)
    model[2].weight.data[:, 0] *= 1e-6
    into, out = kept(model, (10,), amount=0.1)
    assert not into[0].any() and not out[:, 0].any()


def test_a_pretrained_resnet_moves_less_than_under_magnitude_pruning():
    timm = pytest.importorskip("timm")
    from sklearn.datasets import load_sample_images

    try:
        dense = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError:
        pytest.skip("the weights cannot be downloaded")
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    X = (photos[..., 100:324, 200:424] / 255 - 0.45) / 0.225
    ours, theirs = copy.deepcopy(dense), copy.deepcopy(dense)
    dn.prune(ours, (3, 64, 64), amount=0.3)
    weights = [weight.data for weight in theirs.parameters() if weight.ndim > 1]
    cut = np.quantile(torch.cat([weight.flatten() for weight in weights]).abs().numpy(), 0.3)
    for weight in weights:
        weight *= weight.abs() > cut
    with torch.no_grad():
        before, *after = (model(X).log_softmax(1) for model in (dense, ours, theirs))
    moved = [(before.exp() * (before - logs)).sum() for logs in after]
    assert moved[0] < moved[1] / 2


def test_with_batch_norm_the_weights_that_go_leave_each_mean_nearly_as_it_was():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(300), nn.ReLU(), nn.Linear(300, 40)).eval()
    weight = model[2].weight.detach().clone()
    (mask,) = kept(model, (300,), amount=0.5)
    by_size = weight * (weight.abs() < weight.abs().median())
    assert (weight * (1 - mask)).sum(1).norm() < by_size.sum(1).norm() / 2


def test_with_batch_norm_an_input_that_varies_little_loses_more_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(40), nn.ReLU(), nn.Linear(40, 200)).eval()
    model[0].bias.data[:10] = -1.5  # these ReLUs are mostly off, though their mass is larger
    (mask,) = kept(model, (40,), amount=0.5)
    assert mask[:, :10].mean() < mask[:, 10:].mean() - 0.05
