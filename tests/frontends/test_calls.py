"""How a model is called, what it returns, and what it does with the rows of a batch."""

import functools
import itertools
from collections import UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from network_cases import Forward, lifted, linear, norm_of, scrambled
from torch import distributions, nn

import dagnorm as dn
from dagnorm.network.core import current_dag

ROW = torch.ones(1, 3)


class Settable(nn.Module):
    def forward(self, x, gain=1, twice=False, mode=None):
        return x * gain * (2 if twice else 1) * (10 if mode == "loud" else 1)


@pytest.mark.parametrize(
    ("example", "norm"),
    [
        ((ROW, 5), 15),
        ((ROW, 0.5, True), 3),
        ((ROW, torch.tensor(5.0), False, None), 15),
        (((3,), 5), 15),
        ({"x": ROW, "mode": "loud", "gain": 2}, 60),
        ({"twice": True, "x": (3,)}, 6),
        (3, 3),
    ],
)
def test_a_number_or_flag_is_passed_on_and_is_no_input(example, norm):
    net = dn.capture(Settable(), example)
    assert (dn.path_norm(net), net.input_shapes) == (norm, ((3,),))


def test_an_integer_that_could_be_either_is_refused():
    with pytest.raises(dn.DagnormError, match=r"setting or the size of an input.*\(4,\)"):
        dn.capture(lifted(lambda x, y: x + y), ((4,), 4))


def test_an_annotation_does_not_turn_an_integer_into_a_size():
    class Sum(nn.Module):
        def forward(self, x: torch.Tensor, y: torch.Tensor, times: int):
            return times * (x + y)

    assert dn.path_norm(Sum(), ((4,), (4,), 3)) == 24
    with pytest.raises(dn.DagnormError, match=r"For an input write \(4,\)"):
        dn.capture(Sum(), ((4,), 4, 3))


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda parts: 2 * parts[0] + parts.pop(), ([ROW, ROW],)),
        (lambda parts: 2 * parts[0] + parts[1], ([(3,), (3,)],)),
        (lambda parts: 2 * parts.left + parts.right, (Pair(ROW, ROW),)),
        (lambda x, more: more["k"] * x + more["y"][0], (ROW, {"k": 2, "y": [ROW]})),
    ],
)
def test_inputs_may_be_nested_in_one_argument(function, example):
    net, (a, b) = dn.capture(lifted(function), example), torch.randn(2, 5, 3)
    assert dn.path_norm(net) == 9
    torch.testing.assert_close([net(a, b), net([a, b]), net(a, {"y": [b]})], [2 * a + b] * 3)


def test_tensors_inside_an_object_are_not_taken_for_a_setting():
    with pytest.raises(dn.DagnormError, match="tensors in a SimpleNamespace"):
        dn.capture(lifted(lambda x, more: x + more.y), (ROW, SimpleNamespace(y=ROW)))


class Slotted:
    __slots__ = "again", "value"

    def __init__(self, value):
        self.value = self.again = value


class Annotated(dict):
    def __init__(self, value):
        self.extra = value


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: distributions.Normal(y, 1.0, validate_args=False),
        lambda y: SimpleNamespace(inner=SimpleNamespace(parts=[y]), kind=nn.ReLU),
        lambda y: UserDict(y=y),
        Slotted,
        Annotated,
    ],
)
def test_a_tensor_inside_any_object_counts_once(pack):
    model = lifted(lambda x: (pack(100 * x), 1 * x))
    assert dn.lipschitz_bound(model, (1,)) == 101
    assert dn.lipschitz_bound(dn.capture(model, (1,), output=0)) == 100


@pytest.mark.parametrize(
    "pack", [lambda y: lambda: 9 * y, lambda y: (k * y for k in [9]), lambda y: {y}]
)
def test_an_output_whose_tensors_cannot_be_counted_is_refused(pack):
    model = lifted(lambda x: (pack(x), 2 * x))
    with pytest.raises(dn.UnsupportedModelError, match="cannot be counted"):
        dn.capture(model, (1,))
    assert dn.path_norm(dn.capture(model, (1,), output=1)) == 2


