"""The weights that may be pruned, of a model or a graph: scoring them, and masking them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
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
from dagnorm.measure.results import Ends
from dagnorm.measure.subject import MAX_LAYERS, Measurable, NeuronLevel
from dagnorm.measure.tensor_level import TensorLevel
from dagnorm.network.constants import Constant
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag
from dagnorm.network.final import softmax_slope
from dagnorm.network.ops import Convolution, Linear, Op
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.pruning import allocation, noise
from dagnorm.pruning.maskable import Spared, maskable


class Prunable(ABC):
    """The weights laid end to end. A mask has one entry for each, true where it is kept."""

    sizes: dict[str, int]

    @abstractmethod
    def nonzero(self) -> Mask:
        """Return which weights are left: neither masked nor 0 already."""

    @abstractmethod
    def outputs(self) -> list[Floats]:
        """Return the outputs at some random `corners` of the range."""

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
    def apply(self, kept: Mask) -> None: ...

    def parts(self, entries: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return a view of each tensor's entries."""
        ends = np.cumsum(list(self.sizes.values()))[:-1]
        return dict(zip(self.sizes, np.split(entries, ends), strict=True))


def corners(ranges: list[Ends]) -> list[Floats]:
    rows = max(2, min(64, 2**16 // max(1, sum(low.size for low, _ in ranges))))
    rng = np.random.default_rng(0)
    return [np.where(rng.random((rows, *low.shape)) < 0.5, low, high) for low, high in ranges]


def mask_weight(module: nn.Module, name: str, kept: Mask) -> None:
    weight = getattr(module, name)
    # The masked weight must stay trainable, whatever mode the caller is in.
    with torch.inference_mode(False), torch.enable_grad():
        mask = torch.tensor(kept, device=weight.device).view(weight.shape)
        masking.custom_from_mask(module, name, mask)
    # Its first value would hold a graph, which stops deepcopy. Each forward computes it anew.
    setattr(module, name, getattr(module, name).detach())


def prunable(level: Measurable, exclude: Sequence[Spared]) -> Prunable:
    if not isinstance(level, NeuronLevel):
        return ModelWeights(level, exclude)
    if exclude:
        raise DagnormError(
            f"A graph has no named layers for {argument('exclude')}. Make the edges that must "
            "stay fixed ones."
        )
    return GraphWeights(level)


class ModelWeights(Prunable):
    def __init__(self, level: TensorLevel, exclude: Sequence[Spared]) -> None:
        network = level.network
        if network.model is None:
            raise DagnormError("An ONNX file has no modules to mask. Prune the PyTorch model.")
        self.network, self.model, self.ranges = network, network.model, level.ranges
        self.dag, self.inputs = current_dag(network), level.inputs
        self.likely_ranges = level.likely_ranges
        self.query = MassQuery(self.dag, Rule("output"), inputs=self.inputs)
        self.weights = maskable(self.dag, network.model, exclude)
        self.sizes = {name: math.prod(w.shape) for name, w in self.weights.items()}

    def nonzero(self) -> Mask:
        values = (self.query.values[weight.uses[0].origin] for weight in self.weights.values())
        return np.concatenate([(value != 0).flatten().cpu().numpy() for value in values])

    def outputs(self) -> list[Floats]:
        with torch.no_grad():
            found = self.network(*(torch.tensor(x).float() for x in corners(self.ranges)))
        return list(map(on_host, found if isinstance(found, tuple) else [found]))

    def scores(self, kept: Mask) -> Floats:
        return self._shares(kept, Rule("output"), self.inputs)

    def _shares(self, kept: Mask, rule: Rule, inputs: list[Floats] | None) -> Floats:
        full = self.query.values
        left = {use: full[use] * mask for use, mask in self._masks(kept).items()}
        query = MassQuery(self.dag, rule, inputs=inputs, values={**full, **left})
        total, scores = query.total(keep=True), np.zeros(len(kept))
        parts = zip(self.weights.values(), self.parts(scores).values(), strict=True)
        part_of = {use: part for weight, part in parts for use in weight.uses}
        terms = [term for term in query.factors if term.factor in part_of]
        for term, share in query.weight_gains(terms, 1 / total if total else total, shares=True):
            use: Any = term.factor
            part_of[use] += use.pull_back(share).flatten().cpu().numpy()
        return scores

    def layer_scores(self, kept: Mask) -> Floats:
        """A layer is one parameter, whose first two axes count the neurons at its two ends."""
        inputs = noise.input_masses(self.dag, self.likely_ranges)
        scores = self._shares(kept, Rule("output", q=2), inputs)
        sides = [partial(np.sum, axis=(axis, 2), keepdims=True) for axis in (0, 1)]
        batch_norm = noise.has_batch_norm(self.dag)
        for weight, part in zip(self.weights.values(), self.parts(scores).values(), strict=True):
            if len(part):
                shares = part.reshape(*(*weight.shape, 1, 1)[:2], -1)
                shares = allocation.balanced(shares, sides, batch_norm=batch_norm)
                own = torch.from_numpy(shares).view(weight.shape)
                own = self._tuned_on_noise(own, weight.uses) if batch_norm else own
                part[:] = allocation.lamp(own.flatten().numpy())
        return scores

    @cached_property
    def _moments(self) -> dict[Constant, tuple[Op, noise.Moments]]:
        found: Any = noise.input_moments(self.dag, self.query.values, self.likely_ranges)
        return {op.weight: (op, moments) for op, moments in found.items()}

    def _tuned_on_noise(self, scores: Tensor, uses: list[Constant]) -> Tensor:
        """Adjust the scores of a parameter that one layer reads whole, by what that layer reads."""
        use, *others = uses
        if others or math.prod(use.shape) != scores.numel() or use not in self._moments:
            return scores
        op, (mean, variance, count) = self._moments[use]
        shape = *use.shape[:2], -1
        weight = self.query.values[use].detach().cpu().double().reshape(shape)
        effects = weight.square() * noise.by_weight(op, variance)[..., None]
        scores = allocation.by_variance(use.push_forward(scores).reshape(shape), effects, count)
        shifts = weight * noise.by_weight(op, mean)[..., None]
        scores = allocation.cancelling(scores.flatten(1), shifts.flatten(1))
        return use.pull_back(scores.view(use.shape))

    def change(self, kept: Mask) -> Magnitude:
        return self.query.lost(self._masks(kept)) * softmax_slope(self.dag, 1)

    def apply(self, kept: Mask) -> None:
        restore = Snapshot(self.model).restore
        try:
            for weight, part in zip(self.weights.values(), self.parts(kept).values(), strict=True):
                for module, name in weight.owners:
                    mask_weight(module, name, part)
            if self.dag.opened and (bypassed := self._bypassed()):
                # Attention often reads a projection's weight without calling the projection.
                for parent in {name.rpartition(".")[0].rpartition(".")[0] for name in bypassed}:
                    self.model.get_submodule(parent).register_forward_pre_hook(_refresh_children)
            if bypassed := self._bypassed():
                raise UnsupportedModelError(
                    f"Cannot mask {', '.join(bypassed)}: the model reads it without calling the "
                    "module that owns it, so it would bypass the mask. Call that module in "
                    f"forward, or name it in {argument('exclude')}."
                )
        except BaseException:
            restore()
            raise

    def _bypassed(self) -> list[str]:
        """Name the weights that a linear op does not compute from the parameter and its mask."""
        pairs = zip(*map(_linear_weights, (self.dag, current_dag(self.network))), strict=True)
        stale = {old for old, new in pairs if not new.trainable or new.origin.name}
        return [name for name, weight in self.weights.items() if stale.intersection(weight.uses)]

    def _masks(self, kept: Mask) -> dict[Constant, Tensor]:
        """Return each weight's mask as each op sees it: transposed, sliced or reshaped."""
        masks = {}
        for weight, part in zip(self.weights.values(), self.parts(kept).values(), strict=True):
            for use in weight.uses:
                mask = torch.from_numpy(part).view(weight.shape)
                masks[use] = use.push_forward(mask.to(self.query.values[use.origin]))
        return masks


def _refresh_children(module: nn.Module, args: Any) -> None:
    """Multiply the children's weights by their masks, as a call of each child would."""
    for child in module.children():
        for hook in child._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                hook(child, args)


def _linear_weights(dag: Dag) -> list[Constant]:
    return [node.op.weight for node in dag.nodes if isinstance(node.op, Linear | Convolution)]


class GraphWeights(Prunable):
    def __init__(self, level: NeuronLevel) -> None:
        self.level, self.arrays, self.trainable = level, level.arrays, level.network.trainable
        self.theta = self.arrays.edges.weight[self.trainable]
        self.sizes = {"weight": len(self.theta)}

    def nonzero(self) -> Mask:
        return self.theta != 0

    def outputs(self) -> list[Floats]:
        with np.errstate(all="ignore"):
            return [self.level.network(*corners(self.level.ranges))]

    def scores(self, kept: Mask, q: float = 1) -> Floats:
        left = self.arrays.with_weights(self.theta * kept)
        return symbol.edge_masses(left, base=1, q=q, inputs=self.level.inputs)[self.trainable].log10

    def layer_scores(self, kept: Mask) -> Floats:
        """A layer is the edges whose heads lie equally many trainable edges deep."""
        csr, edges, scores = self.arrays.forward, self.arrays.edges, self.scores(kept, q=2)
        tails, heads = edges.source[self.trainable], edges.target[self.trainable]
        depths = csr.longest(np.zeros(len(csr.row)), 1.0 * (csr.kind == PARAM))[csr.row[heads]]
        layers = (depths - 1) // np.ceil(depths.max() / MAX_LAYERS)
        order = np.argsort(layers, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(layers[order])) + 1):
            shares = 10 ** (scores[own] - scores[own].max(initial=-1e300))
            sides = [_by_node(tails[own]), _by_node(heads[own])]
            scores[own] = allocation.lamp(allocation.balanced(shares, sides))
        return scores

    def change(self, kept: Mask) -> Magnitude:
        left = self.arrays.with_weights(self.theta * kept)
        masses = symbol.edge_masses(self.arrays, base=1, inputs=self.level.inputs, pruned=left)
        return masses[self.trainable][~kept].sum()

    def apply(self, kept: Mask) -> None:
        if self.level.module is None:
            self.level.network.set_weights(np.where(kept, self.theta, 0))
        else:
            mask_weight(self.level.module, "weight", kept)


def _by_node(nodes: Positions) -> allocation.Totals:
    group = np.unique(nodes, return_inverse=True)[1]
    return lambda entries: np.bincount(group, entries).astype(float)[group]
