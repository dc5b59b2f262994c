"""The weights that may be masked, laid end to end."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.utils import prune as masking

from dagnorm.arrays import Floats, Mask
from dagnorm.magnitude import Magnitude

Spared = str | nn.Module | nn.Parameter
Ends = tuple[Floats, Floats]


class Prunable(ABC):
    """A mask has one entry for each weight, true where the weight is kept."""

    sizes: dict[str, int]

    @abstractmethod
    def unmasked(self) -> Mask: ...

    @abstractmethod
    def outputs(self) -> list[Floats]:
        """Return the outputs at some random `corners` of the range."""

    @abstractmethod
    def scores(self, kept: Mask) -> Floats:
        """Return numbers that order the weights by the mass through them, under a mask."""

    @abstractmethod
    def layer_scores(self, kept: Mask) -> Floats:
        """Return the `allocation.layer_scores` of all layers, under a mask."""

    @abstractmethod
    def change(self, kept: Mask) -> Magnitude:
        """Return the mass that a mask takes away."""

    @abstractmethod
    def apply(self, kept: Mask) -> None: ...

    def parts(self, entries: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return a view of each tensor's entries."""
        ends = np.cumsum(list(self.sizes.values()))[:-1]
        return dict(zip(self.sizes, np.split(entries, ends), strict=True))


def corners(ranges: list[Ends]) -> list[Floats]:
    rows = max(2, min(64, 2**16 // max(1, sum(low.size for low, _ in ranges))))
    rng = np.random.default_rng(0)
    return [np.where(rng.random((rows, *low.shape)) < 0.5, low, high) for low, high in ranges]


def mask_weight(module: nn.Module, name: str, kept: Mask) -> None:
    weight = getattr(module, name)
    # The masked weight must stay trainable, whatever mode the caller is in.
    with torch.inference_mode(False), torch.enable_grad():
        mask = torch.tensor(kept, device=weight.device).view(weight.shape)
        masking.custom_from_mask(module, name, mask)
    # Its first value would hold a graph, which stops deepcopy. Each forward computes it anew.
    setattr(module, name, getattr(module, name).detach())