@pytest.mark.parametrize("result", [lambda x: x[:, :0], lambda x: (), lambda x: {"loss": None}])
def test_a_model_without_an_output_gets_a_message(result):
    with pytest.raises(dn.UnsupportedModelError, match=r"no entries|return tensors"):
        dn.capture(lifted(result), (2,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / len(x),
        lambda x: x * torch.tensor(float(x.size(0))),
        lambda x: x / torch.ones_like(x).sum(0),
        lambda x: x if x.shape[0] == 1 else 2 * x,
        lambda x: (2 * x, 3 * x)[len(x) > 1],
        lambda x: x * torch.arange(1, len(x) + 1)[:, None],
        lambda x: x.sum(),
        lambda x: x + 1e-5 * x.sum(0),
        lambda x: x + x[:1, :],
        lambda x: x + x[-1],
        lambda x: x + x.view(1, -1).sum(1),
        lambda x: x.unsqueeze(0).mean(1),
        lambda x: torch.ones(len(x), len(x)) @ x,
        lambda x: x.mean(1) + x.mean(1, keepdim=True),
        lambda x: x.flatten().mean(-1),
        lambda x: x.flip(0),
        lambda x: x.softmax(0),
    ],
)
def test_reading_the_batch_size_or_other_rows_is_refused(function):
    with pytest.raises(dn.UnsupportedModelError, match="mixes the rows"):
        dn.capture(lifted(function), (3,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(x.size(0), -1),
        lambda x: x.transpose(0, 1),
        lambda x: torch.cat([torch.zeros(1, 1, 2).expand(len(x), 1, 2), x], 1),
        lambda x: x.reshape(-1, 2).relu(),
        lambda x: torch.stack([row.relu() for row in x]),
        lambda x: x.view(1, 6),
    ],
)
def test_rows_that_are_only_moved_about_are_measured(function):
    assert dn.path_norm(lifted(function), (3, 2)) == 6


def test_gradient_hooks_in_a_forward_are_passed_over():
    def forward(self, x):
        y = self.layer(x)
        y.retain_grad()
        y.register_hook(print).remove()
        self.layer.weight.register_hook(print)
        return y

    model = Forward(forward, layer=linear([2.0, -3.0]))
    assert dn.path_norm(model, (2,)) == 5
    assert not model.layer.weight._backward_hooks


