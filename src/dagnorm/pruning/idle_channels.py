"""The channels that can go without changing a model's outputs.

A channel is idle if it reaches no output, or if it is a constant that the next bias can take in.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.arrays import Mask
from dagnorm.network.batch_norms import shift_of
from dagnorm.network.constants import Constant, Values, ancestry
from dagnorm.network.dag import Dag, as_real
from dagnorm.network.ops import Affine, Convolution, Node
from dagnorm.network.rule import Rule
from dagnorm.pruning import noise
from dagnorm.pruning.channel_choice import make_valid, pair_shares, reading_layers, sum_by_input
from dagnorm.pruning.channels import Channels, Layer

_ROUNDING_UNITS = 4  # by which the values of a constant channel may differ


class Bias(NamedTuple):
    """A tensor of the model that shifts one layer's outputs and nothing else."""

    name: str
    sign: int  # 1 for the layer's bias, and −1 for the running mean of the batch norm after it


class IdleChannels:
    """What each layer needs of its inputs.

    Args:
        dag: The network, which may be opened.
        values: The constants of that network and of the whole one.
        channels: The channels of the whole network.
        registered: The names of the model's parameters and buffers.
        rows: Sample calls of the model, from which the values of constant channels are read.
    """

    def __init__(
        self,
        dag: Dag,
        values: Values,
        channels: Channels,
        registered: Container[str],
        rows: Sequence[Sequence[Tensor]],
    ) -> None:
        self.channels = channels
        self.biases = _find_biases(dag.whole, channels, registered)
        self.constants: dict[Node, Tensor] = {}
        """For each layer, the value of each input that its bias can take in, and otherwise 0."""
        self._needed: dict[Node, Tensor] = {}  # the (output, input) pairs that need their input

        if any(_meets_only_padding(layer, values) for layer in channels.layers):
            # Such weights count at a larger input, so the masses at this one prove nothing.
            for layer in reading_layers(channels):
                self._needed[layer.node] = kernel_of(layer, values).any(2)
        else:
            self._analyse_layers(dag, values, rows)

    def useful(self, allowed: Mask) -> Mask:
        """Return the channels that must stay for the same outputs, if only ``allowed`` may go."""
        kept = ~allowed
        while True:
            before = kept.sum()
            for layer in reversed(reading_layers(self.channels)):
                needed = self._needed[layer.node] & torch.from_numpy(kept[layer.outputs])[:, None]
                kept[layer.inputs[sum_by_input(layer, needed) > 0]] = True
            if kept.sum() == before:
                kept = make_valid(self.channels, kept)
            if kept.sum() == before:
                return kept

    def _analyse_layers(self, dag: Dag, values: Values, rows: Sequence[Sequence[Tensor]]) -> None:
        carrying = pair_shares(dag, values, Rule("output"))
        varying = pair_shares(dag, values, Rule("lipschitz"))  # without paths from the biases
        by_input = zip(*rows, strict=True)
        batches = [torch.stack([as_real(x).cpu() for x in samples]) for samples in by_input]
        layers = {layer.node: layer for layer in reading_layers(self.channels)}
        for node, x in noise.layer_inputs(dag.whole, values, batches):
            if node not in layers:
                continue
            layer = layers[node]
            weight = layer.op.weight
            if weight not in carrying:  # it lies inside a cut of an opened network
                self._needed[node] = torch.ones(weight.shape[:2], dtype=torch.bool)
                continue
            low, high = noise.by_channel(node, x).double().aminmax(dim=1)
            uniform = high - low <= _ROUNDING_UNITS * torch.finfo(x.dtype).eps * high.abs()
            constant = uniform & torch.from_numpy(sum_by_input(layer, varying[weight]) == 0)
            # With padding, a constant adds less at the borders, which no bias can imitate.
            bias_is_exact = node in self.biases and bool((unpadded_shares(layer) == 1).all())
            foldable = constant & ((high == 0) | bias_is_exact)
            self.constants[node] = torch.where(foldable, high, 0)
            self._needed[node] = (carrying[weight] > 0) & ~noise.by_weight(layer.op, foldable)


def kernel_of(layer: Layer, values: Values) -> Tensor:
    """Return a layer's weight as (outputs, inputs, entries of the kernel)."""
    weight = values[layer.op.weight].detach().cpu().double()
    return weight.reshape(*weight.shape[:2], -1)


def unpadded_shares(layer: Layer) -> Tensor:
    """Return for each entry of a kernel how often it reads the input, and not the padding."""
    axes = layer.op.taps if isinstance(layer.op, Convolution) else ()
    inside = ((windows.table >= 0).mean(0) for windows in axes)
    return torch.from_numpy(reduce(np.multiply.outer, inside, np.ones(1)).ravel())


def _meets_only_padding(layer: Layer, values: Values) -> bool:
    """Whether all the nonzero weights between some two channels read padding alone."""
    inside = unpadded_shares(layer) > 0
    if inside.all():
        return False
    kernel = kernel_of(layer, values)
    return bool((kernel.any(2) & ~kernel[..., inside].any(2)).any())


def _find_biases(dag: Dag, channels: Channels, registered: Container[str]) -> dict[Node, Bias]:
    """Return the `Bias` of each layer that has one."""
    readers = defaultdict(list)
    for node in dag.nodes:
        for source in node.inputs:
            readers[source].append(node)
    uses = Counter(c.name for node in dag.nodes for c in ancestry(node.op.constants))
    found = {}
    for layer in channels.layers:
        if len(readers[layer.node]) != 1 or layer.node in dag.outputs:
            continue
        op = readers[layer.node][0].op
        if not (isinstance(op, Affine) and isinstance(op.shift, Constant)):
            continue
        if op.shift.function is shift_of:
            _, running_mean, _ = op.shift.args
            tensor, sign = running_mean.origin, -1
        elif op.scales == (1,):
            tensor, sign = op.shift.origin, 1
        else:
            continue
        name = str(tensor.name)
        is_vector = len(channels.axes.get(name, {})) < 2
        fits = is_vector and math.prod(tensor.shape) == len(layer.outputs)
        if fits and name in registered and uses[name] == 1:
            found[layer.node] = Bias(name, sign)
    return found
