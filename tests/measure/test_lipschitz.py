"""The Lipschitz, output and pruning bounds, against inputs that are searched for."""

import copy
import random

import numpy as np
import pytest
import torch
from graph_cases import Case
from network_cases import Residual, lifted, linear, scrambled
from torch import nn

import dagnorm as dn

SHAPE = (2, 8)
ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.Softplus]
ACTIVATIONS += [nn.Hardswish, nn.Hardsigmoid, nn.PReLU, lambda: nn.LeakyReLU(-2)]


def mixed(seed):
    pick = random.Random(seed)
    first, second, third = (kind() for kind in pick.sample(ACTIVATIONS, 3))
    pool = pick.choice([nn.MaxPool1d, nn.AvgPool1d])(2)
    block = Residual(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2), second)
    layers = nn.Conv1d(2, 2, 1), first, pool, block, nn.Flatten(), nn.Linear(8, 2), third
    return scrambled(nn.Sequential(*layers), seed).double().eval()


def searched(score, low=-1.0, high=1.0, tensors=1):
    """Return the greatest score that projected ascent finds from 64 starts."""
    generator = torch.Generator().manual_seed(0)
    x = low + (high - low) * torch.rand(tensors, 64, *SHAPE, generator=generator).double()
    best = 0.0
    for _ in range(40):
        scores = score(*x.requires_grad_())
        best = max(best, scores.max().item())
        step = torch.autograd.grad(scores.sum(), x)[0].sign() * (high - low) / 25
        x = (x + step).clamp(low, high).detach()
    return best


@pytest.mark.parametrize("seed", range(16))
def test_no_pair_of_inputs_exceeds_the_lipschitz_bound(seed):
    model = mixed(seed)
    total = float(dn.lipschitz_bound(model, SHAPE))
    each = torch.tensor(np.asarray(dn.lipschitz_bound(model, SHAPE, per="input")))
    assert each.sum().item() == pytest.approx(total)

    def moved(x, step):
        return (model(x + 1e-3 * step) - model(x)).abs().sum(1) / 1e-3

    assert searched(lambda x, s: moved(x, s) / s.abs().amax((1, 2)), -3, 3, 2) <= total
    assert searched(lambda x, s: moved(x, s) / (each * s.abs()).sum((1, 2)), -3, 3, 2) <= 1


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 5)])
def test_no_input_exceeds_the_output_or_the_pruning_bound(seed, low, high):
    before = mixed(seed)
    after = copy.deepcopy(before)
    result = dn.prune(after, SHAPE, amount=0.3, rounds=1 + seed % 3, x_range=(low, high))
    assert result.output_bound == dn.output_bound(before, SHAPE, x_range=(low, high))
    assert searched(lambda x: before(x).abs().sum(1), low, high) <= result.output_bound
    assert searched(lambda x: (before(x) - after(x)).abs().sum(1), low, high) <= (
        result.output_change
    )


def test_positive_weights_attain_every_bound():
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.AvgPool1d(2), nn.Conv1d(3, 2, 2))
    model, ones = scrambled(model).double(), torch.ones(1, *SHAPE).double()
    for parameter in model.parameters():
        parameter.data.abs_()
    full, slope = model(ones).sum().item(), (model(2 * ones) - model(ones)).sum().item()
    assert float(dn.lipschitz_bound(model, SHAPE)) == pytest.approx(slope)
    assert float(dn.output_bound(model, SHAPE)) == pytest.approx(full)
    change = dn.prune(model, SHAPE, amount=0.5).output_change
    assert float(change) == pytest.approx(full - model(ones).sum().item())


def test_the_lipschitz_bound_drops_biases_and_is_not_capped():
    model = nn.Sequential(linear([10], bias=[-7]), lifted(lambda x: 10 * nn.ReLU6()(x)))
    assert dn.lipschitz_bound(model, (1,)) == 100


@pytest.mark.parametrize("seed", range(8))
def test_a_graphs_bounds_are_sums_over_its_paths(seed):
    case = Case(seed)
    each = [sum(case.mass(r, 1) for s, r in case.paths() if s == name) for name in case.inputs]
    np.testing.assert_allclose(np.asarray(dn.lipschitz_bound(case.graph(), per="input")), each)
    assert float(dn.lipschitz_bound(case.graph())) == pytest.approx(sum(each))
    pruned = case.graph()
    change = float(dn.prune(pruned, amount=0.5).output_change)
    X = case.X.clip(-1, 1)
    assert np.abs(pruned(X) - case.graph()(X)).sum(1).max() <= change + 1e-12
    assert change == pytest.approx(float(dn.path_norm(case.graph())) - float(dn.path_norm(pruned)))
