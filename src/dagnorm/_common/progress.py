"""A progress bar on standard error, for work that turns out to be long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY_SECONDS = 1.5


@contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function ``advance(amount)`` that moves the bar toward ``total``.

    The bar appears after a short delay, and only in a terminal or a notebook.
    """
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(escape(label), total=total)
    interactive = console.is_terminal or console.is_jupyter
    show_at = time.monotonic() + _DELAY_SECONDS

    def advance(amount: float) -> None:
        bar.advance(task, amount)
        if interactive and not bar.live.is_started and time.monotonic() > show_at:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
