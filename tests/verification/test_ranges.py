"""Output ranges, against the model's own outputs, gradient ascent and exact integer programs."""

import math
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from box_cases import STEPS, exact_minimum, mlp
from graph_cases import Case
from network_cases import Forward, lifted, linear, random_model, scrambled
from pytest import approx
from torch import nn

import dagnorm as dn
from dagnorm.network.flat import curves, from_dag, maps
from dagnorm.network.flat.from_graph import graph_program
from dagnorm.verification import clock, frontier, search

pytestmark = pytest.mark.filterwarnings("ignore:The model ends in a softmax")


def climbed(model, low, high):
    """Return outputs at random corners, and along gradient ascent on random signed outputs."""
    generator = torch.Generator().manual_seed(0)
    share = torch.rand(48, *low.shape, generator=generator, dtype=low.dtype)
    share[:16] = share[:16].round()
    found = []
    for step in range(8):
        x = torch.lerp(low, high, share.requires_grad_()).clamp(low, high)
        found.append(y := model(x).flatten(1))
        if not step:
            picks = torch.randint(y.shape[1], (48, 1), generator=generator)
        aim = y.gather(1, picks)
        (slope,) = torch.autograd.grad(aim[::2].sum() - aim[1::2].sum(), share)
        share = (share.detach() + 0.7**step * slope.sign()).clamp(0, 1)
    return torch.cat(found).detach().double().numpy()


def assert_sound(model, shape, radius, *, subject=None, seconds=0, dtype=torch.float64):
    centre = torch.randn(shape, generator=torch.manual_seed(1)).to(dtype)
    low, high = centre - radius, centre + radius
    found = dn.output_range(subject or dn.capture(model, centre[None]), low, high, seconds=seconds)
    outputs = climbed(model, low, high)
    assert (found.low.ravel() <= outputs.min(0)).all()
    assert (found.high.ravel() >= outputs.max(0)).all()
    assert (found.low <= found.seen_low).all() and (found.seen_high <= found.high).all()
    if dtype == torch.float64:
        for points, seen in (found.argmin, found.seen_low), (found.argmax, found.seen_high):
            x = torch.tensor(points).view(-1, *shape)
            assert ((low <= x) & (x <= high)).all()
            assert model(x).flatten(1).diagonal().detach().numpy() == approx(seen.ravel(), abs=1e-9)
    return found


def gap(found):
    """The proved width over the width that was seen."""
    return (found.high - found.low).sum() / (found.seen_high - found.seen_low).sum()


@pytest.mark.parametrize("seed", range(20))
def test_random_windows_stay_in_their_range(seed, monkeypatch):
    if seed % 2:  # as for large layers
        monkeypatch.setattr(from_dag, "DENSE_ENTRIES", 0)
        monkeypatch.setattr(maps, "DENSE_ENTRIES", 0)
    model, shape = random_model(seed, largest=5)
    assert_sound(model, shape, [0.02, 0.3, 3][seed % 3])
    smooth = random_model(seed, largest=5, maxima=False)  # overlapping maxima tie everywhere
    assert gap(assert_sound(*smooth, 1e-6)) < 1.05


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_every_op_stays_in_its_range(seed):
    first, second = STEPS[seed], random.Random(seed).choice(STEPS)
    alone = scrambled(nn.Sequential(lifted(first), nn.PReLU(4)), seed).double()
    for radius in 0.5, 1e5:
        assert_sound(alone, (4, 6), radius)
    layers = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), lifted(first), nn.Linear(6, 6)
    model = scrambled(nn.Sequential(*layers, lifted(second), nn.AvgPool1d(6)), seed).double().eval()
    assert_sound(model, (4, 6), 0.1, seconds=0.05 * (seed % 3 == 0))
    assert gap(assert_sound(model, (4, 6), 1e-4)) < 1.1


@pytest.mark.parametrize("seed", range(10))
def test_a_graph_stays_in_its_range(seed):
    graph = Case(seed).graph()
    assert_sound(graph.as_module(), (len(graph.inputs),), 0.7, subject=graph, seconds=0.02)


def test_a_graph_whose_layers_all_read_each_other_is_joined_in_runs():
    rng, size = np.random.default_rng(0), 120
    target, source = np.tril_indices(size, -1)
    target, source = target[target > 2], source[target > 2]
    kind = 2 * (rng.random(len(source)) < 0.02)
    weight = np.where(kind, 1, rng.normal(size=len(source)) / size)
    graph = dn.Graph.from_arrays(source, target, weight, kind, inputs=[2, 0, 1], outputs=[size - 1])
    assert sum(len(step.sources) for step in graph_program(graph).steps) < len(source) / 3
    assert_sound(graph.as_module(), (3,), 0.3, subject=graph)


