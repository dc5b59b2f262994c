"""From a model and data to a `Certificate`.

`certify` is `collect`, which reads the rows once into `Statistics`, followed by `conclude`, which
applies the bounds. Call the two yourself to add up statistics from separate shards in between.
"""

from typing import TYPE_CHECKING

from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.records import Bound
from dagnorm.certificates.statements import APriori, conclude
from dagnorm.certificates.statistics import Statistics

__all__ = ["APriori", "Bound", "Certificate", "Statistics", "certify", "collect", "conclude"]

if TYPE_CHECKING:
    from dagnorm.certificates.reading import certify, collect
else:

    def __getattr__(name: str) -> object:  # These two load torch.
        if name not in ("certify", "collect"):
            raise AttributeError(name)
        from dagnorm.certificates import reading

        return getattr(reading, name)
