"""`certify` and `collect`: one pass over the rows, which sums up all that the bounds need."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.declared_ranges import Range, read_range
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.progress import progress
from dagnorm.bounds.arguments import check_delta, number
from dagnorm.certificates.batches import (
    Batch,
    InputRange,
    as_comparable,
    as_numbers,
    is_text,
    open_source,
)
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.copy_detector import CopyFinder
from dagnorm.certificates.eligibility import RowFacts, find_doubt
from dagnorm.certificates.predictors import Predictor, read_outputs
from dagnorm.certificates.records import Sample, Task
from dagnorm.certificates.scoring import CHUNK_ROWS, Outputs, in_chunks, score
from dagnorm.certificates.segments import Segments
from dagnorm.certificates.setting import LabelScale, Norms, Setting, resolve_task
from dagnorm.certificates.statements import conclude, rare_class_key, unseen_class_notes
from dagnorm.certificates.statistics import Statistics, Sums

_NETWORK_CLASSES = ("torch.nn.modules.module", "dagnorm.graph.", "dagnorm.network.")


def certify(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    sample: Sample,
    delta: float = 0.05,
    by: Any = None,
    task: Task | None = None,
    x_range: Range | None = None,
    y_range: Range | None = None,
    base: float = 3,
    batch_size: int | None = None,
) -> Certificate:
    """Bound the model's true risk, with probability ``1 − delta`` over the draw of the rows.

    The rows are streamed in constant memory. The model runs in eval mode and is left as it was.

    Args:
        model: An ``nn.Module``, `Network` or `Graph`. On a hold-out, also a fitted estimator or
            pipeline, or any function of a batch.
        X: The inputs, as the model takes them. Or, without ``y``, a ``DataLoader`` or other
            stream of ``(inputs, labels)`` batches.
        y: One label a row: a value, or a class as a number or as text.
        sample: ``"holdout"`` for rows not used for training or tuning, or ``"training"``.
        by: A label for each row, or the name of a column of ``X``. The result's ``segments`` then
            have a certificate for each level. Choose it without looking at the errors.
        task: ``"regression"`` or ``"classification"``. It is required when there is one output
            and every label is 0 or 1, and for a function that returns classes as numbers.
        x_range: ``(low, high)``, to which inputs are clipped. Without it they must lie in
            [−1, 1] on the training sample, and pass through untouched on a hold-out.
        y_range: ``(low, high)``, to which regression labels and predictions are clipped. Without
            it, labels must lie in [0, 1]. ``(-inf, inf)`` certifies only the error quantile.
        base: The base of the base-aware bound. Choose it before seeing the rows.
        batch_size: The rows in a batch, where ``X`` is not in batches already.
    """
    check_delta(delta)
    segments = None
    if by is not None:
        if y is None:
            raise DagnormError("by needs X and y, since a stream may reorder its rows. Pass both.")
        segments = Segments.read(by, X, len(y))
    statistics, parts = _collect(
        model, X, y, sample, task, x_range, y_range, base, batch_size, None, segments
    )
    whole = conclude(statistics, delta=delta)
    if segments is None:
        return whole
    share = segments.share_of(delta)
    return segments.attach(whole, [conclude(part, delta=share) for part in parts])


def collect(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    sample: Sample,
    task: Task | None = None,
    x_range: Range | None = None,
    y_range: Range | None = None,
    base: float = 3,
    batch_size: int | None = None,
    offset: float | None = None,
) -> Statistics:
    """Read the rows into `Statistics`, for `conclude`. The arguments are those of `certify`.

    ``offset`` is for a model that predicts on the unit scale: its output plus this fixed number
    is compared with ``(y − low)/(high − low)``. The labels stay in their own units.
    """
    return _collect(model, X, y, sample, task, x_range, y_range, base, batch_size, offset, None)[0]


@dataclass
class _Tally:
    """What is kept of all rows, or of one segment's, while they are read."""

    finder: CopyFinder = field(default_factory=CopyFinder)
    sums: Sums = field(default_factory=Sums)
    clipped: int = 0

    def statistics(self, setting: Setting, facts: RowFacts) -> Statistics:
        sums = replace(self.sums, clipped_inputs=self.clipped)
        facts |= RowFacts(copies=self.finder.describe())
        return Statistics(setting, sums, self.finder.summary(), facts)


