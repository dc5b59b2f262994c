"""Deciding whether any input in a box gives unsafe outputs."""

import os
from collections import deque
from collections.abc import Iterator

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument
from dagnorm.graph import Graph
from dagnorm.io.disk import PathLike
from dagnorm.measure.subject import Subject
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Precision
from dagnorm.verification.clock import Clock
from dagnorm.verification.flat_model import FlatModel, unflatten
from dagnorm.verification.goals import UnsafeSets
from dagnorm.verification.properties import Property, read_unsafe_sets
from dagnorm.verification.regions import Boxes
from dagnorm.verification.search import BranchAndBound
from dagnorm.verification.verdicts import Verification
from dagnorm.verification.vnnlib.reading import PropertyFile

_BOXES_AT_ONCE = 4  # whose searches take turns, and so hold memory together
_FIRST_BUDGET = 10**10  # multiplications. Many properties need no more, and the search raises it.

Sets = list[tuple[Floats, Floats]]


def verify(
    subject: Subject,
    prop: Property | list[Property] | PathLike,
    seconds: float = 60,
    rounding: bool = False,
) -> Verification:
    """Prove that no input in a box gives unsafe outputs, or find one that does.

    Args:
        subject: A `Network`, a `Graph`, or a module if the box has the shape of one input.
        prop: A `Property`, a list of them that must all hold, or the path of a VNN-LIB file.
        seconds: The time after which the verdict is ``"unknown"``.
        rounding: Whether a proof must also cover the worst that rounding can do in the model's
            own number type. By default it is for exact arithmetic, as in the field's benchmarks.
            A counterexample always holds for the model as it runs.
    """
    clock = Clock(seconds)
    if isinstance(prop, str | os.PathLike):
        file = PropertyFile(prop)
        example = np.zeros(file.input_shape)  # for which a bare module is captured
        model = FlatModel(subject, example, example, rounding=rounding)
        properties = file.properties(model.input_shapes, model.output_shapes)
    else:
        properties = list(prop) if isinstance(prop, list | tuple) else [prop]
        if not properties or not all(isinstance(each, Property) for each in properties):
            raise DagnormError("Give a dagnorm.Property, or the path of a VNN-LIB file.")
        model = FlatModel(subject, properties[0].low, properties[0].high, rounding=rounding)
    outputs = model.program.output.size
    cases = [(model.read_box(it.low, it.high), read_unsafe_sets(it, outputs)) for it in properties]
    with np.errstate(all="ignore"), clock.progress_bar("Verifying") as update_bar:
        decision = _Decision(model, cases, clock, rounding)
        for search in decision.steps():
            if found := decision.replay(search):
                return found
            if clock.is_up:
                break
            update_bar()
        return decision.conclude()


class _Decision:
    """The searches of all the boxes, and the verdict that they come to."""

    def __init__(
        self, model: FlatModel, cases: list[tuple[Boxes, Sets]], clock: Clock, rounding: bool
    ) -> None:
        self.model, self.cases, self.clock, self.rounding = model, cases, clock, rounding
        self.program = model.program
        if not rounding and all(_only_compares_outputs(sets) for _, sets in cases):
            self.program = _logits_program(model) or model.program
        self.proved = self.finished = 0
        self.doubt = ""
        """Why the model did not confirm a point that the search took for a counterexample."""

    def steps(self) -> Iterator[BranchAndBound]:
        """Yield a search after each short stretch of its work. Every box is attacked first."""
        waiting = deque[BranchAndBound]()
        for box, sets in self.cases:
            search = BranchAndBound(self.program, box, UnsafeSets(sets, box.centre[0]), self.clock)
            search.attack()
            yield search
            waiting.append(search)
        running = deque[Iterator[BranchAndBound]]()
        while waiting or running:
            if waiting and len(running) < _BOXES_AT_ONCE:
                running.append(self._prove(waiting.popleft()))
            steps = running.popleft()
            if (worked_on := next(steps, None)) is not None:
                running.append(steps)
                yield worked_on

    def _prove(self, search: BranchAndBound) -> Iterator[BranchAndBound]:
        search.bound_whole_box(_FIRST_BUDGET, in_time=True)
        for _ in search.refine():
            yield search
        if search.is_exhausted():
            self.finished += 1
            if (search.goals.target == 0).all():
                self.proved += 1
        yield search

    def replay(self, search: BranchAndBound) -> Verification | None:
        """Run the model itself on new points that the search takes for counterexamples."""
        goals, box, model = search.goals, search.box, self.model
        assert isinstance(goals, UnsafeSets)
        for candidate in goals.take_candidates():
            (point,), (outputs,) = model.run(candidate[None], box)
            if not (np.isfinite(outputs).all() and goals.values(outputs[None]).min() <= 0):
                self.doubt = (
                    "An input gives unsafe outputs in float64, but not as the model rounds them in "
                    f"{model.type_name}."
                )
            elif (outside := np.flatnonzero(model.cast(point) != point)).size:
                at = outside[0]
                self.doubt = (
                    f"An input gives unsafe outputs, but its entry {at} must lie between "
                    f"{box.low[0, at]} and {box.high[0, at]}, where there is no {model.type_name} "
                    "number. Widen the box there."
                )
            else:
                return Verification(
                    "violated",
                    "The property is violated: at this input in the box, the model's own outputs "
                    "are unsafe.",
                    self.clock.elapsed,
                    unflatten(model.input_shapes, model.cast(point)),
                    model.cast(outputs).reshape(model.output_shape),
                )
        return None

    def conclude(self) -> Verification:
        """Give the verdict, once there is no counterexample to show."""
        type_name, seconds = self.model.type_name, self.clock.elapsed
        if self.proved == len(self.cases):
            scope = f"whatever rounding does in {type_name}."
            if not self.rounding:
                scope = (
                    f"for exact arithmetic. To cover the model's rounding in {type_name} too, pass "
                    f"{argument('rounding', True)}."
                )
            headline = "The property holds: no input in the box gives unsafe outputs."
            return Verification("holds", f"{headline} This is proved {scope}", seconds)
        timed_out = self.finished < len(self.cases)
        if self.doubt:
            reason = self.doubt
        elif timed_out:
            reason = (
                f"Neither a proof nor a counterexample was found in {self.clock.seconds:g} s. Give "
                f"more {argument('seconds')}, or a smaller box."
            )
        elif self.rounding:
            reason = (
                f"The worst that rounding can do in {type_name} might make the outputs unsafe. "
                f"For exact arithmetic, leave out {argument('rounding', True)}."
            )
        else:
            reason = "The outputs come too close to being unsafe for float64 to tell."
        headline = f"It is unknown whether the property holds. {reason}"
        return Verification("unknown", headline, seconds, timed_out=timed_out)


def _only_compares_outputs(sets: Sets) -> bool:
    """Whether each row says that one output is below, or at most, another."""
    rows, limits = np.vstack([A for A, _ in sets]), np.hstack([b for _, b in sets])
    is_difference = (np.count_nonzero(rows, axis=1) == 2) & (rows.sum(1) == 0)
    return bool(is_difference.all() and (np.abs(limits) <= np.nextafter(0, 1)).all())


def _logits_program(model: FlatModel) -> Program | None:
    """Return the program before a softmax over all the outputs, which keeps their order."""
    if isinstance(model.network, Graph):
        return None
    from dagnorm.network.core import current_dag
    from dagnorm.network.flat.from_dag import translate
    from dagnorm.verification.as_run import ends_in_one_softmax

    if not ends_in_one_softmax(dag := current_dag(model.network)):
        return None
    return Program(translate(dag).output, Precision())
