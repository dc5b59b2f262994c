"""Finding the parameter behind each linear op, where a mask on it would change that op alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import nn

from dagnorm._common.errors import DagnormError, UnsupportedModelError, notify, suggestion
from dagnorm._common.wording import argument
from dagnorm.network.constants import Constant, ancestry
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Convolution, Linear

Excluded = str | nn.Module | nn.Parameter


@dataclass
class Maskable:
    """A parameter that linear ops read as it is, or through a mask that it has already."""

    owners: list[tuple[nn.Module, str]]  # more than one where it is tied
    uses: list[Constant] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.uses[0].origin.shape


def find_maskable(dag: Dag, model: nn.Module, exclude: Sequence[Excluded]) -> dict[str, Maskable]:
    """Return the weights by name, or refuse if a mask on one would change other edges."""
    owners = _owners(model)
    excluded = {_storage_key(parameter) for item in exclude for parameter in _select(model, item)}
    weights: dict[Constant, Maskable] = {}
    used_elsewhere: list[Constant] = []
    refused: list[str] = []
    for node in dag.nodes:
        if not isinstance(node.op, Linear | Convolution):
            used_elsewhere += node.op.constants
            continue
        use, layer = node.op.weight, node.path or node.call
        parameters = [c.function() for c in ancestry([use]) if c.name and c.trainable]
        if all(_storage_key(parameter) in excluded for parameter in parameters):
            continue
        leaf = _parameter_behind(use.origin)
        places = owners.get(_storage_key(leaf.function())) if leaf else None
        if not (leaf and places) or any(map(_is_reparametrised, places)):
            refused.append(f"{layer} (computed from {', '.join(use.names)})")
        elif dag.opened and any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m, _ in places):
            notify(f"{layer} is not pruned, as its weight is also an embedding.")
        else:
            weight = weights.setdefault(leaf, Maskable(places))
            if use not in weight.uses:
                weight.uses.append(use)
    # Other uses would make the bound false, but an opened network has none. That lets a GRU be
    # pruned, whose first step reads its weight outside a linear op.
    if not dag.opened:
        for leaf in weights.keys() & set(ancestry(used_elsewhere)):
            refused.append(f"{leaf.name} (also used outside linear ops)")
    if refused:
        raise UnsupportedModelError(
            f"Cannot mask the effective weights of {'; '.join(dict.fromkeys(refused))}. A mask "
            "there would change other edges and make the bound false. Name each in "
            f"{argument('exclude')}, or fold it into a plain parameter first, with "
            "remove_parametrizations, remove_weight_norm, remove_spectral_norm or a merge."
        )
    return {str(leaf.name).removesuffix("_orig"): weight for leaf, weight in weights.items()}


def _owners(model: nn.Module) -> dict[Hashable, list[tuple[nn.Module, str]]]:
    """Return for each parameter the modules that hold it, and the name by which they read it."""
    owners: dict[Hashable, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            # torch's pruning replaces ``weight`` by ``weight_orig`` and ``weight_mask``.
            stem = name.removesuffix("_orig")
            is_masked = f"{stem}_mask" in module._buffers
            place = module, stem if is_masked else name
            owners.setdefault(_storage_key(parameter), []).append(place)
    return owners


def _storage_key(weight: torch.Tensor) -> Hashable:
    """Return what two weights have in common if they are tied, even through their ``data``."""
    return weight.data_ptr(), weight.shape, weight.stride()


def _select(model: nn.Module, item: Excluded) -> list[nn.Parameter]:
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
        described = repr(item) if patterns else f"the {type(item).__name__}"
        near = suggestion(str(item), [*named, *(name.rpartition(".")[0] for name in named)])
        raise DagnormError(
            f"In {argument('exclude')}, {described} holds no weights of this model.{near} Give its "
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
