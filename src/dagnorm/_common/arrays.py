"""Type aliases for arrays, and two helpers that need no torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_REUSED_BYTES = 30 * 2**20  # glibc learns only from blocks below 32 MiB


def on_host(values: Any) -> Any:
    """Return a tensor of any device and type as a float64 array, and anything else as it is."""
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else values


def reuse_freed_memory() -> None:
    """Call this before a loop over batches, so that they reuse each other's memory.

    glibc hands freed memory back to the system once it exceeds twice the largest block freed so
    far. Every batch would then fault its pages in again, which doubles the time of a prediction.
    Freeing one large block raises that limit. Its pages are never touched.
    """
    np.empty(_REUSED_BYTES, np.uint8)
