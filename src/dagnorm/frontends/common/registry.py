"""Which ops and modules count as activations. The built-in ones register as a user's do."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dagnorm.errors import DagnormError, UnsupportedModelError, first_line
from dagnorm.network.constants import Constant
from dagnorm.network.devices import in_float64
from dagnorm.network.ops import Activation, Node
from dagnorm.network.ops.nonlinear import RELU
from dagnorm.network.rule import ActivationRule

RuleFunction = Callable[..., ActivationRule]
_R = TypeVar("_R", bound=RuleFunction)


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
    packet = None if is_module else _packet(target)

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
    return _applied(_OPS[name], node, arguments, learned=False)


def module_rule(module: nn.Module) -> RuleFunction | None:
    """Return the rule of a module's class, or of a base class whose forward it inherits."""
    if not _MODULES:
        return None
    kind = type(module)
    bases = (base for base in kind.__mro__ if base in _MODULES and base.forward is kind.forward)
    return _MODULES.get(next(bases, nn.Module))


def module_activation(module: nn.Module, node: Node) -> Node:
    """Apply a registered module to a node."""
    rule = module_rule(module)
    assert rule is not None

    def function(x: Tensor) -> Tensor:
        # Flat, so that a module that is not entrywise fails the capture's check.
        return type(module).forward(module, x.flatten().clone()).view(x.shape)

    learned = bool([*module.parameters(), *module.buffers()])
    return _applied(_Entry(function, lambda: rule(module)), node, (), learned=learned)


def _applied(entry: _Entry, node: Node, arguments: tuple[Any, ...], *, learned: bool) -> Node:
    examples = [in_float64(a.example) if isinstance(a, Constant) else a for a in arguments]
    rule = entry.rule(*examples)
    if not isinstance(rule, ActivationRule):
        raise DagnormError(f"A registered rule must return an ActivationRule, not {rule!r}.")
    if entry.rule.__module__ != "dagnorm.frontends.common.activations":  # the tests cover ours
        _check(lambda x: entry.function(x, *examples), rule)
    offsets = rule.at_zero, rule.moment
    has_offset = learned or any(isinstance(part, Tensor) or part != 0 for part in offsets)
    op = Activation(entry.function, entry.rule, arguments, has_offset, rule is RELU, entry.name)
    return Node(op, (node,), node.shape)


def _check(function: Callable[[Tensor], Tensor], rule: ActivationRule) -> None:
    """Refuse a rule that claims less than the chords of a grid show."""
    right = torch.linspace(1e-4, 5, 2001, dtype=torch.float64).sinh()
    grid = torch.cat([-right.flip(0), right.new_zeros(1), right])
    try:
        values = function(grid.clone())
        slopes = values.diff() / grid.diff()
        claimed = {part.name: abs(float(getattr(rule, part.name))) for part in fields(rule)}
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise UnsupportedModelError(
            "a registered activation must take a float64 vector, and its rule must hold single "
            f"numbers ({first_line(error)})"
        ) from error
    turns, near = slopes.diff().abs(), slopes[len(right) - 1 : len(right) + 1]
    seen = {
        "lipschitz": slopes.abs().max(),
        "bend": turns.sum(),
        "moment": (turns * grid[1:-1].abs()).sum(),
        "slope": near.new_zeros(()).clamp(near.min(), near.max()).abs(),
        "at_zero": values[len(right)].abs(),
    }
    for part, least in seen.items():
        if not float(least) * (1 - 1e-3) - 1e-6 <= claimed[part]:
            raise UnsupportedModelError(
                f"its registered rule gives {part}={claimed[part]:g}, but the function needs at "
                f"least {float(least):g}"
            )


def _packet(target: Any) -> Any:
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
