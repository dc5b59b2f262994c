"""How the kernels are compiled, and how they share the cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba

T = TypeVar("T")

_WORK_PER_THREAD = 2_000_000  # multiply-adds; below this a thread costs more than it saves


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile on first use, without the GIL, and keep the result on disk if there is a place."""
    try:
        return numba.njit(function, nogil=True, cache=True, **options)
    except RuntimeError:  # neither the install nor the home folder can be written
        return numba.njit(function, nogil=True, **options)


def on_threads(task: Callable[[int, int], T], items: int, work: int) -> list[T]:
    """Run ``task(start, stop)`` over equal parts of ``range(items)``, one part a thread.

    The threads last for one call. Numba's own pool would not survive a fork, or would load a
    second OpenMP runtime beside torch's. Its ``NUMBA_NUM_THREADS`` is still the limit, and
    joblib sets that in its workers.
    """
    parts = min(items, numba.config.NUMBA_NUM_THREADS, work // _WORK_PER_THREAD)
    if parts <= 1:
        return [task(0, items)]
    ends = [items * part // parts for part in range(parts + 1)]
    with ThreadPoolExecutor(parts) as pool:
        return list(pool.map(task, ends[:-1], ends[1:]))
