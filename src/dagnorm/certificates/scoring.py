"""Each row's loss: clipping to the ranges, and comparing outputs with labels."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.certificates.batches import Batch, as_numbers, is_tensor, is_text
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
        inside = X.clip(self.low, self.high)
        given: Any = inside.astype(X.dtype) if X.dtype.kind == "f" else inside
        if is_tensor(batch.given):
            import torch

            given = torch.from_numpy(given).to(batch.given.device)
        elif hasattr(batch.given, "iloc") and X.ndim == 2:
            given = type(batch.given)(given, batch.given.index, batch.given.columns)
        confined = replace(batch, given=given)
        vars(confined)["X"] = inside  # In float32, a value at the box's edge could round past it.
        return confined, outside


def score(
    y: NDArray[Any], own: NDArray[Any], exact: NDArray[Any] | None, setting: Setting
) -> NDArray[Any]:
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
    rows = np.zeros(len(y), ROW)
    if setting.predicts_labels:
        _score_labels(rows, y, own[:, 0], setting)
        return rows
    numbers = [as_numbers(output, "The model's output").astype(np.float64) for output in outputs]
    if setting.task == "regression":
        _score_values(rows, _as_values(y), [output[:, 0] for output in numbers], setting.y_range)
    else:
        rows["label"] = classes = _class_indices(y, setting)
        margins = [_margins(output, classes) for output in numbers]
        right = (np.min(margins, axis=0) > 0) & (classes >= 0)
        rows["error"], rows["margin"] = ~right, np.where(right, margins[-1], 0)
        rows["unseen_class"] = classes < 0
    return rows


def _as_values(y: NDArray[Any]) -> Floats:
    """Read numbers that are held as text, as in a column of objects."""
    values = as_numbers(y.astype(object), "y") if is_text(y) else y
    if not np.isfinite(values).all():
        raise DagnormError("y holds text that stands for NaN or infinity. Leave out such rows.")
    return values


def _score_values(rows: NDArray[Any], y: Floats, outputs: list[Floats], scale: LabelScale) -> None:
    rows["binary"], rows["raw_label"] = (y == 0) | (y == 1), y
    with np.errstate(over="ignore"):
        own = outputs[0]
        own = own if scale.offset is None else scale.low + (own + scale.offset) * scale.width
        rows["raw_error"] = np.abs(own - y)
    if scale.bounded:
        rows["clipped_label"] = _outside(y, scale)
        rows["label"] = label = _unit(y, scale)
        rows["error"] = np.abs([_prediction(output, scale) - label for output in outputs]).max(0)


def _outside(y: Floats, scale: LabelScale) -> NDArray[np.bool_]:
    outside = (y < scale.low) | (y > scale.high)
    if outside.any() and not scale.declared:
        raise DagnormError(
            f"A label is {y[outside][0]}, outside the default [0, 1]. Pass y_range=(low, high), "
            "chosen without looking at these rows, or y_range=(-math.inf, math.inf) to certify "
            "only the error quantile. For classes, pass task='classification'."
        )
    return outside


def _unit(values: Floats, scale: LabelScale) -> Floats:
    return (values.clip(scale.low, scale.high) - scale.low) / scale.width


def _prediction(output: Floats, scale: LabelScale) -> Floats:
    return _unit(output, scale) if scale.offset is None else (output + scale.offset).clip(0, 1)


def _score_labels(
    rows: NDArray[Any], y: NDArray[Any], predicted: NDArray[Any], setting: Setting
) -> None:
    _check_same_kind(y, predicted)
    if not is_text(y) and not setting.class_names:
        for name, values in ("A label", y), ("A prediction", predicted):
            if (fractional := values != np.floor(values.astype(np.float64))).any():
                raise DagnormError(
                    f"{name} is {values[fractional][0]:g}, where classes were expected: whole "
                    "numbers or text. For scores, return one column for each class."
                )
    rows["label"], rows["error"] = label_numbers(y), predicted != y
    rows["unseen_class"] = ~np.isin(y, setting.class_names) if setting.class_names else False


def _check_same_kind(y: NDArray[Any], classes: NDArray[Any]) -> None:
    if is_text(y) != is_text(classes):
        raise DagnormError(
            f"The model has classes like {classes[0].item()!r} and the labels are like "
            f"{y[0].item()!r}, so none would match. Give the labels in the model's own form."
        )


def label_numbers(y: NDArray[Any]) -> Floats:
    """Return a number for each label. Two texts that collided could only lower the baseline."""
    if not is_text(y):
        return y
    names, which = np.unique(y, return_inverse=True)
    return np.array([zlib.crc32(ascii(name).encode()) for name in names.tolist()], float)[which]


def _class_indices(y: NDArray[Any], setting: Setting) -> NDArray[np.intp]:
    """Return the position of each label's score, or −1 for a name that the model lacks."""
    if setting.class_names:
        _check_same_kind(y, np.array(setting.class_names))
        positions = {name: position for position, name in enumerate(setting.class_names)}
        return np.array([positions.get(label, -1) for label in y.tolist()])
    known = np.zeros(len(y), bool) if is_text(y) else np.isin(y, np.arange(setting.classes))
    if not known.all():
        outputs = "one logit" if setting.outputs == 1 else f"{setting.outputs} outputs"
        label = repr(y[0].item()) if is_text(y) else f"{y[~known][0]:g}"
        raise DagnormError(
            f"A label is {label}, but a classifier with {outputs} has the classes 0 to "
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