@pytest.mark.parametrize("seed", range(5))
def test_splitting_closes_in_on_the_exact_answer(seed):
    model, low, high = mlp(3, 7, 6, 1, seed=seed), np.array([-2, -1, 0.5]), np.array([1, 2, 3.0])
    exact = -exact_minimum(model, low, high, [[-1]], [0])
    for subject in model, dn.capture(model, (3,)).expand():
        quick, slow = (dn.output_range(subject, low, high, seconds=s) for s in (0, 60))
        assert quick.seen_high - 1e-4 <= exact <= quick.high + 1e-4
        assert (slow.seen_high[0], slow.high[0]) == approx((exact, exact), abs=1e-4)


@pytest.mark.parametrize("end", [nn.Identity(), nn.Tanh()], ids=str)
def test_a_search_stays_sound_when_its_memory_is_full(end, monkeypatch):
    monkeypatch.setattr(frontier, "_MOST_BYTES", 30_000)
    model = mlp(20, 30, 30, 2).append(end)
    slow = assert_sound(model, (20,), 1, seconds=0.3)
    assert gap(slow) <= gap(assert_sound(model, (20,), 1))


def test_a_search_that_overruns_its_time_still_answers(monkeypatch):
    ticks = (0.01 * 1.5**n for n in range(1000))  # each round is far slower than the last
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    assert_sound(mlp(3, 30, 30, 2), (3,), 1, seconds=5)


def test_the_search_splits_only_the_inputs_that_matter():
    """Splitting all 40 inputs in turn would never end."""
    inner = mlp(2, 8, 8, 1)
    model = Forward(lambda m, x: m.inner(x[:, :2]) + x[:, 2:].sum(1, keepdim=True), inner=inner)
    found = assert_sound(model, (40,), 2, seconds=20)
    assert found.high == approx(found.seen_high, abs=1e-3)


