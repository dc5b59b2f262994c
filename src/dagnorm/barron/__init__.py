"""Barron functions, and the constructions in the paper's proofs. Read ``functions`` first.

- ``functions``: `BarronFunction` (Definition 1), and sampling a network from one (Theorem 4).
- ``targets``: four such functions whose Barron norm is known exactly.
- ``construction``: `construct`, which turns a two-layer network into a deep one (Theorem 1).
- ``lemmas``: `pad` and `scale` (Lemma 1), and `decompose` (Lemma 2).
- ``rademacher``: `linear_rademacher` and `estimate_rademacher` (Definition 3).
"""

from dagnorm.barron.construction import construct
from dagnorm.barron.functions import BarronFunction
from dagnorm.barron.lemmas import Decomposition, decompose, pad, scale
from dagnorm.barron.rademacher import Complexity, estimate_rademacher, linear_rademacher
from dagnorm.barron.targets import block_ratio, cosine_ridge, squared_coordinates, squared_ridge

__all__ = [
    "BarronFunction",
    "Complexity",
    "Decomposition",
    "block_ratio",
    "construct",
    "cosine_ridge",
    "decompose",
    "estimate_rademacher",
    "linear_rademacher",
    "pad",
    "scale",
    "squared_coordinates",
    "squared_ridge",
]
