"""One pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from dagnorm.bounds.arguments import check_delta, number
from dagnorm.certificates.batches import Batch, is_text, open_source
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.conditions import doubts
from dagnorm.certificates.predictors import Predictor, checked_outputs, digest
from dagnorm.certificates.records import Sample, Task
from dagnorm.certificates.repeats import FirstPass, row_marks
from dagnorm.certificates.scoring import Box, score
from dagnorm.certificates.setting import LabelScale, Norms, Setting, resolve_task
from dagnorm.certificates.statements import conclude
from dagnorm.certificates.statistics import Statistics, Sums
from dagnorm.document import counted
from dagnorm.errors import DagnormError, notify
from dagnorm.progress import progress
from dagnorm.ranges import Range, read_range

_NETWORK_CLASSES = ("torch.nn.modules.module", "dagnorm.graph.", "dagnorm.network.")


def certify(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    sample: Sample,
    delta: float = 0.05,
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
    statistics = collect(
        model,
        X,
        y,
        sample=sample,
        task=task,
        x_range=x_range,
        y_range=y_range,
        base=base,
        batch_size=batch_size,
    )
    return conclude(statistics, delta=delta)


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
    _check_choices(sample, task, base, offset)
    predictor, doubt = _predictor(model, sample), None
    if hasattr(predictor.owner, "_holdout_facts") and y is not None:
        # Our estimators know the range of their labels, and recognise their training rows.
        own_range, doubt = predictor.owner._holdout_facts(X, y)
        y_range = own_range if y_range is None else y_range
        batch_size = batch_size or max(len(y), 1)  # so that it gives each notice once
    scale = LabelScale.read(y_range, offset)
    source = open_source(X, y, batch_size)
    first = next(source.batches)

    box, norms = None, None
    if x_range is not None or sample == "training":
        ends = read_range((-1, 1) if x_range is None else x_range, first.shape[1:], "x_range")
        box = Box(*ends, declared=x_range is not None)
    if sample == "training" and not scale.bounded:
        raise DagnormError("A training-sample certificate needs a finite y_range. Pass one.")
    trial = predictor.try_out(first if box is None else box.confine(first)[0])
    setting = _setting(predictor, trial, first.y, sample, task, scale)
    if box is not None and sample == "training":
        norms = predictor.measure(first, box, float(base), scale.output_unit)
    declared = digest([box.low, box.high]) if box is not None and box.declared else None
    setting = replace(setting, x_range=declared, weights=predictor.weights, norms=norms)

    def scored(batch: Batch, advance: Callable[[float], None]) -> NDArray[Any]:
        batch, clipped = (batch, False) if box is None else box.confine(batch)
        marks = row_marks(batch)  # first, as a function may write to its input
        rows = score(batch.y, predictor(batch), predictor.exact_outputs(batch), setting)
        rows["mark"], rows["clipped_input"] = marks, clipped
        advance(1)
        return rows

    with progress("Certifying", source.length) as advance:
        batches = (scored(batch, advance) for batch in chain([first], source.batches))
        return _summed(batches, setting, source.remarks, doubt)


def collect_predictions(
    predictions: Any,
    y: Any,
    *,
    task: Task,
    y_range: Range | None = None,
    classes: int | None = None,
    scores: Any = None,
    positive: Any = None,
    clipped_inputs: int = 0,
) -> Statistics:
    """Read a hold-out's predictions into `Statistics`, with no model.

    They are values in the label's units, or classes. If those are indices below ``classes``, any
    other label is an error. ``clipped_inputs`` counts rows whose inputs the model clipped itself.
    """
    _check_choices("holdout", task, 3, None)
    scale, labelled = LabelScale.read(y_range, None), task == "classification"
    names = tuple(range(classes or 0))
    setting = Setting("holdout", resolve_task(task, 1, scale), True, 1, scale)
    setting = replace(setting, predicts_labels=labelled, class_names=names)
    return _from_outputs(predictions, y, setting, clipped_inputs)


def collect_training(
    outputs: NDArray[Any],
    y: Any,
    *,
    task: Task,
    norms: Norms | None,
    y_range: Range | None = None,
    offset: float | None = None,
    clipped_inputs: int = 0,
) -> Statistics:
    """Read the float64 outputs, (rows, outputs), of a network whose ``norms`` the caller took.

    Its inputs lie in [−1, 1]. Where a link function follows the network, pass the predictions and
    no ``norms``: the norm bounds then do not apply. The other arguments are those of `collect`.
    """
    scale, width = LabelScale.read(y_range, offset), outputs.shape[1]
    setting = Setting("training", resolve_task(task, width, scale), True, width, scale, norms=norms)
    return _from_outputs(outputs, y, setting, clipped_inputs)


def _from_outputs(outputs: Any, y: Any, setting: Setting, clipped_inputs: int) -> Statistics:
    def scored(batch: Batch) -> NDArray[Any]:
        rows = score(batch.y, checked_outputs(lambda it: it.given, batch), None, setting)
        if not setting.predicts_labels:  # Pairs of classes do not tell which rows are copies.
            rows["mark"] = row_marks(batch)
        return rows

    statistics = _summed(map(scored, open_source(outputs, y, None).batches), setting)
    return replace(statistics, sums=replace(statistics.sums, clipped_inputs=int(clipped_inputs)))


def _predictor(model: Any, sample: Sample) -> Any:
    """Look at the names of the model's classes, so that only a network makes torch load."""
    owner = getattr(model, "__self__", model)  # a method of a module runs like the module
    network = any(kind.__module__.startswith(_NETWORK_CLASSES) for kind in type(owner).__mro__)
    if sample == "holdout" and not network:
        return Predictor(model)
    from dagnorm.certificates.networks import NetworkPredictor, with_norm

    return NetworkPredictor(model) if sample == "holdout" else with_norm(model)


