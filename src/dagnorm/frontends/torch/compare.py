"""Comparing the values of a model with those of its capture."""

import math
from functools import cache

import torch
from torch import Tensor

from dagnorm.network.dag import as_real
from dagnorm.network.ops import Node


def ends(tensor: Tensor) -> tuple[float, float]:
    """Return the least and the greatest value, or NaN."""
    low, high = torch.aminmax(tensor.abs() if tensor.is_complex() else tensor)
    return low.item(), high.item()


def size(tensor: Tensor) -> float:
    low, high = ends(tensor)
    return max(high, -low)


def tiny(tensor: Tensor) -> float:
    return _tiny(tensor.dtype)


def is_telling(tensor: Tensor) -> bool:
    """Whether a tensor is finite and clear of underflow, so that a comparison means something."""
    return 1e3 * tiny(tensor) < size(tensor) < math.inf


def close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    real = as_real(theirs)
    if ours.shape != real.shape:
        return False
    return size(ours.to(real) - real) <= max(tolerance * size(real), tiny(theirs))


def place(node: Node) -> str:
    return f"{node.call} in {node.path or 'its own forward'}"


@cache
def _tiny(dtype: torch.dtype) -> float:
    return torch.finfo(dtype if dtype.is_floating_point else torch.float32).tiny
