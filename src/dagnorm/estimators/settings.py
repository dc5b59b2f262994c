"""The estimators' arguments, checked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from dagnorm.bounds.arguments import check_delta
from dagnorm.errors import DagnormError, first_line, suggestion
from dagnorm.estimators.holdout import check_share
from dagnorm.trainer.problem import MOST_STEPS
from dagnorm.trainer.spec import ARCHITECTURES, NetworkSpec
from dagnorm.wording import argument

_MOST_WEIGHTS = 10**8
_LARGEST_GAIN = 1e12  # of a path through the ReLUs, so that float32 holds the thresholds


@dataclass(frozen=True)
class Settings:
    """The arguments of `PathNormRegressor` and `PathNormClassifier`, which describe them."""

    architecture: str
    lam: Any
    select: str
    base: float
    width: int
    depth: int
    folds: int
    steps: int | None
    holdout: float
    x_range: Any
    categories: Any
    delta: float
    device: Any
    n_jobs: int | None
    random_state: Any
    y_range: Any = None
    barron_norm: float | None = None
    class_weight: Any = None

    def __post_init__(self) -> None:
        _choice(argument("architecture"), self.architecture, ARCHITECTURES)
        _choice(argument("select"), self.select, ("accuracy", "certificate"))
        if isinstance(self.lam, str):
            _choice(f"{argument('lam')}, if it is not a number,", self.lam, ("auto", "theory"))
        else:
            _at_least("lam", self.lam, 0)
        _at_least("base", self.base, 1)
        for name in ("width", "depth", "folds", *["steps"] * (self.steps is not None)):
            _at_least(name, getattr(self, name), 1, Integral)
        if self.folds < 2:
            raise DagnormError("folds must be at least 2. To skip validation, give lam a number.")
        gates = 1 if self.architecture == "two_layer" else self.depth
        if gates * math.log(self.base) > math.log(_LARGEST_GAIN):
            raise DagnormError(
                f"Base {self.base:g} over {gates} layers weights a path by more than "
                f"{_LARGEST_GAIN:g}, which training cannot balance. Lower {argument('base')} or "
                f"{argument('depth')}."
            )
        check_share(self.holdout)
        if self.barron_norm is not None:
            _at_least("barron_norm", self.barron_norm, 0)
        check_delta(self.delta)
        if not (self.n_jobs is None or (isinstance(self.n_jobs, Integral) and self.n_jobs)):
            raise DagnormError(
                f"{argument('n_jobs')} must be a whole number other than 0, not {self.n_jobs!r}."
            )
        if str(self.device) != "cpu":
            _check_device(self.device)

    def spec(self, d: int, outputs: int, architecture: str | None = None) -> NetworkSpec:
        """Return the sizes of one network on ``d`` features."""
        name = architecture or self.architecture
        spec = NetworkSpec.plan(name, d, int(self.width), int(self.depth), outputs)
        if spec.size > _MOST_WEIGHTS:
            raise DagnormError(
                f"The network would have {spec.size:,} weights, past the limit of "
                f"{_MOST_WEIGHTS:,}. Lower {argument('width')} or {argument('depth')}."
            )
        return spec

    def steps_for(self, n: int) -> int:
        """Return the optimiser's steps at each λ."""
        return int(self.steps or min(max(round(6 * math.sqrt(n)), 20), MOST_STEPS))


def _check_device(device: Any) -> None:
    import torch

    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise DagnormError(
            f"Cannot train on the device {device!r} ({first_line(error)}). "
            f"Pass {argument('device', 'cpu')}."
        ) from None


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise DagnormError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}."
            f"{suggestion(str(value), choices)}"
        )


def _at_least(name: str, value: Any, least: float, kind: Any = Real) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value < math.inf:
        number = "whole" if kind is Integral else "finite"
        raise DagnormError(
            f"{argument(name)} must be a {number} number, at least {least}, not {value!r}."
        )
