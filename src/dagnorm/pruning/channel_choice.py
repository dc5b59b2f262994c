"""Choosing the channels that `shrink` removes."""

import math
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.arrays import Floats, Mask
from dagnorm.network.constants import Constant, Values
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Convolution, Linear
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.network.windows import Indices
from dagnorm.pruning import noise
from dagnorm.pruning.channels import FIXED, Channels, Layer

_STEPS = 40  # after each, the scores and the savings are brought up to date
_STEPS_PER_SWEEP = 8  # the path masses cost more, and are computed again only this often
_VALUE_COST = 100  # writing and activating one value takes as long as this many multiplications
_BLOCK = 16  # a large model keeps multiples of this many channels, which run fastest
_LARGE = 2**20  # parameters
_SLACK = 0.02  # the share of the parameters by which the last channels may pass the goal
_LEAST_REST = 1e-12  # limits the loss of a layer's only channel to the inverse of this
_TINY = 1e-300  # the least divisor


def pair_shares(
    dag: Dag, values: Values, rule: Rule, inputs: list[Floats] | None = None
) -> dict[Constant, Tensor]:
    """Return for each layer's weight the share of the mass through each (output, input) pair."""
    query = MassQuery(dag, rule, inputs=inputs, values=values, total_only=True)
    weights = {node.op.weight for node in dag.nodes if isinstance(node.op, Linear | Convolution)}
    found: dict[Constant, Tensor] = {}
    for weight, share in query.weight_shares(weights):
        found[weight] = found.get(weight, 0) + share.reshape(*weight.shape[:2], -1).sum(2).cpu()
    return found


def sum_by_input(layer: Layer, pairs: Tensor) -> Floats:
    """Sum a number for each (output, input) pair of a layer over the outputs."""
    return pairs.unflatten(0, (layer.groups, -1)).sum(1).flatten().numpy()


def reading_layers(channels: Channels) -> list[Layer]:
    """Return the layers in which channels end. A depthwise convolution passes them on."""
    return [layer for layer in channels.layers if layer.inputs.any() and not layer.depthwise]


def zero_removed_inputs(channels: Channels, values: Values, kept: Mask) -> Values:
    """Return the constants, with zeros for the weights that read a removed channel."""
    values = dict(values)
    for layer in reading_layers(channels):
        if not kept[layer.inputs].all():
            weight = values[layer.op.weight].detach()
            mask = noise.by_weight(layer.op, torch.from_numpy(kept[layer.inputs]))
            mask = mask.view(*mask.shape, *[1] * (weight.ndim - 2))
            values[layer.op.weight] = weight * mask.to(weight.device)
    return values


def make_valid(channels: Channels, kept: Mask, scores: Floats | None = None) -> Mask:
    """Put the best channels back until each layer has some, and all its groups equally many."""
    order = np.zeros(len(kept)) if scores is None else -scores
    kept = kept.copy()
    kept[FIXED] = True
    while True:  # a channel that returns to one layer may unbalance another
        before = kept.sum()
        for groups in _groups(channels):
            sizes = kept[groups].sum(1)
            for group, lacking in zip(groups, max(1, sizes.max()) - sizes, strict=True):
                if lacking:
                    gone = group[~kept[group]]
                    kept[gone[np.argsort(order[gone], kind="stable")[:lacking]]] = True
        if kept.sum() == before:
            return kept


def _groups(channels: Channels) -> Iterator[Indices]:
    """Yield the channels at each end of each layer, with a row for each of its groups."""
    for layer in channels.layers:
        for ends in layer.inputs, layer.outputs:
            yield ends.reshape(1 if layer.depthwise else layer.groups, -1)


def _worth_of_entries(channels: Channels, sizes: dict[str, int]) -> dict[str, float]:
    """Return what is gained by removing one entry of each parameter: 1, plus the time it takes.

    A weight takes time at each position of its layer. The whole running time is worth half as much
    as all of the parameters.
    """
    times = dict.fromkeys(sizes, 0.0)
    for layer in channels.layers:
        outputs, *fan_in = layer.op.weight.shape
        for name in times.keys() & layer.op.weight.names:
            times[name] += layer.node.size / outputs * (1 + _VALUE_COST / math.prod(fan_in))
    total_time = max(1, sum(times[name] * size for name, size in sizes.items()))
    total_size = sum(sizes.values())
    return {name: 1 + time * total_size / total_time / 2 for name, time in times.items()}