def unseen(function, x):
    """Another thread computes out of the tracer's sight, as a C extension would."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, x).result()


@pytest.mark.parametrize(
    "function",
    [lambda x: x + unseen(torch.sin, x), lambda x: (unseen(torch.Tensor.relu_, x), x)[1]],
)
@pytest.mark.parametrize("after", [nn.Tanh(), nn.Conv1d(4, 4, 1)])
def test_work_that_the_trace_misses_is_caught_by_the_check(function, after):
    model = nn.Sequential(nn.Conv1d(1, 4, 1), lifted(function), after)
    model.append(lifted(lambda x: x + 1e6)).requires_grad_(False)
    with pytest.raises(dn.UnsupportedModelError, match="disagrees"):
        dn.capture(model, (1, 5000))


def test_an_op_that_cancels_is_judged_by_the_output():
    model = lifted(lambda x: x + (x - x.mean(1, keepdim=True)).sum(1, keepdim=True))
    assert float(dn.path_norm(model, (1000,))) == pytest.approx(1000 + 2 * 1000**2)


def test_without_the_check_the_model_runs_once_and_gives_the_same_norm():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
    model, shape, runs = (
        scrambled(nn.Sequential(*layers, nn.Linear(8 * 65**2, 2))),
        (3, 132, 132),
        [],
    )
    wanted = norm_of(model, shape)
    model[0].register_forward_hook(lambda *call: runs.append(call[2].clone()))
    net = dn.capture(model, shape, check=False)
    assert float(dn.weighted_path_norm(net)) == pytest.approx(wanted)
    assert [run.any() for run in runs] == [False]  # and it convolved nothing
    with pytest.raises(dn.DagnormError, match="fails on an input"):
        dn.capture(model, (4, 132, 132), check=False)


def test_a_loop_that_waits_for_a_value_is_refused():
    def forward(self, x):
        y = self.layer(x)
        while y.abs().max() < 10:
            y = 2 * y
        return y

    with pytest.raises(dn.UnsupportedModelError, match="leaves for Python"):
        dn.capture(Forward(forward, layer=linear([1.0])), (1,))


@pytest.mark.parametrize("start", [torch.zeros_like, torch.empty_like, torch.clone])
def test_a_loop_of_writes_makes_a_network_of_linear_size(start):
    def forward(x):
        out = start(x)
        out[:, 0] = x[:, 0]
        for t in range(1, x.shape[1]):
            out[:, t] = out[:, t - 1] - x[:, t]
            out[:, t] *= 1
        return out

    def links(steps):
        net = dn.capture(lifted(forward), (steps, 2))
        assert dn.path_norm(net) == steps * (steps + 1)
        return sum(len(node.inputs) for node in current_dag(net).nodes)

    assert links(40) < 2.1 * links(20)


def test_a_plain_network_is_checked_by_one_more_run():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.AdaptiveAvgPool2d(1)
    model, runs = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 2)), []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    dn.capture(model, (3, 40, 40))
    assert len(runs) == 2


def test_a_fault_behind_an_activation_that_is_switched_off_is_still_caught():
    def forward(x):
        y = x - 100
        return (y + unseen(torch.sin, x)).relu() + 1

    with pytest.raises(dn.UnsupportedModelError, match="disagrees with the model at add"):
        dn.capture(lifted(forward), (50,))


def test_a_model_that_alternates_between_calls_is_refused():
    gains = itertools.cycle([1, 2])
    with pytest.raises(dn.UnsupportedModelError, match="disagrees with itself"):
        dn.capture(lifted(lambda x: x * next(gains)), (3,))


def test_a_table_that_is_cached_on_the_first_call_is_no_disagreement():
    table = functools.cache(lambda: torch.arange(3.0) + 1)
    assert dn.path_norm(lifted(lambda x: x * table() + 1e9), (3,)) == 6 + 3e9


def test_a_result_that_holds_itself_counts_once():
    def forward(x):
        result = [2 * x]
        result.append(result)
        return result

    assert dn.path_norm(lifted(forward), (1,)) == 2


@pytest.mark.parametrize(
    ("changes", "rows"),
    [(lambda n: n > 2, 1), (lambda n: n > 4096, 1), (lambda n: n == 8, 8), (lambda n: n % 2, 1)],
)
@pytest.mark.parametrize("unsupported", ["refuse", "open"])
def test_a_forward_that_changes_at_the_examples_batch_size_or_a_large_one_is_refused(
    changes, rows, unsupported
):
    after = torch.sin if unsupported == "open" else torch.relu
    model = lifted(lambda x: after(x * (3 if changes(len(x)) else 1)))
    with pytest.raises(dn.UnsupportedModelError, match="reads how many"):
        dn.capture(model, torch.ones(rows, 3), unsupported=unsupported)


def test_splitting_a_large_batch_into_chunks_changes_nothing():
    model = lifted(lambda x: torch.cat([2 * part for part in x.split(256)]))
    assert dn.path_norm(model, (3,)) == 6


def test_a_fault_after_a_convolution_that_the_check_skips_is_still_caught():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), lifted(lambda x: x + unseen(torch.sin, x)))
    with pytest.raises(dn.UnsupportedModelError, match="disagrees with the model at add"):
        dn.capture(model.requires_grad_(False), (16, 40, 40))
