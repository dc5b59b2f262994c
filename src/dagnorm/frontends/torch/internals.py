"""The private parts of PyTorch that a capture rests on, and the message when one has gone."""

from functools import reduce
from typing import Any

import torch

from dagnorm.errors import DagnormError

_NEEDED = (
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
    for name in _NEEDED:
        private(name)
