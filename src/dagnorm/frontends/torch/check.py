"""Testing a capture against its model on an input that the trace did not see."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm.errors import DagnormError, UnsupportedModelError, notify
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.state import undisturbed
from dagnorm.frontends.torch.tracer import Tracer
from dagnorm.network.constants import ancestry, not_finite
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Concatenate, Maximum, Node, Stencil

_REMEDY = (
    "Its forward may use randomness, keep state between calls, or compute outside PyTorch's "
    "operators. Make it a plain function of its input."
)


@dataclass
class Check:
    """A finished trace: the model's ``outputs`` on ``inputs``, and the ``dag`` made of it."""

    signature: Signature
    tracer: Tracer
    dag: Dag
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def __post_init__(self) -> None:
        self.model: nn.Module = self.tracer.model
        self.values = self.dag.values()
        eps = max(self.tracer.precision, *(torch.finfo(x.dtype).eps for x in self.inputs))
        self.tolerance = eps**0.45

    def run(self) -> None:
        """Raise unless the DAG computes what the model does, one row at a time."""
        inputs = [2 * x for x in self.signature.sample(self.model, seed=1)]
        outputs = self._model(inputs)
        if not all(map(_telling, outputs)):  # a small network may just be switched off there
            inputs = [-x for x in inputs]
            outputs = self._model(inputs)
        replayed = self._replay(inputs)
        agrees = all(map(self._close, replayed, outputs))
        # An output that hardly moves with the input would agree with almost any DAG.
        moves = not any(self._close(a, b, 10) for a, b in zip(self.outputs, outputs, strict=True))
        healthy = all(map(_telling, outputs))
        if not (agrees and moves and healthy):
            self._op_by_op(inputs, outputs, healthy)
        if any(map(may_mix_rows, self.dag.nodes)):
            self._rows_apart(inputs, outputs)

    def _model(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with undisturbed(self.model):
            _reseed()
            return [y.clone() for y in self.signature.call(self.model, [x.clone() for x in inputs])]

    def _replay(self, inputs: Sequence[Tensor], watch: object = None) -> list[Tensor]:
        rows = [_widened(x)[None] for x in inputs]
        return [y[0] for y in self.dag.compute(rows, self.values, watch)]  # type: ignore[arg-type]

    def _close(self, ours: Tensor, theirs: Tensor, slack: float = 1, floor: float = 0) -> bool:
        if ours.shape != theirs.shape:
            return False
        theirs = _widened(theirs)
        scale = max(float(theirs.abs().max()), floor)
        return float((ours.to(theirs) - theirs).abs().max()) <= slack * self.tolerance * scale

    def _op_by_op(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], healthy: bool) -> None:
        """Compare each op on the model's own values, so that no rounding builds up."""
        if not all(self.values[weight].isfinite().all() for weight in self.dag.weights):
            raise not_finite(self.values, self.dag.weights)
        second, copies = Tracer(self.model, keep=True), [x.clone() for x in inputs]
        with second.watching(copies):
            _reseed()
            self.signature.call(self.model, copies)
        routes = [[(n.call, n.shape) for n, _ in t.results] for t in (self.tracer, second)]
        if routes[0] != routes[1]:
            raise UnsupportedModelError(f"The model ran other ops on a second input. {_REMEDY}")
        pairs = zip(self.tracer.results, second.results, strict=True)
        expected = {node: value for (node, _), (_, value) in reversed(list(pairs))}
        unchecked: list[Node] = []

        def watch(node: Node, operands: list[Tensor], value: Tensor) -> Tensor:
            theirs = expected.get(node)
            if theirs is None:
                return value
            floor = torch.finfo(theirs.dtype).tiny / self.tolerance
            in_range = all(x.isfinite().all() for x in (theirs, value, *operands))
            if not in_range or (operands and not any(map(_telling, operands))):
                unchecked.append(node)
            if in_range and not self._close(value[0], theirs, floor=floor):
                raise UnsupportedModelError(
                    f"The capture disagrees with the model at {_place(node)}. {_REMEDY}"
                )
            return _widened(theirs)[None]

        for ours, theirs in zip(self._replay(inputs, watch), outputs, strict=True):
            if _telling(theirs) and not self._close(ours, theirs):
                raise UnsupportedModelError(f"The capture disagrees with the model. {_REMEDY}")
        if unchecked and not healthy:
            notify(
                "The model's own output overflows or vanishes on a random input. The capture was "
                f"compared with it op by op up to {_place(unchecked[0])}; the rest is unchecked."
            )

    def _rows_apart(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Two rows in one batch must give what each gives alone, in whatever arrangement."""
        try:
            joint = self._model([torch.cat(pair) for pair in zip(self.inputs, inputs, strict=True)])
        except DagnormError:
            return  # it takes one row at a time, so there is nothing to mix
        fixed = [not any(n in self.dag.inputs for n in ancestry([y])) for y in self.dag.outputs]
        for both, first, second, same in zip(joint, self.outputs, outputs, fixed, strict=True):
            apart = torch.cat([first.flatten(), second.flatten()]).sort().values
            # A row that is centred on its batch is zero when it comes alone.
            telling = _telling(apart) or (_telling(both) and not apart.any())
            if telling and not same and not self._close(both.flatten().sort().values, apart):
                places = dict.fromkeys(_place(n) for n in self.dag.nodes if _acts_on_rows(n))
                raise UnsupportedModelError(
                    "The model mixes the rows of a batch, so one row has no path norm. Look at "
                    f"{', '.join(places) or 'its reshapes'}, and work on the other axes only."
                )


def _acts_on_rows(node: Node) -> bool:
    """Whether an op works along an axis that could be the batch, which was traced with one row."""
    if isinstance(node.op, Maximum):
        axes = list(node.op.taps)
    else:
        axes = [node.op.axis] if isinstance(node.op, Stencil | Concatenate) else []
    return 0 in axes


def may_mix_rows(node: Node) -> bool:
    """Whether a node that was built for one row could read other rows in a batch."""
    return node.shape[:1] != (1,) or _acts_on_rows(node) or getattr(node.op, "order", (0,))[0] != 0


def _telling(tensor: Tensor) -> bool:
    """Whether a tensor is finite and clear of underflow, so that a comparison means something."""
    return 1e3 * torch.finfo(tensor.dtype).tiny < float(tensor.abs().max()) < float("inf")


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _place(node: Node) -> str:
    return f"{node.call} in {node.path or 'its own forward'}"


def _reseed() -> None:
    """Give Python's and NumPy's generators another state than the trace saw."""
    random.seed(random.random())
    np.random.seed(np.random.randint(2**31))
