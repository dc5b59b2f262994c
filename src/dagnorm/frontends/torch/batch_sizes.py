"""Whether a PyTorch model does the same at any batch size, found out as cheaply as possible.

1. A model that calls only functions known to work row by row needs no test.
2. Otherwise it runs on a large batch, and on the example's, with nothing computed. If it makes the
   same calls as for one row, and none works along the first axis, the rows stay apart.
3. Otherwise it runs on real batches, and the results are compared.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from dagnorm._common.errors import DagnormError
from dagnorm.frontends.common import refusal, rows
from dagnorm.frontends.torch import shape_only
from dagnorm.frontends.torch.operators import Operator, tensors_in
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.state import Sandbox, storage_id
from dagnorm.frontends.torch.watcher import Watcher
from dagnorm.network.dag import Dag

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


def is_row_by_row(function: str, args: Sequence[Any]) -> bool:
    """Whether a torch function is sure to keep the batch on the first axis, and not read its size.

    One that works along that axis, such as ``mean(0)``, is found later among the nodes.
    """
    if function in ("add", "add_", "mul", "mul_", "sub"):
        return len({arg.ndim for arg in args if isinstance(arg, Tensor)}) == 1
    if function == "flatten":
        return args[1:] in ((1,), (1, -1))
    return function in _ROW_BY_ROW


class _Call(NamedTuple):
    what: Any
    arguments: list[Any]
    results: Any  # with tensors that have a shape and strides, but no memory


class CallRecorder:
    """Lists the calls of a run, in terms that do not depend on how many rows it has."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.calls: list[_Call] = []
        self._rows = len(inputs[0])
        # For each block of memory: the call that filled it, and whether that read the input.
        self._made = {storage_id(x): (-i, True) for i, x in enumerate(inputs, 1)}

    def varies(self, tensor: Tensor) -> bool:
        """Whether a tensor depends on the input."""
        return self._made.get(storage_id(tensor), (0, False))[1]

    def described(self, what: Any, args: Sequence[Any]) -> list[Any]:
        """Return a call's arguments, each tensor as where it came from and its shape per row."""
        name = getattr(what, "name", None)
        if name == "lift_fresh":  # numbers from Python
            return [args[0].tolist()]
        # The size of a reshaped tensor is compared where it is next read.
        return self._described(list(args[:1] if name in _TAKES_SIZES else args))

    def record(self, what: Any, args: Sequence[Any], result: Any) -> None:
        results = tensors_in(result)
        forms = [(y.shape, y.stride(), y.dtype, y.device) for y in results if storage_id(y)]
        self.calls.append(_Call(what, self.described(what, args), forms))
        if not getattr(what, "is_view", False) or what.name == "lift_fresh":
            varies = any(map(self.varies, tensors_in(args)))
            self._made.update(dict.fromkeys(map(storage_id, results), (len(self.calls), varies)))

    def _described(self, arg: Any) -> Any:
        if type(arg) is list:
            return arg if not arg or type(arg[0]) is int else list(map(self._described, arg))
        if type(arg) in (int, bool, float) or not isinstance(arg, Tensor):
            return arg
        key, shape = storage_id(arg), arg.shape
        call, varies = self._made.get(key, (key, False))
        per_row = (shape[0] / self._rows, *shape[1:]) if varies and shape else shape
        return call, per_row, key and arg.storage_offset()


