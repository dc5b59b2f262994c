"""The scale and shift of a frozen batch norm, which computes ``scale · x + shift``."""

import torch
from torch import Tensor

from dagnorm.network.devices import in_float64, on_device_of
from dagnorm.network.position_classes import Shape


def scale_of(weight: Tensor | None, variance: Tensor, epsilon: float, shape: Shape) -> Tensor:
    """Return ``weight / √(variance + epsilon)`` in float64, in a shape that broadcasts over x."""
    variance = in_float64(variance) + epsilon
    # The quotient is NaN for an infinite variance, which would otherwise pass as weight 0.
    scale = variance.sqrt() / variance
    return (scale if weight is None else scale * on_device_of(weight, scale)).view(shape)


def shift_of(bias: Tensor | None, mean: Tensor, scale: Tensor) -> Tensor:
    """Return ``bias − scale · mean``, in the shape of ``scale``."""
    start = scale.new_zeros(()) if bias is None else on_device_of(bias, scale)
    return torch.addcmul(start, scale.view(-1), on_device_of(mean, scale), value=-1).view(
        scale.shape
    )
