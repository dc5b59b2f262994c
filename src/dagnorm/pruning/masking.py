"""Pruning by path mass, with a certified bound on how far the output moves."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import nn

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.declared_ranges import Range
from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm._common.magnitude import Magnitude, upper_bound
from dagnorm._common.wording import argument
from dagnorm.frontends import capture
from dagnorm.frontends.torch.capturing import signature_of
from dagnorm.graph.module import GraphModule
from dagnorm.measure.networks import MeasurableNetwork
from dagnorm.measure.subject import Measurable, Subject, measurable
from dagnorm.network.rule import Rule
from dagnorm.pruning.maskable import Excluded
from dagnorm.pruning.weights import Prunable, prunable

Allocation = Literal["layers", "global"]


@dataclass(frozen=True)
class Pruning:
    """What `prune` did."""

    output_change: Magnitude
    """A bound on ``‖f(x) − f_pruned(x)‖₁`` for every x in the declared range."""
    output_bound: Magnitude
    """A bound on ``‖f(x)‖₁`` before pruning, to compare the change with."""
    output_seen: float
    """The largest ``‖f(x)‖₁`` before pruning, over a few random corners of the range."""
    removed: int
    """The weights that this call changed to 0."""
    weights: dict[str, tuple[int, int]]
    """For each weight tensor, how many entries are not 0, and how many it has."""
    allocation: Allocation = "global"
    """The ranking that was used."""
    opened: ClassVar[bool] = False
    """Whether the model had to be opened."""
    bounded: ClassVar[bool] = True
    """Whether it has bounds. If not, reading one raises an error, and `to_json` gives None."""

    @property
    def sparsity(self) -> float:
        """The fraction of those weights that is 0, whether by this call or before it."""
        kept, total = map(sum, zip(*self.weights.values(), strict=True))
        return 1 - kept / total

    @property
    def vacuous(self) -> bool:
        """Whether the bound allows a change as large as the outputs that were seen."""
        return bool(self.output_change) and not self.output_change < self.output_seen

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain values that strict JSON can hold."""
        return {
            "output_change": self.output_change.to_json() if self.bounded else None,
            "output_bound": self.output_bound.to_json() if self.bounded else None,
            "output_seen": self.output_seen if self.bounded else None,
            "vacuous": self.vacuous if self.bounded else None,
            "removed": self.removed,
            "sparsity": self.sparsity,
            "weights": {name: {"kept": k, "total": n} for name, (k, n) in self.weights.items()},
            "allocation": self.allocation,
            "opened": self.opened,
        }


class UnboundedPruning(Pruning):
    """What `prune` did to an opened or half-precision network, for which no bound holds."""

    bounded = False

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> Any:
        if name not in ("output_change", "output_bound", "output_seen"):
            raise AttributeError(name)
        if self.opened:
            cause = (
                "the network was opened, and a bound on an opened network says nothing about the "
                "model"
            )
        else:
            cause = "no bound survives the rounding of a half-precision model"
        raise UnsupportedModelError(f"There is no {name}: {cause}. Check the pruned model on data.")

    def __repr__(self) -> str:
        return f"UnboundedPruning(removed={self.removed}, sparsity={self.sparsity:.4g})"


def prune(
    subject: Subject,
    example: Any = None,
    *,
    amount: float | None = None,
    tolerance: float | Magnitude | None = None,
    rounds: int = 1,
    x_range: Range = None,
    allocation: Allocation = "layers",
    exclude: Iterable[Excluded] | Excluded = (),
) -> Pruning:
    """Mask the weights that matter least, in place and across all layers at once.

    It removes the fraction ``amount`` of the weights that are not yet 0, or as many as keep the
    bound on the output's change within ``tolerance``; given both, whichever is fewer. With several
    ``rounds`` it scores again between steps. The bound holds for inputs in ``x_range``, by default
    [−1, 1]. A model without a path norm, such as a transformer, is opened and gets no bound.

    ``allocation="layers"`` scores each weight against the rest of its layer. ``"global"`` ranks by
    raw path mass, which keeps the bound low and can wreck a deep model; a ``tolerance`` always
    ranks so. ``exclude`` spares modules or weights, given as such or by name; ``*`` is a wildcard.

    A model gets ``torch.nn.utils.prune`` masks on the weights of its linear and convolution ops,
    and never on biases or batch norm. A `Graph` gets zeros on its trainable edges.
    """
    check_request(amount, tolerance, rounds)
    if allocation not in ("layers", "global"):
        raise DagnormError(f'{argument("allocation")} is "layers" or "global", not {allocation!r}.')
    if isinstance(subject, nn.Module) and not isinstance(subject, GraphModule):
        subject, example = capture(subject, example, unsupported="open"), None
    network = measurable(subject, example, x_range)
    if tolerance is not None:
        network.refuse_unbounded(f"Pruning by {argument('tolerance')} needs the output bound. That")
        _check_example_in_range(network)
        allocation = "global"
    if isinstance(exclude, Excluded) or not isinstance(exclude, Iterable):
        exclude = [exclude]
    weights = prunable(network, [item for item in exclude if item is not None])
    if not sum(weights.sizes.values()):
        raise DagnormError(
            "There is nothing to prune: no linear op has a trainable weight that is not excluded."
        )
    score = weights.layer_scores if allocation == "layers" else weights.scores
    start = weights.nonzero()
    kept = _prune_in_rounds(
        weights, score, start, 1.0 if amount is None else amount, tolerance, rounds
    )
    fields: dict[str, Any] = {
        "removed": int(start.sum() - kept.sum()),
        "weights": {name: (int(m.sum()), len(m)) for name, m in weights.parts(kept).items()},
        "allocation": allocation,
    }
    if not network.bounded:
        result: Pruning = UnboundedPruning(**fields, opened=bool(network.opened))
    else:
        bound, seen = network.bound(Rule("output")), _largest_output(weights.outputs())
        result = Pruning(upper_bound(weights.change(kept)), bound, seen, **fields)
    weights.apply(kept)
    return result


