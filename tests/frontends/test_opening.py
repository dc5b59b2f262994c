"""The ReLU network inside a model that has gates, normalisation or attention."""

import math
from functools import partial

import pytest
import torch
from network_cases import Forward, lifted, random_model, scrambled
from pytest import approx
from torch import nn
from torch.nn import functional as F

import dagnorm as dn


def opened(model, example, **options):
    return dn.capture(model, example, unsupported="open", **options)


def matrices(*sizes):
    generator = torch.manual_seed(0)
    return {k: torch.randn(size, generator=generator) for k, size in zip("ABC", sizes, strict=True)}


def through(*weights):
    """``1ᵀ abs(Wn) … abs(W1) 1``."""
    mass = torch.ones(weights[0].shape[1])
    for weight in weights:
        mass = weight.detach().abs() @ mass
    return mass.sum().item()


def check(model, shape, norm, kinds):
    net, x = opened(model, shape), torch.randn(3, *shape, generator=torch.manual_seed(1))
    assert float(dn.path_norm(net)) == approx(norm, rel=1e-5)
    assert [opening.kind for opening in net.opened] == kinds
    torch.testing.assert_close(net(x), model.eval()(x), rtol=1e-4, atol=1e-5)
    return net


@pytest.mark.parametrize(
    ("gate", "bound"),
    [
        (torch.sigmoid, 1),
        (F.hardsigmoid, 1),
        (torch.tanh, 1),
        (lambda z: z.softmax(1), 1),
        (lambda z: 1 - z.sigmoid(), 1),
        (lambda z: 2 * z.sigmoid().flip(1), 2),
        (lambda z: 0.5 + 3 * z.tanh(), 3.5),
        (lambda z: F.relu6(z + 3) / 6, 1),
        (lambda z: z.sigmoid().mean(1, keepdim=True), 1),
    ],
)
def test_a_bounded_gate_passes_its_operand_on(gate, bound):
    def forward(m, x):
        u = x @ m.A.T
        return (u * gate(u @ m.B.T)) @ m.C.T

    m = Forward(forward, **matrices((4, 3), (4, 4), (2, 4)))
    shifted = 4 * 3 * ("relu6" in gate.__code__.co_names if hasattr(gate, "__code__") else 0)
    check(m, (3,), bound * through(m.A, m.C) + through(m.A, m.B) + shifted, ["gate"])


def test_rescaling_the_gated_channels_changes_nothing():
    def forward(m, x):
        u = F.relu6(x @ m.A.T)
        return ((u @ m.B.T).sigmoid() * u) @ m.C.T

    m = Forward(forward, **matrices((4, 3), (4, 4), (2, 4)))
    assert [opening.kind for opening in opened(m, (3,)).opened] == ["gate"]
    m.function = lambda m, x: ((u := (x @ m.A.T).relu()) * (u @ m.B.T).sigmoid()) @ m.C.T
    net, scales = opened(m, (3,)), torch.tensor([0.25, 2, 8, 1])
    before = dn.weighted_path_norm(net)
    m.A.data, m.B.data, m.C.data = m.A * scales[:, None], m.B / scales, m.C / scales
    assert dn.weighted_path_norm(net) == before


