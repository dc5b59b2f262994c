"""Running and measuring each kind of model: a module, a `Network`, a `Graph` or a callable."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dagnorm.arrays import Floats
from dagnorm.certificates.batches import Batch, as_numbers
from dagnorm.certificates.scoring import Box
from dagnorm.certificates.setting import Norms
from dagnorm.errors import DagnormError, UnsupportedModelError, first_line
from dagnorm.frontends.torch.state import own_tensors, storage_id, undisturbed
from dagnorm.graph import Graph
from dagnorm.magnitude import Magnitude
from dagnorm.measure import summary, weighted_path_norm
from dagnorm.measure.subject import as_network
from dagnorm.network import Network
from dagnorm.network.constants import without_autocast
from dagnorm.network.core import current_dag

_NORM_BITS = 36


def digest(arrays: Iterable[NDArray[Any]]) -> str:
    """Return a checksum, by which shards tell that they were given the same numbers."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{checksum:08x}"


class Predictor:
    """A model as its user runs it: in eval mode, on its device, and in its own number type."""

    def __init__(self, model: Any) -> None:
        if not callable(model):
            raise DagnormError(
                f"A {type(model).__name__} cannot be called on a batch. Pass an nn.Module, a "
                "Graph, a Network, or a function from rows to outputs such as estimator.predict."
            )
        owner = getattr(model, "__self__", model)  # a method of a module runs like the module
        self._model, self._module = model, owner if isinstance(owner, nn.Module) else None
        layers = [] if self._module is None else list(self._module.modules())
        self._tensors = [tensor for layer in layers for _, tensor in own_tensors(layer)]
        if isinstance(model, Network):
            self._tensors = [c.function() for c in current_dag(model).program if c.name]
        floating = next((t for t in self._tensors if t.is_floating_point()), None)
        self._device = None if floating is None else floating.device
        self._dtype = None if floating is None else floating.dtype
        self._indexed = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)

    @property
    def weights(self) -> str:
        """A digest of the weights. Those of a plain function cannot be seen."""
        if isinstance(graph := self._model, Graph):
            return digest([graph.source, graph.target, graph.weight, graph.kind])
        # Copies, because numpy() would stop the model's own storage from ever being resized.
        dense = (
            t.detach().to("cpu", copy=True) for t in self._tensors if storage_id(t) is not None
        )
        return digest(tensor.reshape(-1).view(torch.uint8).numpy() for tensor in dense)

    def __call__(self, batch: Batch) -> Floats:
        return _outputs(self._run, batch)

    def _run(self, batch: Batch) -> Any:
        if isinstance(self._model, Graph):
            return self._model(_columns(batch.X))
        if self._module is None and not isinstance(self._model, Network):
            return self._model(batch.given)
        dtype = self._dtype
        if batch.X.dtype.kind != "f":
            dtype = torch.int64 if self._indexed else dtype or torch.float32
        X = _tensor(batch.X, self._device, dtype)
        if self._module is None:
            return self._model(X)
        # Entered for each batch, so that loading the rows keeps its own speed and random state.
        with undisturbed(self._module):
            return self._model(X)

    def try_out(self, batch: Batch) -> Floats:
        """Run a first batch, and refuse a model whose rows depend on chance or on each other."""
        together = self(batch)
        if not isinstance(self._model, Graph | Network) and len(together) > 2:
            given = getattr(batch.given, "iloc", batch.given)[-2:]
            apart = self(Batch(given, batch.X[-2:], batch.y[-2:]))
            noise = max(math.sqrt(torch.finfo(self._dtype or torch.float32).eps), 0.01)
            size = np.abs(together[np.isfinite(together)]).max(initial=1e-4)
            if apart.shape != together[-2:].shape or not np.allclose(
                apart, together[-2:], rtol=0, atol=noise * size
            ):
                raise DagnormError(
                    "The model's output for a row changes with the batch around it, so the losses "
                    "are not independent. Look for scaling by the batch's own statistics, "
                    "F.dropout without training=self.training, or a module left in train mode "
                    "inside a function."
                )
        return together

    def network(self, batch: Batch) -> Graph | Network:
        """Return the model as something with a path norm."""
        remedy = "Certify it on rows that it has not seen, with sample='holdout'."
        if isinstance(self._model, Graph | Network):
            return self._model
        if not isinstance(self._model, nn.Module):
            raise UnsupportedModelError(
                "A training-sample certificate needs the path norm of an nn.Module, a Graph or a "
                f"Network, and this is a {type(self._model).__name__}. {remedy}"
            )
        try:
            return as_network(self._model, _columns(batch.X).shape[1:])
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{error}\nThe model has no path norm. {remedy}") from None


def exact_outputs(network: Network, batch: Batch) -> Floats:
    """Run the function whose norm was taken, in float64 and without a final softmax."""
    return _outputs(lambda rows: network(_tensor(rows.X, None, torch.float64)), batch)


def measure(network: Graph | Network, box: Box, base: float, unit: float) -> Norms:
    """Take the norms over the box of inputs, in units of ``unit`` of the output."""
    facts = summary(network)
    x_range = (np.atleast_1d(box.low), np.atleast_1d(box.high)) if box.declared else None
    norms = {
        at: _rounded_up(weighted_path_norm(network, base=at, x_range=x_range) / unit)
        for at in {base, 3, 1}
    }
    d = max(facts.inputs + facts.uses_constant, 1)
    return Norms(int(d), int(facts.depth), base, norms[base], norms[3], norms[1])


def _rounded_up(norm: Magnitude) -> Magnitude:
    """Cover the sweep's rounding. On this coarser grid, shards nearly always agree too."""
    steps = math.ceil(math.ldexp(norm.mantissa, _NORM_BITS) + 0.5) if norm else 0
    return Magnitude(steps, norm.exponent - _NORM_BITS)


def _columns(X: NDArray[Any]) -> NDArray[Any]:
    return X[:, None] if X.ndim == 1 else X


def _tensor(X: NDArray[Any], device: torch.device | None, dtype: torch.dtype | None) -> Tensor:
    # A copy, because a model may write to its input.
    return torch.from_numpy(np.array(_columns(X), order="C")).to(device=device, dtype=dtype)


def _outputs(run: Callable[[Batch], Any], batch: Batch) -> Floats:
    """Return the model's result as float64 of shape (rows, outputs), or say what is wrong."""
    try:
        with torch.no_grad(), without_autocast():
            result = run(batch)
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
        raise DagnormError(
            f"The model fails on a batch of shape {batch.X.shape} ({first_line(error)}). "
            "Pass rows of the shape and type that it takes."
        ) from error
    result = getattr(result, "logits", result)
    if isinstance(result, tuple | dict):
        raise DagnormError(
            f"The model returns a {type(result).__name__}. Wrap it so that it returns only its "
            "prediction, or pass capture(model, example, output=...)."
        )
    rows, values = len(batch.y), as_numbers(result, "The model's output")
    by_row = values.shape[:1] == (rows,) or rows == 1  # squeeze() drops a batch axis of 1
    axes = sum(size > 1 for size in values.shape[rows > 1 :])
    if not by_row or axes > 1 or values.size == 0:
        raise DagnormError(
            f"The model gives an output of shape {values.shape} for {rows} rows. "
            "It must give one number, or one for each class, for each row."
        )
    if np.isnan(values).any():
        raise DagnormError(
            "The model's output is NaN for some rows, so it has no loss there. Check its "
            "weights, and whether its number type overflows on these inputs."
        )
    return values.reshape(rows, -1).astype(np.float64)
