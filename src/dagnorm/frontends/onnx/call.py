"""What a rule is given, and the tables that the rules enter themselves in.

A rule gets the `OnnxCall`, then the operator's inputs in order, with None for one left out. It
returns the value of the first output, or a tuple for all. A sequence is a list.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.onnx.file import require
from dagnorm.frontends.torch.signature import MAX_INPUT_SIZE
from dagnorm.network.ops import Node
from dagnorm.network.position_classes import Shape

MAX_TABLE = 2**24  # positions along one axis, or entries of a table of positions
EMPTY = "an empty tensor is read only where it is joined to others"
RANDOM = "it draws random numbers; export the model in eval mode"

Translation = Callable[..., Any]

RULES: dict[str, Translation] = {}
"""For an operator with an input that depends on the model's input."""
FOLDS: dict[str, Translation] = {}
"""For an operator whose inputs are all constants."""


@dataclass(frozen=True)
class OnnxCall:
    """One node of the file. Indexing gives an attribute, or its default in that opset, or None."""

    name: str
    version: int
    """The opset in which this form of the operator first appeared."""
    attributes: Mapping[str, Any]
    outputs: int
    dtype: torch.dtype
    """The float type that its inputs have in the file."""

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes.get(attribute)

    def setting(self, attribute: str, given: Value | None) -> Any:
        """Return a setting that was an attribute in older opsets, and is an input in newer ones."""
        return self[attribute] if given is None else as_numbers(given)


def rule(*names: str, constants: bool = False) -> Callable[[Translation], Translation]:
    """Enter a rule. With ``constants``, it also serves where all the inputs are constants."""

    def register(function: Translation) -> Translation:
        for table in (RULES, FOLDS) if constants else (RULES,):
            table.update(dict.fromkeys(names, function))
        return function

    return register


def as_numbers(value: Value) -> Any:
    """Return a size, index or setting as Python numbers."""
    if isinstance(value, Node):
        raise UnsupportedModelError("a size or index that depends on the input cannot be followed")
    check_table(value.example.numel())
    return value.example.tolist()


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    """Return distinct axes, counted from the front."""
    axes = list(axes)
    counted = [axis % rank for axis in axes if -rank <= axis < rank]
    require(len(set(counted)) == len(axes), f"{axes} are not distinct axes of a rank-{rank} tensor")
    return counted


def axis_of(axis: int, rank: int) -> int:
    return axes_of([axis], rank)[0]


def checked(sizes: Iterable[int], limit: int = MAX_INPUT_SIZE) -> Shape:
    """Return a shape, unless a tensor of that shape would be too large to make."""
    shape = tuple(map(int, sizes))
    require(min(shape, default=0) >= 0, f"it gives the shape {shape}")
    if math.prod(filter(None, shape)) > limit:
        raise UnsupportedModelError(f"it makes a tensor past the limit of {limit:,} entries")
    return shape


def check_table(*sizes: int) -> None:
    checked(sizes, MAX_TABLE)
