"""A model as its user runs it: in its own number type, on inputs that this type can hold."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from dagnorm._common.arrays import Floats, on_host
from dagnorm._common.errors import DagnormError, holding_notices
from dagnorm.frontends.torch.capturing import capture, run_rows
from dagnorm.network import Network
from dagnorm.network.constants import Values, without_autocast
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag, coarsest
from dagnorm.network.final import final_softmaxes
from dagnorm.network.flat.from_dag import are_unchanged
from dagnorm.network.ops import Softmax
from dagnorm.network.position_classes import Shape
from dagnorm.verification.regions import Boxes


def capture_for_box(model: nn.Module, shape: Shape) -> Network:
    """Capture a bare module, given the shape of a box's ends.

    The ends should have no batch axis, but users of other tools write one. Many models run with
    either reading, and some then compute different functions, as ``Softmax(dim=1)`` does.
    """
    as_batch = _capture_as_batch(model, shape)
    if as_batch is None:
        return capture(model, shape)
    try:
        as_row = capture(model, shape)
        if _agree(as_row, as_batch):
            return as_row
    except DagnormError:
        pass
    if shape[0] > 1:
        raise DagnormError(
            f"The ends have the shape {shape}, which this model reads as a batch of {shape[0]}. "
            "Give one box at a time. If that is the shape of one input, pass "
            f"dagnorm.capture(model, {shape}) in place of the model."
        )
    return as_batch


def _capture_as_batch(model: nn.Module, shape: Shape) -> Network | None:
    """Return the network whose batch axis is the first of ``shape``, if the model has one."""
    if len(shape) < 2:
        return None
    try:
        with holding_notices():
            network = capture(model, shape[1:])
    except DagnormError:
        return None
    keeps_batch_axis = all(node.shape[:1] == (1,) for node in current_dag(network).whole.outputs)
    return network if keeps_batch_axis else None


def _agree(as_row: Network, as_batch: Network) -> bool:
    """Whether the two readings give the same outputs on a few random inputs."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(8, *as_row.input_shapes[0], generator=generator, dtype=torch.float64)
    with torch.no_grad():
        results = as_row(x), as_batch(x.flatten(0, 1))
    first, second = (_flat_rows(result, len(x)) for result in results)
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-9, atol=0)


def graph_module_dtype(module: nn.Module, *inputs: Any) -> torch.dtype:
    """Return the type that a graph's module rounds to: that of its weights or of its inputs."""
    tensors = [*module.parameters(), *(x for x in inputs if isinstance(x, torch.Tensor))]
    return coarsest(tensor.dtype for tensor in tensors)


def representable(points: Floats, low: Floats, high: Floats, dtype: torch.dtype) -> Floats:
    """Move each entry to the nearest number of a type that lies in its interval.

    An interval such as [0.1, 0.1] holds no float32. Its entry stays, and the model rounds it.
    """
    rounded = torch.from_numpy(points).to(dtype)
    infinity = torch.full_like(rounded, math.inf)
    nearest = on_host(rounded)
    moved = np.where(nearest > high, on_host(rounded.nextafter(-infinity)), nearest)
    moved = np.where(nearest < low, on_host(rounded.nextafter(infinity)), moved)
    return np.where((low <= moved) & (moved <= high), moved, points)


def to_numpy(values: Floats, dtype: torch.dtype) -> NDArray[np.floating]:
    rounded = torch.from_numpy(values).to(dtype)
    return (rounded.float() if dtype == torch.bfloat16 else rounded).numpy()


def ends_in_one_softmax(dag: Dag) -> bool:
    """Whether one softmax gives all the outputs, which then rank as its logits do."""
    softmaxes = final_softmaxes(dag.whole)
    if len(softmaxes) != 1 or not isinstance(op := softmaxes[0].op, Softmax):
        return False
    return softmaxes[0].shape[op.axis] == sum(node.size for node in dag.outputs)


def model_outputs(model: Network | nn.Module, points: Floats, dtype: torch.dtype) -> Floats:
    """Run a network or a graph's module on flat rows of inputs, and return flat rows."""
    rows = torch.from_numpy(points)
    with torch.no_grad():
        if not isinstance(model, Network):
            return on_host(model(rows.to(dtype)))
        return _flat_rows(run_rows(model, _as_batches(rows, model.input_shapes)), len(points))


class DeferredRun:
    """Runs a network on some points when it is called, with the weights that it had before.

    If the model has changed by then, its recorded operations run in its place, in its own type.
    """

    def __init__(
        self, network: Network, dag: Dag, weights: Values, points: Floats, box: Boxes
    ) -> None:
        self.network, self.dag, self.points, self.box = network, dag, points, box
        self.weights = weights

    def __call__(self) -> tuple[Floats, Floats]:
        dag = self.dag.whole
        points = representable(self.points, self.box.low, self.box.high, dag.dtype)
        if current_dag(self.network) is self.dag and are_unchanged(self.weights, dag.values()):
            return points, model_outputs(self.network, points, dag.dtype)
        shapes = [node.shape for node in dag.inputs]
        rows = _as_batches(torch.from_numpy(points).to(dag.dtype), shapes)
        on_cpu = {weight: was.cpu() for weight, was in self.weights.items()}
        with torch.no_grad(), without_autocast():
            return points, _flat_rows(dag.compute(rows, on_cpu), len(points))


def _as_batches(rows: torch.Tensor, shapes: Sequence[Shape]) -> list[torch.Tensor]:
    """Cut flat rows into one batch for each input."""
    parts = rows.split([math.prod(shape) for shape in shapes], dim=1)
    return [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]


def _flat_rows(result: Any, rows: int) -> Floats:
    tensors = [result] if isinstance(result, torch.Tensor) else result
    return np.hstack([on_host(tensor).reshape(rows, -1) for tensor in tensors])
