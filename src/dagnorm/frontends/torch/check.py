"""Testing a capture against its model on an input that the trace did not see.

The model runs once, and the result of each operator is compared with what its nodes give on the
model's own values, so that no rounding builds up.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm.errors import UnsupportedModelError, notify
from dagnorm.frontends.build.windows import spread
from dagnorm.frontends.torch import rows
from dagnorm.frontends.torch.operators import Operator, tensors_in
from dagnorm.frontends.torch.rows import may_mix_rows  # noqa: F401
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.tracer import Tracer
from dagnorm.frontends.torch.watcher import Watcher
from dagnorm.network.constants import Values, ancestry, not_finite
from dagnorm.network.dag import Dag, as_real
from dagnorm.network.ops import Convolution, Node

_REMEDY = (
    "Its forward may use randomness, keep state between calls, or compute outside PyTorch's "
    "operators. Make it a plain function of its input."
)


class DisagreementError(UnsupportedModelError):
    """A capture that does not compute what its model does."""


def check(signature: Signature, tracer: Tracer, dag: Dag, seen: Sequence[Tensor]) -> None:
    """Raise unless the DAG computes what the model does, row by row. It was traced on ``seen``."""
    sandbox, whole, values = tracer.sandbox, dag.whole, dag.whole.values()
    floats = [dtype for dtype in tracer.dtypes if dtype.is_floating_point] or [torch.float32]
    tolerance = max(torch.finfo(dtype).eps for dtype in floats) ** 0.45
    sample = signature.sample(sandbox.registered, seed=1)
    for factor in 2, -2:  # a small network may just be switched off on one side
        inputs = [factor * x if x.is_floating_point() else x for x in sample]
        follower = _Follower(tracer, whole, values, tolerance)
        follower.thorough = factor < 0
        outputs = follower.follow(signature, inputs)
        healthy = all(_telling(y, rows.size(y)) for y in outputs)
        if healthy or follower.problem:
            break

    if follower.problem or not healthy:
        own = dag.values()
        if not all(own[weight].isfinite().all() for weight in dag.weights):
            raise not_finite(own, dag.weights)
    if follower.problem:
        # One op may lose its digits to cancellation. That is harmless if the ends agree, and the
        # output moves with the input: otherwise it would agree with almost any DAG.
        replayed = [y[0] for y in whole.compute([as_real(x)[None] for x in inputs], values)]
        others = Watcher(sandbox).outputs(signature, seen)
        agrees = all(rows.close(*pair, tolerance) for pair in zip(replayed, outputs, strict=False))
        moves = not any(rows.close(*p, 10 * tolerance) for p in zip(others, outputs, strict=False))
        if not (agrees and moves and healthy and len(replayed) == len(outputs)):
            raise DisagreementError(f"{follower.problem} {_REMEDY}")
    elif follower.unchecked and not healthy:
        notify(
            "The model's own output overflows or vanishes on a random input. The capture was "
            f"compared with it op by op up to {rows.place(follower.unchecked)}; the rest is "
            "unchecked."
        )
    rows.check_apart(signature, follower, whole, inputs, outputs, seen, tolerance)


class _Follower(rows.Outliner):
    """Runs the model for real, and the DAG in step with it."""

    def __init__(self, tracer: Tracer, dag: Dag, values: Values, tolerance: float) -> None:
        super().__init__(tracer.sandbox, notes=not tracer.row_by_row)
        self.dag, self.values, self.tolerance = dag, values, tolerance
        self.thorough = False  # whether to look for the place where values vanish
        self.problem: str | None = None
        self.unchecked: Node | None = None  # the first whose values tell nothing
        self._calls, self._position = tracer.calls, 0
        self._pending = set(dag.nodes)
        self._known: dict[Node, Tensor] = {}
        self._uses = Counter([*dag.outputs, *(n for node in dag.nodes for n in node.inputs)])
        self._vanished: set[Node] = set()
        # What only convolutions read is compared when they do.
        others = (node for node in dag.nodes if not isinstance(node.op, Convolution))
        self._compared = {*dag.outputs, *(source for node in others for source in node.inputs)}

    def follow(self, signature: Signature, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._like = as_real(inputs[0])
        for node, x in zip(self.dag.inputs, inputs, strict=True):
            self._keep(node, as_real(x)[None])
        outputs = self.outputs(signature, inputs)
        if not self.problem and (self._position, len(outputs)) != (
            len(self._calls),
            len(self.dag.outputs),
        ):
            self.problem = "The model ran other ops on a second input."
        for node, theirs in zip(self.dag.outputs, outputs, strict=False):
            if not self.problem and _telling(theirs, rows.size(theirs)):
                self._compare(node, theirs)
        return outputs

    def before_call(self, inputs: list[Tensor]) -> None:
        super().before_call(inputs)
        # Give Python's and NumPy's generators another state than the trace saw.
        random.seed(random.random())
        np.random.seed(np.random.randint(2**31))

    def takes_whole(self, module: nn.Module, x: Tensor) -> bool:
        ahead = self._calls[self._position : self._position + 1]
        return bool(self.problem) or any(call.what is module for call in ahead)

    def on_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        nodes, result = self._next(module), super().on_activation(module, x)
        self._compare_all(nodes, [result])
        return result

    def result_of(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        nodes = self._next(operator)
        if operator.is_view or not any(node in self._pending for node in nodes):
            return operator.op(*args, **kwargs)
        shared = (
            self._convolve(operator, nodes[0], args) if "convolution" in operator.name else None
        )
        result = operator.op(*args, **kwargs) if shared is None else shared
        self._compare_all(nodes, tensors_in(result) or operator.targets(args, kwargs))
        return result

    def _next(self, what: Operator | nn.Module) -> Sequence[Any]:
        """Return what the trace made of this call."""
        position, self._position = self._position, self._position + 1
        if not self.problem and (
            position >= len(self._calls) or self._calls[position].what is not what
        ):
            self.problem = "The model ran other ops on a second input."
        return () if self.problem else self._calls[position].values

    def _convolve(self, operator: Operator, last: Node, args: Sequence[Any]) -> Tensor | None:
        """Convolve once for both, if the DAG would make the very same call on the same operand."""
        node = last if isinstance(last.op, Convolution) or not last.inputs else last.inputs[0]
        if not isinstance(op := node.op, Convolution) or node.origin is not last.origin:
            return None
        x, weight, bias, stride, padding, dilation, transposed, _, groups = args[:9]
        self._compare(node.inputs[0], x)
        ours, rank = self.values[op.weight], len(op.stride)
        settings = [*(spread(s, rank) for s in (stride, padding, dilation)), groups, transposed]
        if (
            settings != [op.stride, op.padding, op.dilation, op.groups, False]
            or op.output_padding is not None
            or x.dtype not in (torch.float32, torch.float64)
            or not (ours is weight or torch.equal(ours, weight))
        ):
            return None
        result = operator.op(x, weight, None, *args[3:])
        if result.shape != node.shape:
            return None
        self._keep(node, result[None])
        if self.thorough and not _telling(result, rows.size(result)):
            self._vanished.add(node)
        return result.clone() if bias is None else result + bias.view(-1, *[1] * rank)

    def _compare_all(self, nodes: Sequence[Any], results: Sequence[Tensor]) -> None:
        for node, theirs in zip(nodes, results, strict=False):
            if node in self._pending and node in self._compared and not self.problem:
                self._compare(node, theirs)

    def _compare(self, node: Node, theirs: Tensor) -> None:
        """Compare a node with the model's value, and go on from the model's."""
        ours, real = self._value(node)[0], as_real(theirs)
        if ours.shape != real.shape:
            self.problem = f"The capture disagrees with the model at {rows.place(node)}."
            return
        gap = ours.to(real.device) - real
        error = rows.size(gap)
        if self.thorough and not _telling(theirs, rows.size(real)):
            self._vanished.add(node)
        if not math.isfinite(error):
            self.unchecked = self.unchecked or node
        elif error > _tiny(theirs) and not _reaches(real, error / self.tolerance):
            self.problem = f"The capture disagrees with the model at {rows.place(node)}."
        if error:
            self._known[node] = (gap.copy_(real) if gap.dtype == real.dtype else real.clone())[None]

    def _value(self, wanted: Node) -> Tensor:
        for node in ancestry([wanted], stop=lambda node: node not in self._pending):
            operands = [self._known[source] for source in node.inputs]
            value = node.op.compute(node, operands, self.values)
            self._keep(node, value if operands else value.to(self._like))
        return self._known[wanted]

    def _keep(self, node: Node, value: Tensor) -> None:
        self._known[node] = value
        self._pending.discard(node)
        if node.inputs and self._vanished.issuperset(node.inputs):
            self.unchecked = self.unchecked or node
        for source in node.inputs:
            self._uses[source] -= 1
            if not self._uses[source]:
                del self._known[source]


def _reaches(tensor: Tensor, size: float) -> bool:
    """Whether some entry is that large. One of the first usually is."""
    return rows.size(tensor.reshape(-1)[:1024]) >= size or rows.size(tensor) >= size


def _tiny(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype if tensor.is_floating_point() else torch.float32).tiny


def _telling(tensor: Tensor, size: float) -> bool:
    """Whether a tensor is finite and clear of underflow, so that a comparison means something."""
    return 1e3 * _tiny(tensor) < size < math.inf
