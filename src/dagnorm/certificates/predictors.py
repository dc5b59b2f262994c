"""Running any model on a batch: a function, or a fitted estimator."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.certificates.batches import Batch, as_numbers_or_text, is_text, rows_of
from dagnorm.errors import DagnormError, first_line, holding_notices


def digest(arrays: Iterable[NDArray[Any]]) -> str:
    """Return a checksum, by which shards tell that they were given the same numbers."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{checksum:08x}"


class Predictor:
    """A function of a batch as the user holds it, or an estimator's ``predict``.

    Attributes:
        owner: The object whose method the function is, or else the function.
        class_names: The owner's ``classes_``, if it has any.
        noise: The share of its size by which rounding may move an output.
        gives_scores: Whether floats that it returns are known not to be classes.
        rows_are_separate: Whether a row's output is known to depend on that row alone.
    """

    noise, gives_scores, rows_are_separate = 0.01, False, False

    def __init__(self, model: Any) -> None:
        self._model: Any = model if callable(model) else getattr(model, "predict", None)
        if not callable(self._model):
            raise DagnormError(
                f"A {type(model).__name__} cannot be called on a batch. Pass an nn.Module, a "
                "Graph, a Network, a fitted estimator, or a function from rows to outputs."
            )
        self.owner = getattr(self._model, "__self__", self._model)
        classes = getattr(self.owner, "classes_", None)
        listed = isinstance(classes, list | tuple | np.ndarray) and np.ndim(classes) == 1
        self.class_names = tuple(np.asarray(classes).tolist()) if listed else ()

    @property
    def weights(self) -> str:
        """A digest of the weights. Those of a function or an estimator cannot be seen."""
        return ""

    def __call__(self, batch: Batch) -> NDArray[Any]:
        return checked_outputs(self._run, batch)

    def _run(self, batch: Batch) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return self._model(batch.given)
        from dagnorm.network.constants import without_autocast

        with torch.no_grad(), without_autocast():
            return self._model(batch.given)

    def exact_outputs(self, batch: Batch) -> NDArray[Any] | None:
        """Run the function whose norm was taken, in float64 and without a final softmax."""
        return None

    def try_out(self, batch: Batch) -> NDArray[Any]:
        """Run a first batch, and refuse a model whose rows depend on chance or on each other."""
        with holding_notices():  # These rows are run again, with their notices.
            together = self(batch)
            if self.rows_are_separate or len(together) <= 2:
                return together
            apart = self(Batch(rows_of(batch.given, slice(-2, None)), batch.y[-2:]))
        if together.dtype.kind == apart.dtype.kind == "f" and apart.shape == together[-2:].shape:
            size = np.abs(together[np.isfinite(together)]).max(initial=1e-4)
            same = np.allclose(apart, together[-2:], rtol=0, atol=self.noise * size)
        else:
            same = np.array_equal(apart, together[-2:])
        if not same:
            raise DagnormError(
                "The model's output for a row changes with the batch around it, so the losses "
                "are not independent. Look for scaling by the batch's own statistics, "
                "F.dropout without training=self.training, or a module left in train mode "
                "inside a function."
            )
        return together

    def predicts_labels(self, outputs: NDArray[Any], labels: NDArray[Any]) -> bool:
        """Tell from a classifier's first batch whether it gives classes, and not a logit."""
        if outputs.shape[1] > 1:
            return False
        if is_text(outputs):
            return True
        if self.class_names and hasattr(self.owner, "predict"):
            return bool(self._model == self.owner.predict)
        if self.gives_scores and outputs.dtype.kind == "f":
            return False
        # Whole numbers are a logit only if they use its sign, as ±1 does for the labels 0 and 1.
        signed = outputs.min() < 0 and (is_text(labels) or labels.min() >= 0)
        return bool(np.isfinite(outputs).all() and (outputs % 1 == 0).all() and not signed)


def checked_outputs(run: Callable[[Batch], Any], batch: Batch) -> NDArray[Any]:
    """Return the model's numbers or text, of shape (rows, outputs), or say what is wrong."""
    try:
        result = run(batch)
    except (DagnormError, MemoryError, Warning):
        raise
    except Exception as error:  # Each library has errors of its own.
        raise DagnormError(
            f"The model fails on a batch of shape {batch.shape} ({first_line(error)}). "
            "Pass rows of the shape and type that it takes."
        ) from error
    result = getattr(result, "logits", result)
    if isinstance(result, tuple | dict):
        raise DagnormError(
            f"The model returns a {type(result).__name__}. Wrap it so that it returns only its "
            "prediction, or pass capture(model, example, output=...)."
        )
    rows, values = len(batch.y), as_numbers_or_text(result, "The model's output")
    by_row = values.shape[:1] == (rows,) or rows == 1  # squeeze() drops a batch axis of 1
    axes = sum(size > 1 for size in values.shape[rows > 1 :])
    if not by_row or axes > 1 or values.size == 0:
        raise DagnormError(
            f"The model gives an output of shape {values.shape} for {rows} rows. "
            "It must give one number, or one for each class, for each row."
        )
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise DagnormError(
            "The model's output is NaN for some rows, so it has no loss there. Check for gaps in "
            "these rows, its weights, and whether its number type overflows."
        )
    return values.reshape(rows, -1)
