"""The built-in activations. docs/theory.md derives their rules; decimals are rounded up."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.common import refusal
from dagnorm.frontends.common.registry import activation, register_activation
from dagnorm.network.devices import in_float64
from dagnorm.network.ops.nonlinear import RELU
from dagnorm.network.rule import ActivationRule

__all__ = ["activation"]

aten = torch.ops.aten
_LOG_2 = math.log(2)


@register_activation(aten.relu)
def _relu() -> ActivationRule:
    return RELU


@register_activation(aten.abs)
def _abs() -> ActivationRule:
    return ActivationRule(lipschitz=1, bend=2, moment=0, slope=0, at_zero=0)


@register_activation(aten.leaky_relu)
def _leaky_relu(a: float) -> ActivationRule:
    slope = min(max(a, 0), 1)
    return ActivationRule(
        lipschitz=max(1, abs(a)), bend=abs(1 - a), moment=0, slope=slope, at_zero=0
    )


@register_activation(aten._prelu_kernel)
def _prelu(a: Tensor) -> ActivationRule:
    steepest, bend, slope = a.abs().clamp(min=1), (1 - a).abs(), a.clamp(0, 1)
    return ActivationRule(lipschitz=steepest, bend=bend, moment=0, slope=slope, at_zero=0)


@register_activation(aten.clamp)
def _clamp(low: Any, high: Any) -> ActivationRule:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return _clamp_tensors(low, high)
    return _clamp_numbers(low, high)


@lru_cache(maxsize=256)
def _clamp_numbers(low: float | None, high: float | None) -> ActivationRule:
    if low == 0 and high in (None, math.inf):
        return RELU
    return ActivationRule(**{k: v.item() for k, v in vars(_clamp_tensors(low, high)).items()})


def _clamp_tensors(low: Any, high: Any) -> ActivationRule:
    """Each finite end is a kink where the slope changes by 1. Crossed ends give a constant."""
    low = in_float64(-math.inf if low is None else low)
    high = in_float64(math.inf if high is None else high)
    varies = (low < high).double()
    return ActivationRule(
        lipschitz=varies,
        bend=varies * sum(end.isfinite().double() for end in (low, high)),
        moment=varies * sum(torch.where(end.isinf(), 0, end).abs() for end in (low, high)),
        slope=((low < 0) & (high > 0)).double(),
        at_zero=torch.minimum(low.clamp(min=0), high),
    )


@register_activation(aten.threshold)
def _threshold(threshold: float, value: float) -> ActivationRule:
    if value != threshold:
        raise UnsupportedModelError(refusal.JUMP)
    return _clamp_numbers(threshold, None)


@register_activation(aten.softshrink)
def _softshrink(width: float) -> ActivationRule:
    slope = 0 if width else 1
    return ActivationRule(lipschitz=1, bend=2 - 2 * slope, moment=2 * width, slope=slope, at_zero=0)


@register_activation(aten.tanh)
def _tanh() -> ActivationRule:
    return ActivationRule(lipschitz=1, bend=2, moment=2, slope=1, at_zero=0)


@register_activation(aten.sigmoid)
def _sigmoid() -> ActivationRule:
    return ActivationRule(lipschitz=1 / 4, bend=1 / 2, moment=1, slope=1 / 4, at_zero=1 / 2)


@register_activation(aten.hardsigmoid)
def _hardsigmoid() -> ActivationRule:
    return ActivationRule(lipschitz=1 / 6, bend=1 / 3, moment=1, slope=1 / 6, at_zero=1 / 2)


@register_activation(aten.hardswish)
def _hardswish() -> ActivationRule:
    return ActivationRule(lipschitz=3 / 2, bend=3, moment=6, slope=1 / 2, at_zero=0)


@register_activation(aten.softplus)
def _softplus(beta: float, threshold: float) -> ActivationRule:
    if threshold < 20 or beta == 0:
        raise UnsupportedModelError(
            "softplus jumps at its threshold; use one of at least 20, and a beta other than 0"
        )
    at_zero = _LOG_2 / abs(beta)
    return ActivationRule(lipschitz=1, bend=1, moment=2 * at_zero, slope=1 / 2, at_zero=at_zero)


@register_activation(aten.log_sigmoid_forward)
def _log_sigmoid() -> ActivationRule:
    return _softplus(-1, math.inf)


@register_activation(aten.elu)
def _elu(alpha: float, scale: float, input_scale: float) -> ActivationRule:
    """``scale · x`` for positive x, and ``scale · alpha · (exp(input_scale · x) − 1)`` below."""
    if input_scale <= 0:
        raise UnsupportedModelError("it grows exponentially below zero, so it has no path norm")
    left = scale * alpha * input_scale
    return ActivationRule(
        lipschitz=max(abs(left), abs(scale)),
        bend=abs(left) + abs(scale - left),
        moment=abs(scale * alpha),
        slope=min(abs(left), abs(scale)) if left * scale > 0 else 0,
        at_zero=0,
    )


@register_activation(aten.celu)
def _celu(alpha: float) -> ActivationRule:
    return _elu(alpha, 1, 1 / alpha)


def _gated(lipschitz: float, bend: float, moment: float, slope: float = 1 / 2) -> ActivationRule:
    return ActivationRule(lipschitz=lipschitz, bend=bend, moment=moment, slope=slope, at_zero=0)


@register_activation(aten.silu)
def _silu() -> ActivationRule:
    return _gated(1.0998393202, 1.3993572806, 1.7569153596)


@register_activation(aten.gelu)
def _gelu(approximate: str) -> ActivationRule:
    if approximate == "tanh":
        return _gated(1.1289930687, 1.5159722747, 1.1755306626)
    return _gated(1.1289041452, 1.5156165808, 1.1741013054)


@register_activation(aten.mish)
def _mish() -> ActivationRule:
    return _gated(1.0884981613, 1.4020485673, 1.4145316855, slope=3 / 5)
