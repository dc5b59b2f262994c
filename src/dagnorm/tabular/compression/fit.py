"""`fit_compressed`: chooses starting networks and features, runs the search, decodes the best."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument
from dagnorm.tabular.compression.growth import Candidate, CodeSearch, best_of
from dagnorm.tabular.compression.ridges import Ridges, SearchRows
from dagnorm.tabular.compression.table_code import code_for, decode, rank_weights
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.context import FitContext
from dagnorm.tabular.training.descent import descend
from dagnorm.tabular.training.minimise import minimise
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.problem import Problem, lambda_grid
from dagnorm.tabular.training.surgery import embed_in_architecture
from dagnorm.tabular.training.training_set import TrainingSet
from dagnorm.tabular.training.weights import Weights

MOST_CLASSES = 32
# Rows for fitting weights and for estimating bounds, with one output. More outputs get fewer.
_FITTED_ROWS, _JUDGED_ROWS = 4000, 50_000
_LEAST_FITTED_ROWS = 1500
_MOST_FEATURES, _SCREENED_CELLS = 160, 10**7
_MOST_RELUS = 24
_FIRST_RELUS, _FIRST_WEIGHTS = 6, 12  # a starting network's width, and the weights kept per ReLU
_REGROWTHS = 2
# The compression bound's share of a certificate's δ.
_REGRESSION_SHARE, _CLASSIFICATION_SHARE = 0.4, 0.25


def fit_compressed(data: TrainingSet, context: FitContext, counted: int, delta: float) -> Model:
    """Return the decoded network with the best bound on ``counted`` rows, at this ``delta``.

    At a given λ the trained network is only pruned and rounded. Otherwise networks are grown from
    the constant, and from the best of some narrow ones along the λ path. The code holds a two-layer
    network, which is laid into a deeper architecture afterwards.
    """
    encoding = data.base_encoding
    outputs, lam = data.target.outputs, data.fixed_lambda(encoding)
    if outputs > MOST_CLASSES:
        raise DagnormError(
            f"{argument('select', 'certificate')} takes up to {MOST_CLASSES} classes, and there "
            f"are {outputs}. Use {argument('holdout', 0.2)}."
        )
    problem = data.problem(encoding, _JUDGED_ROWS // min(outputs, 5))
    spec = data.spec(encoding, "two_layer")
    first_half = context.with_time_share(0.5)
    if lam is None:
        starts = _starting_networks(
            first_half, problem, problem.constant(spec), min(spec.widths[0], _FIRST_RELUS)
        )
    else:
        starts = {lam: minimise(first_half, problem, spec, spec, lam)[0]}
    search = _make_search(
        data, encoding, problem, [*starts.values()], counted, delta, context.seed()
    )
    search = replace(search, deadline=context.deadline)
    candidates = [search.adopt(_as_ridges(start, search)) for start in starts.values()]
    if lam is None:
        promising = 1 + int(np.argmin([stop.score for stop in candidates[1:]]))
        candidates[0], candidates[promising] = (
            search.grow_from_constant(),
            search.grow(candidates[promising]),
        )
        context.advance(0.5)
    chosen = int(np.argmin([stop.score for stop in candidates]))
    best = candidates[chosen]
    if lam is None:
        for _ in range(_REGROWTHS):
            best = best_of(best, search.regrow_without_column(best))
    candidates[chosen] = search.polish(best, widen=lam is None)

    def to_weights(found: Candidate) -> Weights:
        return decode(search.code.encode(found.coded), encoding, outputs)

    described = [
        (at, it.bound, [to_weights(it)]) for at, it in zip(starts, candidates, strict=True)
    ]
    path = LambdaPath.from_stages(described, chosen, "certificate", problem.base)
    deep, code = data.spec(encoding), search.code.encode(candidates[chosen].coded)
    network = embed_in_architecture(to_weights(candidates[chosen]), deep)
    return Model(encoding, data.target, network, path, code, trained_relus=sum(deep.widths))


def _starting_networks(
    context: FitContext, problem: Problem, network: Weights, width: int
) -> dict[float, Weights]:
    """Return the constant at a large λ, and a narrow network at some smaller ones."""
    top, *levels = lambda_grid(problem, top=4)[:7]
    starts = {float(top): network}
    for k, lam in enumerate(levels):
        seconds = context.deadline.seconds_left / (len(levels) - k)
        network = descend(
            network, problem, lam, context.steps, context.seed(), widths=(width,), seconds=seconds
        )
        if k % 2:
            starts[float(lam)] = network
    return starts


def _make_search(
    data: TrainingSet,
    encoding: Encoding,
    problem: Problem,
    starts: list[Weights],
    counted: int,
    delta: float,
    seed: int,
) -> CodeSearch:
    ranks, outputs = rank_weights(encoding), data.target.outputs
    kept = _screen_features(problem, ranks, starts)
    own, ranked = kept[kept < encoding.size], kept[kept >= encoding.size] - encoding.size
    basis = np.vstack([own[:, None] == np.arange(encoding.size), ranks[ranked]])
    weights = problem.weights / problem.weights.sum()
    x = np.ascontiguousarray((problem.x @ basis.T).T, np.float64)
    many = SearchRows(x, np.ascontiguousarray(problem.targets.T), weights, problem.loss)
    few = many.first_rows(max(_FITTED_ROWS // min(outputs, 3), _LEAST_FITTED_ROWS))
    code = replace(code_for(encoding, outputs), kept=tuple(kept.tolist()))
    delta *= _REGRESSION_SHARE if many.is_regression else _CLASSIFICATION_SHARE
    most = min(data.settings.width, _MOST_RELUS)
    return CodeSearch(few, many, code, counted, delta, most, np.random.default_rng(seed))


def _screen_features(problem: Problem, ranks: Floats, starts: list[Weights]) -> NDArray[np.intp]:
    """Choose the features and ranks that the search may use.

    They are those that weigh most in the starting networks, or correlate most with the targets.
    """
    if problem.x.d + len(ranks) <= _MOST_FEATURES:
        return np.arange(problem.x.d + len(ranks))
    rows = slice(max(_SCREENED_CELLS // problem.x.d, 1000))
    x, targets = problem.x[rows].dense(), -problem.residuals(rows=rows)
    x = np.hstack([x, x @ ranks.T])
    x -= x.mean(axis=0)
    scores = np.abs(x.T @ targets).max(axis=1) / (np.linalg.norm(x, axis=0) + 1e-9)
    for masses in (start.input_masses(1) for start in starts):
        heaviest = np.argsort(-masses)[: _MOST_FEATURES // 8]
        scores[heaviest[masses[heaviest] > 0]] = np.inf
    return np.sort(np.argsort(-scores, kind="stable")[:_MOST_FEATURES])


def _as_ridges(network: Weights, search: CodeSearch) -> Ridges:
    """Keep the ReLUs and weights that vary most, and add the means of the rest to the biases."""
    (weight, bias), (outer, offsets) = network.pairs
    kept, few = np.array(search.code.kept), search.few
    whole = np.zeros((len(bias), len(kept)))
    whole[:, kept < network.spec.d] = weight[:, kept[kept < network.spec.d]]
    sizes = np.abs(whole) * few.spreads
    directions = whole * (sizes >= np.sort(sizes)[:, -_FIRST_WEIGHTS:][:, :1])
    knots = -bias - (whole - directions) @ few.x @ few.weights
    ridges = Ridges(directions, np.arange(len(bias)), knots, outer.T.copy(), offsets)
    hidden = ridges.hidden(few.x)
    swings = hidden.std(axis=1) * np.abs(outer).sum(axis=0)
    rank = swings.argsort()[::-1].argsort()  # 0 for the largest
    strong = (rank < 2 * _FIRST_RELUS) & (swings > 0)
    left = outer[:, ~strong] @ hidden[~strong] @ few.weights
    return replace(ridges, offsets=offsets + left).select(strong)
