"""Running a model in eval mode and leaving no trace on it, and noticing when it has changed."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from dagnorm.network.constants import without_autocast

Observer = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]

_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel
_BATCH_NORM = torch.ops.aten.native_batch_norm.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PLAIN = bool, int, float, complex, str, type(None), torch.dtype, np.generic


@contextmanager
def undisturbed(model: nn.Module, observer: Observer | None = None) -> Iterator[None]:
    """Run a block with the model in eval mode, outside autograd, autocast and any wrapper.

    Afterwards, also after an error, its flags, attributes, hooks and tensors and the random state
    are as they were. ``observer(op, args, kwargs)`` runs each ATen op in place of the dispatcher.
    """
    modules = list(model.modules())
    tensors = [tensor for module in modules for _, tensor in own_tensors(module, nested=True)]
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(without_autocast())
        stack.enter_context(_random_state_kept(tensors))
        stack.callback(snapshot(modules))
        if "torch._dynamo" in sys.modules:  # otherwise nothing has been compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modules:
            # Not model.eval(): an override of train() may merge adapters into the weights.
            if isinstance(module, torch.jit.ScriptModule):
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            elif "training" in vars(module):
                vars(module)["training"] = False
            if isinstance(module, _WRAPPERS):  # their forward scatters, or waits for other ranks
                vars(module)["forward"] = module.module
        guard = _Guard(tensors, observer)
        stack.callback(guard.restore)
        with guard:
            yield


def snapshot(modules: Sequence[nn.Module]) -> Callable[[], None]:
    """Return a function that puts back the attributes, parameters, buffers and hooks of now."""
    holders: list[Any] = [vars(module) for module in modules]
    holders += [v for own in holders for v in own.values() if isinstance(v, dict | list | set)]
    copies = [holder.copy() if holder else () for holder in holders]

    def restore() -> None:
        for holder, copy in zip(holders, copies, strict=True):
            if holder or copy:
                holder.clear()
                (holder.extend if isinstance(holder, list) else holder.update)(copy)

    return restore


def own_tensors(module: nn.Module, *, nested: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's parameters, buffers and tensor attributes, and maybe those in lists."""
    for group in module._parameters, module._buffers, vars(module):
        for name, value in group.items():
            if name in _BOOKKEEPING:
                continue
            if isinstance(value, Tensor):
                yield name, value
            elif nested and type(value) in (list, tuple, dict) and value and name[0] != "_":
                items = value.values() if isinstance(value, dict) else value
                yield from ((name, item) for item in items if isinstance(item, Tensor))


def storage_id(tensor: Tensor) -> int | None:
    """Identify the memory of an ordinary tensor. A sparse, quantised or wrapped one has none."""
    wrapped = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wrapped or tensor.layout != torch.strided or tensor.is_quantized:
        return None
    return tensor.untyped_storage()._cdata


def written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the arguments whose entries an op overwrites."""
    if not _written_slots(op) or (op is _BATCH_NORM and not args[5]):  # that is, not training
        return []
    found = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_slots(op)]
    flat = [item for arg in found for item in (arg if isinstance(arg, list | tuple) else [arg])]
    return [item for item in flat if isinstance(item, Tensor)]


def fingerprint(model: nn.Module) -> list[Any]:
    """Describe all of a model but the values in its tensors and its train flags."""
    first_seen: dict[int, int] = {}

    def mark(value: Any, depth: int) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor):
            return Tensor
        if depth and isinstance(value, list | tuple):
            return [mark(item, depth - 1) for item in value]
        if depth and isinstance(value, dict):
            return [(key, mark(item, depth - 1)) for key, item in value.items()]
        if isinstance(value, np.ndarray):
            return value.tobytes()
        settings = {} if isinstance(value, nn.Module) else getattr(value, "__dict__", {})
        return id(value), [item for item in settings.values() if isinstance(item, _PLAIN)]

    marks: list[Any] = [
        *module_hooks._global_forward_hooks,
        *module_hooks._global_forward_pre_hooks,
    ]
    for module in model.modules():
        marks += type(module), id(module), [*module._modules.keys()]
        marks += [*module._forward_hooks], [*module._forward_pre_hooks]
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None:
                tie = first_seen.setdefault(id(tensor), len(first_seen))
                marks.append((name, tie, tensor.shape, tensor.dtype, tensor.device))
        if not isinstance(module, _WRAPPERS):
            own = vars(module)
            marks.append({name: mark(own[name], 2) for name in own.keys() - _BOOKKEEPING})
        marks.append([id(child) for child in module._modules.values()])
    return marks


_BOOKKEEPING = frozenset(vars(nn.Module()))


class _Guard(TorchDispatchMode):
    """Saves the memory of a model's tensor just before its forward first writes there."""

    def __init__(self, tensors: Sequence[Tensor], observer: Observer | None) -> None:
        super().__init__()
        self.observer = observer
        memory = list(map(storage_id, tensors))
        self.tensors = [(t, t.data) for t, own in zip(tensors, memory, strict=True) if own]
        self.unsaved = set(memory) - {None}
        self.saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # compilation is off already, and importing Dynamo takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):  # these arrive whole on tensors that were made in inference mode
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        for tensor in written(op, args, kwargs):
            if storage_id(tensor) in self.unsaved:
                self.unsaved.remove(storage_id(tensor))
                self.saved.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        return self.observer(op, args, kwargs) if self.observer else op(*args, **kwargs)

    def restore(self) -> None:
        for storage, contents in self.saved:
            if storage.nbytes() != contents.nbytes():  # memory shared with NumPy cannot resize
                storage.resize_(contents.nbytes())
            storage.copy_(contents)
        for tensor, data in self.tensors:
            if tensor.data_ptr() != data.data_ptr() or tensor.stride() != data.stride():
                tensor.data = data


@cache
def _is_composite(op: Any) -> bool:
    """Ask the dispatcher alone: the compiler registers decompositions that eager mode skips."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return op.namespace == "aten" and has_kernel(op.name(), _COMPOSITE)


@cache
def _written_slots(op: Any) -> list[tuple[int, str]]:
    if torch.Tag.inplace_view in op.tags:
        return []
    # Batch norm may update its running statistics, though its schema does not say so.
    return [
        (i, argument.name)
        for i, argument in enumerate(op._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or argument.name.startswith("running_")
    ]


@contextmanager
def _random_state_kept(tensors: Sequence[Tensor]) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng({tensor.device for tensor in tensors if tensor.is_cuda}):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