@pytest.mark.parametrize("few", [True, False])
@pytest.mark.parametrize("end", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()], ids=str)
def test_a_range_is_about_the_final_probabilities(end, few, monkeypatch):
    monkeypatch.setattr(curves, "_MOST_DIFFERENCES", 10**6 * few)
    model = scrambled(mlp(2, 5, 3)).append(end)
    wide = assert_sound(model, (2,), 1e4)
    assert isinstance(end, nn.LogSoftmax) or ((wide.low >= 0) & (wide.high <= 1)).all()
    assert gap(assert_sound(model, (2,), 0.01)) < 1.2
    assert_sound(model, (2,), 1, seconds=0.1)
    assert_sound(nn.Sequential(scrambled(nn.Conv1d(2, 3, 2)).double(), end), (2, 3), 0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_range_holds_in_the_models_own_number_type(dtype):
    model = mlp(5, 20, 20, 3).insert(3, nn.GELU()).to(dtype)
    found = assert_sound(model, (5,), 0, dtype=dtype)
    assert (found.high - found.low).max() < 2000 * torch.finfo(dtype).eps
    cancelling = lifted(lambda x: (x + 8 / torch.finfo(dtype).eps) - 8 / torch.finfo(dtype).eps)
    cancelling = nn.Sequential(linear([1.0]).to(dtype), cancelling)
    assert_sound(cancelling, (1,), 0.1, dtype=dtype)


@pytest.mark.filterwarnings("ignore:Most of the gap")
@pytest.mark.parametrize("inputs", [2, 14])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_searched_range_holds_in_the_models_own_number_type(dtype, inputs):
    """Large biases make the outputs round coarsely, and the search has time to finish."""
    model = mlp(inputs, 6, 5, 2)
    model[2].bias.data[:2] += 1e-2 / torch.finfo(dtype).eps
    assert_sound(model.to(dtype), (inputs,), 1, seconds=5, dtype=dtype)


def test_an_output_that_can_overflow_has_no_bound():
    found = dn.output_range(linear([1000.0]).half(), [0], [100])
    assert (found.low, found.high) == (-math.inf, math.inf)


def test_a_registered_activation_needs_nothing_more():
    class Bump(nn.Module):
        def forward(self, x):  # far narrower than any grid
            return (1e-4 - (x - 0.123456).abs()).relu()

    rule = dn.ActivationRule(lipschitz=1, bend=4, moment=1, slope=0, at_zero=0)
    dn.register_activation(Bump)(lambda module: rule)
    assert 1e-4 <= dn.output_range(Bump(), [-1], [1]).high[0] < 0.1


def test_a_maximum_moves_with_its_leading_input():
    """max(a, b) − a is at most 1 here. Intervals, or a flat bound on the maximum, give 3."""
    model = lifted(lambda x: x.amax(1, keepdim=True) - x[:, :1])
    assert dn.output_range(model, [0, -1], [3, 1]).high == approx([1], abs=1e-4)


def test_combine_bounds_a_difference_as_one_function():
    model = linear([1.0, 1.0], [1.0, 0.5], bias=[2, 0])
    found = dn.output_range(model, [-1, -1], 1, combine=[[1, -1]])
    assert (found.low[0], found.high[0]) == approx((1.5, 2.5))
    assert "low=[1.49999], seen_low=[1.5], seen_high=[2.5], high=[2.50001]" in repr(found)
    assert pickle.loads(pickle.dumps(found)).argmax[0, 1] == 1


def test_several_inputs_and_outputs():
    model = Forward(lambda m, a, b: (m.f(a).relu() - b, 2 * b), f=linear([1.0, -1.0]))
    found = dn.output_range(dn.capture(model, ((2,), (1,))), (0, -1), ([1, 2], 3))
    assert (found.low, found.high) == (approx([-3, -2]), approx([2, 6]))
    assert [part.shape for part in found.argmax] == [(2, 2), (2, 1)]


def test_past_its_budget_a_sweep_keeps_intervals(monkeypatch):
    model = mlp(4, 30, 30, 20)
    full = assert_sound(model, (4,), 0.3)
    for small in 0, 1e6:
        monkeypatch.setattr(search, "BUDGET", small)
        assert_sound(model, (4,), 0.3, seconds=0.01)
        found = assert_sound(model, (4,), 0.3)
        assert (found.high - found.low).sum() > (full.high - full.low).sum()
        lifted_budget = assert_sound(model, (4,), 0.3, seconds=20)
        assert (lifted_budget.high <= full.high).all()


def test_a_search_goes_on_when_all_its_first_points_tie():
    """The output is 0 but for a narrow peak of 1 at 0.31."""
    peak = linear([100.0], [100.0], [100.0], bias=[-30, -31, -32])
    model = nn.Sequential(peak, nn.ReLU(), linear([1.0, -2, 1]))
    found = dn.output_range(model, [0], [4], seconds=20)
    assert (found.seen_high, found.high) == (approx([1], abs=1e-4), approx([1], abs=1e-4))


def test_a_box_may_be_given_flat():
    net = dn.capture(nn.Sequential(nn.Flatten(), linear([1.0, -2, 3, -4])), (2, 2))
    found = dn.output_range(net, np.zeros(4), [1, 2, 3, 4])
    assert (found.low, found.high) == (approx([-20], abs=1e-4), approx([10], abs=1e-4))
    assert found.argmax.tolist() == [[[1, 0], [3, 0]]]


def test_exact_arithmetic_removes_the_allowance_and_a_notice_points_to_it():
    model, low, high = mlp(4, 60, 60, 60, 1).float(), np.zeros(4), np.full(4, 1e-3)
    with pytest.warns(dn.DagnormWarning, match="rounding=False"):
        rounded = dn.output_range(model, low, high)
    exact = dn.output_range(model, low, high, rounding=False)
    in_float64 = dn.output_range(model.double(), low, high)
    assert (exact.low, exact.high) == (approx(in_float64.low), approx(in_float64.high))
    assert gap(rounded) - 1 > 2 * (gap(exact) - 1)


def test_the_allowance_shrinks_with_the_parts_of_a_large_box():
    """The output is greatest near 0, where the model's sums are far smaller than at the corners."""
    model = nn.Sequential(linear([1.0], [-1.0]), nn.ReLU(), linear([-1.0, -1.0])).float()
    found = dn.output_range(model, [-1e4], [3e4], seconds=20)
    assert 0 <= found.high[0] < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0), "box is empty"),
        ((0, math.inf), "must be bounded"),
        (([0, math.nan], 1), "must be bounded"),
        (([0, 0, 0], 1), r"shape \(3,\), but one input has the shape \(2,\)"),
        ((np.zeros((5, 2)), 1), "Give one box"),
        (("a", 1), "real numbers"),
        ((0, 1, [[1, 1]]), "3 columns"),
        ((0, 1, None, -1), "seconds must be"),
    ],
)
def test_a_bad_call_is_explained(arguments, message):
    with pytest.raises(dn.DagnormError, match=message):
        dn.output_range(dn.capture(mlp(2, 3), (2,)), *arguments)


def test_a_model_that_cannot_be_bounded_is_refused():
    with pytest.raises(dn.DagnormError, match="do not show the shape"):
        dn.output_range(mlp(2, 3), 0, 1)
    net = dn.capture(mlp(2, 3).append(nn.LayerNorm(3)).double(), (2,), unsupported="open")
    with pytest.raises(dn.UnsupportedModelError, match="opened"):
        dn.output_range(net, 0, 1)
    net = dn.capture(model := mlp(2, 3), (2,))
    model[0].weight.data[0, 0] = math.nan
    with pytest.raises(dn.DagnormError, match="weight holds a NaN"):
        dn.output_range(net, 0, 1)


def test_a_softplus_that_the_model_spells_out_has_no_bound_where_its_exp_overflows():
    class Spelled(nn.Module):
        def forward(self, x):
            return torch.log(1 + torch.exp(x))

    assert torch.isinf(Spelled()(torch.tensor(95.0)))
    assert dn.output_range(Spelled(), [90.0], [100.0]).high[0] == np.inf
    assert dn.output_range(Spelled(), [-5.0], [5.0]).high[0] == pytest.approx(5.0067, abs=0.01)
