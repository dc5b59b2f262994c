import copy

import pytest
import torch
from network_cases import Forward, linear, norm_of, scrambled
from torch import nn
from torch.nn.utils import parametrizations, prune

import dagnorm as dn

SHAPE = (2, 6)


def model():
    layers = nn.Conv1d(2, 5, 3), nn.BatchNorm1d(5), nn.ReLU(), nn.Flatten(), nn.Linear(20, 4)
    return scrambled(nn.Sequential(*layers, nn.ReLU(), nn.Linear(4, 2))).double().eval()


def masks(model):
    return {name: mask for name, mask in model.named_buffers() if name.endswith("_mask")}


def test_global_allocation_masks_the_least_salient_linear_weights():
    pruned = model()
    shares = dn.saliency(pruned, SHAPE)
    result = dn.prune(pruned, SHAPE, amount=0.5, allocation="global")
    assert list(masks(pruned)) == ["0.weight_mask", "4.weight_mask", "6.weight_mask"]
    kept = torch.cat([mask.flatten() for mask in masks(pruned).values()]).bool()
    scores = torch.cat([shares[f"{i}.weight"].flatten() for i in (0, 4, 6)])
    assert scores[~kept].max() < scores[kept].min()
    assert (result.removed, result.sparsity, prune.is_pruned(pruned)) == (59, 0.5, True)


def test_an_earlier_capture_gives_the_pruned_norm():
    pruned = model()
    net = dn.capture(pruned, SHAPE)
    dn.prune(pruned, SHAPE, amount=0.8)
    norm = float(dn.weighted_path_norm(net))
    for index in 0, 4, 6:
        prune.remove(pruned[index], "weight")
    assert norm == pytest.approx(norm_of(pruned, SHAPE))
    assert norm < norm_of(model(), SHAPE)


def test_pruning_again_takes_a_share_of_what_is_left_and_the_model_still_trains():
    pruned = model()
    dn.prune(pruned, SHAPE, amount=0.5)
    assert dn.prune(pruned, SHAPE, amount=0.2, rounds=4).removed == 12
    copy.deepcopy(pruned)(torch.ones(1, *SHAPE).double())
    pruned(torch.randn(9, *SHAPE).double()).sum().backward()
    assert not (pruned[4].weight_orig.grad * (1 - pruned[4].weight_mask)).any()


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_tolerance_is_kept_and_one_more_weight_would_break_it(rounds):
    result = dn.prune(model(), SHAPE, tolerance=20, rounds=rounds)
    assert result.removed > 0 and result.output_change <= 20
    if rounds == 1:
        more = dn.prune(model(), SHAPE, amount=(result.removed + 1) / 118, allocation="global")
        assert more.output_change > 20 and result.allocation == "global"


def test_the_bound_has_no_cancellation():
    result = dn.prune(linear([1e30, 1e-30]), (2,), amount=0.5)
    assert float(result.output_change) == pytest.approx(1e-30, rel=1e-12, abs=0)
    assert not result.vacuous


def test_a_layer_used_twice_loses_each_path_once():
    twice = Forward(lambda m, x: m.layer(m.layer(x).relu()), layer=linear([1, 2], [3, 4]))
    assert dn.prune(twice, (2,), amount=0.25).output_change == 54 - 48  # the sums of W²


@pytest.mark.parametrize(
    "build",
    [
        lambda: parametrizations.weight_norm(nn.Linear(3, 3)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: Forward(lambda m, x: x @ (m.a @ m.b), a=torch.ones(3, 1), b=torch.ones(1, 3)),
        lambda: Forward(lambda m, x: x @ m.w + m.w[0], w=torch.ones(3, 3)),
        lambda: Forward(lambda m, x: x @ m.inner.weight, inner=nn.Linear(3, 3)),
    ],
)
def test_a_weight_that_a_mask_cannot_reach_alone_is_refused_and_left_as_it_was(build):
    subject = build()
    before = copy.deepcopy(subject.state_dict())
    with pytest.raises(dn.UnsupportedModelError, match="Cannot mask"):
        dn.prune(subject, (3,), amount=0.5)
    torch.testing.assert_close(subject.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "how much"),
        ({"amount": 90}, "amount"),
        ({"tolerance": -1}, "tolerance"),
        ({"amount": 1, "rounds": 0}, "rounds"),
        ({"amount": 0.5, "rounds": 60}, "At most 59 weights"),
        ({"tolerance": 1, "rounds": 10**9}, "At most 118 weights"),
        ({"amount": 0.5, "allocation": "lamp"}, "allocation"),
        ({"amount": 0.5, "exclude": ["4.wieght"]}, "Did you mean '4.weight'"),
        ({"amount": 0.5, "exclude": [nn.Linear(1, 1)]}, "the Linear holds no weights"),
        ({"amount": 0.5, "exclude": "*"}, "nothing to prune"),
    ],
)
def test_a_senseless_request_is_refused(options, cause):
    with pytest.raises(dn.DagnormError, match=cause):
        dn.prune(model(), SHAPE, **options)


