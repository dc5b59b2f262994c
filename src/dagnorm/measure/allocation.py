"""Scores that share pruning out between layers, and that rescaling a neuron does not move.

A weight's share of the path norm is such a score already, but a poor one. It multiplies the weight
by the mass at its tail and the gain at its head, which differ by orders of magnitude within a deep
layer, so that ranking by it removes whole neurons. Here most of those two factors is taken out
again. What is left acts like the squared weight in a network whose neurons are balanced.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dagnorm.arrays import Floats

Totals = Callable[[Floats], Floats]
"""From a number for each weight of a layer, the sum over all weights of the same neuron."""

# At 1 the shares stay as they are, and at 0 a useless neuron keeps as many weights as any other.
# Networks with batch norm did best near 0.15, and plain ones near 0.5.
_POWER = 1 / 3
_PASSES = 12


def layer_scores(shares: Floats, sides: Sequence[Totals]) -> Floats:
    """Score one layer from its shares of the squared ℓ2 path norm, flat, from 0 to 1.

    ``sides`` sums over the weights that leave one neuron, and over those that enter one.
    """
    return _lamp(_balanced(shares, sides).ravel())


def _balanced(shares: Floats, sides: Sequence[Totals]) -> Floats:
    """Scale each neuron's weights until they sum to a power of its share (Sinkhorn's iteration)."""
    shares = shares / (shares.max(initial=0) or 1)
    goals = [totals(shares) ** _POWER for totals in sides]
    for totals, goal in list(zip(sides, goals, strict=True)) * _PASSES:
        shares *= goal / np.maximum(totals(shares), 1e-290)
    return shares


def _lamp(scores: Floats) -> Floats:
    """Divide each score by the sum of those that are at least as large, so the best gets 1."""
    order = np.argsort(scores)[::-1]
    ranked = scores[order]
    scores[order] = ranked / np.maximum(ranked.cumsum(), 1e-290)
    return scores
