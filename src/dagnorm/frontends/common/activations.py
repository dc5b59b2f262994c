"""Which ops and modules count as activations, and the rules of the built-in ones.

The built-in ones register as a user's do. docs/background/theory.md derives their rules, whose
decimals are rounded up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, UnsupportedModelError, first_line
from dagnorm.frontends.common import refusal
from dagnorm.network.constants import Constant
from dagnorm.network.devices import in_float64
from dagnorm.network.ops import Activation, Node
from dagnorm.network.ops.nonlinear import RELU
from dagnorm.network.rule import ActivationRule

RuleFunction = Callable[..., ActivationRule]
_R = TypeVar("_R", bound=RuleFunction)
_Number = float | Tensor
aten = torch.ops.aten

SOFTPLUS_THRESHOLD = 20
"""Past this, PyTorch's softplus is the identity. A lower threshold would be a visible jump."""

_LOG_2 = math.log(2)
_FIELDS = "lipschitz", "bend", "moment", "slope", "at_zero"
# What a grid shows may exceed a registered rule by this much, through rounding.
_RELATIVE_SLACK, _ABSOLUTE_SLACK = 1e-3, 1e-6


@dataclass(frozen=True)
class _Entry:
    function: Callable[..., Tensor]
    rule: RuleFunction
    name: str = ""


_OPS: dict[str, _Entry] = {}
_MODULES: dict[type[nn.Module], RuleFunction] = {}


def register_activation(target: Any) -> Callable[[_R], _R]:
    """Return a decorator that teaches `capture` a continuous, entrywise activation.

    ``target`` is an ``nn.Module`` class, a torch function such as ``torch.atan``, or an op under
    ``torch.ops``. The decorated function returns an `ActivationRule`. It is given the module, or
    else the op's arguments after the tensor. Each capture tests the rule on a grid, and refuses
    one that is visibly too small.
    """
    is_module = isinstance(target, type) and issubclass(target, nn.Module)
    packet = None if is_module else _find_op(target)

    def register(rule: _R) -> _R:
        if packet is None:
            _MODULES[target] = rule
        else:
            _OPS[op_name(packet)] = _Entry(_positional(packet), rule, op_name(packet))
        return rule

    return register


def op_name(packet: Any) -> str:
    """Return the name under which an op has its rule. Its in-place form has the same."""
    return str(packet).removeprefix("aten.").removesuffix("_")


def is_activation(name: str) -> bool:
    return name in _OPS


def activation(name: str, node: Node, *arguments: Any) -> Node:
    """Apply a registered op to a node."""
    if not isinstance(node, Node) or any(isinstance(argument, Node) for argument in arguments):
        raise UnsupportedModelError("the settings of an activation may not depend on the input")
    return _activation_node(_OPS[name], node, arguments, learned=False)


def module_rule(module: nn.Module) -> RuleFunction | None:
    """Return the rule of a module's class, or of a base class whose forward it inherits."""
    if not _MODULES:
        return None
    kind = type(module)
    for base in kind.__mro__:
        if issubclass(base, nn.Module) and base in _MODULES and base.forward is kind.forward:
            return _MODULES[base]
    return None


def module_activation(module: nn.Module, node: Node) -> Node:
    """Apply a registered module to a node."""
    rule = module_rule(module)
    assert rule is not None

    def function(x: Tensor) -> Tensor:
        # Flat, so that a module that is not entrywise fails the capture's check.
        return type(module).forward(module, x.flatten().clone()).view(x.shape)

    learned = bool([*module.parameters(), *module.buffers()])
    return _activation_node(_Entry(function, lambda: rule(module)), node, (), learned=learned)


def _activation_node(
    entry: _Entry, node: Node, arguments: tuple[Any, ...], *, learned: bool
) -> Node:
    """``learned`` says that the activation has weights, so its value at 0 may change later."""
    examples = [in_float64(a.example) if isinstance(a, Constant) else a for a in arguments]
    rule = entry.rule(*examples)
    if not isinstance(rule, ActivationRule):
        raise DagnormError(f"A registered rule must return an ActivationRule, not {rule!r}.")
    is_built_in = entry.name and entry.rule.__module__ == __name__
    if not is_built_in:
        _check_rule(lambda x: entry.function(x, *examples), rule)
    offsets = rule.at_zero, rule.moment
    has_offset = learned or any(isinstance(part, Tensor) or part != 0 for part in offsets)
    op = Activation(entry.function, entry.rule, arguments, has_offset, rule is RELU, entry.name)
    return Node(op, (node,), node.shape)


