"""The time limit of a search."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dagnorm._common.errors import DagnormError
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
    def paused(self) -> Iterator[None]:
        before = time.monotonic()
        yield
        self._started += time.monotonic() - before
