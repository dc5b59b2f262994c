"""The architectures without shortcuts (equations 1 and 2)."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn

from dagnorm.architectures.base import Architecture, check_size, check_sizes


class TwoLayer(Architecture):
    """A network with one hidden layer: ``f(x) = a · relu(W x)`` (equation 1).

    Args:
        d: The number of inputs.
        width: The number of ReLUs.
        bias: Whether both layers have biases. The paper's have none.
        outputs: The number of outputs.
    """

    def __init__(self, d: int, width: int, *, bias: bool = True, outputs: int = 1) -> None:
        super().__init__(d, bias, outputs)
        self.widths = (check_size("width", width),)
        self.W = nn.Linear(self.d, self.widths[0], bias)
        self.a = nn.Linear(self.widths[0], self.outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.a(torch.relu(self.W(x)))


class FullyConnected(Architecture):
    """A multilayer perceptron: ``h_0 = x``, ``h_l = relu(W_l h_{l−1})``, ``f = u · h_L``.

    This is equation 2.

    Args:
        d: The number of inputs.
        widths: The number of ReLUs in each hidden layer.
        bias: Whether every layer has a bias. The paper's have none.
        outputs: The number of outputs.
    """

    def __init__(
        self, d: int, widths: Iterable[int], *, bias: bool = True, outputs: int = 1
    ) -> None:
        super().__init__(d, bias, outputs)
        self.widths = check_sizes("widths", widths)
        self.W = nn.ModuleList(nn.Linear(*pair, bias) for pair in pairwise((self.d, *self.widths)))
        self.u = nn.Linear(self.widths[-1], self.outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        for W in self.W:
            x = torch.relu(W(x))
        return self.u(x)
