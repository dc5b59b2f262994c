"""Whether a model treats each row of a batch on its own, as a capture of one row assumes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dagnorm.errors import DagnormError, UnsupportedModelError
from dagnorm.frontends.common import refusal
from dagnorm.frontends.torch import hollow
from dagnorm.frontends.torch.compare import close, place, size
from dagnorm.frontends.torch.operators import Operator, tensors_in
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.state import Sandbox, storage_id
from dagnorm.frontends.torch.watcher import Watcher
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Concatenate, Maximum, Node, Refused, Softmax, Stencil

_TAKES_SIZES = frozenset(["view", "_unsafe_view", "expand", "_reshape_alias"])
_ROW_BY_ROW = frozenset(
    [
        *("dim", "linear", "batch_norm", "dropout", "contiguous", "cat", "mean"),
        *("relu", "relu_", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "mish"),
        *("hardswish", "hardsigmoid", "sigmoid", "tanh"),
        *(f"{name}{n}d" for name in ("conv", "conv_transpose", "dropout") for n in "123"),
        *(f"{name}_pool{n}d" for name in ("max", "avg", "adaptive_avg") for n in "123"),
    ]
)
_LOUD = 4096  # times the usual size, for a row that must not be heard in another


def is_row_by_row(function: str, args: Sequence[Any]) -> bool:
    """Whether a torch function is sure to leave the batch on the first axis, and its size unread.

    One that works along that axis is found among the nodes.
    """
    if function in ("add", "add_", "mul", "mul_", "sub"):
        return len({arg.ndim for arg in args if isinstance(arg, Tensor)}) == 1
    if function == "flatten":
        return args[1:] in ((1,), (1, -1))
    return function in _ROW_BY_ROW


class Outliner(Watcher):
    """Notes what a run does, in terms that do not depend on how many rows it has."""

    def __init__(self, sandbox: Sandbox, *, notes: bool = True) -> None:
        super().__init__(sandbox)
        self.notes = notes
        self.outline: list[Any] = []
        self._made: dict[int | None, tuple[int, bool]] = {}  # by which call, and if from the input
        self._rows, self._read_input = 1, False

    def result_of(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        batches = hollow.batches(operator, args)
        if any(map(self._varies, batches)):
            return hollow.run(operator, args, kwargs, batches)
        return operator.op(*args, **kwargs)

    def before_call(self, inputs: list[Tensor]) -> None:
        self._rows = len(inputs[0])
        self._made = {storage_id(x): (-i, True) for i, x in enumerate(inputs, 1)}

    def takes_whole(self, module: nn.Module, x: Tensor) -> bool:
        return self._varies(x)

    def on_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        result = super().on_activation(module, x)
        self._note(module, [x], [result])
        return result

    def on_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if operator.is_incidental:
            return operator.op(*args, **kwargs)
        result = self.result_of(operator, args, kwargs)
        if not self.notes:
            return result
        arguments = [*args, *kwargs.values()]
        if operator.name == "lift_fresh":  # numbers from Python
            arguments = [args[0].tolist()]
        elif operator.name in _TAKES_SIZES:  # the size of the result shows where it is read
            arguments = [args[0]]
        aliases = operator.is_view and operator.name != "lift_fresh"
        self._note(operator, arguments, [] if aliases else tensors_in(result))
        return result

    def on_output(self, tensor: Tensor) -> Any:
        self._note(None, [tensor], [])
        return super().on_output(tensor)

    def _varies(self, tensor: Tensor) -> bool:
        return self._made.get(storage_id(tensor), (0, False))[1]

    def _note(self, what: Any, arguments: list[Any], results: list[Tensor]) -> None:
        self._read_input = False
        self.outline.append((what, list(map(self._mark, arguments))))
        for result in results:
            self._made[storage_id(result)] = len(self.outline), self._read_input

    def _mark(self, arg: Any) -> Any:
        if type(arg) is list:
            return arg if not arg or type(arg[0]) is int else list(map(self._mark, arg))
        if type(arg) in (int, bool, float) or not isinstance(arg, Tensor):
            return arg
        key, shape = storage_id(arg), arg.shape
        call, varies = self._made.get(key, (key, False))
        self._read_input |= varies
        per_row = (shape[0] / self._rows, *shape[1:]) if varies and shape else shape
        return call, per_row, key and arg.storage_offset()


def check_apart(
    signature: Signature,
    single: Outliner,
    dag: Dag,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    others: Sequence[Tensor],
    tolerance: float,
) -> None:
    """Refuse a model unless a row gives in a batch the ``outputs`` that it gives alone.

    That is sure if two rows take the steps that one does, and none works along the first axis.
    Otherwise the row is run beside another, which is large enough to show any leak.
    """
    reasons = (node.op.reason for node in dag.nodes if isinstance(node.op, Refused))
    if any(reason.startswith(refusal.BATCH_STATISTICS) for reason in reasons):
        return  # it was opened just where it mixes them
    suspects = [node for node in dag.nodes if _acts_on_rows(node)]
    if not (suspects or single.notes):
        return
    loud = [_LOUD * x if x.is_floating_point() else x for x in others]
    batches = [
        [torch.cat(pair) for pair in zip(*order, strict=True)]
        for order in ((loud, inputs), (inputs, loud))
    ]
    if not suspects and _outline(signature, single.sandbox, batches[0]) == single.outline:
        return
    for row, batch in zip((1, 0), batches if suspects else batches[:1], strict=False):
        try:
            joint = Watcher(single.sandbox).outputs(signature, batch)
        except DagnormError:
            return  # it takes one row at a time, so there is nothing to mix
        pairs = zip(joint, outputs, strict=False)
        if len(joint) != len(outputs) or not all(_holds(*pair, row, tolerance) for pair in pairs):
            places = ", ".join(dict.fromkeys(map(place, suspects)))
            raise UnsupportedModelError(
                "The model mixes the rows of a batch, or reads how many there are, so one row has "
                f"no path norm. Look at {places or 'its reshapes and its uses of the batch size'}, "
                "and work on the other axes only."
            )


def may_mix_rows(node: Node) -> bool:
    """Whether a node that was built for one row could read other rows in a batch."""
    return node.shape[:1] != (1,) or _acts_on_rows(node) or getattr(node.op, "order", (0,))[0] != 0


def _outline(signature: Signature, sandbox: Sandbox, inputs: list[Tensor]) -> list[Any] | None:
    outliner = Outliner(sandbox)
    try:
        outliner.outputs(signature, inputs)
    except DagnormError:
        return None
    return outliner.outline


def _holds(joint: Tensor, alone: Tensor, row: int, tolerance: float) -> bool:
    """Whether the output for two rows holds that for one, along whichever axis."""
    if not math.isfinite(size(alone)):
        return True
    if joint.numel() != 2 * alone.numel():  # only what ignores the input may lack a batch axis
        return close(joint, alone, tolerance)
    outers = {math.prod(joint.shape[:axis]) for axis in range(joint.ndim)}
    parts = (joint.reshape(n, 2, -1)[:, row].flatten() for n in outers if alone.numel() % n == 0)
    return any(close(part, alone.flatten(), tolerance) for part in parts)


def _acts_on_rows(node: Node) -> bool:
    """Whether an op works along an axis that could be the batch, which was traced with one row."""
    if isinstance(node.op, Maximum):
        return 0 in list(node.op.taps)
    return isinstance(node.op, Stencil | Concatenate | Softmax) and node.op.axis == 0
