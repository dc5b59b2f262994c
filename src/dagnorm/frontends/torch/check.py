"""Testing a capture against its model, on an input that the trace did not see.

The model runs again, and each of its results is compared with what the DAG computes from the
model's own operands, so that no rounding builds up. This finds randomness, state that is kept
between calls, and work that the trace could not see.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm._common.errors import UnsupportedModelError, notify
from dagnorm.frontends.common.windows import per_axis
from dagnorm.frontends.torch import shape_only
from dagnorm.frontends.torch.batch_sizes import check_batch_sizes
from dagnorm.frontends.torch.operators import Operator, tensors_in
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.tracer import Tracer
from dagnorm.frontends.torch.watcher import Watcher
from dagnorm.network.constants import Values, ancestry, not_finite
from dagnorm.network.dag import Dag, as_real
from dagnorm.network.ops import Activation, Convolution, Node

_OTHER_OPS = "The model ran other ops on a second input."
_REMEDY = (
    "Its forward may use randomness, keep state between calls, or compute outside PyTorch's "
    "operators. Make it a plain function of its input."
)
_WORTH_SKIPPING = 2**20  # multiplications in a convolution
_INPUT_SCALE = 2  # of the random input, so that it reaches both sides of most activations
_TOLERANCE_POWER = 0.45  # of the machine epsilon: results must share about half of their digits
_DISTINCT = 10  # tolerances by which the outputs of two inputs must differ
_CLEAR_OF_UNDERFLOW = 1e3  # times the smallest normal number
_FIRST_ENTRIES = 1024  # these usually show that a tensor is large enough, without reading it all
_NOISE_SHIFTS = 1024
_NOISE_SIZE = 2**20 + 1031  # a large tensor, and room for the shifts


class DisagreementError(UnsupportedModelError):
    """A capture that does not compute what its model does."""


def check(signature: Signature, tracer: Tracer, dag: Dag, seen: Sequence[Tensor]) -> None:
    """Raise unless the DAG computes what the model does, row by row. It was traced on ``seen``."""
    values, tolerance = dag.whole.values(), torch.finfo(dag.dtype).eps ** _TOLERANCE_POWER
    sample = signature.sample(tracer.sandbox.registered, seed=1)
    for index in tracer.branched_on:  # other values could take another branch
        sample[index] = seen[index]

    def replay(scale: float, *, thorough: bool) -> ReplayChecker:
        checker = ReplayChecker(tracer, dag.whole, values, tolerance, thorough=thorough)
        checker.replay(signature, [scale * x if x.is_floating_point() else x for x in sample])
        return checker

    def model_outputs(inputs: Sequence[Tensor]) -> list[Tensor]:
        return Watcher(tracer.sandbox).outputs(signature, inputs)

    run = replay(_INPUT_SCALE, thorough=False)
    if not run.informative:
        # A small network may give zero for an input and not for its negative.
        run = replay(-_INPUT_SCALE, thorough=True)
    elif run.problem:
        # A short cut may have caused the problem, so run the same input without them.
        earlier = model_outputs(run.inputs) if run.skipped else run.results
        run = replay(_INPUT_SCALE, thorough=True)
        if not all(_close(*pair, tolerance) for pair in zip(earlier, run.results, strict=False)):
            raise UnsupportedModelError(f"The model disagrees with itself on one input. {_REMEDY}")
    if run.problem or not run.informative:
        own = dag.values()
        if not all(own[weight].isfinite().all() for weight in dag.weights):
            raise not_finite(own, dag.weights)
    if run.problem and not run.outputs_agree(model_outputs(seen)):
        raise DisagreementError(f"{run.problem} {_REMEDY}")
    if run.unchecked and not run.informative:
        notify(
            "The model's own output overflows or vanishes on a random input. The capture was "
            f"compared with it op by op up to {run.unchecked.place}; the rest is unchecked."
        )
    check_batch_sizes(
        signature,
        tracer.sandbox,
        dag,
        row_by_row=tracer.row_by_row,
        row=run.inputs,
        row_outputs=None if run.skipped else run.results,
        other_row=seen,
        tolerance=tolerance,
    )


class ReplayChecker(Watcher):
    """Runs the model, and the captured DAG in step with it.

    Unless it is ``thorough``, it takes two short cuts. It compares an activation and the op before
    it as one step, and reports a problem if the activation is flat and so would hide a fault. And
    where the model and the DAG would make the very same large convolution, it gives both the same
    random numbers in place of the result: the later ops are tested as well on those.
    """

    def __init__(
        self, tracer: Tracer, dag: Dag, values: Values, tolerance: float, *, thorough: bool
    ) -> None:
        super().__init__(tracer.sandbox)
        self.sees_functions = not tracer.row_by_row
        self.dag, self.values, self.tolerance, self.thorough = dag, values, tolerance, thorough
        self.problem: str | None = None
        self.unchecked: Node | None = None  # the first node whose operands overflow or vanish
        self.skipped = 0  # convolutions that were not computed
        self._calls, self._position = tracer.calls, 0
        self._pending = set(dag.nodes)  # not computed yet
        self._known: dict[Node, Tensor] = {}  # computed, and kept until the last of their `_uses`
        self._uses = Counter([*dag.outputs, *(n for node in dag.nodes for n in node.inputs)])
        self._vanished: set[Node] = set()
        # The operand of a convolution is compared when that runs, and an activation's with it.
        deferred = (Convolution,) if thorough else (Convolution, Activation)
        others = (node for node in dag.nodes if not isinstance(node.op, deferred))
        self._compared = {*dag.outputs, *(source for node in others for source in node.inputs)}

    def replay(self, signature: Signature, inputs: Sequence[Tensor]) -> None:
        """Run the model, and leave any disagreement in ``problem``."""
        self.inputs = inputs
        for node, x in zip(self.dag.inputs, inputs, strict=True):
            self._keep(node, as_real(x)[None])
        self.results = self.outputs(signature, inputs)
        # If the outputs overflow or vanish, their agreement shows nothing.
        self.informative = all(map(_is_finite_and_not_tiny, self.results))
        if self._position != len(self._calls) or len(self.results) != len(self.dag.outputs):
            self.problem = self.problem or _OTHER_OPS
        for node, theirs in zip(self.dag.outputs, self.results, strict=False):
            if not self.problem and _is_finite_and_not_tiny(theirs):
                self._compare(node, theirs)

    def outputs_agree(self, others: Sequence[Tensor]) -> bool:
        """Whether the DAG's outputs are the model's, even if one op lost digits to cancellation.

        They must also differ from the ``others`` of another input, or almost any DAG would agree.
        """
        computed = self.dag.compute([as_real(x)[None] for x in self.inputs], self.values)
        if not self.informative or not len(computed) == len(others) == len(self.results):
            return False
        return all(
            _close(ours[0], theirs, self.tolerance)
            and not _close(other, theirs, _DISTINCT * self.tolerance)
            for ours, other, theirs in zip(computed, others, self.results, strict=True)
        )

    def before_call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Give Python's and NumPy's generators another state than the trace saw.
        random.seed(random.random())
        np.random.seed(np.random.randint(2**31))
        return super().before_call(inputs)

    def treats_as_one_op(self, module: nn.Module, x: Tensor) -> bool:
        ahead = self._calls[self._position : self._position + 1]
        return bool(self.problem) or any(call.what is module for call in ahead)

    def on_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        nodes, result = self._traced_values(module), super().on_activation(module, x)
        self._compare_all(nodes, [result])
        return result

    def on_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if operator.is_detach:
            return operator.op(*args, **kwargs)
        nodes, result = self._traced_values(operator), None
        compares = not (operator.is_view or self._pending.isdisjoint(nodes))
        if compares and operator.shown == "convolution":
            result = self._convolve_once(operator, nodes[0], args)
        if result is None:
            result = operator.op(*args, **kwargs)
        if compares:
            self._compare_all(nodes, tensors_in(result) or operator.targets(args, kwargs))
        return result

    def _traced_values(self, what: Operator | nn.Module) -> Sequence[Any]:
        """Advance by one call, and return the values that the trace gave its results."""
        ahead = self._calls[self._position : self._position + 1]
        self._position += 1
        if not (self.problem or (ahead and ahead[0].what is what)):
            self.problem = _OTHER_OPS
        return () if self.problem else ahead[0].values

    def _convolve_once(self, operator: Operator, last: Node, args: Sequence[Any]) -> Tensor | None:
        """Compare the operand, and give one result to both if the DAG's call would be the same."""
        # With a bias, the last node of the call is the addition, and the convolution its operand.
        node = last if isinstance(last.op, Convolution) or not last.inputs else last.inputs[0]
        if not isinstance(op := node.op, Convolution) or node.origin is not last.origin:
            return None
        x, weight, bias, stride, padding, dilation, transposed, _, groups = args[:9]
        self._compare(node.inputs[0], x)
        ours, rank = self.values[op.weight], len(op.stride)
        settings = [*(per_axis(s, rank) for s in (stride, padding, dilation)), groups, transposed]
        if (
            settings != [op.stride, op.padding, op.dilation, op.groups, False]
            or op.output_padding is not None
            or x.dtype not in (torch.float32, torch.float64)
            or not (ours is weight or torch.equal(ours, weight))
        ):
            return None
        costly = node.size * weight.numel() >= _WORTH_SKIPPING * len(weight)
        if costly and not self.thorough and shape_only.batches(operator, args):
            self.skipped += 1
            shape = len(x), *operator.op(x[:0], weight, None, *args[3:]).shape[1:]
            result = _noise(math.prod(shape), self.skipped).view(shape).to(x.dtype)
        else:
            result = operator.op(x, weight, None, *args[3:])
        if result.shape != node.shape:
            return None
        self._keep(node, result[None])
        if self.thorough and not _is_finite_and_not_tiny(result):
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
            error = _largest_magnitude(gap)
            if not math.isfinite(error):
                self.unchecked = self.unchecked or node
            elif error > _tiny(theirs.dtype) or not self.thorough:
                agrees = self._is_small(error, real, node)
            later_uses = self._uses[node] if node in self._compared else self._uses[node] - 1
            if error and later_uses > 0:  # the memory of gap is free to hold the model's value
                self._known[node] = gap.to(real.dtype).copy_(real)[None]
        if self.thorough and not _is_finite_and_not_tiny(theirs):
            self._vanished.add(node)
        if not agrees:
            self.problem = f"The capture disagrees with the model at {node.place}."

    def _is_small(self, error: float, theirs: Tensor, node: Node) -> bool:
        """Whether an error is within the tolerance, relative to the model's largest entry."""
        must_vary = not self.thorough and isinstance(node.op, Activation)
        for part in theirs.reshape(-1)[:_FIRST_ENTRIES], theirs:
            low, high = _min_and_max(part)
            if error <= self.tolerance * max(high, -low) and (low < high or not must_vary):
                return True
        return False

    def _value(self, wanted: Node) -> Tensor:
        for node in ancestry([wanted], stop=lambda node: node not in self._pending):
            operands = [self._known[source] for source in node.inputs]
            value = node.op.compute(node, operands, self.values)
            self._keep(node, value if operands else value.to(as_real(self.inputs[0])))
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


