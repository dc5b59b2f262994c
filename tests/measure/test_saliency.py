import math

import numpy as np
import pytest
import torch
from graph_cases import Case
from network_cases import linear, masses_of, random_model, scrambled
from torch import nn

import dagnorm as dn


def plain_cnn():
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(4, 3, 2), nn.ReLU()
    return scrambled(nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 2))).double()


def test_it_is_proportional_to_synflow():
    model = plain_cnn()
    shares = dn.saliency(model, (2, 8, 8))
    for parameter in model.parameters():
        parameter.data.abs_()
    flow = model(torch.ones(1, 2, 8, 8).double()).sum()
    flow.backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(shares[name], (parameter * parameter.grad / flow).detach())


@pytest.mark.parametrize("seed", range(12))
def test_it_is_the_gradient_of_the_log_norm_in_the_log_weights(seed):
    model, shape = random_model(seed)
    shares = dn.saliency(model, shape, base=3)
    norm = masses_of(model, shape).sum()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            (slope,) = torch.autograd.grad(norm.log(), module.weight, retain_graph=True)
            torch.testing.assert_close(shares[f"{name}.weight"], slope * module.weight.detach())


def test_rescaling_neurons_changes_nothing():
    model = plain_cnn()
    before = dn.saliency(model, (2, 8, 8))
    scale = 2.0 ** torch.tensor([60.0, -60, 5, 0]).double()
    model[0].weight.data *= scale[:, None, None, None]
    model[0].bias.data *= scale
    model[3].weight.data /= scale[:, None, None]
    torch.testing.assert_close(dn.saliency(model, (2, 8, 8)), before)


def test_on_resnet152_each_path_leaves_by_the_last_layer_and_starts_somewhere():
    model = pytest.importorskip("torchvision.models").resnet152().eval()
    net = dn.capture(model, (3, 64, 64))
    shares = dn.saliency(net)
    assert all(share.isfinite().all() and share.min() >= 0 for share in shares.values())
    assert (shares["fc.weight"].sum() + shares["fc.bias"].sum()).item() == pytest.approx(1)
    starts = [share.sum() for name, share in shares.items() if name.endswith("bias")]
    assert (shares["conv1.weight"].sum() + sum(starts)).item() == pytest.approx(1)

    before = dn.path_norm(net)
    model.layer3[7].conv2.weight.data[:100] = 0
    lost = shares["layer3.7.conv2.weight"][:100].sum().item()
    assert float(dn.path_norm(net) / before) == pytest.approx(1 - lost)


@pytest.mark.parametrize("seed", range(6))
def test_a_graphs_shares_are_those_of_the_paths_through_each_edge(seed):
    case = Case(seed, edges=30)
    masses = [(route, case.mass(route, 1)) for _, route in case.paths()]
    trainable = [i for i, edge in enumerate(case.edges) if edge[3] == "param"]
    through = np.array([sum(mass for route, mass in masses if i in route) for i in trainable])
    total = sum(mass for _, mass in masses)
    np.testing.assert_allclose(dn.saliency(case.graph())["weight"], through / total)


def test_the_layers_show_where_the_mass_grows():
    model = nn.Sequential(linear([1, -2], [3, 0]), nn.ReLU(), linear([10, -10], bias=[5]))
    found = [(it.name, float(it.mass)) for it in dn.layer_masses(model, (2,))]
    assert found == [("input", 2), ("0", 6), ("1", 18), ("2", 185)]
    assert dn.layer_masses(model, (2,))[2].growth == 3


@pytest.mark.parametrize("seed", range(10))
def test_the_heaviest_paths_are_those_of_the_expansion(seed):
    model, shape = random_model(seed, maxima=False, largest=4, blocks=2)
    net = dn.capture(model, shape)
    ours, theirs = (dn.heaviest_paths(subject, k=12) for subject in (net, net.expand()))
    assert [float(p.mass) for p in ours] == pytest.approx([float(p.mass) for p in theirs])


def test_a_heavy_path_names_its_neurons():
    model = nn.Sequential(linear([1, -2], [7, 0]), nn.ReLU(), linear([10, -1], bias=[50]))
    first, second = dn.heaviest_paths(model, (2,), k=2)
    assert (first.neurons, first.mass) == (("input[1]", "0[0]", "1[0]", "2[0]"), 60)
    assert second.neurons == ("constant", "2[0]")
    assert math.isclose(float(second.share), 50 / 161)
