"""Targets from [0, 1]^d to [0, 1] whose Barron norm is exact (docs/background/theory.md).

The norms belong to these coordinates: rescaling the inputs or shifting the output changes them.
``v`` weights the leading inputs, and adds up to 1. Keep it sparse, or let it decay: with equal
weights on all d inputs a target's variance falls like 1/d.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm.barron.functions import BarronFunction, Neurons, read_distribution
from dagnorm.bounds.arguments import count


def squared_ridge(d: int, v: ArrayLike | None = None) -> BarronFunction:
    """Return the function ``(v · x)²`` on [0, 1]^d, whose Barron norm is 3.

    ``v`` holds weights for the leading inputs, which add up to 1. The default is (1/2, 1/2). With
    ``s = v · x`` and t uniform on [0, 1], the representation is ``2 E relu(s − t)``.
    """
    return _ridge(_input_weights(d, v), 3.0, np.square, np.ones_like)


def cosine_ridge(d: int, v: ArrayLike | None = None, *, k: int = 1) -> BarronFunction:
    """Return the function ``(1 − cos kπs)/2`` on [0, 1]^d, whose Barron norm is ``3πk²/2``.

    ``k`` is a whole number from 1 up, and ``s = v · x`` as in `squared_ridge`. The representation
    is ``(kπ)²/2 · E cos(kπt) relu(s − t)``.
    """
    rate = count(k, "k") * math.pi
    return _ridge(
        _input_weights(d, v),
        1.5 * rate * k,
        lambda s: (1 - np.cos(rate * s)) / 2,
        lambda t: np.cos(rate * t),
    )


def squared_coordinates(d: int, v: ArrayLike | None = None) -> BarronFunction:
    """Return the function ``Σ v_j x_j²`` on [0, 1]^d, whose Barron norm is 3.

    ``v`` is as in `squared_ridge`. The representation is ``2 E relu(x_j − t)``, with j drawn
    from v.
    """
    weights = _input_weights(d, v)

    def draw(rng: np.random.Generator, relus: int) -> Neurons:
        w = np.zeros((relus, len(weights)))
        w[np.arange(relus), rng.choice(len(weights), relus, p=weights)] = 1
        return np.ones(relus), w, -_draw_knots(rng, relus, np.ones_like)

    return _exact_target(len(weights), 3.0, lambda X: np.square(X) @ weights, draw)


def block_ratio(d: int, *, block: int = 1) -> BarronFunction:
    """Return a function on [0, 1]^d that needs no bias, and whose Barron norm is 3/2.

    Let a be the mean of the first ``block`` inputs, and b that of the next ``block``. The function
    is ``E relu(a − t b)``, which is ``a − b/2`` if a ≥ b and otherwise ``a²/(2b)``.
    """
    d, block = count(d, "d"), count(block, "block")
    if 2 * block > d:
        raise DagnormError(f"Two blocks of {block} need d of at least {2 * block}, not {d}.")
    first, second = ((np.arange(d) // block == index) / block for index in (0, 1))

    def function(X: Floats) -> Floats:
        a, b = X @ first, X @ second
        return np.divide(a * a, 2 * b, out=a - b / 2, where=a < b)

    def draw(rng: np.random.Generator, relus: int) -> Neurons:
        t = _draw_knots(rng, relus, np.ones_like)
        return np.ones(relus), first - t[:, None] * second, np.zeros(relus)

    return _exact_target(d, 1.5, function, draw)


def _ridge(
    v: Floats,
    norm: float,
    profile: Callable[[Floats], Floats],
    curvature: Callable[[Floats], Floats],
) -> BarronFunction:
    """Return ``profile(v · x)``, whose second derivative is a multiple of ``curvature``."""

    def draw(rng: np.random.Generator, relus: int) -> Neurons:
        t = _draw_knots(rng, relus, curvature)
        return curvature(t), np.tile(v, (relus, 1)), -t

    return _exact_target(len(v), norm, lambda X: profile(X @ v), draw)


def _exact_target(
    d: int,
    norm: float,
    closed_form: Callable[[Floats], Floats],
    draw: Callable[[np.random.Generator, int], Neurons],
) -> BarronFunction:
    def function(X: Floats) -> Floats:
        if not ((X >= 0) & (X <= 1)).all():
            raise DagnormError("This target is defined on [0, 1]^d. Map the inputs into it.")
        return closed_form(X).clip(0, 1)  # rounding must not push a label out of [0, 1]

    return BarronFunction(d, norm, True, function, draw)


def _draw_knots(
    rng: np.random.Generator, relus: int, curvature: Callable[[Floats], Floats]
) -> Floats:
    """Draw t in [0, 1] with density proportional to ``|curvature(t)| (1 + t)``, by rejection."""
    kept = np.empty(0)
    while len(kept) < relus:
        t, height = rng.random((2, 2 * relus))
        kept = np.append(kept, t[2 * height < np.abs(curvature(t)) * (1 + t)])
    return kept[:relus]


def _input_weights(d: int, v: ArrayLike | None) -> Floats:
    """Pad v to d entries. By default it is the mean of the first two inputs."""
    d = count(d, "d")
    leading = np.full(min(d, 2), 1 / min(d, 2)) if v is None else read_distribution(v, "v")
    if len(leading) > d:
        raise DagnormError(f"v has {len(leading)} entries. Give at most d = {d}.")
    return np.pad(leading, (0, d - len(leading)))
