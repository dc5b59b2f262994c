"""Deciding which rare levels of a category the model keeps.

A rare level may be personal, such as an email address, and a model names every level that it
keeps. So a small network is first cross-validated without the rare levels. They are kept only if
its residuals show that they matter. The others are read like a category that was never seen.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm.tabular.features.columns import Categorical, Unused
from dagnorm.tabular.features.encoding import Encoding, most_features
from dagnorm.tabular.training import candidates
from dagnorm.tabular.training.context import FitContext
from dagnorm.tabular.training.training_set import SEARCH_ROWS, TrainingSet

Codes = NDArray[np.intp]

_COMMON_SHARE = 0.05  # a level with more than this share of the rows is never rare
_COMMON_ROWS = 20  # nor is one with this many rows, in a column of few levels
_MANY_LEVELS = 100  # a column with more may identify people, however many rows each has
SIGNIFICANT = 3.0  # standard deviations
_FEW_LEVELS = 30  # up to this many rare levels are also tested one by one
_SHUFFLES = 200
_TIME_SHARE = 0.3  # of a time limit


def drop_rare_levels(data: TrainingSet, context: FitContext, columns: Sequence[int]) -> Encoding:
    """Return the encoding without those rare levels of these columns that do not matter.

    The base encoding must know every level that those columns have in the training rows. The
    result stays within the limit on features.
    """
    encoding, limit = data.base_encoding, most_features(len(data.y))
    codes = {j: data.values[j][data.rows].astype(np.intp) for j in columns}
    kept: dict[int, Mask] = {}  # by column, a mark for each level
    testable: dict[int, Mask] = {}
    for j in columns:
        is_repeated = is_in_several_folds(codes[j], data.folds)
        kept[j] = _is_common(codes[j], is_repeated)
        is_testable = is_repeated & ~kept[j]
        if is_testable.any():
            testable[j] = is_testable
    common = _keep_levels(encoding, codes, kept, limit)
    if not testable:
        return common

    context = context.with_time_share(_TIME_SHARE)
    residuals = _residuals_without_rare_levels(data, context, common)
    if context.deadline.has_passed:  # a network that had no time to learn is no test
        return common
    folds, rng = data.folds[:SEARCH_ROWS], np.random.default_rng(context.seed())
    # Columns with fewer levels go first, and the effect of each is taken out of the residuals.
    # Otherwise a customer's email address would get the credit for the effect of their postcode.
    for j in sorted(testable, key=lambda j: len(kept[j])):
        levels = codes[j][:SEARCH_ROWS]
        rare_rows = testable[j][levels]
        if not rare_rows.any():
            continue
        levels = levels[rare_rows]
        if agreement(levels, folds[rare_rows], residuals[rare_rows]) > SIGNIFICANT:
            kept[j][:] = True
            counts = np.bincount(levels)[levels, None]
            residuals[rare_rows] -= sum_by_code(levels, residuals[rare_rows])[levels] / counts
        elif testable[j].sum() <= _FEW_LEVELS:
            kept[j][_outstanding_levels(levels, rare_rows, residuals, rng)] = True
    return _keep_levels(encoding, codes, kept, limit)


def is_in_several_folds(codes: Codes, folds: Codes) -> Mask:
    """Mark the levels that validation can judge. One that lies within one group is not."""
    one_fold = np.zeros(codes.max() + 1, np.intp)
    one_fold[codes] = folds
    return np.bincount(codes, folds != one_fold[codes]) > 0


def _is_common(codes: Codes, is_repeated: Mask) -> Mask:
    counts = np.bincount(codes)
    is_common = counts > _COMMON_SHARE * len(codes)
    if len(counts) <= _MANY_LEVELS:
        is_common |= is_repeated & (counts >= _COMMON_ROWS)
    return is_common


def _keep_levels(
    encoding: Encoding, codes: Mapping[int, Codes], kept: Mapping[int, Mask], limit: int
) -> Encoding:
    """Return the encoding with only the ``kept`` levels. Past the ``limit``, the rarest go."""
    columns = list(encoding.columns)
    room = limit - encoding.size
    for j, is_kept in kept.items():
        column = columns[j]
        assert isinstance(column, Categorical)
        known = column.levels + column.pooled
        # The level for a missing value reveals nothing personal, so it always stays.
        is_named = is_kept | np.array([level is None for level in known])
        positions = np.flatnonzero(is_named)[: column.size + room]
        rare_share = float(np.mean(~np.isin(codes[j], positions)))
        levels = tuple(known[k] for k in positions)
        columns[j] = Categorical(column.name, levels, rare_share=rare_share)
        if not levels:
            columns[j] = Unused(column.name)
        room += column.size - len(levels)
    if not any(column.size for column in columns):  # a network needs at least one feature
        j = min(kept)
        columns[j] = Categorical(columns[j].name, (None,), rare_share=1.0)
    return Encoding(tuple(columns))


def _residuals_without_rare_levels(
    data: TrainingSet, context: FitContext, common: Encoding
) -> Floats:
    """Return each row's weighted residuals, from a network that trained on the other half."""
    values = list(data.values)
    for j, (old, new) in enumerate(zip(data.base_encoding.columns, common.columns, strict=True)):
        if isinstance(old, Categorical) and isinstance(new, Categorical) and old != new:
            values[j] = new.positions(old.levels + old.pooled)[values[j].astype(np.intp)]
    halves = replace(data, values=values, folds=data.folds % 2).subset(slice(SEARCH_ROWS))
    encoding = common.refine(halves.training_values(), candidates.smooth_ramps(common))
    problem = halves.problem(encoding)
    outputs = candidates.smooth(context, problem, halves.spec(encoding, "two_layer")).outputs
    return problem.residuals(outputs).astype(float) * problem.weights[:, None]


