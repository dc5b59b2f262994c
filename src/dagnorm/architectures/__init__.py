"""The paper's four architectures (equations 1 to 4), and its two assumptions."""

from dagnorm.architectures.base import Architecture
from dagnorm.architectures.plain import FullyConnected, TwoLayer
from dagnorm.architectures.shortcut import DenseNet, ResNet, ShortcutNetwork

__all__ = ["Architecture", "DenseNet", "FullyConnected", "ResNet", "ShortcutNetwork", "TwoLayer"]
