"""Putting a checkpoint into a model: all of it and nothing else, or an error."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn

from dagnorm.errors import DagnormError, first_line, notify
from dagnorm.files.checkpoint import State, read_checkpoint
from dagnorm.files.disk import PathLike

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_USUAL_KEYS = {
    *("", "state_dict", "model", "model_state_dict", "model_state", "module"),
    *("net", "network", "params", "weights"),
}
_SHOWN = 4


@dataclass(frozen=True)
class _Match:
    """A group of a file's tensors under the model's own names, and the keys that do not pair."""

    state: State
    missing: list[str]
    unexpected: list[str]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unexpected)


def load_weights(model: nn.Module, path: PathLike) -> str:
    """Load a file into ``model``, and return the keys under which its weights were found."""
    own = {k: t for k, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    matches = {place: _match(group, own) for place, group in read_checkpoint(path).items()}
    place = _chosen(matches, path)
    state = matches[place].state
    _check_tensors(state, own, path)
    floats = [name for name in state if own[name].is_floating_point()]
    if any(torch.promote_types(state[n].dtype, own[n].dtype) != own[n].dtype for n in floats):
        # Rounding the weights on their way in would measure other weights than the file's.
        model.to(reduce(torch.promote_types, (state[n].dtype for n in floats), torch.float32))
    try:
        model.load_state_dict(state, strict=False, assign=any(t.is_meta for t in own.values()))
    except RuntimeError as error:
        raise DagnormError(
            f"{path} cannot be loaded ({first_line(error)}). Save dense float weights."
        ) from None
    return place


def _match(group: State, own: State) -> _Match:
    """Pair the keys as they are, without wrappers' names, or without a prefix that all share."""
    group = folded_masks(group, own)
    readings = [({key: key for key in group}, {key: key for key in own})]
    theirs, ours = _unwrapped(group), _unwrapped(own)
    while len(theirs) == len(group) and len(ours) == len(own):
        readings.append((theirs, ours))
        if len({key.partition(".")[0] for key in theirs}) > 1 or "." not in min(theirs):
            break
        theirs = {short.partition(".")[2]: key for short, key in theirs.items()}

    def paired(theirs: dict[str, str], ours: dict[str, str]) -> _Match:
        state = {ours[short]: group[key] for short, key in theirs.items() if short in ours}
        filled = {id(own[name]) for name in state}  # safetensors keeps one name of a tied weight
        missing = [name for name, tensor in own.items() if id(tensor) not in filled]
        unexpected = [key for short, key in theirs.items() if short not in ours]
        return _Match(state, _that_matter(missing), _that_matter(unexpected))

    return min((paired(*reading) for reading in readings), key=lambda match: match.faults)


def folded_masks(state: State, own: Collection[str]) -> State:
    """Multiply each pruning mask into its weight, unless the keys ``own`` have a place for it."""
    state, kept = dict(state), tuple(key for key in _unwrapped(own) if key.endswith("_orig"))
    for short, key in _unwrapped(state).items():
        name = key.removesuffix("_orig")
        mask = state.get(f"{name}_mask") if name != key and not short.endswith(kept) else None
        if mask is not None and mask.shape == state[key].shape:
            state[name] = state.pop(key) * state.pop(f"{name}_mask")
    return state


def _unwrapped(keys: Collection[str]) -> dict[str, str]:
    return {".".join(p for p in key.split(".") if p not in _WRAPPERS): key for key in keys}


def _that_matter(keys: list[str]) -> list[str]:
    """Batch norm's step counter, which older files lack, plays no part in the function."""
    return [key for key in keys if not key.endswith("num_batches_tracked")]


def _chosen(matches: dict[str, _Match], path: PathLike) -> str:
    fitting = [place for place, match in matches.items() if match.state and not match.faults]
    if not fitting:
        nearest = min(matches.values(), key=lambda match: (-len(match.state), match.faults))
        faults = [("Missing", nearest.missing), ("Unexpected", nearest.unexpected)]
        raise DagnormError(
            f"{path} does not fit the model. "
            + "".join(f"{kind} keys: {_listed(keys)}. " for kind, keys in faults if keys)
            + "Name the architecture that the file was saved from, or build it in a factory."
        )
    usual = [place for place in fitting if _USUAL_KEYS.issuperset(place.split("/"))]
    if len(fitting) > 1 and len(usual) != 1:
        raise DagnormError(
            f"{path} holds several sets of weights that fit the model: {_listed(fitting)}. Save "
            "the one that you mean to a file of its own."
        )
    place = (usual or fitting)[0]
    if others := [other for other in fitting if other != place]:
        notify(f"{path} also holds weights under {_listed(others)}, which were not measured.")
    return place


def _check_tensors(state: State, own: State, path: PathLike) -> None:
    wrong = [
        f"{name} is {tuple(tensor.shape)}, not {tuple(own[name].shape)}"
        for name, tensor in state.items()
        if not nn.parameter.is_lazy(own[name]) and tensor.shape != own[name].shape
    ]
    if wrong:
        raise DagnormError(
            f"The shapes in {path} do not fit the model: {_listed(wrong)}. Build the model with "
            "the sizes that it was trained with, in a factory."
        )
    first: dict[int, str] = {}
    for name, tensor in state.items():
        if tensor.is_floating_point() != own[name].is_floating_point():
            if isinstance(own[name], nn.Parameter):
                raise DagnormError(f"{name} in {path} is {tensor.dtype}. Save float weights.")
        elif tensor.is_floating_point() and tensor.element_size() == 1:
            state[name] = tensor = tensor.float()  # torch promotes no 8-bit float
        twin = first.setdefault(id(own[name]), name)
        if twin != name and not torch.allclose(state[twin], tensor, 0, 0, equal_nan=True):
            raise DagnormError(
                f"The model ties {twin} to {name}, but they differ in {path}. Untie them."
            )


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(name or "the top level" for name in list(names)[:_SHOWN]) + more
