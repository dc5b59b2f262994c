"""Hand-written gradients that refuse to be differentiated again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dagnorm._common.errors import DagnormError


def first_order(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """Make a second derivative an error. Under torch's ``once_differentiable`` it can be 0."""

    def guarded(ctx: Any, upstream: Tensor) -> Any:
        with torch.no_grad():
            found = backward(ctx, upstream)
        if not torch.is_grad_enabled():
            return found
        return tuple(
            g if g is None else _Last.apply(g, upstream, *ctx.saved_tensors) for g in found
        )

    return guarded


class _Last(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *causes: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise DagnormError(
            "A path penalty, like a graph's module, has no second derivative. Differentiate the "
            "rest of the loss twice, and add this gradient on its own."
        )
