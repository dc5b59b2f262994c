"""A network as a list of steps, with what each may cost in a sweep."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Matrix
from dagnorm.network.flat.steps import Nonlinear, Pool, Precision, Relu, Step, Sum

BUDGET = 4 * 10**10  # multiplications for the backward passes of one region
_ENTRY_COST, _CALL_COST = 150, 500_000  # in multiplications: an entry of a step, and one call
_FEWEST_ROWS = 8  # with fewer, a step keeps its intervals


class Program:
    """Steps in the order they run. The first is the input, and the last the output."""

    def __init__(self, output: Step, precision: Precision) -> None:
        self.steps, self.precision = _in_order(output), precision
        self.readers: dict[Step, list[Step]] = defaultdict(list)
        self.costs: dict[Step, int] = {}
        """The multiplications of one pass between the input and each step."""
        self._calls: dict[Step, int] = {}
        cost = calls = 0
        for step in self.steps:
            for source in step.sources:
                self.readers[source].append(step)
            cost += _ENTRY_COST * step.size * getattr(step, "taps", 1)
            cost += sum(map.cost + 8 * source.size for source, map in getattr(step, "parts", ()))
            calls += len(step.sources)
            self.costs[step], self._calls[step] = cost, calls
        self.widest = max(step.size * getattr(step, "taps", 1) for step in self.steps)
        self.entries = sum(step.size for step in self.steps)
        self.batch = max(1, min(2**14 // self.widest, 2**20 // self.entries, 256))
        """How many regions to sweep at once."""
        self.own_rounding = (self.widest + 4 * len(self.steps) + 16) * 2.0**-52
        """Bounds the error of the sweep's own sums, as a share of their terms' absolute sum."""

    def combined(self, matrix: Floats) -> "Program":
        """Return the program whose outputs are an exact product of a matrix with these."""
        return Program(Sum.of(self.steps[-1], Matrix(matrix)), self.precision)

    def cost(self, rows: int) -> int:
        """Return the time of one whole pass on some rows, in multiplications."""
        last = self.steps[-1]
        return rows * self.costs[last] + self._calls[last] * _CALL_COST

    def allowances(self, budget: float) -> dict[Step, int]:
        """Return how many entries of each step a budget can bound by backward passes.

        The output gets half, which also pays for trying the points that its bounds suggest.
        The sums that a nonlinear step reads share the rest equally.
        """
        *hidden, last = self.steps
        chosen = [
            step
            for step in hidden
            if isinstance(step, Sum) and any(isinstance(r, Nonlinear) for r in self.readers[step])
        ]
        found = {last: min(last.size, int(budget / (8 * self.costs[last])))}
        for step in chosen:
            share = budget / (2 * len(chosen)) - self._calls[step] * _CALL_COST
            rows = int(share / (2 * self.costs[step]))
            if rows >= min(_FEWEST_ROWS, step.size):
                found[step] = min(rows, step.size)
        return found

    def urgency(self, step: Step, low: Floats, high: Floats) -> Floats:
        """Say how much each entry's bounds matter. Those of a ReLU with a known sign do not."""
        relus = [reader for reader in self.readers[step] if isinstance(reader, Nonlinear)]
        if not all(isinstance(reader, Relu) for reader in relus):
            return high - low
        if any(isinstance(after, Pool) for relu in relus for after in self.readers[relu]):
            return high - np.maximum(low, 0)
        return np.minimum(high, -low)

    def values(self, x: Floats) -> Iterator[tuple[Step, dict[Step, Floats]]]:
        """Run rows of inputs. Yield each step, with its value and those that are still needed."""
        known = {self.steps[0]: x}
        for step in self.steps:
            if isinstance(step, Sum):
                known[step] = summed(step, known)
            elif isinstance(step, Nonlinear):
                known[step] = step.value(known[step.sources[0]])
            yield step, known
            for source in step.sources:
                if self.readers[source][-1] is step:
                    known.pop(source, None)

    def __call__(self, x: Floats) -> Floats:
        """Return the outputs for rows of inputs, in float64."""
        count, found = max(1, 2**20 // self.widest), []
        for start in range(0, max(1, len(x)), count):
            *_, (last, known) = self.values(x[start : start + count])
            found.append(known[last])
        return np.concatenate(found)


def summed(step: Sum, known: dict[Step, Floats]) -> Floats:
    return sum((map.forward(known[source]) for source, map in step.parts), step.shift)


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
