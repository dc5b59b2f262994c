"""A real model as a DAG of tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError
from dagnorm.network import final
from dagnorm.network.constants import evaluate
from dagnorm.network.dag import Dag, IntegerInput, Opening, as_real, refuse_opened, row_shape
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
        return tuple(map(row_shape, self._current().whole.inputs))

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        """The shape of each output, without the batch axis."""
        return tuple(map(row_shape, self._current().whole.outputs))

    @property
    def opened(self) -> tuple[Opening, ...]:
        """Where the model was opened, in the order it runs. Empty if it was measured whole."""
        return self._current().opened

    @property
    def final_activation(self) -> str | None:
        """``"softmax"``, ``"log_softmax"``, ``"sigmoid"``, ``"log_sigmoid"`` or None."""
        return final.final_activation(self._current())

    @property
    def logits(self) -> "Network":
        """The network of the same model without its final softmax or sigmoid."""
        return Network(partial(_logits, self._current), self.model)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Evaluate a batch, as the model does in eval mode. Several outputs come as a tuple.

        Inputs go by position, or by the keywords of the example or the names in the ONNX file.
        """
        dag = self._current().whole
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            named = dict(inputs[0])
        if all(node.path in named for node in dag.inputs):
            inputs = tuple(named[node.path] for node in dag.inputs)
        batches = [x if isinstance(x, Tensor) else torch.tensor(x) for x in _flatten(inputs)]
        given = [tuple(x.shape[1:]) for x in batches]
        wanted = [row_shape(node) for node in dag.inputs]
        row_counts = {x.shape[:1] for x in batches}
        if given != wanted or len(row_counts) != 1 or batches[0].ndim == 0:
            raise DagnormError(
                f"The network takes batches whose rows have the shapes {wanted}, not tensors of "
                f"the shapes {[tuple(x.shape) for x in batches]}. Capture it again for that size."
            )
        outputs = dag.run_model(batches) if dag.run_model else _evaluate(dag, batches)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def expand(self) -> "Graph":
        """Unroll linear ops and ReLUs into a `Graph` with the same function and norm.

        It leaves out a final softmax. It refuses other nonlinearities, an opened network, and more
        than 50 million edges.
        """
        dag = self._current()
        refuse_opened(dag, "An expansion")
        return expand(dag)

    def __repr__(self) -> str:
        fields = f"inputs={list(self.input_shapes)}, outputs={list(self.output_shapes)}"
        if self.opened:
            fields += f", opened={len(self.opened)}"
        return f"Network({fields})"


def current_dag(network: Network) -> Dag:
    """Return the structure of a network, captured again first if the model has changed."""
    return network._current()


def _evaluate(dag: Dag, batches: list[Tensor]) -> list[Tensor]:
    """Compute the outputs on the weights' device, in the widest dtype of weights and inputs."""
    values = evaluate(dag.program)
    weights = [values[constant] for constant in dag.program if constant.name is not None]
    dtypes = [x.dtype for x in (*batches, *weights) if x.is_floating_point()]
    dtype = reduce(torch.promote_types, dtypes, torch.float32)
    device = weights[0].device if weights else batches[0].device
    if dtype == torch.float64:
        device = float64_device(device)

    inputs = []
    for x, node in zip(batches, dag.inputs, strict=True):
        x = as_real(x.to(device)) if isinstance(node.op, IntegerInput) else x.to(device, dtype)
        inputs.append(x.reshape(len(x), *node.shape))
    outputs = zip(dag.compute(inputs, values), dag.outputs, strict=True)
    return [y.reshape(len(y), *row_shape(node)).to(dtype) for y, node in outputs]


def _logits(current: Callable[[], Dag]) -> Dag:
    return final.logits(current())


def _flatten(inputs: Iterable[Any]) -> Iterator[Any]:
    """Take the batches out of any lists and dicts in which the model wants them."""
    for item in inputs:
        parts = list(item.values()) if isinstance(item, Mapping) else item
        inner = list(_flatten(parts)) if isinstance(parts, list | tuple) else []
        if inner and isinstance(inner[0], Tensor) and inner[0].ndim > 0:
            yield from inner
        else:  # a batch, which may be a nested list of numbers
            yield item
