"""Running and measuring a module, a `Network` or a `Graph`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dagnorm.certificates.batches import Batch
from dagnorm.certificates.predictors import Predictor, checked_outputs, digest
from dagnorm.certificates.scoring import Box
from dagnorm.certificates.setting import Norms
from dagnorm.errors import UnsupportedModelError
from dagnorm.frontends.torch.state import own_tensors, storage_id, undisturbed
from dagnorm.graph import Graph
from dagnorm.measure import summary, weighted_path_norm
from dagnorm.measure.subject import as_network
from dagnorm.network import Network
from dagnorm.network.constants import without_autocast
from dagnorm.network.core import current_dag
from dagnorm.network.dag import IntegerInput, refuse_opened

_REMEDY = "Certify it on rows that it has not seen, with sample='holdout'."


class NetworkPredictor(Predictor):
    """A network as its user runs it: in eval mode, on its device, and in its own number type."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._module = self.owner if isinstance(self.owner, nn.Module) else None
        self._exact: Network | None = None
        layers = [] if self._module is None else list(self._module.modules())
        self._tensors = [tensor for layer in layers for _, tensor in own_tensors(layer)]
        self._indexed = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
        if isinstance(model, Network):
            whole = current_dag(model).whole
            self._tensors = [c.function() for c in whole.program if c.name]
            self._indexed = any(isinstance(x.op, IntegerInput) for x in whole.inputs)
        floating = next((t for t in self._tensors if t.is_floating_point()), None)
        self._device = None if floating is None else floating.device
        self._dtype = None if floating is None else floating.dtype
        self.noise = max(self.noise, math.sqrt(torch.finfo(self._dtype or torch.float32).eps))
        self.gives_scores = model is self.owner
        self.rows_are_separate = isinstance(model, Graph | Network)

    @property
    def weights(self) -> str:
        if isinstance(graph := self._model, Graph):
            return digest([graph.source, graph.target, graph.weight, graph.kind])
        # Copies, because numpy() would stop the model's own storage from ever being resized.
        dense = (
            t.detach().to("cpu", copy=True) for t in self._tensors if storage_id(t) is not None
        )
        return digest(tensor.reshape(-1).view(torch.uint8).numpy() for tensor in dense)

    def _run(self, batch: Batch) -> Any:
        if isinstance(self._model, Graph):
            return self._model(_columns(batch.X))
        dtype = self._dtype
        if batch.X.dtype.kind != "f":
            dtype = torch.int64 if self._indexed else dtype or torch.float32
        X = _tensor(batch.X, self._device, dtype)
        if self._module is None:
            return _plainly(self._model, X)
        # Entered for each batch, so that loading the rows keeps its own speed and random state.
        with undisturbed(self._module):
            return _plainly(self._model, X)

    def exact_outputs(self, batch: Batch) -> NDArray[Any] | None:
        if self._exact is None:
            return None
        return checked_outputs(
            lambda rows: _plainly(self._exact, _tensor(rows.X, None, torch.float64)), batch
        )

    def measure(self, batch: Batch, box: Box, base: float, unit: float) -> Norms:
        """Take the norms over the box of inputs, in units of ``unit`` of the output."""
        network = self._model
        try:
            if not isinstance(network, Graph | Network):
                network = as_network(network, _columns(batch.X).shape[1:])
            if isinstance(network, Network):
                refuse_opened(current_dag(network), "A training-sample certificate")
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{error}\nThe model has no path norm. {_REMEDY}") from None
        self._exact = network if isinstance(network, Network) else None
        if self._exact and "softmax" in (self._exact.final_activation or ""):
            self._exact = self._exact.logits
        facts = summary(network)
        x_range = (np.atleast_1d(box.low), np.atleast_1d(box.high)) if box.declared else None
        norms = {
            at: weighted_path_norm(network, base=at, x_range=x_range) / unit for at in {base, 3, 1}
        }
        d = max(facts.inputs + facts.uses_constant, 1)
        return Norms.rounded_up(d, facts.depth, base, norms[base], norms[3], norms[1])


def with_norm(model: Any) -> NetworkPredictor:
    """Return a predictor for the training sample, or refuse a model that can have no path norm."""
    if not isinstance(model, nn.Module | Graph | Network):
        own = " Its own is in certificate_." * hasattr(model, "certificate_")
        raise UnsupportedModelError(
            "A training-sample certificate needs the path norm of an nn.Module, a Graph or a "
            f"Network, and this is a {type(model).__name__}.{own} {_REMEDY}"
        )
    return NetworkPredictor(model)


def _plainly(model: Any, X: Tensor) -> Any:
    with torch.no_grad(), without_autocast():
        return model(X)


def _columns(X: NDArray[Any]) -> NDArray[Any]:
    return X[:, None] if X.ndim == 1 else X


def _tensor(X: NDArray[Any], device: torch.device | None, dtype: torch.dtype | None) -> Tensor:
    # A copy, because a model may write to its input.
    return torch.from_numpy(np.array(_columns(X), order="C")).to(device=device, dtype=dtype)
