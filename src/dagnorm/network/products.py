"""The matrix product of a sweep, by the faster of PyTorch's two libraries for it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_WORTH_ONEDNN = 2**21  # multiplications


def times_transposed(rows: Tensor, weights: Tensor) -> Tensor:
    """Return ``rows @ weights.mT``. On AMD's processors oneDNN is twice as fast as the BLAS."""
    if (
        rows.dtype is torch.float32
        and rows.is_cpu
        and weights.ndim == 2
        and len(rows) * weights.numel() >= _WORTH_ONEDNN
        and weights.is_contiguous()
        and (linear := _exact_linear())
    ):
        return linear(rows, weights, None, "none", [], "")
    return rows @ weights.mT


@cache
def _exact_linear() -> Any:
    """Return oneDNN's operator, unless it is missing or the environment lets it drop bits."""
    try:
        linear = torch.ops.mkldnn._linear_pointwise.default
        probe = torch.eye(128, dtype=torch.float32, device="cpu")
        weights = probe * (1 + 2**-23)
        return linear if linear(probe, weights, None, "none", [], "").equal(weights) else None
    except (AttributeError, RuntimeError):
        return None
