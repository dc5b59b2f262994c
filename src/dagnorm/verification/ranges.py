"""The least and greatest outputs of a network over a box of inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.graph.edges import real_array
from dagnorm.measure.subject import Subject
from dagnorm.network.flat.program import Program
from dagnorm.verification.clock import Clock
from dagnorm.verification.flat_model import FlatModel, unflatten
from dagnorm.verification.goals import Goals, OutputEnds
from dagnorm.verification.regions import Boxes
from dagnorm.verification.search import BranchAndBound

_NOTABLE_GAP = 0.01  # as a share of the range that was reached
_DIGITS = 6


class Reached(NamedTuple):
    """The extreme outputs that inputs gave, and a function that builds `argmin` or `argmax`."""

    low: Floats
    high: Floats
    inputs: Callable[[int], Any]


@dataclass(frozen=True, eq=False, repr=False)
class OutputRange:
    """Where each output lies.

    Its least value is between ``low`` and ``seen_low``, and its greatest between ``seen_high`` and
    ``high``. The outer two are proved, and the inner two were reached.
    """

    low: Floats
    high: Floats
    _reach: Callable[[], Reached]  # running the model can take longer than the proof, so it waits

    @cached_property
    def _reached(self) -> Reached:
        return self._reach()

    @property
    def seen_low(self) -> Floats:
        """The least value that the model gave for each output."""
        return self._reached.low

    @property
    def seen_high(self) -> Floats:
        """The greatest value that the model gave for each output."""
        return self._reached.high

    @cached_property
    def argmin(self) -> Any:
        """For each output, an input at which it takes the value ``seen_low``."""
        return self._reached.inputs(0)

    @cached_property
    def argmax(self) -> Any:
        """For each output, an input at which it takes the value ``seen_high``."""
        return self._reached.inputs(1)

    def __repr__(self) -> str:
        """Round the proved ends outward and the reached ones inward, so that all stay true."""
        fields = []
        for name in "low", "seen_low", "seen_high", "high":
            write = text_below if name in ("low", "seen_high") else text_above
            formatter = {"all": partial(write, digits=_DIGITS)}
            fields.append(f"{name}={np.array2string(getattr(self, name), formatter=formatter)}")  # type: ignore[arg-type]
        return f"OutputRange({', '.join(fields)})"

    def __reduce__(self) -> tuple[object, ...]:
        inputs = (self.argmin, self.argmax).__getitem__
        reach = partial(Reached, self.seen_low, self.seen_high, inputs)
        return OutputRange, (self.low, self.high, reach)


def output_range(
    subject: Subject,
    low: ArrayLike,
    high: ArrayLike,
    combine: ArrayLike | None = None,
    seconds: float = 0,
    rounding: bool = True,
) -> OutputRange:
    """Prove how low and how high each output can go over all inputs with ``low ≤ x ≤ high``.

    Args:
        subject: A `Network`, a `Graph`, or a module if an end has the shape of one input.
        low: A number, a flat array, or an array that broadcasts to one input without its batch
            axis. For a model with several inputs, also a tuple with one entry for each.
        high: The other end, likewise.
        combine: A matrix whose rows are applied to the flat outputs. For example, ``[[1, -1]]``
            bounds the first output minus the second.
        seconds: The most time to spend on bringing the proved and the reached ends together.
        rounding: Whether to allow for the worst that rounding can do in the model's own number
            type. With False the proved ends are those of exact arithmetic.
    """
    clock = Clock(seconds)
    model = FlatModel(subject, low, high, rounding=rounding)
    box, program, shape = model.read_box(low, high), model.program, model.output_shape
    if combine is not None:
        matrix = _read_combine(combine, program.output.size)
        program, shape = program.combined(matrix), (len(matrix),)
    search = search_ends(program, box, clock)

    proved, points = search.lower_bounds(), search.goals.distinct_points()
    if rounding and model.type_name != "float64":
        _point_to_exact_arithmetic(search, proved, model.type_name)
    replay, as_inputs = model.run_later(points, box), partial(unflatten, model.input_shapes)

    def reach() -> Reached:
        """The search ran in float64. What counts as reached is what the model itself gives."""
        inputs, outputs = replay()
        ends = OutputEnds(len(proved) // 2, inputs[0])
        with np.errstate(all="ignore"):
            ends.offer(inputs, outputs if combine is None else outputs @ matrix.T)
        if not rounding:  # the model's rounding can take a value just past the exact range
            ends.reached = np.maximum(ends.reached, proved)
        return _reached_by(ends, shape, as_inputs)

    return OutputRange(*to_ends(proved, shape), reach)


def search_ends(program: Program, box: Boxes, clock: Clock) -> BranchAndBound:
    """Bound both ends of each output, and go on improving them while the clock runs."""
    search = BranchAndBound(program, box, OutputEnds(program.output.size, box.centre[0]), clock)
    with np.errstate(all="ignore"):
        search.bound_whole_box()
        if not clock.is_up:
            with clock.progress_bar("Closing the gap") as update_bar:
                for _ in search.refine():
                    update_bar()
    return search


def to_ends(least: Floats, shape: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Turn the least values of the outputs and of their negatives into low and high ends."""
    low, negated_high = least.reshape(2, *shape)
    return low, 0 - negated_high  # unlike negating, this gives no negative zero


def _reached_by(
    ends: Goals, shape: tuple[int, ...], as_inputs: Callable[[Floats], object]
) -> Reached:
    goals = np.arange(len(ends.reached)).reshape(2, *shape)
    return Reached(
        *to_ends(ends.reached, shape), lambda end: as_inputs(ends.best_points(goals[end]))
    )


def _point_to_exact_arithmetic(search: BranchAndBound, proved: Floats, type_name: str) -> None:
    """Issue a notice if the gap matters, and the allowance for rounding is most of it."""
    span = -float(search.goals.reached.sum())
    gap = -float(proved.sum()) - span
    if 0 < _NOTABLE_GAP * span < gap < 2 * search.rounding.sum():
        notify(
            f"Most of the gap between the proved and the reached ends allows for the worst that "
            f"{type_name} rounding can do. For the range in exact arithmetic, pass "
            f"{argument('rounding', False)}."
        )


def _read_combine(combine: ArrayLike, outputs: int) -> Floats:
    matrix = np.atleast_2d(real_array("combine", combine))
    if matrix.shape[1:] != (outputs,) or not matrix.size or not np.isfinite(matrix).all():
        raise DagnormError(
            f"combine must be a matrix of finite numbers with {outputs:,} columns, one for each "
            f"output. It has the shape {matrix.shape}."
        )
    return matrix
