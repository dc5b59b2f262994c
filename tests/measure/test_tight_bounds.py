"""The tight Lipschitz bounds, against Jacobians and attacks."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from box_cases import STEPS, mlp
from graph_cases import Case
from network_cases import Forward, lifted, linear, random_model, scrambled
from pytest import approx
from torch import nn
from torch.nn import functional as F

import dagnorm as dn
from dagnorm.measure import ellipsoids
from dagnorm.network import singular, spectral


@pytest.fixture(autouse=True)
def short_tuning(monkeypatch):
    monkeypatch.setattr(ellipsoids, "_MOST_TURNS", 2)


@pytest.fixture
def no_ellipsoids(monkeypatch):
    monkeypatch.setattr(ellipsoids, "_BUDGET", 0)


def l2(*subject):
    return float(dn.lipschitz_bound(*subject, norm=2))


def tight(*subject):
    return float(dn.lipschitz_bound(*subject, tight=True))


def operator_norm(layer, shape):
    """The exact spectral norm of an affine module."""
    basis = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
    with torch.no_grad():
        return torch.linalg.matrix_norm((layer(basis) - layer(0 * basis[:1])).flatten(1), 2).item()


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


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_no_pair_exceeds_the_bounds_with_any_op(seed):
    first, second = STEPS[seed], random.Random(seed).choice(STEPS)
    assert_never_exceeded(lifted(first), (4, 6))
    layers = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), lifted(first), nn.PReLU(4)
    model = nn.Sequential(*layers, nn.Linear(6, 6), nn.BatchNorm1d(4), lifted(second))
    assert_never_exceeded(scrambled(model, seed).double().eval(), (4, 6))


def test_ellipsoids_beat_the_spectral_product_and_tuning_helps(monkeypatch):
    net = dn.capture(model := mlp(8, 24, 24, 24, 3), (8,))
    product = math.prod(torch.linalg.matrix_norm(m.weight, 2).item() for m in model[::2])
    untuned = l2(net)
    monkeypatch.setattr(ellipsoids, "_MOST_TURNS", 20)
    assert steepest(model, (8,), 2, 2) <= l2(net) < 0.9 * untuned < 0.7 * product
    with torch.inference_mode():
        assert tight(net) < 0.5 * product * math.sqrt(8 * 3)


@pytest.mark.parametrize("activation", [torch.relu, torch.tanh, F.elu])
def test_ellipsoids_know_that_a_slope_is_not_negative(activation, monkeypatch):
    """The slope of x − φ(x) is between 0 and 1, where the two terms' bounds add up to 2."""
    monkeypatch.setattr(ellipsoids, "_MOST_TURNS", 20)
    assert 1 <= l2(lifted(lambda x: x - activation(x)), (1,)) <= 1.02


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
@pytest.mark.usefixtures("no_ellipsoids")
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
@pytest.mark.usefixtures("no_ellipsoids")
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
@pytest.mark.usefixtures("no_ellipsoids")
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


@pytest.mark.parametrize(
    ("options", "message"),
    [({"norm": 1}, "norm must be"), ({"tight": True, "per": "input"}, "Leave out per")],
)
def test_a_bad_call_is_explained(options, message):
    with pytest.raises(dn.DagnormError, match=message):
        dn.lipschitz_bound(mlp(2, 3), (2,), **options)


def test_an_opened_network_has_no_bound_and_no_radius():
    net = dn.capture(mlp(2, 3).append(nn.LayerNorm(3)).double(), (2,), unsupported="open")
    for call in tight, l2, dn.lipschitz_bound, lambda net: dn.certified_radius(net, [[1, 2]]):
        with pytest.raises(dn.UnsupportedModelError, match="opened"):
            call(net)
