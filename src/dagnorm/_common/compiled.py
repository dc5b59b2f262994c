"""How the kernels are compiled, and how they share the cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")

_WORK_PER_THREAD = 2_000_000  # multiply-adds; below this a thread costs more than it saves


class Kernel:
    """Compiles on first use, without the GIL, and keeps the result on disk if there is a place.

    Numba is imported only then, since that takes longer than measuring a ResNet.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.__wrapped__, self._options = function, options

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    def address(self, *example: Any) -> int:
        """Return where the machine code for such arguments lies, to be called as a C function."""
        from numba import typeof, types

        result = self._compiled.get_compile_result(types.void(*map(typeof, example)))
        return types.CompileResultWAP(result).__wrapper_address__()

    @property
    def _numba_type_(self) -> Any:
        """Numba asks for this where one kernel calls another."""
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
    """Run ``task(start, stop)`` over equal parts of ``range(items)``, one part a thread.

    The threads last for one call. Numba's own pool would not survive a fork, or would load a
    second OpenMP runtime beside torch's. Its ``NUMBA_NUM_THREADS`` is still the limit, and
    joblib sets that in its workers.
    """
    from numba import config

    parts = min(items, config.NUMBA_NUM_THREADS, work // _WORK_PER_THREAD)
    if parts <= 1:
        return [task(0, items)]
    ends = [items * part // parts for part in range(parts + 1)]
    with ThreadPoolExecutor(parts) as pool:
        return list(pool.map(task, ends[:-1], ends[1:]))
