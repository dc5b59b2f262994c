"""A network as a list of steps, with estimates of what a pass through them costs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Matrix
from dagnorm.network.flat.steps import Nonlinear, Precision, Step, Sum

# Costs are counted in multiplications, or in the time that so many take.
_ENTRY_COST = 150  # NumPy's work on one entry of a step
_SOURCE_ENTRY_COST = 8  # adding one entry into the coefficients of a source
CALL_COST = 500_000  # Python's work on one step, however small
_ENTRIES_AT_ONCE = 2**20  # in one step's values, when rows are run in batches


class Program:
    """Steps in the order they run. The first is the input, and the last the output.

    Attributes:
        readers: The steps that read each step.
        costs: The cost of passing one row between the input and each step.
        calls: How many linear maps and nonlinear steps such a pass calls.
        widest: The most numbers that one step reads or holds.
        batch: How many regions fit in the processor's cache together.
        own_rounding: A bound on the error of our own float64 sums on this program, as a share of
            their terms' absolute sum.
    """

    def __init__(self, output: Step, precision: Precision) -> None:
        self.steps, self.precision = _in_order(output), precision
        self.input, self.output = self.steps[0], output
        self.readers: dict[Step, list[Step]] = defaultdict(list)
        self.costs: dict[Step, int] = {}
        self.calls: dict[Step, int] = {}
        cost = calls = 0
        for step in self.steps:
            for source in step.sources:
                self.readers[source].append(step)
            cost += _ENTRY_COST * step.size * step.taps
            if isinstance(step, Sum):
                for source, linear_map in step.parts:
                    cost += linear_map.cost + _SOURCE_ENTRY_COST * source.size
            calls += len(step.sources)
            self.costs[step], self.calls[step] = cost, calls
        self.widest = max(step.size * step.taps for step in self.steps)
        entries = sum(step.size for step in self.steps)
        self.batch = max(1, min(2**14 // self.widest, _ENTRIES_AT_ONCE // entries, 256))
        self.own_rounding = (self.widest + 4 * len(self.steps) + 16) * 2.0**-52

    def combined(self, matrix: Floats) -> "Program":
        """Return the program whose outputs are an exact product of a matrix with these."""
        return Program(Sum.of(self.output, Matrix(matrix)), self.precision)

    def cost(self, rows: int) -> int:
        """Return the cost of one whole pass on some rows."""
        return rows * self.costs[self.output] + self.calls[self.output] * CALL_COST

    def values(self, x: Floats) -> Iterator[tuple[Step, dict[Step, Floats]]]:
        """Run rows of inputs. Yield each step, with its value and those that are still needed."""
        known = {self.input: x}
        for step in self.steps:
            if isinstance(step, Sum):
                known[step] = add_up(step, known)
            elif isinstance(step, Nonlinear):
                known[step] = step.value(known[step.sources[0]])
            yield step, known
            for source in step.sources:
                if self.readers[source][-1] is step:
                    known.pop(source, None)

    def __call__(self, x: Floats) -> Floats:
        """Return the outputs for rows of inputs, in float64."""
        batch_size, outputs = max(1, _ENTRIES_AT_ONCE // self.widest), []
        for start in range(0, max(1, len(x)), batch_size):
            *_, (_, known) = self.values(x[start : start + batch_size])
            outputs.append(known[self.output])
        return np.concatenate(outputs)


def add_up(step: Sum, known: Mapping[Step, Floats]) -> Floats:
    """Return the value of a sum, given those of its sources."""
    return sum((linear_map.forward(known[source]) for source, linear_map in step.parts), step.shift)


def _in_order(output: Step) -> Sequence[Step]:
    """List the steps that the output depends on, each after its sources."""
    done: dict[Step, None] = {}
    pending = [output]
    while pending:
        if waiting := [source for source in pending[-1].sources if source not in done]:
            pending += waiting
        else:
            done[pending.pop()] = None
    return list(done)
