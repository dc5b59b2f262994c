"""Type aliases for arrays, and converting a tensor to an array without importing torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def on_host(values: Any) -> Any:
    """Return a tensor of any device and type as a float64 array, and anything else as it is."""
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else values
