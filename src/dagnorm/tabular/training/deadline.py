"""The time by which a part of a fit must end."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Deadline:
    """A moment on the clock of `time.monotonic`."""

    moment: float

    @property
    def seconds_left(self) -> float:
        return max(self.moment - time.monotonic(), 0.0)

    @property
    def has_passed(self) -> bool:
        return self.seconds_left == 0

    def after_share(self, share: float) -> Deadline:
        """Return the earlier deadline at which this share of the time that is left has gone."""
        return Deadline(time.monotonic() + share * self.seconds_left)


NEVER = Deadline(math.inf)