def test_removing_nothing_takes_any_number_of_rounds():
    assert dn.prune(model(), SHAPE, amount=0, rounds=10**9).removed == 0


@pytest.mark.parametrize(
    "exclude",
    [
        lambda m: "4",
        lambda m: ["4.weight"],
        lambda m: m[4],
        lambda m: [m[4].weight],
        lambda m: iter(["[34].*"]),
    ],
)
def test_excluded_weights_get_no_mask_and_count_for_nothing(exclude):
    pruned = model()
    result = dn.prune(pruned, SHAPE, amount=0.5, exclude=exclude(pruned))
    assert list(masks(pruned)) == ["0.weight_mask", "6.weight_mask"]
    assert (result.removed, list(result.weights)) == (19, ["0.weight", "6.weight"])
    X = 2 * torch.rand(99, *SHAPE).double() - 1
    assert result.output_change >= (pruned(X) - model()(X)).abs().sum(1).max().item()


def test_a_masked_weight_is_excluded_by_its_plain_name():
    pruned = model()
    dn.prune(pruned, SHAPE, amount=0.3)
    assert "4.weight" not in dn.prune(pruned, SHAPE, amount=0.3, exclude=["4.weight"]).weights


def test_excluding_a_computed_weight_lets_the_rest_be_pruned():
    mixed = nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 4)), nn.ReLU(), nn.Linear(4, 2))
    assert dn.prune(mixed, (3,), amount=0.5, exclude=["0"]).weights == {"2.weight": (4, 8)}


@pytest.mark.parametrize("captured", [False, True])
def test_a_tolerance_is_refused_for_an_example_outside_the_range(captured):
    net, pixels = nn.Linear(2, 1), torch.tensor([[0.0, 255.0], [0.1, 3.0]])
    subject = (dn.capture(net, pixels).logits,) if captured else (net, pixels.numpy())
    for x_range in None, (0, 254), ([0, 0], [0.05, 255]):
        with pytest.raises(dn.DagnormError, match=r"from 0 to 255.*x_range"):
            dn.prune(*subject, tolerance=0.5, x_range=x_range)
    before = net(pixels)
    dn.prune(*subject, tolerance=0.5, x_range=([0, 0], [0.1, 255]))
    assert (net(pixels) - before).abs().max() <= 0.5


def test_weights_that_are_zero_already_are_neither_removed_nor_kept():
    layer = nn.Linear(10, 10)
    layer.weight.data[:, :5] = 0
    result = dn.prune(layer, (10,), amount=0.2)
    assert (result.removed, result.sparsity) == (10, 0.6) and (layer.weight == 0).sum() == 60


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.t])
def test_weights_tied_through_their_data_are_pruned_within_the_bound(view):
    net = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6))
    net[2].weight.data = view(net[0].weight.data)
    X = torch.rand(50, 6) * 2 - 1
    before = net(X)
    result = dn.prune(net, (6,), amount=0.5)
    assert 0 < (net(X) - before).abs().sum(1).max() <= float(result.output_change)
    assert (net[0].weight == 0).sum() + (net[2].weight == 0).sum() == 36


def test_a_model_without_a_path_norm_is_pruned_by_the_usual_call():
    net = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    ids = torch.tensor([[1, 4, 2]])
    result = dn.prune(net, ids, amount=0.5)
    assert result.opened and result.sparsity == 0.5
    with pytest.raises(dn.UnsupportedModelError, match="opened"):
        dn.prune(net, ids, tolerance=1)
