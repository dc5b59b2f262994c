"""Telling whether another estimator, such as a pipeline or a search, is fitting one of ours.

That estimator has seen every row, so no part of them is a hold-out. With ``n_jobs`` it hands our
estimator to another thread or process. Our estimator therefore also asks when it is cloned or
pickled, and the copy carries the answer to its fit.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType


def fitting_wrapper(estimator: object) -> str | None:
    """Return the class name of an estimator that is now fitting this one, if there is any.

    In this thread any estimator counts. In other threads only one that holds this estimator does,
    since the others may be unrelated.
    """
    for thread, frame in sys._current_frames().items():
        for caller in _estimators_in_fit(frame):
            if caller is estimator or _only_passes_rows_on(caller):
                continue
            if thread == threading.get_ident() or _holds(caller, estimator):
                return type(caller).__name__
    return None


def _estimators_in_fit(frame: FrameType | None) -> Iterator[object]:
    """Yield the estimators that are running a fit method in this frame or in its callers."""
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and "fit" in frame.f_code.co_name:
            caller = frame.f_locals.get("self")
            if hasattr(type(caller), "get_params"):
                yield caller
        frame = frame.f_back


def _only_passes_rows_on(caller: object) -> bool:
    """Tell whether the caller is a pipeline with no step before its last."""
    steps = getattr(caller, "steps", None)
    return isinstance(steps, list) and all(step in (None, "passthrough") for _, step in steps[:-1])


def _holds(value: object, estimator: object) -> bool:
    """Tell whether the estimator is among the value's parameters, at any depth."""
    if value is estimator:
        return True
    if hasattr(value, "get_params") and not isinstance(value, type):
        value = value.get_params(deep=False)
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(_holds(item, estimator) for item in value)