def _collect(
    model: Any,
    X: Any,
    y: Any,
    sample: Sample,
    task: Task | None,
    x_range: Range | None,
    y_range: Range | None,
    base: float,
    batch_size: int | None,
    offset: float | None,
    segments: Segments | None,
) -> tuple[Statistics, list[Statistics]]:
    """Return the statistics of all rows, and those of each segment."""
    _check_choices(sample, task, base, offset)
    predictor = _predictor(model, sample)
    estimator = _final_estimator(predictor.owner)
    if hasattr(estimator, "_label_range"):  # a PathNormRegressor or PathNormClassifier
        y_range = estimator._label_range() if y_range is None else y_range
        if y is not None:  # One batch, so that it gives each notice once.
            batch_size = batch_size or max(len(y), 1)
    scale = LabelScale.read(y_range, offset)
    if sample == "training" and not scale.bounded:
        raise DagnormError("A training-sample certificate needs a finite y_range. Pass one.")
    batches, length = open_source(X, y, batch_size)
    first = next(batches)

    input_range, norms = None, None
    if x_range is not None or sample == "training":
        ends = read_range((-1, 1) if x_range is None else x_range, first.shape[1:], "x_range")
        input_range = InputRange(*ends, declared=x_range is not None)
        if sample == "training":
            classes = task == "classification"
            norms = predictor.measure(
                first, input_range, float(base), scale.output_unit, classes=classes
            )

    whole, parts = _Tally(), [_Tally() for _ in (segments.levels if segments else ())]

    def tallies(start: int, count: int) -> Iterator[tuple[_Tally, slice | NDArray[np.intp]]]:
        """Yield each tally that some of these rows belong to, and which rows do."""
        yield whole, slice(None)
        if segments is not None:
            for code, rows in segments.split(start, count):
                yield parts[code], rows

    def examine_batches(advance: Callable[[float], None]) -> Iterator[Batch]:
        """Show each batch to the copy finders, and clip it to the inputs' range."""
        for batch in chain([first], batches):
            count = len(batch.y)
            inputs, labels = as_comparable(batch.given, count), as_comparable(batch.y, count)[:, 0]
            outside = np.zeros(count, bool)
            if input_range is not None:
                batch, outside = input_range.confine(batch)
            for tally, rows in tallies(batch.start, count):
                tally.finder.add(inputs[rows], labels[rows])
                tally.clipped += int(np.count_nonzero(outside[rows]))
            yield batch
            advance(1)

    with progress("Certifying", length) as advance:
        chunks = in_chunks(predictor.outputs(examine_batches(advance)))
        chunk = next(chunks)
        ends_checksum = None
        if input_range is not None and input_range.declared:
            ends_checksum = _checksum([input_range.low, input_range.high])
        setting = replace(
            _setting(predictor, chunk, sample, task, scale),
            x_range=ends_checksum,
            weights=_checksum(predictor.weights()),
            norms=norms,
        )
        for outputs in chain([chunk], chunks):
            for tally, rows in tallies(whole.sums.n, len(outputs.y)):
                tally.sums += score(outputs.take(rows), setting)
    statistics = whole.statistics(setting, predictor.row_facts())
    for notice in unseen_class_notes(whole.sums):
        notify(notice)
    if doubt := find_doubt(statistics.facts):
        notify(doubt)
    # Every segment has the task and the rare class of the whole, whatever its own labels are.
    shared = replace(setting, task_is_certain=True, positive=rare_class_key(statistics))
    return statistics, [part.statistics(shared, statistics.facts) for part in parts]


def collect_predictions(
    predictions: Any,
    y: Any,
    *,
    task: Task,
    y_range: Range | None = None,
    classes: int | Sequence[Any] | None = None,
    scores: Any = None,
    positive: int | None = None,
    clipped_inputs: int = 0,
    facts: RowFacts | None = None,
) -> Statistics:
    """Read a hold-out's predictions into `Statistics`, with no model.

    Different rows often get the same prediction, so the caller looks for copies, with the inputs.

    Args:
        predictions: Values in the label's units, or classes.
        classes: Their number or their names. Predictions and labels are then positions among
            them, and any other label is an error.
        scores: For two ``classes``, a number for each row that rises with the second.
        positive: The position of the class that recall and precision are for.
        clipped_inputs: The number of rows whose inputs the model clipped itself.
        facts: What the caller knows against the rows, copies included.
    """
    _check_choices("holdout", task, 3, None)
    scale = LabelScale.read(y_range, None)
    if isinstance(classes, int | None):
        classes = range(classes or 0)
    names = tuple(np.asarray(classes).tolist())
    scores = np.asarray(scores).reshape(-1, 1) if scores is not None and len(names) == 2 else None
    setting = replace(
        Setting("holdout", resolve_task(task, 1, scale), True, 1, scale),
        predicts_labels=task == "classification",
        class_names=tuple(range(len(names))),
        probabilities=scores is not None and _are_probabilities(scores),
        positive=positive,
    )
    sums = _sum_scores(predictions, y, scores, setting, clipped_inputs)
    return Statistics(replace(setting, class_names=names), sums, facts=facts or RowFacts())


