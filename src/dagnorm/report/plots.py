"""Plots of networks, certificates and fitted models.

Each function returns a Matplotlib figure, and does not touch pyplot's state. A figure shows when
it is the value of a notebook cell, and ``figure.savefig(path)`` writes it to a file.
"""

from dagnorm.report.curves import bounds
from dagnorm.report.effects import effects, explanation
from dagnorm.report.fits import importances, lambda_path
from dagnorm.report.masses import layer_masses
from dagnorm.report.matrix import adjacency
from dagnorm.report.neurons import dag, symbol

__all__ = [
    "adjacency",
    "bounds",
    "dag",
    "effects",
    "explanation",
    "importances",
    "lambda_path",
    "layer_masses",
    "symbol",
]
