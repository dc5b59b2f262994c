"""From a program and a sweep over one box to the DAG of the ReLUs that are open there."""

from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm.network.flat.maps import Indices
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Nonlinear, Relu, Step, Sum
from dagnorm.verification.compiled.relu_dag import Part, ReluDag
from dagnorm.verification.sweep import BoundSweep, Coefficients, add_to

# A DAG past one of these limits is left to the general sweep.
_MOST_WEIGHTS = 2**25  # 256 MiB
_MOST_TIGHTENING = 5 * 10**10  # multiplications in one part, which nothing can interrupt
_LARGEST = 1e100  # with larger values, products might overflow


class Root(NamedTuple):
    """The DAG from which a search started, and the box of that DAG."""

    dag: ReluDag
    low: Floats
    high: Floats

    @property
    def is_table(self) -> bool:
        return len(self.dag.origins) > 0

    def in_full(self, variables: Floats) -> Floats:
        """Return all of a point's coordinates, given the constant and those that vary."""
        point = self.low.copy()
        point[self.low < self.high] = variables[1:]
        return point


def has_only_relus(program: Program) -> bool:
    return all(isinstance(step, Relu) for step in program.steps if isinstance(step, Nonlinear))


class Reduction:
    """Builds the `ReluDag` of a program that `has_only_relus`, from a sweep over one box."""

    def __init__(self, sweep: BoundSweep) -> None:
        self.sweep, self.program = sweep, sweep.program
        self.low, self.high = sweep.regions.low[0], sweep.regions.high[0]
        self.varying = np.flatnonzero(self.low < self.high)
        self.open: dict[Step, Indices] = {}
        self.active: dict[Step, Mask] = {}
        self.first_variable: dict[Step, int] = {}
        self.knots = sweep.regions.knots()
        if self.knots is None:
            input_sizes = np.maximum(self.high, -self.low)[self.varying]
        else:
            input_sizes = np.ones(len(self.knots.inputs))
        self.width = self.inputs = 1 + len(input_sizes)
        lowers, uppers = [np.zeros(0)], [np.zeros(0)]
        for step in self.program.steps:
            if isinstance(step, Relu):
                (lower,), (upper,) = sweep.ends[step.sources[0]]
                self.active[step] = lower >= 0
                self.open[step] = picks = np.flatnonzero((lower < 0) & (upper > 0))
                self.first_variable[step] = self.width
                self.width += len(picks)
                lowers.append(lower[picks])
                uppers.append(upper[picks])
        self.lower, self.upper = np.concatenate(lowers), np.concatenate(uppers)
        """The bounds on what each open ReLU reads."""
        self.sizes = np.hstack([1, input_sizes, np.maximum(self.upper, -self.lower)])

    def applies(self, rows: int, budget: float, *, splits_inputs: bool) -> bool:
        """Whether no value is huge, and the DAG is quick enough to build and to search."""
        relus = self.width - self.inputs
        weights = (relus + rows) * self.width
        if weights > _MOST_WEIGHTS or self.program.cost(relus + rows) > budget:
            return False
        if splits_inputs and relus * weights > _MOST_TIGHTENING:
            return False
        return all(np.abs(pair).max() < _LARGEST for pair in self.sweep.ends.values())

    def parts(self, matrices: Floats, limits: Floats) -> list[tuple[Root, Part]]:
        """Return the whole box once for each goal, whose rows are ``matrix · outputs − limit``."""
        weights, errors, starts = [np.zeros(0)], [np.zeros(0)], [0]
        for step, picks in self.open.items():
            if len(picks):
                matrix, error = self._reads(step, picks)
                weights.append(matrix.ravel())
                errors.append(error)
                starts.append(starts[-1] + len(picks))
        offsets = np.cumsum([len(matrix) for matrix in weights])
        origins, whole_from = np.zeros(0, np.intp), np.full(1 + len(self.varying), np.inf)
        if self.knots is not None:  # the constant, whose coordinate is 1, comes first
            origins = np.append(-1, 1 + self.knots.origins)
            whole_from[1:] = self.knots.whole_from
        inputs = self.inputs, origins, whole_from
        shared = *inputs, np.array(starts), np.hstack(weights), offsets, np.hstack(errors)

        goals, count = limits.shape
        rows, row_errors = np.zeros((goals * count, self.width)), np.zeros(goals * count)
        rows[:, 0] = -limits.ravel()
        functions = matrices.reshape(goals * count, -1)
        for batch in self.sweep.batches(len(rows)):
            start = {self.program.output: functions[batch]}
            self._substitute(start, rows[batch], row_errors[batch], count)
        found = []
        for first in range(0, len(rows), count):
            dag = ReluDag(*shared, rows[first : first + count], row_errors[first : first + count])
            found.append((Root(dag, self.low, self.high), self._whole_box(dag)))
        return found

    def _whole_box(self, dag: ReluDag) -> Part:
        low, high = np.append(1, self.low[self.varying]), np.append(1, self.high[self.varying])
        lower, upper = self.lower.copy(), self.upper.copy()
        sign, beta = np.zeros_like(lower), np.zeros_like(lower)
        alpha = (upper > -lower).astype(float)
        mix = np.full(len(dag.rows), 1 / len(dag.rows))
        return Part(dag, low, high, lower, upper, sign, alpha, beta, mix)

    def _reads(self, relu: Step, picks: Indices) -> tuple[Floats, Floats]:
        """Write what some ReLUs of a step read in the earlier variables, with its error."""
        matrix = np.zeros((len(picks), self.first_variable[relu]))
        error = np.zeros(len(picks))
        for batch in self.sweep.batches(len(picks)):
            start, matrix[batch, 0], error[batch] = self.sweep.entries(
                relu.sources[0], picks[batch]
            )
            self._substitute(start, matrix[batch], error[batch], 0)
        return matrix, error + self.sweep.slack[relu][0, picks]

    def _substitute(self, pending: Coefficients, matrix: Floats, error: Floats, rows: int) -> None:
        """Send coefficients back through all that is linear, adding to the matrix and the error."""
        for step in reversed(self.program.steps):
            if step not in pending:
                continue
            c = pending.pop(step)
            error += np.abs(c) @ self.sweep.slack[step][0]
            if isinstance(step, Sum):
                matrix[:, 0] += c @ step.shift
                for source, linear_map in step.parts:
                    add_to(pending, source, linear_map.backward(c))
            elif isinstance(step, Relu):
                first, picks = self.first_variable[step], self.open[step]
                matrix[:, first : first + len(picks)] = c[:, picks]
                add_to(pending, step.sources[0], c * self.active[step])
            elif self.knots is not None:
                matrix[:, 0] += c @ self.knots.fixed
                matrix[:, 1 : self.inputs] = c @ self.knots.inputs.T
            else:
                matrix[:, 0] += c @ np.where(self.low < self.high, 0, self.low)
                matrix[:, 1 : self.inputs] = c[:, self.varying]
        # The kernels' sums on these rows round too: see `own_rounding`.
        sizes = self.sizes[: matrix.shape[1]]
        error += (2 * self.width + rows + 16) * 2.0**-52 * (np.abs(matrix) @ sizes)
