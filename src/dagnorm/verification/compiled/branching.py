"""A depth-first search below one part of the box: bound it, and split it if that is not enough."""

from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.verification.compiled.bounds import (
    Lines,
    default_slopes,
    draw_lines,
    greatest_row,
    tighten,
)
from dagnorm.verification.compiled.dropping import drop_known
from dagnorm.verification.compiled.inputs import used_inputs
from dagnorm.verification.compiled.relu_dag import (
    Part,
    ReluDag,
    copy_into,
    is_needed,
    kernel,
    subroutine,
)
from dagnorm.verification.compiled.splits import looseness, loosest_axis, split
from dagnorm.verification.compiled.tuning import start_from_best_row, tune

# Costs are counted in multiplications, or in the time that so many take.
_BUDGET = 5e7  # for one call: a few milliseconds
_PART_COST = 200_000  # for any part, however small
_VECTOR_COST = 10  # a product with one vector is this many times slower than one with many
_MOST_TIGHTENING = 1e8  # past this, the half of a ReLU's split keeps its parent's hidden bounds
_INPUT_TURNS, _RELU_TURNS = 3, 5  # of tuning, when inputs or ReLUs are split
_FEW_RELUS = 4  # halving never ends on a flat ridge, so this many are split however few the inputs
_WORTH_DROPPING = 0.8  # the DAG is rewritten once less than this share of its variables is needed


class Levels(NamedTuple):
    """The values with which a part's lower bound is compared."""

    target: float  # above this, the part is done with
    enough: float  # above this, it can wait while others are worse
    reached: float  # the least value that an input is known to give


class Explored(NamedTuple):
    """The parts that are left, each with its lower bound, and the best input that was met."""

    waiting: list[tuple[float, Part]]
    leaves: list[tuple[float, Part]]  # these have no open ReLU
    blurred: list[tuple[float, Part]]  # on these, the allowance for rounding is most of the gap
    value: float  # at the point, or `Levels.reached` if no input was better
    point: Floats


@kernel
def explore(
    root: ReluDag, first: Part, bound: float, levels: Levels, splits_inputs: bool
) -> Explored:
    """Search for a few milliseconds, or until an input reaches the target.

    ``root`` is the DAG from which the part descends, and ``bound`` what is known of the part.
    """
    stack = [(bound, first)]
    waiting, leaves, blurred = stack[:0], stack[:0], stack[:0]
    value, point = levels.reached, first.low
    budget, turns = _BUDGET, _INPUT_TURNS if splits_inputs else _RELU_TURNS
    while stack and budget > 0:
        bound, part = stack.pop()
        size = part.dag.offsets[-1] + part.dag.rows.size
        budget -= _PART_COST + _VECTOR_COST * 2 * turns * size
        tightens = splits_inputs or len(part.sign) * size <= _MOST_TIGHTENING
        if tightens:
            budget -= len(part.sign) * size
            if not tighten(part):
                continue
            if _count_needed(part) < _WORTH_DROPPING * part.dag.rows.shape[1]:
                part = drop_known(part)
        lines = Lines(np.zeros(len(part.sign)), np.zeros(len(part.sign)))
        draw_lines(part, lines, 0, len(part.sign))
        if splits_inputs:  # a half differs so much from its parent that tuning starts anew
            if len(part.mix) > 1 and not start_from_best_row(part, lines, levels.target):
                continue
            copy_into(part.alpha, default_slopes(lines))

        tuned = tune(part, lines, levels.target, turns)
        bound = max(bound, tuned.bound)
        if bound > levels.target:
            continue
        # The part's own DAG is smaller, but it is the network only where the splits hold.
        if greatest_row(part.dag, tuned.point) < value:
            found = greatest_row(root, tuned.point)
            if found < value:
                value, point = found, tuned.point

        costs = looseness(part, lines, tuned.c, tightens)
        relu = _position_of_greatest(costs)
        axis = 0
        if splits_inputs and not _has_few_relus(part, costs):
            axis = loosest_axis(part, lines, costs)
        if tuned.bound + 2 * tuned.error > value:
            blurred.append((bound, part))
        elif relu < 0:
            leaves.append((bound, part))
        else:
            destination = waiting if bound > levels.enough else stack
            for half in split(part, tuned, axis, relu):
                destination.append((bound, half))
        if value <= levels.target and value < levels.reached:
            break
    for entry in stack:
        waiting.append(entry)
    return Explored(waiting, leaves, blurred, value, point)


@subroutine
def _count_needed(part: Part) -> int:
    count = len(used_inputs(part)[0])
    for j in range(len(part.sign)):
        count += is_needed(part.lower[j], part.upper[j], part.sign[j])
    return count


@subroutine
def _has_few_relus(part: Part, costs: Floats) -> bool:
    """Whether splitting all the open ReLUs is less work than halving every input once.

    A table's parts never are, since their leaves would be no linear programs.
    """
    relus = 0
    for cost in costs:
        relus += cost > 0
    inputs = len(part.low) - 1
    return len(part.dag.origins) == 0 and relus <= max(inputs, _FEW_RELUS)


@subroutine
def _position_of_greatest(costs: Floats) -> int:
    """Return −1 if no cost is above 0."""
    position, greatest = -1, 0.0
    for j in range(len(costs)):
        if costs[j] > greatest:
            position, greatest = j, costs[j]
    return position
