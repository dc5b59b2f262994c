"""Numba's cache of compiled kernels on disk, made so that a damaged or full one costs only time."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps


class _Checksummed(CompileResultCacheImpl):
    """Damaged machine code would crash the process. zlib's checksum finds the damage first."""

    def reduce(self, result: Any) -> bytes:
        return zlib.compress(dumps(super().reduce(result)), 1)

    def rebuild(self, context: Any, payload: bytes) -> Any:
        return super().rebuild(context, pickle.loads(zlib.decompress(payload)))


class KernelCache(FunctionCache):
    """Forgets a kernel that cannot be read or written, so that Numba compiles it again."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._or_forget(super().load_overload, signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        self._or_forget(super().save_overload, signature, result)

    def _or_forget(self, action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception:  # a damaged file can raise any kind
            with suppress(OSError):
                self.flush()
            return None
