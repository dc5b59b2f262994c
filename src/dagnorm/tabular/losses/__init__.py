"""The losses that the optimiser minimises. Read ``base.py`` first, then ``squared_error.py``.

A loss sees only arrays. `dagnorm.tabular.targets` makes those from the user's labels.
"""

from dagnorm.tabular.losses.base import Loss
from dagnorm.tabular.losses.log_loss import Logistic, Softmax
from dagnorm.tabular.losses.quantile import Pinball
from dagnorm.tabular.losses.squared_error import SquaredError
from dagnorm.tabular.losses.tweedie import TweedieDeviance

__all__ = ["Logistic", "Loss", "Pinball", "Softmax", "SquaredError", "TweedieDeviance"]
