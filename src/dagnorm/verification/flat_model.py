"""What a user passes as a network and as a box, as functions and ends on flat vectors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm.graph import Graph
from dagnorm.graph.edges import real_array
from dagnorm.measure.subject import Subject, as_network
from dagnorm.network.flat.from_graph import graph_program
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Precision
from dagnorm.verification.regions import Boxes

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
Number = TypeVar("Number", bound=np.floating)


class FlatModel:
    """A graph, a network or a module, with all its inputs and all its outputs laid end to end.

    A module is captured for the shape of the box's ends. PyTorch is imported only for a model
    that needs it.

    Attributes:
        program: The model as steps. Its bounds allow for the model's ``rounding`` if asked to.
        dtype: The type in which the model runs, or None for a graph, which runs in float64.
    """

    def __init__(
        self, subject: Subject, low: ArrayLike, high: ArrayLike, *, rounding: bool
    ) -> None:
        self.dtype: torch.dtype | None = None
        if hasattr(subject, "to_graph"):
            from dagnorm.verification.as_run import graph_module_dtype

            self.dtype = graph_module_dtype(subject, low, high)  # type: ignore[arg-type]
        elif hasattr(subject, "forward"):
            from dagnorm.verification.as_run import capture_for_box

            subject = capture_for_box(subject, _input_shape(low, high))  # type: ignore[arg-type]
        self._subject, network = subject, as_network(subject, None)
        self.network, precision = network, Precision()
        if isinstance(network, Graph):
            if self.dtype is not None and rounding:
                from dagnorm.network.flat.from_dag import precision_of

                precision = precision_of(self.dtype)
            self.program = graph_program(network, precision)
            self.input_shapes: list[Shape] = [network.arrays.edges.inputs.shape]
            self.output_shapes: list[Shape] = [network.arrays.edges.outputs.shape]
            return
        from dagnorm.network.core import current_dag
        from dagnorm.network.dag import refuse_opened, row_shape
        from dagnorm.network.flat.from_dag import precision_of, translate

        refuse_opened(dag := current_dag(network), "A bound over a box")
        self.dtype, self._dag = dag.dtype, dag
        self.input_shapes = [row_shape(node) for node in dag.inputs]
        self.output_shapes = [row_shape(node) for node in dag.outputs]
        if rounding:
            precision = precision_of(dag.dtype, in_torch=network.model is not None)
        output, self._weights = translate(dag.whole)
        self.program = Program(output, precision)

    @property
    def type_name(self) -> str:
        return "float64" if self.dtype is None else str(self.dtype).removeprefix("torch.")

    @property
    def output_shape(self) -> Shape:
        """The shape of the one output, or else the size of all the outputs."""
        first, *others = self.output_shapes
        return first if first and not others else (self.program.output.size,)

    def run(self, points: Floats, box: Boxes) -> tuple[Floats, Floats]:
        """Move points to the nearest that the model can take in a box, and run the model there."""
        if self.dtype is None:
            return points, self.network(points)
        from dagnorm.verification.as_run import model_outputs, representable

        points = representable(points, box.low, box.high, self.dtype)
        return points, model_outputs(self._subject, points, self.dtype)  # type: ignore[arg-type]

    def run_later(self, points: Floats, box: Boxes) -> Callable[[], tuple[Floats, Floats]]:
        """Put `run` off for a small network, on which it takes many times as long as a bound."""
        if isinstance(self.network, Graph) or self._weights is None:
            result = self.run(points, box)
            return lambda: result
        from dagnorm.verification.as_run import DeferredRun

        return DeferredRun(self.network, self._dag, self._weights, points, box)

    def cast(self, values: Floats) -> NDArray[np.floating]:
        """Round values to the model's number type. NumPy holds a bfloat16 in a float32."""
        if self.dtype is None:
            return values
        from dagnorm.verification.as_run import to_numpy

        return to_numpy(values, self.dtype)

    def read_box(self, low: ArrayLike, high: ArrayLike) -> Boxes:
        box = Boxes(self._read_end("low", low), self._read_end("high", high))
        if (is_crossed := box.low > box.high).any():
            at = is_crossed.argmax()
            raise DagnormError(
                f"The box is empty: at entry {at} of the input, low is {box.low[0, at]:g} and high "
                f"is {box.high[0, at]:g}. Give a low that is at most high."
            )
        return box

    def _read_end(self, name: str, end: ArrayLike) -> Floats:
        """Return one end of the box as a single flat row."""
        shapes = self.input_shapes
        if len(shapes) > 1 and isinstance(end, list | tuple) and len(end) == len(shapes):
            parts = zip(end, shapes, strict=True)
            row = np.concatenate(
                [_spread(name, real_array(name, it), shape) for it, shape in parts]
            )
        elif (given := real_array(name, end)).shape == (self.program.input.size,):
            row = np.array(given)
        else:
            row = np.concatenate([_spread(name, given, shape) for shape in shapes])
        if not np.isfinite(row).all():
            raise DagnormError(
                f"The box must be bounded, but {name} holds {row[~np.isfinite(row)][0]}. Give "
                "finite ends, or use lipschitz_bound for a result that holds on all inputs."
            )
        return row[None]


def unflatten(
    shapes: list[Shape], points: NDArray[Number]
) -> NDArray[Number] | tuple[NDArray[Number], ...]:
    """Give the last axis the shape of a model's input. Several inputs come as a tuple."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = zip(np.split(points, ends[:-1], axis=-1), shapes, strict=True)
    inputs = [part.reshape(points.shape[:-1] + shape) for part, shape in parts]
    return inputs[0] if len(inputs) == 1 else tuple(inputs)


def _spread(name: str, end: Floats, shape: Shape) -> Floats:
    full = np.empty(shape)
    try:
        full[...] = end
    except ValueError:
        raise DagnormError(
            f"{name} has the shape {end.shape}, but one input has the shape {shape}. Give one "
            "box, as numbers, as flat arrays, or as arrays that broadcast to that shape."
        ) from None
    return full.ravel()


def _input_shape(low: ArrayLike, high: ArrayLike) -> Shape:
    shapes = (real_array(name, end).shape for name, end in (("low", low), ("high", high)))
    if not (shape := max(shapes, key=len)) or (isinstance(low, tuple) and np.ndim(low[0])):
        raise DagnormError(
            "These ends do not show the shape of the model's input. Give them in that shape, or "
            "pass dagnorm.capture(model, example) in place of the model."
        )
    return shape
