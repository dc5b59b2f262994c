"""The weights that may be pruned, of a model or a graph: scoring them, and masking them."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import prune as masking
from torch.nn.utils.prune import BasePruningMethod

from dagnorm._common.arrays import Floats, Mask, on_host
from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm._common.magnitude import Magnitude
from dagnorm._common.wording import argument
from dagnorm.frontends.torch.snapshot import Snapshot
from dagnorm.graph import PARAM, symbol
from dagnorm.graph.edges import Positions
from dagnorm.measure.networks import MeasurableNetwork, input_masses
from dagnorm.measure.results import Ends
from dagnorm.measure.subject import MAX_LAYERS, Measurable, MeasurableGraph
from dagnorm.network.constants import Constant
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag
from dagnorm.network.final import softmax_slope
from dagnorm.network.ops import Convolution, Linear
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.pruning import allocation, noise
from dagnorm.pruning.maskable import Excluded, Maskable, find_maskable

_LEAST_CORNERS, _MOST_CORNERS = 2, 64
_CORNER_ENTRIES = 2**16  # within those limits, the size of the batch of corners


class Prunable(ABC):
    """The weights laid end to end. A mask has one entry for each, true where it is kept."""

    sizes: dict[str, int]

    @abstractmethod
    def nonzero(self) -> Mask:
        """Return which weights are left: neither masked nor 0 already."""

    @abstractmethod
    def outputs(self) -> list[Floats]:
        """Return the outputs at some random corners of the range."""

    @abstractmethod
    def scores(self, kept: Mask) -> Floats:
        """Return numbers that order the weights by the mass through them, under a mask."""

    @abstractmethod
    def layer_scores(self, kept: Mask) -> Floats:
        """Return the default ranking's scores, from 0 to 1 in each layer, under a mask."""

    @abstractmethod
    def change(self, kept: Mask) -> Magnitude:
        """Return the mass that a mask takes away."""

    @abstractmethod
    def apply(self, kept: Mask) -> None:
        """Set the other weights to zero, in the model or the graph itself."""

    def parts(self, entries: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return a view of each tensor's entries."""
        ends = np.cumsum(list(self.sizes.values()))[:-1]
        return dict(zip(self.sizes, np.split(entries, ends), strict=True))


def random_corners(ranges: list[Ends]) -> list[Floats]:
    """Return for each input a batch in which every entry is at one end of its range."""
    row_size = max(1, sum(low.size for low, _ in ranges))
    rows = max(_LEAST_CORNERS, min(_MOST_CORNERS, _CORNER_ENTRIES // row_size))
    rng = np.random.default_rng(0)
    return [np.where(rng.random((rows, *low.shape)) < 0.5, low, high) for low, high in ranges]


def mask_weight(module: nn.Module, name: str, kept: Mask) -> None:
    """Put a ``torch.nn.utils.prune`` mask on a module's parameter."""
    weight = getattr(module, name)
    # The masked weight must stay trainable, whatever mode the caller is in.
    with torch.inference_mode(False), torch.enable_grad():
        mask = torch.tensor(kept, device=weight.device).view(weight.shape)
        masking.custom_from_mask(module, name, mask)
    # Its first value would hold a graph, which stops deepcopy. Each forward computes it anew.
    setattr(module, name, getattr(module, name).detach())


def prunable(measured: Measurable, exclude: Sequence[Excluded]) -> Prunable:
    """Return the weights of a model or a graph that may be pruned."""
    if not isinstance(measured, MeasurableGraph):
        return ModelWeights(measured, exclude)
    if exclude:
        raise DagnormError(
            f"A graph has no named layers for {argument('exclude')}. Make the edges that must "
            "stay fixed ones."
        )
    return GraphWeights(measured)


class ModelWeights(Prunable):
    """The weights of a model's linear layers and convolutions."""

    def __init__(self, measured: MeasurableNetwork, exclude: Sequence[Excluded]) -> None:
        network = measured.network
        if network.model is None:
            raise DagnormError("An ONNX file has no modules to mask. Prune the PyTorch model.")
        self.network, self.model, self.ranges = network, network.model, measured.ranges
        self.dag, self.inputs = current_dag(network), measured.inputs
        self.likely_ranges = noise.likely_ranges(measured)
        self.query = MassQuery(self.dag, Rule("output"), inputs=self.inputs)
        self.weights = find_maskable(self.dag, network.model, exclude)
        self.sizes = {name: math.prod(w.shape) for name, w in self.weights.items()}

    def nonzero(self) -> Mask:
        values = (self.query.values[weight.uses[0].origin] for weight in self.weights.values())
        return np.concatenate([(value != 0).flatten().cpu().numpy() for value in values])

    def outputs(self) -> list[Floats]:
        with torch.no_grad():
            found = self.network(*(torch.tensor(x).float() for x in random_corners(self.ranges)))
        return list(map(on_host, found if isinstance(found, tuple) else [found]))

    def scores(self, kept: Mask) -> Floats:
        return self._shares(kept, Rule("output"), self.inputs)

    def _shares(self, kept: Mask, rule: Rule, inputs: list[Floats] | None) -> Floats:
        """Return each weight's share of the mass that is left under a mask."""
        full = self.query.values
        left = {use: full[use] * mask for use, mask in self._masks(kept).items()}
        query = MassQuery(self.dag, rule, inputs=inputs, values=full | left)
        scores = np.zeros(len(kept))
        part_of = {use: part for weight, part in self._by_weight(scores) for use in weight.uses}
        for use, share in query.weight_shares(part_of):
            part_of[use] += use.pull_back(share).flatten().cpu().numpy()
        return scores

    def _by_weight(self, entries: NDArray[Any]) -> Iterator[tuple[Maskable, NDArray[Any]]]:
        """Pair each weight tensor with a view of its entries."""
        return zip(self.weights.values(), self.parts(entries).values(), strict=True)

    def layer_scores(self, kept: Mask) -> Floats:
        """A layer is one parameter, whose first two axes count the neurons at its two ends."""
        inputs = input_masses(self.dag, self.likely_ranges)
        scores = self._shares(kept, Rule("output", q=2), inputs)
        sides = [partial(np.sum, axis=(axis, 2), keepdims=True) for axis in (0, 1)]
        batch_norm = noise.has_batch_norm(self.dag)
        for weight, part in self._by_weight(scores):
            if not len(part):
                continue
            rows, columns, *_ = *weight.shape, 1, 1  # a vector or a number counts as a matrix
            shares = part.reshape(rows, columns, -1)
            shares = allocation.balance_neurons(shares, sides, batch_norm=batch_norm)
            layer = torch.from_numpy(shares).view(weight.shape)
            if batch_norm:
                layer = self._adjust_by_noise(layer, weight.uses)
            part[:] = allocation.lamp(layer.flatten().numpy())
        return scores

    @cached_property
    def _moments(self) -> dict[Constant, tuple[Linear | Convolution, noise.Moments]]:
        found = noise.input_moments(self.dag, self.query.values, self.likely_ranges)
        layers = (op for op in found if isinstance(op, Linear | Convolution))
        return {op.weight: (op, found[op]) for op in layers}

    def _adjust_by_noise(self, scores: Tensor, uses: list[Constant]) -> Tensor:
        """Adjust the scores of a parameter that one layer reads whole, by what that layer reads."""
        use, *others = uses
        if others or math.prod(use.shape) != scores.numel() or use not in self._moments:
            return scores
        op, (mean, variance, count) = self._moments[use]
        shape = *use.shape[:2], -1
        weight = self.query.values[use].detach().cpu().double().reshape(shape)
        effects = weight.square() * noise.by_weight(op, variance)[..., None]
        scores = allocation.weight_by_variance(
            use.push_forward(scores).reshape(shape), effects, count
        )
        shifts = weight * noise.by_weight(op, mean)[..., None]
        scores = allocation.cancel_mean_shifts(scores.flatten(1), shifts.flatten(1))
        return use.pull_back(scores.view(use.shape))

    def change(self, kept: Mask) -> Magnitude:
        return self.query.lost(self._masks(kept)) * softmax_slope(self.dag, 1)

    def apply(self, kept: Mask) -> None:
        restore = Snapshot(self.model).restore
        try:
            for weight, part in self._by_weight(kept):
                for module, name in weight.owners:
                    mask_weight(module, name, part)
            if self.dag.opened and (bypassed := self._bypassed_weights()):
                # Attention often reads a projection's weight without calling the projection.
                # Let the module above it, two names up from the weight, apply the mask.
                for parent in {".".join(name.split(".")[:-2]) for name in bypassed}:
                    self.model.get_submodule(parent).register_forward_pre_hook(_refresh_children)
            if bypassed := self._bypassed_weights():
                raise UnsupportedModelError(
                    f"Cannot mask {', '.join(bypassed)}: the model reads it without calling the "
                    "module that owns it, so it would bypass the mask. Call that module in "
                    f"forward, or name it in {argument('exclude')}."
                )
        except BaseException:
            restore()
            raise

    def _bypassed_weights(self) -> list[str]:
        """Name the weights that a linear op does not compute from the parameter and its mask."""
        before, after = _linear_weights(self.dag), _linear_weights(current_dag(self.network))
        pairs = zip(before, after, strict=True)
        stale = {old for old, new in pairs if not new.trainable or new.origin.name}
        return [name for name, weight in self.weights.items() if stale.intersection(weight.uses)]

    def _masks(self, kept: Mask) -> dict[Constant, Tensor]:
        """Return each weight's mask as each op sees it: transposed, sliced or reshaped."""
        masks = {}
        for weight, part in self._by_weight(kept):
            for use in weight.uses:
                mask = torch.from_numpy(part).view(weight.shape)
                masks[use] = use.push_forward(mask.to(self.query.values[use.origin]))
        return masks


def _refresh_children(module: nn.Module, args: tuple[object, ...]) -> None:
    """Multiply the children's weights by their masks, as a call of each child would."""
    for child in module.children():
        for hook in child._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                hook(child, args)


def _linear_weights(dag: Dag) -> list[Constant]:
    return [node.op.weight for node in dag.nodes if isinstance(node.op, Linear | Convolution)]


class GraphWeights(Prunable):
    """The weights of a graph's trainable edges."""

    def __init__(self, measured: MeasurableGraph) -> None:
        self.measured, self.arrays, self.trainable = (
            measured,
            measured.arrays,
            measured.network.trainable,
        )
        self.theta = self.arrays.edges.weight[self.trainable]
        self.sizes = {"weight": len(self.theta)}

    def nonzero(self) -> Mask:
        return self.theta != 0

    def outputs(self) -> list[Floats]:
        with np.errstate(all="ignore"):
            return [self.measured.network(*random_corners(self.measured.ranges))]

    def scores(self, kept: Mask, q: float = 1) -> Floats:
        left = self.arrays.with_weights(self.theta * kept)
        return symbol.edge_masses(left, base=1, q=q, inputs=self.measured.inputs)[
            self.trainable
        ].log10

    def layer_scores(self, kept: Mask) -> Floats:
        """A layer is the edges whose heads lie equally many trainable edges deep."""
        csr, edges = self.arrays.forward, self.arrays.edges
        scores = self.scores(kept, q=2)  # as log10
        tails, heads = edges.source[self.trainable], edges.target[self.trainable]
        lengths = (csr.kind == PARAM).astype(float)
        depths = csr.longest(np.zeros(len(csr.row)), lengths)[csr.row[heads]]
        layers = (depths - 1) // np.ceil(depths.max() / MAX_LAYERS)
        order = np.argsort(layers, kind="stable")
        for layer in np.split(order, np.flatnonzero(np.diff(layers[order])) + 1):
            largest = scores[layer].max(initial=-sys.float_info.max)  # finite even if all are 0
            shares = 10 ** (scores[layer] - largest)
            sides = [_sum_by_node(tails[layer]), _sum_by_node(heads[layer])]
            scores[layer] = allocation.lamp(allocation.balance_neurons(shares, sides))
        return scores

    def change(self, kept: Mask) -> Magnitude:
        left = self.arrays.with_weights(self.theta * kept)
        masses = symbol.edge_masses(self.arrays, base=1, inputs=self.measured.inputs, pruned=left)
        return masses[self.trainable][~kept].sum()

    def apply(self, kept: Mask) -> None:
        if self.measured.module is None:
            self.measured.network.set_weights(np.where(kept, self.theta, 0))
        else:
            mask_weight(self.measured.module, "weight", kept)


def _sum_by_node(nodes: Positions) -> allocation.NeuronSums:
    group = np.unique(nodes, return_inverse=True)[1]
    return lambda entries: np.bincount(group, entries).astype(float)[group]