def _check_rule(function: Callable[[Tensor], Tensor], rule: ActivationRule) -> None:
    """Refuse a rule that claims less than the chords of a grid show."""
    # The grid is dense near 0, where activations bend, and reaches to ±74.
    right = torch.linspace(1e-4, 5, 2001, dtype=torch.float64).sinh()
    grid = torch.cat([-right.flip(0), right.new_zeros(1), right])
    try:
        values = function(grid.clone())
        slopes = values.diff() / grid.diff()
        claimed = {name: abs(float(getattr(rule, name))) for name in _FIELDS}
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise UnsupportedModelError(
            "a registered activation must take a float64 vector, and its rule must hold single "
            f"numbers ({first_line(error)})"
        ) from error
    turns = slopes.diff().abs()
    beside_zero = slopes[len(right) - 1 : len(right) + 1]
    seen = {
        "lipschitz": slopes.abs().max(),
        "bend": turns.sum(),
        "moment": (turns * grid[1:-1].abs()).sum(),
        "slope": slopes.new_zeros(()).clamp(beside_zero.min(), beside_zero.max()).abs(),
        "at_zero": values[len(right)].abs(),
    }
    for part, least in seen.items():
        if not float(least) * (1 - _RELATIVE_SLACK) - _ABSOLUTE_SLACK <= claimed[part]:
            raise UnsupportedModelError(
                f"its registered rule gives {part}={claimed[part]:g}, but the function needs at "
                f"least {float(least):g}"
            )


def _find_op(target: Any) -> Any:
    """Return the op under ``torch.ops``, with all its overloads, that a target stands for."""
    op = getattr(target, "_opoverload", target)  # the result of torch.library.custom_op
    op = getattr(op, "overloadpacket", op)
    if not hasattr(op, "overloads") and str(getattr(op, "__module__", "")).startswith("torch"):
        op = getattr(torch.ops.aten, getattr(op, "__name__", "?"), None)
    if not hasattr(op, "overloads") or op.default._can_decompose():
        raise DagnormError(
            f"{target!r} is not a single PyTorch op, so a capture would not see it run. Call it "
            "from the forward of an nn.Module class, and register that class."
        )
    return op


def _positional(packet: Any) -> Callable[..., Tensor]:
    """Return an op as a function whose arguments are all positional, and which has one result."""
    schema = packet.default._schema.arguments

    def function(*values: Any) -> Tensor:
        pairs = list(zip(schema, values, strict=False))
        named = {argument.name: value for argument, value in pairs if argument.kwarg_only}
        result = packet(*(value for argument, value in pairs if not argument.kwarg_only), **named)
        return result if isinstance(result, Tensor) else result[0]

    return function


def _rule(
    lipschitz: _Number, bend: _Number, moment: _Number, slope: _Number, at_zero: _Number
) -> ActivationRule:
    """Take a rule's numbers by position, which keeps the table below short."""
    return ActivationRule(
        lipschitz=lipschitz, bend=bend, moment=moment, slope=slope, at_zero=at_zero
    )


_WITHOUT_SETTINGS = {
    aten.relu: RELU,
    aten.abs: _rule(1, 2, 0, 0, 0),
    aten.tanh: _rule(1, 2, 2, 1, 0),
    aten.sigmoid: _rule(1 / 4, 1 / 2, 1, 1 / 4, 1 / 2),
    aten.log_sigmoid_forward: _rule(1, 1, 2 * _LOG_2, 1 / 2, _LOG_2),
    aten.hardsigmoid: _rule(1 / 6, 1 / 3, 1, 1 / 6, 1 / 2),
    aten.hardswish: _rule(3 / 2, 3, 6, 1 / 2, 0),
    aten.silu: _rule(1.0998393202, 1.3993572806, 1.7569153596, 1 / 2, 0),
    aten.mish: _rule(1.0884981613, 1.4020485673, 1.4145316855, 3 / 5, 0),
}
for _op, _fixed in _WITHOUT_SETTINGS.items():
    register_activation(_op)(lambda rule=_fixed: rule)


@register_activation(aten.gelu)
def _gelu(approximate: str) -> ActivationRule:
    if approximate == "tanh":
        return _rule(1.1289930687, 1.5159722747, 1.1755306626, 1 / 2, 0)
    return _rule(1.1289041452, 1.5156165808, 1.1741013054, 1 / 2, 0)


@register_activation(aten.leaky_relu)
def _leaky_relu(a: float) -> ActivationRule:
    return _rule(max(1, abs(a)), abs(1 - a), 0, min(max(a, 0), 1), 0)


@register_activation(aten._prelu_kernel)
def _prelu(a: Tensor) -> ActivationRule:
    return _rule(a.abs().clamp(min=1), (1 - a).abs(), 0, a.clamp(0, 1), 0)


@register_activation(aten.clamp)
def _clamp(low: _Number | None, high: _Number | None) -> ActivationRule:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return _clamp_tensors(low, high)
    return _clamp_numbers(low, high)


@lru_cache(maxsize=256)
def _clamp_numbers(low: float | None, high: float | None) -> ActivationRule:
    if low == 0 and high in (None, math.inf):
        return RELU
    return ActivationRule(**{k: v.item() for k, v in vars(_clamp_tensors(low, high)).items()})


def _clamp_tensors(low: _Number | None, high: _Number | None) -> ActivationRule:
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


@register_activation(aten.softplus)
def _softplus(beta: float, threshold: float) -> ActivationRule:
    if threshold < SOFTPLUS_THRESHOLD or beta == 0:
        raise UnsupportedModelError(
            "softplus jumps at its threshold; use one of at least 20, and a beta other than 0"
        )
    at_zero = _LOG_2 / abs(beta)
    return ActivationRule(lipschitz=1, bend=1, moment=2 * at_zero, slope=1 / 2, at_zero=at_zero)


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
