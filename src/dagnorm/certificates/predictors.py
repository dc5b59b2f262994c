"""Running any model on batches of rows: a function, or a fitted estimator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, first_line, holding_notices
from dagnorm.certificates.batches import Batch, as_numbers_or_text, is_text, rows_of
from dagnorm.certificates.copies import KnownRows, KnownRowSearch
from dagnorm.certificates.eligibility import RowFacts
from dagnorm.certificates.scoring import Outputs


class ReportedRows(NamedTuple):
    """The ``columns`` that one of our estimators is predicting, and what it knows about rows."""

    known: KnownRows
    columns: Sequence[Floats]
    read_labels: Callable[[Any, int], Floats]
    facts: RowFacts


_REPORTS: ContextVar[list[ReportedRows] | None] = ContextVar("reported rows", default=None)


def report_rows(report: ReportedRows) -> None:
    """Let `certify` look for training rows among those that one of our estimators is predicting.

    The estimator calls this from ``predict``, so it works inside any pipeline, search or function.
    Outside `certify` it does nothing.
    """
    if (reports := _REPORTS.get()) is not None:
        reports.append(report)


class Predictor:
    """A function of a batch as the user holds it, or an estimator's ``predict``.

    Attributes:
        owner: The object whose method the function is, or else the function.
        class_names: The owner's ``classes_``, if it has any.
        noise: The share of its size by which rounding may move an output.
        gives_scores: Whether floats that it returns are known not to be classes.
        rows_are_separate: Whether a row's output is known to depend on that row alone.
    """

    noise = 0.01
    gives_scores = False
    rows_are_separate = False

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
        self._is_predict = self._model == getattr(self.owner, "predict", None)
        self._scorer = None
        if self._is_predict and len(self.class_names) == 2:
            fallback = getattr(self.owner, "decision_function", None)
            self._scorer = getattr(self.owner, "predict_proba", fallback)
        self._searches: dict[KnownRows, KnownRowSearch] = {}
        self._facts = RowFacts()

    def weights(self) -> Iterable[NDArray[Any]]:
        """Return the weights, for a checksum. Those of a function or estimator cannot be seen."""
        return ()

    def row_facts(self) -> RowFacts:
        """Return what the model knows against the rows so far."""
        trained_model = any(search.found() for search in self._searches.values())
        return self._facts | RowFacts(trained_model=trained_model)

    def outputs(self, batches: Iterable[Batch]) -> Iterator[Outputs]:
        """Run the model on each batch."""
        return map(self._evaluate, batches)

    def predicts_labels(self, first: Outputs) -> bool:
        """Tell from a classifier's first rows whether it gives classes, and not a score."""
        own = first.own
        if own.shape[1] > 1 or is_text(own):
            return own.shape[1] == 1
        if self.class_names and hasattr(self.owner, "predict"):
            return bool(self._is_predict)
        if self.gives_scores and own.dtype.kind == "f":
            return False
        # Whole numbers are a logit only if they use its sign, as ±1 does for the labels 0 and 1.
        signed = own.min() < 0 and (is_text(first.y) or first.y.min() >= 0)
        return bool(np.isfinite(own).all() and (own % 1 == 0).all() and not signed)

    def threshold(self, outputs: NDArray[Any]) -> float:
        """Return where a classifier's one output changes class: 1/2 for a probability, else 0."""
        is_logit = getattr(self._model, "__name__", "") == "decision_function"
        return 0.5 if 0 <= outputs.min() <= outputs.max() <= 1 and not is_logit else 0.0

    def _evaluate(self, batch: Batch) -> Outputs:
        reports: list[ReportedRows] = []
        token = _REPORTS.set(reports)
        try:
            own = read_outputs(self._run, batch)
        finally:
            _REPORTS.reset(token)
        with holding_notices():  # The first run has given them.
            last_of_each_model = {id(report.known): report for report in reports}
            for report in last_of_each_model.values():
                self._search(batch, report)
            if batch.start == 0 and len(own) > 2 and not self.rows_are_separate:
                self._check_rows_are_separate(batch, own)
            scorer, scores = self._scorer, None
            if scorer is not None:
                scores = read_outputs(lambda it: scorer(it.given), batch)[:, -1:]
        return Outputs(batch.y, own, None, scores)

    def _run(self, batch: Batch) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return self._model(batch.given)
        from dagnorm.network.constants import without_autocast

        with torch.no_grad(), without_autocast():
            return self._model(batch.given)

    def _search(self, batch: Batch, report: ReportedRows) -> None:
        known, columns, read_labels, facts = report
        self._facts |= facts
        if known not in self._searches:
            self._searches[known] = KnownRowSearch(known)
        with suppress(DagnormError):  # A wrapper may give the estimator other rows or labels.
            self._searches[known].add(columns, read_labels(batch.labels, len(columns[0])))

    def _check_rows_are_separate(self, batch: Batch, together: NDArray[Any]) -> None:
        """Refuse a model whose output for a row depends on chance, or on the other rows."""
        last = Batch(rows_of(batch.given, slice(-2, None)), batch.y[-2:])
        apart = read_outputs(self._run, last)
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


def read_outputs(run: Callable[[Batch], Any], batch: Batch) -> NDArray[Any]:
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
    row_shape = values.shape[1:] if rows > 1 else values.shape
    axes = sum(size > 1 for size in row_shape)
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
    return values.reshape(rows, -1).copy()  # The model may write to the same memory next time.
