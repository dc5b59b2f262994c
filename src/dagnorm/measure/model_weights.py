"""The weights of a model's linear ops: scoring them, and masking them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from dagnorm.arrays import Floats, Mask, on_host
from dagnorm.errors import DagnormError, UnsupportedModelError
from dagnorm.frontends.torch.snapshot import Snapshot
from dagnorm.magnitude import Magnitude
from dagnorm.measure.allocation import layer_scores
from dagnorm.measure.maskable import maskable
from dagnorm.measure.prunable import Ends, Prunable, Spared, corners, mask_weight
from dagnorm.network import Network
from dagnorm.network.constants import Constant
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Convolution, Linear
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.wording import argument


class ModelWeights(Prunable):
    def __init__(
        self,
        network: Network,
        inputs: list[Floats] | None,
        ranges: list[Ends],
        exclude: Sequence[Spared],
    ) -> None:
        if network.model is None:
            raise DagnormError("An ONNX file has no modules to mask. Prune the PyTorch model.")
        self.network, self.model, self.ranges = network, network.model, ranges
        self.dag, self.inputs = current_dag(network), inputs
        self.query = MassQuery(self.dag, Rule("output"), inputs=self.inputs)
        self.weights = maskable(self.dag, network.model, exclude)
        self.sizes = {name: math.prod(w.shape) for name, w in self.weights.items()}

    def unmasked(self) -> Mask:
        parts = []
        for name, weight in self.weights.items():
            masks = [getattr(module, f"{own}_mask", None) for module, own in weight.owners]
            if any(mask is None for mask in masks):
                parts.append(np.ones(self.sizes[name], bool))
            else:
                parts.append(torch.stack(masks).any(0).flatten().cpu().numpy())  # type: ignore[arg-type]
        return np.concatenate(parts)

    def outputs(self) -> list[Floats]:
        with torch.no_grad():
            found = self.network(*(torch.tensor(x).float() for x in corners(self.ranges)))
        return list(map(on_host, found if isinstance(found, tuple) else [found]))

    def scores(self, kept: Mask, q: float = 1) -> Floats:
        full = self.query.values
        left = {use: full[use] * mask for use, mask in self._masks(kept).items()}
        query = MassQuery(
            self.dag, Rule("output", q=q), inputs=self.inputs, values={**full, **left}
        )
        total, scores = query.total(keep=True), np.zeros(len(kept))
        parts = zip(self.weights.values(), self.parts(scores).values(), strict=True)
        part_of = {use: part for weight, part in parts for use in weight.uses}
        terms = [term for term in query.sweep.factors if term.factor in part_of]
        for term, share in query.weight_gains(terms, 1 / total if total else total, shares=True):
            use: Any = term.factor
            part_of[use] += use.pull_back(share).flatten().cpu().numpy()
        return scores

    def layer_scores(self, kept: Mask) -> Floats:
        """A layer is one parameter, whose first two axes count the neurons at its two ends."""
        scores = self.scores(kept, q=2)
        sides = [partial(np.sum, axis=(axis, 2), keepdims=True) for axis in (0, 1)]
        for weight, part in zip(self.weights.values(), self.parts(scores).values(), strict=True):
            if len(part):
                part[:] = layer_scores(part.reshape(*(*weight.shape, 1, 1)[:2], -1), sides)
        return scores

    def change(self, kept: Mask) -> Magnitude:
        return self.query.lost(self._masks(kept))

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
