"""ProximalAdam on real classifiers: it follows the penalised loss, or says that the model died."""

import copy
import math

import pytest
import torch
from digit_models import SHAPE, accuracy, cnn, mlp, resnet, train, trained
from torch import nn

import dagnorm as dn


def test_a_model_that_fits_well_ends_as_it_does_with_the_penalty_in_the_loss():
    ours, theirs = trained(cnn), trained(cnn)
    train(ours, 60, dn.ProximalAdam(ours.parameters(), dn.PathPenalty(ours, SHAPE), strength=1e-5))
    penalty = dn.PathPenalty(theirs, SHAPE)
    train(theirs, 60, torch.optim.Adam(theirs.parameters()), lambda: 1e-5 * penalty())
    assert accuracy(ours) > 0.9 and abs(accuracy(ours) - accuracy(theirs)) < 0.02
    assert (ours[6].weight == 0).float().mean() > 0.3


def test_a_switch_from_adam_moves_no_weight_by_more_than_a_few_steps():
    model = trained(mlp)
    train(model, 20, adam := torch.optim.Adam(model.parameters()))
    before = copy.deepcopy(model.state_dict())
    optimiser = dn.ProximalAdam(model.parameters(), dn.PathPenalty(model, SHAPE), strength=1)
    optimiser.load_state_dict(adam.state_dict())
    train(model, 1, optimiser)
    torch.testing.assert_close(model.state_dict(), before, atol=2e-3, rtol=0)


@pytest.mark.parametrize("build", [mlp, cnn, resnet])
def test_the_recipe_carries_over(build):
    model, steps = trained(build), 90
    optimiser = dn.ProximalAdam(
        model.parameters(), dn.PathPenalty(model, SHAPE, log=True), strength=0
    )

    def schedule(step):
        optimiser.param_groups[0]["strength"] = 0.05 * min(1, 3 * step / steps)
        optimiser.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / steps)) / 2

    train(model, steps, optimiser, schedule=schedule)
    weights = torch.cat([p.flatten() for p in model.parameters() if p.ndim > 1])
    assert accuracy(model) > 0.95 and (weights == 0).float().mean() > 0.03


def opened():
    hidden = nn.Linear(64, 8), nn.LayerNorm(8), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(8, 10))


@pytest.mark.parametrize(("build", "lr"), [(mlp, 0.002), (opened, 0.02)])
def test_the_step_that_cuts_the_last_path_raises(build, lr):
    torch.manual_seed(0)
    model = build()
    penalty = dn.PathPenalty(dn.capture(model, SHAPE, unsupported="open"))
    optimiser = dn.ProximalAdam(model.parameters(), penalty, strength=100, lr=lr)

    def still_connected(step):
        assert all(p.any() for p in model.parameters() if p.ndim > 1)

    with pytest.raises(dn.DagnormError, match=r"no path is left.*strength 100 is too high"):
        train(model, 200, optimiser, schedule=still_connected)
    first, second = model(torch.rand(2, *SHAPE))
    assert torch.equal(first, second)


def test_a_graph_that_loses_its_last_path_raises():
    module = dn.capture(nn.Linear(3, 1), (3,)).expand().as_module()
    optimiser = dn.ProximalAdam(module.parameters(), dn.PathPenalty(module), strength=100, lr=0.1)
    with pytest.raises(dn.DagnormError, match="no path is left"):
        for _ in range(20):
            module(torch.ones(1, 3)).sum().backward()
            optimiser.step()
