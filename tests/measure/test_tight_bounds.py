"""The tight Lipschitz bounds and the certified radius, against Jacobians and attacks."""

import math
import random
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
import torch
from graph_cases import Case
from network_cases import Forward, lifted, linear, random_model, scrambled
from pytest import approx
from torch import nn
from torch.nn import functional as F

import dagnorm as dn
from dagnorm.network import singular, spectral


def l2(*subject):
    return float(dn.lipschitz_bound(*subject, norm=2))


def tight(*subject):
    return float(dn.lipschitz_bound(*subject, tight=True))


def operator_norm(layer, shape):
    """The exact spectral norm of an affine module."""
    basis = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
    with torch.no_grad():
        return torch.linalg.matrix_norm((layer(basis) - layer(0 * basis[:1])).flatten(1), 2).item()


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).double()


def steepest(model, shape, outer, inner):
    """Search pairs of inputs for the greatest slope, by turns in the place and the direction."""
    generator = torch.Generator().manual_seed(0)
    x, step = torch.randn(2, 16, *shape, generator=generator, dtype=torch.float64)
    best = 0.0
    for _ in range(12):
        step = step.sign() if inner == math.inf else step
        step = 1e-4 * F.normalize(step.flatten(1), inner).view_as(x)
        x, step = x.detach().requires_grad_(), step.detach().requires_grad_()
        slopes = (model(x + step) - model(x + 0)).flatten(1).norm(outer, dim=1) / 1e-4
        best = max(best, slopes.max().item())
        uphill, step = torch.autograd.grad(slopes.sum(), (x, step))
        x = x + 0.2 * uphill.sign()
    return best


def assert_never_exceeded(model, shape):
    net = dn.capture(model, shape)
    assert steepest(model, shape, 2, 2) <= l2(net) * (1 + 1e-7)
    assert steepest(model, shape, 1, math.inf) <= tight(net) * (1 + 1e-7)
    assert tight(net) <= float(dn.lipschitz_bound(net)) * (1 + 1e-12)


@pytest.mark.parametrize("seed", range(15))
def test_no_pair_exceeds_the_bounds_on_random_windows(seed, monkeypatch):
    monkeypatch.setattr(spectral, "_BUDGET", [0, 10**7, 10**9][seed % 3])
    assert_never_exceeded(*random_model(seed))


STEPS = [
    *(F.gelu, F.silu, F.elu, F.mish, F.hardswish, F.softplus, torch.tanh, torch.sigmoid, torch.abs),
    lambda x: F.leaky_relu(x, -2),
    lambda x: x.clamp(-1, 0.5) * torch.tensor([[3.0], [-0.2], [1], [0]]),
    lambda x: torch.maximum(x, 2 * x.flip(1)),
    lambda x: x - x.amin(2, keepdim=True),
    lambda x: x + x.mean(1, keepdim=True),
    lambda x: torch.cat([x[:, :, ::2], 2 * x[:, :, :3]], 2),
    lambda x: x.mT.reshape(-1, 4, 6),
    lambda x: F.interpolate(x[:, :, :3], scale_factor=2, mode="linear"),
    lambda x: F.max_pool1d(F.pad(x, (1, 1), mode="reflect"), 3, 1),
    lambda x: x[:, :1].expand(-1, 4, -1) * 1,
]


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_no_pair_exceeds_the_bounds_with_any_op(seed):
    first, second = STEPS[seed], random.Random(seed).choice(STEPS)
    assert_never_exceeded(lifted(first), (4, 6))
    layers = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), lifted(first), nn.PReLU(4)
    model = nn.Sequential(*layers, nn.Linear(6, 6), nn.BatchNorm1d(4), lifted(second))
    assert_never_exceeded(scrambled(model, seed).double().eval(), (4, 6))


def test_a_lone_max_pool_gets_one():
    assert (tight(nn.MaxPool2d(4), (1, 4, 4)), l2(nn.MaxPool2d(4), (3, 8, 8))) == (1, 1)
    assert dn.lipschitz_bound(nn.MaxPool2d(4), (1, 4, 4)) == 16


@pytest.mark.parametrize("widths", [(5, 1), (6, 9, 7, 3), (20, 40, 40, 40, 10), (520, 510, 2)])
def test_an_mlp_never_exceeds_its_spectral_product(widths):
    model = mlp(*widths)
    product = math.prod(torch.linalg.matrix_norm(m.weight, 2).item() for m in model[::2])
    net = dn.capture(model, widths[:1])
    for subject in net, net.expand():
        assert steepest(model, widths[:1], 2, 2) / (1 + 1e-7) <= l2(subject) <= product * (1 + 1e-9)
        assert tight(subject) <= product * math.sqrt(widths[0] * widths[-1]) * (1 + 1e-9)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_small_cnn_is_near_the_product_of_its_operator_norms(smooth):
    layers = [
        nn.Conv2d(1, 8, 3, padding=1),
        nn.Conv2d(8, 8, 3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1),
    ]
    model = scrambled(nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU())))).double()
    for layer in layers:
        layer.weight.data += smooth
    product = math.prod(map(operator_norm, layers, [(1, 8, 8), (8, 8, 8), (8, 4, 4)]))
    assert l2(model, (1, 8, 8)) <= 1.001 * product


