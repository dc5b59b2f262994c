"""How far each input can move before a classifier's prediction might change."""

from typing import Any

import numpy as np
from torch import nn

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError
from dagnorm.graph.module import GraphModule
from dagnorm.magnitude import Magnitude, scaled_down
from dagnorm.measure.changes import Change, neuron_changes
from dagnorm.measure.subject import Subject, measurable

_ROUNDING = 2.0**-36  # the share of each score, and of each weight, that is left for rounding


def certified_radius(subject: Subject, X: Any) -> Floats:
    """Return for each row of X a radius within which no change alters the predicted class.

    The radius is in ℓ∞ and in the units of X. The outputs must be one score for each class, and the
    prediction is the largest, right or wrong. A model with several inputs takes a tuple of batches.
    """
    bare = isinstance(subject, nn.Module) and not isinstance(subject, GraphModule)
    network = measurable(subject, _example(X) if bare else None)
    network.refuse_opened("A certified radius")
    changes = neuron_changes(network, euclidean=False)
    scores = changes.scores(X)
    if scores.shape[1] < 2:
        raise DagnormError(
            "A radius needs a score for each of two or more classes. For a single logit z, make "
            "the model return both 0 * z and z."
        )
    if not (finite := np.isfinite(scores).all(axis=1)).all():
        raise DagnormError(
            f"The scores of row {finite.argmin()} of X are not finite. Fill in or drop such rows."
        )
    matrix, change = changes.last_layer() or (None, changes.outputs())
    predicted, radii = scores.argmax(axis=1), np.empty(len(scores))
    for label in np.unique(predicted):
        rows = scores[predicted == label]
        slopes, exponent = _margin_slopes(matrix, change, label)
        margins = rows[:, [label]] - rows - _ROUNDING * (np.abs(rows[:, [label]]) + np.abs(rows))
        with np.errstate(all="ignore"):
            ratios = np.delete(np.where(margins > 0, margins / slopes, 0), label, axis=1)
            radii[predicted == label] = np.ldexp(
                ratios.min(axis=1), np.clip(-exponent, -4000, 4000)
            )
    return radii


def _example(X: Any) -> Any:
    """Return the shape of a row of each input."""
    several = isinstance(X, tuple) and all(hasattr(part, "shape") for part in X)
    return tuple(map(_example, X)) if several else tuple(np.shape(X)[1:])


def _margin_slopes(matrix: Floats | None, change: Change, label: int) -> tuple[Floats, int]:
    """Bound how fast one class's lead over each class can fall, as floats and one exponent."""
    each, exponent = scaled_down(change.each)
    each = np.where(change.each.mantissas > 0, each.clip(2.0**-500), 0)  # never rounded to 0
    length = max(float(change.length * Magnitude(1, -exponent)), 2.0**-500)
    if matrix is None:
        return np.minimum(each[label] + each, 2**0.5 * length), exponent
    apart = np.abs(matrix[label] - matrix) + _ROUNDING * (np.abs(matrix[label]) + np.abs(matrix))
    return np.minimum(apart @ each, np.hypot.reduce(apart, axis=1, initial=0) * length), exponent
