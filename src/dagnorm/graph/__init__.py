"""The neuron level: the paper's nonlinear weighted DAG, its matrices and its sweeps."""

from dagnorm.graph.core import Graph
from dagnorm.graph.edges import FIXED, KINDS, PARAM, RELU, EdgeCounts
from dagnorm.graph.matrices import Adjacency
from dagnorm.graph.paths import Path

__all__ = ["FIXED", "KINDS", "PARAM", "RELU", "Adjacency", "EdgeCounts", "Graph", "Path"]
