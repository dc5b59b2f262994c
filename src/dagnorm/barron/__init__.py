"""Barron space, and the constructions in the paper's proofs.

- Definition 1: `BarronFunction`, and four targets whose Barron norm is known exactly.
- Theorem 4: `BarronFunction.sample`. Theorem 1: `construct`.
- Lemma 1: `pad` and `scale`. Lemma 2: `decompose`.
- Definition 3: `linear_rademacher` and `estimate_rademacher`.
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
