"""Choosing the channels that `shrink` removes."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.arrays import Floats, Mask
from dagnorm.measure import noise
from dagnorm.network.constants import Constant, Values
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Convolution
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.network.windows import Indices
from dagnorm.pruning.channels import FIXED, Channels, Layer

_STEPS = 40  # after each, the scores and the savings are brought up to date
_STEPS_PER_SWEEP = 8
_VALUE_COST = 100  # writing and activating one value takes as long as this many multiplications
_BLOCK, _LARGE = 16, 2**20  # a large model keeps whole blocks of channels, which run fastest
_SLACK = 0.02  # the share of the parameters by which the last channels may pass the goal


def shares(
    dag: Dag, values: Values, rule: Rule, inputs: list[Floats] | None = None
) -> dict[Constant, Tensor]:
    """Return the share of the mass that passes from each input to each output of every layer."""
    query = MassQuery(dag, rule, inputs=inputs, values=values, total_only=True)
    total = query.total(keep=True)
    weights = {node.op.weight for node in dag.nodes if hasattr(node.op, "weight")}
    terms = [term for term in query.factors if term.factor in weights]
    found: dict[Constant, Tensor] = {}
    for term, share in query.weight_gains(terms, 1 / total if total else total, shares=True):
        weight: Any = term.factor
        found[weight] = found.get(weight, 0) + share.reshape(*weight.shape[:2], -1).sum(2).cpu()
    return found


def by_input(layer: Layer, pairs: Tensor) -> Floats:
    """Sum a number for each (output, input) pair of a layer over the outputs."""
    return pairs.unflatten(0, (layer.groups, -1)).sum(1).flatten().numpy()


def readers(channels: Channels) -> list[Layer]:
    """Return the layers in which channels end. A depthwise convolution passes them on."""
    return [layer for layer in channels.layers if layer.inputs.any() and not layer.depthwise]


def cut_off(channels: Channels, values: Values, kept: Mask) -> Values:
    """Return the constants, with zeros for the weights that read a removed channel."""
    values = dict(values)
    for layer in readers(channels):
        if not kept[layer.inputs].all():
            weight = values[layer.op.weight].detach()
            mask = noise.by_weight(layer.op, torch.from_numpy(kept[layer.inputs]))
            mask = mask.view(*mask.shape, *[1] * (weight.ndim - 2))
            values[layer.op.weight] = weight * mask.to(weight.device)
    return values


def valid(channels: Channels, kept: Mask, scores: Floats | None = None) -> Mask:
    """Put the best channels back until each layer has some, and all its groups equally many."""
    kept, order = kept.copy(), np.zeros(len(kept)) if scores is None else -scores
    kept[FIXED], before = True, -1
    while (count := kept.sum()) != before:
        before = count
        for groups in _groups(channels):
            sizes = kept[groups].sum(1)
            for group, lacking in zip(groups, max(1, sizes.max()) - sizes, strict=True):
                if lacking:
                    gone = group[~kept[group]]
                    kept[gone[np.argsort(order[gone], kind="stable")[:lacking]]] = True
    return kept


def _groups(channels: Channels) -> Iterator[np.ndarray]:
    """Yield the channels at each end of each layer, with a row for each of its groups."""
    for layer in channels.layers:
        for ends in layer.inputs, layer.outputs:
            yield ends.reshape(1 if layer.depthwise else layer.groups, -1)


class Ranking:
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
        # A weight is also worth the time that it takes at each position of its layer. All of the
        # time is worth half as much as all of the parameters.
        times = dict.fromkeys(sizes, 0.0)
        for layer in channels.layers:
            outputs, *fan_in = layer.op.weight.shape
            for name in times.keys() & layer.op.weight.names:
                times[name] += layer.node.size / outputs * (1 + _VALUE_COST / math.prod(fan_in))
        total = max(1, sum(times[name] * size for name, size in sizes.items()))
        self.worth = {name: 1 + t * sum(sizes.values()) / total / 2 for name, t in times.items()}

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
        for step in range(_STEPS if start < goal else 0):
            if step % _STEPS_PER_SWEEP == 0:
                values = cut_off(self.channels, self.values, kept)
                masses = shares(self.dag, values, Rule("output"), self.inputs)
            scores = self._losses(masses, kept) / self._savings(kept).clip(1)
            scores = self._alike_in_groups(scores, kept)
            target = start + (goal - start) * (step + 1) / _STEPS
            kept = self._step(kept, allowed, scores, target, goal + self.slack)
        return kept

    def _step(self, kept: Mask, allowed: Mask, scores: Floats, goal: float, limit: float) -> Mask:
        """Save ``goal`` parameters in all, and at most ``limit`` if the channels allow it."""
        order = np.lexsort((self.positions, scores))
        candidates = order[(kept & allowed)[order]]
        ranks, block = order.argsort().astype(float), self.block
        best, count = self._until(kept, candidates, ranks, goal, block)
        while count and self.saved(best) > limit:
            # Give up whole blocks first. Then pass over the layer whose channel was too large.
            if block == 1:
                last = candidates[count - 1]
                own = [layer.outputs for layer in self.channels.layers if last in layer.outputs]
                later = candidates[count:]
                later = later[~np.isin(later, np.concatenate(own))]
                candidates = np.concatenate([candidates[: count - 1], later])
            block = 1
            fewer, count = self._until(kept, candidates, ranks, goal, block)
            if self.saved(fewer) < goal:
                break
            best = min(best, fewer, key=self.saved)
        return best

    def _losses(self, masses: dict[Constant, Tensor], kept: Mask) -> Floats:
        """Return each channel's part of the mass that enters a layer, summed over the layers.

        Each layer counts alike. By raw mass a residual branch would outweigh its shortcut.
        """
        losses = np.zeros(len(kept))
        for layer in readers(self.channels):
            if (pairs := masses.get(layer.op.weight)) is not None:
                own = np.bincount(layer.inputs, by_input(layer, pairs), len(kept)) * kept
                losses += own / np.maximum(own.sum() - own, own * 1e-12).clip(1e-300)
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

    def _alike_in_groups(self, scores: Floats, kept: Mask) -> Floats:
        """Give the k-th weakest channel of every group one score, so that they go together."""
        for groups in _groups(self.channels):
            if len(groups) > 1:
                left = groups[kept[groups]].reshape(len(groups), -1)
                ranked = np.take_along_axis(left, scores[left].argsort(1, kind="stable"), 1)
                scores[ranked] = scores[ranked].mean(0)
        return scores

    def _until(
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
            return valid(self.channels, fewer, np.where(kept, scores, -np.inf))

        counts = range(len(candidates))
        count = bisect_left(counts, goal, key=lambda count: self.saved(without(count)))
        return without(count), count
