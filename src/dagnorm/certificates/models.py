"""Running and measuring each kind of model: a module, a `Network`, a `Graph` or a callable."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dagnorm.certificates.batches import Batch, as_numbers
from dagnorm.certificates.scoring import Box, Floats
from dagnorm.certificates.setting import Norms
from dagnorm.errors import DagnormError, UnsupportedModelError, first_line
from dagnorm.frontends import capture
from dagnorm.frontends.state import undisturbed
from dagnorm.graph import Graph
from dagnorm.magnitude import Magnitude
from dagnorm.measure import summary, weighted_path_norm
from dagnorm.network import Network

_NORM_BITS = 36


def digest(arrays: Iterable[NDArray[Any]]) -> str:
    """Return a checksum, by which shards tell that they were given the same numbers."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{checksum:08x}"


@dataclass(frozen=True)
class Subject:
    """A model. ``module`` holds its weights, if it has any in PyTorch."""

    model: Any
    module: nn.Module | None

    @property
    def weights(self) -> str:
        if isinstance(self.model, Graph):
            graph = self.model
            return digest([graph.source, graph.target, graph.weight, graph.kind])
        dense = (t for t in self._tensors() if t.layout == torch.strided and not t.is_quantized)
        return digest(
            t.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() for t in dense
        )

    def _tensors(self) -> Iterable[Tensor]:
        return () if self.module is None else chain(self.module.parameters(), self.module.buffers())

    def own_evaluation(self) -> Callable[[Batch], Floats]:
        """Return the model as its user runs it: on its device, and in its own type."""
        if isinstance(self.model, Graph):
            return _checked(lambda batch: self.model(_columns(batch.X)))
        if self.module is None:
            return _checked(lambda batch: self.model(batch.given))
        device, dtype = self._placement()
        lookups = (nn.Embedding, nn.EmbeddingBag)
        indexed = any(isinstance(layer, lookups) for layer in self.module.modules())

        def run(batch: Batch) -> Any:
            whole = batch.X.dtype.kind != "f"
            wanted = torch.int64 if whole and indexed else dtype
            return self.model(
                _tensor(batch.X, device, wanted or (torch.float32 if whole else None))
            )

        return _checked(run)

    def _placement(self) -> tuple[torch.device | None, torch.dtype | None]:
        floating = next((t for t in self._tensors() if t.is_floating_point()), None)
        return (None, None) if floating is None else (floating.device, floating.dtype)

    def measured(self, batch: Batch) -> Graph | Network:
        """Return the model as something with a path norm."""
        if isinstance(self.model, Graph | Network):
            return self.model
        remedy = "Certify it on rows that it has not seen, with sample='holdout'."
        if not isinstance(self.model, nn.Module):
            raise UnsupportedModelError(
                "A training-sample certificate needs the path norm of an nn.Module, a Graph or a "
                f"Network, and this is a {type(self.model).__name__}. {remedy}"
            )
        try:
            return capture(self.model, _columns(batch.X).shape[1:])
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{error}\nWith no path norm: {remedy}") from None

    def evaluations(self, network: Graph | Network | None) -> list[Callable[[Batch], Floats]]:
        """Return the ways in which to run the model.

        A bound on the training sample is about the exact function, from which a float32 model's
        own rounding can stray in either direction. So that is also run in float64.
        """
        device, dtype = self._placement()
        if not isinstance(network, Network) or dtype == torch.float64:
            return [self.own_evaluation()]
        exact = _checked(lambda batch: network(_tensor(batch.X, device, torch.float64)))
        return [self.own_evaluation(), exact]


@contextmanager
def opened(model: Any) -> Iterator[Subject]:
    """Yield the model in eval mode, and leave it as it was."""
    if not callable(model):
        raise DagnormError(
            f"A {type(model).__name__} cannot be called on a batch. Pass an nn.Module, a Graph, a "
            "Network, or a function from rows to outputs such as estimator.predict."
        )
    owner = model.model if isinstance(model, Network) else getattr(model, "__self__", model)
    module = owner if isinstance(owner, nn.Module) else None
    for name, layer in module.named_modules() if module is not None else ():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
            raise DagnormError(
                f"The batch norm {name!r} keeps no running statistics, so a row's output depends "
                "on the other rows of its batch. Give it track_running_stats=True."
            )
    with undisturbed(nn.Module() if module is None else module):
        yield Subject(model, module)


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
    """Cover the sweep's rounding. On this coarser grid, different machines also agree."""
    steps = math.ceil(math.ldexp(norm.mantissa, _NORM_BITS) + 0.5) if norm else 0
    return Magnitude(steps, norm.exponent - _NORM_BITS)


def _columns(X: NDArray[Any]) -> NDArray[Any]:
    return X[:, None] if X.ndim == 1 else X


def _tensor(X: NDArray[Any], device: torch.device | None, dtype: torch.dtype | None) -> Tensor:
    # A copy, because a model may write to its input.
    return torch.from_numpy(np.array(_columns(X), order="C")).to(device=device, dtype=dtype)


def _checked(run: Callable[[Batch], Any]) -> Callable[[Batch], Floats]:
    """Make ``run`` return a float64 array of shape (rows, outputs), or say what is wrong."""

    def outputs(batch: Batch) -> Floats:
        try:
            result = run(batch)
        except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
            raise DagnormError(
                f"The model fails on a batch of shape {batch.X.shape} ({first_line(error)}). "
                "Pass rows of the shape and type that it takes."
            ) from error
        rows = len(batch.y)
        values = as_numbers(getattr(result, "logits", result), "The model's output")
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

    return outputs
