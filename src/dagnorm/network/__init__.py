"""The tensor level: real models as DAGs of ops, and the sweep of their symbol.

``ops`` describe themselves to a ``symbol``, which is made of a few linear ``maps``. A ``query``
puts one question to it. ``quick`` answers on ``tracked`` tensors where their range suffices, and
``sweep`` on a ``scaled_sum``, whose range has no limit. ``spectral`` carries Euclidean lengths.
"""

from typing import TYPE_CHECKING

from dagnorm.network.rule import ActivationRule

if TYPE_CHECKING:
    from dagnorm.network.core import Network
else:

    def __getattr__(name: str) -> object:
        """Import `Network` on first use, as it needs PyTorch and ``rule`` does not."""
        if name != "Network":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dagnorm.network.core import Network

        return Network


__all__ = ["ActivationRule", "Network"]
