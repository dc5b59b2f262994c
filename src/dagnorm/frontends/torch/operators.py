"""PyTorch's ATen operators and the private parts of PyTorch that a capture relies on."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from dagnorm._common.errors import DagnormError
from dagnorm.frontends.common.activations import op_name

_PRIVATE_API = (
    "_C.DispatchKey.CompositeImplicitAutograd",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._jit_debug_module_iterators",
    "jit.ScriptModule",
    "jit.optimized_execution",
    "nn.Module._call_impl",
    "nn.modules.module._global_forward_hooks",
    "nn.modules.module._global_forward_pre_hooks",
    "ops.aten.relu.default._op_dk",
    "ops.aten.relu.default._schema",
    "UntypedStorage._cdata",
    "UntypedStorage._weak_ref",
    "utils._python_dispatch.TorchDispatchMode",
    "utils._pytree.tree_map_only",
)
BATCH_NORM_TRAINING = 5  # the position of the flag among the arguments of native_batch_norm


class Operator:
    """What a capture needs to know about an ATen operator, read once from its schema."""

    def __init__(self, op: Any) -> None:
        schema = op._schema
        self.op, self.name = op, op_name(op.overloadpacket)
        self.shown = _display_name(self.name)
        self.defaults = {argument.name: argument.default_value for argument in schema.arguments}
        self.keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
        self.outs = [argument.name for argument in schema.arguments if argument.is_out]
        self.returns = len(schema.returns)
        self.returns_one = self.returns == 1 and "List" not in str(schema.returns[0].type)
        self.is_mutable: bool = schema.is_mutable
        self.is_view: bool = op.is_view or torch.Tag.inplace_view in op.tags
        # PyTorch adds a detach wherever someone holds on to a new tensor, as a trace does.
        self.is_detach = self.name == "detach"
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in op.tags
        # Ask the dispatcher alone: the compiler registers decompositions that eager mode skips.
        self.is_composite = op.namespace == "aten" and (
            torch._C._dispatch_has_kernel_for_dispatch_key(
                op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
            )
        )
        # Batch norm may update its running statistics, though its schema does not say so.
        self._written = [
            (i, argument.name)
            for i, argument in enumerate(schema.arguments)
            if (argument.alias_info and argument.alias_info.is_write and not self.is_view)
            or argument.name.startswith("running_")
        ]

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments by name, in schema order, with the defaults filled in."""
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return the arguments whose entries it overwrites."""
        if not self._written:
            return []
        if self.name == "native_batch_norm" and not args[BATCH_NORM_TRAINING]:
            return []
        return tensors_in([args[i] if i < len(args) else kwargs.get(k) for i, k in self._written])

    def targets(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return the arguments that it puts its results in."""
        return self.written(args, kwargs) if self.is_mutable and self.shown != "batch_norm" else []

    def on_copies(self, *args: Any, **kwargs: Any) -> Any:
        """Run it on copies of its tensors, so that those given stay as they are."""
        args, kwargs = torch.utils._pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
        result = self.op(*args, **kwargs)
        return self.written(args, kwargs) if result is None else result

    def results(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Run it without side effects, and return all the tensors that it gives."""
        return tensors_in((self.on_copies if self.is_mutable else self.op)(*args, **kwargs))


describe = cache(Operator)


def _display_name(name: str) -> str:
    """Return an operator's name as users know it."""
    if "batch_norm" in name:
        return "batch_norm"
    known = {"addmm": "linear", "mm": "matmul", "bmm": "matmul", "_to_copy": "to"}
    return known.get(name) or re.sub(
        r"^_*(native_)?|_(with_indices|kernel|forward|for_cpu)$", "", name
    )


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return []


def private(name: str) -> Any:
    """Return ``torch.<name>``, which PyTorch is free to remove."""
    try:
        return reduce(getattr, name.split("."), torch)
    except AttributeError:
        raise DagnormError(
            f"dagnorm follows a model through torch.{name}, which PyTorch {torch.__version__} "
            "does not have. Upgrade dagnorm, or install PyTorch 2.14, with which it was tested."
        ) from None


def require_internals() -> None:
    for name in _PRIVATE_API:
        private(name)
