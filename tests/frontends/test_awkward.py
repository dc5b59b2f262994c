"""Models as people have them: wrapped, reparametrised, tied, changed since, or in train mode."""

import copy
import pickle
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from network_cases import Forward, lifted, linear, norm_of, scrambled
from pytest import approx
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import dagnorm as dn

SHAPE = 2, 6, 6


def small():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2)
    return scrambled(nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 2)))


def norm(*subject):
    return approx(float(dn.weighted_path_norm(*subject)), rel=1e-6)


def with_weights_of(model):
    """The plain model whose weights are those that ``model`` uses in eval mode."""
    model.eval()(torch.zeros(1, *SHAPE))
    plain = small()
    for i in 0, 6:
        plain[i].weight.data = model[i].weight.detach().clone()
    return plain


def test_train_mode_is_measured_as_eval_mode():
    assert norm(small().train(), SHAPE) == norm_of(small(), SHAPE)


def test_one_pool_at_two_sizes_and_one_layer_twice():
    pool, relu, layer = nn.AdaptiveMaxPool1d(1), nn.ReLU(), linear([2.0])
    model = lifted(lambda x: relu(pool(x)) + pool(relu(x[..., :2])))
    assert dn.weighted_path_norm(model, (1, 8)) == 3 * (8 * 27 + 2 * 3)
    twice = nn.Sequential(layer, relu, layer)
    assert dn.weighted_path_norm(twice, (1,)) == 12
    assert dn.summary(twice, (1,)).parameters == 1


def test_a_tied_transposed_weight_counts_at_each_use():
    model = Forward(lambda m, x: x @ m.w @ m.w.T, w=torch.tensor([[1.0], [-2.0]]))
    assert dn.path_norm(model, (2,)) == 9


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_reparametrised_layer_counts_with_its_effective_weight(change):
    model = small()
    before = dn.capture(model, SHAPE)
    change(model[0]), change(model[6])
    net = dn.capture(model, SHAPE)
    for _ in range(2):
        state = copy.deepcopy(model.state_dict())
        found = norm(net), norm(before)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert found == (norm_of(with_weights_of(model), SHAPE),) * 2
        for parameter in [*model[0].parameters(), *model[6].parameters()]:
            parameter.data += 0.25 * (parameter.ndim > 1)


def test_a_low_rank_update_is_added_before_absolute_values():
    parts = {"w": torch.tensor([[3.0, 1.0]]), "b": torch.tensor([[-1.0]]), "a": torch.ones(1, 2)}
    model = Forward(lambda m, x: x @ (m.w + m.b @ m.a).T, **parts)
    net = dn.capture(model, (2,))
    assert dn.path_norm(net) == 2
    model.b.data *= 3
    assert dn.path_norm(net) == 2 + 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, "script"])
def test_a_wrapper_changes_nothing(wrap, request):
    wrap = request.getfixturevalue("jit").script if wrap == "script" else wrap
    assert norm(wrap(small()), SHAPE) == norm_of(small(), SHAPE)


def test_distributed_data_parallel_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(small())
        assert norm(wrapped, SHAPE) == norm_of(small(), SHAPE)
        wrapped(torch.ones(2, *SHAPE)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("built_inside", [False, True])
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(context, built_inside):
    model, wanted, shares = small(), norm_of(small(), SHAPE), dn.saliency(small(), SHAPE)
    with context():
        model = small() if built_inside else model
        assert norm(model, SHAPE) == wanted
        torch.testing.assert_close(dn.saliency(model, SHAPE), shares)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_count_at_their_exact_values(dtype):
    model = small().to(dtype)
    assert float(dn.weighted_path_norm(model, SHAPE)) == approx(norm_of(model, SHAPE), rel=1e-12)


def test_a_tensor_that_forward_caches_is_not_left_behind():
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0) * self.gain
        self.last = x * self.table
        return self.last

    model = Forward(forward, table=None, gain=torch.tensor(2.0))
    assert dn.path_norm(model, (3,)) == 6
    assert model.table is None
    assert not hasattr(model, "last")
    model(torch.ones(1, 3))
    assert dn.path_norm(model, (3,)) == 6


def test_an_in_place_op_counts_though_its_result_is_unused():
    def forward(x):
        y = 2 * x
        y.relu_()
        y.add_(x)
        torch.sin(y)
        return y

    assert dn.weighted_path_norm(lifted(forward), (1,)) == 7


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(1, nn.Identity()),
        lambda model: model.append(nn.ReLU()),
        lambda model: setattr(model[0], "bias", None),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(3, 2, 3, 3))),
        lambda model: setattr(model[1], "eps", 1.0),
        lambda model: setattr(model[4], "kernel_size", (1, 2)),
        lambda model: model[2].register_forward_hook(lambda _, __, y: 2 * y),
        lambda model: model[6].register_forward_pre_hook(lambda _, x: 2 * x[0]),
        lambda model: parametrize.register_parametrization(model[6], "weight", nn.Tanh()),
        lambda model: model.load_state_dict(scrambled(small(), 1).state_dict(), assign=True),
        lambda model: model(torch.randn(4, *SHAPE)),
        lambda model: model.bfloat16(),
    ],
)
def test_a_capture_never_answers_for_a_stale_model(change):
    model = small()
    net = dn.capture(model, SHAPE)
    before = dn.weighted_path_norm(net)
    change(model)
    assert before != dn.weighted_path_norm(net) == dn.weighted_path_norm(model, SHAPE)


def test_a_branch_on_a_parameter_is_followed_when_it_changes():
    model = Forward(lambda m, x: 2 * x if m.gate > 0 else 7 * x, gate=torch.ones(()))
    net = dn.capture(model, (1,))
    assert dn.path_norm(net) == 2
    model.gate.data *= -1
    assert dn.path_norm(net) == 7


def test_a_copied_or_pickled_network_follows_its_own_model():
    net, wanted = dn.capture(small(), SHAPE), norm_of(small(), SHAPE)
    copies = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    net.model[6].weight.data.zero_()
    assert [norm(it) for it in copies] == [wanted] * 2


@dataclass
class Result:
    main: torch.Tensor
    side: torch.Tensor
    loss: None = None


@pytest.mark.parametrize(
    ("pack", "name"),
    [
        (lambda *parts: parts, -1),
        (lambda main, side: {"main": main, "side": [side]}, "side"),
        (namedtuple("Pair", "main side"), "side"),
        (Result, "side"),
    ],
)
def test_all_outputs_count_unless_one_is_chosen(pack, name):
    model = lifted(lambda x: pack(2 * x, -5 * x))
    assert dn.path_norm(model, (1,)) == 7
    assert dn.path_norm(dn.capture(model, (1,), output=name)) == 5
    assert dn.path_norm(dn.capture(model, (1,), output=0)) == 2
    with pytest.raises(dn.DagnormError, match="no output 'sid'"):
        dn.capture(model, (1,), output="sid")


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(-1)])
def test_a_final_softmax_is_stripped_with_a_notice(last):
    with pytest.warns(dn.DagnormWarning, match="the logits were measured"):
        assert norm(small().append(last), SHAPE) == norm_of(small(), SHAPE)
