"""Testing a capture against its model, on an input that the trace did not see.

The model runs again, and each of its results is compared with what the DAG computes from the
model's own operands, so that no rounding builds up. This finds randomness, state that is kept
between calls, and work that the trace could not see.

In this file, ``captured`` is a tensor from the DAG, and ``actual`` the same one from the model.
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
    values = dag.whole.values()
    tolerance = torch.finfo(dag.dtype).eps ** _TOLERANCE_POWER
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
        earlier_outputs = model_outputs(run.inputs) if run.skipped else run.results
        run = replay(_INPUT_SCALE, thorough=True)
        _check_repeatable(earlier_outputs, run.results, tolerance)

    if run.problem or not run.informative:
        _check_finite_weights(dag)  # the likeliest cause, which has a message of its own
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


def _check_repeatable(first: Sequence[Tensor], second: Sequence[Tensor], tolerance: float) -> None:
    """Raise unless two runs of the model on one input gave the same outputs."""
    for earlier, later in zip(first, second, strict=False):
        if not _close(earlier, later, tolerance):
            raise UnsupportedModelError(f"The model disagrees with itself on one input. {_REMEDY}")


def _check_finite_weights(dag: Dag) -> None:
    values = dag.values()
    if not all(values[weight].isfinite().all() for weight in dag.weights):
        raise not_finite(values, dag.weights)


class ReplayChecker(Watcher):
    """Runs the model, and the captured DAG in step with it.

    Unless it is ``thorough``, it takes two short cuts:

    - It compares an activation and the op before it as one step. If the activation's result is
      constant, and so would hide a fault, it reports a problem.
    - Where the model and the DAG would make the very same large convolution, it gives both the
      same random numbers in place of the result. The later ops are tested as well on those.
    """

    def __init__(
        self, tracer: Tracer, dag: Dag, values: Values, tolerance: float, *, thorough: bool
    ) -> None:
        super().__init__(tracer.sandbox)
        self.sees_functions = not tracer.row_by_row
        self.dag, self.values = dag, values
        self.tolerance, self.thorough = tolerance, thorough

        # What `replay` finds.
        self.inputs: Sequence[Tensor] = ()
        self.results: list[Tensor] = []  # the model's outputs
        self.informative = False  # outputs that overflow or vanish show nothing by agreeing
        self.problem: str | None = None  # the first disagreement
        self.unchecked: Node | None = None  # the first node whose operands overflow or vanish
        self.skipped = 0  # convolutions that were not computed

        self._calls = tracer.calls
        self._position = 0  # of the call that the model should make next
        self._pending = set(dag.nodes)  # not computed yet
        self._known: dict[Node, Tensor] = {}  # computed, and kept until the last of their `_uses`
        self._uses = Counter([*dag.outputs, *(n for node in dag.nodes for n in node.inputs)])
        self._out_of_range: set[Node] = set()  # those whose values overflow or vanish
        self._compared_at_once = _nodes_to_compare_at_once(dag, thorough=thorough)

    def replay(self, signature: Signature, inputs: Sequence[Tensor]) -> None:
        """Run the model, and leave any disagreement in ``problem``."""
        self.inputs = inputs
        for node, x in zip(self.dag.inputs, inputs, strict=True):
            self._keep(node, as_real(x)[None])
        self.results = self.outputs(signature, inputs)
        self.informative = all(map(_is_finite_and_not_tiny, self.results))
        if self._position != len(self._calls) or len(self.results) != len(self.dag.outputs):
            self.problem = self.problem or _OTHER_OPS
        for node, actual in zip(self.dag.outputs, self.results, strict=False):
            if not self.problem and _is_finite_and_not_tiny(actual):
                self._compare(node, actual)

    def outputs_agree(self, others: Sequence[Tensor]) -> bool:
        """Whether the DAG's outputs are the model's, even if one op lost digits to cancellation.

        They must also differ from the ``others`` of another input, or almost any DAG would agree.
        """
        computed = self.dag.compute([as_real(x)[None] for x in self.inputs], self.values)
        if not self.informative or not len(computed) == len(others) == len(self.results):
            return False
        return all(
            _close(captured[0], actual, self.tolerance)
            and not _close(other, actual, _DISTINCT * self.tolerance)
            for captured, other, actual in zip(computed, others, self.results, strict=True)
        )

    # The hooks of `Watcher`

    def before_call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Give Python's and NumPy's generators another state than the trace saw.
        random.seed(random.random())
        np.random.seed(np.random.randint(2**31))
        return super().before_call(inputs)

    def treats_as_one_op(self, module: nn.Module, x: Tensor) -> bool:
        return bool(self.problem) or self._is_next(module)

    def on_activation(self, module: nn.Module, x: Tensor) -> Tensor:
        nodes = self._advance(module)
        result = super().on_activation(module, x)
        self._compare_all(nodes, [result])
        return result

    def on_operator(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if operator.is_detach:
            return operator.op(*args, **kwargs)
        nodes = self._advance(operator)
        if operator.is_view or self._pending.isdisjoint(nodes):  # there is nothing new to compare
            return operator.op(*args, **kwargs)
        result = None
        if operator.shown == "convolution":
            result = self._convolve_once(operator, nodes[0], args)
        if result is None:
            result = operator.op(*args, **kwargs)
        self._compare_all(nodes, tensors_in(result) or operator.targets(args, kwargs))
        return result

    # Keeping in step with the trace

    def _is_next(self, what: Operator | nn.Module) -> bool:
        """Whether this is the call that the trace saw at this point."""
        return self._position < len(self._calls) and self._calls[self._position].what is what

    def _advance(self, what: Operator | nn.Module) -> Sequence[Any]:
        """Advance by one call, and return the values that the trace gave its results."""
        if not self.problem and not self._is_next(what):
            self.problem = _OTHER_OPS
        values = () if self.problem else self._calls[self._position].values
        self._position += 1
        return values

    def _convolve_once(self, operator: Operator, last: Node, args: Sequence[Any]) -> Tensor | None:
        """Compare the operand, and give one result to both if the DAG's call would be the same.

        Return None if it would not, so that each computes its own.
        """
        # With a bias, the last node of the call is the addition, and the convolution its operand.
        node = last if isinstance(last.op, Convolution) or not last.inputs else last.inputs[0]
        if not isinstance(node.op, Convolution) or node.origin is not last.origin:
            return None
        x, weight, bias, *settings = args
        self._compare(node.inputs[0], x)
        if x.dtype not in (torch.float32, torch.float64):
            return None
        if not _is_same_convolution(node.op, self.values, weight, settings):
            return None

        costly = node.size * weight.numel() >= _WORTH_SKIPPING * len(weight)
        if costly and not self.thorough and shape_only.batches(operator, args):
            self.skipped += 1
            no_rows = operator.op(x[:0], weight, None, *settings)
            shape = len(x), *no_rows.shape[1:]
            result = _noise(math.prod(shape), self.skipped).view(shape).to(x.dtype)
        else:
            result = operator.op(x, weight, None, *settings)
        if result.shape != node.shape:
            return None
        self._keep(node, result[None])
        if self.thorough and not _is_finite_and_not_tiny(result):
            self._out_of_range.add(node)
        if bias is None:
            return result.clone()  # the model may write to it
        return result + bias.view(-1, *[1] * len(node.op.stride))

    # Comparing

    def _compare_all(self, nodes: Sequence[Any], results: Sequence[Tensor]) -> None:
        for node, actual in zip(nodes, results, strict=False):
            if node in self._pending and node in self._compared_at_once and not self.problem:
                self._compare(node, actual)

    def _compare(self, node: Node, actual: Tensor) -> None:
        """Compare a node with the model's value, and go on from the model's."""
        captured = self._value(node)[0]
        real = as_real(actual)
        agrees = captured.shape == real.shape
        if agrees:
            gap = captured - real
            error = _largest_magnitude(gap)
            if not math.isfinite(error):
                self.unchecked = self.unchecked or node
            elif error > _tiny(actual.dtype) or not self.thorough:
                agrees = self._is_small(error, real, node)
            if error and self._is_read_later(node):
                # Keep a copy of the model's value. The memory of the gap is free to hold it.
                self._known[node] = gap.to(real.dtype).copy_(real)[None]
        if self.thorough and not _is_finite_and_not_tiny(actual):
            self._out_of_range.add(node)
        if not agrees:
            self.problem = f"The capture disagrees with the model at {node.place}."

    def _is_read_later(self, node: Node) -> bool:
        """Whether the DAG reads a node again, apart from a convolution that is running on it."""
        running_uses = 0 if node in self._compared_at_once else 1
        return self._uses[node] > running_uses

    def _is_small(self, error: float, actual: Tensor, node: Node) -> bool:
        """Whether an error is within the tolerance, relative to the model's largest entry."""
        must_vary = not self.thorough and isinstance(node.op, Activation)
        for part in actual.reshape(-1)[:_FIRST_ENTRIES], actual:
            low, high = _min_and_max(part)
            if error <= self.tolerance * max(high, -low) and (low < high or not must_vary):
                return True
        return False

    # Computing the DAG

    def _value(self, wanted: Node) -> Tensor:
        """Return a node's value, after computing those of its ancestors that are still pending."""
        for node in ancestry([wanted], stop=lambda node: node not in self._pending):
            operands = [self._known[source] for source in node.inputs]
            value = node.op.compute(node, operands, self.values)
            if not operands:  # nothing has given it the inputs' type and device
                value = value.to(as_real(self.inputs[0]))
            self._keep(node, value)
        return self._known[wanted]

    def _keep(self, node: Node, value: Tensor) -> None:
        """Store a node's value, and free the operands that no other node needs."""
        self._known[node] = value
        self._pending.discard(node)
        if node.inputs and self._out_of_range.issuperset(node.inputs):
            self.unchecked = self.unchecked or node
        for source in node.inputs:
            self._uses[source] -= 1
            if not self._uses[source]:
                del self._known[source]


