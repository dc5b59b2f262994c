"""Global pruning by saliency, with a certified bound on how far the output moves."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError
from dagnorm.magnitude import Magnitude
from dagnorm.measure.prunable import Mask, Prunable
from dagnorm.measure.subject import Subject, measurable
from dagnorm.network.rule import Rule
from dagnorm.ranges import Range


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
    """The weights masked by this call."""
    weights: dict[str, tuple[int, int]]
    """For each weight tensor, how many entries are still unmasked, and how many it has."""

    @property
    def sparsity(self) -> float:
        """The masked fraction of those weights, earlier masks included."""
        kept, total = map(sum, zip(*self.weights.values(), strict=True))
        return 1 - kept / total

    @property
    def vacuous(self) -> bool:
        """Whether the bound allows a change as large as the outputs that were seen."""
        return bool(self.output_change) and not self.output_change < self.output_seen

    def to_json(self) -> dict[str, Any]:
        return {
            "output_change": self.output_change.to_json(),
            "output_bound": self.output_bound.to_json(),
            "output_seen": self.output_seen,
            "vacuous": self.vacuous,
            "removed": self.removed,
            "sparsity": self.sparsity,
            "weights": {name: {"kept": k, "total": n} for name, (k, n) in self.weights.items()},
        }


def prune(
    subject: Subject,
    example: Any = None,
    *,
    amount: float | None = None,
    tolerance: float | Magnitude | None = None,
    rounds: int = 1,
    x_range: Range = None,
) -> Pruning:
    """Mask the weights that carry least mass, in place and across all layers at once.

    It removes the fraction ``amount`` of the weights not yet masked, or as many as keep the bound
    on the output's change within ``tolerance``; given both, whichever is fewer. With several
    ``rounds`` it scores again between steps. The bound holds for inputs in ``x_range``, by
    default [−1, 1].

    A model gets ``torch.nn.utils.prune`` masks on the weights of its linear and convolution ops,
    and never on biases or batch norm. A `Graph` gets zeros on its trainable edges.
    """
    check_request(amount, tolerance, rounds)
    network = measurable(subject, example, x_range)
    weights = network.prunable()
    if not sum(weights.sizes.values()):
        raise DagnormError("There is nothing to prune: no linear op has a trainable weight.")
    kept = weights.unmasked()
    start, output_bound = int(kept.sum()), network.mass(Rule("output"))
    for done in range(1, rounds + 1):
        # Each round removes the same fraction of what is left, and may spend an equal allowance.
        fraction = 1 - (1 - (1.0 if amount is None else amount)) ** (done / rounds)
        most = round(start * (amount if amount and done == rounds else fraction))
        allowance = None if tolerance is None else Magnitude.of(tolerance) * (done / rounds)
        kept = _step(weights, kept, most - (start - int(kept.sum())), allowance)
    change, seen = weights.change(kept), _largest(weights.outputs())
    weights.apply(kept)
    counts = {name: (int(part.sum()), len(part)) for name, part in weights.parts(kept).items()}
    return Pruning(change, output_bound, seen, start - int(kept.sum()), counts)


def _largest(outputs: list[Floats]) -> float:
    sizes = np.hstack([np.abs(y).reshape(len(y), -1) for y in outputs]).sum(1, dtype=np.float64)
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _step(weights: Prunable, kept: Mask, most: int, allowance: Magnitude | None) -> Mask:
    """Remove up to ``most`` more weights, lightest first."""
    if most <= 0:
        return kept
    candidates = np.flatnonzero(kept)
    scores = weights.scores(kept)[candidates]

    def without(count: int) -> Mask:
        if count == 0:
            return kept
        cut = np.partition(scores, count - 1)[count - 1]
        below = np.flatnonzero(scores < cut)
        ties = np.flatnonzero(scores == cut)[: count - len(below)]
        mask = kept.copy()
        mask[candidates[below]] = mask[candidates[ties]] = False
        return mask

    fits, fails = (most, most + 1) if allowance is None else (0, most + 1)
    while allowance is not None and fails - fits > 1:  # the bound only grows with the count
        count = (fits + fails) // 2
        fits, fails = (
            (count, fails) if weights.change(without(count)) <= allowance else (fits, count)
        )
    return without(fits)


def check_request(amount: Any, tolerance: Any, rounds: Any) -> None:
    if amount is None and tolerance is None:
        raise DagnormError("Say how much to prune: an amount such as 0.9, or a tolerance.")
    if amount is not None and not (isinstance(amount, Real) and 0 <= float(amount) <= 1):
        raise DagnormError(f"The amount is a fraction from 0 to 1, such as 0.9, not {amount!r}.")
    number = isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf
    if not (tolerance is None or number or isinstance(tolerance, Magnitude)):
        raise DagnormError(f"The tolerance must be finite and at least 0, not {tolerance!r}.")
    if not isinstance(rounds, Integral) or int(rounds) < 1:
        raise DagnormError(f"The rounds must be a whole number, at least 1, not {rounds!r}.")
