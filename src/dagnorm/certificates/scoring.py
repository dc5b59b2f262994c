"""From a model's outputs and the labels to the sums that a certificate needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError
from dagnorm.certificates.batches import as_numbers, group_by_size, is_text
from dagnorm.certificates.setting import LabelScale, Setting
from dagnorm.certificates.statistics import Sums
from dagnorm.certificates.tallies import Bets, Histogram, Margins, Moments, exact_sum

CHUNK_ROWS = 2**15
"""Rows are scored about this many at a time, whatever the size of the batches."""

_CHUNK_OUTPUTS = 2**21  # A model with many outputs gets fewer rows in a chunk.
_MOST_ROWS = 2 * CHUNK_ROWS  # the most that the tallies take at once
_BINS, _LABEL_BINS = 1536, 384  # of the histograms of errors and scores, and of labels


@dataclass(frozen=True)
class Outputs:
    """The labels of some rows, and what the model gives for them, each of shape (rows, outputs).

    Attributes:
        own: The outputs of the model as its user runs it.
        exact: On the training sample, those of the function whose norm was taken, in float64.
        scores: For a model that names one of two classes, a number that rises with the second.
    """

    y: NDArray[Any]
    own: NDArray[Any]
    exact: NDArray[Any] | None = None
    scores: NDArray[Any] | None = None

    def take(self, rows: slice | NDArray[np.intp]) -> Outputs:
        exact = None if self.exact is None else self.exact[rows]
        scores = None if self.scores is None else self.scores[rows]
        return Outputs(self.y[rows], self.own[rows], exact, scores)


def in_chunks(batches: Iterable[Outputs]) -> Iterator[Outputs]:
    """Join small batches and split large ones, so that the cost of a row does not vary."""

    def size(batch: Outputs) -> float:
        return max(len(batch.y) / CHUNK_ROWS, batch.own.size / _CHUNK_OUTPUTS)

    for group in group_by_size(batches, size):
        _check_widths({batch.own.shape[1] for batch in group})
        y = np.concatenate([batch.y for batch in group])
        own = np.concatenate([batch.own for batch in group])
        exact = _join([batch.exact for batch in group])
        scores = _join([batch.scores for batch in group])
        for start in range(0, len(y), _MOST_ROWS):
            yield Outputs(y, own, exact, scores).take(slice(start, start + _MOST_ROWS))


def _join(parts: list[NDArray[Any] | None]) -> NDArray[Any] | None:
    present = [part for part in parts if part is not None]
    return np.concatenate(present) if present else None


def score(rows: Outputs, setting: Setting) -> Sums:
    """Compare the outputs with the labels.

    A bound on the training sample is about the exact function, from which a float32 model's
    rounding can stray either way. So each row takes the worse of its two losses.
    """
    outputs = [rows.own] if rows.exact is None else [rows.own, rows.exact]
    _check_widths({setting.outputs, *(output.shape[1] for output in outputs)})
    if setting.predicts_labels:
        return _score_labels(rows, setting)
    numbers = [as_numbers(output, "The model's output").astype(np.float64) for output in outputs]
    if setting.task == "classification":
        return _score_class_outputs(_class_indices(rows.y, setting), numbers, setting)
    y = as_numbers(rows.y.astype(object), "y") if is_text(rows.y) else rows.y
    if not np.isfinite(y).all():
        raise DagnormError("y holds text that stands for NaN or infinity. Leave out such rows.")
    with np.errstate(over="ignore"):
        return _score_values(y, [output[:, 0] for output in numbers], setting)


def _check_widths(widths: set[int]) -> None:
    if len(widths) > 1:
        raise DagnormError(
            f"The model gave {min(widths)} outputs for some rows and {max(widths)} for others. "
            "It must give the same number for every row."
        )


def _score_values(y: Floats, outputs: list[Floats], setting: Setting) -> Sums:
    scale, holdout, own = setting.y_range, setting.sample == "holdout", outputs[0]
    own = own if scale.offset is None else scale.low + (own + scale.offset) * scale.width
    raw_errors = np.abs(own - y)
    centred = y - scale.low if scale.bounded else y
    outside = (y < scale.low) | (y > scale.high)
    if outside.any() and not scale.declared:
        raise DagnormError(
            f"A label is {y[outside][0]}, outside the default [0, 1]. Pass y_range=(low, high), "
            "chosen without looking at these rows, or y_range=(-math.inf, math.inf) to certify "
            "only the error quantile. For classes, pass task='classification'."
        )
    labels = errors = np.zeros(len(y))
    if scale.bounded:
        labels = _on_unit_scale(y, scale)
        for output in outputs:
            unit = _on_unit_scale(output, scale) if scale.offset is None else output + scale.offset
            errors = np.maximum(errors, np.abs(unit.clip(0, 1) - labels))
    losses = errors * errors
    return Sums(
        n=len(y),
        binary_labels=int(np.count_nonzero((y == 0) | (y == 1))),
        clipped_labels=int(np.count_nonzero(outside)),
        loss=Moments.of(losses, 2),
        error=Moments.of(errors, 1),
        label=Moments.of(labels, 4),
        loss_bets=Bets.of(losses),
        error_bets=Bets.of(errors) if holdout else Bets(),
        raw_error_sum=exact_sum(raw_errors),
        raw_error_squares=exact_sum(raw_errors * raw_errors),
        raw_label_sum=exact_sum(centred),
        raw_label_squares=exact_sum(centred * centred),
        raw_errors=Histogram.of(raw_errors, _BINS) if holdout else Histogram(),
        raw_labels=Histogram.of(y, _LABEL_BINS) if holdout else Histogram(),
    )


def _on_unit_scale(values: Floats, scale: LabelScale) -> Floats:
    return (values.clip(scale.low, scale.high) - scale.low) / scale.width


def _score_labels(rows: Outputs, setting: Setting) -> Sums:
    """Score a model that names a class."""
    y, predicted = rows.y, rows.own[:, 0]
    _check_comparable(y, predicted)
    right = predicted == y
    if setting.class_names:
        y, predicted = _class_indices(y, setting), _class_indices(predicted, setting)
    elif not is_text(y):
        for name, values in ("A label", y), ("A prediction", predicted):
            if (fractional := values != np.floor(values.astype(np.float64))).any():
                raise DagnormError(
                    f"{name} is {values[fractional][0]:g}, where classes were expected: whole "
                    "numbers or text. For scores, return one column for each class."
                )
    scores = None if rows.scores is None else rows.scores[:, 0].astype(np.float64)
    return _count_classes(y, predicted, right, scores, setting)


def _score_class_outputs(
    classes: NDArray[np.intp], outputs: list[Floats], setting: Setting
) -> Sums:
    """Score a model that gives a number for each class, or one number for two."""
    own, single = outputs[0], setting.outputs == 1
    if setting.threshold == 0.5 and not 0 <= own.min() <= own.max() <= 1:
        raise DagnormError(
            "The first outputs all lie in [0, 1] and were read as probabilities, but later ones "
            "do not. Return a score for each of the two classes, so that nothing is left to guess."
        )
    margins = [_margins(output - setting.threshold, classes) for output in outputs]
    right = (np.min(margins, axis=0) > 0) & (classes >= 0)
    if setting.norms is not None:
        safe = np.where(right, margins[-1], 0)
        return _count_classes(classes, classes, right, None, setting) + Sums(
            base_margins=Margins.of(safe, setting.norms.at_base),
            depth_margins=Margins.of(safe, setting.norms.at_1),
        )
    with np.errstate(invalid="ignore", over="ignore"):
        scores = own[:, -1] if single or setting.probabilities else own[:, 1] - own[:, 0]
    scores = np.where(np.isnan(scores), 0, scores)
    # A tie counts as a prediction of the wrong class, which is the worst that it can be.
    predicted = np.where(right, classes == 1, classes == 0)
    cut = 0.5 if setting.probabilities else 0.0
    predicted = np.where(classes < 0, scores > cut, predicted)  # labels that the model lacks
    return _count_classes(classes, predicted.astype(np.intp), right, scores, setting)


def _count_classes(
    y: NDArray[Any], predicted: NDArray[Any], right: Mask, scores: Floats | None, setting: Setting
) -> Sums:
    labelled = _counts(y)
    two_class_sums: dict[str, Any] = {}
    if setting.may_have_two_classes:
        two_class_sums = {"predicted": _counts(predicted), "right": _counts(y[right])}
        if scores is not None:
            if setting.probabilities:  # Bins of the odds are as fine near 1 as they are near 0.
                with np.errstate(divide="ignore"):
                    scores = np.where(scores > 1, np.inf, scores / np.abs(1 - scores))
            two_class_sums["class_0_scores"] = Histogram.of(scores[y == 0], _BINS)
            two_class_sums["class_1_scores"] = Histogram.of(scores[y == 1], _BINS)
    return Sums(
        n=len(y),
        loss=Moments.of((~right).astype(np.float64), 1),
        unseen_classes=labelled[-1] if setting.class_names else 0,
        labelled=labelled,
        **two_class_sums,
    )


def _counts(values: NDArray[Any]) -> Counter[Any]:
    keys, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(keys.tolist(), counts.tolist(), strict=True)))


def _check_comparable(y: NDArray[Any], classes: NDArray[Any]) -> None:
    if is_text(y) != is_text(classes):
        raise DagnormError(
            f"The model has classes like {classes[0].item()!r} and the labels are like "
            f"{y[0].item()!r}, so none would match. Give the labels in the model's own form."
        )
    if not is_text(y) and np.abs(y).max() >= 2**53:
        raise DagnormError(
            "Class numbers of 16 digits or more cannot be told apart as floats. Give the labels "
            "and the model's classes as text."
        )


def _class_indices(y: NDArray[Any], setting: Setting) -> NDArray[np.intp]:
    """Return the position of each label among the model's classes, or −1 if it is none of them."""
    if setting.class_names:
        _check_comparable(y, np.array(setting.class_names))
        positions = {name: position for position, name in enumerate(setting.class_names)}
        labels, which = np.unique(y, return_inverse=True)
        return np.array([positions.get(label, -1) for label in labels.tolist()])[which]
    known = np.zeros(len(y), bool) if is_text(y) else np.isin(y, np.arange(setting.classes))
    if not known.all():
        outputs = "one output" if setting.outputs == 1 else f"{setting.outputs} outputs"
        label = repr(y[0].item()) if is_text(y) else f"{y[~known][0]:g}"
        raise DagnormError(
            f"A label is {label}, but a classifier with {outputs} has the classes 0 to "
            f"{setting.classes - 1}. Number the classes from 0, in the order of the outputs, and "
            "give the model one score for each. Regression is certified for one output."
        )
    return y.astype(np.intp)


def _margins(outputs: Floats, classes: NDArray[np.intp]) -> Floats:
    """Return the label's output less the largest other, which is NaN for two infinities."""
    if outputs.shape[1] == 1:
        return np.where(classes == 1, outputs[:, 0], -outputs[:, 0])
    own = np.arange(len(classes)), classes
    others = outputs.copy()
    others[own] = -np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        return outputs[own] - others.max(axis=1)
