"""Bounding goals on boxes by the general sweep, and halving the boxes. It serves any op."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices
from dagnorm.verification.frontier import BoxPart, Entry, Frontier
from dagnorm.verification.goals import Goals
from dagnorm.verification.regions import Boxes
from dagnorm.verification.sweep import BoundSweep

_WIDTH_WEIGHT = 1e-3  # in the choice of an axis, so that one is chosen even if nothing is loose


class GoalBounds(NamedTuple):
    """Lower bounds, shaped (regions, goals), with the row that gave each and its allowance."""

    bounds: Floats
    rows: Indices
    rounding: Floats


def bound_goals(sweep: BoundSweep, goals: Goals, picks: Indices, tuning: int) -> GoalBounds:
    """Bound the goals ``picks``, shaped (regions, k), by backward passes.

    The corners at which the bounds are least are offered to the goals as inputs.
    """
    matrices, limits = goals.rows(picks.ravel())
    found = sweep.upper(-matrices.reshape(sweep.count, -1, matrices.shape[2]), tuning)
    corners = sweep.regions.maximiser(found.c).reshape(-1, sweep.regions.low.shape[1])
    points = np.concatenate([corners[: goals.most_points], sweep.regions.centre])
    goals.offer(points, sweep.program(sweep.regions.inputs(points)))
    by_row = np.fmax(-found.value.reshape(limits.shape) - limits, -np.inf)  # NaN is no bound
    best = np.arange(len(by_row)), by_row.argmax(1)
    rounding = found.rounding.reshape(limits.shape)[best]
    return GoalBounds(*(each.reshape(picks.shape) for each in (by_row[best], best[1], rounding)))


def halve(box: Boxes, entries: list[Entry]) -> tuple[Boxes, list[Entry]]:
    """Return the halves of some parts of a box, with the entry that each came from.

    A part that has not been bounded yet stays whole.
    """
    lows, highs, axes = map(np.array, zip(*(entry.part for entry in entries), strict=True))
    cuts = replace(box, low=lows, high=highs).cuts
    (cut,) = np.nonzero(axes >= 0)
    upper_lows, upper_highs = lows[cut], highs[cut]
    upper_lows[np.arange(len(cut)), axes[cut]] = highs[cut, axes[cut]] = cuts[cut, axes[cut]]
    halves = replace(box, low=np.vstack([lows, upper_lows]), high=np.vstack([highs, upper_highs]))
    return halves, entries + [entries[at] for at in cut]


def bound_and_push(
    sweep: BoundSweep, parents: list[Entry], tuning: int, whole: Boxes, frontier: Frontier
) -> None:
    """Bound each box of a sweep for its parent's goal, and choose where to cut those left open."""
    goals, boxes = frontier.goals, sweep.regions
    picks, each = np.array([parent.goal for parent in parents]), np.arange(len(parents))
    found = bound_goals(sweep, goals, picks[:, None], tuning)
    intervals = goals.interval_bounds(*sweep.ends[sweep.program.output])[each, picks]
    bounds = np.fmax(np.fmax(found.bounds[:, 0], intervals), [parent.bound for parent in parents])

    looseness = sweep.looseness(-goals.rows(picks)[0][each, found.rows[:, 0]])
    scores = np.nan_to_num(looseness / looseness.sum(1, keepdims=True))
    scores += _WIDTH_WEIGHT * np.nan_to_num(boxes.radius / whole.radius)
    is_divisible = (boxes.low < boxes.cuts) & (boxes.cuts < boxes.high)
    axes = np.where(is_divisible, scores, -1).argmax(1)
    # Splitting cannot remove the allowance for rounding.
    is_blurred = found.bounds[:, 0] + 2 * found.rounding[:, 0] > goals.reached[picks]
    is_final = is_blurred | ~is_divisible.any(1)
    for at in np.flatnonzero(bounds <= goals.target[picks]):
        if is_final[at]:
            goals.give_up(picks[at], bounds[at])
        else:
            part = BoxPart(boxes.low[at].copy(), boxes.high[at].copy(), axes[at])
            frontier.push(picks[at], bounds[at], part)
