"""Minimising J at a given λ, with one network of any architecture."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from dagnorm.tabular.training.context import FitContext
from dagnorm.tabular.training.descent import descend, steps_to_read_twice
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.problem import Problem, lambda_grid
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import embed_in_architecture, path_price
from dagnorm.tabular.training.weights import Weights

_DEEP_ROUNDS = 3  # runs at the final λ, each of which may add neurons
_FINAL_STEPS = 3  # times the usual steps
_SHALLOW_TIME_SHARE = 0.3  # of a time limit, if a deep network follows
_LARGEST_RATIO = 1e12  # so that its square is finite


def zero_network_limit(problem: Problem, lam: float) -> float:
    """Return the number of rows up to which the zero network is sure to minimise J.

    No network gains more than ``P · mean |residual|`` on it, and each pays ``λ P/√n``.
    """
    residuals = problem.residuals(np.zeros(1))
    gain = float(np.average(np.abs(residuals).max(axis=1), weights=problem.weights))
    if gain == 0:
        return math.inf
    return min(lam / gain, _LARGEST_RATIO) ** 2


def minimise(
    context: FitContext, problem: Problem, shallow: NetworkSpec, spec: NetworkSpec, lam: float
) -> tuple[Weights, LambdaPath]:
    """Return the best network of this ``spec`` that was found, and the path to it.

    A ``shallow`` network is trained first. A deep one starts from it, at the same J, and also from
    nothing. The lowest J is kept, so depth never makes the result worse.
    """
    price = path_price(spec, problem.base)
    if problem.n <= zero_network_limit(problem, lam):
        network = problem.constant(spec).scale_outputs(0.0)
        only_stage = lam, problem.risk(network), [network]
        return network, LambdaPath.from_stages([only_stage], 0, "training", 1)

    # The shallow network's norm grows by `price` in the deep one, so its λ is that much larger.
    # Above the level of noise no random neuron pays for itself, so even a larger λ starts there.
    first, *lower = lambda_grid(problem, top=1)
    levels = [first, *(level for level in lower if level > lam * price)]
    network, stages = problem.constant(shallow), []
    deadline = context.deadline.after_share(_SHALLOW_TIME_SHARE if len(spec.widths) > 1 else 1)
    for stage, level in enumerate([*levels, lam * price]):
        steps = context.steps if stage < len(levels) else _final_steps(context, problem)
        seconds = deadline.seconds_left / (len(levels) + 1 - stage)
        network = descend(
            network, problem, level, steps, context.seed(), widths=shallow.widths, seconds=seconds
        )
        stages.append((level / price, embed_in_architecture(network, spec)))
        context.advance(1 / (len(levels) + 1))

    _, embedded = stages.pop()
    found = [embedded]
    if len(spec.widths) > 1:
        found += _train_deep(context, problem, embedded, spec, lam)
    best = min(found, key=partial(problem.objective, lam=lam))
    stages = [(at, one) for at, one in stages if at > lam]
    stages.append((lam, best))
    described = [(at, problem.risk(one), [one]) for at, one in stages]
    return best, LambdaPath.from_stages(described, len(stages) - 1, "training", problem.base)


def _final_steps(context: FitContext, problem: Problem) -> int:
    return max(_FINAL_STEPS * context.steps, steps_to_read_twice(problem.n))


def _train_deep(
    context: FitContext, problem: Problem, start: Weights, spec: NetworkSpec, lam: float
) -> list[Weights]:
    """Train two deep networks: one from ``start``, and one from the constant.

    The second is not tied to the shallow network's layout, so it can use its later layers freely.
    """
    price = path_price(spec, problem.base)
    larger = [level / price for level in lambda_grid(problem, top=1) if level > lam * price]
    train = partial(
        _train_along_path,
        problem,
        spec,
        steps=context.steps,
        final_steps=_final_steps(context, problem),
        seconds=context.seconds_for_each(2),
    )
    from_start = partial(train, start, [lam] * _DEEP_ROUNDS, seed=context.seed())
    from_constant = partial(train, problem.constant(spec), [*larger, lam, lam], seed=context.seed())
    return context.run_all([from_start, from_constant])


def _train_along_path(
    problem: Problem,
    spec: NetworkSpec,
    network: Weights,
    levels: list[float],
    steps: int,
    final_steps: int,
    seconds: float,
    seed: int,
) -> Weights:
    run = partial(descend, problem=problem, seconds=seconds / (len(levels) + 1))
    for stage, level in enumerate(levels, 1):
        network = run(network, lam=level, steps=steps, seed=seed + stage, widths=spec.widths)
    return run(network, lam=levels[-1], steps=final_steps, seed=seed)
