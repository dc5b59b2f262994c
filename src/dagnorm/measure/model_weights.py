"""The weights of a model's linear ops: finding the parameters behind them, and masking those."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm.arrays import Floats, on_host
from dagnorm.errors import DagnormError, UnsupportedModelError
from dagnorm.frontends.torch.state import snapshot
from dagnorm.magnitude import Magnitude
from dagnorm.measure.prunable import Ends, Mask, Prunable, corners, mask_weight
from dagnorm.network import Network
from dagnorm.network.constants import Constant, ancestry
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Convolution, Linear
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule

_RULE = Rule("output")


@dataclass
class _Weight:
    """A parameter that linear ops read as it is, or through a mask that it has already."""

    owners: list[tuple[nn.Module, str]]  # more than one where it is tied
    uses: list[Constant] = field(default_factory=list)


class ModelWeights(Prunable):
    def __init__(self, network: Network, inputs: list[Floats] | None, ranges: list[Ends]) -> None:
        if network.model is None:
            raise DagnormError("An ONNX file has no modules to mask. Prune the PyTorch model.")
        self.network, self.model, self.ranges = network, network.model, ranges
        self.dag, self.inputs = current_dag(network), inputs
        self.query = MassQuery(self.dag, _RULE, inputs=self.inputs)
        self.weights = _maskable(self.dag, network.model)
        self.sizes = {name: math.prod(w.uses[0].origin.shape) for name, w in self.weights.items()}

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

    def scores(self, kept: Mask) -> Floats:
        full = self.query.values
        left = {use: full[use] * mask for use, mask in self._masks(kept).items()}
        query = MassQuery(self.dag, _RULE, inputs=self.inputs, values={**full, **left})
        total, scores = query.total(keep=True), np.zeros(len(kept))
        parts = zip(self.weights.values(), self.parts(scores).values(), strict=True)
        part_of = {use: part for weight, part in parts for use in weight.uses}
        terms = [term for term in query.sweep.factors if term.factor in part_of]
        for term, share in query.weight_gains(terms, 1 / total if total else total, shares=True):
            use: Any = term.factor
            part_of[use] += use.pull_back(share).flatten().cpu().numpy()
        return scores

    def change(self, kept: Mask) -> Magnitude:
        return self.query.lost(self._masks(kept))

    def apply(self, kept: Mask) -> None:
        restore = snapshot(list(self.model.modules()))
        try:
            for weight, part in zip(self.weights.values(), self.parts(kept).values(), strict=True):
                for module, name in weight.owners:
                    mask_weight(module, name, part)
            _check_masked(self.dag, current_dag(self.network))
        except BaseException:
            restore()
            raise

    def _masks(self, kept: Mask) -> dict[Constant, Tensor]:
        """Return each weight's mask as each op sees it: transposed, sliced or reshaped."""
        masks = {}
        for weight, part in zip(self.weights.values(), self.parts(kept).values(), strict=True):
            for use in weight.uses:
                mask = torch.from_numpy(part).view(use.origin.shape)
                masks[use] = use.push_forward(mask.to(self.query.values[use.origin]))
        return masks


def _maskable(dag: Dag, model: nn.Module) -> dict[str, _Weight]:
    """Find the parameter behind each linear op, or refuse if a mask on it would change more."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            masked = name.endswith("_orig") and f"{name[:-5]}_mask" in module._buffers
            owners.setdefault(id(parameter), []).append((module, name[:-5] if masked else name))

    weights: dict[Constant, _Weight] = {}
    elsewhere: list[Constant] = []
    refused: dict[str, None] = {}
    for node in dag.nodes:
        if not isinstance(node.op, Linear | Convolution):
            elsewhere += node.op.constants
        elif (use := node.op.weight).trainable:
            leaf = _parameter_behind(use.origin)
            own = owners.get(id(leaf.function())) if leaf else None
            if leaf and own and not any(map(_is_reparametrised, own)):
                uses = weights.setdefault(leaf, _Weight(own)).uses
                uses += [] if use in uses else [use]
            else:
                refused[f"{node.path or node.call} (computed from {', '.join(use.names)})"] = None
    shared = weights.keys() & set(ancestry(elsewhere))
    refused |= {f"{leaf.name} (also used outside linear ops)": None for leaf in shared}
    if refused:
        raise UnsupportedModelError(
            f"Cannot mask the effective weights of {'; '.join(refused)}. A mask there would change "
            "other edges and make the bound false. Fold each into a plain parameter first, with "
            "remove_parametrizations, remove_weight_norm, remove_spectral_norm or a merge."
        )
    return {str(leaf.name).removesuffix("_orig"): weight for leaf, weight in weights.items()}


def _check_masked(before: Dag, after: Dag) -> None:
    """Refuse unless each linear op now computes its weight from the parameter and its mask."""
    pairs = zip(_linear_weights(before), _linear_weights(after), strict=True)
    bypassed = {
        old.names[0]: None
        for old, new in pairs
        if old.trainable and not (new.trainable and new.origin.name is None)
    }
    if bypassed:
        raise UnsupportedModelError(
            f"Cannot mask {', '.join(bypassed)}: the model reads it without calling the module "
            "that owns it, so it would bypass the mask. Call that module in forward."
        )


def _linear_weights(dag: Dag) -> list[Constant]:
    return [node.op.weight for node in dag.nodes if isinstance(node.op, Linear | Convolution)]


def _parameter_behind(weight: Constant) -> Constant | None:
    """Return the parameter that a weight is, alone or times its pruning mask."""
    if weight.name is not None:
        return weight
    leaf = weight.stands_for
    if leaf and leaf.name and leaf.name.endswith("_orig"):
        others = [source.origin.name or "" for source in weight.inputs if source is not leaf]
        return leaf if all(name.endswith("_mask") for name in others) else None
    return None


def _is_reparametrised(owner: tuple[nn.Module, str]) -> bool:
    module, _ = owner
    return isinstance(module, nn.utils.parametrize.ParametrizationList | torch.jit.ScriptModule)
