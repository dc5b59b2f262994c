"""Real models as DAGs of tensors, and the sums over their paths. Read ``query.py`` first.

A network's *symbol* is the same DAG made linear: each weight becomes its absolute value, and each
nonlinearity an affine map. Fed with ones, it gives each neuron its *mass*. The summed mass of the
outputs is the path norm. A norm is computed in four steps:

1. ``query`` asks each of the DAG's ``ops`` to add itself to a ``symbol``: a list of linear ``maps``
   that depends on shapes alone. ``position_classes`` lets positions of equal mass share one entry.
2. ``constants`` reads the current weights, and a ``rule`` turns each nonlinearity into a factor.
3. ``quick`` applies the maps to ordinary tensors, while ``tracked`` bounds the underflow error.
   Most of the time goes into the matrix products of ``contract``.
4. If that error could matter, ``sweep`` starts again with the numbers of ``scaled_sum``, whose
   range has no limit.

``core`` has the public `Network`, and ``dag`` its structure. ``attribution``, ``paths`` and
``spectral`` derive saliency, the heaviest paths and ℓ2 bounds from a query.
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
