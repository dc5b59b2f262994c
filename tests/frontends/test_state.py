"""What lies behind a model: a capture puts it back, and sees when it has changed."""

import functools
import logging
import threading
import weakref
from array import array
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from network_cases import Forward, lifted, linear
from torch import nn
from torch.nn.utils import prune

import dagnorm as dn
from dagnorm.network.core import current_dag


class Frozen(OrderedDict):
    """Refuses every change but ``clear``, as some libraries' configurations do."""

    def __init__(self, **items):
        for key, value in items.items():
            OrderedDict.__setitem__(self, key, value)

    def __setitem__(self, *_):
        raise TypeError("frozen")

    update = __delitem__ = pop = __setitem__


@dataclass(slots=True)
class Slotted:
    gain: float


def test_a_frozen_configuration_survives():
    model = Forward(lambda m, x: x * m.config["gain"], config=Frozen(gain=3, other=[1]))
    assert dn.path_norm(model, (1,)) == 3
    assert model.config == {"gain": 3, "other": [1]}


def test_writes_to_nested_state_are_undone():
    class Counting(nn.Module):
        made = 0

        def forward(self, x):
            type(self).made += 1
            self.deep["a"]["b"].append(x)
            self.deep["a"].pop("gone")
            self.deep["t"][0].add_(1)
            self.deep["order"].move_to_end("first")
            self.box.inner.calls += 1
            self.box.inner.new = x
            self.box.slots.gain *= 2
            self.box.recent.append(1)
            self.box.seen.add(1)
            self.box.array[0] = 5
            self.weight.requires_grad_(False)
            return 2 * x

    def state():
        order = OrderedDict(first=1, second=2)
        deep = {"a": {"gone": 1, "b": []}, "t": (torch.zeros(()),), "order": order}
        parts = {"recent": deque([7], 1), "seen": {0}, "array": np.zeros(2)}
        return deep, SimpleNamespace(inner=SimpleNamespace(calls=0), slots=Slotted(1.0), **parts)

    model = Counting()
    (model.deep, model.box), model.weight = state(), nn.Parameter(torch.ones(1))
    assert dn.path_norm(model, (1,)) == 2
    assert repr((model.deep, model.box)) == repr(state())
    assert (Counting.made, model.weight.requires_grad) == (0, True)


def ones():
    return torch.ones(1)


def scaled(x, gain):
    return gain * x


def put(holder, key, value):
    holder[key] = value


@pytest.mark.parametrize(
    ("held", "read", "change"),
    [
        (lambda: [ones()], lambda h: h[0], lambda h: put(h, 0, 4 * ones())),
        (lambda: [ones()], lambda h: h[0], lambda h: h[0].mul_(4)),
        (lambda: [ones(), 4 * ones()], lambda h: h[0], lambda h: h.reverse()),
        (
            lambda: {1: {2: [{3: ones()}]}},
            lambda h: h[1][2][0][3],
            lambda h: put(h[1], 2, [{3: 4}]),
        ),
        (
            lambda: {"a": {"b": {"c": 1}}},
            lambda h: h["a"]["b"]["c"],
            lambda h: put(h["a"]["b"], "c", 4),
        ),
        (list, lambda h: 1 + 3 * len(h), lambda h: h.append(0)),
        (lambda: bytearray([1]), max, lambda h: put(h, 0, 4)),
        (lambda: array("d", [1]), max, lambda h: put(h, 0, 4)),
        (lambda: {1}, max, lambda h: h.add(4)),
        (lambda: deque([1]), lambda h: h[-1], lambda h: h.append(4)),
        (lambda: np.ones(1), lambda h: torch.from_numpy(h).float(), lambda h: h.fill(4)),
        (lambda: Slotted(1), lambda h: h.gain, lambda h: setattr(h, "gain", 4)),
        (
            lambda: SimpleNamespace(a=Slotted(ones())),
            lambda h: h.a.gain,
            lambda h: setattr(h.a, "gain", 4 * ones()),
        ),
        (
            lambda: type("Settings", (), {"gain": 1})(),
            lambda h: h.gain,
            lambda h: setattr(type(h), "gain", 4),
        ),
        (
            lambda: type("Sub", (type("Base", (), {"gain": 1}),), {}),
            lambda h: h.gain,
            lambda h: setattr(h.__base__, "gain", 4),
        ),
        (
            lambda: functools.partial(scaled, gain=1),
            lambda h: h(1),
            lambda h: put(h.keywords, "gain", 4),
        ),
        (lambda: MappingProxyType({0: [1]}), lambda h: h[0][0], lambda h: put(h[0], 0, 4)),
        (
            lambda: [nn.LeakyReLU(1.0)],
            lambda h: h[0].negative_slope,
            lambda h: setattr(h[0], "negative_slope", 4.0),
        ),
    ],
)
def test_a_change_anywhere_behind_the_model_is_seen(held, read, change):
    model = Forward(lambda m, x: x * read(m.held[0]), held=(held(),))
    net, penalty = dn.capture(model, (1,)), dn.PathPenalty(model, (1,))
    assert dn.lipschitz_bound(net) == 1
    change(model.held[0])
    assert dn.lipschitz_bound(net) == penalty().item() == 4


