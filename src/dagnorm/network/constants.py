"""Tensors that do not depend on the input: parameters, buffers, and what is computed from them.

A `Constant` is a recipe, not a value. Each use of a network runs the recipes again on the model's
live tensors, so masks, weight norm and ``W + BA`` are always current and stay differentiable.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from dagnorm._common.errors import DagnormError
from dagnorm.network.position_classes import Shape

serials = itertools.count()
"""Numbers nodes and constants as they are made. Sorting by them puts each after its inputs."""


@dataclass(eq=False, repr=False)
class Constant:
    """``function(*args, **kwargs)``, where any argument may be another constant."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Its value during capture. A plain default would be a class attribute, and hide `__getattr__`.
    example: Any = field(default_factory=lambda: None)
    name: str | None = None  # set on a tensor that is read from the model
    trainable: bool = False  # a parameter, or computed from one
    copies: bool = False  # it only moves the entries of its first argument
    stands_for: Constant | None = None  # a tensor of the same size that is credited with its share
    shape: Shape = ()
    serial: int = field(default_factory=serials.__next__)

    def __post_init__(self) -> None:
        self.inputs: tuple[Constant, ...] = ()
        if self.args or self.kwargs:
            self.inputs = tuple(constants_in([*self.args, *self.kwargs.values()]))
            self.trainable = self.trainable or any(source.trainable for source in self.inputs)
        if isinstance(self.example, Tensor):
            self.shape = tuple(self.example.shape)

    @classmethod
    def of(cls, tensor: Tensor, name: str | None = None, *, trainable: bool = False) -> Constant:
        """Return the constant that is always this very tensor."""
        return cls(lambda: tensor, example=tensor, name=name, trainable=trainable)

    @classmethod
    def derived(cls, function: Callable[..., Tensor], *args: Any, **fields: Any) -> Constant:
        """Return ``function(*args)`` as a recipe. Given its ``shape``, it runs only on demand."""
        constant = cls(function, args, **fields)
        del constant.example  # so that `__getattr__` computes it on first use
        if "shape" not in fields:
            constant.shape = tuple(constant.example.shape)
        return constant

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "example":
                raise AttributeError(name)
            self.example = self.function(*_substitute(self.args, lambda source: source.example))
            return self.example

    def run(self, values: Values) -> Any:
        """Return its value, given those of its inputs."""
        if not self.inputs:
            return self.function(*self.args, **self.kwargs)
        value_of = values.__getitem__
        args = [
            values[arg] if type(arg) is Constant else _substitute(arg, value_of)
            for arg in self.args
        ]
        if not self.kwargs:
            return self.function(*args)
        return self.function(*args, **{k: _substitute(a, value_of) for k, a in self.kwargs.items()})

    @property
    def origin(self) -> Constant:
        """The constant whose entries these are, after undoing views and copies."""
        constant = self
        while constant.copies:
            constant = constant.inputs[0]
        return constant

    def credit_only_parameter(self) -> None:
        """If this is one parameter times a mask or a fixed number, credit its saliency to that."""
        trained = [source for source in self.inputs if source.trainable]
        if len(trained) == 1 and trained[0].shape == self.shape:
            self.stands_for = trained[0]

    def push_forward(self, tensor: Tensor) -> Tensor:
        """Move the entries of a tensor shaped like `origin` as this constant's were moved."""
        if not self.copies:
            return tensor
        return self.run({self.inputs[0]: self.inputs[0].push_forward(tensor)})

    def pull_back(self, amounts: Tensor) -> Tensor:
        """Add up an amount for each entry at the entries of `origin` that they came from."""
        if not self.copies:
            return amounts
        with torch.inference_mode(False), torch.enable_grad():
            start = torch.zeros(self.origin.shape).to(amounts).requires_grad_()
            moved = self.push_forward(start)
            return torch.autograd.grad(moved, start, amounts.to(moved))[0]

    @property
    def names(self) -> list[str]:
        """The model's tensors that this one is computed from."""
        return [constant.name for constant in ancestry([self]) if constant.name is not None]


Values = dict[Constant, Any]


class _Linked(Protocol):
    """A node or a constant."""

    @property
    def serial(self) -> int: ...
    @property
    def inputs(self) -> Sequence[Self]: ...


_L = TypeVar("_L", bound=_Linked)


def ancestry(ends: Iterable[_L], stop: Callable[[_L], bool] | None = None) -> list[_L]:
    """Return ``ends`` and all that they depend on, each after its inputs."""
    found: set[_L] = set()
    pending = list(ends)
    while pending:
        item = pending.pop()
        if item not in found and not (stop and stop(item)):
            found.add(item)
            pending.extend(item.inputs)
    return sorted(found, key=lambda item: item.serial)


def evaluate(
    program: Sequence[Constant], read: Callable[[Constant, Tensor], Tensor] | None = None
) -> Values:
    """Run recipes in order. ``read`` may replace each tensor that comes from the model."""
    values: Values = {}
    with without_autocast():
        for constant in program:
            value = constant.run(values)
            if read is not None and not constant.inputs:
                value = read(constant, value)
            values[constant] = value
    return values


@contextmanager
def without_autocast() -> Iterator[None]:
    """Switch autocast off, so that a result does not depend on where it was asked for."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def not_finite(values: Values, weights: Iterable[Constant]) -> DagnormError:
    """Return the error that names the first NaN or infinite tensor behind an edge weight."""

    def broken(constant: Constant) -> bool:
        value = values[constant]
        return isinstance(value, Tensor) and not bool(value.isfinite().all())

    remedy = "Load other weights, or go back to a checkpoint from before training diverged."
    for weight in filter(broken, weights):
        for source in filter(broken, ancestry([weight])):
            if source.name is not None:
                return DagnormError(f"{source.name} holds a NaN or infinite value. {remedy}")
        if behind := ", ".join(weight.names):
            return DagnormError(f"The weight computed from {behind} is NaN or infinite. {remedy}")
    return DagnormError(
        "A constant in the model's code is NaN or infinite. An infinite fill can be measured only "
        "where a maximum or minimum reads it directly; use a finite one elsewhere."
    )


def constants_in(arg: object) -> Iterator[Constant]:
    """Yield the constants in an argument, which may be a nested list or tuple."""
    if isinstance(arg, Constant):
        yield arg
    elif isinstance(arg, list | tuple):
        for item in arg:
            yield from constants_in(item)


def _substitute(arg: Any, value_of: Callable[[Constant], Any]) -> Any:
    """Return an argument with each constant in it replaced by its value."""
    if isinstance(arg, Constant):
        return value_of(arg)
    if type(arg) in (list, tuple):
        return [_substitute(item, value_of) for item in arg]
    return arg