def _nodes_to_compare_at_once(dag: Dag, *, thorough: bool) -> set[Node]:
    """Return the nodes that are compared as soon as the model has computed them.

    A convolution's operand waits until that runs. In a quick check, an activation's operand is
    tested only through the activation's result.
    """
    deferring = (Convolution,) if thorough else (Convolution, Activation)
    nodes = set(dag.outputs)
    for node in dag.nodes:
        if not isinstance(node.op, deferring):
            nodes.update(node.inputs)
    return nodes


def _is_same_convolution(
    op: Convolution, values: Values, weight: Tensor, settings: Sequence[Any]
) -> bool:
    """Whether an op has the weight of an ATen call, and the settings that follow its bias."""
    stride, padding, dilation, transposed, _, groups = settings[:6]
    if transposed or op.output_padding is not None or groups != op.groups:
        return False
    window = [per_axis(setting, len(op.stride)) for setting in (stride, padding, dilation)]
    if window != [op.stride, op.padding, op.dilation]:
        return False
    return values[op.weight] is weight or torch.equal(values[op.weight], weight)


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


def _close(captured: Tensor, actual: Tensor, tolerance: float) -> bool:
    real = as_real(actual)
    slack = max(tolerance * _largest_magnitude(real), _tiny(actual.dtype))
    return captured.shape == real.shape and _largest_magnitude(captured.to(real) - real) <= slack
