"""The best lower bound that a few gradient steps find on one part of the box.

The greatest row is at least any weighted mean of the rows, so that mean is bounded. Its weights,
the ReLUs' lower slopes α (Xu et al., 2021) and the splits' multipliers β (Wang et al., 2021) can
take any values in their ranges, and the bound stays true. Adam tunes all three.
"""

from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.verification.compiled.bounds import Lines, backward, default_slopes
from dagnorm.verification.compiled.inputs import clip, encode, minimiser, minimum
from dagnorm.verification.compiled.relu_dag import (
    Part,
    ReluDag,
    copy_into,
    layer_matrix,
    subroutine,
)

_RATE, _RATE_DECAY = 0.45, 0.9  # of Adam's steps
_MOMENTUM, _SQUARE_DECAY = 0.5, 0.9  # of its two moments
_MIX_RATE = 0.3  # of the rows' weights, as a share of the slopes' rate
_BETA_GROWTH = 3  # a multiplier's step grows with its own size, since that has no natural scale
_TINY = 1e-300


class Tuned(NamedTuple):
    bound: float
    error: float  # the part of the bound that allows for rounding
    c: Floats  # the coefficient with which each variable was reached
    point: Floats  # the mean of the corners at which the bounds were least
    reads: Floats  # the mean of what each ReLU read there, in the relaxed network


@subroutine
def start_from_best_row(part: Part, lines: Lines, target: float) -> bool:
    """Bound and clip by each row alone, and give the best all the weight.

    Return False if one row is above the target on the whole part.
    """
    dag = part.dag
    c, error = np.empty((dag.rows.shape[1], len(dag.rows))), dag.row_errors.copy()
    for k in range(len(c)):
        for f in range(len(dag.rows)):
            c[k, f] = dag.rows[f, k]
    no_pull = np.zeros(len(part.sign))
    backward(dag, len(dag.starts) - 1, c, lines, default_slopes(lines), no_pull, error)
    best, best_row = -np.inf, 0
    for f in range(len(dag.rows)):
        bound = minimum(part, c)[f] - error[f]  # over the box as clipped so far
        if bound > target:
            return False
        clip(part, c[:, f].copy(), target - bound)
        if bound > best:
            best, best_row = bound, f
    for f in range(len(dag.rows)):
        part.mix[f] = 1.0 if f == best_row else 0.0
    return True


@subroutine
def tune(part: Part, lines: Lines, target: float, turns: int) -> Tuned:
    """Raise the bound until it passes the target. The part keeps the best settings.

    Each bound also clips the box, as only inputs that might reach the target are of interest.
    """
    dag, relus = part.dag, len(part.sign)
    alpha, beta, mix = part.alpha.copy(), part.beta.copy(), part.mix.copy()
    for j in range(relus):
        if lines.intercept[j] == 0:  # its sign is known
            alpha[j] = lines.chord[j]
    pull, point, mean_reads = np.empty(relus), np.zeros(len(part.low)), np.zeros(relus)
    moments, row_moments = np.zeros((2, relus)), np.zeros((2, len(mix)))
    best, best_error, best_c = -np.inf, 0.0, np.zeros(dag.inputs + relus)
    scale = 0.0  # the mean size of the ReLUs' coefficients
    for turn in range(turns + 1):
        c, error = np.dot(mix, dag.rows), np.zeros(1)
        error[0] = np.dot(mix, dag.row_errors)
        for j in range(relus):
            pull[j] = beta[j] * part.sign[j]
        backward(dag, len(dag.starts) - 1, c.reshape(-1, 1), lines, alpha, pull, error)
        bound = minimum(part, c.reshape(-1, 1))[0] - error[0]
        if bound > best:
            best, best_error, best_c = bound, error[0], c
            copy_into(part.alpha, alpha)
            copy_into(part.beta, beta)
            copy_into(part.mix, mix)
        if bound > target:
            break
        clip(part, c, target - bound)
        if turn == turns:
            break

        # The bound is the relaxed network's value at one corner, so running it gives the gradient.
        corner = minimiser(part, c)
        values, reads = _run_relaxed(dag, corner, c, lines, alpha)
        for k in range(len(point)):
            point[k] += (corner[k] - point[k]) / (turn + 1)
        for j in range(relus):
            mean_reads[j] += (reads[j] - mean_reads[j]) / (turn + 1)
            if turn == 0:
                scale += abs(c[dag.inputs + j]) / relus
        steps = _adam_steps(reads, moments, turn)
        for j in range(relus):
            if part.sign[j] != 0:
                size = scale + _BETA_GROWTH * (abs(c[dag.inputs + j]) + beta[j])
                beta[j] = max(0.0, beta[j] - part.sign[j] * size * steps[j])
            elif c[dag.inputs + j] > 0 and lines.intercept[j] > 0:
                alpha[j] = min(max(alpha[j] + steps[j], 0.0), 1.0)
        if len(mix) > 1:
            _move_mix(mix, np.dot(dag.rows, values), row_moments, turn)
    for k in range(len(point)):
        point[k] = min(max(point[k], part.low[k]), part.high[k])
        if point[k] > dag.whole_from[k]:
            point[k] = np.floor(point[k])
    return Tuned(best, best_error, best_c, point, mean_reads)


@subroutine
def _run_relaxed(
    dag: ReluDag, corner: Floats, c: Floats, lines: Lines, alpha: Floats
) -> tuple[Floats, Floats]:
    """Run the lines that `backward` chose, at the corner where the lower bound is least.

    Return the value of each variable, and what each ReLU reads.
    """
    values, reads = encode(dag, corner), np.empty(len(alpha))
    for layer in range(len(dag.starts) - 1):
        start, stop = dag.starts[layer], dag.starts[layer + 1]
        z = np.dot(layer_matrix(dag, layer), values[: dag.inputs + start])
        for j in range(start, stop):
            reads[j] = z[j - start]
            if c[dag.inputs + j] >= 0:
                values[dag.inputs + j] = alpha[j] * reads[j]
            else:
                values[dag.inputs + j] = lines.chord[j] * reads[j] + lines.intercept[j]
    return values, reads


@subroutine
def _adam_steps(gradient: Floats, moments: Floats, turn: int) -> Floats:
    """Update Adam's two moments, and return its steps."""
    correction = np.sqrt(1 - _SQUARE_DECAY ** (turn + 1)) / (1 - _MOMENTUM ** (turn + 1))
    rate = _RATE * _RATE_DECAY**turn * correction
    steps = np.empty(len(gradient))
    for j in range(len(gradient)):
        moments[0, j] = _MOMENTUM * moments[0, j] + (1 - _MOMENTUM) * gradient[j]
        moments[1, j] = _SQUARE_DECAY * moments[1, j] + (1 - _SQUARE_DECAY) * gradient[j] ** 2
        steps[j] = rate * moments[0, j] / (np.sqrt(moments[1, j]) + _TINY)
    return steps


@subroutine
def _move_mix(mix: Floats, rows: Floats, moments: Floats, turn: int) -> None:
    """Move weight to the rows that are above the others, and keep its total at 1."""
    mean = 0.0
    for r in range(len(rows)):
        mean += rows[r] / len(rows)
    for r in range(len(rows)):
        rows[r] -= mean
    steps, total = _adam_steps(rows, moments, turn), 0.0
    for r in range(len(rows)):
        mix[r] = max(_TINY, mix[r] + _MIX_RATE * steps[r])
        total += mix[r]
    for r in range(len(rows)):
        mix[r] /= total
