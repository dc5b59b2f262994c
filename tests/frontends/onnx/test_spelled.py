"""Spelled-out activations, from PyTorch and from its export, against the op that they spell."""

import math

import pytest
import torch
from network_cases import Forward, lifted, scrambled
from onnx_cases import agreeing
from torch import erf, exp, nn, sigmoid, tanh, where
from torch.nn import functional as F

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore")

C = math.sqrt(2 / math.pi)
SHAPE = (5, 3)  # so that the linear layer's result is a reshape


def gelu_tanh(z):
    return F.gelu(z, approximate="tanh")


SPELLINGS = {
    "gelu": (lambda z: z * 0.5 * (1 + erf(z / 2**0.5)), F.gelu),
    "gelu, half last": (lambda z: (erf(z * 0.7071067811865476) + 1) * z / 2, F.gelu),
    "gelu, by its distribution": (lambda z: z * (0.5 + 0.5 * erf(z / 2**0.5)), F.gelu),
    "gelu, with a short root": (
        lambda z: z * 0.5 * (1 + erf(z / 1.41)),
        lambda z: F.gelu(z * (2**0.5 / 1.41)) * (1.41 / 2**0.5),
    ),
    "tanh gelu": (lambda z: 0.5 * z * (1 + tanh(C * (z + 0.044715 * z.pow(3)))), gelu_tanh),
    "tanh gelu, factored": (
        lambda z: 0.5 * z * (1 + tanh(z * 0.7978845608 * (1 + 0.044715 * z * z))),
        gelu_tanh,
    ),
    "tanh gelu of a line": (
        lambda z: 0.5 * (w := 2 * z + 1) * (1 + tanh(C * (w + 0.044715 * w**3))),
        lambda z: gelu_tanh(2 * z + 1),
    ),
    "silu": (lambda z: sigmoid(z) * z, F.silu),
    "silu, across reshapes": (lambda z: z * sigmoid(z.flatten(1)).view(z.shape), F.silu),
    "silu by exp": (lambda z: z / (1 + exp(-z)), F.silu),
    "quick gelu": (lambda z: z * sigmoid(1.702 * z), lambda z: F.silu(1.702 * z) / 1.702),
    "sigmoid": (lambda z: 1 / (1 + exp(-z)), sigmoid),
    "log sigmoid": (lambda z: sigmoid(z / 4).log(), lambda z: F.logsigmoid(z / 4)),
    "softplus": (lambda z: (1 + z.exp()).log(), F.softplus),
    "mish": (lambda z: z * tanh(F.softplus(z)), F.mish),
    "mish by exp": (lambda z: z * tanh(z.exp().log1p()), F.mish),
    "hardswish": (lambda z: z * F.hardsigmoid(z), F.hardswish),
    "hardswish by relu6": (lambda z: z * F.relu6(z + 3) / 6, F.hardswish),
    "hardswish by clamp": (lambda z: z * (z / 6 + 0.5).clamp(0, 1), F.hardswish),
    "softsign": (lambda z: z / (z.abs() + 1), F.softsign),
    "wide softsign": (lambda z: z / (4 + 2 * z.abs()), lambda z: F.softsign(z / 2) / 2),
    "relu": (lambda z: where(z > 0, z, 0.0), F.relu),
    "leaky relu": (lambda z: where(z < 0, 0.25 * z, z), lambda z: F.leaky_relu(z, 0.25)),
}
NEAR_MISSES = {
    "another cubic": lambda z: 0.5 * z * (1 + tanh(C * (z + 0.05 * z**3))),
    "a shifted gate": lambda z: z * sigmoid(z + 1),
    "a raised gate": lambda z: z * (2 + erf(z)),
    "a gate on other entries": lambda z: z * sigmoid(z.flip(-1)),
    "an outer product": lambda z: z.unsqueeze(-1) * sigmoid(z.unsqueeze(-2)),
    "a pole": lambda z: z / (1 - z.abs()),
    "an off-centre clamp": lambda z: z * (z + 2).clamp(0, 2),
    "a jump": lambda z: where(z > 1, z, 0.0),
}


def after_a_layer(function):
    return scrambled(Forward(lambda m, x: function(m.layer(x)), layer=nn.Linear(3, 4)))


def exported(model, folder):
    torch.onnx.export(model, (torch.zeros(1, *SHAPE),), folder / "m.onnx", dynamo=False)
    return folder / "m.onnx"


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_measures_as_its_op_in_both_front_ends(name, tmp_path):
    spelled, plain = map(after_a_layer, SPELLINGS[name])
    wanted = dn.capture(plain, SHAPE)
    for network in agreeing(exported(spelled, tmp_path), rows=1), dn.capture(spelled, SHAPE):
        for measure in dn.weighted_path_norm, dn.lipschitz_bound, dn.output_bound:
            assert float(measure(network)) == pytest.approx(float(measure(wanted)), rel=1e-6)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_refused_by_both(name, tmp_path):
    model = after_a_layer(NEAR_MISSES[name])
    with pytest.raises(dn.UnsupportedModelError, match="cannot be measured"):
        dn.capture(model, SHAPE)
    with pytest.raises(dn.UnsupportedModelError, match="cannot be measured"):
        dn.load_onnx(exported(model, tmp_path))


def test_softsign_has_the_mass_that_its_slopes_give():
    t = torch.linspace(-16, 16, 400_001, dtype=torch.float64).sinh()
    turns = (F.softsign(t).diff() / t.diff()).diff().abs()
    mass = 1 + 3 * float(turns.sum() + (turns * t[1:-1].abs()).sum())
    norm = dn.weighted_path_norm(lifted(F.softsign), (1,))
    assert float(norm) == pytest.approx(mass, rel=1e-4)
