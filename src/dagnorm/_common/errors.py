"""What dagnorm raises, and how it gives notice."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

_HELD: ContextVar[list[str] | None] = ContextVar("held notices", default=None)


class DagnormError(ValueError):
    """The base of all our errors. The message names the cause and the remedy."""


class UnsupportedModelError(DagnormError):
    """A model that has no path norm, or whose path norm we cannot vouch for."""


class DagnormWarning(UserWarning):
    """A notice about a result that is still right as stated."""


def notify(message: str) -> None:
    """Issue a `DagnormWarning` that points at the first caller outside this package."""
    if (held := _HELD.get()) is not None:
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
    token = _HELD.set(held)
    try:
        yield held
    finally:
        _HELD.reset(token)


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
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise _needs_extra(feature, module.partition(".")[0], extra, error) from error


@contextmanager
def needing_torch(feature: str) -> Iterator[None]:
    """Name the extra to install, if an import in this block fails for want of PyTorch."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise _needs_extra(feature, "torch", "torch", error) from error


def _needs_extra(feature: str, package: str, extra: str, error: ImportError) -> DagnormError:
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
    """Shorten another library's error so that it fits inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:limit]}" if lines else type(error).__name__
