"""The scale and shift of frozen batch norm, computed for all of a model's layers at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dagnorm.network.constants import Constant, Values, evaluate
from dagnorm.network.devices import beside, in_float64
from dagnorm.network.position_classes import Shape


def scale_of(weight: Tensor | None, variance: Tensor, epsilon: float, shape: Shape) -> Tensor:
    variance = in_float64(variance) + epsilon
    # The quotient is NaN for an infinite variance, which would otherwise pass as weight 0.
    scale = variance.sqrt() / variance
    return (scale if weight is None else scale * beside(weight, scale)).view(shape)


def shift_of(bias: Tensor | None, mean: Tensor, scale: Tensor) -> Tensor:
    start = scale.new_zeros(()) if bias is None else beside(bias, scale)
    return torch.addcmul(start, scale.view(-1), beside(mean, scale), value=-1).view(scale.shape)


def evaluate_together(
    program: Sequence[Constant], read: Callable[[Constant, Tensor], Tensor] | None = None
) -> Values:
    """Do what `evaluate` does, with the dozen small calls of a batch norm made once for all."""
    rest = [c for c in program if c.function is not scale_of and c.function is not shift_of]
    shifts = [c for c in program if c.function is shift_of]
    paired = len(rest) + 2 * len(shifts) == len(program)
    if not paired or any(s.function in (scale_of, shift_of) for c in rest for s in c.inputs):
        return evaluate(program, read)
    values, groups = evaluate(rest, read), defaultdict(list)
    for shift in shifts:
        bias, mean, scale = shift.args
        weight, variance, epsilon, _ = scale.args
        parts = [values.get(part) for part in (weight, variance, bias, mean)]
        groups[epsilon, weight is None, bias is None, values[mean].device].append((shift, parts))
    for (epsilon, *_), members in groups.items():
        columns: Any = zip(*(parts for _, parts in members), strict=True)
        joined: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in columns]
        weight, variance, bias, mean = joined
        scales = scale_of(weight, variance, epsilon, (-1,))
        sizes = [shift.shape[0] for shift, _ in members]
        pieces = (
            scales.split_with_sizes(sizes),
            shift_of(bias, mean, scales).split_with_sizes(sizes),
        )
        for (shift, _), scale, own in zip(members, *pieces, strict=True):
            values[shift.args[2]], values[shift] = scale.view(shift.shape), own.view(shift.shape)
    return values
