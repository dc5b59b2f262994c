"""Compiling functions with Numba, and running them on several threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")

_WORK_PER_THREAD = 2_000_000  # multiply-adds; below this a thread costs more than it saves


class Kernel:
    """A decorator like ``numba.njit(nogil=True, cache=True)`` that imports Numba on first call.

    The import is delayed because it takes longer than measuring a ResNet.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.__wrapped__, self._options = function, options

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    def address(self, *example_arguments: object) -> int:
        """Return a C function pointer to the kernel, compiled for arguments of these types."""
        from numba import typeof, types

        result = self._compiled.get_compile_result(types.void(*map(typeof, example_arguments)))
        return types.CompileResultWAP(result).__wrapper_address__()

    @property
    def _numba_type_(self) -> Any:
        """Numba reads this attribute when it compiles one kernel's call to another."""
        return self._compiled._numba_type_

    @cached_property
    def _compiled(self) -> Any:
        from numba import njit

        from dagnorm._common.kernel_cache import KernelCache

        compiled = njit(self.__wrapped__, nogil=True, **self._options)
        with suppress(RuntimeError, OSError):  # raised where no folder can be written
            compiled._cache = KernelCache(self.__wrapped__, self._options)
        return compiled


def on_threads(task: Callable[[int, int], T], items: int, work: int) -> list[T]:
    """Run ``task(start, stop)`` on equal parts of ``range(items)``, and list the results.

    ``work`` is the total number of multiply-adds, which decides how many threads are worthwhile.
    ``NUMBA_NUM_THREADS`` is the limit, and joblib sets it in its workers.

    The threads last for one call. Numba's own pool is not used, because it would not survive a
    fork, or would load a second OpenMP runtime beside torch's.
    """
    from numba import config

    parts = min(items, config.NUMBA_NUM_THREADS, work // _WORK_PER_THREAD)
    if parts <= 1:
        return [task(0, items)]
    ends = [items * part // parts for part in range(parts + 1)]
    with ThreadPoolExecutor(parts) as pool:
        return list(pool.map(task, ends[:-1], ends[1:]))
