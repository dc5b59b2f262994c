"""Running and measuring a module, a `Network` or a `Graph`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError, UnsupportedModelError, holding_notices
from dagnorm.certificates.batches import Batch, InputRange, group_by_size
from dagnorm.certificates.eligibility import RowFacts
from dagnorm.certificates.predictors import Predictor, read_outputs
from dagnorm.certificates.scoring import Outputs
from dagnorm.certificates.setting import Norms
from dagnorm.frontends.torch.state import own_tensors, storage_id, undisturbed
from dagnorm.graph import Graph
from dagnorm.measure.norms import summary, weighted_path_norm
from dagnorm.measure.subject import as_network
from dagnorm.network import Network
from dagnorm.network.constants import without_autocast
from dagnorm.network.core import current_dag
from dagnorm.network.dag import IntegerInput, refuse_opened

_REMEDY = "Certify it on rows that it has not seen, with sample='holdout'."
# The output that stands for a logit of 0, by the network's final activation.
_THRESHOLDS: dict[str | None, float] = {"sigmoid": 0.5, "log_sigmoid": math.log(0.5)}
_GROUP_SCALARS, _GROUP_BATCHES = 2**21, 128  # the most that is run in one switch to eval mode
_EXAMPLE_ROWS = 64
_MAGNIFICATION = 1000.0  # of the example rows, to see whether the outputs stay in [0, 1]
_EXACT_ROWS = 3000  # More float64 activations than this outgrow the processor's cache.


class NetworkPredictor(Predictor):
    """A network as its user runs it: in eval mode, on its device, and in its own number type."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._module = self.owner if isinstance(self.owner, nn.Module) else None
        self._exact: Network | None = None
        self._logit_shift = 0.0  # It moves the logits' threshold to that of the model's outputs.
        layers = [] if self._module is None else list(self._module.modules())
        self._tensors = [tensor for layer in layers for _, tensor in own_tensors(layer)]
        self._takes_integers = any(
            isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers
        )
        if isinstance(model, Network):
            whole = current_dag(model).whole
            self._tensors = [c.function() for c in whole.program if c.name]
            self._takes_integers = any(isinstance(x.op, IntegerInput) for x in whole.inputs)
        floating = next((t for t in self._tensors if t.is_floating_point()), None)
        self._device = None if floating is None else floating.device
        self._dtype = None if floating is None else floating.dtype
        self.noise = max(self.noise, math.sqrt(torch.finfo(self._dtype or torch.float32).eps))
        self.gives_scores = model is self.owner
        self.rows_are_separate = isinstance(model, Graph | Network)

    def weights(self) -> Iterable[NDArray[Any]]:
        if isinstance(graph := self._model, Graph):
            return graph.source, graph.target, graph.weight, graph.kind
        # Copies, because numpy() would stop the model's own storage from ever being resized.
        dense = (
            t.detach().to("cpu", copy=True) for t in self._tensors if storage_id(t) is not None
        )
        return (tensor.reshape(-1).view(torch.uint8).numpy() for tensor in dense)

    def outputs(self, batches: Iterable[Batch]) -> Iterator[Outputs]:
        """Run several batches for each switch to eval mode, which takes milliseconds.

        The rows are loaded outside it, so that a loader keeps its own speed and random state.
        """

        def size(batch: Batch) -> float:
            return max(batch.X.size / _GROUP_SCALARS, 1 / _GROUP_BATCHES)

        for group in group_by_size((batch.copy() for batch in batches), size):
            self._example = group[0].X[:_EXAMPLE_ROWS]
            with self._in_eval_mode():
                results = [self._evaluate(batch) for batch in group]
            for batch, result in zip(group, results, strict=True):
                exact = None if self._exact is None else read_outputs(self._run_exactly, batch)
                yield replace(result, exact=exact)

    def threshold(self, outputs: NDArray[Any]) -> float:
        """Small logits look like probabilities, so see what the network does with large inputs."""
        rows, threshold = self._example, super().threshold(outputs)
        with suppress(DagnormError), holding_notices():
            if threshold and not self._takes_integers:
                far = np.concatenate([_MAGNIFICATION * rows, -_MAGNIFICATION * rows])
                with self._in_eval_mode():
                    return super().threshold(read_outputs(self._run, Batch(far, far)))
            if outputs.max() <= 0:
                return _THRESHOLDS.get(getattr(self._network(rows), "final_activation", None), 0.0)
        return threshold

    def measure(
        self, batch: Batch, box: InputRange, base: float, unit: float, *, classes: bool
    ) -> Norms:
        """Take the norms over the box of inputs, in units of ``unit`` of the output.

        A classifier's margins and norms are those of its logits.
        """
        try:
            network = self._network(batch.X)
            if isinstance(network, Network):
                refuse_opened(current_dag(network), "A training-sample certificate")
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{error}\nThe model has no path norm. {_REMEDY}") from None
        if isinstance(network, Network):
            if classes or network.final_activation in ("softmax", "log_softmax"):
                self._logit_shift = _THRESHOLDS.get(network.final_activation, 0.0)
                network = network.logits
            self._exact = network
            if torch.finfo(current_dag(network).dtype or torch.float32).bits < 32:
                self._facts |= RowFacts(half_precision=True)
        facts = summary(network)
        x_range = (np.atleast_1d(box.low), np.atleast_1d(box.high)) if box.declared else None
        norms = {
            at: weighted_path_norm(network, base=at, x_range=x_range) / unit for at in {base, 3, 1}
        }
        d = max(facts.inputs + facts.uses_constant, 1)
        return Norms.from_sweeps(d, facts.depth, base, norms[base], norms[3], norms[1])

    def _network(self, rows: NDArray[Any]) -> Graph | Network:
        if isinstance(self._model, Graph | Network):
            return self._model
        return as_network(self._model, _as_matrix(rows).shape[1:])

    def _in_eval_mode(self) -> AbstractContextManager[None]:
        return nullcontext() if self._module is None else undisturbed(self._module)

    def _run(self, batch: Batch) -> Any:
        if isinstance(self._model, Graph):
            return self._model(_as_matrix(batch.X))
        dtype = self._dtype
        if batch.X.dtype.kind != "f":
            dtype = torch.int64 if self._takes_integers else dtype or torch.float32
        return _forward(self._model, batch.X, self._device, dtype)

    def _run_exactly(self, batch: Batch) -> Any:
        parts = np.array_split(batch.X, len(batch.X) // _EXACT_ROWS + 1)
        outputs = torch.cat([_forward(self._exact, rows, None, torch.float64) for rows in parts])
        return outputs + self._logit_shift


def training_predictor(model: Any) -> NetworkPredictor:
    """Return a predictor for the training sample, or refuse a model that can have no path norm."""
    if not isinstance(model, nn.Module | Graph | Network):
        own = " Its own is in certificate_." if hasattr(model, "certificate_") else ""
        raise UnsupportedModelError(
            "A training-sample certificate needs the path norm of an nn.Module, a Graph or a "
            f"Network, and this is a {type(model).__name__}.{own} {_REMEDY}"
        )
    return NetworkPredictor(model)


def _forward(
    model: Any, X: NDArray[Any], device: torch.device | None, dtype: torch.dtype | None
) -> Tensor:
    # A copy, because a model may write to its input.
    rows = torch.from_numpy(np.array(_as_matrix(X), order="C")).to(device=device, dtype=dtype)
    with torch.no_grad(), without_autocast():
        return model(rows)


def _as_matrix(X: NDArray[Any]) -> NDArray[Any]:
    return X[:, None] if X.ndim == 1 else X
