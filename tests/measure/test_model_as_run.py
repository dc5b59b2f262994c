"""Bounds hold for the model that its user runs: with its final softmax, and in its number type."""

import math

import pytest
import torch
from network_cases import lifted, linear, scrambled
from torch import nn

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore:The model ends in a softmax")

ENDINGS = {
    "softmax": lambda z: z.softmax(1),
    "log_softmax": lambda z: z.log_softmax(1),
    "log of softmax": lambda z: z.softmax(1).log(),
    "sigmoid": torch.sigmoid,
    "by pixel": lambda z: z.view(-1, 3, 2).log_softmax(1).flatten(1),
    "beside logits": lambda z: torch.cat([z.softmax(1), z[:, :1]], 1),
    "two heads": lambda z: torch.cat([z[:, :4].log_softmax(1), z[:, 4:].softmax(1)], 1),
}


def bodies():
    yield linear([1.0, 0], *[[0.0, 0]] * 5)
    yield linear([1.0, 0.1], [-1.0, 0], *[[0.0, 0]] * 4, bias=[0, 0, -9, -9, -9, -9])
    yield linear(*[[1e-3, 0]] * 6)
    yield scrambled(nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 6))).double()


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_bound_holds_with_the_final_activation(ending):
    x = 20 * torch.rand(500, 2, generator=torch.manual_seed(0), dtype=torch.float64) - 10
    x, step = torch.cat([x, x.sign() * 10, x / 100]), torch.tensor([1e-3, 1e-3])
    for body in bodies():
        model = nn.Sequential(body, lifted(ENDINGS[ending]))
        net, y = dn.capture(model, (2,)), model(x).detach()
        torch.testing.assert_close(net(x), y)
        slopes = (model(x + step).detach() - y).abs() / 1.00001e-3
        for tight in False, True:
            assert slopes.sum(1).max().item() <= dn.lipschitz_bound(net, tight=tight)
        assert slopes.sum(1).max().item() <= dn.lipschitz_bound(net, per="input").sum()
        assert slopes.norm(dim=1).max().item() / 2**0.5 <= dn.lipschitz_bound(net, norm=2)
        assert (slopes.numpy() <= dn.lipschitz_bound(net, per="output")).all()
        assert y.abs().sum(1).max().item() <= dn.output_bound(net, x_range=(-10, 10))
        assert (y.abs().numpy() <= dn.output_bound(net, x_range=(-10, 10), per="output")).all()
        pruned = dn.prune(net, amount=0.95, x_range=(-10, 10))
        assert (model(x) - y).abs().sum(1).max().item() <= pruned.output_change * (1 + 1e-12)


def test_the_bounds_of_a_softmax_are_those_of_probabilities():
    model = nn.Sequential(linear([3.0], [-3.0]), nn.Softmax(1))
    assert dn.lipschitz_bound(model, (1,)) == 3  # the slope at 0
    assert dn.output_bound(model, (1,), x_range=(-99, 99)) == pytest.approx(1, rel=1e-4)
    assert dn.path_norm(model, (1,)) == 6


@pytest.mark.parametrize(
    ("last", "name"),
    [
        (nn.Softmax(1), "softmax"),
        (nn.LogSoftmax(1), "log_softmax"),
        (nn.Sigmoid(), "sigmoid"),
        (nn.LogSigmoid(), "log_sigmoid"),
        (nn.Identity(), None),
    ],
)
def test_a_network_names_its_final_activation_and_gives_its_logits(last, name):
    first, x = linear([3.0], [-1.0]), torch.tensor([[2.0]], dtype=torch.float64)
    net = dn.capture(nn.Sequential(first, last, nn.Flatten()), (1,))
    logits = net.logits
    assert (net.final_activation, logits.final_activation) == (name, None)
    first.weight.data *= 2
    assert (logits(x).tolist(), dn.lipschitz_bound(logits)) == ([[12, -4]], 8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(2, 2).bfloat16(),
        lambda: nn.Linear(2, 2).half(),
        lambda: nn.Sequential(nn.Linear(2, 2), lifted(lambda x: x.half().float())),
    ],
)
def test_half_precision_has_a_norm_and_no_bounds(make):
    net = dn.capture(make(), (2,))
    for ask in (
        lambda: dn.lipschitz_bound(net),
        lambda: dn.lipschitz_bound(net, norm=2),
        lambda: dn.output_bound(net),
        lambda: dn.prune(net, tolerance=1),
        lambda: dn.prune(net, amount=0.5).output_change,
    ):
        with pytest.raises(dn.UnsupportedModelError, match=r"float16|half"):
            ask()
    assert dn.path_norm(net) > 0


@pytest.mark.parametrize("spec", ["", ".3g", ".2e", ".1f", ">12.4", "g", ",.0f", "e"])
@pytest.mark.parametrize("slope", [1.0000004, 12344.0004, 0.00123401])
def test_a_printed_bound_is_never_below_the_true_one(spec, slope):
    model = linear([slope])
    bounds = dn.lipschitz_bound(model, (1,), tight=True), dn.output_bound(model, (1,))
    for bound in *bounds, dn.lipschitz_bound(model, (1,), per="input")[0]:
        assert slope <= float(format(bound, spec).replace(",", "")) <= math.ceil(1.01 * slope)


def test_a_graphs_module_in_half_precision_has_no_bounds_either():
    graph = dn.Graph.from_edges([("x", "y", 1.0, "param")], inputs=["x"], outputs=["y"])
    assert dn.lipschitz_bound(graph.as_module().float()) == 1
    with pytest.raises(dn.UnsupportedModelError, match="bfloat16"):
        dn.lipschitz_bound(graph.as_module().bfloat16())
