"""The penalty's value and gradient against autograd through module surgery."""

import copy
import math

import pytest
import torch
from network_cases import linear, masses_of, random_model, scrambled
from pytest import approx
from torch import nn
from torch.nn.utils import parametrizations

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore:The model's own output overflows")

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def small():
    layers = nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Flatten(), nn.Linear(9, 2)
    return scrambled(nn.Sequential(*layers))


def gradients(value, model):
    return torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(24))
def test_the_value_and_gradient_are_those_of_the_symbol(seed, device):
    model, shape = random_model(seed, largest=15)
    if not list(model.parameters()):
        model.append(nn.Flatten()).append(nn.LazyLinear(1, dtype=torch.float64))
        model(torch.zeros(1, *shape, dtype=torch.float64))
    log, dtype = seed % 2 == 1, torch.float32 if seed % 3 else torch.float64
    ours = copy.deepcopy(model).to(device, dtype)
    wanted = masses_of(model, shape, base=2).sum()
    wanted, found = wanted.log() if log else wanted, dn.PathPenalty(ours, shape, base=2, log=log)()
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    assert (found.dtype, found.device.type) == (dtype, device)
    assert found.item() == approx(wanted.item(), rel=tolerance)
    for a, b in zip(gradients(-3 * found, ours), gradients(-3 * wanted, model), strict=True):
        torch.testing.assert_close(a.to(b), b, rtol=tolerance, atol=tolerance * b.abs().max())


def test_the_gradient_passes_through_reparametrisations_ties_and_slopes():
    tied = parametrizations.weight_norm(nn.Linear(3, 3))
    model = scrambled(nn.Sequential(tied, nn.PReLU(3), tied, nn.GELU())).double()
    penalty = dn.PathPenalty(model, (3,))
    assert torch.autograd.gradcheck(lambda *_: penalty(), tuple(model.parameters()))


def test_a_zero_weight_gets_a_zero_gradient_and_a_positive_threshold():
    model = nn.Sequential(linear([0.0, 2.0]), nn.ReLU(), linear([-5.0])).float()
    penalty = dn.PathPenalty(model, (2,))
    assert [g.tolist() for g in gradients(penalty(), model)] == [[[0, 15]], [[-6]]]
    assert penalty.thresholds()[model[0].weight].tolist() == [[15, 15]]


def test_an_overflow_is_an_error_and_the_logarithm_serves_instead():
    model = nn.Sequential(*(linear([10.0]) for _ in range(400))).float()
    with pytest.raises(dn.DagnormError, match=r"overflows torch\.float32.*log=True"):
        dn.PathPenalty(model, (1,))()
    value = dn.PathPenalty(model, (1,), log=True)()
    assert value.item() == approx(400 * math.log(10))
    assert [g.item() for g in gradients(value, model)] == approx([0.1] * 400, rel=1e-4)


def test_a_gradient_past_the_largest_float_stays_finite():
    model = nn.Sequential(linear([1e30]), linear([1e-30]), linear([1e30])).float()
    assert all(g.isfinite().all() for g in gradients(dn.PathPenalty(model, (1,))(), model))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_makes_no_difference(device):
    model = small().to(device)
    penalty = dn.PathPenalty(model, (2, 5))
    with torch.autocast(device, torch.bfloat16):
        value = dn.PathPenalty(model, (2, 5))()
        found = gradients(value, model)
    torch.testing.assert_close([value, *found], [penalty(), *gradients(penalty(), model)])


def test_it_reads_the_running_statistics_and_leaves_them_alone():
    model = small().train()
    penalty, state = dn.PathPenalty(model, (2, 5)), copy.deepcopy(model.state_dict())
    value = penalty()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    (value + model(torch.randn(8, 2, 5)).sum()).backward()  # the pass overwrites the statistics
    assert model.training
    assert value != penalty().item() == approx(float(dn.weighted_path_norm(model, (2, 5))))


def test_one_penalty_follows_a_whole_training_run():
    model = small()
    penalty, optimiser = (
        dn.PathPenalty(model, (2, 5), log=True),
        torch.optim.Adam(model.parameters()),
    )
    start = penalty().item()
    for _ in range(20):
        optimiser.zero_grad()
        penalty().backward()
        optimiser.step()
    assert start > penalty().item() == approx(math.log(dn.weighted_path_norm(model, (2, 5))))


def test_frozen_parameters_get_no_gradient():
    model = small()
    model[0].requires_grad_(False)
    dn.PathPenalty(model, (2, 5))().backward()
    assert (model[0].weight.grad, bool(model[4].weight.grad.all())) == (None, True)


def test_a_compiled_training_step_gets_the_same_gradient():
    model = scrambled(dn.ResNet(3, state=5, width=4, blocks=2)).double()
    penalty = dn.PathPenalty(model)
    wanted = torch.autograd.grad(penalty(), list(model.parameters()))
    torch.compile(lambda: (2 * penalty()).backward(), backend="eager")()
    torch.testing.assert_close([p.grad / 2 for p in model.parameters()], list(wanted))


@pytest.mark.parametrize("log", [False, True])
def test_a_second_derivative_is_refused_and_the_first_is_still_right(log):
    model = small()
    penalty, first, last = dn.PathPenalty(model, (2, 5), log=log), model[0].weight, model[4].weight
    strength = torch.tensor(1.0, requires_grad=True)
    loss = strength * penalty() + first.sum() * last.sum()
    (slope,) = torch.autograd.grad(loss, first, create_graph=True)
    torch.testing.assert_close(slope, gradients(penalty(), model)[0] + last.sum())
    for cause in last, strength:
        with pytest.raises(dn.DagnormError, match="no second derivative"):
            torch.autograd.grad(slope.sum(), cause, retain_graph=True)


def test_a_captured_network_serves_in_place_of_its_model():
    model = small()
    penalty = dn.PathPenalty(dn.capture(model, (2, 5)))
    assert penalty.model is model
    torch.testing.assert_close(
        gradients(penalty(), model), gradients(dn.PathPenalty(model, (2, 5))(), model)
    )
    with pytest.raises(dn.DagnormError, match="leave the example out"):
        dn.PathPenalty(dn.capture(model, (2, 5)), (2, 5))


def test_an_opened_network_is_penalised_on_both_sides_of_its_cut():
    first, last = linear([2.0], [-3.0]), linear([4.0, -5.0])
    model = nn.Sequential(first, nn.LayerNorm(2, elementwise_affine=False), last)
    value = dn.PathPenalty(dn.capture(model, (1,), unsupported="open"))()
    assert value.item() == 14
    assert [g.tolist() for g in gradients(value, model)] == [[[1], [-1]], [[1, -1]]]