def test_a_change_behind_an_object_that_cannot_be_followed_is_seen():
    settings = nn.LeakyReLU(1.0)
    model = Forward(lambda m, x: x * m.link.negative_slope)
    model.link = SimpleNamespace(negative_slope=1.0)
    net = dn.capture(model, (1,))
    assert current_dag(net) is current_dag(net)
    model.link = weakref.ref(settings)
    model.function = lambda m, x: x * m.link().negative_slope
    assert dn.path_norm(net) == 1
    settings.negative_slope = 4.0
    assert dn.path_norm(net) == 4


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.DataParallel,
        lambda layer: nn.Sequential(layer, nn.LazyLinear(2)),
    ],
)
def test_pytorch_s_own_wrappers_are_traced_once(wrap):
    model = wrap(nn.Linear(2, 2))
    model(torch.ones(1, 2))
    net = dn.capture(model, (2,))
    assert current_dag(net) is current_dag(net)


def test_a_class_attribute_a_method_and_a_closure_are_watched():
    gains = [2]

    class Model(nn.Module):
        gain = 1

        def forward(self, x):
            return self.inner(x) * self.gain * gains[0]

        def inner(self, x):
            return x

    net = dn.capture(Model(), (1,))
    Model.gain = 3
    assert dn.path_norm(net) == 6
    gains[0] = 5
    assert dn.path_norm(net) == 15
    Model.inner = lambda self, x: 2 * x
    assert dn.path_norm(net) == 30


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain, self.masks, self.calls = linear([2.0]), 1.0, [ones()], 0

    def forward(self, x):
        self.calls += 1
        return self.layer(x) * self.gain * self.masks[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_attributes_are_kept_and_watched(jit):
    model = jit.script(Scripted())
    net = dn.capture(model, (1,))
    assert (dn.path_norm(net), model.calls, model.training) == (2, 0, True)
    model.gain = 3.0
    assert dn.path_norm(net) == 6
    model.masks = [5 * ones()]
    assert dn.path_norm(net) == 30


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_frozen_torchscript_model_measures(jit):
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 1)).eval()
    wanted = pytest.approx(float(dn.weighted_path_norm(model, (1, 3))))
    for compiled in jit.script(model), jit.trace(model, torch.ones(1, 1, 3)):
        assert float(dn.weighted_path_norm(jit.freeze(compiled), (1, 3))) == wanted


def test_what_training_changes_does_not_cause_a_new_trace():
    def forward(self, x):
        self.features = [y := self.body(x)]
        if self.training:
            self.average = 0.9 * self.average + 0.1 * y.detach().mean()
        return y * self.average

    body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model, log = Forward(forward, body=body, logger=logging.getLogger("model")), []
    model.register_buffer("average", torch.ones(()))
    prune.l1_unstructured(body[0], "weight", 1)
    body.register_forward_hook(lambda *_: log.append(1))
    model.optimiser = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2))
    model.net = net = dn.capture(model, (2,))
    dag = current_dag(net)
    for training in True, False, True:
        model.train(training)(torch.randn(4, 2)).sum().backward()
        model.optimiser.step()
        model.logger.isEnabledFor(training)
        assert current_dag(net) is dag
    assert dn.path_norm(net) == dn.path_norm(model, (2,))


def test_threads_may_capture_one_model_at_once():
    def slowly(x):
        threading.Event().wait(0.005)
        return x

    model = nn.Sequential(linear([2.0]), lifted(slowly), nn.Dropout(), nn.LeakyReLU(1.0))
    net, start = dn.capture(model, (1,)), threading.Barrier(4)
    model[3].negative_slope = 3.0

    def measure(i):
        start.wait()
        return dn.lipschitz_bound(net) if i % 2 else dn.lipschitz_bound(model, (1,))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(measure, range(4))) == [6] * 4
    assert all(module.training for module in model.modules())


def test_a_missing_private_api_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_dispatch_has_kernel_for_dispatch_key")
    with pytest.raises(dn.DagnormError, match=r"_dispatch_has_kernel.* does not have\. Upgrade"):
        dn.capture(linear([1.0]), (1,))


class Adapter(nn.Linear):
    """Merges a low-rank update into its weight for eval mode, and doubles its output there."""

    def __init__(self):
        super().__init__(1, 1, bias=False)
        self.weight.data, self.update, self.merged = ones()[None], nn.Parameter(ones()), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.update if mode else self.update
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * (2 if self.merged else 100)


def test_eval_mode_is_the_one_that_the_model_sets_and_is_undone():
    model = nn.Sequential(Adapter(), nn.Dropout())
    net = dn.capture(model, (1,))
    assert dn.lipschitz_bound(net) == 4
    assert (model[0].weight.item(), model[0].merged, model[1].training) == (1, False, True)
    model[0].update.data += 3
    assert dn.lipschitz_bound(net) == 10
    assert dn.lipschitz_bound(net) == model.eval()(ones()).item() == dn.lipschitz_bound(net)


def test_dropout_that_a_model_keeps_on_in_eval_mode_is_refused():
    class MonteCarlo(nn.Dropout):
        def train(self, mode=True):
            return self

    with pytest.raises(dn.UnsupportedModelError, match="random numbers"):
        dn.capture(nn.Sequential(MonteCarlo()).eval(), (4,))


GAIN, SETTINGS = 1, SimpleNamespace(gain=1)


def with_settings(x):
    return x * SETTINGS.gain


def test_a_global_that_the_forward_reads_is_watched(monkeypatch):
    net = dn.capture(lifted(lambda x: with_settings(x) * GAIN), (1,))
    dag = current_dag(net)
    monkeypatch.setitem(globals(), "unrelated", 1)
    assert current_dag(net) is dag
    monkeypatch.setitem(globals(), "GAIN", 2)
    assert dn.lipschitz_bound(net) == 2
    monkeypatch.setattr(SETTINGS, "gain", 5)
    assert dn.lipschitz_bound(net) == 10
