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
    # Ask again for the configured n_jobs: given a preference, joblib reports 1 for None.
    n_jobs = n_jobs or joblib.parallel.get_active_backend()[1]
    with _libraries().limit(limits=1, user_api="blas"):
        if not getattr(backend, "supports_sharedmem", False):
            with joblib.Parallel(n_jobs or -1) as parallel:
                yield lambda tasks: parallel(joblib.delayed(_on_one_thread)(task) for task in tasks)
            return
        # joblib's own threads poll, which would cost more than a small task takes.
        cores = min(numba.config.NUMBA_NUM_THREADS, joblib.cpu_count())
        with ThreadPoolExecutor(backend.effective_n_jobs(n_jobs) if n_jobs else cores) as pool:
            yield lambda tasks: list(pool.map(lambda task: task(), tasks))


def _on_one_thread(task: Work) -> Any:
    with _libraries().limit(limits=1, user_api="blas"):
        return task()


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
