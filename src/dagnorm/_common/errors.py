"""The exceptions that dagnorm raises, and its warnings, which the source calls notices."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

_HELD_NOTICES: ContextVar[list[str] | None] = ContextVar("held notices", default=None)


class DagnormError(ValueError):
    """The base class of dagnorm's errors. The message names the cause and the remedy."""


class UnsupportedModelError(DagnormError):
    """Raised for a model that has no path norm, or whose path norm cannot be computed reliably."""


class DagnormWarning(UserWarning):
    """A warning that accompanies a result. The result is still correct as stated."""


def notify(message: str) -> None:
    """Issue a `DagnormWarning` that points at the first caller outside this package."""
    if (held := _HELD_NOTICES.get()) is not None:
        held.append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("dagnorm."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DagnormWarning, stacklevel=level)


@contextmanager
def holding_notices() -> Iterator[list[str]]:
    """Put this block's notices in a list instead of issuing them. No warning filter changes."""
    held: list[str] = []
    token = _HELD_NOTICES.set(held)
    try:
        yield held
    finally:
        _HELD_NOTICES.reset(token)


@contextmanager
def recording_notices() -> Iterator[list[str]]:
    """Keep this block's notices in a list, and issue them when it ends, even by an error."""
    try:
        with holding_notices() as held:
            yield held
    finally:
        for message in held:
            notify(message)


def import_extra(module: str, *, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise _missing_extra_error(feature, module.partition(".")[0], extra, error) from error


@contextmanager
def needing_torch(feature: str) -> Iterator[None]:
    """Turn a failed import of PyTorch in this block into an error that names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise _missing_extra_error(feature, "torch", "torch", error) from error


def _missing_extra_error(
    feature: str, package: str, extra: str, error: ImportError
) -> DagnormError:
    return DagnormError(
        f"{feature} needs {package}, which could not be imported ({error}). Install the {extra} "
        f'extra: pip install ".[{extra}]" in the dagnorm checkout.'
    )


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Return `` Did you mean 'x'?`` for the known name nearest a mistyped one, or nothing."""
    folded = {name.casefold(): name for name in known}
    close = get_close_matches(typed.casefold(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def first_line(error: BaseException, limit: int = 300) -> str:
    """Return an exception's type and the first line of its text, to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:limit]}" if lines else type(error).__name__
