"""A small network as one array of weights, with its forward and backward pass.

The passes multiply each ReLU's input by a *slope*. With 0 or 1 they run the network, and with the
base on absolute weights its symbol. They take NumPy arrays, or torch tensors on any device.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.lookup import Lookup
from dagnorm.tabular.training.spec import Layer, NetworkSpec

Array = Any
SlopeRule = Callable[[Layer, Array], Array]
"""Gives the slopes of a layer's ReLUs from their inputs, which are shaped (rows, neurons)."""

_CELLS_AT_ONCE = 2**19


def library_of(array: Array) -> Any:
    """Return numpy or torch, whichever made the array."""
    return sys.modules[type(array).__module__.partition(".")[0]]


def _relu(_: Layer, inputs: Array) -> Array:
    return inputs > 0


def _array_names(spec: NetworkSpec, prefix: str) -> list[str]:
    return [f"{prefix}{layer.name}.{kind}" for layer in spec.layers for kind in ("weight", "bias")]


class Weights:
    """``flat`` holds all weights, and ``pairs`` views it as each layer's weight and bias."""

    def __init__(self, spec: NetworkSpec, flat: Array | None = None) -> None:
        self.spec, self.flat = spec, np.zeros(spec.size) if flat is None else flat
        views, start = [], 0
        for shape in spec.shapes:
            views.append(self.flat[start : (start := start + math.prod(shape))].reshape(shape))
        self.pairs = list(zip(views[::2], views[1::2], strict=True))

    def __reduce__(self) -> tuple[type[Weights], tuple[NetworkSpec, Array]]:
        return Weights, (self.spec, self.flat)

    def to_arrays(self, prefix: str = "") -> dict[str, Floats]:
        """Name each layer's weight and bias as the PyTorch module does."""
        arrays = [array for pair in self.pairs for array in pair]
        return dict(zip(_array_names(self.spec, prefix), arrays, strict=True))

    @classmethod
    def from_arrays(
        cls, spec: NetworkSpec, arrays: Mapping[str, Floats], prefix: str = ""
    ) -> Weights:
        parts = [arrays[name] for name in _array_names(spec, prefix)]
        if [part.shape for part in parts] != spec.shapes:
            raise ValueError("the weights do not have the shapes that the record gives")
        flat = np.concatenate([part.ravel() for part in parts])
        if not np.isfinite(flat).all():
            raise ValueError("a weight is not finite")
        return cls(spec, flat)

    def like(self, flat: Array) -> Weights:
        return Weights(self.spec, flat)

    def scaled(self, factor: float) -> Weights:
        """Return a copy whose outputs are multiplied by ``factor``."""
        copy = self.like(self.flat.copy())
        for array in copy.pairs[-1]:
            array *= factor
        return copy

    def forward(self, x: Array, rule: SlopeRule = _relu) -> tuple[Array, list[Array]]:
        """Return the values of all neurons after the inputs, and each layer's slopes.

        ``x`` is shaped (rows, d), and may be a `Lookup`.
        """
        d, slopes = self.spec.d, []
        values = self._zeros(len(x), self.spec.neurons - d)
        for layer, (weight, bias) in zip(self.spec.layers, self.pairs, strict=True):
            inputs, hidden = self._sources(layer)
            z = x @ weight[:, :inputs].T + bias if inputs else bias
            if hidden.start < hidden.stop:
                z = z + values[:, hidden] @ weight[:, inputs:].T
            slopes.append(rule(layer, z) if layer.relu else 1)
            values[:, layer.neurons.start - d : layer.neurons.stop - d] = z * slopes[-1]
        return values, slopes

    def backward(self, at_outputs: Array, slopes: list[Array]) -> list[Array]:
        """Return the derivative by each layer's sums, given that by the outputs."""
        d, by_layer = self.spec.d, []
        pending = self._zeros(len(at_outputs), self.spec.neurons - d)
        pending[:, -self.spec.outputs :] = at_outputs
        for layer, (weight, _), slope in [*zip(self.spec.layers, self.pairs, slopes, strict=True)][
            ::-1
        ]:
            inputs, hidden = self._sources(layer)
            by_layer.append(pending[:, layer.neurons.start - d : layer.neurons.stop - d] * slope)
            if hidden.start < hidden.stop:
                pending[:, hidden] += by_layer[-1] @ weight[:, inputs:]
        return by_layer[::-1]

    def gradient(self, x: Array, values: Array, by_layer: list[Array]) -> Weights:
        """Return the derivative by each weight, from what `forward` and `backward` gave."""
        result = self.like(self._zeros(self.spec.size))
        for layer, (weight, bias), by_sum in zip(
            self.spec.layers, result.pairs, by_layer, strict=True
        ):
            inputs, hidden = self._sources(layer)
            weight[:, :inputs] = by_sum.T @ x[:, :inputs]
            weight[:, inputs:] = by_sum.T @ values[:, hidden]
            bias[:] = by_sum.sum(0)
        return result

    def by_input(self, by_layer: list[Array]) -> Array:
        """Return the derivative by each input, from what `backward` gave."""
        return sum(
            by_sum @ weight[:, : self.spec.d]
            for layer, (weight, _), by_sum in zip(
                self.spec.layers, self.pairs, by_layer, strict=True
            )
            if not layer.reads.start
        )

    def predict(self, x: Array) -> Floats:
        """Return the outputs on any number of rows, as (rows, outputs)."""
        step = max(_CELLS_AT_ONCE // self.spec.neurons, 256)
        if isinstance(x, Lookup) and x.tables is None:
            x = replace(x, tables={})
        parts = (self.forward(x[start : start + step])[0] for start in range(0, len(x) or 1, step))
        return np.concatenate([values[:, -self.spec.outputs :].copy() for values in parts])

    def norm(self, base: float) -> float:
        """Return the path norm."""
        return float(self._symbol(base)[2][0, -self.spec.outputs :].sum())

    def thresholds(self, base: float) -> Weights:
        """Return ``∂P/∂|w|`` for each weight."""
        symbol, ones, masses, gains = self._symbol(base)
        return symbol.gradient(ones, masses, gains)

    def input_masses(self, base: float) -> Floats:
        """Return the mass of the paths from each input."""
        symbol, _, _, gains = self._symbol(base)
        return symbol.by_input(gains)[0]

    @property
    def relus(self) -> int:
        """Count the ReLUs that read something."""
        layers = zip(self.spec.layers, self.pairs, strict=True)
        return sum(int(weight.any(1).sum()) for layer, (weight, _) in layers if layer.relu)

    def _symbol(self, base: float) -> tuple[Weights, Array, Array, list[Array]]:
        symbol, ones = self.like(abs(self.flat)), self._zeros(1, self.spec.d) + 1
        masses, slopes = symbol.forward(ones, lambda *_: base)
        return symbol, ones, masses, symbol.backward(self._zeros(1, self.spec.outputs) + 1, slopes)

    def _sources(self, layer: Layer) -> tuple[int, slice]:
        """Return how many inputs a layer reads, and which of the later neurons."""
        d = self.spec.d
        return max(d - layer.reads.start, 0), slice(
            max(layer.reads.start - d, 0), layer.reads.stop - d
        )

    def _zeros(self, *shape: int) -> Array:
        return library_of(self.flat).zeros(shape, dtype=self.flat.dtype, device=self.flat.device)