def _noise(size: int, shift: int) -> Tensor:
    """Return random numbers that must not be written to. Each shift gives other ones."""
    pool = _noise_pool()
    if size > len(pool) - _NOISE_SHIFTS:
        pool = pool.repeat(size // len(pool) + 2)
    return pool[shift % _NOISE_SHIFTS :][:size]


@cache
def _noise_pool() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(_NOISE_SIZE, np.float32))


def _min_and_max(tensor: Tensor) -> tuple[float, float]:
    """Return the least and the greatest value, or NaN."""
    low, high = torch.aminmax(tensor.abs() if tensor.is_complex() else tensor)
    return low.item(), high.item()


def _largest_magnitude(tensor: Tensor) -> float:
    low, high = _min_and_max(tensor)
    return max(high, -low)


@cache
def _tiny(dtype: torch.dtype) -> float:
    return torch.finfo(dtype if dtype.is_floating_point else torch.float32).tiny


def _is_finite_and_not_tiny(tensor: Tensor) -> bool:
    """Whether a tensor is clear of overflow and underflow, so that a comparison means something."""
    return _CLEAR_OF_UNDERFLOW * _tiny(tensor.dtype) < _largest_magnitude(tensor) < math.inf


def _close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    real = as_real(theirs)
    slack = max(tolerance * _largest_magnitude(real), _tiny(theirs.dtype))
    return ours.shape == real.shape and _largest_magnitude(ours.to(real) - real) <= slack
