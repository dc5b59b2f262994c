"""From a model and data to a `Certificate`.

`certify` is `collect`, which reads the rows once into `Statistics`, followed by `conclude`, which
applies the bounds. Call the two yourself to add up statistics from separate shards in between.

Read ``reading.py`` first: it has `certify` and `collect`. ``statements.py`` has `conclude`,
``eligibility.py`` decides whether rows count for a guarantee, and ``display.py`` words the result.
For a model in use, ``totals.py``, ``checks.py`` and ``segments.py`` add to it, and
``monitoring.py`` words what they add.
"""

from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.reading import certify, collect, collect_predictions, collect_training
from dagnorm.certificates.records import Bound
from dagnorm.certificates.risk_bounds import APriori
from dagnorm.certificates.setting import Norms
from dagnorm.certificates.statements import conclude
from dagnorm.certificates.statistics import Statistics

__all__ = [
    "APriori",
    "Bound",
    "Certificate",
    "Norms",
    "Statistics",
    "certify",
    "collect",
    "collect_predictions",
    "collect_training",
    "conclude",
]
