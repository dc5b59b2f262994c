"""Fitting for the certificate: the λ, width and grids that give the least compression bound.

The bound holds for all bit strings at once, so this search may look at the rows as it likes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

from dagnorm import bounds
from dagnorm.estimators.code import Quantised, decode, encode, grid_step
from dagnorm.estimators.model import Model
from dagnorm.estimators.path import FitContext, LambdaPath, Outcome
from dagnorm.estimators.search import SEARCH_ROWS, fit_at, unit_risk
from dagnorm.tables.encoding import Encoding
from dagnorm.trainer.descent import FoldGroup, Problem
from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.stack import Stack
from dagnorm.trainer.surgery import without_dead, zero_network

_JUDGED_ROWS = 16_384
_NUDGING_PASSES = 3


@dataclass(frozen=True)
class _Judge:
    """Estimates, on some of the rows, the compression bound that all ``n`` of them will give."""

    problem: Problem
    n: int
    delta: float

    def __call__(self, quantised: Quantised) -> float:
        mean = min(2 * unit_risk(quantised.network(), self.problem), 1.0)
        bits = len(encode(quantised))
        return bounds.compression(mean, bits=bits, n=self.n, delta=self.delta) / 2


def fit_compressed(job: FitContext, encoding: Encoding, lam: float | None, counted: int) -> Outcome:
    """Return the decoded network with the best bound on ``counted`` rows, at ``lam`` or any λ."""
    layout = job.settings.layout(encoding.size)
    # The certificate has five statements, which share δ.
    judge = _Judge(job.problem(encoding, rows=_JUDGED_ROWS), counted, job.settings.delta / 5)
    if lam is None:
        candidates = _candidates(job, job.problem(encoding, rows=SEARCH_ROWS), layout)
    else:
        candidates = iter([(lam, [fit_at(job, encoding, lam).model.network])])
    stops: list[tuple[float, float, Quantised]] = []
    for level, networks in candidates:
        rounded = min((_on_grids(n, judge) for n in [zero_network(layout), *networks]), key=judge)
        stops.append((level, judge(rounded), rounded))
        best = int(np.argmin([bound for _, bound, _ in stops]))
        if len(stops) - best > 3 and stops[-1][1] > stops[best][1] < 0.9 * stops[0][1]:
            break
    nudged = _nudged(stops[best][2], judge)
    stops[best] = stops[best][0], judge(nudged), nudged
    code = encode(nudged)
    networks_at = [(level, bound, rounded.network()) for level, bound, rounded in stops]
    path = LambdaPath.through(networks_at, best, "certificate", job.settings.base)
    return Outcome(
        Model(encoding, decode(code, layout.d)[0].network(), code), path, sum(layout.widths)
    )


def _candidates(
    job: FitContext, problem: Problem, layout: NetworkSpec
) -> Iterator[tuple[float, list[Stack]]]:
    """Yield, at each λ, networks of several widths, refitted on the weights that survived.

    The path norm charges nothing for splitting a neuron in two, while the code does. And the λ
    that makes a network this sparse also shrinks it, which the refit undoes.
    """
    widths = [width for width in (1, 2, 3, 4, 8, 16) if width <= max(layout.widths)]
    narrow = replace(layout, widths=tuple(min(width, widths[-1]) for width in layout.widths))
    team = FoldGroup.untrained(narrow, len(widths), problem)
    for layer, (weight, bias) in zip(narrow.layers, team.allowed.pairs, strict=True):
        for member, width in enumerate(widths if layer.name != layout.layers[-1].name else ()):
            weight[member, width:] = bias[member, width:] = 0
    ladder, steps = job.ladder(problem, top=math.sqrt(problem.n) / 4), job.steps // 2 + 1
    for lam in ladder:
        (team,), _ = job.descend([team], problem, lam, steps)
        support = team.stack.like((team.stack.flat != 0).float())
        for (_, bias), (_, allowed) in zip(support.pairs, team.allowed.pairs, strict=True):
            bias.copy_(allowed)
        (refit,), _ = job.descend(
            [FoldGroup(team.stack, support)], problem, lam / 64, steps, grow=False
        )
        members = [refit.stack.like(row[None]) for row in refit.stack.flat]
        yield lam, [problem.network([replace(refit, stack=member)]) for member in members]
        job.advance(1 / len(ladder))


def _on_grids(network: Stack, judge: _Judge) -> Quantised:
    """Choose one precision for all tensors, and then move each tensor's grid while that helps."""
    network = _balanced(network)
    largest = [float(tensor.abs().max()) or 1.0 for pair in network.pairs for tensor in pair]
    coarsest = np.array([round(2 * math.log2(value)) for value in largest])
    grids = min((coarsest - 2 * bits for bits in range(8)), key=lambda g: judge(_round(network, g)))
    least = judge(_round(network, grids))
    for tensor, moves in product(range(len(grids)), [(2, 1), (-1, -2)]):
        for move in moves:
            trial = grids + move * (np.arange(len(grids)) == tensor)
            while (bound := judge(_round(network, trial))) < least:
                grids, least, trial = trial, bound, 2 * trial - grids
    return _round(network, grids)


def _balanced(network: Stack) -> Stack:
    """Rescale each ReLU to a largest outgoing weight of 1, which keeps the function."""
    network = network.like(network.flat.clone())
    for i, layer in reversed(list(enumerate(network.layout.layers))):
        if layer.relu:
            scale = network.pairs[i + 1][0].abs().amax(1, keepdim=True)
            scale[scale == 0] = 1
            network.pairs[i + 1][0].div_(scale)
            for tensor in network.pairs[i]:
                tensor.mul_(scale.mT)
    return network


def _round(network: Stack, grids: np.ndarray) -> Quantised:
    """Round to the grids, drop the neurons that this kills, and coarsen grids where it is free."""
    steps = torch.tensor([grid_step(int(grid)) for grid in grids], dtype=torch.float64)
    steps = steps.repeat_interleave(torch.tensor([a * b for a, b in network.layout.shapes]))
    network = without_dead(network.like((network.flat / steps).round() * steps))
    chosen, tensors = [], []
    for grid, tensor in zip(grids.tolist(), (t for p in network.pairs for t in p), strict=True):
        multiples = (tensor.flatten().numpy() / grid_step(grid)).round().astype(np.int64)
        while multiples.any() and not (multiples % 2).any():
            grid, multiples = grid + 2, multiples // 2
        chosen.append(grid)
        tensors.append(multiples)
    return Quantised(network.layout, tuple(chosen), tuple(tensors))


def _nudged(quantised: Quantised, judge: _Judge) -> Quantised:
    """Move single weights by a step, or to zero, while that lowers the bound."""
    quantised = replace(quantised, multiples=tuple(m.copy() for m in quantised.multiples))
    least = judge(quantised)
    for _, multiples in product(range(_NUDGING_PASSES), quantised.multiples):
        for place in np.flatnonzero(multiples):
            kept = multiples[place]
            for value in (0, kept - 1, kept + 1):
                multiples[place] = value
                if (bound := judge(quantised)) < least:
                    least, kept = bound, value
            multiples[place] = kept
    return _round(quantised.network(), np.array(quantised.grids))
