"""Where float64 work is done: on the model's device, or on the CPU if that has no float64."""

from functools import cache

import torch
from torch import Tensor

CPU = torch.device("cpu")


@cache
def float64_device(device: torch.device) -> torch.device:
    """Return the device itself, or the CPU in place of one such as Apple's MPS."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return CPU
    return device


def in_float64(value: Tensor | float) -> Tensor:
    """Return a tensor or a number in float64, on a device that has it. Gradients pass."""
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64)
    return (value if value.is_cpu else value.to(float64_device(value.device))).double()


def on_device_of(tensor: Tensor, other: Tensor) -> Tensor:
    """Return a tensor on the device of another. It is quick where both are on the CPU."""
    return tensor if tensor.is_cpu and other.is_cpu else tensor.to(other.device)
