"""Softmax, and batch, layer and group normalisation."""

import math

import torch
from torch import Tensor

from dagnorm.frontends.onnx.call import OnnxCall
from dagnorm.frontends.onnx.graphs import require
from dagnorm.frontends.onnx.operators.extra_ops import rms_norm
from dagnorm.frontends.onnx.operators.table import implements
from dagnorm.frontends.onnx.sizes import axis_of


@implements("Softmax", "LogSoftmax")
def _softmax(call: OnnxCall, x: Tensor) -> Tensor:
    axis = axis_of(call["axis"], x.ndim)
    function = torch.softmax if call.name == "Softmax" else torch.log_softmax
    if call.version < 13:  # it then ran over that axis and all the later ones
        return function(x.flatten(axis), axis).reshape(x.shape)
    return function(x, axis)


@implements("BatchNormalization")
def _batch_norm(
    call: OnnxCall, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    fits = all(part.shape == x.shape[1:2] for part in (scale, shift, mean, variance))
    require(fits and x.ndim > 1, "its sizes do not match")
    if call["training_mode"] or call.outputs > 1:
        return torch.native_batch_norm(x, scale, shift, None, None, True, 0, call["epsilon"])[0]
    return torch.native_batch_norm(x, scale, shift, mean, variance, False, 0, call["epsilon"])[0]


@implements("LayerNormalization", "RMSNormalization")
def _layer_norm(call: OnnxCall, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    axis = axis_of(call["axis"], x.ndim)
    if call.name == "RMSNormalization":
        y = rms_norm(x, axis, call["epsilon"])
    elif scale.shape == x.shape[axis:] and (shift is None or shift.shape == scale.shape):
        return torch.layer_norm(x, scale.shape, scale, shift, call["epsilon"])
    else:  # ONNX lets the scale and the shift broadcast, and torch does not
        y = torch.layer_norm(x, x.shape[axis:], eps=call["epsilon"])
    return y * scale if shift is None else y * scale + shift


@implements("InstanceNormalization", "GroupNormalization")
def _group_norm(call: OnnxCall, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    rows, channels = x.shape[:2]
    groups = call["num_groups"] or channels
    require(groups > 0 and channels % groups == 0, "its groups do not divide its channels")
    if len(scale) != channels:  # before opset 21, a group's channels shared a scale and a shift
        scale, shift = (part[:, None].expand(-1, channels // groups) for part in (scale, shift))
        scale, shift = scale.flatten(), shift.flatten()
    sizes = rows, channels, math.prod(x.shape[2:])
    return torch.native_group_norm(x.contiguous(), scale, shift, *sizes, groups, call["epsilon"])[0]