class _DryRun(Watcher):
    """Runs a model on many rows, and raises at the first call that one row did not make.

    No operator on the input is computed. Each gives zeros, shaped as its result for one row was,
    but longer along the first axis. So the time does not depend on the number of rows.
    """

    def __init__(self, sandbox: Sandbox, expected: list[_Call], size: int) -> None:
        super().__init__(sandbox)
        self.expected, self.size = expected, size

    def before_call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        batch = [shape_only.zeros((self.size, *x.shape[1:]), x.dtype, x.device) for x in inputs]
        self.recorder = CallRecorder(batch)
        return batch

    def treats_as_one_op(self, module: nn.Module, x: Tensor) -> bool:
        return self.recorder.varies(x)

    def on_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        return self._predicted(module, [x], [])

    def on_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        given = [*args, *kwargs.values()]
        if not operator.is_view and any(map(self.recorder.varies, tensors_in(given))):
            return self._predicted(operator, given, operator.targets(args, kwargs))
        result = operator.op(*args, **kwargs)
        if not operator.is_detach:
            self._next(operator, given)
            self.recorder.record(operator, given, result)
        return result

    def on_output(self, tensor: Tensor) -> None:
        self._next(None, [tensor])
        self.recorder.record(None, [tensor], ())

    def _next(self, what: Any, args: Sequence[Any]) -> _Call:
        position = len(self.recorder.calls)
        for call in self.expected[position : position + 1]:
            if call.what is what and call.arguments == self.recorder.described(what, args):
                return call
        raise DagnormError("The model makes another call than for one row.")

    def _predicted(self, what: Any, args: Sequence[Any], targets: list[Tensor]) -> Any:
        forms, results = self._next(what, args).results, list(targets)
        ranks = {x.ndim for x in tensors_in(args) if self.recorder.varies(x)}
        if len(ranks) > 1 or not forms or not 0 < len(forms[0][0]) <= min(ranks):
            raise DagnormError("Broadcasting may move the rows to another axis.")
        for (first, *rest), strides, dtype, device in () if targets else forms:
            shape = first * self.size, *rest
            memory = shape_only.zeros(shape, dtype, device)
            results.append(memory.as_strided(shape, (math.prod(rest), *strides[1:])))
        self.recorder.record(what, args, results)
        return results[0] if getattr(what, "returns_one", True) else tuple(results)


def check_batch_sizes(
    signature: Signature,
    sandbox: Sandbox,
    dag: Dag,
    recorder: CallRecorder | None,
    row: Sequence[Tensor],
    alone: Sequence[Tensor] | None,
    other: Sequence[Tensor],
    tolerance: float,
) -> None:
    """Refuse a model whose result for a row depends on the batch around it.

    ``recorder`` holds its calls for one row, and is None if it calls only what `is_row_by_row`.
    ``row`` and ``other`` are inputs of one row, and ``alone`` the first one's outputs, if known.
    """
    nodes = dag.whole.nodes
    if any(getattr(n.op, "reason", "").startswith(refusal.BATCH_STATISTICS) for n in nodes):
        return  # it mixes the rows, and was opened just there
    suspects = list(filter(rows.works_along_rows, nodes))
    if not (suspects or recorder):
        return

    def makes_same_calls(size: int) -> bool:
        assert recorder is not None
        run = _DryRun(sandbox, recorder.calls, size)
        try:
            run.outputs(signature, row)
        except DagnormError:
            return False
        return len(run.recorder.calls) == len(recorder.calls)

    def outputs(batch: Sequence[Tensor]) -> list[Tensor] | None:
        try:
            return Watcher(sandbox).outputs(signature, batch)
        except DagnormError:
            return None

    widest, large = max(node.size for node in nodes), rows.affordable_batch(dag.whole)
    # Nothing is proved about an opened model, so a huge example of one is not worth minutes.
    most = 2**26 // sum(node.size for node in nodes) if dag.opened else 2**28 // widest
    own = {min(signature.rows, most)} - {0, 1}
    if not (suspects or dag.opened):
        # On the CPU, zeros that nothing reads take no memory.
        largest = rows.large_batch(widest, 2**27 if row[0].is_cpu else 2**24)
        if all(map(makes_same_calls, {largest, *own})):
            return
        large = largest if makes_same_calls(2) else large  # then it is the size that matters
    alone = alone or Watcher(sandbox).outputs(signature, row)
    sizes = 2, large, *own
    rows.check_rows(outputs, row, alone, other, sizes, tolerance=tolerance, suspects=suspects)
