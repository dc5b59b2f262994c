"""The proximal steps: what the penalty does to the weights after each step down the gradient.

A step takes the weights, the distance that each may move towards zero, and the sign that each must
have (0 for any). It uses only arithmetic and ``clip``, so the same function runs on NumPy arrays,
on torch tensors and inside the compiled trainer.
"""

from collections.abc import Callable

from numba.extending import register_jitable

from dagnorm.tabular.training.weights import Array

ProximalStep = Callable[[Array, Array, Array], Array]


@register_jitable
def soft_threshold(weights: Array, distance: Array, signs: Array) -> Array:
    """Move each weight towards zero, and stop there."""
    return weights - weights.clip(0 - distance, distance)


@register_jitable
def signed_soft_threshold(weights: Array, distance: Array, signs: Array) -> Array:
    """Do the same, and then set to zero each weight that has the wrong sign."""
    weights = soft_threshold(weights, distance, signs)
    return weights - signs * (weights * signs).clip(-1e30, 0)
