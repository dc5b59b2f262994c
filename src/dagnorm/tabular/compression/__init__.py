"""Fitting a network that can be written in few bits, so that its compression bound is small.

That bound holds on the training rows, and grows with the training loss and with the length of the
network's code. This package searches for the best trade between the two. Read ``fit`` first.

- ``ridges``: the networks searched, whose ReLUs share a few directions.
- ``code``: writes such a network as bits, with the coder in ``arithmetic``.
- ``table_code``: the code for a table's columns, and decoding a stored model.
- ``rounding``: rounds real weights to ones with a short code.
- ``growth``: the search, which adds one ReLU at a time.
"""

from dagnorm.tabular.compression.fit import fit_compressed
from dagnorm.tabular.compression.table_code import decode, with_ranked_levels

__all__ = ["decode", "fit_compressed", "with_ranked_levels"]
