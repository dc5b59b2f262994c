"""Certified radii, against closed forms and attacks."""

import math

import numpy as np
import pytest
import torch
from box_cases import mlp
from network_cases import Forward, linear, scrambled
from pytest import approx
from torch import nn

import dagnorm as dn
from dagnorm.verification import ball_search as search, radius

CNN = scrambled(
    nn.Sequential(
        nn.Conv2d(1, 3, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 3)
    )
)


def lipschitz_alone(monkeypatch, *arguments):
    with monkeypatch.context() as patch, pytest.warns(dn.DagnormWarning, match="too large"):
        patch.setattr(radius, "MOST_COST", 0)
        return dn.certified_radius(*arguments)


def flips(model, X, radii, norm):
    """Whether projected gradient steps change a prediction within the radii."""
    labels, sizes = model(X).argmax(1), torch.tensor(radii).to(X).view(-1, *[1] * (X.ndim - 1))
    noise, flipped = torch.zeros_like(X), torch.zeros(len(X), dtype=torch.bool)
    for step in range(12):
        scores = model(X + noise.requires_grad_())
        flipped |= scores.argmax(1) != labels
        lead = scores.topk(2).values
        (slope,) = torch.autograd.grad((lead[:, 1] - lead[:, 0]).sum(), noise)
        if norm == 2:
            noise = (noise / sizes + 0.8**step * (1e9 * slope).renorm(2, 0, 1)).renorm(2, 0, 1)
        else:
            noise = (noise / sizes + 0.8**step * slope.sign()).clamp(-1, 1)
        noise = noise.detach() * sizes
    return flipped


@pytest.mark.parametrize("norm", ["inf", 2])
@pytest.mark.parametrize(
    ("model", "shape"), [(scrambled(mlp(6, 16, 16, 16, 4)), (6,)), (CNN, (1, 4, 4))]
)
def test_radii_are_safe_near_an_attack_and_above_the_lipschitz_ones(
    model, shape, norm, monkeypatch
):
    X = torch.randn(40, *shape, generator=torch.manual_seed(0)).to(model[0].weight)
    radii, alone = dn.certified_radius(model, X, norm), lipschitz_alone(monkeypatch, model, X, norm)
    assert not flips(model, X, radii, norm).any()
    assert flips(model, X, 5 * radii, norm).float().mean() > 0.5
    assert (radii >= alone).all() and (alone > 0).all() and radii.mean() > 1.5 * alone.mean()


def test_tuned_lines_give_larger_radii(monkeypatch):
    model, X = mlp(6, 16, 16, 4), torch.randn(30, 6, generator=torch.manual_seed(0))
    tuned = dn.certified_radius(model, X)
    monkeypatch.setattr(search, "_ROUNDS", [(12, 0.001, 0)])
    assert tuned.mean() > 1.01 * dn.certified_radius(model, X).mean()


def test_a_deep_orthogonal_model_keeps_its_lipschitz_radius():
    """Linear bounds lose at each layer, where the product of norms does not."""
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32, bias=False) for _ in range(8)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    model = Forward(lambda m, x: m.last(m.body(x)), last=layers[-1], body=nn.Sequential())
    for layer in layers[:-1]:
        model.body.extend([layer, Forward(lambda _, x: x.abs())])
    X = torch.randn(10, 32)
    first, second = model(X).topk(2).values.detach().numpy().T
    assert (dn.certified_radius(model, X, 2) >= (first - second - 0.01) / math.sqrt(2)).all()


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_radius_holds_in_the_models_own_number_type(dtype, alone, monkeypatch):
    torch.manual_seed(0)
    model, X = nn.Linear(8, 2).to(dtype), torch.randn(1000, 8).to(dtype)
    model.bias.data += 1e-3 / torch.finfo(dtype).eps * 30  # so that the scores round coarsely
    found = lipschitz_alone(monkeypatch, model, X) if alone else dn.certified_radius(model, X)
    radii, before = torch.tensor(found), model(X).argmax(1)
    toward = (model.weight[0] - model.weight[1]).sign() * (2 * before - 1)[:, None]
    moved = (X.double() + radii[:, None] * toward).to(dtype)
    assert (model(moved).argmax(1) == before).all()
    assert (radii > 0).any()


