"""The whole search on a table: where it starts, which features it sees, and what it returns."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument
from dagnorm.tabular.compression.growth import Found, Search, best_of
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
_FITTED_ROWS, _JUDGED_ROWS = 4000, 50_000
_FEATURES, _SCREENED_CELLS = 160, 10**7
_MOST_RELUS, _FIRST_RELUS, _FIRST_WEIGHTS = 24, 6, 12
_REGROWTHS = 2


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
    if lam is None:
        starts = _starts(
            context, problem, problem.constant(spec), min(spec.widths[0], _FIRST_RELUS)
        )
    else:
        starts = {lam: minimise(context, problem, spec, spec, lam)[0]}
    search = _search(data, encoding, problem, [*starts.values()], counted, delta, context.seed())
    stops = [search.adopted(_as_ridges(start, search)) for start in starts.values()]
    if lam is None:
        promising = 1 + int(np.argmin([stop.score for stop in stops[1:]]))
        stops[0], stops[promising] = search.from_nothing(), search.grown(stops[promising])
        context.advance(0.5)
    chosen = int(np.argmin([stop.score for stop in stops]))
    for _ in range(_REGROWTHS if lam is None else 0):
        stops[chosen] = best_of(stops[chosen], search.regrow_without_column(stops[chosen]))
    stops[chosen] = search.polished(stops[chosen], widen=lam is None)

    def decoded(found: Found) -> Weights:
        return decode(search.code.encode(found.coded), encoding, outputs)

    described = [(at, it.bound, [decoded(it)]) for at, it in zip(starts, stops, strict=True)]
    path = LambdaPath.from_stages(described, chosen, "certificate", problem.base)
    deep, code = data.spec(encoding), search.code.encode(stops[chosen].coded)
    network = embed_in_architecture(decoded(stops[chosen]), deep)
    return Model(encoding, data.target, network, path, code, trained_relus=sum(deep.widths))


def _starts(
    context: FitContext, problem: Problem, network: Weights, width: int
) -> dict[float, Weights]:
    """Return the constant at a large λ, and a narrow network at some smaller ones."""
    top, *levels = lambda_grid(problem, top=4)[:7]
    starts = {float(top): network}
    for k, lam in enumerate(levels):
        network = descend(network, problem, lam, context.steps, context.seed(), widths=(width,))
        if k % 2:
            starts[float(lam)] = network
    return starts


def _search(
    data: TrainingSet,
    encoding: Encoding,
    problem: Problem,
    starts: list[Weights],
    counted: int,
    delta: float,
    seed: int,
) -> Search:
    ranks, outputs = rank_weights(encoding), data.target.outputs
    kept = _screened(problem, ranks, starts)
    own, ranked = kept[kept < encoding.size], kept[kept >= encoding.size] - encoding.size
    basis = np.vstack([own[:, None] == np.arange(encoding.size), ranks[ranked]])
    weights = problem.weights / problem.weights.sum()
    x = np.ascontiguousarray((problem.x @ basis.T).T, np.float64)
    many = SearchRows(x, np.ascontiguousarray(problem.targets.T), weights, problem.loss)
    few = many.first_rows(max(_FITTED_ROWS // min(outputs, 3), 1500))
    code = replace(code_for(encoding, outputs), kept=tuple(kept.tolist()))
    delta *= 0.4 if many.is_regression else 0.25  # the compression bound's share of it
    most = min(data.settings.width, _MOST_RELUS)
    return Search(few, many, code, counted, delta, most, np.random.default_rng(seed))


def _screened(problem: Problem, ranks: Floats, starts: list[Weights]) -> NDArray[np.intp]:
    """Choose features and ranks: those that the starts lean on, or that go with the targets."""
    if problem.x.d + len(ranks) <= _FEATURES:
        return np.arange(problem.x.d + len(ranks))
    rows = slice(max(_SCREENED_CELLS // problem.x.d, 1000))
    x, targets = problem.x[rows].dense(), -problem.residuals(rows=rows)
    x = np.hstack([x, x @ ranks.T])
    x -= x.mean(axis=0)
    scores = np.abs(x.T @ targets).max(axis=1) / (np.linalg.norm(x, axis=0) + 1e-9)
    for masses in (start.input_masses(1) for start in starts):
        heaviest = np.argsort(-masses)[: _FEATURES // 8]
        scores[heaviest[masses[heaviest] > 0]] = np.inf
    return np.sort(np.argsort(-scores, kind="stable")[:_FEATURES])


def _as_ridges(network: Weights, search: Search) -> Ridges:
    """Keep the ReLUs and the weights that vary most. Those dropped leave their means behind."""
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
    strong = (swings.argsort()[::-1].argsort() < 2 * _FIRST_RELUS) & (swings > 0)
    left = outer[:, ~strong] @ hidden[~strong] @ few.weights
    return replace(ridges, offsets=offsets + left).only(strong)