def sum_by_code(codes: Codes, residuals: Floats) -> Floats:
    """Add up the residuals of each level, as (levels, outputs)."""
    return np.column_stack([np.bincount(codes, output) for output in residuals.T])


def agreement(codes: Codes, folds: Codes, residuals: Floats) -> float:
    """Measure, in standard deviations, how alike the residuals of rows that share a level are.

    It adds up their products over all pairs of such rows in different folds. Rows of one group
    share a fold, so what they have in common does not count.
    """
    cells = np.unique(codes * (folds.max() + 1) + folds, return_inverse=True)[1]
    level_of_cell = np.zeros(cells.max() + 1, np.intp)
    level_of_cell[cells] = codes
    sums = sum_by_code(cells, residuals - residuals.mean(axis=0))
    total = (sum_by_code(level_of_cell, sums) ** 2).sum() - (sums**2).sum()
    # Chance gives each product a variance of its own square. Several outputs count as independent.
    variance = 2 * ((sum_by_code(level_of_cell, sums**2) ** 2).sum() - (sums**4).sum())
    if residuals.shape[1] > 1:  # the residuals of classes add up to 0, which at most doubles it
        variance *= residuals.shape[1] / (residuals.shape[1] - 1)
    return float(total / math.sqrt(variance)) if variance > 0 else 0.0


def _outstanding_levels(
    codes: Codes, rare_rows: Mask, residuals: Floats, rng: np.random.Generator
) -> Codes:
    """Return the rare levels whose residuals lie further out than any do among random rows.

    ``codes`` holds the level of each of the ``rare_rows``.
    """
    levels, codes, counts = np.unique(codes, return_inverse=True, return_counts=True)
    centred = residuals - residuals.mean(axis=0)
    starts = counts.cumsum() - counts

    def distances(rows: Codes) -> Floats:
        """Take rows that are sorted by level."""
        return (np.add.reduceat(centred[rows], starts) ** 2).sum(axis=1) / counts

    found = distances(np.flatnonzero(rare_rows)[np.argsort(codes, kind="stable")])
    largest_by_chance = 0.0
    for _ in range(_SHUFFLES):
        drawn = rng.choice(len(centred), len(codes), replace=False)
        largest_by_chance = max(largest_by_chance, distances(drawn).max())
        if largest_by_chance >= found.max():  # usually after a few draws
            break
    return levels[found > largest_by_chance]
