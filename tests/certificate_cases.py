"""Rows and small models whose norms and losses can be worked out by hand."""

import numpy as np
import torch
from torch import nn

from dagnorm.architectures import TwoLayer

RNG = np.random.default_rng(0)
N = 20_000
X = RNG.uniform(-1, 1, (N, 3))
Y = (0.5 + 0.4 * np.abs(X[:, 0]) - 0.3 * np.maximum(X[:, 1], 0) + RNG.normal(0, 0.02, N)).clip(0, 1)


def regressor(scale=1.0, shift=0.5):
    """The noise-free Y times ``scale``. Its ReLU paths weigh 1.1 and its bias ``shift``."""
    model = TwoLayer(3, 3).double()
    model.W.weight.data = torch.tensor([[1.0, 0, 0], [-1, 0, 0], [0, 1, 0]]).double()
    model.a.weight.data = scale * torch.tensor([[0.4, 0.4, -0.3]], dtype=torch.float64)
    model.W.bias.data.zero_()
    model.a.bias.data.fill_(shift)
    return model


def linear(weight, dtype=torch.float64):
    weight = torch.tensor(weight, dtype=dtype)
    model = nn.Linear(*weight.shape[::-1], bias=False, dtype=dtype)
    model.weight.data = weight
    return model


def losses(model, X=X, y=Y):
    return (model(torch.from_numpy(X))[:, 0].detach().numpy().clip(0, 1) - y) ** 2


def values(cert):
    return {name: b.value for name, b in cert.bounds.items() if b.status != "inapplicable"}
