"""The weights that may be masked, laid end to end, for a graph and for a model."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import prune as masking

from dagnorm.errors import DagnormError, UnsupportedModelError
from dagnorm.frontends.torch.state import snapshot
from dagnorm.graph import Graph, symbol
from dagnorm.graph.module import GraphModule
from dagnorm.magnitude import Magnitude
from dagnorm.measure.subject import (
    Floats,
    Subject,
    as_network,
    dag_inputs,
    graph_inputs,
    input_ranges,
)
from dagnorm.network import Network
from dagnorm.network.constants import Constant, ancestry
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Convolution, Linear
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.ranges import Range, read_range

Mask = NDArray[np.bool_]

_RULE = Rule("output")


class Prunable(ABC):
    """A mask has one entry for each weight, true where the weight is kept."""

    sizes: dict[str, int]

    @abstractmethod
    def unmasked(self) -> Mask: ...

    @abstractmethod
    def output_bound(self) -> Magnitude: ...

    @abstractmethod
    def output_seen(self) -> float:
        """Return the largest finite ``‖f(x)‖₁`` over some random corners of the range."""

    @abstractmethod
    def scores(self, kept: Mask) -> Floats:
        """Return numbers that order the weights by the mass through them, under a mask."""

    @abstractmethod
    def change(self, kept: Mask) -> Magnitude:
        """Return the mass that a mask takes away."""

    @abstractmethod
    def apply(self, kept: Mask) -> None: ...

    def counts(self, kept: Mask) -> dict[str, tuple[int, int]]:
        parts = zip(self.sizes, self._parts(kept), strict=True)
        return {name: (int(part.sum()), len(part)) for name, part in parts}

    def _parts(self, kept: Mask) -> list[Mask]:
        return np.split(kept, np.cumsum(list(self.sizes.values()))[:-1])


def prunable(subject: Subject, example: Any, x_range: Range) -> Prunable:
    network = as_network(subject, example)
    found: Prunable
    if isinstance(network, Graph):
        module = subject if isinstance(subject, GraphModule) else None
        found = _GraphWeights(network, module, x_range)
    else:
        found = _ModelWeights(network, x_range)
    if not sum(found.sizes.values()):
        raise DagnormError("There is nothing to prune: no linear op has a trainable weight.")
    return found


class _GraphWeights(Prunable):
    def __init__(self, graph: Graph, module: GraphModule | None, x_range: Range) -> None:
        self.graph, self.module, self.inputs = graph, module, graph_inputs(graph, x_range)
        self.x_range = x_range
        self.theta, self.sizes = graph.weight[graph.trainable], {"weight": graph.counts.param}

    def unmasked(self) -> Mask:
        return self.theta != 0

    def output_bound(self) -> Magnitude:
        return symbol.masses(self.graph, base=1, inputs=self.inputs).sum()

    def output_seen(self) -> float:
        with np.errstate(all="ignore"):
            return _largest([self.graph(_corners(self.x_range, (len(self.graph.inputs),)))])

    def scores(self, kept: Mask) -> Floats:
        left = self.graph.with_weights(self.theta * kept)
        return symbol.edge_masses(left, base=1, inputs=self.inputs)[left.trainable].log10

    def change(self, kept: Mask) -> Magnitude:
        left = self.graph.with_weights(self.theta * kept).weight
        masses = symbol.edge_masses(self.graph, base=1, inputs=self.inputs, remaining=left)
        return masses[self.graph.trainable][~kept].sum()

    def apply(self, kept: Mask) -> None:
        if self.module is None:
            self.graph.set_weights(np.where(kept, self.theta, 0))
        else:
            _mask(self.module, "weight", torch.from_numpy(kept))


@dataclass
class _Weight:
    """A parameter that linear ops read as it is, or through a mask that it has already."""

    owners: list[tuple[nn.Module, str]]  # more than one where it is tied
    uses: list[Constant] = field(default_factory=list)


class _ModelWeights(Prunable):
    def __init__(self, network: Network, x_range: Range) -> None:
        if network.model is None:
            raise DagnormError("An ONNX file has no modules to mask. Prune the PyTorch model.")
        self.network, self.model, self.x_range = network, network.model, x_range
        self.dag = current_dag(network)
        self.inputs = dag_inputs(self.dag, x_range)
        self.flow = MassQuery(self.dag, _RULE, inputs=self.inputs)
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

    def output_bound(self) -> Magnitude:
        return self.flow.total()

    def output_seen(self) -> float:
        ranges = zip(input_ranges(self.dag, self.x_range), self.network.input_shapes, strict=True)
        with torch.no_grad():
            found = self.network(*(torch.tensor(_corners(*pair)).float() for pair in ranges))
        return _largest([y.cpu().numpy() for y in (found if isinstance(found, tuple) else [found])])

    def scores(self, kept: Mask) -> Floats:
        full = self.flow.values
        left = {use: full[use] * mask for use, mask in self._masks(kept).items()}
        flow = MassQuery(self.dag, _RULE, inputs=self.inputs, values={**full, **left})
        total, scores = flow.total(keep=True), np.zeros(len(kept))
        parts = zip(self.weights.values(), self._parts(scores), strict=True)  # type: ignore[arg-type]
        part_of = {use: part for weight, part in parts for use in weight.uses}
        terms = [term for term in flow.sweep.factors if term.factor in part_of]
        for term, share in flow.weight_gains(terms, 1 / total if total else total, shares=True):
            use: Any = term.factor
            part_of[use] += use.pull_back(share).flatten().cpu().numpy()
        return scores

    def change(self, kept: Mask) -> Magnitude:
        return self.flow.lost(self._masks(kept))

    def apply(self, kept: Mask) -> None:
        restore = snapshot(list(self.model.modules()))
        try:
            for weight, part in zip(self.weights.values(), self._parts(kept), strict=True):
                for module, name in weight.owners:
                    _mask(module, name, torch.from_numpy(part))
            _check_masked(self.dag, current_dag(self.network))
        except BaseException:
            restore()
            raise

    def _masks(self, kept: Mask) -> dict[Constant, Tensor]:
        """Return each weight's mask as each op sees it: transposed, sliced or reshaped."""
        masks = {}
        for weight, part in zip(self.weights.values(), self._parts(kept), strict=True):
            for use in weight.uses:
                mask = torch.from_numpy(part).view(use.origin.shape)
                masks[use] = use.push_forward(mask.to(self.flow.values[use.origin]))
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


def _corners(x_range: Range, shape: tuple[int, ...]) -> Floats:
    low, high = read_range((-1, 1) if x_range is None else x_range, shape, "x_range")
    rows = max(2, min(64, 2**16 // max(1, low.size)))
    return np.where(np.random.default_rng(0).random((rows, *shape)) < 0.5, low, high)


def _largest(outputs: list[Floats]) -> float:
    sizes = np.hstack([np.abs(y).reshape(len(y), -1) for y in outputs]).sum(1, dtype=np.float64)
    return float(sizes[np.isfinite(sizes)].max(initial=0))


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


def _mask(module: nn.Module, name: str, kept: Tensor) -> None:
    weight = getattr(module, name)
    # The masked weight must stay trainable, whatever mode the caller is in.
    with torch.inference_mode(False), torch.enable_grad():
        masking.custom_from_mask(module, name, kept.view(weight.shape).to(weight.device).clone())
    # Its first value would hold a graph, which stops deepcopy. Each forward computes it anew.
    setattr(module, name, getattr(module, name).detach())
