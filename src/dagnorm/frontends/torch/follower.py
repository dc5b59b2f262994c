"""Running a model for real, and its captured DAG in step with it.

Each result is compared with what the nodes give on the model's own values, so no rounding builds
up. A convolution that both would make with the same arguments is made once.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm.frontends.common.windows import spread
from dagnorm.frontends.torch.compare import ends, is_telling, place, size, tiny
from dagnorm.frontends.torch.operators import Operator, tensors_in
from dagnorm.frontends.torch.rows import Outliner
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.tracer import Tracer
from dagnorm.network.constants import Values, ancestry
from dagnorm.network.dag import Dag, as_real
from dagnorm.network.ops import Activation, Convolution, Node

_OTHER_OPS = "The model ran other ops on a second input."


class Follower(Outliner):
    """Unless ``thorough``, it compares an activation with the op before it as one step.

    That would hide a fault behind an activation that is switched off, so it then gives up.
    """

    def __init__(
        self, tracer: Tracer, dag: Dag, values: Values, tolerance: float, *, thorough: bool
    ) -> None:
        super().__init__(tracer.sandbox, notes=not tracer.row_by_row)
        self.sees_functions = not tracer.row_by_row
        self.dag, self.values, self.tolerance, self.thorough = dag, values, tolerance, thorough
        self.problem: str | None = None
        self.unchecked: Node | None = None  # the first whose operands tell nothing
        self._calls, self._position = tracer.calls, 0
        self._pending = set(dag.nodes)
        self._known: dict[Node, Tensor] = {}
        self._uses = Counter([*dag.outputs, *(n for node in dag.nodes for n in node.inputs)])
        self._vanished: set[Node] = set()
        later = (Convolution,) if thorough else (Convolution, Activation)
        others = (node for node in dag.nodes if not isinstance(node.op, later))
        self._compared = {*dag.outputs, *(source for node in others for source in node.inputs)}

    def follow(self, signature: Signature, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the model's outputs, and leave any disagreement in ``problem``."""
        self._like = as_real(inputs[0])
        for node, x in zip(self.dag.inputs, inputs, strict=True):
            self._keep(node, as_real(x)[None])
        outputs = self.outputs(signature, inputs)
        if self._position != len(self._calls) or len(outputs) != len(self.dag.outputs):
            self.problem = self.problem or _OTHER_OPS
        for node, theirs in zip(self.dag.outputs, outputs, strict=False):
            if not self.problem and is_telling(theirs):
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
        nodes, result = self._next(operator), None
        if operator.is_view or self._pending.isdisjoint(nodes):
            return operator.op(*args, **kwargs)
        if operator.shown == "convolution":
            result = self._convolved(operator, nodes[0], args)
        if result is None:
            result = operator.op(*args, **kwargs)
        self._compare_all(nodes, tensors_in(result) or operator.targets(args, kwargs))
        return result

    def _next(self, what: Operator | nn.Module) -> Sequence[Any]:
        """Return what the trace made of this call."""
        ahead = self._calls[self._position : self._position + 1]
        self._position += 1
        if not (self.problem or (ahead and ahead[0].what is what)):
            self.problem = _OTHER_OPS
        return () if self.problem else ahead[0].values

    def _convolved(self, operator: Operator, last: Node, args: Sequence[Any]) -> Tensor | None:
        """Compare the operand, and convolve once for both if the DAG's call would be the same."""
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
        if self.thorough and not is_telling(result):
            self._vanished.add(node)
        return result.clone() if bias is None else result + bias.view(-1, *[1] * rank)

    def _compare_all(self, nodes: Sequence[Any], results: Sequence[Tensor]) -> None:
        for node, theirs in zip(nodes, results, strict=False):
            if node in self._pending and node in self._compared and not self.problem:
                self._compare(node, theirs)

    def _compare(self, node: Node, theirs: Tensor) -> None:
        """Compare a node with the model's value, and go on from the model's."""
        ours, real = self._value(node)[0], as_real(theirs)
        agrees = ours.shape == real.shape
        if agrees:
            gap = ours - real
            error = size(gap)
            if not math.isfinite(error):
                self.unchecked = self.unchecked or node
            elif error > tiny(theirs) or not self.thorough:
                agrees = self._is_small(error, real, node)
            if error and self._uses[node] > (node not in self._compared):
                self._known[node] = gap.to(real.dtype).copy_(real)[None]
        if self.thorough and not is_telling(theirs):
            self._vanished.add(node)
        if not agrees:
            self.problem = f"The capture disagrees with the model at {place(node)}."

    def _is_small(self, error: float, theirs: Tensor, node: Node) -> bool:
        must_vary = not self.thorough and isinstance(node.op, Activation)
        for part in theirs.reshape(-1)[:1024], theirs:  # the first entries usually settle it
            low, high = ends(part)
            if error <= self.tolerance * max(high, -low) and (low < high or not must_vary):
                return True
        return False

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
