"""The neuron level: the paper's nonlinear weighted DAG, its matrices and its sweeps."""

from dagnorm.graph.core import Graph
from dagnorm.graph.edges import FIXED, KINDS, PARAM, RELU, EdgeCounts

__all__ = ["FIXED", "KINDS", "PARAM", "RELU", "EdgeCounts", "Graph"]
