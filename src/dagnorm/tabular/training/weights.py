"""A small network as one array of weights, with its forward and backward pass.

Training, prediction, explanations, the path norm and the ONNX export all use these two passes. So
they take NumPy arrays, torch tensors on any device and ONNX tensors, and write nothing in place.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.sparse import SparseFeatures
from dagnorm.tabular.training.spec import INPUTS, LayerSpec, NetworkSpec

Array = Any
"""A NumPy array, a torch tensor or an ONNX tensor."""
ByLayer = dict[int, Array]
"""A matrix shaped (rows, neurons) for each layer, by its index. Empty layers have none."""
SlopeRule = Callable[[LayerSpec, Array], Array]
"""Gives the factors by which a layer's ReLUs multiply their sums, which it is given."""

_CELLS_AT_ONCE, _FEWEST_ROWS_AT_ONCE = 2**19, 256


class Activations(NamedTuple):
    """What a forward pass computed.

    Attributes:
        sums: Each layer's values before its ReLU.
        values: The same after the ReLU. The inputs are under `INPUTS`.
        slopes: What the `SlopeRule` gave for each layer of ReLUs, if there was a rule.
        outputs: The values of the last layer.
    """

    sums: ByLayer
    values: ByLayer
    slopes: ByLayer
    outputs: Array


def _array_names(spec: NetworkSpec, prefix: str) -> list[str]:
    return [f"{prefix}{layer.name}.{kind}" for layer in spec.layers for kind in ("weight", "bias")]


class Weights:
    """``flat`` holds all weights, and ``pairs`` views it as each layer's weight and bias."""

    def __init__(self, spec: NetworkSpec, flat: Array | None = None) -> None:
        self.spec = spec
        self.flat = np.zeros(spec.size) if flat is None else flat
        views, start = [], 0
        for shape in spec.shapes:
            stop = start + math.prod(shape)
            views.append(self.flat[start:stop].reshape(shape))
            start = stop
        self.pairs = list(zip(views[::2], views[1::2], strict=True))

    def __reduce__(self) -> tuple[type[Weights], tuple[NetworkSpec, Array]]:
        """Pickle only ``flat``, so that ``pairs`` are views of it again afterwards."""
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
        """Return a network of the same shape, with other weights."""
        return Weights(self.spec, flat)

    def scale_outputs(self, factor: float) -> Weights:
        """Return a copy whose outputs are multiplied by ``factor``."""
        copy = self.like(self.flat.copy())
        for array in copy.pairs[-1]:
            array *= factor
        return copy

    def between(self, source: int, index: int) -> Array:
        """Return the weights by which one layer reads another, shaped (neurons, sources)."""
        return self.pairs[index][0][:, self.spec.sources[index][source]]

    def forward(self, x: Array, slope_rule: SlopeRule | None = None) -> Activations:
        """Run the network on ``x``, which is shaped (rows, d) and may be `SparseFeatures`.

        With a ``slope_rule``, each ReLU multiplies its sum by a slope instead. That gives dropout,
        and on absolute weights the path norm.
        """
        sums, slopes, values = {}, {}, {INPUTS: x}
        for index, layer in enumerate(self.spec.layers):
            _, total = self.pairs[index]
            if len(total) == 0:
                continue
            for source in self.spec.sources[index]:
                total = total + values[source] @ self.between(source, index).T
            if not self.spec.sources[index]:  # after an empty layer: repeat the bias for each row
                total = total + x @ self._zeros(self.spec.d, 1)
            sums[index] = total
            if not layer.relu:
                values[index] = total
            elif slope_rule is None:
                values[index] = np.maximum(total, 0.0)
            else:
                slopes[index] = slope_rule(layer, total)
                values[index] = total * slopes[index]
        return Activations(sums, values, slopes, values[len(self.pairs) - 1])

    def backward(self, by_outputs: Array, slopes: ByLayer) -> ByLayer:
        """Return the derivative by each layer's sums, given that by the outputs."""
        by_values, by_sums = {len(self.pairs) - 1: by_outputs}, {}
        for index in reversed(range(len(self.pairs))):
            if index not in by_values:  # nothing reads this layer
                continue
            by_sums[index] = by_values.pop(index)
            if self.spec.layers[index].relu:
                by_sums[index] = by_sums[index] * slopes[index]
            for source in self.spec.sources[index]:
                if source != INPUTS:
                    term = by_sums[index] @ self.between(source, index)
                    by_values[source] = by_values[source] + term if source in by_values else term
        return by_sums

    def gradient(self, values: ByLayer, by_sums: ByLayer) -> Weights:
        """Return the derivative by each weight, from what `forward` and `backward` gave."""
        result = self.like(self._zeros(self.spec.size))
        for index, by_sum in by_sums.items():
            weight, bias = result.pairs[index]
            for source, columns in self.spec.sources[index].items():
                weight[:, columns] = by_sum.T @ values[source]
            bias[:] = by_sum.sum(0)
        return result

    def input_gradient(self, by_sums: ByLayer) -> Array:
        """Return the derivative by each input, from what `backward` gave."""
        total = self._zeros(1, self.spec.d)
        for index, by_sum in by_sums.items():
            if self.spec.layers[index].reads_inputs:
                weight, _ = self.pairs[index]
                total = total + by_sum @ weight[:, : self.spec.d]
        return total

    def predict(self, x: SparseFeatures | Floats) -> Floats:
        """Return the outputs on any number of rows, as (rows, outputs)."""
        step = max(_CELLS_AT_ONCE // self.spec.neurons, _FEWEST_ROWS_AT_ONCE)
        if isinstance(x, SparseFeatures) and x.knot_cache is None:
            x = replace(x, knot_cache={})
        starts = range(0, max(len(x), 1), step)
        return np.concatenate([self.forward(x[start : start + step]).outputs for start in starts])

    def neuron_values(self, x: Floats) -> Floats:
        """Return the values of the inputs and of all neurons, side by side."""
        return np.hstack(list(self.forward(x).values.values()))

    def norm(self, base: float) -> float:
        """Return the path norm."""
        _, masses, _ = self._path_masses(base)
        return float(masses.outputs.sum())

    def thresholds(self, base: float) -> Weights:
        """Return ``∂P/∂|w|`` for each weight."""
        absolute, masses, gains = self._path_masses(base)
        return absolute.gradient(masses.values, gains)

    def input_masses(self, base: float) -> Floats:
        """Return the mass of the paths from each input."""
        absolute, _, gains = self._path_masses(base)
        return absolute.input_gradient(gains)[0]

    @property
    def relus(self) -> int:
        """Count the ReLUs that read something."""
        layers = zip(self.spec.layers, self.pairs, strict=True)
        return sum(int(weight.any(1).sum()) for layer, (weight, _) in layers if layer.relu)

    def _path_masses(self, base: float) -> tuple[Weights, Activations, ByLayer]:
        """Return the absolute weights, and the mass of the paths to and from each neuron.

        These are the two passes on a row of ones, with ``base`` as the slope of every ReLU.
        """
        absolute = self.like(abs(self.flat))
        masses = absolute.forward(self._zeros(1, self.spec.d) + 1, lambda *_: base)
        gains = absolute.backward(self._zeros(1, self.spec.outputs) + 1, masses.slopes)
        return absolute, masses, gains

    def _zeros(self, *shape: int) -> Array:
        """Return zeros of the weights' own library, type and device."""
        library = np if isinstance(self.flat, np.ndarray) else sys.modules["torch"]
        return library.zeros(shape, dtype=self.flat.dtype, device=self.flat.device)
