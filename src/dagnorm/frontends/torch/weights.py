"""Putting a checkpoint into a model: every key must pair up, or it is an error."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, first_line, notify
from dagnorm.io.checkpoint import (
    State,
    check_was_read,
    is_extra_state,
    read_checkpoint,
    read_content,
    tensor_groups,
)
from dagnorm.io.disk import PathLike, expanded
from dagnorm.io.program import read_archive

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_USUAL_KEYS = {
    *("", "state_dict", "model", "model_state_dict", "model_state", "module"),
    *("net", "network", "params", "weights"),
}
_WEIGHT_NORM = re.compile(
    r"(?P<module>(?:.*\.)?)(?:(?P<old>\w+)_g|parametrizations\.(?P<new>\w+)\.original0)"
)
_LISTED_NAMES = 4


@dataclass(frozen=True)
class _Match:
    """A group of a file's tensors under the model's own names, and the keys that do not pair."""

    state: State
    missing: list[str]
    unexpected: list[str]

    @property
    def unpaired(self) -> int:
        return len(self.missing) + len(self.unexpected)


def load_weights(model: nn.Module, path: PathLike) -> str:
    """Load a checkpoint into ``model``, and return the keys under which its weights were found."""
    own = model.state_dict(keep_vars=True)
    own = {k: v for k, v in own.items() if isinstance(v, Tensor) or is_extra_state(k)}
    matches = {place: _match(group, own) for place, group in read_checkpoint(path).items()}
    place = _choose_group(matches, path)
    state = matches[place].state
    check_was_read(state, path)
    tensors = {name: tensor for name, tensor in state.items() if not is_extra_state(name)}
    _check_tensors(tensors, own, path)
    floats = [name for name in tensors if own[name].is_floating_point()]
    if any(torch.promote_types(tensors[n].dtype, own[n].dtype) != own[n].dtype for n in floats):
        # Rounding the weights on their way in would measure other weights than the file's.
        model.to(reduce(torch.promote_types, (tensors[n].dtype for n in floats), torch.float32))
    try:
        unset = any(own[name].is_meta for name in tensors)
        model.load_state_dict(state | tensors, strict=False, assign=unset)
    except Exception as error:  # set_extra_state is the model's own code
        raise DagnormError(
            f"{path} cannot be loaded ({first_line(error)}). Save dense float weights, from the "
            "same version of the model."
        ) from None
    return place


def has_weights_from(model: nn.Module, path: Path) -> bool:
    """Whether a model seems to have been loaded from a file of pruned or shrunk weights."""
    file = expanded(path)
    try:
        if file.suffix.lower() == ".pt2":
            saved = list(read_archive(file).tensors.values())
        else:
            groups = tensor_groups(read_content(file))
            saved = [value for _, group in groups for value in group.values()]
    except Exception:  # there is no such file, or it holds no weights
        return False
    own = [tensor for tensor in model.state_dict().values() if isinstance(tensor, Tensor)]

    def is_in_model(tensor: Tensor) -> bool:
        return any(t.shape == tensor.shape and torch.equal(t, tensor.to(t)) for t in own)

    # A layer that was spared is the same in the model and in the file, so it shows nothing.
    weights = [tensor for tensor in saved if isinstance(tensor, Tensor) and tensor.ndim > 1]
    pruned = [weight for weight in weights if weight.any() and not weight.all()]
    return any(map(is_in_model, pruned)) or (bool(weights) and all(map(is_in_model, weights)))


def _match(group: State, own: State) -> _Match:
    """Pair the keys as they are, without wrappers' names, or without a prefix that all share."""
    group = {key: value for key, value in group.items() if key in own or not _is_counter(key)}
    readings = [(group, {key: key for key in own})]
    theirs = {short: group[key] for short, key in _keys_without_wrappers(group).items()}
    ours = _keys_without_wrappers(own)
    # Strip one shared prefix after another, as long as no two keys become the same.
    while theirs and len(theirs) == len(group) and len(ours) == len(own):
        readings.append((theirs, ours))
        if len({key.partition(".")[0] for key in theirs}) > 1 or "." not in min(theirs):
            break
        theirs = {key.partition(".")[2]: value for key, value in theirs.items()}

    def identity(name: str) -> object:  # safetensors keeps one name of a tied weight
        return name if is_extra_state(name) else id(own[name])

    def pair_keys(theirs: State, ours: dict[str, str]) -> _Match:
        theirs = fold_masks(_convert_weight_norms(theirs, ours), ours)
        state = {ours[key]: value for key, value in theirs.items() if key in ours}
        filled = set(map(identity, state))
        missing = [name for name in own if identity(name) not in filled and not _is_counter(name)]
        return _Match(
            state, missing, [key for key in theirs if key not in ours and not _is_counter(key)]
        )

    return min((pair_keys(*reading) for reading in readings), key=lambda match: match.unpaired)


