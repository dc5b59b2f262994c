"""The default ranking of `prune`, which scores each weight against the rest of its layer.

A weight's share of the path norm does not change when a neuron is rescaled, but it is a poor
score. It multiplies the weight by the mass at its tail and the gain at its head. Those differ by
orders of magnitude within a deep layer, so that ranking by the share removes whole neurons.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.arrays import Floats

NeuronSums = Callable[[Floats], Floats]
"""From a number for each weight of a layer, the sum over all weights of the same neuron."""

_POWER = 1 / 3  # at 1 the shares stay as they are, and at 0 a useless neuron counts like any other
_PASSES = 3  # of Sinkhorn's iteration
_DEAD = 1e-12  # a neuron with less than this part of the largest share is left out of the median
_NEGLIGIBLE = 0.1  # a neuron with less than this part of a typical share keeps its low scores
_VARIANCE_POWER = 0.4
_VARIANCE_RATIOS = 0.2, 20  # an input's effect over the median one is clipped to this range
_ENOUGH_VALUES = 32  # to estimate a variance
_MOST_CHANGE = 2  # the factor by which `cancel_mean_shifts` may move a score
_TINY = 1e-290  # the least divisor


def balance_neurons(
    shares: Floats, sides: Sequence[NeuronSums], *, batch_norm: bool = False
) -> Floats:
    """Turn one layer's shares of the squared ℓ2 norm into the squared weights of balanced neurons.

    ``sides`` sums over the weights that leave one neuron, and over those that enter one. Sinkhorn's
    iteration scales each neuron's weights until they sum to a power of its share. Around batch
    norm terms cancel, and a share says little. There all neurons get the same, unless negligible.
    """
    shares = shares / (shares.max(initial=0) or 1)
    goals = []
    for sum_by_neuron in sides:
        sums = sum_by_neuron(shares)
        usual = np.median(sums[sums > _DEAD]) if sums.any() else 1
        goals.append(sums / (sums + _NEGLIGIBLE * usual) if batch_norm else sums**_POWER)
    for _ in range(_PASSES):
        for sum_by_neuron, goal in zip(sides, goals, strict=True):
            shares *= goal / np.maximum(sum_by_neuron(shares), _TINY)
    return shares


def weight_by_variance(scores: Tensor, effects: Tensor, count: int) -> Tensor:
    """Raise the scores of the inputs that cause most of the outputs' variance.

    Both tensors are (outputs, inputs, taps). ``effects`` holds each weight's square times the
    variance of its input, which was estimated from ``count`` values.
    """
    if count < _ENOUGH_VALUES:
        return scores
    rows = scores.sum((1, 2), keepdim=True) / effects.sum((1, 2), keepdim=True).clamp(_TINY)
    inputs = (effects * rows).sum((0, 2), keepdim=True)
    return (
        scores * (inputs / inputs.median().clamp(_TINY)).clamp(*_VARIANCE_RATIOS) ** _VARIANCE_POWER
    )


def cancel_mean_shifts(scores: Tensor, shifts: Tensor) -> Tensor:
    """Reorder each row's scores, so that the weights that go first leave its mean as it was.

    ``shifts`` holds each weight times the mean of its input. A shift of a neuron's mean does more
    harm than noise of the same size, since no pooling averages it away. So the weights that raise
    the mean and those that lower it take turns, each kind in the order of its scores.
    """
    ranked, order = scores.sort(dim=1, stable=True)
    shifts = shifts.gather(1, order)
    raised, lowered = shifts.clamp(min=0).cumsum(1), (-shifts).clamp(min=0).cumsum(1)
    midpoints = torch.where(shifts > 0, raised, lowered) - shifts.abs() / 2
    reassigned = torch.empty_like(ranked).scatter_(1, midpoints.argsort(dim=1, stable=True), ranked)
    reassigned = reassigned.clamp(ranked / _MOST_CHANGE, ranked * _MOST_CHANGE)
    return torch.empty_like(ranked).scatter_(1, order, torch.where(shifts == 0, ranked, reassigned))


def lamp(scores: Floats) -> Floats:
    """Return LAMP scores (layer-adaptive magnitude pruning), in place.

    Each score is divided by the sum of those that are at least as large, so the best gets 1.
    """
    order = np.argsort(scores)[::-1]
    ranked = scores[order]
    scores[order] = ranked / np.maximum(ranked.cumsum(), _TINY)
    return scores
