"""How far each input can move before a classifier's prediction might change."""

import math
from typing import Any

import numpy as np
from torch import nn

from dagnorm.arrays import Floats
from dagnorm.boxes.program import Program
from dagnorm.boxes.radii import MOST_COST, Radii
from dagnorm.boxes.rounding import rounding_errors
from dagnorm.boxes.translate import program_of
from dagnorm.errors import DagnormError, notify
from dagnorm.frontends import capture
from dagnorm.graph import Graph
from dagnorm.graph.edges import real_array
from dagnorm.graph.module import GraphModule
from dagnorm.magnitude import Magnitude, scaled_down
from dagnorm.measure.changes import Change, Changes, neuron_changes
from dagnorm.measure.lipschitz import Norm, is_euclidean
from dagnorm.measure.subject import Subject, measurable
from dagnorm.measure.tensor_level import TensorLevel
from dagnorm.network import Network
from dagnorm.network.final import final_softmaxes
from dagnorm.progress import progress

_ROUNDING = 2.0**-36  # the share of each weight that covers the rounding of the slopes
_FARTHEST = 1e100  # stands for an infinite radius where rounding is bounded


def certified_radius(subject: Subject, X: Any, norm: Norm = "inf") -> Floats:
    """Return for each row of X a radius within which no change alters the predicted class.

    The radius is in ℓ∞, or in ℓ2 with ``norm=2``, and in the units of X. It holds for the model in
    its own number type. The outputs must be one score for each class, and the prediction is the
    largest, right or wrong. A model with several inputs takes a tuple of batches.
    """
    euclidean = is_euclidean(norm)
    level = measurable(_captured(subject, X))
    level.refuse_opened("A certified radius")
    rows = _read_rows(level.network, X)
    changes = neuron_changes(level, euclidean=euclidean)
    program = program_of(level.dag if isinstance(level, TensorLevel) else level.network)
    classes, lead = program.steps[-1].size, 0.0
    if classes < 2:
        raise DagnormError(
            "A radius needs a score for each of two or more classes. For a single logit z, make "
            "the model return both 0 * z and z."
        )
    if isinstance(level, TensorLevel) and final_softmaxes(level.dag.whole):
        lead = 4 * program.precision.unit * (1 + math.log(classes))  # closer logits may tie
    affordable = classes * program.costs[program.steps[-1]] <= MOST_COST
    search, radii = Radii(program, lead, euclidean=euclidean), np.zeros(len(rows))
    with np.errstate(all="ignore"), progress("Certifying", len(rows)) as advance:
        for start in range(0, len(rows), program.batch):
            batch = rows[part := slice(start, start + program.batch)]
            scores = program(batch)
            if not (finite := np.isfinite(np.hstack([batch, scores])).all(axis=1)).all():
                raise DagnormError(
                    f"The scores of row {start + finite.argmin()} of X are not finite. Fill in or "
                    "drop such rows."
                )
            found = search(batch, scores) if affordable else radii[part]
            radii[part] = _by_lipschitz(program, changes, batch, scores, lead, euclidean, found)
            advance(len(batch))
    if not affordable:
        lost = np.count_nonzero(radii == 0)
        notify(
            "This model is too large to bound row by row, so the radii come from its Lipschitz "
            "bound alone. They are true, but can be far too small."
            + f" {lost:,} of {len(rows):,} are 0, as rounding might close their margins."
            * bool(lost)
        )
    return radii


def _captured(subject: Subject, X: Any) -> Subject:
    """Capture a bare module for the rows of X."""
    if not isinstance(subject, nn.Module) or isinstance(subject, GraphModule):
        return subject
    several = isinstance(X, tuple) and all(hasattr(part, "shape") for part in X)
    shapes = [real_array("X", part).shape for part in (X if several else [X])]
    try:
        return capture(subject, tuple(s[1:] for s in shapes) if several else shapes[0][1:])
    except DagnormError as error:
        try:  # the model may take all of X as one row
            capture(subject, tuple(shapes) if several else shapes[0])
        except DagnormError:
            raise error from None
        raise _no_batch_axis() from None


def _no_batch_axis() -> DagnormError:
    return DagnormError("X has no batch axis. For a single row x, pass x[None].")


def _read_rows(network: Graph | Network, X: Any) -> Floats:
    """Check the shapes of X and of the outputs. Return flat rows, with all inputs end to end."""
    if isinstance(network, Graph):
        wanted: list[tuple[int, ...]] = [network.arrays.edges.inputs.shape]
    else:
        wanted, outputs = list(network.input_shapes), list(network.output_shapes)
        if len(outputs) > 1 or sum(size > 1 for size in outputs[0]) > 1:
            raise DagnormError(
                f"A radius needs one score for each class, and the outputs have the shapes "
                f"{outputs}. Choose the scores with capture(model, example, output=...)."
            )
    parts = X if len(wanted) > 1 and isinstance(X, list | tuple) else [X]
    batches = [real_array("X", part) for part in parts]
    if (given := [batch.shape for batch in batches]) == wanted:
        raise _no_batch_axis()
    if [shape[1:] for shape in given] != wanted or len({shape[:1] for shape in given}) != 1:
        raise DagnormError(
            f"The network takes batches whose rows have the shapes {wanted}, but X has the shapes "
            f"{given}. Capture it again for that size."
        )
    return np.hstack([batch.reshape(len(batch), math.prod(batch.shape[1:])) for batch in batches])


def _by_lipschitz(
    program: Program,
    changes: Changes,
    X: Floats,
    scores: Floats,
    lead: float,
    euclidean: bool,
    found: Floats,
) -> Floats:
    """Raise the radii that were ``found`` to the margins over bounds on their slopes."""
    matrix, change = changes.last_layer() or (None, changes.outputs())
    labels, slopes = scores.argmax(1), np.empty_like(scores)
    for label in np.unique(labels):
        slopes[labels == label], exponent = _margin_slopes(matrix, change, label)
    margins = scores.max(1, keepdims=True) - scores - lead

    def radii(set_aside: Any) -> Floats:
        ratios = np.where(margins > set_aside, (margins - set_aside) / slopes, 0)
        ratios[np.arange(len(X)), labels] = np.inf
        return np.ldexp(ratios.min(1), np.clip(-exponent, -4000, 4000))

    if ((unrounded := radii(0)) <= found).all():
        return found
    distance = unrounded.clip(max=_FARTHEST) * (1 if euclidean else math.sqrt(X.shape[1]))
    return np.maximum(found, radii(math.sqrt(2) * rounding_errors(program, X, distance)[:, None]))


def _margin_slopes(matrix: Floats | None, change: Change, label: int) -> tuple[Floats, int]:
    """Bound how fast one class's lead over each class can fall, as floats and one exponent."""
    each, exponent = scaled_down(change.each)
    each = np.where(change.each.mantissas > 0, each.clip(2.0**-500), 0)  # never rounded to 0
    length = max(float(change.length * Magnitude(1, -exponent)), 2.0**-500)
    if matrix is None:
        return np.minimum(each[label] + each, 2**0.5 * length), exponent
    apart = np.abs(matrix[label] - matrix) + _ROUNDING * (np.abs(matrix[label]) + np.abs(matrix))
    return np.minimum(apart @ each, np.hypot.reduce(apart, axis=1, initial=0) * length), exponent