def fold_masks(state: State, own: Collection[str]) -> State:
    """Multiply each pruning mask into its weight, unless the keys ``own`` have a place for it."""
    state = dict(state)
    for key in [key for key in state if key.endswith("_orig") and key not in own]:
        name = key.removesuffix("_orig")
        if f"{name}_mask" in state and state[f"{name}_mask"].shape == state[key].shape:
            state[name] = state.pop(key) * state.pop(f"{name}_mask")
    return state


def _convert_weight_norms(state: State, own: Collection[str]) -> State:
    """Write each weight norm as the model has it: in PyTorch's old form, its new one, or folded."""
    state = dict(state)
    for key in [key for key in state if key not in own]:
        if not (found := _WEIGHT_NORM.fullmatch(key)):
            continue
        module, name = found["module"], found["old"] or found["new"]
        old = f"{module}{name}_g", f"{module}{name}_v"
        new = tuple(f"{module}parametrizations.{name}.original{i}" for i in "01")
        given, other = (old, new) if found["old"] else (new, old)
        if given[1] not in state:
            continue
        length, direction = (state[part] for part in given)
        if other[0] in own:
            state |= {ours: state.pop(theirs) for ours, theirs in zip(other, given, strict=True)}
        elif module + name in own and _is_length_of(length, direction):
            wide = torch.promote_types(direction.dtype, torch.float32)
            size = direction.to(wide).square().sum_to_size(length.shape).sqrt()
            state[module + name] = state.pop(given[1]) * (state.pop(given[0]) / size)
    return state


def _is_length_of(length: Tensor, direction: Tensor) -> bool:
    sizes = zip(length.shape, direction.shape, strict=False)
    return length.ndim in (0, direction.ndim) and all(n in (1, m) for n, m in sizes)


def _keys_without_wrappers(keys: Collection[str]) -> dict[str, str]:
    """Map each key's name without the parts that wrappers add, such as "module.", to the key."""
    return {".".join(p for p in key.split(".") if p not in _WRAPPERS): key for key in keys}


def _is_counter(key: str) -> bool:
    """The step counts of batch norm and of `AveragedModel` play no part in the function."""
    return key.rpartition(".")[2] in ("num_batches_tracked", "n_averaged")


def _choose_group(matches: dict[str, _Match], path: PathLike) -> str:
    fitting = [place for place, match in matches.items() if match.state and not match.unpaired]
    if not fitting:
        nearest = min(matches.values(), key=lambda match: (-len(match.state), match.unpaired))
        faults = [("Missing", nearest.missing), ("Unexpected", nearest.unexpected)]
        raise DagnormError(
            f"{path} does not fit the model. "
            + "".join(f"{kind} keys: {_list_names(keys)}. " for kind, keys in faults if keys)
            + "Name the architecture that the file was saved from, or build it in a factory."
        )
    usual = [place for place in fitting if _USUAL_KEYS.issuperset(place.split("/"))]
    if len(fitting) > 1 and len(usual) != 1:
        raise DagnormError(
            f"{path} holds several sets of weights that fit the model: {_list_names(fitting)}. "
            "Save the one that you mean to a file of its own."
        )
    place = (usual or fitting)[0]
    if others := [other for other in fitting if other != place]:
        notify(f"{path} also holds weights under {_list_names(others)}, which were not measured.")
    return place


def _check_tensors(state: State, own: State, path: PathLike) -> None:
    wrong = [
        f"{name} is {tuple(tensor.shape)}, not {tuple(own[name].shape)}"
        for name, tensor in state.items()
        if not nn.parameter.is_lazy(own[name]) and tensor.shape != own[name].shape
    ]
    if wrong:
        raise DagnormError(
            f"The shapes in {path} do not fit the model: {_list_names(wrong)}. Build the model "
            "with the sizes that it was trained with, in a factory."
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


def _list_names(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(name or "the top level" for name in list(names)[:_LISTED_NAMES]) + more