def test_glu_is_a_gate_and_a_product_of_two_gates_or_of_none_is_cut():
    check(nn.Sequential(nn.GLU(), lifted(lambda x: 5 * x)), (4,), 10 + 2, ["gate"])
    check(lifted(lambda x: 5 * (2 * x * x.flip(1))), (4,), 8 + 4 + 20, ["product"])
    both = opened(lifted(lambda x: x.tanh() * x.flip(1).sigmoid()), (4,))
    assert [opening.kind for opening in both.opened] == ["product"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(4),
        lambda: nn.RMSNorm(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 2)), nn.InstanceNorm1d(2, affine=True), nn.Flatten()
        ),
    ],
)
def test_a_normalisation_is_cut_before_its_scale_and_shift(make):
    first, last = nn.Linear(3, 4, bias=False), nn.Linear(4, 2, bias=False)
    model = scrambled(nn.Sequential(first, norm := make(), last))
    learned = sum(p.detach().abs().repeat_interleave(4 // len(p)) for p in norm.parameters())
    wanted = through(first.weight) + (last.weight.abs() @ learned).sum().item()
    net = check(model, (3,), wanted, ["normalisation"])
    assert net.opened[0].path.startswith("1")
    assert (net.input_shapes, net.output_shapes) == (((3,),), ((2,),))


def test_an_operand_counts_once_and_cuts_in_a_row_are_one():
    check(lifted(lambda x: (2 * x).sin().mul(3).relu().exp().mul(5)), (4,), 8 + 20, ["other"])
    twice = lifted(lambda x: (u := 2 * x).sin() + u.view(-1, 2, 2).cos().flatten(1))
    check(twice, (4,), 8 + 4 + 4, ["other", "other"])
    joined = lifted(lambda x: (x.sin() + 2 * x).cos())
    check(joined, (4,), 4 + (4 + 8) + 4, ["other", "other"])
    learned = Forward(lambda m, x: (m.gain * x.sin()).cos(), gain=torch.tensor(3.0))
    check(learned, (4,), 4 + 12 + 4, ["other", "other"])


def spelled_out(q, k, v, bias=0.0):
    future = torch.full((5, 5), -math.inf).triu(1)
    return (q @ k.mT / 2 + (future + bias)).softmax(-1) @ v


@pytest.mark.parametrize(
    "attend", [lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), spelled_out]
)
def test_attention_is_one_cut_whether_fused_or_spelled_out(attend):
    def forward(m, x):
        return 7 * attend(*((x @ w.T)[:, None] for w in (m.A, m.B, m.C)))

    m = Forward(forward, **matrices((4, 3), (4, 3), (4, 3)))
    check(m, (5, 3), 5 * sum(map(through, (m.A, m.B, m.C))) + 7 * 20, ["attention"])


def test_a_learned_bias_on_attention_counts_and_its_mask_does_not():
    m = Forward(lambda m, x: spelled_out(x, x, x, m.bias), bias=torch.full((5, 5), 3.0))
    check(m, (5, 4), 20 + (25 / 2 + 15 * 3) + 20, ["product", "attention"])


@pytest.mark.parametrize("lookup", [F.embedding, lambda ids, table: table[ids]])
def test_an_embedding_is_an_input(lookup):
    m = Forward(lambda m, ids: lookup(ids, m.A) @ m.C.T, **matrices((9, 4), (1, 1), (2, 4)))
    ids = torch.tensor([[8, 0, 3]])
    net = opened(m, ids)
    assert float(dn.path_norm(net)) == approx(3 * through(m.C))
    assert [opening.kind for opening in net.opened] == ["embedding"]
    torch.testing.assert_close(net(ids.flip(1)), m(ids.flip(1)))
    with pytest.raises(dn.UnsupportedModelError, match="unsupported='open'"):
        dn.capture(m, ids)


@pytest.mark.parametrize("seed", range(5))
def test_a_supported_model_is_not_opened(seed):
    model, shape = random_model(seed)
    net = opened(model, shape)
    assert (net.opened, dn.weighted_path_norm(net)) == ((), dn.weighted_path_norm(model, shape))
    assert dn.lipschitz_bound(net) == dn.lipschitz_bound(model, shape)


def test_a_final_softmax_is_still_stripped():
    model = nn.Sequential(nn.LayerNorm(3), nn.Softmax(1))
    with pytest.warns(dn.DagnormWarning, match="logits"):
        net = opened(model, (3,))
    assert (dn.path_norm(net), len(net.opened)) == (6, 1)
    torch.testing.assert_close(net(x := torch.randn(2, 3)), model(x))
    torch.testing.assert_close(net.logits(x), model[0](x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.sin() if x.sum() > 0 else x, "leaves for Python"),
        (lambda x: x[x > 0], "leaves for Python"),
        (lambda x: F.dropout(x).sin(), "random numbers"),
        (lambda x: F.layer_norm(x * len(x) + x.flip(1), (4,)), "mixes the rows"),
    ],
)
def test_what_cannot_be_opened_stays_refused(function, reason):
    with pytest.raises(dn.UnsupportedModelError, match=reason) as error:
        opened(lifted(function), (4,))
    assert "unsupported=" not in str(error.value)


def test_the_refusal_offers_opening():
    with pytest.raises(dn.UnsupportedModelError, match="unsupported='open'"):
        dn.capture(nn.LayerNorm(4), (4,))
    with pytest.raises(dn.DagnormError, match='"refuse" or "open"'):
        dn.capture(nn.ReLU(), (4,), unsupported=True)


@pytest.mark.parametrize("call", [dn.lipschitz_bound, dn.output_bound, dn.Network.expand])
def test_what_would_not_hold_for_the_model_is_refused(call):
    with pytest.raises(dn.UnsupportedModelError, match=r"opened network.*layer_norm in 1"):
        call(opened(nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), (3,)))


