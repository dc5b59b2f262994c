"""Numba's cache of compiled kernels on disk. A stale, damaged or full one costs only time."""

import hashlib
import inspect
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from numbers import Number
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps


class _Checksummed(CompileResultCacheImpl):
    """Damaged machine code would crash the process. zlib's checksum finds the damage first."""

    def reduce(self, result: Any) -> bytes:
        return zlib.compress(dumps(super().reduce(result)), 1)

    def rebuild(self, context: Any, payload: bytes) -> Any:
        return super().rebuild(context, pickle.loads(zlib.decompress(payload)))


class KernelCache(FunctionCache):
    """Has Numba compile a kernel again if anything in it has changed, or if it cannot be read."""

    _impl_class = _Checksummed

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function)
        self._options = options

    def _index_key(self, signature: Any, codegen: Any) -> tuple[object, ...]:
        return *super()._index_key(signature, codegen), self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        """Numba watches only the kernel's own file, but it compiles in what the kernel uses."""
        options = {
            name: sorted(value) if isinstance(value, set) else value
            for name, value in self._options.items()
        }
        digest = hashlib.sha256(repr(options).encode())
        for part in _compiled_in(self._py_func):
            digest.update(part)
        return digest.hexdigest()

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


def _compiled_in(kernel: FunctionType) -> Iterator[bytes]:
    """Yield the constants that a kernel uses, and the source files of its package that it uses.

    A file counts whole, because it may also overload operators, which no name leads to.
    """
    package = kernel.__module__.partition(".")[0]
    waiting: list[Any] = [kernel]
    seen: set[object] = set()
    while waiting:
        value = inspect.unwrap(waiting.pop())
        if isinstance(value, Number | str | np.ndarray):
            yield pickle.dumps(value)
        elif isinstance(value, tuple):
            waiting.extend(value)
        elif isinstance(value, FunctionType | type) or inspect.ismodule(value):
            module = inspect.getmodule(value)
            if value in seen or module is None or module.__name__.partition(".")[0] != package:
                continue
            if module not in seen:
                yield inspect.getsource(module).encode()
            seen |= {value, module}
            if isinstance(value, FunctionType):
                waiting.extend(_globals_used(value.__code__, value.__globals__))
                waiting.extend(cell.cell_contents for cell in value.__closure__ or ())


def _globals_used(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    """Yield the global values that some code names, also in the functions nested in it."""
    yield from (namespace[name] for name in code.co_names if name in namespace)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant, namespace)
