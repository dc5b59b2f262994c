"""The sweep of the tensor level against module surgery, enumerated paths and closed forms."""

import math

import numpy as np
import pytest
import torch
from network_cases import Forward, Residual, linear, masses_of, norm_of, random_model, scrambled
from pytest import approx
from torch import nn

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore:The model's own output overflows")


@pytest.mark.parametrize("seed", range(60))
def test_the_norm_is_the_output_of_the_symbol_on_ones(seed):
    model, shape = random_model(seed, largest=23)
    net = dn.capture(model, shape)
    for base in 1, 3, 1.5:
        masses = masses_of(model, shape, base).detach().numpy()
        assert float(dn.weighted_path_norm(net, base=base)) == approx(masses.sum(), rel=1e-12)
        by_output = dn.weighted_path_norm(net, base=base, per="output")
        assert np.asarray(by_output) == approx(masses, rel=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_the_network_its_expansion_and_the_model_agree(seed):
    model, shape = random_model(seed, maxima=False)
    net = dn.capture(model, shape)
    graph = net.expand()
    x = torch.randn(3, *shape, dtype=torch.float64, generator=torch.manual_seed(seed))
    y = model(x.clone()).detach()
    torch.testing.assert_close(net(x), y)
    assert graph(x.flatten(1).numpy()) == approx(y.flatten(1).numpy(), abs=1e-9)
    for options in {}, {"base": 2, "q": 2}, {"q": 0.5, "x_range": (-0.5, 3)}:
        ours, theirs = (dn.weighted_path_norm(it, **options) for it in (net, graph))
        assert float(ours) == approx(float(theirs), rel=1e-11)
    for per in "input", "output":
        ours, theirs = (dn.weighted_path_norm(it, q=2, per=per) for it in (net, graph))
        assert np.asarray(ours).ravel() == approx(np.asarray(theirs), rel=1e-11)


@pytest.mark.parametrize("seed", range(20))
def test_the_norm_is_the_sum_over_paths_and_equation_17(seed):
    model, shape = random_model(seed, maxima=False, largest=2, blocks=2)
    graph, norm = dn.capture(model, shape).expand(), float(dn.weighted_path_norm(model, shape))
    assert sum(float(path.mass) for path in graph.paths()) == approx(norm, rel=1e-11)
    symbol = graph.symbol(3, absolute=True).toarray()
    inverse = np.linalg.inv(np.eye(len(symbol)) - symbol)
    starts = graph.positions([*graph.inputs, *[graph.constant] * (graph.constant is not None)])
    assert inverse[np.ix_(graph.positions(graph.outputs), starts)].sum() == approx(norm, rel=1e-9)


def test_parallel_layers_never_cancel():
    model = Forward(lambda m, x: m.a(x) - m.b(x), a=linear([2.0]), b=linear([3.0]))
    assert dn.path_norm(model, (1,)) == 5
    assert float(dn.path_norm(model, (1,), q=2)) == approx(13**0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("weight", [10, 0.1])
def test_a_thousand_layers_neither_overflow_nor_underflow(weight, dtype):
    model = nn.Sequential(*(linear([weight]) for _ in range(1000))).to(dtype)
    with pytest.warns(dn.DagnormWarning, match="the rest is unchecked"):
        net = dn.capture(model, (1,))
    exact = 1000 * math.log10(model[0].weight.item())
    assert dn.path_norm(net).log10 == approx(exact, abs=1e-9)
    assert dn.path_norm(net, q=3).log10 == approx(exact, abs=1e-9)
    assert dn.path_norm(net, dtype=torch.float32).log10 == approx(exact, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("q", [1, 2, 8])
@pytest.mark.parametrize("seed", range(3))
def test_rescaling_channels_changes_nothing(seed, q, dtype):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(5)]
    model = nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU())))
    net = dn.capture(model, (4, 9, 9))
    before = norm_of(model, (4, 9, 9), q=q)
    for first, second in (layers[0:2], layers[2:4]):
        scale = 2.0 ** (60 * torch.tensor([1, -1, 0, 1]))[torch.randperm(4)]
        first.weight.data *= scale.view(4, 1, 1, 1)
        first.bias.data *= scale
        second.weight.data /= scale.view(1, 4, 1, 1)
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    assert float(dn.weighted_path_norm(net, q=q, dtype=dtype)) == approx(before, rel=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_channels_further_apart_than_a_float_reaches_both_count(dtype):
    apart, together = [[2.0**60, 0], [0, 2.0**-60]], [[2.0**-60, 0], [0, 2.0**60]]
    layers = [linear(*rows) for rows in [apart] * 30 + [together] * 30]
    model = nn.Sequential(*layers, linear([1.0, 2.0])).float()
    assert dn.path_norm(model, (2,), dtype=dtype) == 3
    shares = dn.saliency(model, (2,), dtype=dtype)["29.weight"]
    assert shares.diag().tolist() == approx([1 / 3, 2 / 3])


def test_a_zero_norm_prints_as_zero():
    model = nn.Sequential(linear([0.0, 0.0]), nn.ReLU(), linear([5.0]))
    norm = dn.weighted_path_norm(model, (2,))
    assert (str(norm), norm.to_json()["value"]) == ("0", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.weight", "1.running_var", "4.weight"])
def test_a_weight_that_is_not_finite_is_named(name, bad, dtype):
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.ReLU(), nn.Flatten())
    model = scrambled(model.append(nn.Linear(6, 2))).eval()
    net = dn.capture(model, (2, 5))
    model.state_dict()[name].view(-1)[1] = bad
    for subject in [net], [model, (2, 5)]:
        with pytest.raises(dn.DagnormError, match=f"{name} holds a NaN or infinite value"):
            dn.weighted_path_norm(*subject, dtype=dtype)


def test_a_nan_is_found_even_where_no_mass_passes():
    model = nn.Sequential(linear([0.0]), linear([math.nan]), linear([0.0], bias=[1.0])).float()
    with pytest.raises(dn.DagnormError, match=r"1\.weight"):
        dn.path_norm(model, (1,))


def test_a_block_whose_last_scale_is_zero_passes_only_its_skip_and_bias():
    block = scrambled(Residual(nn.Linear(3, 3), nn.ReLU(), nn.BatchNorm1d(3))).eval()
    block[2].weight.data.zero_()
    wanted = 3 + block[2].bias.abs().sum().item()
    assert float(dn.weighted_path_norm(block, (3,))) == approx(wanted)


def test_declared_ranges_weigh_inputs_but_not_the_constant():
    model = linear([2.0, -3.0], bias=[7.0])
    assert dn.path_norm(model, (2,), x_range=(-4, 1)) == 4 * 5 + 7
    assert dn.path_norm(model, (2,), x_range=([0, -10], [0.5, 1])) == 1 + 30 + 7
    assert np.asarray(dn.path_norm(model, (2,), per="input")).tolist() == [2, 3]


def test_the_expansion_refuses_its_limit_before_allocating():
    with pytest.raises(dn.DagnormError, match=r"past the limit of 50,000,000"):
        dn.capture(nn.Conv2d(64, 64, 3), (64, 64, 64)).expand()
    with pytest.raises(dn.UnsupportedModelError, match="tanh in 1"):
        dn.capture(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), (2,)).expand()


@pytest.mark.parametrize(
    "options",
    [{"base": -1}, {"base": math.nan}, {"q": 0}, {"per": "layer"}, {"dtype": torch.half}],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(dn.DagnormError, match=next(iter(options))):
        dn.weighted_path_norm(linear([1.0]), (1,), **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("seed", range(10))
def test_a_model_on_the_gpu_is_measured_there(seed):
    model, shape = random_model(seed, largest=23)
    wanted = norm_of(model, shape)
    assert float(dn.weighted_path_norm(model.cuda(), shape)) == approx(wanted, rel=1e-11)
    assert all(share.is_cuda for share in dn.saliency(model, shape).values())
