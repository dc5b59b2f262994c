"""One pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import chain
from typing import Any, get_args

from numpy.typing import NDArray

from dagnorm.bounds.arguments import check_delta, number
from dagnorm.certificates.batches import Batch, open_source
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.models import Predictor, digest, exact_outputs, measure
from dagnorm.certificates.records import Sample, Task
from dagnorm.certificates.repeats import FirstPass
from dagnorm.certificates.scoring import Box, score
from dagnorm.certificates.setting import LabelScale, Setting, resolve_task
from dagnorm.certificates.statements import conclude
from dagnorm.certificates.statistics import Statistics, Sums
from dagnorm.errors import DagnormError, notify
from dagnorm.network import Network
from dagnorm.progress import progress
from dagnorm.ranges import Range, read_range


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
        model: An ``nn.Module``, `Network` or `Graph`. On a hold-out, any function of a batch.
        X: The inputs, as an array, tensor or data frame. Or, without ``y``, a ``DataLoader`` or
            other stream of ``(inputs, labels)`` batches.
        y: One label a row: a value, or the index of a class.
        sample: ``"holdout"`` for rows not used for training or tuning, or ``"training"``.
        task: ``"regression"`` or ``"classification"``. It is required when there is one output
            and every label is 0 or 1. A single logit f is certified as the outputs (0, f).
        x_range: ``(low, high)``, to which inputs are clipped. Without it they must lie in
            [−1, 1] on the training sample, and pass through untouched on a hold-out.
        y_range: ``(low, high)``, to which regression labels and predictions are clipped. Without
            it, labels must lie in [0, 1].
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
    scale = LabelScale.read(y_range, offset)
    predictor, source = Predictor(model), open_source(X, y, batch_size)
    first = next(source.batches)

    box = None
    if x_range is not None or sample == "training":
        ends = read_range((-1, 1) if x_range is None else x_range, first.X.shape[1:], "x_range")
        box = Box(*ends, declared=x_range is not None)
    trial = predictor.try_out(first if box is None else box.confine(first)[0])
    outputs = trial.shape[1]
    resolved = resolve_task(task, outputs, scale)
    if resolved == "classification" and outputs == 1:
        _notice_probabilities(trial)

    network, norms = None, None
    if box is not None and sample == "training":
        network = predictor.network(first)
        norms = measure(network, box, float(base), scale.output_unit)
    setting = Setting(
        sample=sample,
        task=resolved,
        task_declaration=task is not None or outputs > 1,
        outputs=outputs,
        y_range=scale,
        x_range=digest([box.low, box.high]) if box is not None and box.declared else None,
        weights=predictor.weights,
        norms=norms,
    )

    def scored(batch: Batch, advance: Callable[[float], None]) -> NDArray[Any]:
        batch, clipped = (batch, False) if box is None else box.confine(batch)
        exact = exact_outputs(network, batch) if isinstance(network, Network) else None
        rows = score(batch, predictor(batch), exact, setting)
        rows["clipped_input"] = clipped
        advance(1)
        return rows

    with progress("Certifying", source.length) as advance:
        once = FirstPass(scored(batch, advance) for batch in chain([first], source.batches))
        sums = sum((Sums.of(rows, setting) for rows in once), Sums())

    remarks = list(source.remarks)
    if once.repeated:
        remarks.append(
            f"The data starts over after {sums.n:,} rows, so only those are counted. Copies of "
            "rows are no new evidence. If several workers read one stream, give each its own part."
        )
    for remark in remarks:
        notify(remark)
    return Statistics(setting, sums, once.marks, frozenset(remarks))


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
