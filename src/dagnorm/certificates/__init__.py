"""From a model and data to a `Certificate`.

`certify` is `collect`, which reads the rows once into `Statistics`, followed by `conclude`, which
applies the bounds. Call the two yourself to add up statistics from separate shards in between.
"""

from dagnorm.certificates.certificate import Bound, Certificate
from dagnorm.certificates.reading import certify, collect
from dagnorm.certificates.statements import APriori, conclude
from dagnorm.certificates.statistics import Statistics

__all__ = ["APriori", "Bound", "Certificate", "Statistics", "certify", "collect", "conclude"]
