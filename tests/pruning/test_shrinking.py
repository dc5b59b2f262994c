"""`shrink` against the model's own outputs, and against channels that were killed by hand."""

import copy
import warnings

import digit_models as digits
import pytest
import torch
from network_cases import Forward, scrambled
from torch import nn
from torch.nn.utils import prune as masking

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("error::dagnorm.DagnormWarning")
SHAPE = (3, 6, 6)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def chain(*middle, width=8):
    return nn.Sequential(conv(3, 8), nn.ReLU(), *middle, conv(width, 2))


def gated(m, x):
    x = m.a(x).relu()
    return m.out(x * m.excite(m.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid())


def shared(m, x):
    return m.out(m.twice(m.twice(m.a(x).relu()).relu()))


MODELS = {
    "batch norm": lambda: chain(conv(8, 8, bias=False), nn.BatchNorm2d(8), nn.PReLU(8)),
    "flatten": lambda: nn.Sequential(
        conv(3, 8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 2)
    ),
    "residual": lambda: chain(digits.Block(8)),
    "concatenation": lambda: chain(
        Forward(lambda m, x: torch.cat([x, m.a(x)], 1), a=conv(8, 4)), nn.BatchNorm2d(12), width=12
    ),
    "grouped": lambda: chain(conv(8, 8, groups=2), nn.ReLU()),
    "depthwise": lambda: chain(conv(8, 16, groups=8), nn.BatchNorm2d(16), nn.SiLU(), width=16),
    "transposed": lambda: chain(nn.ConvTranspose2d(8, 6, 2, 2), nn.Tanh(), width=6),
    "gate": lambda: Forward(
        gated, a=conv(3, 8), squeeze=conv(8, 4, 1), excite=conv(4, 8, 1), out=conv(8, 2)
    ),
    "shared": lambda: Forward(shared, a=conv(3, 8), twice=conv(8, 8), out=conv(8, 2)),
}


def built(name):
    torch.manual_seed(0)
    return scrambled(MODELS[name]()).eval()


def assert_same(first, second, shape=SHAPE):
    X = 3 * torch.randn(9, *shape)
    torch.testing.assert_close(first(X), second(X), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_an_amount_gives_a_smaller_model_that_trains_and_leaves_the_original(name):
    model = built(name)
    before = copy.deepcopy(model.state_dict())
    with warnings.catch_warnings():  # one channel of these models holds a tenth of them
        warnings.filterwarnings("ignore", ".*single channels hold that many")
        small = dn.shrink(model, SHAPE, amount=0.4)
    assert type(small) is type(model) and 0.35 * size(model) < size(small) <= 0.6 * size(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    small.train()(torch.randn(2, *SHAPE)).sum().backward()
    for layer in small.modules():
        if isinstance(layer, nn.Conv2d):
            assert layer.weight.shape[:2] == (layer.out_channels, layer.in_channels // layer.groups)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "shared"])
def test_what_pruning_cut_off_goes_and_the_outputs_stay(name):
    model = built(name)
    dn.prune(model, SHAPE, amount=0.93, allocation="global")
    small = dn.shrink(model, SHAPE)
    assert size(small) < size(model) and not masking.is_pruned(small) and masking.is_pruned(model)
    assert_same(small, model)


def test_dead_and_constant_neurons_go_and_are_not_counted_as_live():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))
    model[0].weight.data[:2], model[0].bias.data[:2] = 0, torch.tensor([2.0, -2.0])
    model[4].weight.data[:, 0] = 0
    model[2].weight.data[1:, 5] = 0  # it feeds only the neuron that leads nowhere
    small = dn.shrink(model, (4,))
    assert [layer.out_features for layer in small[::2]] == [3, 4, 2]
    assert_same(small, model, (4,))
    graph = dn.capture(model, (4,)).expand()
    assert dn.summary(model, (4,)).live == dn.summary(graph).live == 7


@pytest.mark.parametrize(("padding", "left"), [(0, 3), (1, 4)])
def test_a_constant_channel_goes_into_batch_norm_unless_padding_follows(padding, left):
    model = nn.Sequential(
        conv(3, 4), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=padding, bias=False), nn.BatchNorm2d(2)
    ).eval()
    model[0].weight.data[1], model[0].bias.data[1] = 0, 1
    small = dn.shrink(model, SHAPE)
    assert small[0].out_channels == left
    assert_same(small, model)


def test_groups_lose_equally_many_channels_at_any_position():
    model = built("grouped")
    model[2].weight.data[:4, [0, 1]] = model[2].weight.data[4:, 3] = 0
    small = dn.shrink(model, SHAPE)
    assert (small[2].in_channels, small[2].groups) == (6, 2)
    assert_same(small, model)


def test_rescaling_a_neuron_changes_nothing():
    first, second = digits.trained(digits.mlp), digits.trained(digits.mlp)
    scale = 10 ** torch.linspace(-3, 3, 128)
    second[1].weight.data *= scale[:, None]
    second[1].bias.data *= scale
    second[3].weight.data /= scale
    assert_same(*(dn.shrink(model, digits.SHAPE, 0.6) for model in (first, second)), digits.SHAPE)


def test_a_trained_cnn_keeps_its_accuracy_at_half_the_size():
    assert digits.accuracy(dn.shrink(digits.trained(digits.cnn), digits.SHAPE, 0.5)) > 0.85


def test_no_layer_is_emptied_and_the_notice_points_at_the_call():
    with pytest.warns(dn.DagnormWarning, match=r"Only 99\.\d% of the parameters could go") as seen:
        small = dn.shrink(digits.mlp(), digits.SHAPE, amount=1)
    assert seen.pop(dn.DagnormWarning).filename == __file__
    assert [layer.out_features for layer in small[1::2]] == [1, 1, 10]


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: x.view(-1, 8),
        lambda m, x: x / x.shape[1],
        lambda m, x: x.flip(1),
        lambda m, x: m.norm(x),
        lambda m, x: x + m.aux(x) if m.training else x,
    ],
)
def test_what_cannot_be_narrowed_is_left_whole_and_named(step):
    middle = Forward(step, norm=nn.LayerNorm(8), aux=nn.Linear(8, 8))
    model = nn.Sequential(nn.Linear(4, 8), middle, nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 2))
    with pytest.warns(dn.DagnormWarning, match="Left whole: 0, as"):
        small = dn.shrink(model, (4,), amount=0.6)
    assert small[0].out_features == 8 and size(small) <= 0.4 * size(model)


