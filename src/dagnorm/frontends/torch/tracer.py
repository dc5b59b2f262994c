"""Watching one forward pass, operator by operator."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.build import moves, refusal, registry
from dagnorm.frontends.build.moves import Value
from dagnorm.frontends.torch import aten
from dagnorm.frontends.torch.memory import Memory
from dagnorm.frontends.torch.state import own_tensors, undisturbed, written
from dagnorm.network.constants import Constant
from dagnorm.network.ops import Input, Node, Origin

_CALL = nn.Module._call_impl.__code__
_SHAPE_ONLY = frozenset(
    ["zero"]
    + [form.format(fill) for fill in ("zeros", "ones", "full") for form in ("new_{}", "{}_like")]
)
_UNINITIALISED = frozenset(
    ["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"]
)
_COPIES = frozenset(
    [
        "t",
        "transpose",
        "permute",
        "view",
        "_unsafe_view",
        "_reshape_alias",
        "squeeze",
        "unsqueeze",
        "expand",
        "slice",
        "select",
        "flip",
        "clone",
        "alias",
        "detach",
        "_to_copy",
    ]
)
_READS_VALUES = frozenset(["numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_"])
_READS_MEMORY = frozenset(
    ["data_ptr", "untyped_storage", "storage", "__deepcopy__", "__reduce_ex__"]
)


class Tracer:
    """Turns a forward pass into nodes. With ``keep``, it also keeps the value of each."""

    def __init__(self, model: nn.Module, *, keep: bool = False) -> None:
        self.model, self.keep = model, keep
        self.memory = Memory()
        self.results: list[tuple[Node, Tensor | None]] = []
        self.escapes: list[Node] = []
        self.pinned: dict[Constant, Tensor] = {}  # constants whose values shaped the trace
        self.precision = 0.0  # of the coarsest float that the input went through
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._busy = False

    @contextmanager
    def watching(self, inputs: Sequence[Tensor]) -> Iterator[list[Node]]:
        """Trace what the block does with ``inputs``, whose nodes it is given."""
        for path, module in self.model.named_modules():
            for name, tensor in own_tensors(module):
                leaf = Constant(
                    partial(getattr, module, name),
                    example=tensor,
                    name=f"{path}.{name}".lstrip("."),
                    trainable=name in module._parameters,
                )
                self.memory.name(tensor, leaf)
        nodes = [Node(Input(), (), tuple(x.shape), Origin("", "input")) for x in inputs]
        for tensor, node in zip(inputs, nodes, strict=True):
            self.memory.define(tensor, node)
        with undisturbed(self.model, self._dispatch), _Escapes(self):
            for module in self.model.modules():
                if rule := registry.module_rule(module):
                    vars(module)["forward"] = partial(self._activate, module, rule)
            yield nodes

    def read(self, tensor: Tensor) -> Value:
        """Return what a tensor holds now."""
        with self.working():
            try:
                value = self.memory.read(tensor)
            except UnsupportedModelError as error:
                value = Node(refusal.Refused(str(error)), (), tuple(tensor.shape))
            if isinstance(value, Node) and value.origin is None:
                moves.label(value, self._path(), "view")
            return value

    def escape(self, value: Value, call: str, *, pin: bool = True) -> None:
        """Note that a value has been read by Python."""
        if isinstance(value, Node):
            origin = Origin(self._path(), call)
            self.escapes.append(Node(refusal.Refused(refusal.ESCAPE), (), (), origin))
        elif pin and value not in self.pinned and value.names:
            with self.working():
                self.pinned[value] = value.example.detach().clone()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Let our own tensor operations pass unrecorded."""
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy

    def _path(self) -> str:
        """Return the path of the innermost module that is running."""
        frame: Any = sys._getframe()
        while frame is not None:
            if frame.f_code is _CALL and id(frame.f_locals["self"]) in self._paths:
                return self._paths[id(frame.f_locals["self"])]
            frame = frame.f_back
        return ""

    def _activate(self, module: nn.Module, rule: registry.RuleFunction, x: Tensor) -> Tensor:
        node = self.read(x)
        if not isinstance(node, Node):
            return type(module).forward(module, x)
        with self.working():
            before = x.clone()
            result = type(module).forward(module, x)
            in_place = result.data_ptr() == x.data_ptr()
            changed = not torch.allclose(before, x, 0, 0, equal_nan=True)
            name = type(module).__name__
            if changed and not in_place:
                overwritten = Node(refusal.Refused("it overwrites its input"), (node,), node.shape)
                self._record(name, [x], [overwritten], [x])
            translate = partial(registry.module_activation, module, rule, node)
            values = self._translated(translate, [node], [result])
            self._record(name, [result], values, [result] if in_place else [])
        return result

    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._busy:
            return op(*args, **kwargs)
        with self.working():
            name, targets = _name(op), [t for t in written(op, args, kwargs) if _overwrites(op)]
            if name == "lift_fresh" and not self.memory.knows(args[0]):  # from torch.tensor
                self.memory.define(args[0], Constant.of(args[0].clone()))
            read: list[Value] = []
            arguments = {
                key: self._resolved(value, read) for key, value in _bound(op, args, kwargs).items()
            }
            result = op(*args, **kwargs)
            results = _tensors(result) or targets
            nodes = [value for value in read if isinstance(value, Node)]
            if not results or torch.Tag.dynamic_output_shape in op.tags:
                deciding = [v for v in read if name != "index" or v is not read[0]]
                for value in deciding if results or op._schema.returns else ():
                    self.escape(value, "item" if name == "_local_scalar_dense" else name)
            if results:
                values = self._values(op, name, arguments, read, nodes, results)
                self._record(name, results, values, targets)
            return result

    def _resolved(self, arg: Any, read: list[Value]) -> Any:
        if isinstance(arg, list | tuple):
            return [self._resolved(item, read) for item in arg]
        if not isinstance(arg, Tensor):
            return arg
        read.append(self.read(arg))
        return read[-1]

    def _values(
        self,
        op: Any,
        name: str,
        arguments: dict[str, Any],
        read: list[Value],
        nodes: list[Node],
        results: list[Tensor],
    ) -> Sequence[Value | None]:
        """Return what each result of an op holds. None leaves a view to be followed by strides."""
        if name in _UNINITIALISED:
            return [Constant.of(torch.zeros_like(results[0]))]
        if name in _SHAPE_ONLY and nodes:
            return [Constant.of(results[0].clone())]
        if torch.Tag.nondeterministic_seeded in op.tags and not (nodes and name in aten.RULES):
            reason = refusal.ATTENTION if "attention" in name else refusal.reason_for(name)
            return _refused(refusal.RANDOM if reason == refusal.UNKNOWN else reason, nodes, results)
        if not nodes:
            return self._recipes(op, name, arguments, results)
        if not results[0].is_floating_point() and name not in aten.COMPARISONS:
            return _refused(refusal.NOT_FLOAT, nodes, results)
        for value in read:
            if isinstance(value, Constant) and not value.example.is_floating_point():
                self.escape(value, name)
        settings = [value for key, value in arguments.items() if key not in _outs(op)]
        if name in aten.RULES:
            translate = partial(aten.RULES[name], aten.AtenCall(name, op, results), *settings)
        elif registry.is_activation(name):
            translate = partial(registry.activation, name, *settings)
        elif op.is_view or torch.Tag.inplace_view in op.tags:
            return [None] * len(results)
        else:
            return _refused(refusal.reason_for(name), nodes, results)
        return self._translated(translate, nodes, results)

    def _translated(
        self, translate: Callable[[], Any], nodes: list[Node], results: list[Tensor]
    ) -> Sequence[Value | None]:
        if not any(result.numel() for result in results):
            return [None] * len(results)
        try:
            value = translate()
        except UnsupportedModelError as error:
            return _refused(str(error), nodes, results)
        if isinstance(value, list):
            return value
        return [value, *_refused("only its first result can be followed", nodes, results[1:])]

    def _recipes(
        self, op: Any, name: str, arguments: dict[str, Any], results: list[Tensor]
    ) -> list[Constant]:
        """Record an op on constants, to be run again at each use."""
        schema = op._schema.arguments
        args = tuple(arguments[a.name] for a in schema if not a.kwarg_only)
        kwargs = {a.name: arguments[a.name] for a in schema if a.kwarg_only}
        function = partial(_on_copies, op) if op._schema.is_mutable else op
        if name == "detach":  # a share of the norm must still find its parameter
            function = torch.ops.aten.alias.default
        if (
            len(op._schema.returns) != 1
            or len(results) != 1
            or "List" in str(op._schema.returns[0].type)
        ):
            whole = Constant(partial(_all_results, function), args, kwargs)
            return [Constant(getitem, (whole, i), example=r) for i, r in enumerate(results)]
        constant = Constant(function, args, kwargs, example=results[0])
        constant.copies = name in _COPIES and all(
            tensor.is_floating_point() for tensor in (results[0], constant.inputs[0].example)
        )
        trained = [source for source in constant.inputs if source.trainable]
        if name == "mul" and len(trained) == 1 and trained[0].shape == constant.shape:
            constant.stands_for = trained[0]  # a mask or a fixed gain leaves each share in place
        return [constant]

    def _record(
        self,
        name: str,
        results: Sequence[Tensor],
        values: Sequence[Value | None],
        targets: Sequence[Tensor],
    ) -> None:
        for tensor, value in zip(results, values, strict=True):
            if value is None or not tensor.numel():
                continue
            if any(tensor is target for target in targets):
                self.memory.write(tensor, value)
            else:
                self.memory.define(tensor, value)
            if isinstance(value, Node):
                moves.label(value, self._path(), _shown(name))
                self.results.append((value, tensor.clone() if self.keep else None))
                if tensor.is_floating_point():
                    self.precision = max(self.precision, torch.finfo(tensor.dtype).eps)


