"""Running a model's forward with hooks on its operators, functions and outputs."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from dagnorm.frontends.common import activations
from dagnorm.frontends.torch.operators import Operator
from dagnorm.frontends.torch.signature import Signature, drop_empty
from dagnorm.frontends.torch.state import Sandbox

_READS_VALUES = frozenset(["numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_"])
_READS_MEMORY = frozenset(
    ["data_ptr", "untyped_storage", "storage", "__deepcopy__", "__reduce_ex__"]
)
_GRADIENT_HOOKS = frozenset(["register_hook", "register_post_accumulate_grad_hook", "retain_grad"])


class Watcher:
    """Runs a model with a hook at each call. Subclasses see the same calls in the same order."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.activation_modules = list(filter(activations.module_rule, sandbox.modules.values()))
        self.sees_functions = True  # off is faster, and safe if no call needs `_Functions`
        self.in_function = False  # within a torch function that Python called
        self.paused = False  # while a hook runs, whose own tensor operations are not the model's

    def on_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run an ATen operator."""
        return operator.op(*args, **kwargs)

    def on_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        """Run a module that is registered as an activation."""
        return type(module).forward(module, x)

    def on_escape(self, tensor: Tensor, call: str, by_value: bool) -> None:
        """Note that Python reads a tensor's values, or its memory, past the dispatcher."""

    def on_function(self, name: str, args: Sequence[Any]) -> None:
        """Note that the model's code calls a torch function or reads a tensor's attribute."""

    def treats_as_one_op(self, module: nn.Module, x: Tensor) -> bool:
        """Whether a registered module's call counts as one, or is followed op by op."""
        return True

    def before_call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors that the model gets: copies, since it may write to them."""
        return [x.clone() for x in inputs]

    def on_output(self, tensor: Tensor) -> Any:
        """Return a copy, since the output may share memory that the sandbox is about to restore."""
        return tensor.clone()

    def outputs(self, signature: Signature, inputs: Sequence[Tensor]) -> list[Any]:
        """Run the model, and return what `on_output` keeps of each output."""
        forwards = {module: partial(self._activation, module) for module in self.activation_modules}
        functions = _Functions(self) if self.sees_functions else nullcontext()
        with self.sandbox.running(self._operator, forwards), functions:
            copies = self.unrecorded(self.before_call, inputs)
            self.sandbox.call_own_eval()
            outputs = self.unrecorded(drop_empty, signature.call(self.sandbox.model, copies))
            return [self.unrecorded(self.on_output, y) for y in outputs]

    def unrecorded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function whose tensor operations are not the model's."""
        was_paused, self.paused = self.paused, True
        try:
            return function(*args)
        finally:
            self.paused = was_paused

    def _operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.paused:
            return operator.op(*args, **kwargs)
        return self.unrecorded(self.on_operator, operator, args, kwargs)

    def _activation(self, module: nn.Module, x: Tensor) -> Tensor:
        if self.paused or not self.unrecorded(self.treats_as_one_op, module, x):
            return type(module).forward(module, x)
        return self.unrecorded(self.on_activation, module, x)


class _Functions(TorchFunctionMode):
    """Sees the calls on a tensor that do not reach the dispatcher as they are."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, watcher = getattr(func, "__name__", ""), kwargs or {}, self.watcher
        if watcher.paused:
            return func(*args, **kwargs)
        watcher.on_function(name, (*args, *kwargs.values()))
        if name in _GRADIENT_HOOKS:  # no gradient will come
            return None if name == "retain_grad" else RemovableHandle(OrderedDict())
        if name in _READS_VALUES or name in _READS_MEMORY:
            watcher.unrecorded(watcher.on_escape, args[0], name, name in _READS_VALUES)
        if func is functional.pad and "circular" in (*args[2:3], kwargs.get("mode")):
            return _circular_pad(args[0], args[1] if len(args) > 1 else kwargs["pad"])
        if name == "scaled_dot_product_attention":
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            # The fused op would hide a learned bias, which counts when attention is spelled out.
            if mask is not None and mask.is_floating_point():
                func = _unfused_attention
        watcher.in_function = True
        try:
            return func(*args, **kwargs)
        finally:
            watcher.in_function = False


def _unfused_attention(*args: Any, **kwargs: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def _circular_pad(x: Tensor, widths: Sequence[int]) -> Tensor:
    """Pad circularly, axis by axis. PyTorch fills in slices, which makes the sweep slow."""
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        size = x.shape[-axis]
        kept = torch.arange(max(-before, 0), size - max(-after, 0), device=x.device)
        order = torch.arange(-max(before, 0), len(kept) + max(after, 0), device=x.device)
        x = x.index_select(-axis, kept[order % len(kept)])
    return x
