"""The paper's four architectures (equations 1 to 4) as torch modules, and its two assumptions.

Read ``plain`` first, for `TwoLayer` and `FullyConnected`, and then ``shortcut``, for `ResNet` and
`DenseNet`. ``base`` has what they share, and ``neurons`` converts one to a `Graph`.
``assumptions`` has the two checks, and ``recognise`` finds the layers of a bare graph for them.
"""

from dagnorm.architectures.assumptions import (
    AssumptionCheck,
    check_assumption_1,
    check_assumption_2,
)
from dagnorm.architectures.base import Architecture
from dagnorm.architectures.plain import FullyConnected, TwoLayer
from dagnorm.architectures.shortcut import DenseNet, ResNet, ShortcutNetwork

__all__ = [
    "Architecture",
    "AssumptionCheck",
    "DenseNet",
    "FullyConnected",
    "ResNet",
    "ShortcutNetwork",
    "TwoLayer",
    "check_assumption_1",
    "check_assumption_2",
]