def _setting(
    predictor: Predictor,
    outputs: NDArray[Any],
    labels: NDArray[Any],
    sample: Sample,
    task: Task | None,
    scale: LabelScale,
) -> Setting:
    """Settle, from the model and its first batch, how its outputs are to be read."""
    width, names = outputs.shape[1], predictor.class_names
    if task is None and (names or outputs.dtype.kind in "bU"):
        task = "classification"
    setting = Setting(
        sample, resolve_task(task, width, scale), bool(task) or width > 1, width, scale
    )
    if setting.task == "regression":
        return setting
    if sample == "holdout" and predictor.predicts_labels(outputs, labels):
        return replace(setting, predicts_labels=True, class_names=names)
    if width == 1:
        _notice_probabilities(outputs)
    # Beside scores, labels may also be given as positions, whatever the model calls its classes.
    as_positions = not is_text(labels) and np.isin(labels, np.arange(setting.classes)).all()
    named = len(names) == setting.classes and (not as_positions or {*labels.tolist()} <= {*names})
    return replace(setting, class_names=names if named else ())


def _summed(
    batches: Iterable[NDArray[Any]],
    setting: Setting,
    remarks: Iterable[str] = (),
    doubt: str | None = None,
) -> Statistics:
    once = FirstPass(batches)
    sums, remarks = sum((Sums.of(rows, setting) for rows in once), Sums()), list(remarks)
    if once.repeated:
        remarks.append(
            f"The data starts over after {sums.n:,} rows, so only those are counted. Copies of "
            "rows are no new evidence. If several workers read one stream, give each its own part."
        )
    if sums.unseen_classes:
        rows = counted(sums.unseen_classes, "row")
        remarks.append(f"The label of {rows} is a class that the model lacks: each is an error.")
    given = frozenset([doubt] if doubt else [])
    statistics = Statistics(setting, sums, once.marks, frozenset(remarks), given)
    for notice in (*remarks, *doubts(statistics)):
        notify(notice)
    return statistics


def _notice_probabilities(logits: NDArray[Any]) -> None:
    if len(logits) >= 16 and logits.min() >= 0 and logits.max() <= 1:
        notify(
            "The first outputs all lie in [0, 1], but one output is read as a logit, whose "
            "threshold is 0. If these are probabilities, drop the sigmoid or subtract 1/2."
        )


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
