"""Turning one forward pass into nodes, operator by operator.

Start at `Tracer._trace_call`. For each operator it looks up in `Memory` the value of every operand,
which is a node or a constant. It runs the operator, finds the values of the results by the rules
in `aten`, and stores them. An operator without a rule gives a refused node and not an error, so
that one message can list them all.

A value "escapes" when Python reads it, as in ``if x.sum() > 0``. The trace cannot follow it there.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import getitem
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm.frontends.common import activations, moves, opening, refusal
from dagnorm.frontends.common.moves import Value
from dagnorm.frontends.common.rerun import Rerun
from dagnorm.frontends.torch import aten, shape_only
from dagnorm.frontends.torch.batch_sizes import is_row_by_row
from dagnorm.frontends.torch.memory import Memory
from dagnorm.frontends.torch.operators import Operator, tensors_in
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.state import Sandbox, own_tensors, storage_id
from dagnorm.frontends.torch.watcher import Watcher
from dagnorm.network.constants import Constant, ancestry
from dagnorm.network.dag import Dag, IntegerInput, coarsest
from dagnorm.network.ops import Input, Node, Origin, Refused

# Operators that read only the shape of their operand, so that their result is a constant.
_FILLS = frozenset(
    ["zero", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"]
)
_UNINITIALISED = frozenset(
    ["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"]
)
_SCALAR_TYPES = frozenset([int, float, bool, type(None)])
# Operators that replace their first operand without reading it.
_OVERWRITES = frozenset(["copy", "fill", "zero"])
_MASK_TYPES = torch.bool, torch.uint8
# Operators whose every entry is an entry of their operand.
_COPIES = frozenset(
    [
        *("t", "transpose", "permute", "view", "_unsafe_view", "_reshape_alias", "squeeze"),
        *("unsqueeze", "expand", "slice", "select", "flip", "clone", "alias", "detach", "_to_copy"),
    ]
)


class Call(NamedTuple):
    """An operator or a registered module that ran, and what each of its results holds."""

    what: Operator | nn.Module
    values: Sequence[Value | None]


class _Operands:
    """An operator's arguments by name, with the value of each tensor in its place."""

    def __init__(self, read: Callable[[Tensor], Value], arguments: dict[str, Any]) -> None:
        self.values: list[Value] = []  # of all the tensors among the arguments
        self.dtypes: dict[Node, torch.dtype] = {}  # of those that depend on the input
        self._read = read
        self.named = {
            key: value if type(value) in _SCALAR_TYPES else self._resolve(value)
            for key, value in arguments.items()
        }
        self.nodes = tuple(value for value in self.values if isinstance(value, Node))

    def _resolve(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [item if type(item) is int else self._resolve(item) for item in arg]
        if not isinstance(arg, Tensor):
            return arg
        value = self._read(arg)
        self.values.append(value)
        if isinstance(value, Node):
            self.dtypes[value] = arg.dtype
        return value


class Tracer(Watcher):
    """Records a `Node` for each tensor that depends on the input, and a `Constant` for any other.

    Without ``compute``, costly operators on the input give zeros in place of their values.
    """

    def __init__(self, sandbox: Sandbox, *, compute: bool) -> None:
        super().__init__(sandbox)
        # Zeros would not show whether a user's activation overwrites its input.
        self.compute = compute or bool(self.activation_modules)
        self.memory = Memory()
        self.calls: list[Call] = []
        self.reruns: dict[Node, Rerun] = {}  # how to compute each refused node
        self.escapes: list[Node] = []  # where Python read a value that depends on the input
        self.branched_on: set[int] = set()  # the integer inputs whose values Python has read
        self.read_values: dict[Constant, Tensor] = {}  # constants whose values shaped the trace
        self.live: set[Constant] = set()  # constants that are read from their module at each use
        self.dtypes: set[torch.dtype] = set()  # of the tensors that depend on the input
        self.row_by_row = True  # whether every function so far passed `is_row_by_row`
        self._inputs: list[Node] = []
        self._paths = {id(module): path for path, module in sandbox.modules.items()}
        self._module_call = nn.Module._call_impl.__code__

    def trace(self, signature: Signature, inputs: Sequence[Tensor]) -> Dag:
        """Run the model once, and return the DAG of its outputs."""
        self._name_tensors()
        self._signature = signature
        outputs = self.outputs(signature, inputs)
        return Dag(self._inputs, outputs, dtype=coarsest(self.dtypes))

    def read(self, tensor: Tensor) -> Value:
        """Return what a tensor holds now."""
        try:
            value = self.memory.read(tensor)
        except UnsupportedModelError as error:
            value = Node(Refused(str(error)), (), tuple(tensor.shape))
        if isinstance(value, Node) and value.origin is None:
            moves.label(value, self._path(), "view")
        return value

    # The hooks of `Watcher`

    def before_call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        copies = super().before_call(inputs)
        for index, x in enumerate(copies):
            op = Input() if x.is_floating_point() else IntegerInput()
            node = Node(op, (), tuple(x.shape), Origin(self._signature.name(index), "input"))
            self._inputs.append(node)
            self.memory.define(x, node)
            self.dtypes.add(x.dtype)
        return copies

    def on_function(self, name: str, args: Sequence[Any]) -> None:
        self.row_by_row = self.row_by_row and is_row_by_row(name, args)

    def treats_as_one_op(self, module: nn.Module, x: Tensor) -> bool:
        return isinstance(self.read(x), Node)

    def on_escape(self, tensor: Tensor, call: str, by_value: bool) -> None:
        value = self.read(tensor)
        if isinstance(value, Node) or by_value:
            self._escape(value, call)

    def on_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        name = type(module).__name__
        node = self.read(x)
        assert isinstance(node, Node)
        before = x.clone()
        result = type(module).forward(module, x)

        in_place = storage_id(result) == storage_id(x)
        if not in_place and not torch.allclose(before, x, rtol=0, atol=0, equal_nan=True):
            overwritten = Node(Refused("it overwrites its input"), (), node.shape)
            self._record(name, [x], [overwritten], targets=[x])
        try:
            value = activations.module_activation(module, node)
        except UnsupportedModelError as error:
            value = Node(Refused(str(error)), (), tuple(result.shape))
        self._record(name, [result], [value], targets=[result] if in_place else [])
        self.calls.append(Call(module, [value]))
        return result

    def on_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not self.in_function:  # as in TorchScript, whose functions `on_function` cannot judge
            self.row_by_row = False
        result, values = self._trace_call(operator, args, kwargs)
        if not operator.is_detach:
            self.calls.append(Call(operator, values))
        return result

    def on_output(self, tensor: Tensor) -> Node:
        value = self.read(tensor)
        if isinstance(value, Constant) and not tensor.is_floating_point():
            value = Constant.derived(Tensor.float, value)
        return moves.broadcast(value, value.shape)  # which makes a node of a constant

    # Tracing one operator

    def _trace_call(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Sequence[Value | None]]:
        """Run an operator, and return its result with what each tensor in that holds."""
        name = operator.name
        if name == "empty" and 0 in args[0]:  # every batch norm makes such a placeholder
            return operator.op(*args, **kwargs), ()
        if name == "lift_fresh" and not self.memory.knows(args[0]):  # from torch.tensor
            self.memory.define(args[0], Constant.of(args[0].clone()))
        # The view in out[:, t] = ... is about to be written, so it need not be pieced together.
        if operator.is_view and self.memory.is_partly_overwritten(args[0]):
            return operator.op(*args, **kwargs), ()

        arguments = operator.bound(args, kwargs)
        if name in _OVERWRITES and self.memory.is_partly_overwritten(args[0]):
            arguments["self"] = None  # nor need an operand that is not read
        operands = _Operands(self.read, arguments)

        may_skip = operands.nodes and not self.compute
        if may_skip and (batches := shape_only.batches(operator, args)):
            result = shape_only.run(operator, args, kwargs, batches)
        else:
            result = operator.op(*args, **kwargs)
        targets = operator.targets(args, kwargs)
        results = tensors_in(result) or targets

        for value in _read_by_python(operator, operands, results):
            self._escape(value, "item" if name == "_local_scalar_dense" else name)
        values = self._result_values(operator, operands, results) if results else ()
        self._record(operator.shown, results, values, targets)
        return result, values

    def _result_values(
        self, operator: Operator, operands: _Operands, results: list[Tensor]
    ) -> Sequence[Value | None]:
        """Return what each result of an op holds.

        None stands for an empty result, or for a view, which `Memory` follows by its strides.
        """
        name = operator.name
        reads_input = bool(operands.nodes)
        self_left_out = "self" in operands.named and operands.named["self"] is None
        if name in _UNINITIALISED:
            return [Constant.of(torch.zeros_like(results[0]))]
        if name in _FILLS and (reads_input or self_left_out):
            return [Constant.of(results[0].clone())]
        if operator.is_random and not (reads_input and name in aten.RULES):
            reason = refusal.reason_for(name)
            if reason == refusal.UNKNOWN:
                reason = refusal.RANDOM
            return self._refuse_results(operator, operands, results, reason)
        if not reads_input and not (name in _OVERWRITES and self_left_out):
            return _derive_constants(operator, operands.named, results)
        if not any(result.numel() for result in results):
            return [None] * len(results)
        if not results[0].is_floating_point() and name not in aten.COMPARISONS:
            return self._refuse_results(operator, operands, results, refusal.NOT_FLOAT)
        return self._apply_rule(operator, operands, results)

    def _apply_rule(
        self, operator: Operator, operands: _Operands, results: list[Tensor]
    ) -> Sequence[Value | None]:
        """Return the values that an operator's rule gives, or refused nodes if none applies."""
        name = operator.name
        for operand in operands.values:
            # A rule builds the values of indices and masks into its node.
            if isinstance(operand, Constant) and not operand.example.is_floating_point():
                self._escape(operand, name)
        arguments = [value for key, value in operands.named.items() if key not in operator.outs]
        try:
            if name in aten.RULES:
                value = aten.RULES[name](aten.AtenCall(name, operator.op, results), *arguments)
            elif activations.is_activation(name):
                value = activations.activation(name, *arguments)
            elif operator.is_view and results[0].dtype in operands.dtypes.values():
                return [None] * len(results)
            else:
                raise UnsupportedModelError(refusal.reason_for(name))
        except UnsupportedModelError as error:
            return self._refuse_results(operator, operands, results, str(error))
        if isinstance(value, list):
            return value

        # The rule gave the first result alone, and may have refused it.
        if isinstance(value, Node) and isinstance(value.op, Refused) and not value.origin:
            self.reruns[value] = Rerun(operator, operands.named, operands.dtypes, 0)
        others = results[1:]
        if not any(result.numel() for result in others):
            return [value, *(None for _ in others)]
        reason = "only its first result can be followed"
        return [value, *self._refuse_results(operator, operands, results, reason, first=1)]

    def _refuse_results(
        self,
        operator: Operator,
        operands: _Operands,
        results: list[Tensor],
        reason: str,
        first: int = 0,
    ) -> list[Node]:
        """Return a refused node for each result from ``first`` on.

        A normalisation is split in two, so that its learned scale and shift stay ordinary weights.
        """
        arguments = operands.named
        split = operator.shown in aten.NORMALISATIONS and len(operands.nodes) == 1 and first == 0
        if split:
            arguments = {k: None if k in aten.LEARNED else value for k, value in arguments.items()}
        nodes = []
        for index in range(first, len(results)):
            node = Node(Refused(reason), operands.nodes, tuple(results[index].shape))
            self.reruns[node] = Rerun(operator, arguments, operands.dtypes, index)
            nodes.append(node)
        if split:
            scale, shift = operands.named.get("weight"), operands.named.get("bias")
            by_channel = operator.shown in ("group_norm", "batch_norm")
            nodes[0] = opening.scaled_and_shifted(nodes[0], scale, shift, by_channel=by_channel)
        return nodes

    def _record(
        self,
        call: str,
        results: Sequence[Tensor],
        values: Sequence[Value | None],
        targets: Sequence[Tensor],
    ) -> None:
        """Store each result's value in `memory`, and label new nodes with where they came from.

        ``targets`` are the tensors that the call wrote into. Any other result is a new tensor.
        """
        for tensor, value in zip(results, values, strict=True):
            if value is None or not tensor.numel():
                continue
            if targets and any(tensor is target for target in targets):
                self.memory.write(tensor, value)
            else:
                self.memory.define(tensor, value)
            if isinstance(value, Node):
                self.dtypes.add(tensor.dtype)
                if value.origin is None:
                    moves.label(value, self._path(), call)

    # Values that Python reads

    def _escape(self, value: Value, call: str) -> None:
        """Note that a value has been read by Python."""
        if isinstance(value, Constant):
            if value.names and value not in self.read_values:
                self.read_values[value] = value.example.detach().clone()
            return
        if not self.compute:  # a loop that waits for a value might never end
            raise DagnormError("The model reads a value that was not computed.")
        if positions := self._integer_inputs_behind(value):
            # A model may look at its attention mask, to skip one of all ones. That is allowed,
            # since no path starts at an integer input.
            self.branched_on.update(positions)
        else:
            origin = Origin(self._path(), call)
            self.escapes.append(Node(Refused(refusal.ESCAPE), (), (), origin))

    def _integer_inputs_behind(self, node: Node) -> list[int]:
        """Return the positions of a node's inputs, if all are integers and none is embedded."""
        behind = ancestry([node])
        if any(isinstance(n.op, Refused) and n.op.reason == refusal.EMBEDDING for n in behind):
            return []
        positions = [index for index, start in enumerate(self._inputs) if start in behind]
        all_integers = all(isinstance(self._inputs[index].op, IntegerInput) for index in positions)
        return positions if all_integers else []

    # Names

    def _name_tensors(self) -> None:
        """Make a named constant of each tensor that the model holds."""
        storages = self.sandbox.memory
        named: set[int] = set()
        for path, module in self.sandbox.modules.items():
            for name, tensor in own_tensors(module):
                if id(tensor) in named or id(tensor) not in storages:
                    continue
                leaf = Constant(
                    partial(getattr, module, name),
                    example=tensor,
                    name=f"{path}.{name}" if path else name,
                    trainable=name in module._parameters,
                )
                self.memory.name(storages[id(tensor)], tensor, leaf)
                self.live.add(leaf)
                named.add(id(tensor))
        # The rest are no attribute of a module, but lie in a list, a dict or another object.
        for name, tensor in self.sandbox.snapshot.named_tensors(leave_out=named):
            if id(tensor) in storages:
                self.memory.name(storages[id(tensor)], tensor, Constant.of(tensor, name))

    def _path(self) -> str:
        """Return the path of the innermost submodule that is running, from Python's call stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is self._module_call:
                path = self._paths.get(id(frame.f_locals["self"]))
                if path:
                    return path
            frame = frame.f_back
        return ""


def _read_by_python(operator: Operator, operands: _Operands, results: list[Tensor]) -> list[Value]:
    """Return the operands whose values reach Python, as a number or as the size of a result."""
    if not results:
        return operands.values if operator.returns else []
    if not operator.has_dynamic_shape:
        return []
    if operator.name != "index":
        return operands.values
    # Indexing by integers gives a size that does not depend on their values, but a mask does.
    return [
        index
        for index in operands.values[1:]
        if isinstance(index, Constant) or operands.dtypes[index] in _MASK_TYPES
    ]


def _derive_constants(
    operator: Operator, named: dict[str, Any], results: list[Tensor]
) -> list[Constant]:
    """Record an op on constants, to be run again at each use."""
    args = tuple(value for key, value in named.items() if key not in operator.keywords)
    kwargs = {key: named[key] for key in operator.keywords}
    if not operator.returns_one or len(results) != 1:
        whole = Constant(operator.results, args, kwargs)
        return [Constant(getitem, (whole, i), example=r) for i, r in enumerate(results)]
    function: Callable[..., Any] = operator.on_copies if operator.is_mutable else operator.op
    if operator.name == "detach":  # saliency is a gradient, which must still reach the parameter
        function = torch.ops.aten.alias.default
    constant = Constant(function, args, kwargs, example=results[0])
    constant.copies = operator.name in _COPIES and all(
        tensor.is_floating_point() for tensor in (results[0], constant.inputs[0].example)
    )
    if operator.name == "mul":
        constant.credit_only_parameter()
    return [constant]
