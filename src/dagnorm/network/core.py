"""A real model as a DAG of tensors."""

from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dagnorm.errors import DagnormError
from dagnorm.network.constants import evaluate
from dagnorm.network.dag import Dag, Opening, row_shape
from dagnorm.network.devices import float64_device
from dagnorm.network.expand import expand
from dagnorm.network.position_classes import Shape

if TYPE_CHECKING:
    from dagnorm.graph import Graph


class Network:
    """What `capture` and `load_onnx` return: a model whose nodes are whole tensors.

    A captured network holds no copy of the weights. It reads the model's own at each use, and
    captures the model again if its parameters, hooks, modules or settings have changed.
    """

    def __init__(self, current: Callable[[], Dag], model: nn.Module | None = None) -> None:
        self._current = current
        self.model = model
        """The model that was captured, or None for an ONNX file."""

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        """The shape of each input, without the batch axis."""
        return tuple(map(row_shape, self._current().inputs))

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        """The shape of each output, without the batch axis."""
        return tuple(map(row_shape, self._current().outputs))

    @property
    def opened(self) -> tuple[Opening, ...]:
        """Where the model was opened, in the order it runs. Empty if it was measured whole."""
        return self._current().opened

    def __call__(self, *inputs: Any) -> Any:
        """Evaluate a batch, as the model does in eval mode. Several outputs come as a tuple."""
        dag = self._current()
        batches = [x if isinstance(x, Tensor) else torch.tensor(x) for x in inputs]
        given, wanted = [tuple(x.shape[1:]) for x in batches], [row_shape(n) for n in dag.inputs]
        if given != wanted or len({x.shape[:1] for x in batches}) != 1 or not batches[0].ndim:
            raise DagnormError(
                f"The network takes batches whose rows have the shapes {wanted}, not tensors of "
                f"the shapes {[tuple(x.shape) for x in batches]}. Capture it again for that size."
            )
        values = evaluate(dag.program)
        read = [values[constant] for constant in dag.program if constant.name is not None]
        dtypes = [x.dtype for x in (*batches, *read) if x.is_floating_point()]
        dtype = reduce(torch.promote_types, dtypes, torch.float32)
        device = read[0].device if read else batches[0].device
        device = float64_device(device) if dtype == torch.float64 else device
        pairs = zip(batches, dag.inputs, strict=True)
        results = dag.compute(
            [x.to(device, dtype).reshape(len(x), *n.shape) for x, n in pairs], values
        )
        rows = [y.reshape(len(y), *row_shape(n)) for y, n in zip(results, dag.outputs, strict=True)]
        return rows[0] if len(rows) == 1 else tuple(rows)

    def expand(self) -> "Graph":
        """Unroll linear ops and ReLUs into a `Graph` with the same function and norm.

        It refuses other nonlinearities, and more than 50 million edges.
        """
        return expand(self._current())

    def __repr__(self) -> str:
        return f"Network(inputs={list(self.input_shapes)}, outputs={list(self.output_shapes)})"


def current_dag(network: Network) -> Dag:
    """Return the structure of a network, captured again first if the model has changed."""
    return network._current()
