"""Running the trainer's tasks on this machine's cores, or on joblib's backend if one is set."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import joblib
import numba
from threadpoolctl import ThreadpoolController

Work = Callable[[], Any]
RunAll = Callable[[Iterable[Work]], list[Any]]


@contextmanager
def workers(n_jobs: int | None) -> Iterator[RunAll]:
    """Yield a function that runs tasks and returns their results in order.

    Each task multiplies matrices on one thread, so its result does not depend on ``n_jobs``.
    None stands for every core, or for the share that a joblib worker was given.
    """
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    with _libraries().limit(limits=1, user_api="blas"):
        if not getattr(backend, "supports_sharedmem", False):
            with joblib.Parallel(_configured(n_jobs) or -1) as parallel:
                yield lambda tasks: parallel(joblib.delayed(_on_one_thread)(task) for task in tasks)
            return
        if count_workers(n_jobs) == 1:
            yield lambda tasks: [task() for task in tasks]
            return
        # joblib's own threads poll, which would cost more than a small task takes.
        with ThreadPoolExecutor(count_workers(n_jobs)) as pool:
            yield lambda tasks: list(pool.map(lambda task: task(), tasks))


def count_workers(n_jobs: int | None) -> int:
    """Return how many tasks `workers` runs at once."""
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    n_jobs = _configured(n_jobs)
    if n_jobs is None and getattr(backend, "supports_sharedmem", False):
        return min(numba.config.NUMBA_NUM_THREADS, joblib.cpu_count())
    return max(backend.effective_n_jobs(n_jobs or -1), 1)  # a cluster may have no workers yet


def _configured(n_jobs: int | None) -> int | None:
    """Fall back on joblib's setting. Asked with a preference, joblib would report 1 for None."""
    return n_jobs or joblib.parallel.get_active_backend()[1]


def _on_one_thread(task: Work) -> Any:
    with _libraries().limit(limits=1, user_api="blas"):
        return task()


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
