"""The empirical Rademacher complexity of Definition 3, ``E sup τ · f(X) / n``."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn.utils import parametrize

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.progress import progress
from dagnorm.architectures import Architecture
from dagnorm.barron.functions import Seed
from dagnorm.barron.lemmas import scale
from dagnorm.bounds.arguments import Size, count, size
from dagnorm.graph import Graph
from dagnorm.graph.edges import real_array

_MOST_ENUMERATED_ROWS = 20
_SCALARS_AT_ONCE = 2**22
_LEARNING_RATE = 0.1
_INITIAL_SPREAD = 0.5  # the standard deviation of the random starting weights


@dataclass(frozen=True)
class Complexity:
    """A Rademacher complexity, as a mean over vectors of random signs.

    Attributes:
        value: The mean of the suprema.
        standard_error: Its sampling error, which is 0 if every sign vector was tried.
        draws: The number of sign vectors.
    """

    value: float
    standard_error: float
    draws: int


def linear_rademacher(
    X: ArrayLike, *, norm: Size = 1, draws: int = 2000, seed: Seed = 0
) -> Complexity:
    """Return ``Q E max_j |τ · x_j| / n``, the complexity of linear maps with ``‖a‖_1 ≤ Q``.

    The supremum is exact. The expectation over the signs τ is exact too for up to 20 rows.

    Args:
        X: The sample, of shape ``(n, d)``. For maps with a bias, add a column of ones.
        norm: The limit Q.
        draws: The number of random sign vectors to average, if there are more than 20 rows.
        seed: An integer or a NumPy generator.
    """
    rows, rng = _read_rows(X), np.random.default_rng(seed)
    n = len(rows)
    exact = n <= _MOST_ENUMERATED_ROWS
    draws = 2**n if exact else count(draws, "draws", least=2)
    suprema = []
    block_count = draws * max(rows.shape) // _SCALARS_AT_ONCE + 1
    for block in np.array_split(np.arange(draws), block_count):
        if exact:  # the binary digits of 0 to 2^n − 1 run through all sign vectors
            bits = (block[:, None] >> np.arange(n)) & 1
        else:
            bits = rng.integers(2, size=(len(block), n))
        suprema.append(np.abs((2.0 * bits - 1) @ rows).max(axis=1) / n)
    return _summarise(np.concatenate(suprema), size(norm, "norm"), exact=exact)


def estimate_rademacher(
    architecture: Architecture | Graph,
    X: ArrayLike,
    *,
    norm: Size = 1,
    base: float = 3,
    draws: int = 16,
    steps: int = 200,
    restarts: int = 2,
    seed: Seed = 0,
) -> Complexity:
    """Estimate from below the Rademacher complexity of an architecture's networks of norm ≤ Q.

    For each draw of signs τ, gradient ascent maximises ``τ · f(X) / P`` from random weights, where
    P is the path norm. By Lemma 1 each network on the way, times ``Q/P``, is in the class, so its
    value is at most the supremum. The result states the sampling error of the mean over the draws.

    Args:
        architecture: An architecture or a `Graph` with one output, which meets Assumption 1.
        X: The sample, of shape ``(n, d)``.
        norm: The limit Q on the path norm.
        base: The base of the path norm.
        draws: The number of random sign vectors.
        steps: The number of gradient steps in one ascent.
        restarts: The number of ascents for each sign vector.
        seed: An integer or a NumPy generator.
    """
    graph = architecture.to_graph() if isinstance(architecture, Architecture) else architecture
    graph = scale(graph, 1)  # raises unless Lemma 1 applies, which the estimate needs
    if len(graph.outputs) > 1:
        raise DagnormError("Definition 3 is about one output. Pass a graph with one.")
    rows, rng, radius = _read_rows(X), np.random.default_rng(seed), size(norm, "norm")
    steps, restarts = count(steps, "steps"), count(restarts, "restarts")
    suprema = np.zeros(count(draws, "draws", least=2))
    with progress("Maximising", len(suprema)) as advance, torch.enable_grad():
        for draw in range(len(suprema)):
            signs = rng.choice([-1.0, 1.0], len(rows))
            runs = (
                _maximise_correlation(graph, rows, signs, base, steps, rng) for _ in range(restarts)
            )
            suprema[draw] = max(runs)
            advance(1)
    return _summarise(suprema, radius, exact=False)


class _Cube(torch.nn.Module):
    """Trains each weight as the cube of a parameter, so that small weights shrink quickly.

    This helps because the supremum is reached at a sparse network.
    """

    def forward(self, roots: torch.Tensor) -> torch.Tensor:
        return roots**3


def _maximise_correlation(
    graph: Graph, X: Floats, signs: Floats, base: float, steps: int, rng: np.random.Generator
) -> float:
    """Return the largest ``τ · f(X) / (n P)`` met, or the zero network's 0."""
    rows, weights = torch.from_numpy(X), torch.from_numpy(signs / len(X))
    module = graph.with_weights(rng.normal(0, _INITIAL_SPREAD, graph.counts.param)).as_module()
    parametrize.register_parametrization(module, "weight", _Cube())
    optimiser = torch.optim.Adam(
        module.parameters(), _LEARNING_RATE, betas=(0.8, 0.9), maximize=True
    )
    best = 0.0
    for step in range(steps):
        # The rate is constant, and falls linearly to 0 over the last third of the steps.
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(3 * (1 - step / steps), 1)
        if not (path_norm := module.path_norm(base)) > 0:
            break
        ratio = weights @ module(rows)[:, 0] / path_norm
        best = max(best, ratio.item())
        optimiser.zero_grad()
        ratio.backward()
        optimiser.step()
    return best


def _summarise(suprema: Floats, radius: float, *, exact: bool) -> Complexity:
    error = 0.0 if exact else float(suprema.std(ddof=1)) / math.sqrt(len(suprema))
    mean = float(suprema.mean())
    # The radius may be infinite, and 0 must then stay 0.
    return Complexity(
        radius * mean if mean else 0.0, radius * error if error else 0.0, len(suprema)
    )


def _read_rows(X: ArrayLike) -> Floats:
    rows = real_array("X", X, copy=True)
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise DagnormError("X must be a finite array of shape (rows, inputs), and not be empty.")
    return rows
