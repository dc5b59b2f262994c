"""The least and greatest outputs of a network over a box of inputs."""

import math
from typing import Any

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm.graph import Graph
from dagnorm.graph.edges import real_array
from dagnorm.measure.subject import Subject, as_network
from dagnorm.network.flat.from_graph import graph_program
from dagnorm.network.flat.program import Program
from dagnorm.verification.regions import Boxes
from dagnorm.verification.search import OutputRange, Search

Shape = tuple[int, ...]


def output_range(
    subject: Subject, low: Any, high: Any, combine: Any = None, seconds: float = 0
) -> OutputRange:
    """Bound each output over all inputs with ``low ≤ x ≤ high``, rounding included.

    ``low`` and ``high`` are numbers or arrays that broadcast to one input, without its batch axis.
    A model with several inputs takes a tuple of each. ``combine`` is a matrix whose rows are
    applied to the flat outputs: ``[[1, -1]]`` bounds the first minus the second. With ``seconds``,
    the box is split for up to that long, which brings the proved and the reached ends together.
    """
    model, dtype = subject, None
    if hasattr(subject, "to_graph"):
        from dagnorm.verification.as_run import graph_module_dtype

        dtype = graph_module_dtype(subject, low, high)  # type: ignore[arg-type]
    elif hasattr(subject, "forward"):
        from dagnorm.verification.as_run import capture_for_box

        model = capture_for_box(subject, _example(low, high))  # type: ignore[arg-type]
    program, inputs, outputs, dtype = _translated(model, dtype)
    box, size = _read_box(low, high, inputs), program.steps[-1].size
    shape = outputs[0] if len(outputs) == 1 and outputs[0] else (size,)
    if combine is not None:
        combine = _read_combine(combine, size)
        program = program.combined(combine)
        shape = (program.steps[-1].size,)

    def as_inputs(points: Floats) -> Any:
        parts = np.split(points, np.cumsum([math.prod(own) for own in inputs])[:-1], axis=1)
        rows = [part.reshape(*shape, *own) for part, own in zip(parts, inputs, strict=True)]
        return rows[0] if len(rows) == 1 else tuple(rows)

    search = Search(program, box, seconds)
    if dtype is not None:
        from dagnorm.verification.as_run import model_outputs, representable

        def run(points: Floats) -> Floats:
            values = model_outputs(model, points, dtype)  # type: ignore[arg-type]
            return values if combine is None else values @ combine.T

        search.replay(lambda points: representable(points, box.low, box.high, dtype), run)
    return search.result(shape, as_inputs)


def _translated(subject: Subject, dtype: Any) -> tuple[Program, list[Shape], list[Shape], Any]:
    """Return the program, the shapes of the inputs and of the outputs, and any torch type."""
    network = as_network(subject, None)
    if isinstance(network, Graph):
        precision, edges = None, network.arrays.edges
        if dtype is not None:
            from dagnorm.network.flat.from_dag import precision_of

            precision = precision_of(dtype)
        return graph_program(network, precision), [edges.inputs.shape], [edges.outputs.shape], dtype
    from dagnorm.network.core import current_dag
    from dagnorm.network.dag import refuse_opened, row_shape
    from dagnorm.network.flat.from_dag import dag_program

    refuse_opened(dag := current_dag(network), "An output range")
    inputs, outputs = (list(map(row_shape, ends)) for ends in (dag.inputs, dag.outputs))
    return dag_program(dag.whole, in_torch=network.model is not None), inputs, outputs, dag.dtype


def _example(low: Any, high: Any) -> Shape:
    shapes = (real_array(name, end).shape for name, end in (("low", low), ("high", high)))
    if not (shape := max(shapes, key=len)) or (isinstance(low, tuple) and np.ndim(low[0])):
        raise DagnormError(
            "These ends do not show the shape of the model's input. Give them in that shape, or "
            "pass dagnorm.capture(model, example) in place of the model."
        )
    return shape


def _read_box(low: Any, high: Any, shapes: list[Shape]) -> Boxes:
    box = Boxes(_read_end("low", low, shapes), _read_end("high", high, shapes))
    if (crossed := box.low > box.high).any():
        at = crossed.argmax()
        raise DagnormError(
            f"The box is empty: at entry {at} of the input, low is {box.low[0, at]:g} and high is "
            f"{box.high[0, at]:g}. Give a low that is at most high."
        )
    return box


def _read_end(name: str, end: Any, shapes: list[Shape]) -> Floats:
    """Return one end of the box as a single flat row."""
    several = len(shapes) > 1 and isinstance(end, list | tuple)
    if several and len(end) != len(shapes):
        raise DagnormError(f"{name} needs one entry for each of the {len(shapes)} inputs.")
    parts = []
    for given, shape in zip(end if several else [end] * len(shapes), shapes, strict=True):
        given, full = real_array(name, given), np.empty(shape)
        try:
            full[...] = given
        except ValueError:
            raise DagnormError(
                f"{name} has the shape {given.shape}, but one input has the shape {shape}. Give "
                "one box, as numbers or as arrays that broadcast to that shape."
            ) from None
        parts.append(full.ravel())
    if not np.isfinite(row := np.concatenate(parts)).all():
        raise DagnormError(
            f"The box must be bounded, but {name} holds {row[~np.isfinite(row)][0]}. Give finite "
            "ends, or use lipschitz_bound for a result that holds on all inputs."
        )
    return row[None]


def _read_combine(combine: Any, outputs: int) -> Floats:
    matrix = np.atleast_2d(real_array("combine", combine))
    if matrix.shape[1:] != (outputs,) or not matrix.size or not np.isfinite(matrix).all():
        raise DagnormError(
            f"combine must be a matrix of finite numbers with {outputs:,} columns, one for each "
            f"output. It has the shape {matrix.shape}."
        )
    return matrix
