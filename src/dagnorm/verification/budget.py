"""How a sweep spends its time: which neurons get a backward pass, and which keep intervals."""

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.program import CALL_COST, Program
from dagnorm.network.flat.steps import Nonlinear, Pool, Relu, Step, Sum

BUDGET = 4 * 10**10  # multiplications for the backward passes of one region: a second or two
_FEWEST_ENTRIES = 8  # a step that could tighten fewer keeps its intervals

Quotas = dict[Step, int]
"""For some steps, how many of their entries may get a backward pass."""


def share_budget(program: Program, budget: float) -> Quotas:
    """Divide a number of multiplications among the steps.

    The output gets half, which also pays for trying the points that its bounds suggest. The sums
    that a nonlinear step reads share the other half equally. An entry takes two passes: one for
    each of its ends.
    """
    output = program.output
    quotas = {output: min(output.size, int(budget / (8 * program.costs[output])))}
    hidden = [
        step
        for step in program.steps[:-1]
        if isinstance(step, Sum) and _nonlinear_readers(program, step)
    ]
    for step in hidden:
        share = budget / (2 * len(hidden)) - program.calls[step] * CALL_COST
        entries = int(share / (2 * program.costs[step]))
        quotas[step] = min(entries, step.size) if entries >= min(_FEWEST_ENTRIES, step.size) else 0
    return quotas


def urgency(program: Program, step: Step, low: Floats, high: Floats) -> Floats:
    """Score how much tighter bounds would help each entry. At 0 or less they would not."""
    readers = _nonlinear_readers(program, step)
    if not all(isinstance(reader, Relu) for reader in readers):
        return high - low
    if any(isinstance(after, Pool) for relu in readers for after in program.readers[relu]):
        return high - np.maximum(low, 0)  # a maximum also needs the bounds of an active ReLU
    return np.minimum(high, -low)  # a ReLU of known sign is exact already


def _nonlinear_readers(program: Program, step: Step) -> list[Step]:
    return [reader for reader in program.readers[step] if isinstance(reader, Nonlinear)]
