"""What a model predicts: a mean, a rate, a quantile or a class. Read ``base.py`` first.

To add a kind, write its `Target` and list it in `TARGETS`. Give it a loss in ``tabular/losses``,
and its words in ``report/loss_wording.py``.
"""

from typing import Any

from dagnorm.tabular.targets.base import Target
from dagnorm.tabular.targets.classes import ManyClasses, TwoClasses
from dagnorm.tabular.targets.numbers import Mean, NumberTarget
from dagnorm.tabular.targets.quantile import Quantile
from dagnorm.tabular.targets.tweedie import Gamma, Poisson, Tweedie

__all__ = [
    "REGRESSION_TARGETS",
    "ManyClasses",
    "Mean",
    "NumberTarget",
    "Quantile",
    "Target",
    "Tweedie",
    "TwoClasses",
]

TARGETS: dict[str, type[Target]] = {
    kind.name: kind for kind in (Mean, Poisson, Gamma, Tweedie, Quantile, TwoClasses, ManyClasses)
}
REGRESSION_TARGETS = {
    name: kind for name, kind in TARGETS.items() if issubclass(kind, NumberTarget)
}


def target_from_json(document: dict[str, Any]) -> Target:
    fields = dict(document)
    return TARGETS[fields.pop("name")].from_json(fields)