@pytest.mark.parametrize("seed", range(24))
def test_every_bound_on_a_convolution_is_above_its_norm(seed, monkeypatch):
    pick, rank = random.Random(seed), 1 + seed % 2
    kernel, stride, padding, dilation = (
        [pick.choice(options) for _ in range(rank)]
        for options in ((1, 2, 3, 4), (1, 1, 2, 3), (0, 1), (1, 1, 2))
    )
    kind = getattr(nn, f"Conv{pick.choice(['', 'Transpose'])}{rank}d")
    layer = kind(2, 4, kernel, stride, padding, dilation=dilation, groups=pick.choice([1, 2]))
    layer, shape = scrambled(layer, seed).double(), (2, *[[90], [9, 8]][rank - 1])
    exact, net = operator_norm(layer, shape), dn.capture(layer, shape)
    assert exact <= l2(net) <= exact * (1 + 1e-8)
    monkeypatch.setattr(singular, "MOST_ENTRIES", 2**12)  # too few to write the matrix out
    assert exact <= l2(net) <= [1.02, 1.5][rank - 1] * exact
    for budget in 0, 3e5, 1e6:
        monkeypatch.setattr(spectral, "_BUDGET", budget)
        assert exact <= l2(net)


def test_a_coarse_grid_covers_a_peak_between_its_points():
    axis = singular.KernelAxis(outputs=1000, taps=9, stride=1, dilation=1)
    for frequency in np.linspace(0.5, 1.5, 9):
        kernel = torch.cos(frequency * torch.arange(9.0).double())
        peak = torch.fft.rfft(kernel, 2**14).abs().max().item()
        bound = singular.fourier_bound(kernel.view(1, 1, 1, 9), [axis], 4 * singular.cost(9, 1, 1))
        assert peak <= bound <= 1.42 * peak


@pytest.mark.parametrize("before", [False, True])
def test_a_scale_beside_a_layer_is_folded_in(before):
    layer, scale = linear([1e-2, 1e-2], [1.0, -1.0]), torch.tensor([100.0, 1.0]).double()
    layer.weight.data = layer.weight.data.T if before else layer.weight.data
    model = Forward(lambda m, x: m.a((x * scale).relu()) if before else m.a(x) * scale, a=layer)
    assert l2(model, (2,)) == approx(2**0.5)


@pytest.mark.parametrize("size", [2.0**-600, 1.0, 2.0**600])
@pytest.mark.parametrize("seed", range(20))
def test_a_singular_value_is_rounded_up(seed, size):
    """A rank-one matrix of integers has a norm whose square is known exactly."""
    u, v = np.random.default_rng(seed).integers(-(2**20), 2**20, (2, 7))
    bound = singular.largest_singular_value(torch.tensor(np.outer(u, v) * size)) / size
    assert 1 <= Fraction(float(bound)) ** 2 / (int(u @ u) * int(v @ v)) <= 1 + 1e-11


def test_a_low_estimate_is_raised_until_it_is_proved(monkeypatch):
    matrix = torch.randn(9, 12, generator=torch.manual_seed(0)).double()
    monkeypatch.setattr(singular, "_top_eigenvalue", lambda gram: 1.0)
    assert singular.largest_singular_value(matrix) >= torch.linalg.matrix_norm(matrix, 2).item()


def test_a_huge_matrix_is_bounded_in_blocks(monkeypatch):
    monkeypatch.setattr(singular, "_MOST_ROWS", 2)
    assert float(singular.largest_singular_value(torch.ones(6, 6).double())) == approx(6)


@pytest.mark.filterwarnings("ignore:The model's own output overflows")
def test_a_deep_bound_does_not_overflow():
    model = nn.Sequential(*(linear([1e9, 1e9], [1e9, -1e9]) for _ in range(60)))
    assert dn.lipschitz_bound(model, (2,), norm=2).log10 == approx(60 * math.log10(2**0.5 * 1e9))


@pytest.mark.parametrize("seed", range(12))
def test_no_pair_exceeds_the_bounds_of_a_graph(seed):
    graph = Case(seed).graph()
    shape = (len(graph.inputs),)
    assert steepest(graph.as_module(), shape, 2, 2) <= l2(graph) * (1 + 1e-7)
    assert steepest(graph.as_module(), shape, 1, math.inf) <= tight(graph) * (1 + 1e-7)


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
        (lambda net: dn.lipschitz_bound(net, norm=1), "norm must be"),
        (lambda net: dn.lipschitz_bound(net, tight=True, per="input"), "Leave out per"),
        (lambda net: dn.certified_radius(net, [[1, 2], [math.nan, 0]]), "row 1 of X"),
        (lambda net: dn.certified_radius(net, [1, 2]), "rows have the shapes"),
        (lambda net: dn.certified_radius(net, [["a", "b"]]), "X"),
        (lambda _: dn.certified_radius(linear([1.0]), [[1.0]]), "two or more classes"),
        (lambda _: dn.certified_radius(nn.ReLU(), np.ones((1, 2, 2))), "one score for each class"),
    ],
)
def test_a_bad_call_is_explained(call, message):
    with pytest.raises(dn.DagnormError, match=message):
        call(dn.capture(mlp(2, 3), (2,)))


def test_an_opened_network_has_no_bound_and_no_radius():
    net = dn.capture(mlp(2, 3).append(nn.LayerNorm(3)).double(), (2,), unsupported="open")
    for call in tight, l2, dn.lipschitz_bound, lambda net: dn.certified_radius(net, [[1, 2]]):
        with pytest.raises(dn.UnsupportedModelError, match="opened"):
            call(net)
