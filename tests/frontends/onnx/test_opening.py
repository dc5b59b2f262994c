"""Opened files, against closed forms, onnxruntime and the opened capture."""

import numpy as np
import pytest
import torch
from network_cases import Forward, scrambled
from onnx_cases import agreeing, ints, model, run, saved, weights
from torch import nn

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore")

A, B, C = weights(3, 4, seed=1), weights(4, 4, seed=2), weights(4, 2, seed=3)
SCALE, SHIFT = weights(2, 4, seed=4)
ROW = "(float[N,3] x) => (y)"


def opened(path, rows=3):
    return agreeing(path, rows=rows, unsupported="open")


def test_a_gate_passes_its_operand_on(tmp_path):
    body = "u = MatMul(x, A)  s = MatMul(u, B)  g = Sigmoid(s)  p = Mul(u, g)  y = MatMul(p, C)"
    path = saved(model(ROW, body, A=A, B=B, C=C), tmp_path)
    with pytest.raises(dn.UnsupportedModelError, match="unsupported='open'"):
        dn.load_onnx(path)
    network = opened(path)
    assert float(dn.path_norm(network)) == pytest.approx((abs(A) @ abs(np.c_[B, C])).sum())
    assert [(place.kind, place.op, place.path) for place in network.opened] == [
        ("gate", "Mul", "p")
    ]
    with pytest.raises(dn.UnsupportedModelError, match="opened"):
        dn.lipschitz_bound(network)


@pytest.mark.parametrize(
    ("step", "shifted"),
    [
        ("n = LayerNormalization(u, g, b)", True),
        ("n = RMSNormalization(u, g)", False),
        (
            "v = Unsqueeze(u, last) w = GroupNormalization<num_groups=2>(v, g, b) n = Flatten(w)",
            True,
        ),
    ],
)
def test_a_normalisations_scale_and_shift_lie_after_its_cut(step, shifted, tmp_path):
    body = f"u = MatMul(x, A)  {step}  y = MatMul(n, C)"
    network = opened(
        saved(model(ROW, body, 23, A=A, C=C, g=SCALE, b=SHIFT, last=ints(2)), tmp_path)
    )
    wanted = abs(A).sum() + ((abs(SCALE) + shifted * abs(SHIFT)) @ abs(C)).sum()
    assert float(dn.path_norm(network)) == pytest.approx(wanted)
    assert [place.kind for place in network.opened] == ["normalisation"]


def test_a_file_that_needs_no_opening_keeps_its_norm(tmp_path):
    path = saved(model(ROW, "u = MatMul(x, A)  y = Relu(u)", A=A), tmp_path)
    assert dn.path_norm(opened(path)) == dn.path_norm(dn.load_onnx(path))
    assert opened(path).opened == ()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("r = RandomNormalLike(x)  y = Add(x, r)", "cannot be opened"),
        ("n = NonZero(x)  y = Cast<to=1>(n)", "cannot be opened"),
        (
            """s = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(s)
            y = If(c) <then_branch = a () => (float[1,3] p) { p = Neg(x) },
                       else_branch = b () => (float[1,3] q) { q = Relu(x) }>""",
            "branch",
        ),
        ("y = LpNormalization<axis=0>(x)", "mixes the rows"),
    ],
)
def test_what_cannot_be_opened_stays_refused(body, cause, tmp_path):
    with pytest.raises(dn.UnsupportedModelError, match=cause):
        dn.load_onnx(saved(model(ROW, body), tmp_path), unsupported="open")


@pytest.mark.parametrize("rows", [None, 2])
def test_a_transformer_opens_from_token_ids(rows, tmp_path):
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, activation="gelu")
    net = Forward(lambda m, ids: m.block(m.words(ids)), words=nn.Embedding(9, 4), block=block)
    ids, path = torch.randint(9, (2, 6)), tmp_path / "m.onnx"
    options = {} if rows else {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "batch"}}}
    torch.onnx.export(scrambled(net).eval(), (ids,), path, dynamo=False, **options)
    network = dn.load_onnx(path, unsupported="open")
    kinds = [place.kind for place in network.opened]
    assert kinds == ["embedding", "attention", "normalisation", "normalisation"]
    np.testing.assert_allclose(network(ids), run(path, [ids.numpy()])[0], atol=1e-4)
    assert dn.saliency(network)["block.norm2.weight"].sum() > 0
