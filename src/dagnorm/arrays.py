"""Taking tensors where arrays are expected, without importing torch."""

from typing import Any


def on_host(values: Any) -> Any:
    """Return a tensor of any device and type as a float64 array, and anything else as it is."""
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else values
