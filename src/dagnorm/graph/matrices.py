"""The adjacency matrix, its symbol, and the iteration of Proposition 1, as sparse matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm.graph.edges import EdgeTable

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False)
class Adjacency:
    """``A(θ, γ, σ)`` of Definition 7, as one matrix for each kind of edge.

    Entry ``(i, j)`` belongs to the edge from node j to node i, and parallel edges are summed.
    ``A @ z`` applies the nonlinear operator.
    """

    param: csr_array
    fixed: csr_array
    relu: csr_array

    def __matmul__(self, z: ArrayLike) -> NDArray[np.float64]:
        return self.param @ z + self.fixed @ z + self.relu @ np.maximum(z, 0)


def matrix(edges: EdgeTable, entries: NDArray[np.float64], kind: int | None = None) -> csr_array:
    """Put each edge's entry at (head, tail), for all edges or those of one kind."""
    from scipy.sparse import csr_array

    chosen = slice(None) if kind is None else edges.kind == kind
    places = edges.target[chosen], edges.source[chosen]
    return csr_array((entries[chosen], places), shape=(len(edges.nodes),) * 2)