class _Escapes(TorchFunctionMode):
    """Sees the ways out of a tensor that do not pass through the dispatcher."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not self.tracer._busy:
            if name in _READS_VALUES or name in _READS_MEMORY:
                self.tracer.escape(self.tracer.read(args[0]), name, pin=name in _READS_VALUES)
            elif func is functional.pad and "circular" in (*args[2:3], kwargs.get("mode")):
                return _wrapped(args[0], args[1] if len(args) > 1 else kwargs["pad"])
        return func(*args, **kwargs)


def _wrapped(x: Tensor, widths: Sequence[int]) -> Tensor:
    """Pad circularly, axis by axis. PyTorch fills in slices, which is slow to follow."""
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        size = x.shape[-axis]
        kept = torch.arange(max(-before, 0), size - max(-after, 0), device=x.device)
        order = torch.arange(-max(before, 0), len(kept) + max(after, 0), device=x.device)
        x = x.index_select(-axis, kept[order % len(kept)])
    return x


@cache
def _name(op: Any) -> str:
    return registry.op_name(op.overloadpacket)


@cache
def _shown(name: str) -> str:
    """Return an op's name as users know it."""
    if "batch_norm" in name:
        return "batch_norm"
    known = {"addmm": "linear", "mm": "matmul", "bmm": "matmul", "_to_copy": "to"}
    return known.get(name) or re.sub(
        r"^_*(native_)?|_(with_indices|kernel|forward|for_cpu)$", "", name
    )


def _overwrites(op: Any) -> bool:
    return op._schema.is_mutable and "batch_norm" not in _name(op)


@cache
def _signature(op: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in op._schema.arguments]


@cache
def _outs(op: Any) -> frozenset[str]:
    return frozenset(argument.name for argument in op._schema.arguments if argument.is_out)


def _bound(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return an op's arguments by name, in schema order, with the defaults filled in."""
    return {
        name: args[i] if i < len(args) else kwargs.get(name, default)
        for i, (name, default) in enumerate(_signature(op))
    }


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in _tensors(item)]
    return [result] if isinstance(result, Tensor) else []


def _refused(reason: str, nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
    return [Node(refusal.Refused(reason), tuple(nodes), tuple(r.shape)) for r in results]


def _all_results(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Tensor]:
    return _tensors(function(*args, **kwargs))


def _on_copies(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an in-place op on copies of its tensors, so that the model's own stay as they are."""
    args, kwargs = torch.utils._pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
    result = op(*args, **kwargs)
    return written(op, args, kwargs) if result is None else result
