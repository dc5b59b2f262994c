"""The code for a table's encoding.

Beside the encoding's features, a direction may read each category's *rank*: its place among the
levels, from −1 to 1. One weight then stands for a weight on every level.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import numpy as np
import pandas as pd

from dagnorm._common.arrays import Floats
from dagnorm.tabular.compression.code import Code
from dagnorm.tabular.features.columns import Categorical
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

_SHRINKAGE = 5.0  # the ridge penalty, in rows, which keeps a rare level's rank near the middle


def _ranked_columns(encoding: Encoding) -> dict[int, Categorical]:
    """Return the columns that have a rank, by position."""
    columns = enumerate(encoding.columns)
    return {j: c for j, c in columns if isinstance(c, Categorical) and len(c.levels) > 2}


def code_for(encoding: Encoding, outputs: int) -> Code:
    """Return the code for an encoding's columns, followed by one column for each rank."""
    columns = [column for column in encoding.columns if column.size]
    ranks = len(_ranked_columns(encoding))
    sizes = [column.size for column in columns] + [1] * ranks
    one_hot = [isinstance(column, Categorical) for column in columns] + [False] * ranks
    return Code(tuple(sizes), tuple(one_hot), outputs)


def rank_weights(encoding: Encoding) -> Floats:
    """Return each rank as weights on the encoding's features. Pooled levels have rank 0."""
    ranked = _ranked_columns(encoding)
    weights = np.zeros((len(ranked), encoding.size))
    for row, (j, column) in zip(weights, ranked.items(), strict=True):
        count = len(column.levels)
        row[np.flatnonzero(encoding.owners == j)[:count]] = np.linspace(-1, 1, count)
    return weights


def decode(bits: str, encoding: Encoding, outputs: int) -> Weights:
    """Return the two-layer network that the start of ``bits`` stands for."""
    code, d = code_for(encoding, outputs), encoding.size
    ridges = code.to_network(code.decode(bits))
    directions = ridges.directions[:, :d] + ridges.directions[:, d:] @ rank_weights(encoding)
    network = Weights(NetworkSpec("two_layer", d, (len(ridges.knots),), outputs))
    parts = directions[ridges.owners], -ridges.knots, ridges.slopes.T, ridges.offsets
    return network.like(np.concatenate([part.ravel() for part in parts]) + 0.0)


def with_ranked_levels(
    encoding: Encoding, declared: Container[str], frame: pd.DataFrame, targets: Floats
) -> Encoding:
    """Sort the levels that were not declared by their effect in a linear fit to these rows.

    The order is part of the encoding, so they must be rows that the bounds leave out.
    """
    ranked = {j: c for j, c in _ranked_columns(encoding).items() if c.name not in declared}
    if not ranked:
        return encoding
    x, rows = encoding.features(encoding.read(frame)).dense(), len(frame)
    x -= x.mean(axis=0)
    levels = np.isin(encoding.owners, [*ranked])
    x[:, ~levels] *= 10  # scaled up, the other features are hardly penalised
    if rows < encoding.size:
        effects = x.T @ np.linalg.solve(x @ x.T + _SHRINKAGE * np.eye(rows), targets)
    else:
        effects = np.linalg.solve(x.T @ x + _SHRINKAGE * np.eye(encoding.size), x.T @ targets)
    columns = list(encoding.columns)
    for j, column in ranked.items():
        own = effects[encoding.owners == j][: len(column.levels)]
        main = np.linalg.svd(own, full_matrices=False)[2][0]  # among several outputs
        order = np.argsort(own @ main * np.sign(main[np.abs(main).argmax()]), kind="stable")
        columns[j] = replace(column, levels=tuple(column.levels[k] for k in order))
    return Encoding(tuple(columns))