def test_a_radius_is_never_taken_from_measured_rounding():
    """The worst case of rounding in its sums of 200,000 terms is above its margins."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(200_000, 2))
    X = torch.rand(2, 1, 25_002)
    with pytest.warns(dn.DagnormWarning, match=r"model\.double\(\)"):
        assert dn.certified_radius(model, X).tolist() == [0, 0]
    model, X = model.double(), X.double()
    margins = model(X).diff().abs().detach().numpy().ravel()
    assert (
        dn.certified_radius(model, X) > margins / dn.lipschitz_bound(model, X, tight=True)
    ).all()


def test_scores_that_a_sigmoid_rounds_to_a_tie_have_no_radius():
    model = nn.Sequential(linear([1.0], [2.0]), nn.Sigmoid()).float()
    assert model(torch.tensor([[20.0]])).argmax() == 0
    assert dn.certified_radius(model, [[20.0]]) == [0]
    assert 0.5 < dn.certified_radius(model, [[1.0]])[0] < 1


def test_a_linear_classifiers_radius_is_its_distance_to_the_boundary():
    model = scrambled(nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))).double().eval()
    X = torch.randn(30, 5, dtype=torch.float64, generator=torch.manual_seed(0))
    scores, rows = model(X).detach(), torch.autograd.functional.jacobian(model, X[:1])[0, :, 0]
    best = scores.argmax(1)
    distances = (scores.amax(1, True) - scores) / (rows[best, None] - rows).abs().sum(2)
    wanted = distances.nan_to_num(math.inf).amin(1).numpy()
    graph = dn.capture(model, (5,)).expand()
    for subject, batch in (model, X), (model, X.numpy()), (graph, X), (graph.as_module(), X):
        assert dn.certified_radius(subject, batch) == approx(wanted, rel=1e-6)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("end", [nn.Identity(), nn.Tanh(), nn.Softmax(1)], ids=str)
@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
def test_no_attack_within_the_radius_changes_a_prediction(seed, end):
    model = mlp(2, 3, 3, seed=seed).append(end)
    X = 3 * torch.randn(200, 2, dtype=torch.float64)
    radii = torch.tensor(dn.certified_radius(model, X))
    box = torch.cartesian_prod(*[torch.linspace(-1, 1, 5)] * 2)
    attacked = model((X + radii[:, None] * box[:, None]).view(-1, 2)).argmax(1).view(25, -1)
    assert (radii > 0).all()
    assert (attacked == model(X).argmax(1)).all()


def test_a_tie_has_no_radius_and_a_constant_an_infinite_one():
    assert dn.certified_radius(linear([1.0], [-1.0]), [[0.0], [2.0]]) == approx([0, 2])
    assert dn.certified_radius(linear([0.0], [0.0], bias=[1, 0]), [[5.0]]) == [math.inf]
    assert dn.certified_radius(linear([1.0], [-1.0]), np.zeros((0, 1))).shape == (0,)


def test_a_model_with_two_inputs_takes_a_tuple():
    model = Forward(lambda m, a, b: m.f(a + 3 * b), f=linear([1.0], [-1.0]))
    assert dn.certified_radius(model, (torch.ones(1, 1), torch.ones(1, 1))) == approx([1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: dn.certified_radius(net, [[1, 2]], norm=1), "norm must be"),
        (lambda net: dn.certified_radius(net, [[1, 2, 3]]), "rows have the shapes"),
        (lambda _: dn.certified_radius(mlp(2, 3), [1, 2]), "no batch axis"),
        (lambda _: dn.certified_radius(CNN, np.ones((1, 4, 4))), "no batch axis"),
        (lambda net: dn.certified_radius(net, [[1, 2], [math.nan, 0]]), "row 1 of X"),
        (lambda net: dn.certified_radius(net, [1, 2]), "no batch axis"),
        (lambda net: dn.certified_radius(net, [["a", "b"]]), "X"),
        (lambda _: dn.certified_radius(linear([1.0]), [[1.0]]), "two or more classes"),
        (lambda _: dn.certified_radius(nn.ReLU(), np.ones((1, 2, 2))), "one score for each class"),
    ],
)
def test_a_bad_call_is_explained(call, message):
    with pytest.raises(dn.DagnormError, match=message):
        call(dn.capture(mlp(2, 3), (2,)))
