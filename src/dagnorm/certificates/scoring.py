"""Each row's loss: clipping to the ranges, and comparing outputs with labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.certificates.batches import Batch
from dagnorm.certificates.repeats import row_marks
from dagnorm.certificates.setting import LabelScale, Setting
from dagnorm.certificates.statistics import ROW
from dagnorm.errors import DagnormError


@dataclass(frozen=True)
class Box:
    """The range of the inputs. They are clipped to a declared one, and must lie in the default."""

    low: Floats
    high: Floats
    declared: bool

    def confine(self, batch: Batch) -> tuple[Batch, NDArray[np.bool_]]:
        """Return the batch inside the box, and which of its rows were outside."""
        X = batch.X
        if X.shape[1:] != self.low.shape:
            raise DagnormError(
                f"Rows of shape {X.shape[1:]} follow rows of shape {self.low.shape}. "
                "Give every row the same shape."
            )
        outside: Any = ((self.low > X) | (self.high < X)).reshape(len(X), -1).any(axis=1)
        if not outside.any():
            return batch, outside
        if not self.declared:
            raise DagnormError(
                f"Inputs run from {X.min():g} to {X.max():g} in one batch, outside the default "
                "[-1, 1] of a training-sample certificate. Pass x_range=(low, high), chosen "
                "without looking at these rows."
            )
        X = X.clip(self.low, self.high)
        given: Any = X.astype(batch.X.dtype) if batch.X.dtype.kind == "f" else X
        if isinstance(batch.given, torch.Tensor):
            given = torch.from_numpy(given).to(batch.given.device)
        return Batch(given, X, batch.y), outside


def score(batch: Batch, own: Floats, exact: Floats | None, setting: Setting) -> NDArray[Any]:
    """Return an array of `ROW`, from the model's ``own`` outputs and perhaps its ``exact`` ones.

    A bound on the training sample is about the exact function, from which a float32 model's
    rounding can stray either way. So each row takes the worse of its two losses.
    """
    outputs = [own] if exact is None else [own, exact]
    if others := {output.shape[1] for output in outputs} - {setting.outputs}:
        raise DagnormError(
            f"The model gave {setting.outputs} outputs a row, and then {min(others)}. "
            "It must give the same number for every row."
        )
    y, rows = batch.y, np.zeros(len(batch.y), ROW)
    rows["mark"], rows["binary"] = row_marks(batch.X, y), (y == 0) | (y == 1)
    if setting.task == "regression":
        scale = setting.y_range
        rows["clipped_label"] = _outside(y, scale)
        rows["label"] = label = _unit(y, scale)
        errors = [_prediction(output[:, 0], scale) - label for output in outputs]
        rows["loss"] = np.square(errors).max(axis=0)
    else:
        rows["label"] = classes = _class_indices(y, setting)
        margins = [_margins(output, classes) for output in outputs]
        right = np.min(margins, axis=0) > 0
        rows["loss"], rows["margin"] = ~right, np.where(right, margins[-1], 0)
    return rows


def _outside(y: Floats, scale: LabelScale) -> NDArray[np.bool_]:
    outside = (y < scale.low) | (y > scale.high)
    if outside.any() and not scale.declared:
        raise DagnormError(
            f"A label is {y[outside][0]}, outside the default [0, 1]. Pass y_range=(low, high), "
            "chosen without looking at these rows. A classifier needs one output for each class, "
            "or one logit and the labels 0 and 1."
        )
    return outside


def _unit(values: Floats, scale: LabelScale) -> Floats:
    return (values.clip(scale.low, scale.high) - scale.low) / scale.width


def _prediction(output: Floats, scale: LabelScale) -> Floats:
    return _unit(output, scale) if scale.offset is None else (output + scale.offset).clip(0, 1)


def _class_indices(y: Floats, setting: Setting) -> NDArray[np.intp]:
    unknown = (y < 0) | (y >= setting.classes) | (y != np.floor(y))
    if unknown.any():
        outputs = "one logit" if setting.outputs == 1 else f"{setting.outputs} outputs"
        raise DagnormError(
            f"A label is {y[unknown][0]:g}, but a classifier with {outputs} has the classes 0 to "
            f"{setting.classes - 1}. Number the classes from 0, in the order of the outputs, and "
            "give the model one score for each. Regression is certified for one output."
        )
    return y.astype(np.intp)


def _margins(outputs: Floats, classes: NDArray[np.intp]) -> Floats:
    """Return ``f_y − max of the others``, which is NaN for a tie between infinities."""
    if outputs.shape[1] == 1:
        return np.where(classes == 1, outputs[:, 0], -outputs[:, 0])
    own = np.arange(len(classes)), classes
    others = outputs.copy()
    others[own] = -np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        return outputs[own] - others.max(axis=1)
