"""Copying a model without some of its channels."""

import copy
from collections.abc import Mapping
from functools import reduce
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune as masking

from dagnorm._common.arrays import Mask
from dagnorm._common.errors import DagnormError, first_line
from dagnorm.network.windows import Indices
from dagnorm.pruning.channels import Channels


def copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy, even if a hook has left a computed weight on a module."""
    computed = [
        value
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    ]
    copies: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in computed}
    try:
        model = copy.deepcopy(model, copies)
    except Exception as error:
        raise DagnormError(
            f"The model cannot be copied ({first_line(error)}). Remove what copy.deepcopy fails on."
        ) from error
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, FunctionType) and value.__closure__:
                vars(module)[name] = _rebind_closure(value, copies)
    return model


def _rebind_closure(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Return a function that refers to the copies. deepcopy leaves it with the originals."""
    cells = tuple(
        CellType(copies[id(cell.cell_contents)]) if id(cell.cell_contents) in copies else cell
        for cell in function.__closure__ or ()
    )
    new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def without_masks(model: nn.Module) -> nn.Module:
    """Return a copy in which each pruning mask has become plain zeros."""
    model = copy_model(model)
    for module in model.modules():
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, masking.BasePruningMethod):
                masking.remove(module, hook._tensor_name)
    return model


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers under each of their names."""
    named = model.named_parameters(remove_duplicate=False)
    return dict([*named, *model.named_buffers(remove_duplicate=False)])


@torch.no_grad()
def shift_biases(model: nn.Module, shifts: Mapping[str, Tensor]) -> nn.Module:
    """Return a copy with an amount added to some of its biases."""
    model = copy_model(model)
    tensors = tensors_of(model)
    for name, shift in shifts.items():
        tensors[name].add_(shift.to(tensors[name]).view(tensors[name].shape))
    return model


@torch.no_grad()
def zero_channels(model: nn.Module, channels: Channels, kept: Mask) -> None:
    """Set the weights into and out of the channels that are not kept to 0, in place."""
    tensors = tensors_of(model)
    for name, axes in channels.axes.items():
        if axes and tensors[name].ndim > 1:
            tensors[name].mul_(_kept_entries(axes, kept, tensors[name]))


@torch.no_grad()
def narrow(model: nn.Module, channels: Channels, kept: Mask) -> None:
    """Cut a model's tensors down to the kept channels, in place."""
    tensors, smaller = tensors_of(model), {}
    for name, axes in channels.axes.items():
        shape = channels.kept_shape(name, kept)
        if shape != channels.shapes[name]:
            old = tensors[name]
            new = old[_kept_entries(axes, kept, old)].view(shape)
            is_parameter = isinstance(old, nn.Parameter)
            smaller[old] = nn.Parameter(new, old.requires_grad) if is_parameter else new
    for path, module in model.named_modules():
        before = getattr(module, "weight", None)
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor in smaller:
                setattr(module, name, smaller[tensor])
        if isinstance(module, nn.modules.batchnorm._NormBase):
            if module.running_mean is not None:
                module.num_features = len(module.running_mean)
            elif path in channels.norms:
                module.num_features = int(kept[channels.norms[path]].sum())
        elif isinstance(before, Tensor) and before in smaller:
            _record_sizes(module, before.shape, smaller[before].shape)


def _kept_entries(axes: dict[int, Indices], kept: Mask, tensor: Tensor) -> Tensor:
    """Return which entries of a tensor belong to kept channels alone."""
    masks = (torch.from_numpy(kept[labels]) for labels in axes.values())
    return reduce(torch.logical_and, masks).to(tensor.device).expand(tensor.shape)


def _record_sizes(module: nn.Module, old: torch.Size, new: torch.Size) -> None:
    """Update the attributes that state a layer's sizes."""
    sizes = {}
    if isinstance(module, nn.Linear):
        sizes = {"out_features": new[0], "in_features": new[1]}
    elif isinstance(module, nn.PReLU):
        sizes = {"num_parameters": new[0]}
    elif isinstance(module, nn.modules.conv._ConvNd):
        depthwise = module.groups > 1 and module.groups == module.in_channels
        groups = module.groups * new[0] // old[0] if depthwise else module.groups
        outputs, inputs = new[0], new[1] * groups
        if module.transposed:
            outputs, inputs = inputs, outputs
        sizes = {"groups": groups, "in_channels": inputs, "out_channels": outputs}
    elif hasattr(module, "nf"):  # the linear layer of GPT-2 in transformers
        sizes = {"nx": new[0], "nf": new[1]}
    vars(module).update(sizes)
