"""The time limit of a search."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from dagnorm._common.errors import DagnormError
from dagnorm._common.progress import progress
from dagnorm._common.wording import argument


class Clock:
    """Counts down from ``seconds``, starting now."""

    def __init__(self, seconds: float) -> None:
        if not (isinstance(seconds, int | float | np.number) and 0 <= seconds < math.inf):
            raise DagnormError(
                f"{argument('seconds')} must be a number from 0 up, not {seconds!r}."
            )
        self.seconds, self._started = float(seconds), time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    @property
    def is_up(self) -> bool:
        return self.left <= 0

    @contextmanager
    def progress_bar(self, label: str) -> Iterator[Callable[[], None]]:
        """Yield a function that moves a bar up to the time that has passed."""
        shown = 0.0
        with progress(label, self.seconds) as advance:

            def catch_up() -> None:
                nonlocal shown
                now = self.elapsed
                advance(now - shown)
                shown = now

            yield catch_up

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = time.monotonic()
        yield
        self._started += time.monotonic() - before