@pytest.mark.parametrize(("subject", "amount"), [(nn.Linear(2, 2), 50), ("net.py", 0)])
def test_a_senseless_request_is_refused(subject, amount):
    with pytest.raises(dn.DagnormError, match=r"fraction|takes an nn\.Module"):
        dn.shrink(subject, (2,), amount)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(8, 30), nn.Linear(30, 2)
        self.slope, self.drop, self.other_head = nn.PReLU(30), nn.Dropout(), nn.Linear(30, 1)
        self.gain = torch.rand(8)
        self.act = lambda x: self.drop(self.slope(x))

    def forward(self, x):
        return self.c(self.act(self.b(self.a(x).relu() * self.gain)))


def test_closures_follow_the_copy_and_plain_tensors_and_unused_layers_are_named():
    model = Awkward()
    with pytest.warns(dn.DagnormWarning, match="Left whole: a, as.*gain.*not use other_head"):
        small = dn.shrink(model, (4,), amount=0.4).eval()
    assert small.slope.num_parameters < 30 and model.drop.training
    assert_same(small, small, (4,))


def test_a_copy_that_would_share_layers_with_the_original_is_refused():
    inner = nn.Linear(4, 4)
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].inner = inner
    model.register_forward_hook(lambda module, inputs, y: inner(y))
    with pytest.raises(dn.DagnormError, match="original's layers"):
        dn.shrink(model, (4,))


def test_weights_that_meet_only_padding_in_the_example_still_count():
    model = chain(nn.Conv2d(8, 8, 3, padding=6, dilation=6), nn.ReLU())
    model[2].weight.data[:, :3, 1, 1] = model[2].weight.data[:, 7] = 0
    small = dn.shrink(model, SHAPE)
    assert small[0].out_channels == 7
    assert_same(small, model, (3, 20, 20))


def with_branches_at_zero():
    torch.manual_seed(0)
    model = nn.Sequential(conv(3, 32), *(digits.Block(32) for _ in range(3)), conv(32, 2))
    for block in model[1:4]:
        nn.init.zeros_(block[4].weight)
    return model.eval()


@pytest.mark.parametrize("amount", [0.1, 0.5])
def test_of_many_useless_channels_only_the_amount_goes_and_evenly(amount):
    model = with_branches_at_zero()
    small = dn.shrink(model, SHAPE, amount)
    assert amount <= 1 - size(small) / size(model) <= amount + 0.02
    widths = [block[0].out_channels for block in small[1:4]]
    assert max(widths) - min(widths) <= 1
    assert_same(small, model)


def test_pruning_spreads_equal_scores_over_the_layers():
    result = dn.prune(with_branches_at_zero(), SHAPE, amount=0.3)
    assert all(kept > 0.6 * total for kept, total in result.weights.values())


def test_a_channel_that_would_overshoot_is_passed_over():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(50, 4), nn.ReLU(), nn.Linear(4, 40), nn.ReLU(), nn.Linear(40, 2)
    )
    model[2].weight.data[:, 0] *= 1e-3  # the weakest channel holds a fifth of the parameters
    assert 0.1 <= 1 - size(dn.shrink(model, (50,), 0.1)) / size(model) <= 0.12


def test_an_overshoot_that_cannot_be_avoided_is_reported():
    model = nn.Sequential(nn.Linear(50, 2), nn.ReLU(), nn.Linear(2, 1))
    with pytest.warns(dn.DagnormWarning, match=r"49\.5% of the parameters went, not 10\.0%"):
        dn.shrink(model, (50,), 0.1)


@pytest.mark.parametrize("rows", [1, 64])
def test_the_unit_of_the_inputs_changes_nothing(rows):
    unit, raw = digits.trained(digits.mlp), digits.trained(digits.mlp)
    raw[1].weight.data /= 256
    X = digits.X[:rows]
    small_unit, small_raw = dn.shrink(unit, X, 0.6), dn.shrink(raw, 256 * X, 0.6)
    torch.testing.assert_close(small_raw(256 * X), small_unit(X))
    assert dn.prune(unit, X, amount=0.8).weights == dn.prune(raw, 256 * X, amount=0.8).weights


@pytest.mark.parametrize("options", [{}, {"affine": True}, {"track_running_stats": True}])
def test_an_instance_norm_is_narrowed(options):
    model = nn.Sequential(conv(3, 8), nn.InstanceNorm2d(8, **options), nn.ReLU(), conv(8, 2)).eval()
    model[3].weight.data[:, :3] = 0
    small = dn.shrink(model, SHAPE)
    assert small[0].out_channels == small[1].num_features == 5
    assert_same(small, model)
