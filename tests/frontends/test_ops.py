"""Each spelling of each op gives the model's function, and the norm that its Jacobian implies."""

import numpy as np
import pytest
import torch
from network_cases import Forward, lifted, linear, scrambled
from pytest import approx
from torch import nn
from torch.nn import functional as F

import dagnorm as dn

SHAPE = 4, 5, 6
torch.manual_seed(0)
CHANNELS, MATRIX = torch.randn(4, 1, 1).double(), torch.randn(6, 3).double()
STACK, MASK = torch.randn(4, 6, 2).double(), torch.rand(SHAPE) < 0.5


def written_in_parts(x):
    y = x.new_zeros(len(x), 8, 5, 6)
    y[:, :4] = 2 * x
    y[:, 5:7, 1:] -= x[:, :2, :4]
    return y


def written_through_a_view(x):
    y = x.clone()
    y[:, 1].mul_(-3)
    y.view(len(y), -1)[:, ::7].add_(2)
    return y


def read_after_its_base_changed(x):
    y = x * 1
    view = y.transpose(1, 3)
    y *= 4
    return view


# No two paths join the same input and output, so each path is one entry of the Jacobian.
AFFINE = {
    "add": lambda x: x[:, :2] + x[:, 2:],
    "sub alpha": lambda x: torch.sub(x[:, :2], x[:, 2:], alpha=3),
    "in place": lambda x: x.clone().mul_(2).sub_(1).div_(-8).neg_(),
    "rsub": lambda x: 2 - x,
    "by channel": lambda x: x * CHANNELS + CHANNELS,
    "divide": lambda x: x / CHANNELS,
    "broadcast": lambda x: x[:, :1, :, :1] + x[:, 1:, :1],
    "sum": lambda x: x.sum((1, -1)),
    "mean": lambda x: torch.mean(x, 2, keepdim=True),
    "cat": lambda x: torch.cat([x[:, 1:], -2 * x[:, :1], torch.ones_like(x)], 1),
    "stack": lambda x: torch.stack([x, 3 * x], -1),
    "split": lambda x: x.split([1, 3], 1)[1] * 2,
    "chunk": lambda x: torch.sub(*x.chunk(2, -1)),
    "unbind": lambda x: x.unbind(2)[3],
    "slice": lambda x: x[:, ::2, 1:-1, None, -1],
    "index": lambda x: x[:, [3, 0, 0]],
    "mask": lambda x: x.masked_fill(MASK, 2.0),
    "where": lambda x: torch.where(MASK, x, -2 * x.flip(1)),
    "transpose": lambda x: x.transpose(1, 3).reshape(len(x), -1)[:, 7:50],
    "permute": lambda x: x.permute(0, 2, 3, 1).contiguous().view(len(x), 10, 12)[:, 3],
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last)[:, 1:] * 2,
    "expand": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "repeat": lambda x: x.repeat(1, 2, 1, 3),
    "roll": lambda x: x.roll((1, -2), (2, 3))[..., :2, :3],
    "unfold": lambda x: F.unfold(x, 2, padding=1, stride=2),
    "unfold view": lambda x: x.unfold(3, 3, 2),
    "diagonal": lambda x: x.diagonal(dim1=2, dim2=3),
    "dropout": lambda x: F.dropout(x, training=False),
    "matmul": lambda x: x @ MATRIX,
    "matmul left": lambda x: MATRIX[:5].T @ x,
    "matmul stack": lambda x: x @ STACK,
    "vector": lambda x: x @ MATRIX[:, 0],
    "einsum": lambda x: torch.einsum("bchw,cwk->bhk", x, STACK),
    "linear": lambda x: F.linear(x, MATRIX.T, MATRIX[0]),
    "shuffle": lambda x: F.pixel_shuffle(x, 2)[..., 1:, :5],
    "unshuffle": lambda x: F.pixel_unshuffle(x[:, :, :4], 2)[:, 3:],
    "channel shuffle": lambda x: F.channel_shuffle(x, 2)[:, :3],
    "nearest": lambda x: F.interpolate(x, scale_factor=1.7),
    "nearest exact": lambda x: F.interpolate(x, (3, 13), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, (9, 4), mode="bilinear"),
    "corners": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "linear 1d": lambda x: F.interpolate(x.flatten(2), 41, mode="linear"),
    "trilinear": lambda x: F.interpolate(x[:, None], (5, 7, 3), mode="trilinear"),
    "area": lambda x: F.interpolate(x, (2, 4), mode="area"),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
    "pad value": lambda x: F.pad(x, (1, -2, 0, 3), value=-2.0),
    **{
        f"pad {mode}": lambda x, mode=mode: F.pad(x, (2, 1, 0, 3), mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "same": scrambled(nn.Conv2d(4, 2, (2, 4), padding="same")).double(),
    "transposed": scrambled(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)).double(),
    "batch norm": scrambled(nn.BatchNorm2d(4, affine=False)).double().eval(),
    "written in parts": written_in_parts,
    "written through a view": written_through_a_view,
    "read after its base changed": read_after_its_base_changed,
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", AFFINE)
def test_an_affine_op_has_the_norm_of_its_jacobian_and_offset(name):
    function, zero = AFFINE[name], torch.zeros(1, *SHAPE, dtype=torch.float64)
    offset = function(zero).detach().flatten()
    basis = torch.eye(zero.numel(), dtype=torch.float64).view(-1, *SHAPE)
    jacobian = function(basis).detach().flatten(1) - offset
    net = dn.capture(lifted(function), zero)
    x = torch.randn(3, *SHAPE, dtype=torch.float64, generator=torch.manual_seed(1))
    torch.testing.assert_close(net(x), function(x))
    assert net.expand()(x.flatten(1).numpy()) == approx(function(x).detach().flatten(1).numpy())
    by_output = np.asarray(dn.path_norm(net, per="output")).ravel()
    assert by_output == approx((jacobian.abs().sum(0) + offset.abs()).numpy())
    by_input = np.asarray(dn.path_norm(net, per="input")).ravel()
    assert by_input == approx(jacobian.abs().sum(1).numpy())


@pytest.mark.parametrize(
    ("function", "summed", "gates"),
    [
        (lambda x: torch.maximum(x[:, :2], 2 * x[:, 2:]), 60 * 3, 1),
        (lambda x: torch.min(x[:, :2], x[:, 2:]), 120, 1),
        (lambda x: x.amax((2, 3)), 120, 5),
        (lambda x: x.min(1).values, 120, 2),
        (lambda x: F.max_pool2d(x, 2), 4 * 2 * 3 * 4, 2),
        (lambda x: F.max_pool2d(x, 2, ceil_mode=True), 120, 2),
        (lambda x: F.max_pool2d(x, 3, 2, 1), 4 * 7 * 8, 4),
        (lambda x: F.max_pool1d(x.flatten(2), 3, 30, dilation=4), 4 * 3, 2),
        (lambda x: F.adaptive_max_pool2d(x, (2, 1)), 4 * 6 * 6, 5),
    ],
)
def test_a_maximum_costs_the_base_for_each_halving_of_its_window(function, summed, gates):
    net = dn.capture(lifted(function), SHAPE)
    x = torch.randn(3, *SHAPE, generator=torch.manual_seed(1))
    torch.testing.assert_close(net(x), function(x))
    assert (dn.path_norm(net), dn.lipschitz_bound(net)) == (summed, summed)
    assert dn.weighted_path_norm(net) == summed * 3**gates
    assert (dn.summary(net).relu_depth, dn.summary(net).depth) == (0, gates)


@pytest.mark.parametrize(
    "relu",
    [nn.ReLU(), nn.ReLU(True), F.relu, torch.relu_, torch.Tensor.relu, lambda x: x.clamp(min=0)],
)
def test_every_spelling_of_relu_is_a_relu_edge(relu):
    model = Forward(lambda m, x: relu(m.layer(x)), layer=linear([2.0, -5.0]))
    assert dn.weighted_path_norm(model, (2,)) == 21
    assert dn.capture(model, (2,)).expand().counts.relu == 1


def test_several_inputs_go_by_position_or_by_name():
    class Two(nn.Module):
        def forward(self, image, extra):
            return 2 * image.sum((1, 2)) - 5 * extra.sum(1)

    for example in ((2, 3), (4,)), {"extra": torch.zeros(9, 4), "image": (2, 3)}:
        assert dn.path_norm(Two(), example) == 12 + 20
    assert dn.path_norm(Two(), ((2, 3), (4,)), x_range=[(0, 10), (0, 1)]) == 120 + 20


def blank(x, *widths, fill=-torch.inf):
    return F.pad(x, widths, value=fill)


@pytest.mark.parametrize(
    ("function", "summed"),
    [
        (lambda x: F.max_pool2d(blank(x, 0, 0, 0, 1), 2), 120),
        (lambda x: F.max_pool2d(blank(x, 1, 1, 1, 1), 3, 2), 4 * 7 * 8),
        (lambda x: F.max_pool2d(blank(blank(x, 1, 1), 0, 0, 1, 1), 3, 2), 4 * 7 * 8),
        (lambda x: F.max_pool1d(blank(x.flatten(2), 0, 2), 4), 120),
        (lambda x: blank(x, 0, 2, fill=torch.inf).unflatten(3, (2, 4)).amin(4), 120),
        (lambda x: torch.cat([x, torch.full_like(x, -torch.inf)], 1).amax(1), 120),
        (lambda x: x.masked_fill(MASK, -torch.inf).amax((1, 2)), int((~MASK).sum())),
    ],
)
def test_an_infinite_fill_that_a_maximum_passes_over_is_no_edge(function, summed):
    net = dn.capture(lifted(function), SHAPE)
    x = -torch.rand(3, *SHAPE, generator=torch.manual_seed(1))
    torch.testing.assert_close(net(x), function(x))
    assert (dn.path_norm(net), dn.lipschitz_bound(net)) == (summed, summed)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.max_pool2d(blank(x, 0, 2), 2), "only padding"),
        (lambda x: blank(x, 0, 1).amin(3), "infinite fill"),
        (lambda x: blank(x, 0, 1), "infinite fill"),
    ],
)
def test_an_infinite_fill_that_reaches_the_output_is_refused(function, reason):
    with pytest.raises(dn.DagnormError, match=reason):
        dn.capture(lifted(function), SHAPE)