def _check_example_in_range(measured: Measurable) -> None:
    """Raise if the example leaves the range, as the tolerance would not hold for such inputs."""
    if not isinstance(measured, MeasurableNetwork) or measured.network.model is None:
        return
    for extent, (low, high) in zip(
        signature_of(measured.network).extents, measured.ranges, strict=True
    ):
        if extent is None:
            continue
        # The ends are rounded as the example was, so that a float32 0.1 lies within (0, 0.1).
        ends = [torch.tensor(end).to(extent.dtype) for end in (low, high)]
        if (extent[0] < ends[0]).any() or (extent[1] > ends[1]).any():
            raise DagnormError(
                f"The example has values from {extent.min():g} to {extent.max():g}, some of which "
                f"lie outside the range on which the tolerance would hold, by default −1 to 1. "
                f"Say where the inputs lie with {argument('x_range')}."
            )


def _prune_in_rounds(
    weights: Prunable,
    score: Callable[[Mask], Floats],
    kept: Mask,
    amount: float,
    tolerance: float | Magnitude | None,
    rounds: int,
) -> Mask:
    """Return the weights that are kept.

    Each round removes the same fraction of what is left, and may use an equal part of the
    tolerance.
    """
    start = int(kept.sum())
    goal = round(start * amount)
    if not goal:
        return kept
    if rounds > goal:
        raise DagnormError(
            f"At most {goal:,} weights can go, so {argument('rounds', rounds)} is more than can "
            "change anything. Ten rounds are nearly always enough."
        )
    for done in range(1, rounds + 1):
        progress = done / rounds
        target = goal if done == rounds else round(start * (1 - (1 - amount) ** progress))
        allowance = None if tolerance is None else Magnitude.of(tolerance) * progress
        removed = start - int(kept.sum())
        if target > removed:
            kept = _remove_lowest(weights, kept, score(kept), target - removed, allowance)
    return kept


def _largest_output(outputs: list[Floats]) -> float:
    """Return the largest finite ℓ1 norm of the outputs of one row."""
    sizes = np.hstack([np.abs(y).reshape(len(y), -1) for y in outputs]).sum(1, dtype=np.float64)
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _remove_lowest(
    weights: Prunable, kept: Mask, scores: Floats, most: int, allowance: Magnitude | None
) -> Mask:
    """Remove up to ``most`` weights, lowest score first, within the allowed change."""
    candidates = np.flatnonzero(kept)
    scores = scores[candidates]

    def without(count: int) -> Mask:
        if count == 0:
            return kept
        cut = np.partition(scores, count - 1)[count - 1]
        below = np.flatnonzero(scores < cut)
        # Ties go in a fixed random order. In the order of the layers, the first would be emptied.
        ties = np.random.default_rng(0).permutation(np.flatnonzero(scores == cut))
        ties = ties[: count - len(below)]
        mask = kept.copy()
        mask[candidates[below]] = mask[candidates[ties]] = False
        return mask

    if allowance is None:
        return without(most)
    fits, fails = 0, most + 1
    while fails - fits > 1:  # bisect, since the bound only grows with the count
        count = (fits + fails) // 2
        if weights.change(without(count)) <= allowance:
            fits = count
        else:
            fails = count
    return without(fits)


def check_request(amount: object, tolerance: object, rounds: object) -> None:
    """Raise if the arguments of `prune` that say how much to remove make no sense."""
    if amount is None and tolerance is None:
        raise DagnormError("Say how much to prune: an amount such as 0.9, or a tolerance.")
    if amount is not None and not (isinstance(amount, Real) and 0 <= float(amount) <= 1):
        raise DagnormError(f"The amount is a fraction from 0 to 1, such as 0.9, not {amount!r}.")
    number = isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf
    if not (tolerance is None or number or isinstance(tolerance, Magnitude)):
        raise DagnormError(f"The tolerance must be finite and at least 0, not {tolerance!r}.")
    if not isinstance(rounds, Integral) or int(rounds) < 1:
        raise DagnormError(f"The rounds must be a whole number, at least 1, not {rounds!r}.")
