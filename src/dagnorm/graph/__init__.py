"""`Graph`, the paper's nonlinear weighted DAG, in which each node is one neuron.

Read ``core`` first, which holds `Graph`, and then ``symbol``, which computes the path norm. An
edge runs from its *tail* (``source``) to its *head* (``target``). A *sweep* is one pass over the
edges in topological order.

- ``edges`` checks the user's edges, and ``csr`` sorts them for the sweeps.
- ``evaluate`` computes outputs and gradients, and ``paths`` lists single paths.
- ``module`` and ``first_order`` make a graph trainable in PyTorch.
- ``convert`` and ``edge_list`` convert to and from NetworkX and CSV files.
"""

from dagnorm.graph.core import Graph
from dagnorm.graph.edges import FIXED, KINDS, PARAM, RELU, EdgeCounts

__all__ = ["FIXED", "KINDS", "PARAM", "RELU", "EdgeCounts", "Graph"]
