"""Finding the parameter behind each linear op, where a mask on it would change that op alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from dagnorm._common.errors import DagnormError, UnsupportedModelError, notify, suggestion
from dagnorm._common.wording import argument
from dagnorm.network.constants import Constant, ancestry
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Convolution, Linear

Spared = str | nn.Module | nn.Parameter


@dataclass
class Maskable:
    """A parameter that linear ops read as it is, or through a mask that it has already."""

    owners: list[tuple[nn.Module, str]]  # more than one where it is tied
    uses: list[Constant] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.uses[0].origin.shape


def maskable(dag: Dag, model: nn.Module, exclude: Sequence[Spared]) -> dict[str, Maskable]:
    """Return the weights by name, or refuse if a mask on one would change other edges."""
    owners: dict[Any, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            masked = name.endswith("_orig") and f"{name[:-5]}_mask" in module._buffers
            owners.setdefault(_memory(parameter), []).append(
                (module, name[:-5] if masked else name)
            )

    spared = {_memory(parameter) for item in exclude for parameter in _selected(model, item)}
    weights: dict[Constant, Maskable] = {}
    elsewhere: list[Constant] = []
    refused: dict[str, None] = {}
    for node in dag.nodes:
        if not isinstance(node.op, Linear | Convolution):
            elsewhere += node.op.constants
            continue
        use = node.op.weight
        if all(_memory(c.function()) in spared for c in ancestry([use]) if c.name and c.trainable):
            continue
        leaf = _parameter_behind(use.origin)
        own = owners.get(_memory(leaf.function())) if leaf else None
        if not (leaf and own) or any(map(_is_reparametrised, own)):
            refused[f"{node.path or node.call} (computed from {', '.join(use.names)})"] = None
        elif dag.opened and any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m, _ in own):
            notify(f"{node.path or node.call} is not pruned, as its weight is also an embedding.")
        else:
            uses = weights.setdefault(leaf, Maskable(own)).uses
            uses += [] if use in uses else [use]
    # An opened network has no bound to keep true. A GRU's first step reads its weight this way.
    shared = set() if dag.opened else weights.keys() & set(ancestry(elsewhere))
    refused |= {f"{leaf.name} (also used outside linear ops)": None for leaf in shared}
    if refused:
        raise UnsupportedModelError(
            f"Cannot mask the effective weights of {'; '.join(refused)}. A mask there would change "
            f"other edges and make the bound false. Name each in {argument('exclude')}, or fold it "
            "into a plain parameter first, with remove_parametrizations, remove_weight_norm, "
            "remove_spectral_norm or a merge."
        )
    return {str(leaf.name).removesuffix("_orig"): weight for leaf, weight in weights.items()}


def _memory(weight: torch.Tensor) -> tuple[Any, ...]:
    """Return what two weights have in common if they are tied, even through their ``data``."""
    return weight.data_ptr(), weight.shape, weight.stride()


def _selected(model: nn.Module, item: Spared) -> list[nn.Parameter]:
    """Return the parameters that are this item, belong to it, or match it as a pattern."""
    own = {id(part) for part in (item.parameters() if isinstance(item, nn.Module) else [item])}
    patterns = [item, f"{item}_orig", f"{item}.*"] if isinstance(item, str) else []
    named = dict(model.named_parameters(remove_duplicate=False))
    found = [
        parameter
        for name, parameter in named.items()
        if id(parameter) in own or any(fnmatchcase(name, pattern) for pattern in patterns)
    ]
    if not found:
        shown = repr(item) if patterns else f"the {type(item).__name__}"
        near = suggestion(str(item), [*named, *(name.rpartition(".")[0] for name in named)])
        raise DagnormError(
            f"In {argument('exclude')}, {shown} holds no weights of this model.{near} Give its "
            "modules or weights, or their names."
        )
    return found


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
