"""A Lipschitz bound from a sweep of ellipsoids. docs/background/methods.md has the proof.

The sweep carries one matrix P. The change Δ of all steps that are still to be read, laid end to
end, has ``Δᵀ P⁻¹ Δ ≤ 1``. Each nonlinear step needs a multiplier for each neuron. Any choice gives
a true bound, so they are tuned by gradient steps, and only the best is proved.
"""

import math
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dagnorm.network.flat.curves import Curve
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Nonlinear, Pool, Step, Sum
from dagnorm.network.singular import largest_singular_value

WIDEST = 1024  # neurons in one ellipsoid
_BUDGET = 3 * 10**10  # multiplications, for tuning and proof together
_CALL_COST = 3 * 10**6  # the time to start on one step
_MOST_TURNS, _RATE = 20, 0.3  # of Adam
_CLEARANCE = 1e-3  # each matrix that is factorised stays this far from singular


def ellipsoid_bound(program: Program, *, euclidean: bool) -> float:
    """Return a bound from ℓ2 to ℓ2, or else from ℓ∞ to ℓ1. It is infinite if it costs too much."""
    live: list[Step] = []
    spans, cost = {}, 0
    for step in program.steps:
        still_needed = [earlier for earlier in live if program.readers[earlier][-1] is not step]
        live = spans[step] = [*still_needed, step]
        width = sum(s.size for s in live)
        cost += _CALL_COST + width**3 * (8 if isinstance(step, Nonlinear) else 2)
        if width > WIDEST or cost > _BUDGET:
            return math.inf
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        sweep = _Ellipsoids(spans, euclidean)
        try:
            logs = _tune(sweep, min(_MOST_TURNS, _BUDGET // (3 * cost)))
            last = sweep(logs, proof=True)
        except torch.linalg.LinAlgError:  # the numbers left the range of a float
            return math.inf
    if not 1e-100 < last.norm() < math.inf:
        return math.inf
    return math.sqrt(largest_singular_value(last)) * (1 + 1e-11)


class _Ellipsoids:
    """``spans`` holds, for each step, the steps that the ellipsoid covers once it has run."""

    def __init__(self, spans: dict[Step, list[Step]], euclidean: bool) -> None:
        self.spans, self.euclidean = spans, euclidean
        steps = list(spans)
        inner = [step.size + 1 for step in steps if isinstance(step, Nonlinear)]
        self.sizes = [steps[0].size, *inner, steps[-1].size]
        self.matrices = {
            step: [torch.tensor(part.rows(np.arange(step.size))) for _, part in step.parts]
            for step in steps
            if isinstance(step, Sum)
        }

    def __call__(self, logs: Tensor, *, proof: bool = False) -> Tensor:
        """Return a matrix whose norm is the squared bound, given the multipliers' logarithms.

        With ``proof``, each ellipsoid is widened by the most that rounding can have narrowed it.
        """
        first, *inner, last = logs.exp().split(self.sizes)
        (_, before), *later = self.spans.items()
        P, multipliers = torch.diag(self._weights(first)), iter(inner)
        for step, live in later:
            starts = accumulate((s.size for s in before), initial=0)
            at = {s: torch.arange(s.size) + start for s, start in zip(before, starts, strict=False)}
            kept = torch.cat([torch.arange(0), *(at[s] for s in live[:-1])])
            if isinstance(step, Sum):
                new = P.new_zeros(step.size, len(P))
                for source, matrix in zip(step.sources, self.matrices[step], strict=True):
                    new.index_add_(1, at[source], matrix)
                across, condition = new @ P, 1.0
                blocks = P[kept][:, kept], across[:, kept], across @ new.T
                terms = new.abs() @ P.diagonal().sqrt()
            else:
                blocks = _nonlinear(step, P, at[step.sources[0]], kept, next(multipliers))
                terms, condition = blocks[2].diagonal().sqrt(), 1 / _CLEARANCE
            old, across, own = blocks
            width, before = len(P), live
            P = torch.cat([torch.cat([old, across.T], 1), torch.cat([across, own], 1)])
            if proof:
                share = 8 * condition * (max(width, len(P)) + 8) ** 2 * 2.0**-52
                sizes = torch.cat([old.diagonal(), terms**2])
                P = (P + P.T) / 2 + torch.diag(share * sizes + 1e-290)
        root = self._weights(last).sqrt()
        return P * root * root[:, None]

    def _weights(self, shares: Tensor) -> Tensor:
        """Return a diagonal whose ellipsoid holds the unit cube, or ones for the unit ball."""
        # Ones are written as a power, so that the result stays in autograd's graph.
        return shares**0 if self.euclidean else shares.sum() / shares


def _nonlinear(
    step: Step, P: Tensor, source: Tensor, kept: Tensor, multipliers: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next P in three blocks: the kept steps, across, and the step itself.

    The step's change is ``middle · z + reach · w``, where z is its source's. Each ``w_i²`` is at
    most ``z_i²``, or for a maximum the sum of ``z²`` over its window. G is the source's block
    of P, and T holds the multipliers by which the constraints on w are added to it.
    """
    G, room, own = P[source][:, source], multipliers[0], multipliers[1:]
    if isinstance(step, Pool):
        reads = torch.from_numpy(step.scatter(np.eye(step.size)[:, None].repeat(step.taps, 1)))
        middle, reach = 0.0, 1.0
        room = room / 100  # a maximum's ellipsoid is tightest close to singular
        T = 1 / (1 / own @ reads + 1e-9)
    else:
        least, most = step.slopes if isinstance(step, Curve) else (0, 1)
        middle, reach = (most + least) / 2, (most - least) / 2
        own = T = own * (G.diagonal() + 1e-6 * G.diagonal().mean() + 1e-100).sqrt()
    scale = _smooth_norm(G * T.rsqrt() * T.rsqrt()[:, None]) * (1 + _CLEARANCE + room)
    factor = torch.linalg.cholesky(torch.diag(scale * T) - G)
    rows, count = torch.cat([kept, source]) if middle else kept, len(kept)
    half = torch.linalg.solve_triangular(factor, P[source][:, rows], upper=False)
    grown, block = P[rows][:, rows] + half.T @ half, torch.diag(reach**2 * scale * own)
    if not middle:
        return grown, P.new_zeros(step.size, count), block
    block = block + middle**2 * grown[count:, count:]
    return grown[:count, :count], middle * grown[count:, :count], block


def _smooth_norm(G: Tensor) -> Tensor:
    """Return the ℓ32 norm of the eigenvalues: a little above the largest, and easier to descend."""
    size = G.detach().norm()
    return size * torch.linalg.matrix_power(G / size, 16).norm() ** (1 / 16)


def _tune(sweep: _Ellipsoids, turns: int) -> Tensor:
    """Return the best logarithms that Adam meets."""
    best = logs = torch.zeros(sum(sweep.sizes), dtype=torch.float64)
    least = math.inf
    mean, square = torch.zeros_like(logs), torch.zeros_like(logs)  # Adam's two moments
    for turn in range(1, turns + 1):
        value = _smooth_norm(sweep(logs.requires_grad_())).log()
        if value < least:
            best, least = logs.detach(), value.item()
        (slope,) = torch.autograd.grad(value, logs)
        if not slope.norm() > 1e-9:
            break
        mean, square = 0.7 * mean + 0.3 * slope, 0.9 * square + 0.1 * slope**2
        move = mean / (1 - 0.7**turn) / ((square / (1 - 0.9**turn)).sqrt() + 1e-12)
        logs = logs.detach() - _RATE * (1 - turn / (turns + 1)) * move
    return best
