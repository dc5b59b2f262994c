import copy

import pytest
import torch
from sklearn.linear_model import Lasso
from torch import nn

import dagnorm as dn

X = torch.randn(200, 8, generator=torch.Generator().manual_seed(0)).double()
Y = (2 * X[:, :1] - X[:, 1:2]).relu()


def trainer(model, strength=0.01, **options):
    penalty = dn.PathPenalty(model, X, **options)
    optimiser = dn.ProximalAdam(model.parameters(), penalty, strength=strength, lr=0.03)
    return optimiser, torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 400)


def train(model, optimiser, scheduler, steps):
    for _ in range(steps):
        optimiser.zero_grad()
        ((model(X) - Y).square().mean() / 2).backward()
        optimiser.step()
        scheduler.step()


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 6), *middle, nn.ReLU(), nn.Linear(6, 1)).double()


def test_on_a_linear_model_it_finds_the_lasso():
    model = nn.Linear(8, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    train(model, *trainer(model, 0.15), 400)
    lasso = torch.tensor(Lasso(0.15, fit_intercept=False, tol=1e-10).fit(X, Y[:, 0]).coef_)
    torch.testing.assert_close(model.weight[0].detach(), lasso, atol=1e-4, rtol=0)
    assert torch.equal(model.weight[0] == 0, lasso == 0) and (lasso == 0).any()


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("middle", [[], [nn.BatchNorm1d(6)]])
def test_useless_inputs_get_exact_zeros(middle, log):
    model = mlp(*copy.deepcopy(middle))
    train(model, *trainer(model, 0.09 if log else 0.003, log=log), 400)
    reach = dn.lipschitz_bound(model, X, per="input")
    assert [bool(mass) for mass in reach] == [True] * 2 + [False] * 6
    assert (model(X) - Y).square().mean() < 0.02 * Y.var()


def test_without_strength_it_is_adam():
    ours, theirs = mlp(), mlp()
    train(ours, *trainer(ours, 0), 20)
    adam = torch.optim.Adam(theirs.parameters(), 0.03)
    train(theirs, adam, torch.optim.lr_scheduler.CosineAnnealingLR(adam, 400), 20)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_run_resumes_from_its_state_dicts(tmp_path):
    whole, first, second = mlp(), mlp(), mlp()
    train(whole, *trainer(whole), 20)
    parts, resumed = (first, *trainer(first)), (second, *trainer(second))
    train(*parts, 10)
    torch.save([part.state_dict() for part in parts], tmp_path / "run.pt")
    for part, state in zip(resumed, torch.load(tmp_path / "run.pt"), strict=True):
        part.load_state_dict(state)
    train(*resumed, 10)
    torch.testing.assert_close(second.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_penalty_of_another_model_is_refused():
    model = mlp()
    optimiser = dn.ProximalAdam(model.parameters(), dn.PathPenalty(mlp(), X), strength=1)
    model(X).sum().backward()
    with pytest.raises(dn.DagnormError, match="same model"):
        optimiser.step()


OPTIONS = [
    {"weight_decay": 0.3},
    {"weight_decay": 0.3, "decoupled_weight_decay": True},
    {"maximize": True, "weight_decay": 0.1},
    {"amsgrad": True, "betas": (0.5, 0.5)},
]


def steps(model, optimiser, count):
    train(model, optimiser, torch.optim.lr_scheduler.ConstantLR(optimiser, 1), count)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_group_takes_adams_options_and_adams_state(options):
    def proximal(model, **group):
        groups = [{"params": model.parameters(), **group}]
        return dn.ProximalAdam(groups, dn.PathPenalty(model, X), strength=0, lr=0.03)

    ours, theirs = mlp(), mlp()
    if "decoupled_weight_decay" in options:
        adam = torch.optim.AdamW(theirs.parameters(), 0.03, weight_decay=options["weight_decay"])
    else:
        adam = torch.optim.Adam(theirs.parameters(), 0.03, **options)
    steps(ours, proximal(ours, **options), 10)
    steps(theirs, adam, 10)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    resumed = proximal(ours)
    state = copy.deepcopy(adam.state_dict())
    # torch 2.6 does not save this option.
    state["param_groups"][0].setdefault("decoupled_weight_decay", type(adam) is torch.optim.AdamW)
    resumed.load_state_dict(state)
    steps(ours, resumed, 10)
    steps(theirs, adam, 10)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_state_that_does_not_say_how_its_weights_decay_is_refused():
    model = mlp()
    state = torch.optim.AdamW(model.parameters()).state_dict()
    state["param_groups"][0].pop("decoupled_weight_decay", None)
    optimiser = dn.ProximalAdam(model.parameters(), dn.PathPenalty(model, X), strength=0)
    with pytest.raises(dn.DagnormError, match="True if it is from AdamW"):
        optimiser.load_state_dict(state)


def test_maximize_negates_the_loss_and_not_the_penalty():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    groups = [{"params": model.parameters(), "maximize": True}]
    optimiser = dn.ProximalAdam(groups, dn.PathPenalty(model, (1,)), strength=1, lr=0.05)
    for _ in range(300):
        optimiser.zero_grad()
        (-(model.weight - 3).square() / 2).sum().backward()
        optimiser.step()
    assert model.weight.item() == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("other", [torch.optim.SGD, torch.optim.Adamax, torch.optim.NAdam])
def test_the_state_of_another_optimiser_is_refused(other):
    model = mlp()
    steps(model, theirs := other(model.parameters(), 0.01), 1)
    with pytest.raises(dn.DagnormError, match="not the state of"):
        trainer(model)[0].load_state_dict(theirs.state_dict())
