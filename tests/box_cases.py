"""Small models for the tests of Lipschitz bounds, output ranges and radii."""

from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn
from torch.nn import functional as F

# Each maps rows of shape (4, 6) to rows of that shape.
STEPS = [
    *(F.gelu, F.silu, F.elu, F.mish, F.hardswish, F.softplus, torch.tanh, torch.sigmoid, torch.abs),
    lambda x: F.leaky_relu(x, -2),
    lambda x: x.clamp(-1, 0.5) * torch.tensor([[3.0], [-0.2], [1], [0]]).to(x),
    lambda x: torch.maximum(x, 2 * x.flip(1)),
    lambda x: x - x.amin(2, keepdim=True),
    lambda x: x + x.mean(1, keepdim=True),
    lambda x: torch.cat([x[:, :, ::2], 2 * x[:, :, :3]], 2),
    lambda x: x.mT.reshape(-1, 4, 6),
    lambda x: F.interpolate(x[:, :, :3], scale_factor=2, mode="linear"),
    lambda x: F.max_pool1d(F.pad(x, (1, 1), mode="reflect"), 3, 1),
    *(F.relu, F.relu6, F.hardsigmoid, F.logsigmoid, F.softsign, F.softshrink, F.selu),
    lambda x: F.max_pool1d(F.pad(x - 9, (1, 1), value=-torch.inf), 3, 1),
    lambda x: x.clamp(torch.linspace(-1, 0, 6).to(x), torch.tensor([[0.5], [1], [2], [-3]]).to(x)),
    lambda x: x[:, :1].expand(-1, 4, -1) * 1,
]


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).double()


def exact_minimum(model, low, high, A, b):
    """Solve for the least of ``max(A y − b)`` on an `mlp`, with a binary variable for each ReLU."""
    layers = [(m.weight.detach().numpy(), m.bias.detach().numpy()) for m in model[::2]]
    count = len(low) + 2 * sum(len(bias) for _, bias in layers[:-1]) + 1
    unit, used, rules, big = np.eye(count), len(low), [], 20
    ends, binary, x = np.array([np.zeros(count), np.full(count, big)]), np.zeros(count), unit[:used]
    ends[:, :used], ends[0, -1] = (low, high), -big
    for weight, bias in layers[:-1]:
        z, (x, on) = weight @ x, unit[used : used + 2 * len(bias)].reshape(2, len(bias), -1)
        rules += [LinearConstraint(x - z, lb=bias), LinearConstraint(x - big * on, ub=0)]
        rules.append(LinearConstraint(x - z + big * on, ub=bias + big))
        binary, used = binary + on.sum(0), used + 2 * len(bias)
    ends[1, binary > 0] = 1
    weight, bias = layers[-1]
    rules.append(LinearConstraint(A @ weight @ x - unit[-1], ub=b - np.dot(A, bias)))
    exact = {"mip_rel_gap": 0}
    return milp(
        unit[-1], constraints=rules, integrality=binary, bounds=Bounds(*ends), options=exact
    ).fun
