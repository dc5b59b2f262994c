"""A progress bar on standard error, for work that turns out to be long."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 1.5
_IS_INSIDE_BAR = ContextVar("is inside a progress bar", default=False)


@contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function ``advance(amount)`` that moves the bar toward ``total``.

    The bar appears after a short delay, and only in a terminal or a notebook. Work inside another
    bar's work shows none of its own.
    """
    is_nested, token = _IS_INSIDE_BAR.get(), _IS_INSIDE_BAR.set(True)
    show_at, done = time.monotonic() + _DELAY_SECONDS, 0.0
    bar: Progress | None = None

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
