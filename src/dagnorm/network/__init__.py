"""The tensor level: real models as DAGs of ops, and the sums over their paths.

A network's *symbol* is the same DAG made linear: weights become absolute values, and each
nonlinearity a factor. Fed with ones, it gives each neuron its *mass*, and the outputs the norm.

- ``ops`` add themselves to a ``symbol``, which is a list of linear ``maps``.
- ``query`` asks one question of it. It tries ``quick``, which works on ordinary tensors and keeps
  track of underflow (``tracked``), and falls back on ``sweep``, whose numbers have no limit on
  their range (``scaled_sum``).
- ``position_classes`` finds the positions that must have equal mass, so that only one is stored.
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
