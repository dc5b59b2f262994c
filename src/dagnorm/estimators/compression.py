"""Fitting for the certificate: the λ, width and grids that give the least compression bound.

The bound holds for all bit strings at once, so this search may look at the rows as it likes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from dagnorm import bounds
from dagnorm.estimators.code import Quantised, decode, encode, grid_step
from dagnorm.estimators.context import SEARCH_ROWS, FitContext
from dagnorm.estimators.model import Model, Outcome
from dagnorm.tables.encoding import Encoding
from dagnorm.trainer.context import ladder
from dagnorm.trainer.descent import descend
from dagnorm.trainer.minimise import minimise
from dagnorm.trainer.path import LambdaPath
from dagnorm.trainer.problem import Problem
from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.surgery import laid_out, without_dead
from dagnorm.trainer.weights import Weights

_JUDGED_ROWS = 16_384
_NUDGING_PASSES = 3


@dataclass(frozen=True)
class _Judge:
    """Estimates, on some of the rows, the compression bound that all ``n`` of them will give."""

    context: FitContext
    problem: Problem
    n: int

    def __call__(self, quantised: Quantised) -> float:
        labels, outputs = self.context.labels, quantised.network().predict(self.problem.x)
        if labels.task == "regression":
            mean, largest = 2 * self.problem.loss.errors(outputs, self.problem.targets).mean(), 0.5
        else:
            right = labels.predictions(outputs).argmax(axis=1) == self.context.y[: len(outputs)]
            mean, largest = 1 - right.mean(), 1
        # The certificate has five statements, which share δ.
        bits, delta = len(encode(quantised)), self.context.settings.delta / 5
        return bounds.compression(min(mean, 1.0), bits=bits, n=self.n, delta=delta) * largest


def fit_compressed(
    context: FitContext, encoding: Encoding, lam: float | None, counted: int
) -> Outcome:
    """Return the decoded network with the best bound on ``counted`` rows, at ``lam`` or any λ.

    The code holds a two-layer network, which is laid into a deeper architecture afterwards.
    """
    spec, problem = context.spec(encoding, "two_layer"), context.problem(encoding, SEARCH_ROWS)
    judge = _Judge(context, context.problem(encoding, _JUDGED_ROWS), counted)
    if lam is None:
        candidates = _candidates(context, problem, spec)
    else:
        candidates = iter([(lam, [minimise(context.trainer, problem, spec, spec, lam)[0]])])
    stops: list[tuple[float, float, Quantised]] = []
    for level, networks in candidates:
        rounded = min((_on_grids(n, judge) for n in [problem.constant(spec), *networks]), key=judge)
        stops.append((level, judge(rounded), rounded))
        best = int(np.argmin([bound for _, bound, _ in stops]))
        if len(stops) - best > 3 and stops[-1][1] > stops[best][1] < 0.9 * stops[0][1]:
            break
    nudged = _nudged(stops[best][2], judge)
    stops[best] = stops[best][0], judge(nudged), nudged
    code, deep = encode(nudged), context.spec(encoding)
    networks_at = [(level, bound, [rounded.network()]) for level, bound, rounded in stops]
    path = LambdaPath.through(networks_at, best, "certificate", problem.base)
    network = laid_out(decode(code, spec.d, spec.outputs)[0].network(), deep)
    return Outcome(Model(encoding, context.labels, network, code), path, sum(deep.widths))


def _candidates(
    context: FitContext, problem: Problem, spec: NetworkSpec
) -> Iterator[tuple[float, list[Weights]]]:
    """Yield, at each λ, networks of several widths, refitted on the weights that survived.

    The path norm charges nothing for splitting a neuron in two, while the code does. And the λ
    that makes a network this sparse also shrinks it, which the refit undoes.
    """
    trainer, widths = context.trainer, [w for w in (1, 2, 3, 4, 8, 16) if w <= spec.widths[0]]
    networks, steps = [problem.constant(spec)] * len(widths), trainer.steps // 2 + 1
    for lam in (levels := ladder(problem, top=math.sqrt(problem.n) / 4)):
        networks = trainer.run_all(
            partial(descend, network, problem, lam, steps, trainer.seed(), widths=(width,))
            for network, width in zip(networks, widths, strict=True)
        )
        yield (
            lam,
            trainer.run_all(
                partial(descend, network, problem, lam / 64, steps, trainer.seed(), keep_zeros=True)
                for network in networks
            ),
        )
        trainer.advance(1 / len(levels))


def _on_grids(network: Weights, judge: _Judge) -> Quantised:
    """Choose one precision for all tensors, and then move each tensor's grid while that helps."""
    network = _balanced(network)
    largest = [
        float(np.abs(tensor).max(initial=0)) or 1.0 for pair in network.pairs for tensor in pair
    ]
    coarsest = np.array([round(2 * math.log2(value)) for value in largest])
    grids = min((coarsest - 2 * bits for bits in range(8)), key=lambda g: judge(_round(network, g)))
    least = judge(_round(network, grids))
    for tensor, moves in product(range(len(grids)), [(2, 1), (-1, -2)]):
        for move in moves:
            trial = grids + move * (np.arange(len(grids)) == tensor)
            while (bound := judge(_round(network, trial))) < least:
                grids, least, trial = trial, bound, 2 * trial - grids
    return _round(network, grids)


def _balanced(network: Weights) -> Weights:
    """Rescale each ReLU to a largest outgoing weight of 1, which keeps the function."""
    network = network.like(network.flat.copy())
    (weight, bias), (outer, _) = network.pairs
    scale = np.abs(outer).max(axis=0)
    outer /= scale
    weight *= scale[:, None]
    bias *= scale
    return network


def _round(network: Weights, grids: np.ndarray) -> Quantised:
    """Round to the grids, drop the neurons that this kills, and coarsen grids where it is free."""
    sizes = [math.prod(shape) for shape in network.spec.shapes]
    steps = np.repeat([grid_step(int(grid)) for grid in grids], sizes)
    network = without_dead(network.like((network.flat / steps).round() * steps))
    chosen, tensors = [], []
    for grid, tensor in zip(grids.tolist(), (t for p in network.pairs for t in p), strict=True):
        multiples = (tensor.ravel() / grid_step(grid)).round().astype(np.int64)
        while multiples.any() and not (multiples % 2).any():
            grid, multiples = grid + 2, multiples // 2
        chosen.append(grid)
        tensors.append(multiples)
    return Quantised(network.spec, tuple(chosen), tuple(tensors))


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
