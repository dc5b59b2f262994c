"""The tensor level: real models as DAGs of ops, and the sweep of their symbol.

``ops`` describe themselves to a ``symbol``, which is made of a few linear ``maps``. A ``query``
puts one question to it. ``quick`` answers on ``tracked`` tensors where their range suffices, and
``sweep`` on a ``scaled_sum``, whose range has no limit. ``spectral`` carries Euclidean lengths.
"""

from dagnorm.network.core import Network
from dagnorm.network.rule import ActivationRule

__all__ = ["ActivationRule", "Network"]
