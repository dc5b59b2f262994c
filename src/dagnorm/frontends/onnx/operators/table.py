"""The table from ONNX operator to torch call, which the other files of this package fill.

An entry gets the `OnnxCall`, and then the operator's inputs in order, with None for one that is
left out. It raises `UnsupportedModelError` for a setting that it cannot compute.
"""

from collections.abc import Callable
from typing import TypeVar

from dagnorm.frontends.onnx.call import OnnxValue

Results = OnnxValue | tuple[OnnxValue | None, ...]
"""The first output, or a tuple of outputs in which None marks one that is not computed."""

_Entry = TypeVar("_Entry", bound=Callable[..., Results])

TORCH_CALLS: dict[str, Callable[..., Results]] = {}

BRANCH = "a branch or loop that depends on the input cannot be followed"
RANDOM = "it draws random numbers; export the model in eval mode"


def implements(*operators: str) -> Callable[[_Entry], _Entry]:
    """Return a decorator that enters a function as the torch call of some operators."""

    def register(function: _Entry) -> _Entry:
        TORCH_CALLS.update(dict.fromkeys(operators, function))
        return function

    return register
