"""How far each input can move before a classifier's prediction might change."""

import math

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from dagnorm._common.arrays import Floats
from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.magnitude import Magnitude, split_exponent
from dagnorm._common.progress import progress
from dagnorm.frontends import capture
from dagnorm.graph import Graph
from dagnorm.graph.edges import real_array
from dagnorm.graph.module import GraphModule
from dagnorm.measure.changes import Change, neuron_changes
from dagnorm.measure.lipschitz import Norm, is_euclidean
from dagnorm.measure.networks import MeasurableNetwork
from dagnorm.measure.subject import Measurable, Subject, measurable
from dagnorm.network import Network
from dagnorm.network.final import final_softmaxes
from dagnorm.network.flat.from_dag import dag_program, precision_of
from dagnorm.network.flat.from_graph import graph_program
from dagnorm.network.flat.steps import Precision
from dagnorm.verification.as_run import ends_in_one_softmax, graph_module_dtype
from dagnorm.verification.ball_search import MOST_COST, BallSearch
from dagnorm.verification.rounding_errors import rounding_errors

Rows = ArrayLike | tuple[ArrayLike, ...]

_ROUNDING = 2.0**-36  # the share of each weight that covers the rounding of the slopes
_FARTHEST = 1e100  # stands for an infinite radius where rounding is bounded


def certified_radius(subject: Subject, X: Rows, norm: Norm = "inf") -> Floats:
    """Return for each row of X a radius within which no change alters the predicted class.

    The radius is in ℓ∞, or in ℓ2 with ``norm=2``, and in the units of X. It holds for the model in
    its own number type. The outputs must be one score for each class, and the prediction is the
    largest, right or wrong. A model with several inputs takes a tuple of batches.
    """
    euclidean = is_euclidean(norm)
    measured = measurable(_capture_for_rows(subject, X))
    measured.refuse_opened("A certified radius")
    rows = _read_rows(measured.network, X)
    classifier, radii, swamped = _Classifier(measured, X, euclidean), np.zeros(len(rows)), 0
    program = classifier.program
    affordable = program.cost(program.output.size) <= MOST_COST
    search = BallSearch(program, classifier.lead, euclidean=euclidean)
    with np.errstate(all="ignore"), progress("Certifying", len(rows)) as advance:
        for start in range(0, len(rows), program.batch):
            batch = rows[start : start + program.batch]
            scores = program(batch)
            if not (finite := np.isfinite(np.hstack([batch, scores])).all(axis=1)).all():
                raise DagnormError(
                    f"The scores of row {start + finite.argmin()} of X are not finite. Fill in or "
                    "drop such rows."
                )
            found = search(batch, scores) if affordable else np.zeros(len(batch))
            radii[start : start + len(batch)] = best = classifier.at_least(found, batch, scores)
            if program.precision.unit > Precision().unit:
                runner_up, leader = np.sort(scores, axis=1)[:, -2:].T
                swamped += int(((best == 0) & (leader > runner_up)).sum())
            advance(len(batch))
    if not affordable:
        notify(
            "This model is too large to bound row by row, so the radii come from its Lipschitz "
            "bound alone, and can be far too small."
        )
    if swamped:
        notify(
            f"The radius of {format_count(swamped, 'row')} is 0, because the worst that rounding "
            "can do in this model is more than the predicted class's lead. For radii in exact "
            "arithmetic, pass model.double()."
        )
    return radii


class _Classifier:
    """A classifier's scores before any softmax, and the radii that its Lipschitz bound gives."""

    def __init__(self, measured: Measurable, X: Rows, euclidean: bool) -> None:
        self.euclidean, self.changes = euclidean, neuron_changes(measured, euclidean=euclidean)
        self.dag = measured.dag if isinstance(measured, MeasurableNetwork) else None
        if isinstance(measured, MeasurableNetwork):
            self.program = dag_program(measured.dag, in_torch=measured.network.model is not None)
        elif measured.module is None:
            self.program = graph_program(measured.network)
        else:
            precision = precision_of(graph_module_dtype(measured.module, X))
            self.program = graph_program(measured.network, precision)
        last = self.program.output
        if last.size < 2:
            raise DagnormError(
                "A radius needs a score for each of two or more classes. For a single logit z, "
                "make the model return both 0 * z and z."
            )
        self.lead = 0.0
        """Scores that are closer than this may tie after the softmax."""
        if self.dag and final_softmaxes(self.dag.whole):
            # Only then do the probabilities rank the classes as the logits do.
            if not ends_in_one_softmax(self.dag):
                raise DagnormError(
                    "A radius needs one softmax over all the scores, or none. Choose one head "
                    "with capture(model, example, output=...), or use output_range."
                )
            self.lead = 4 * self.program.precision.unit * (1 + math.log(last.size))

    def at_least(self, found: Floats, X: Floats, scores: Floats) -> Floats:
        """Raise the radii that were found to the margins over bounds on their slopes."""
        matrix, change = self.changes.last_layer() or (None, self.changes.outputs())
        labels, slopes = scores.argmax(1), np.empty_like(scores)
        for label in np.unique(labels):
            slopes[labels == label], exponent = _margin_slopes(matrix, change, label)
        margins = scores.max(1, keepdims=True) - scores - self.lead

        def radii(set_aside: Floats | float) -> Floats:
            ratios = np.where(margins > set_aside, (margins - set_aside) / slopes, 0)
            ratios[np.arange(len(X)), labels] = np.inf
            return np.ldexp(ratios.min(1), np.clip(-exponent, -4000, 4000))

        if ((unrounded := radii(0)) <= found).all():
            return found
        distance = unrounded.clip(max=_FARTHEST) * (1 if self.euclidean else math.sqrt(X.shape[1]))
        errors = rounding_errors(self.program, X, distance)
        return np.maximum(found, radii(math.sqrt(2) * errors[:, None]))


def _capture_for_rows(subject: Subject, X: Rows) -> Subject:
    """Capture a bare module for the rows of X."""
    if not isinstance(subject, nn.Module) or isinstance(subject, GraphModule):
        return subject
    parts = X if isinstance(X, tuple) and all(hasattr(part, "shape") for part in X) else [X]
    shapes, several = [real_array("X", part).shape for part in parts], parts is X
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


def _read_rows(network: Graph | Network, X: Rows) -> Floats:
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


def _margin_slopes(matrix: Floats | None, change: Change, label: int) -> tuple[Floats, int]:
    """Bound how fast one class's lead over each class can fall, as floats and one exponent."""
    each, exponent = split_exponent(change.each)
    each = np.where(change.each.mantissas > 0, each.clip(2.0**-500), 0)  # never rounded to 0
    length = max(float(change.length * Magnitude(1, -exponent)), 2.0**-500)
    if matrix is None:
        return np.minimum(each[label] + each, 2**0.5 * length), exponent
    apart = np.abs(matrix[label] - matrix) + _ROUNDING * (np.abs(matrix[label]) + np.abs(matrix))
    return np.minimum(apart @ each, np.hypot.reduce(apart, axis=1, initial=0) * length), exponent
