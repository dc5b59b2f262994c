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

_ENUMERATED_ROWS = 20
_SCALARS_AT_ONCE = 2**22
_LEARNING_RATE = 0.1


@dataclass(frozen=True)
class Complexity:
    """A mean over ``draws`` sign vectors. Its standard error is 0 if they are all that exist."""

    value: float
    standard_error: float
    draws: int


def linear_rademacher(
    X: ArrayLike, *, norm: Size = 1, draws: int = 2000, seed: Seed = 0
) -> Complexity:
    """Return ``Q E max_j |τ · x_j| / n``, the complexity of linear maps with ``‖a‖_1 ≤ Q``.

    The supremum is exact. So is the expectation for up to 20 rows; beyond, it is a mean of
    ``draws``. For maps with a bias, add a column of ones to X.
    """
    rows, rng = _rows(X), np.random.default_rng(seed)
    n = len(rows)
    exact = n <= _ENUMERATED_ROWS
    draws = 2**n if exact else count(draws, "draws", least=2)
    suprema = []
    for block in np.array_split(np.arange(draws), draws * max(rows.shape) // _SCALARS_AT_ONCE + 1):
        bits = (
            block[:, None] >> np.arange(n) & 1 if exact else rng.integers(2, size=(len(block), n))
        )
        suprema.append(np.abs((2.0 * bits - 1) @ rows).max(axis=1) / n)
    return _mean(np.concatenate(suprema), size(norm, "norm"), exact=exact)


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
    """Estimate from below the complexity of an architecture's networks of norm at most Q.

    For each draw of signs, gradient ascent maximises ``τ · f(X) / P`` from random weights.
    By Lemma 1 each network on the way, times ``Q/P``, is in the class, so its value is at most
    the supremum. The mean over the draws has the sampling error that the result states.
    """
    graph = architecture.to_graph() if isinstance(architecture, Architecture) else architecture
    graph = scale(graph, 1)  # which refuses a class that Lemma 1 cannot scale
    if len(graph.outputs) > 1:
        raise DagnormError("Definition 3 is about one output. Pass a graph with one.")
    rows, rng, radius = _rows(X), np.random.default_rng(seed), size(norm, "norm")
    steps, restarts = count(steps, "steps"), count(restarts, "restarts")
    suprema = np.zeros(count(draws, "draws", least=2))
    with progress("Maximising", len(suprema)) as advance, torch.enable_grad():
        for draw in range(len(suprema)):
            signs = rng.choice([-1.0, 1.0], len(rows))
            runs = (_ascend(graph, rows, signs, base, steps, rng) for _ in range(restarts))
            suprema[draw] = max(runs)
            advance(1)
    return _mean(suprema, radius, exact=False)


class _Cube(torch.nn.Module):
    """The supremum sits at a sparse network. As cubes, the weights that it leaves out fade fast."""

    def forward(self, roots: torch.Tensor) -> torch.Tensor:
        return roots**3


def _ascend(
    graph: Graph, X: Floats, signs: Floats, base: float, steps: int, rng: np.random.Generator
) -> float:
    """Return the largest ``τ · f(X) / (n P)`` met, or the zero network's 0."""
    rows, weights = torch.from_numpy(X), torch.from_numpy(signs / len(X))
    module = graph.with_weights(rng.normal(0, 0.5, graph.counts.param)).as_module()
    parametrize.register_parametrization(module, "weight", _Cube())
    optimiser = torch.optim.Adam(
        module.parameters(), _LEARNING_RATE, betas=(0.8, 0.9), maximize=True
    )
    best = 0.0
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(3 * (1 - step / steps), 1)
        if not (path_norm := module.path_norm(base)) > 0:
            break
        ratio = weights @ module(rows)[:, 0] / path_norm
        best = max(best, ratio.item())
        optimiser.zero_grad()
        ratio.backward()
        optimiser.step()
    return best


def _mean(suprema: Floats, radius: float, *, exact: bool) -> Complexity:
    error = 0.0 if exact else float(suprema.std(ddof=1)) / math.sqrt(len(suprema))
    value, error = (radius * unit if unit else 0.0 for unit in (float(suprema.mean()), error))
    return Complexity(value, error, len(suprema))


def _rows(X: ArrayLike) -> Floats:
    rows = real_array("X", X, copy=True)
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise DagnormError("X must be a finite array of shape (rows, inputs), and not be empty.")
    return rows
