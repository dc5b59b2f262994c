"""A decorator for hand-written ``backward`` methods that have no second derivative."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dagnorm._common.errors import DagnormError


def first_order(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """Make differentiating ``backward`` raise an error.

    torch's ``once_differentiable`` is not enough: with it, a second derivative can silently be 0.
    """

    def guarded(ctx: Any, upstream: Tensor) -> Any:
        with torch.no_grad():
            gradients = backward(ctx, upstream)
        if not torch.is_grad_enabled():
            return gradients
        return tuple(
            g if g is None else _NoSecondDerivative.apply(g, upstream, *ctx.saved_tensors)
            for g in gradients
        )

    return guarded


class _NoSecondDerivative(torch.autograd.Function):
    """The identity, with a backward pass that raises. ``causes`` tie it into the autograd graph."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *causes: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise DagnormError(
            "A path penalty, like a graph's module, has no second derivative. Differentiate the "
            "rest of the loss twice, and add this gradient on its own."
        )