class ChannelRanking:
    """Removes channels in the order of the path mass that is lost for the size and time saved."""

    def __init__(
        self,
        dag: Dag,
        values: Values,
        channels: Channels,
        parameters: set[str],
        inputs: list[Floats],
    ) -> None:
        self.dag, self.values, self.channels, self.inputs = dag, values, channels, inputs
        self.parameters = [name for name in channels.axes if name in parameters]
        sizes = {name: math.prod(channels.shapes[name]) for name in self.parameters}
        self.block = _BLOCK if sum(sizes.values()) > _LARGE else 1
        self.slack = _SLACK * sum(sizes.values())
        # Ties go by relative position in the layer, so that all layers lose the same share.
        self.positions = np.zeros(channels.count)
        for groups in _groups(channels):
            self.positions[groups] = np.linspace(0, 1, groups.shape[1])
        self.worth = _worth_of_entries(channels, sizes)

    def saved(self, kept: Mask) -> int:
        """Return how many parameters go with the channels that are not kept."""
        channels = self.channels
        return sum(
            math.prod(channels.shapes[name]) - math.prod(channels.kept_shape(name, kept))
            for name in self.parameters
        )

    def choose(self, kept: Mask, allowed: Mask, goal: int) -> Mask:
        """Remove more of the ``allowed`` channels, until ``goal`` parameters are saved."""
        start = self.saved(kept)
        if start >= goal:
            return kept
        for step in range(_STEPS):
            if step % _STEPS_PER_SWEEP == 0:
                values = zero_removed_inputs(self.channels, self.values, kept)
                masses = pair_shares(self.dag, values, Rule("output"), self.inputs)
            scores = self._losses(masses, kept) / self._savings(kept).clip(1)
            scores = self._equalise_groups(scores, kept)
            target = start + (goal - start) * (step + 1) / _STEPS
            kept = self._step(kept, allowed, scores, target, goal + self.slack)
        return kept

    def _step(self, kept: Mask, allowed: Mask, scores: Floats, goal: float, limit: float) -> Mask:
        """Save ``goal`` parameters in all, and at most ``limit`` if the channels allow it."""
        order = np.lexsort((self.positions, scores))
        candidates = order[(kept & allowed)[order]]
        ranks, block = order.argsort().astype(float), self.block
        best, count = self._remove_until(kept, candidates, ranks, goal, block)
        while count and self.saved(best) > limit:
            # Too much went. First try without rounding to blocks. If that is still too much, skip
            # the remaining channels of the layer whose channel overshot.
            if block == 1:
                last = candidates[count - 1]
                own = [layer.outputs for layer in self.channels.layers if last in layer.outputs]
                later = candidates[count:]
                later = later[~np.isin(later, np.concatenate(own))]
                candidates = np.concatenate([candidates[: count - 1], later])
            block = 1
            fewer, count = self._remove_until(kept, candidates, ranks, goal, block)
            if self.saved(fewer) < goal:
                break
            best = min(best, fewer, key=self.saved)
        return best

    def _losses(self, masses: dict[Constant, Tensor], kept: Mask) -> Floats:
        """Return each channel's mass over the rest that enters a layer, summed over the layers.

        Each layer counts alike. By raw mass a residual branch would outweigh its shortcut.
        """
        losses = np.zeros(len(kept))
        for layer in reading_layers(self.channels):
            if (pairs := masses.get(layer.op.weight)) is not None:
                mass = np.bincount(layer.inputs, sum_by_input(layer, pairs), len(kept)) * kept
                rest = np.maximum(mass.sum() - mass, mass * _LEAST_REST)
                losses += mass / rest.clip(_TINY)
        return losses

    def _savings(self, kept: Mask) -> Floats:
        """Return the worth of the parameters that would go with each channel."""
        savings = np.zeros(len(kept))
        for name in self.parameters:
            size = self.worth[name] * math.prod(self.channels.kept_shape(name, kept))
            for labels in self.channels.axes[name].values():
                present = labels[kept[labels]]
                savings += np.bincount(present, minlength=len(kept)) * (size / len(present))
        return savings

    def _equalise_groups(self, scores: Floats, kept: Mask) -> Floats:
        """Give the k-th weakest channel of every group one score, so that they go together."""
        for groups in _groups(self.channels):
            if len(groups) > 1:
                left = groups[kept[groups]].reshape(len(groups), -1)
                ranked = np.take_along_axis(left, scores[left].argsort(1, kind="stable"), 1)
                scores[ranked] = scores[ranked].mean(0)
        return scores

    def _remove_until(
        self, kept: Mask, candidates: Indices, scores: Floats, goal: float, block: int
    ) -> tuple[Mask, int]:
        """Remove the fewest leading candidates that save ``goal`` parameters, and count them."""
        convolutions = (c for c in self.channels.layers if isinstance(c.op, Convolution))
        wide = [layer.outputs for layer in convolutions if len(layer.outputs) >= 2 * block]

        def without(count: int) -> Mask:
            fewer = kept.copy()
            fewer[candidates[:count]] = False
            for outputs in wide:  # put back the best of what this step took, to fill the last block
                taken = outputs[kept[outputs] & ~fewer[outputs]]
                lacking = -int(fewer[outputs].sum()) % block
                fewer[taken[np.argsort(-scores[taken], kind="stable")[:lacking]]] = True
            return make_valid(self.channels, fewer, np.where(kept, scores, -np.inf))

        counts = range(len(candidates))
        count = bisect_left(counts, goal, key=lambda count: self.saved(without(count)))
        return without(count), count
