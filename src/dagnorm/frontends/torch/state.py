"""Running a model in eval mode and undoing its side effects."""

import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm.frontends.torch.operators import Operator, describe, private, require_internals
from dagnorm.frontends.torch.snapshot import WRAPPERS, Snapshot
from dagnorm.network.constants import without_autocast

Observer = Callable[[Operator, Sequence[Any], Mapping[str, Any]], Any]

LOCK = threading.RLock()
"""Held while any model is run or inspected, since models share modules and the random state."""


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Run a block in the model's `Sandbox`."""
    with LOCK, (sandbox := Sandbox(model)).running():
        sandbox.call_own_eval()
        yield


class Sandbox:
    """A model that can be run several times, each time from the state that it has now."""

    def __init__(self, model: nn.Module) -> None:
        require_internals()
        self.model, self.snapshot = model, Snapshot(model)
        self.modules = self.snapshot.modules
        memory = [(tensor, storage_id(tensor)) for tensor in self.snapshot.tensors]
        self.memory = {id(tensor): key for tensor, key in memory if key}
        """The `storage_id` of each tensor, by its own id."""
        # A forward may also point a tensor at other memory, or switch its gradient off.
        self._tensors = [(t, t.data, _placement(t), t.requires_grad) for t, key in memory if key]
        groups = (own for m in self.modules.values() for own in (m._parameters, m._buffers))
        self.registered = [t for own in groups for _, t in own.items() if t is not None]
        self.registered.sort(key=lambda tensor: not isinstance(tensor, nn.Parameter))
        """The parameters, and then the buffers."""
        self._devices = {tensor.device for tensor, _ in memory if tensor.is_cuda}
        self._training = [m for m in self.modules.values() if getattr(m, "training", False)]
        self._has_own_eval = bool(self._training) and any(map(_has_own_eval, self.modules.values()))
        # Bypass a wrapper's forward, which would split the batch or wait for other processes.
        self._forwards = {m: m.module for m in self.modules.values() if isinstance(m, WRAPPERS)}

    @contextmanager
    def running(
        self, observer: Observer | None = None, forwards: Mapping[Any, Any] | None = None
    ) -> Iterator[None]:
        """Run a block with the model in eval mode, outside autograd, autocast and any wrapper.

        Afterwards, also after an error, the model and the random state are as they were.
        ``observer`` runs each ATen op in place of the dispatcher, and ``forwards`` stand in for
        those of some modules.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(without_autocast())
            stack.enter_context(torch.jit.optimized_execution(False))  # fused ops cannot be seen
            stack.enter_context(_random_state_kept(self._devices))
            if "torch._dynamo" in sys.modules:  # otherwise nothing has been compiled
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            writes = _WriteRecorder(set(self.memory.values()), observer)
            stack.callback(self._restore, writes)
            self._set_training(self._has_own_eval)  # if so, `call_own_eval` leaves training mode
            for module, forward in {**self._forwards, **(forwards or {})}.items():
                vars(module)["forward"] = forward
            with writes:
                yield

    def call_own_eval(self) -> None:
        """Within `running`, call ``eval()`` if the model has its own code for that.

        Such code may switch to averaged weights, or merge adapters. Like the forward, it is
        traced, and what it changes is put back.
        """
        if self._has_own_eval:
            try:
                self.model.eval()
            except NotImplementedError:  # an exported program has one mode
                self._set_training(False)

    def _set_training(self, training: bool) -> None:
        for module in self._training:
            if isinstance(module, torch.jit.ScriptModule):
                module.training = training
            elif "training" in vars(module):
                vars(module)["training"] = training

    def _restore(self, writes: "_WriteRecorder") -> None:
        self._set_training(True)  # the snapshot would too, but takes longer once anything differs
        self.snapshot.restore()
        for storage, contents in writes.saved:
            if storage.nbytes() != contents.nbytes():  # memory shared with NumPy cannot resize
                storage.resize_(contents.nbytes())
            storage.copy_(contents)
        for tensor, data, placement, requires_grad in self._tensors:
            if _placement(tensor) != placement:
                tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad


def _has_own_eval(module: nn.Module) -> bool:
    kind, own = type(module), vars(module)
    overridden = kind.train is not nn.Module.train or kind.eval is not nn.Module.eval
    return overridden or "train" in own or "eval" in own


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's parameters, buffers and tensor attributes."""
    groups: list[Any] = [module._parameters, module._buffers, vars(module)]
    for group in groups:
        yield from [item for item in group.items() if issubclass(type(item[1]), Tensor)]


def storage_id(tensor: Tensor) -> int | None:
    """Identify the memory of an ordinary tensor. A sparse, quantised or wrapped one has none."""
    wrapped = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wrapped or tensor.layout is not torch.strided or tensor.is_quantized:
        return None
    return tensor.untyped_storage()._cdata


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def observed(observer: Observer) -> AbstractContextManager[object]:
    """Hand each ATen op in a block to an observer, where there is no model to protect."""
    return _WriteRecorder(set(), observer)


class _WriteRecorder(private("utils._python_dispatch.TorchDispatchMode")):  # type: ignore[misc]
    """Saves the memory of a model's tensor just before its forward first writes there."""

    def __init__(self, memory: set[int], observer: Observer | None) -> None:
        super().__init__()
        self.observer, self.unsaved = observer, memory
        self.saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # compilation is off already, and importing Dynamo takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = describe(op), kwargs or {}
        if operator.is_composite:  # these arrive whole on tensors that were made in inference mode
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        for tensor in operator.written(args, kwargs):
            if (key := storage_id(tensor)) in self.unsaved:
                self.unsaved.remove(key)
                self.saved.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        return self.observer(operator, args, kwargs) if self.observer else op(*args, **kwargs)


@contextmanager
def _random_state_kept(devices: set[torch.device]) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
