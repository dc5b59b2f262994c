"""The least and greatest outputs of a network over a box of inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.progress import progress
from dagnorm._common.wording import argument
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.graph.edges import real_array
from dagnorm.measure.subject import Subject
from dagnorm.network.flat.program import Program
from dagnorm.verification.clock import Clock
from dagnorm.verification.flat_model import FlatModel
from dagnorm.verification.goals import Goals, OutputEnds
from dagnorm.verification.regions import Boxes
from dagnorm.verification.search import BranchAndBound

_NOTABLE_GAP = 0.01  # as a share of the range that was reached
_DIGITS = 6


@dataclass(frozen=True, eq=False)
class OutputRange:
    """Where each output lies.

    Its least value is between ``low`` and ``seen_low``, and its greatest between ``seen_high`` and
    ``high``. The outer two are proved, and the inner two were reached.
    """

    low: Floats
    high: Floats
    seen_low: Floats
    seen_high: Floats
    _inputs: Callable[[int], Any]  # builds `argmin` or `argmax`, which can be large

    @cached_property
    def argmin(self) -> Any:
        """For each output, an input at which it takes the value ``seen_low``."""
        return self._inputs(0)

    @cached_property
    def argmax(self) -> Any:
        """For each output, an input at which it takes the value ``seen_high``."""
        return self._inputs(1)

    def __repr__(self) -> str:
        """Round the proved ends outward and the reached ones inward, so that all stay true."""
        fields = []
        for name in "low", "seen_low", "seen_high", "high":
            write = text_below if name in ("low", "seen_high") else text_above
            formatter = {"all": partial(write, digits=_DIGITS)}
            fields.append(f"{name}={np.array2string(getattr(self, name), formatter=formatter)}")  # type: ignore[arg-type]
        return f"OutputRange({', '.join(fields)})"

    def __reduce__(self) -> tuple[object, ...]:
        ends = self.low, self.high, self.seen_low, self.seen_high
        return OutputRange, (*ends, (self.argmin, self.argmax).__getitem__)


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

    # The search ran in float64. What counts as reached is what the model itself gives.
    points, outputs = model.run(search.goals.distinct_points(), box)
    reached = OutputEnds(program.output.size, points[0])
    with np.errstate(all="ignore"):
        reached.offer(points, outputs if combine is None else outputs @ matrix.T)
        proved = search.lower_bounds()
        if not rounding:  # the model's own value may then lie just outside the exact range
            proved = np.minimum(proved, reached.reached)
        elif model.type_name != "float64":
            _point_to_exact_arithmetic(proved, reached.reached, search.rounding, model.type_name)
    return to_range(proved, reached, shape, model.unflatten)


def search_ends(program: Program, box: Boxes, clock: Clock) -> BranchAndBound:
    """Bound both ends of each output, and go on improving them while the clock runs."""
    search = BranchAndBound(program, box, OutputEnds(program.output.size, box.centre[0]), clock)
    with np.errstate(all="ignore"):
        search.bound_whole_box()
        if not clock.is_up:
            with progress("Closing the gap", clock.seconds) as advance:
                shown = 0.0
                for _ in search.refine():
                    advance(clock.elapsed - shown)
                    shown = clock.elapsed
    return search


def to_range(
    proved: Floats,
    reached: Goals,
    shape: tuple[int, ...],
    as_inputs: Callable[[Floats], object],
) -> OutputRange:
    """Turn lower bounds on the outputs and their negatives into a range of some shape."""
    low, negated_high = proved.reshape(2, *shape)
    seen_low, negated_seen_high = reached.reached.reshape(2, *shape)
    goals = np.arange(len(proved)).reshape(2, *shape)
    # Subtracting from 0, unlike negating, gives no negative zero.
    return OutputRange(
        low,
        0 - negated_high,
        seen_low,
        0 - negated_seen_high,
        lambda end: as_inputs(reached.best_points(goals[end])),
    )


def _point_to_exact_arithmetic(
    proved: Floats, reached: Floats, allowances: Floats, type_name: str
) -> None:
    """Issue a notice if the gap matters, and the allowance for rounding is most of it."""
    gap, span = (reached - proved).sum(), -reached.sum()
    if 0 < _NOTABLE_GAP * span < gap < 2 * allowances.sum():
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
