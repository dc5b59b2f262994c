"""Numba's disk cache, extended so that a stale, damaged or full cache only forces a recompile."""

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


class _ChecksummedEntries(CompileResultCacheImpl):
    """Compresses each entry with zlib, whose checksum detects damaged code before it can crash."""

    def reduce(self, result: Any) -> bytes:
        return zlib.compress(dumps(super().reduce(result)), 1)

    def rebuild(self, context: Any, payload: bytes) -> Any:
        return super().rebuild(context, pickle.loads(zlib.decompress(payload)))


class KernelCache(FunctionCache):
    """A cache that misses if anything the kernel uses has changed, or if it cannot be read."""

    _impl_class = _ChecksummedEntries

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function)
        self._options = options

    def _index_key(self, signature: Any, codegen: Any) -> tuple[object, ...]:
        return *super()._index_key(signature, codegen), self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        """A hash of the options and of the constants and source files that the kernel uses.

        Numba itself checks only the kernel's own file, although it inlines all of these.
        """
        options = {
            name: sorted(value) if isinstance(value, set) else value
            for name, value in self._options.items()
        }
        digest = hashlib.sha256(repr(options).encode())
        for part in _dependencies(self._py_func):
            digest.update(part)
        return digest.hexdigest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._run_or_clear_cache(super().load_overload, signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        self._run_or_clear_cache(super().save_overload, signature, result)

    def _run_or_clear_cache(self, action: Callable[..., Any], *arguments: object) -> Any:
        try:
            return action(*arguments)
        except Exception:  # a damaged file can raise any kind
            with suppress(OSError):
                self.flush()
            return None


def _dependencies(kernel: FunctionType) -> Iterator[bytes]:
    """Yield the constants that a kernel uses, and the source files of its package that it uses.

    Whole files are hashed because a file may overload operators, and a kernel can use those
    without naming them.
    """
    package = kernel.__module__.partition(".")[0]
    pending: list[Any] = [kernel]
    seen: set[object] = set()
    while pending:
        value = inspect.unwrap(pending.pop())
        if isinstance(value, Number | str | np.ndarray):
            yield pickle.dumps(value)
        elif isinstance(value, tuple):
            pending.extend(value)
        elif isinstance(value, FunctionType | type) or inspect.ismodule(value):
            module = inspect.getmodule(value)
            if value in seen or module is None or module.__name__.partition(".")[0] != package:
                continue
            if module not in seen:
                yield inspect.getsource(module).encode()
            seen |= {value, module}
            if isinstance(value, FunctionType):
                pending.extend(_globals_used(value.__code__, value.__globals__))
                pending.extend(cell.cell_contents for cell in value.__closure__ or ())


def _globals_used(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    """Yield the global values that some code names, also in the functions nested in it."""
    yield from (namespace[name] for name in code.co_names if name in namespace)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant, namespace)