def collect_training(
    outputs: NDArray[Any],
    y: Any,
    *,
    task: Task,
    norms: Norms | None,
    y_range: Range | None = None,
    offset: float | None = None,
    clipped_inputs: int = 0,
    facts: RowFacts | None = None,
) -> Statistics:
    """Read the float64 outputs, (rows, outputs), of a network whose ``norms`` the caller took.

    Its inputs lie in [−1, 1]. Where a link function follows the network, pass the predictions and
    no ``norms``: the norm bounds then do not apply. The other arguments are those of `collect`.
    """
    scale, width = LabelScale.read(y_range, offset), outputs.shape[1]
    setting = Setting("training", resolve_task(task, width, scale), True, width, scale, norms=norms)
    sums = _sum_scores(outputs, y, None, setting, clipped_inputs)
    return Statistics(setting, sums, facts=facts or RowFacts())


def _sum_scores(
    outputs: Any, y: Any, scores: NDArray[Any] | None, setting: Setting, clipped_inputs: int
) -> Sums:
    sums = Sums(clipped_inputs=int(clipped_inputs))
    for batch in open_source(outputs, y, CHUNK_ROWS)[0]:
        own_scores = None if scores is None else scores[batch.start :][: len(batch.y)]
        rows = Outputs(batch.y, read_outputs(lambda it: it.given, batch), None, own_scores)
        sums += score(rows, setting)
    for notice in unseen_class_notes(sums):
        notify(notice)
    return sums


def _predictor(model: Any, sample: Sample) -> Any:
    """Wrap the model. A network is recognised by its classes' modules, without importing torch."""
    owner = getattr(model, "__self__", model)  # a method of a module runs like the module
    network = any(kind.__module__.startswith(_NETWORK_CLASSES) for kind in type(owner).__mro__)
    if sample == "holdout" and not network:
        return Predictor(model)
    from dagnorm.certificates.networks import NetworkPredictor, training_predictor

    return NetworkPredictor(model) if sample == "holdout" else training_predictor(model)


def _final_estimator(model: Any) -> Any:
    """Return the estimator at the end of a pipeline or a search, or else the model itself."""
    if isinstance(steps := getattr(model, "steps", None), list) and hasattr(model, "get_params"):
        return _final_estimator(steps[-1][1])
    return _final_estimator(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def _setting(
    predictor: Predictor, first: Outputs, sample: Sample, task: Task | None, scale: LabelScale
) -> Setting:
    """Settle, from the model and its first rows, how its outputs are to be read."""
    width, names, y = first.own.shape[1], predictor.class_names, first.y
    if task is None and (names or first.own.dtype.kind in "bU"):
        task = "classification"
    task_is_certain = task is not None or width > 1
    setting = Setting(sample, resolve_task(task, width, scale), task_is_certain, width, scale)
    if setting.task == "regression":
        return setting
    if sample == "holdout" and predictor.predicts_labels(first):
        probabilities = hasattr(predictor.owner, "predict_proba")
        return replace(
            setting, predicts_labels=True, class_names=names, probabilities=probabilities
        )
    # Beside scores, labels may also be given as positions, whatever the model calls its classes.
    as_positions = not is_text(y) and np.isin(y, np.arange(setting.classes)).all()
    if len(names) == setting.classes and (not as_positions or {*y.tolist()} <= {*names}):
        setting = replace(setting, class_names=names)
    if width == 1:
        threshold = predictor.threshold(as_numbers(first.own, "The model's output"))
        return replace(setting, threshold=threshold, probabilities=threshold == 0.5)
    pair = width == 2 and not is_text(first.own) and _are_probabilities(first.own)
    return replace(setting, probabilities=pair and np.allclose(first.own.sum(axis=1), 1, rtol=0.01))


def _are_probabilities(scores: NDArray[Any]) -> bool:
    return bool(0 <= scores.min() <= scores.max() <= 1)


def _checksum(arrays: Iterable[NDArray[Any]]) -> str:
    """Return the text by which shards tell that they were given the same numbers."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{checksum:08x}"


def _check_choices(sample: str, task: str | None, base: float, offset: float | None) -> None:
    if sample not in get_args(Sample):
        raise DagnormError(
            f"sample must be 'holdout' or 'training', not {sample!r}. Say 'holdout' only for rows "
            "that were not used for training or tuning."
        )
    if task not in (None, *get_args(Task)):
        raise DagnormError(f"task must be 'regression', 'classification' or None, not {task!r}.")
    if not 1 <= number(base, "base") < math.inf:
        raise DagnormError(f"base must be finite and at least 1, not {base}. The paper's is 3.")
    if offset is not None and not math.isfinite(number(offset, "offset")):
        raise DagnormError(f"offset must be finite, not {offset}.")
