"""The tensor level: real models as DAGs of ops, and the sweep of their symbol.

``ops`` describe themselves to a ``symbol``, which is made of a few linear ``maps``. A ``sweep``
pushes a ``scaled_sum`` through it, and a ``query`` puts one question to it.
"""

from dagnorm.network.core import Network
from dagnorm.network.rule import ActivationRule

__all__ = ["ActivationRule", "Network"]
