"""The paper's four architectures (equations 1 to 4), and its two assumptions."""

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
