"""The constants of each activation against quadrature of PyTorch's own function."""

import math

import pytest
import torch
from network_cases import Forward, lifted, linear
from pytest import approx
from torch import nn
from torch.nn import functional as F

import dagnorm as dn


def prelu(slope):
    return nn.PReLU(init=slope, dtype=torch.float64)


ACTIVATIONS = [
    nn.ReLU(),
    *(kind(slope) for kind in (nn.LeakyReLU, prelu) for slope in (0.2, -0.5, -3.0, 1.0, 2.5)),
    nn.RReLU().eval(),
    lifted(torch.abs),
    nn.ReLU6(),
    *(nn.Hardtanh(*ends) for ends in [(-1, 1), (-2, 0.5), (1, 3), (-4, -1), (-2, 0)]),
    lifted(lambda x: x.clamp(min=-1.5)),
    lifted(lambda x: x.clamp(min=2)),
    lifted(lambda x: x.clamp(max=0)),
    lifted(lambda x: torch.minimum(x, torch.tensor(0.75))),
    nn.Threshold(0.5, 0.5),
    nn.Softshrink(0.7),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.LogSigmoid(),
    nn.Hardswish(),
    nn.Hardsigmoid(),
    *(nn.Softplus(beta, threshold=200) for beta in (1, 3, -2)),
    *(nn.ELU(alpha) for alpha in (1, 0.3, 2.5, -1)),
    nn.SELU(),
    nn.CELU(0.5),
    nn.SiLU(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Mish(),
    lifted(lambda x: x * torch.sigmoid(x)),
    lifted(lambda x: x * F.hardsigmoid(x)),
    lifted(lambda x: x * F.softplus(x).tanh()),
    lifted(lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))),
]


def by_quadrature(phi, base):
    """Return c0, c1, the Lipschitz constant and abs φ(0), from slopes on a fine grid."""
    step = 2.0**-14
    t = (torch.arange(-36 / step, 36 / step, dtype=torch.float64) + 0.5) * step
    t = torch.cat(
        [t, t.new_tensor([kink + side for kink in (-3, 0, 3) for side in (-1e-12, 1e-12)])]
    )
    t = t.sort().values.requires_grad_()
    (slopes,) = torch.autograd.grad(phi(t[:, None]).sum(), t)
    turns, places = slopes.diff().abs(), (t[1:] + t[:-1]).detach().abs() / 2
    sides = slopes[len(t) // 2 - 1 : len(t) // 2 + 1].tolist()
    beta = min(max(0, min(sides)), max(sides))
    at_zero = phi(torch.zeros(1, 1, dtype=torch.float64)).abs().item()
    c0, c1 = at_zero + base * (turns * places).sum(), abs(beta) + base * turns.sum()
    return c0.item(), c1.item(), slopes.abs().max().item(), at_zero


@pytest.mark.parametrize("phi", ACTIVATIONS, ids=str)
def test_the_constants_match_quadrature(phi):
    net = dn.capture(phi, torch.zeros(1, 1, dtype=torch.float64))
    c0, c1, lipschitz, at_zero = by_quadrature(phi, base=2)
    smooth = isinstance(phi, nn.GELU | nn.SiLU | nn.Mish)  # elsewhere a kink falls between points
    tolerance = 1e-7 if smooth else 2e-4
    one, five = (float(dn.weighted_path_norm(net, base=2, x_range=(0, p))) for p in (1, 5))
    assert (five - one) / 4 == approx(c1, abs=tolerance)
    assert one - (five - one) / 4 == approx(c0, abs=tolerance)
    assert lipschitz * (1 - 1e-7) <= dn.lipschitz_bound(net) <= lipschitz + tolerance
    assert float(dn.output_bound(net)) == approx(at_zero + lipschitz, abs=tolerance)


def test_relu6_does_not_cap_the_mass():
    model = lifted(lambda x: 10 * F.relu6(10 * x))
    assert dn.lipschitz_bound(model, (1,)) == 100
    assert dn.path_norm(model, (1,)) == 10 * (6 + 2 * 10)


def test_each_prelu_channel_has_its_own_slope_and_is_read_live():
    model = nn.PReLU(3)
    net = dn.capture(model, (3, 2))
    model.weight.data = torch.tensor([0.5, -2.0, 4.0])
    assert dn.weighted_path_norm(net) == 2 * ((0.5 + 0.5 * 3) + 3 * 3 + (1 + 3 * 3))
    assert dn.lipschitz_bound(net) == 2 * (1 + 2 + 4)


@pytest.mark.parametrize(
    ("phi", "reason"),
    [
        (nn.Softplus(threshold=5), "jumps at its threshold"),
        (nn.Threshold(1, 0), "not continuous"),
        (nn.Hardshrink(), "not continuous"),
        (lifted(torch.exp), "slope is unbounded"),
        (lifted(torch.sin), "register_activation"),
    ],
)
def test_an_activation_without_a_norm_is_refused(phi, reason):
    with pytest.raises(dn.UnsupportedModelError, match=f"(?i){reason}"):
        dn.capture(phi, (3,))


def test_a_user_can_register_a_module_or_an_op():
    class Softsign(nn.Module):
        def forward(self, x):
            return x / (1 + (x * x).sqrt())

    model = Forward(lambda m, x: m.phi(m.layer(x)), layer=linear([5.0]), phi=Softsign())
    with pytest.raises(dn.UnsupportedModelError, match="div in phi"):
        dn.capture(model, (1,))
    rule = dn.ActivationRule(lipschitz=1, bend=2, moment=2, slope=1, at_zero=0)
    dn.register_activation(Softsign)(lambda module: rule)
    assert dn.weighted_path_norm(model, (1,)) == 2 * 3 + (1 + 2 * 3) * 5

    rule = dn.ActivationRule(lipschitz=1, bend=2, moment=math.pi, slope=1, at_zero=0)
    dn.register_activation(torch.atan)(lambda: rule)
    assert float(dn.path_norm(lifted(lambda x: x.atan_()), (1,))) == approx(math.pi + 3)


def test_a_registered_rule_that_is_too_small_is_refused():
    class Steep(nn.Module):
        def forward(self, x):
            return torch.tanh(4 * x)

    rule = dn.ActivationRule(lipschitz=1, bend=8, moment=2, slope=4, at_zero=0)
    dn.register_activation(Steep)(lambda module: rule)
    with pytest.raises(dn.UnsupportedModelError, match="lipschitz=1, but the function needs"):
        dn.capture(Steep(), (2,))
