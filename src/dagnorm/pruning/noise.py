"""What each linear layer reads when a network is fed noise, which stands in for data."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dagnorm.frontends.torch.capturing import signature_of
from dagnorm.measure.networks import MeasurableNetwork
from dagnorm.measure.results import Ends
from dagnorm.network.batch_norms import shift_of
from dagnorm.network.constants import Constant, Values, without_autocast
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Affine, Convolution, Input, Linear, Node, Op

_LEAST_ROWS, _MOST_ROWS = 4, 256  # in the batch of noise
_ENTRIES = 2**21  # within those limits, the size of the batch's largest tensor
_ROUNDING = 1e-12  # a channel with less spread than this, relative to its mean, is constant
_ENOUGH_ROWS = 16  # in an example, to give each entry a range of its own


class Moments(NamedTuple):
    """The mean and the variance of each channel that a layer reads."""

    mean: Tensor
    variance: Tensor
    samples: int  # the number of values behind each


def likely_ranges(subject: MeasurableNetwork) -> list[Ends]:
    """Return where each real input probably lies. This serves for ranking, and proves nothing.

    A declared range is taken as it is. Otherwise the example's range is used, and if the example
    has few rows, all entries of an input share one. A shape, or a placeholder such as a tensor of
    zeros, stands for [−1, 1].
    """
    if subject.x_range is not None or subject.network.model is None:
        return subject.ranges
    signature = signature_of(subject.network)
    ranges = []
    inputs = zip(signature.shapes, signature.examples, signature.extents, strict=True)
    for shape, example, extent in inputs:
        if example is not None and not example.is_floating_point():
            continue  # no path starts at token ids or a mask
        low, high = np.full(shape, -1.0), np.full(shape, 1.0)
        if extent is not None and extent.isfinite().all() and extent.min() < extent.max():
            least, greatest = extent.double().numpy()
            if signature.rows < _ENOUGH_ROWS or np.array_equal(least, greatest):
                least, greatest = least.min(), greatest.max()
            low[...], high[...] = least, greatest
        ranges.append((low, high))
    return ranges


def has_batch_norm(dag: Dag) -> bool:
    """Whether moments on noise can be trusted. Only batch norm makes them like those on data."""
    return any(constant.function is shift_of for constant in dag.program)


def input_moments(dag: Dag, values: Values, ranges: Sequence[Ends]) -> dict[Op, Moments]:
    """Return the moments of what each linear layer reads, where they are finite.

    The inputs are uniform over their ranges, and the results of cuts are standard normal. Each
    batch norm standardises the noise as it would real data, so the moments after it are close to
    those seen in training. The noise is the same at every call.
    """
    rows = max(_LEAST_ROWS, min(_MOST_ROWS, _ENTRIES // max(node.size for node in dag.nodes)))
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for node, (low, high) in zip(dag.model_inputs, ranges, strict=True):
        uniform = torch.rand(rows, *node.shape, generator=generator, dtype=torch.float64)
        inputs.append(torch.tensor(low) + torch.tensor(high - low) * uniform)
    for cut in dag.inputs[len(dag.model_inputs) :]:
        inputs.append(torch.randn(rows, *cut.shape, generator=generator, dtype=torch.float64))
    found = {}
    for node, x in layer_inputs(dag, values, inputs, standardise=True):
        channels = by_channel(node, x)
        variance, mean = torch.var_mean(channels, 1, correction=0)
        if variance.isfinite().all():
            found[node.op] = Moments(mean, variance, channels.shape[1])
    return found


def layer_inputs(
    dag: Dag, values: Values, inputs: Sequence[Tensor], *, standardise: bool = False
) -> Iterator[tuple[Node, Tensor]]:
    """Evaluate rows on the CPU, and yield each linear layer with what it reads."""
    values = {c: v.cpu() if isinstance(v, Tensor) else v for c, v in values.items()}
    known = dict(zip(dag.inputs, inputs, strict=True))
    last_use = {source: node for node in dag.nodes for source in node.inputs}
    for node in dag.nodes:
        if isinstance(node.op, Input):
            continue
        operands = [known[source] for source in node.inputs]
        if isinstance(node.op, Linear | Convolution):
            yield node, operands[0]
        with torch.no_grad(), without_autocast():
            if standardise:
                operands = _as_in_training(node, operands, values)
            known[node] = node.op.compute(node, operands, values)
        for source in node.inputs:
            if last_use[source] is node:
                known.pop(source, None)


def by_channel(node: Node, x: Tensor) -> Tensor:
    """Reshape rows that a layer reads to (channels, all values of that channel)."""
    channels = x.movedim(-1 if isinstance(node.op, Linear) else 2, 0)
    return channels.reshape(len(channels), -1)


def by_weight(op: Linear | Convolution, entries: Tensor) -> Tensor:
    """Give each (output, input) pair of a layer's weight the entry of the channel that it reads."""
    groups = op.groups if isinstance(op, Convolution) else 1
    return entries.view(groups, -1).repeat_interleave(op.weight.shape[0] // groups, 0)


def _as_in_training(node: Node, operands: list[Tensor], values: Values) -> list[Tensor]:
    """Give the input of a batch norm the mean and variance that the batch norm has recorded."""
    shift = node.op.shift if isinstance(node.op, Affine) else None
    if not isinstance(shift, Constant) or shift.function is not shift_of:
        return operands
    _, running_mean, scale = shift.args
    _, running_variance, *_ = scale.args
    mean = values[running_mean].double().view(shift.shape)
    variance = values[running_variance].double().view(shift.shape)
    (x,) = operands
    spread, centre = torch.std_mean(x, [0, 1, *range(3, x.ndim)], correction=0, keepdim=True)
    varies = spread > _ROUNDING * centre.abs()
    return [torch.where(varies, (x - centre) * (variance.sqrt() / spread) + mean, x)]
