"""What a norm is made of: its layers, its heaviest paths, each weight's share, and the sizes."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from dagnorm.errors import DagnormError
from dagnorm.measure.results import HeavyPath, LayerMass, Summary
from dagnorm.measure.subject import Subject, is_single, measurable
from dagnorm.network.rule import Rule
from dagnorm.ranges import Range

MAX_PATHS = 10_000


def layer_masses(
    subject: Subject, example: Any = None, *, base: float = 3, x_range: Range = None
) -> list[LayerMass]:
    """Return the mass after each layer, in the order they run, from the inputs on."""
    return list(measurable(subject, example, x_range).layers(Rule("norm", base)))


def heaviest_paths(
    subject: Subject, example: Any = None, *, k: int = 5, base: float = 3, x_range: Range = None
) -> list[HeavyPath]:
    """Return the ``k`` paths that add most to the norm, heaviest first.

    In a convolutional network they are often one path at neighbouring positions, of equal mass.
    """
    if not isinstance(k, Integral) or not 0 <= k <= MAX_PATHS:
        raise DagnormError(f"The number of paths must be from 0 to {MAX_PATHS:,}, not {k!r}.")
    network, rule = measurable(subject, example, x_range), Rule("norm", base)
    if k == 0:
        return []
    norm = network.mass(rule)
    return [HeavyPath(neurons, mass, mass / norm) for neurons, mass in network.heaviest(rule, k)]


def saliency(
    subject: Subject,
    example: Any = None,
    *,
    base: float = 1,
    dtype: torch.dtype = torch.float64,
    x_range: Range = None,
) -> dict[str, Tensor]:
    """Return ``abs(w) · ∂P/∂abs(w) / P`` for each parameter, by name and in its shape.

    That is the share of the norm P whose paths use the weight, so a layer that every path
    crosses once sums to 1, and rescaling a neuron changes nothing. Batch norm's ``weight`` and
    ``bias`` get the shares of its scale and bias edges. A graph has one entry, ``"weight"``, over
    its trainable edges.
    """
    rule, single = Rule("norm", base), is_single(dtype)
    shares = measurable(subject, example, x_range).shares(rule, single=single)
    return {name: share.to(dtype) for name, share in shares.items()}


def summary(subject: Subject, example: Any = None) -> Summary:
    """Count a network's inputs, outputs, depth, nonlinear neurons and parameters."""
    return measurable(subject, example).summary()
