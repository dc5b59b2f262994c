"""Barron functions (Definition 1), and sampling them to two-layer networks (Theorem 4)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm.architectures import TwoLayer
from dagnorm.bounds.arguments import count
from dagnorm.graph.edges import real_array

Seed = int | np.random.Generator | None
Neurons = tuple[Floats, Floats, Floats]
"""Output weights a, input weights w with one row a neuron, and biases b."""

_ACTIVATIONS_AT_ONCE = 2**22
_SUM_TOLERANCE = 1e-6  # how far from 1 given probabilities may add up


@dataclass(frozen=True, eq=False)
class BarronFunction:
    """A function ``f(x) = E a relu(w · x + b)``: a two-layer network of infinite width.

    Build one with `from_measure` or `from_sampler`, or take a target such as `squared_ridge`.

    Attributes:
        d: The number of inputs, without the constant.
        norm: ``E |a| (‖w‖_1 + |b|)`` for this representation. The Barron norm is the least of
            that over all representations, so this is an upper bound on it.
        exact: Whether ``norm`` is known to be the Barron norm on [0, 1]^d itself.
    """

    d: int
    norm: float
    exact: bool
    _function: Callable[[Floats], Floats] = field(repr=False)
    # Draws with probability proportional to |a| (‖w‖_1 + |b|). Only signs and directions count.
    _draw: Callable[[np.random.Generator, int], Neurons] = field(repr=False)

    @classmethod
    def from_measure(
        cls,
        a: ArrayLike,
        w: ArrayLike,
        b: ArrayLike = 0.0,
        *,
        probabilities: ArrayLike | None = None,
    ) -> BarronFunction:
        """Return the function ``Σ p_k a_k relu(w_k · x + b_k)`` of finitely many neurons.

        Args:
            a: The output weight of each neuron, or one number for all.
            w: The input weights, of shape ``(neurons, d)``.
            b: The bias of each neuron, or one number for all.
            probabilities: The p_k, which add up to 1. By default they are equal.
        """
        outer, inner, bias = _read_neurons(a, w, b)
        equal = np.full(len(outer), 1 / len(outer))
        p = equal if probabilities is None else read_distribution(probabilities, "probabilities")
        if len(p) != len(outer):
            raise DagnormError(f"Give one probability for each of the {len(outer)} neurons.")
        outer = outer * p
        with np.errstate(over="ignore"):
            masses = np.abs(outer) * _l1_norms(inner, bias)
        if not np.isfinite(norm := float(masses.sum())):
            raise DagnormError("The norm of this measure overflows a float. Scale a down.")

        def function(X: Floats) -> Floats:
            blocks = np.array_split(X, len(X) * len(outer) // _ACTIVATIONS_AT_ONCE + 1)
            return np.concatenate([np.maximum(x @ inner.T + bias, 0) @ outer for x in blocks])

        def draw(rng: np.random.Generator, relus: int) -> Neurons:
            chosen = rng.choice(len(outer), relus, p=masses / norm if norm else None)
            return outer[chosen], inner[chosen], bias[chosen]

        return cls(inner.shape[1], norm, False, function, draw)

    @classmethod
    def from_sampler(
        cls,
        sampler: Callable[[np.random.Generator, int], tuple[ArrayLike, ...]],
        *,
        draws: int = 20_000,
        seed: Seed = 0,
    ) -> BarronFunction:
        """Return the mean of ``draws`` neurons from ``sampler(rng, draws)``.

        The sampler returns ``(a, w)`` or ``(a, w, b)``, drawn from the measure ρ. The result is a
        Barron function in its own right, within about ``1/√draws`` of the expectation under ρ.
        ``seed`` is an integer or a NumPy generator, from which ``rng`` is made.
        """
        neurons = sampler(np.random.default_rng(seed), count(draws, "draws"))
        if not isinstance(neurons, tuple | list) or len(neurons) not in (2, 3):
            raise DagnormError("sampler(rng, draws) must return (a, w) or (a, w, b).")
        return cls.from_measure(*neurons)

    def __call__(self, X: ArrayLike) -> Floats:
        """Return the function's value on each row of ``X``, which has the shape ``(rows, d)``."""
        rows = real_array("X", X)
        if rows.shape[1:] != (self.d,):
            raise DagnormError(f"X has the shape {rows.shape}. Pass one of shape (rows, {self.d}).")
        return self._function(rows)

    def sample(self, relus: int, seed: Seed = 0) -> TwoLayer:
        """Return a random float64 `TwoLayer` whose expectation is this function (Theorem 4).

        It has N = ``relus`` neurons. They are drawn in proportion to their mass, and each is
        rescaled to the mass ``B/N``, where B is ``norm``. So the path norm at base ξ is ``ξB``,
        and the expected risk is at most ``B²/(2N)``. ``seed`` is an integer or a NumPy generator.
        """
        relus = count(relus, "relus")
        outer, inner, bias = self._draw(np.random.default_rng(seed), relus)
        lengths = _l1_norms(inner, bias)
        lengths[lengths == 0] = 1
        with torch.random.fork_rng(devices=[]):  # leave torch's random state as it was
            network = TwoLayer(self.d, relus, bias=bool(bias.any())).double()
        weights = {
            "W.weight": inner / lengths[:, None],
            "W.bias": bias / lengths,
            "a.weight": np.sign(outer)[None] * (self.norm / relus),
            "a.bias": np.zeros(1),
        }
        network.load_state_dict({key: torch.tensor(weights[key]) for key in network.state_dict()})
        return network


def read_distribution(values: ArrayLike, name: str) -> Floats:
    """Return a flat array of weights that are at least 0 and add up to 1."""
    weights = real_array(name, values)
    if weights.ndim != 1 or not (weights >= 0).all() or abs(weights.sum() - 1) > _SUM_TOLERANCE:
        raise DagnormError(f"{name} must be a flat list of numbers from 0 up that add up to 1.")
    return weights / weights.sum()


def _l1_norms(w: Floats, b: Floats) -> Floats:
    return np.abs(w).sum(axis=1) + np.abs(b)


def _read_neurons(a: ArrayLike, w: ArrayLike, b: ArrayLike) -> Neurons:
    outer = real_array("a", a, copy=True)
    inner = real_array("w", w, copy=True)
    bias = real_array("b", b, copy=True)
    per_neuron = inner.shape[:1]
    if inner.ndim != 2 or not inner.size or not {outer.shape, bias.shape} <= {(), per_neuron}:
        raise DagnormError(
            f"a, w and b have the shapes {outer.shape}, {inner.shape} and {bias.shape}. "
            "Give w one row for each neuron, and a and b one number for each."
        )
    if not all(np.isfinite(values).all() for values in (outer, inner, bias)):
        raise DagnormError("a, w and b must be finite. Remove the neurons that are not.")
    return np.broadcast_to(outer, per_neuron), inner, np.broadcast_to(bias, per_neuron)
