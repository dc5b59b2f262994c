"""Fitting for the certificate: the network with the least compression bound.

``ridges`` are networks whose ReLUs share directions, and ``code`` writes them in ``arithmetic``
bits. ``rounding`` makes them codable, ``growth`` searches among them, and ``fit`` ties that to a
table.
"""

from dagnorm.tabular.compression.fit import fit_compressed
from dagnorm.tabular.compression.table_code import decode, with_ranked_levels

__all__ = ["decode", "fit_compressed", "with_ranked_levels"]
