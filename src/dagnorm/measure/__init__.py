"""Norms, Lipschitz bounds, saliency and pruning, for graphs and networks alike."""

from dagnorm.measure.breakdown import heaviest_paths, layer_masses, saliency, summary
from dagnorm.measure.extremes import output_range
from dagnorm.measure.lipschitz import lipschitz_bound
from dagnorm.measure.norms import output_bound, path_norm, weighted_path_norm
from dagnorm.measure.pruning import Pruning, prune
from dagnorm.measure.radius import certified_radius
from dagnorm.measure.results import HeavyPath, LayerMass, Summary

__all__ = [
    "HeavyPath",
    "LayerMass",
    "Pruning",
    "Summary",
    "certified_radius",
    "heaviest_paths",
    "layer_masses",
    "lipschitz_bound",
    "output_bound",
    "output_range",
    "path_norm",
    "prune",
    "saliency",
    "summary",
    "weighted_path_norm",
]
