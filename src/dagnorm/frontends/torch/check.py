"""Testing a capture against its model on an input that the trace did not see."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dagnorm.errors import UnsupportedModelError, notify
from dagnorm.frontends.torch import rows
from dagnorm.frontends.torch.compare import close, is_telling, place
from dagnorm.frontends.torch.follower import Follower
from dagnorm.frontends.torch.signature import Signature
from dagnorm.frontends.torch.tracer import Tracer
from dagnorm.frontends.torch.watcher import Watcher
from dagnorm.network.constants import not_finite
from dagnorm.network.dag import Dag, as_real

_REMEDY = (
    "Its forward may use randomness, keep state between calls, or compute outside PyTorch's "
    "operators. Make it a plain function of its input."
)


class DisagreementError(UnsupportedModelError):
    """A capture that does not compute what its model does."""


class _Run(NamedTuple):
    follower: Follower
    inputs: list[Tensor]
    outputs: list[Tensor]
    healthy: bool  # the outputs neither overflow nor vanish


def check(signature: Signature, tracer: Tracer, dag: Dag, seen: Sequence[Tensor]) -> None:
    """Raise unless the DAG computes what the model does, row by row. It was traced on ``seen``."""
    whole, values = dag.whole, dag.whole.values()
    tolerance = torch.finfo(dag.dtype).eps ** 0.45
    sample = signature.sample(tracer.sandbox.registered, seed=1)

    def followed(factor: float, *, thorough: bool) -> _Run:
        inputs = [factor * x if x.is_floating_point() else x for x in sample]
        follower = Follower(tracer, whole, values, tolerance, thorough=thorough)
        outputs = follower.follow(signature, inputs)
        return _Run(follower, inputs, outputs, all(map(is_telling, outputs)))

    run = first = followed(2, thorough=False)
    if first.follower.problem or not first.healthy:
        # A small network may just be switched off on one side.
        run = followed(2 if first.healthy else -2, thorough=True)
        pairs = zip(first.outputs, run.outputs, strict=False)
        if first.healthy and not all(close(*pair, tolerance) for pair in pairs):
            raise UnsupportedModelError(f"The model disagrees with itself on one input. {_REMEDY}")
    if run.follower.problem or not run.healthy:
        own = dag.values()
        if not all(own[weight].isfinite().all() for weight in dag.weights):
            raise not_finite(own, dag.weights)
    if run.follower.problem and not _ends_agree(signature, run, seen):
        raise DisagreementError(f"{run.follower.problem} {_REMEDY}")
    if run.follower.unchecked and not run.healthy:
        notify(
            "The model's own output overflows or vanishes on a random input. The capture was "
            f"compared with it op by op up to {place(run.follower.unchecked)}; the rest is "
            "unchecked."
        )
    rows.check_apart(signature, run.follower, whole, run.inputs, run.outputs, seen, tolerance)


def _ends_agree(signature: Signature, run: _Run, seen: Sequence[Tensor]) -> bool:
    """One op may lose its digits to cancellation, which is harmless if the outputs agree.

    They must also move with the input, or they would agree with almost any DAG.
    """
    follower, tolerance = run.follower, run.follower.tolerance
    replayed = follower.dag.compute([as_real(x)[None] for x in run.inputs], follower.values)
    others = Watcher(follower.sandbox).outputs(signature, seen)
    if not run.healthy or not len(replayed) == len(others) == len(run.outputs):
        return False
    return all(
        close(ours[0], theirs, tolerance) and not close(other, theirs, 10 * tolerance)
        for ours, other, theirs in zip(replayed, others, run.outputs, strict=True)
    )