def test_the_penalty_trains_a_transformers_blocks_to_exact_zeros():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), torch.randn(64, 3, 8)
    net = opened(model, x)
    optimiser = dn.ProximalAdam(model.parameters(), dn.PathPenalty(net), strength=3e-3, lr=0.02)
    losses = []
    for _ in range(40):
        optimiser.zero_grad()
        losses.append(F.mse_loss(model(x)[..., 0], x[..., 0].relu()))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 3
    for weight in (p for p in model.parameters() if p.ndim == 2):
        assert (weight == 0).float().mean() > 0.3


class Encoder(nn.Module):
    """Skips a mask of all ones, as the models of the transformers library do."""

    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(9, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask=None):
        x, mask = self.table(input_ids)[:, None], None
        if attention_mask is not None and not attention_mask.all():
            mask = attention_mask.bool()[:, None, None]
        return self.out(F.scaled_dot_product_attention(x, x, x, mask)[:, 0])


@pytest.mark.parametrize("rows", [[0], [1], [0, 1], [1, 0]])
def test_an_attention_mask_changes_no_norm_and_is_obeyed(rows):
    model = Encoder()
    ids, mask = torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    net = opened(model, {"input_ids": ids[rows], "attention_mask": mask[rows]})
    assert dn.path_norm(net) == approx(dn.path_norm(opened(model, ids)))
    batch = {"attention_mask": mask, "input_ids": ids}
    torch.testing.assert_close([net(**batch), net(batch), net(ids, mask)], [model(**batch)] * 3)


def test_a_branch_on_an_embedding_stays_refused():
    model = Forward(
        lambda m, ids: y if (y := m.table(ids)).sum() > 0 else -y, table=nn.Embedding(3, 2)
    )
    with pytest.raises(dn.UnsupportedModelError, match="leaves for Python"):
        opened(model, torch.tensor([[1, 2]]))


def test_where_drops_a_nan_that_it_does_not_choose():
    dead = torch.tensor([[False], [True]])
    mask = torch.zeros(2, 2).masked_fill(dead, -math.inf)
    net = opened(lifted(lambda x: (x + mask).softmax(-1).masked_fill(dead, 0)), (2, 2))
    assert net(torch.zeros(1, 2, 2)).tolist() == [[[0.5, 0.5], [0, 0]]]


@pytest.mark.parametrize("bias", [None, torch.linspace(-1, 2, 25).view(5, 5)])
def test_attention_has_one_norm_wherever_its_scale_stands(bias):
    def norm(attend):
        def forward(m, x):
            return attend(*((x @ w.T)[:, None] for w in (m.A, m.B, m.C)), m.bias)

        model = Forward(forward, **matrices((4, 3), (4, 3), (4, 3)), bias=bias)
        return float(dn.path_norm(opened(model, (5, 3))))

    def spelled(on_q, on_k, on_scores):
        def attend(q, k, v, b):
            scores = (q * on_q) @ (k * on_k).mT * on_scores
            return (scores if b is None else scores + b).softmax(-1) @ v

        return attend

    scales = (0.5, 1, 1), (0.5**0.5, 0.5**0.5, 1), (1, 1, 0.5)
    fused = norm(F.scaled_dot_product_attention)
    assert [norm(spelled(*scale)) for scale in scales] == approx([fused] * 3)


def test_layer_norm_has_one_norm_whether_fused_or_spelled_out():
    def spelled(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()

    for function in spelled, lambda x: F.layer_norm(x, (4,)):
        check(lifted(function), (4,), 4 + 4, ["normalisation"])


def test_heads_that_share_their_keys_count_them_once():
    def attend(x, repeats):
        k = x[:, :1].repeat(1, repeats, 1, 1)
        return F.scaled_dot_product_attention(x[:, 1:], k, k, enable_gqa=True)

    for repeats in 1, 2:
        check(lifted(partial(attend, repeats=repeats)), (3, 2, 4), 16 + 8 + 16, ["attention"])


def test_a_mask_from_an_integer_input_hides_no_learned_bias_and_has_no_mass():
    def norm(masked):
        def forward(m, x, mask):
            return (x @ x.mT + masked(m.bias, mask[:, None])).softmax(-1) @ x

        model = Forward(forward, bias=torch.full((2, 2), 3.0))
        return dn.path_norm(opened(model, (torch.ones(1, 2, 4), torch.tensor([[1, 0]]))))

    wanted = norm(lambda bias, mask: bias)
    assert norm(lambda bias, mask: torch.where(mask.bool(), bias, -1e9)) == wanted
    assert norm(lambda bias, mask: bias + (1.0 - mask) * -1e9) == wanted
