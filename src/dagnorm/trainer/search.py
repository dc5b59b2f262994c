"""Fitting for accuracy: at a given λ, or by cross-validation."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.features.encoding import Encoding
from dagnorm.trainer.context import Trainer, ladder
from dagnorm.trainer.effects import effects, sample_rows
from dagnorm.trainer.minimise import minimise
from dagnorm.trainer.problem import MOST_STEPS, Regulariser
from dagnorm.trainer.surgery import laid_out, on_other_inputs, weighted_sum
from dagnorm.trainer.training_set import SEARCH_ROWS, Trained, TrainingSet
from dagnorm.trainer.validation import Walk, blend


class _Style(NamedTuple):
    """How one search is regularised. The values were chosen on public tables.

    Attributes:
        ramp_price: What a ramp's paths cost, where those of the column's line cost 1.
        sharpness: A column's paths cost its effect in the last search to this negative power.
        top: Where the path starts, as `ladder` takes it. Higher prices need a lower start.
        effort: The share of the usual steps that each stage takes.
    """

    dropout: float
    decay: float
    ramp_price: float
    sharpness: float
    top: float
    effort: float = 1.0


_SMOOTH = _Style(dropout=0.1, decay=0.2, ramp_price=1.5, sharpness=0, top=0.5, effort=0.7)
_SHARP = (
    _Style(dropout=0, decay=0.02, ramp_price=3, sharpness=0.3, top=0.2),
    _Style(dropout=0, decay=0, ramp_price=5, sharpness=1, top=0.1),
)
_BIAS_PRICE = 0.2  # ramps start at −1, which biases must undo
_OUTER_PRESSURE = 0.2
_FINE_COLUMNS, _FINE_RAMPS, _COARSE_RAMPS = 12, 64, 12
_FAINT = 0.01  # a column is left out below this share of the strongest one's effect


class _Search(NamedTuple):
    """A walk along the λ path on one refinement of the encoding."""

    encoding: Encoding
    walk: Walk

    def effects(self) -> Floats:
        """Return each column's effect in each fold's network, as a share of the largest."""
        rows = self.walk.problem.x
        x = rows[sample_rows(len(rows), self.encoding)].dense().astype(np.float64)
        found = np.array([effects(self.encoding, member, x) for member in self.walk.best.members])
        largest = found.max(axis=1, keepdims=True)
        usable = np.tile([column.size > 0 for column in self.encoding.columns], (len(found), 1))
        return np.divide(found, largest, out=usable.astype(float), where=largest > 0)


def train(data: TrainingSet, trainer: Trainer, encoding: Encoding, *, refine: bool) -> Trained:
    """Minimise J at a fixed λ with one network, or else search by cross-validation."""
    if (lam := data.fixed_lambda(encoding)) is None and len(data) > 1:
        return _validated(data, trainer, encoding, refine)
    spec, shallow = data.spec(encoding), data.spec(encoding, "two_layer")
    network, path = minimise(trainer, data.problem(encoding), shallow, spec, lam or 0.0)
    return Trained(encoding, network, path, sum(spec.widths))


def _validated(data: TrainingSet, trainer: Trainer, encoding: Encoding, refine: bool) -> Trained:
    """Search three times, and blend what validates best. Ramps are added if it may ``refine``.

    The first search suits many weak columns. Each later one favours the columns that had most
    effect in the one before, and gives them fine ramps, which suits steps and few strong columns.
    """
    folds, count = int(data.folds.max()) + 1, len(encoding.columns)
    coarse = _COARSE_RAMPS if count <= 30 else _COARSE_RAMPS // 3 if count <= 200 else 0
    smooth = encoding.refined(data.values, [coarse * refine] * count)
    searches = [_search(data, trainer, smooth, _SMOOTH, np.ones((folds, count)))]
    shallow = data.spec(smooth, "two_layer")
    if data.settings.steps is None and searches[0].walk.wants_more_steps(trainer, shallow):
        trainer = replace(trainer, steps=MOST_STEPS)
        searches = [_search(data, trainer, smooth, _SMOOTH, np.ones((folds, count)))]
    for style in _SHARP:
        found = searches[-1].effects()
        fine = encoding.refined(data.values, _ramps(found.mean(axis=0), refine))
        searches.append(_search(data, trainer, fine, style, found))

    shares, mixture = blend([search.walk for search in searches])
    if len(data.spec(encoding).widths) > 1:
        deep = _deepened(data, trainer, searches[int(shares.argmax())])
        with_deep = blend([search.walk for search in (*searches, deep)])
        if with_deep[1].beats(mixture):
            searches, (shares, mixture) = [*searches, deep], with_deep
    return _joined(data, trainer, encoding, searches, shares, mixture.outputs)


def _ramps(found: Floats, refine: bool) -> list[int | None]:
    """Give the columns with most effect most ramps, and leave out those with next to none."""
    ranks = np.argsort(np.argsort(-found, kind="stable"))
    tiers = [ranks < _FINE_COLUMNS, ranks < 2 * _FINE_COLUMNS]
    counts = (refine * np.select(tiers, [_FINE_RAMPS, _COARSE_RAMPS], 0)).tolist()
    faint = (found < _FAINT) & (ranks > 0)
    return [None if out else count for count, out in zip(counts, faint, strict=True)]


def _search(
    data: TrainingSet, trainer: Trainer, encoding: Encoding, style: _Style, found: Floats
) -> _Search:
    """Walk the path. Each fold prices the columns by what it ``found`` without its own rows."""
    problem, spec = data.problem(encoding, SEARCH_ROWS), data.spec(encoding, "two_layer")
    prices = ((found + 2 * _FAINT) ** -style.sharpness)[:, encoding.owners]
    for start, stop in problem.x.spans:
        prices[:, start + 1 : stop] *= style.ramp_price
    common = _BIAS_PRICE, _OUTER_PRESSURE, style.dropout, style.decay
    regularisers = [Regulariser(own, *common) for own in prices]
    trainer = replace(trainer, steps=math.ceil(trainer.steps * style.effort))
    walk = Walk(problem, data.folds[:SEARCH_ROWS], regularisers)
    return _Search(encoding, walk.take(trainer, spec, ladder(problem, style.top)))


def _deepened(data: TrainingSet, trainer: Trainer, search: _Search) -> _Search:
    """Lay a search's networks into the deep architecture, and walk on from their λ."""
    spec = data.spec(search.encoding)
    walk = search.walk.laid_into(spec)
    before, levels = walk.stops[: walk.chosen], [walk.best.lam / 2**stage for stage in range(4)]
    deep = replace(walk, stops=before).take(trainer, spec, levels, walk.best.members)
    return _Search(search.encoding, deep)


def _joined(
    data: TrainingSet,
    trainer: Trainer,
    plain: Encoding,
    searches: list[_Search],
    shares: Floats,
    left_out: Floats,
) -> Trained:
    """Train the chosen networks on all rows, and add them up to one."""
    chosen = [(search, share) for search, share in zip(searches, shares, strict=True) if share]
    encoding = reduce(Encoding.merged, [search.encoding for search, _ in chosen], plain)
    spec, networks, factors = data.spec(encoding), [], []
    for (own, walk), share in chosen:
        whole = walk.problem if len(data) <= SEARCH_ROWS else data.problem(own)
        for member in walk.finish(trainer, whole):
            member = on_other_inputs(member, partial(own.convert, finer=encoding))
            networks.append(laid_out(member, spec))
            factors.append(share / len(walk.regularisers))
    network = weighted_sum(networks, factors)
    path = searches[int(shares.argmax())].walk.laid_into(spec).path()
    return Trained(encoding, network, path, len(networks) * sum(spec.widths), left_out)
