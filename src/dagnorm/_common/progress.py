"""A progress bar on standard error, for work that turns out to be long."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 1.5
_PLAIN_BAR_WIDTH = 30
_IS_INSIDE_BAR = ContextVar("is inside a progress bar", default=False)


@contextmanager
def progress(
    label: str, total: float | None, *, at_once: bool = False
) -> Iterator[Callable[[float], None]]:
    """Yield a function ``advance(amount)`` that moves the bar toward ``total``.

    The bar appears after a short delay or ``at_once``, and only in a terminal or a notebook. Work
    inside another bar's work shows none of its own.
    """
    is_nested, token = _IS_INSIDE_BAR.get(), _IS_INSIDE_BAR.set(True)
    show_at, done = time.monotonic() + _DELAY_SECONDS, 0.0
    bar = _start_bar(label, total) if at_once else None

    def advance(amount: float) -> None:
        nonlocal bar, done
        done += amount
        if bar is None and not is_nested and time.monotonic() > show_at:
            bar = _start_bar(label, total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        _IS_INSIDE_BAR.reset(token)
        if bar is not None and bar.live.is_started:
            bar.stop()


def progress_if(verbose: bool, label: str) -> AbstractContextManager[Callable[[float], None]]:
    """Return a bar from 0 to 1 that shows at once and anywhere if ``verbose``, and else never."""
    if not verbose:
        return nullcontext(lambda amount: None)
    if sys.stderr.isatty():
        return progress(label, 1, at_once=True)
    return _plain_bar(label)


@contextmanager
def _plain_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Draw the bar as plain text. A log takes no escape codes, and a notebook may lack widgets."""
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done
        done = min(done + amount, 1)
        bar = "#" * round(_PLAIN_BAR_WIDTH * done)
        sys.stderr.write(f"\r{label} [{bar:{_PLAIN_BAR_WIDTH}}] {done:4.0%}")
        sys.stderr.flush()

    try:
        advance(0)
        yield advance
        advance(1)
    finally:
        sys.stderr.write("\n")


def _start_bar(label: str, total: float | None) -> Progress:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    bar.add_task(escape(label), total=total)
    if console.is_terminal or console.is_jupyter:
        bar.start()
    return bar
