"""The estimator's arguments, checked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from dagnorm.architectures.base import size
from dagnorm.bounds.arguments import check_delta
from dagnorm.errors import DagnormError, first_line, suggestion
from dagnorm.trainer.spec import ARCHITECTURES, NetworkSpec

_MOST_WEIGHTS = 10**8
_LARGEST_GAIN = 1e12  # of a path through the ReLUs, so that float32 holds the thresholds


@dataclass(frozen=True)
class Settings:
    """The arguments of `PathNormRegressor`, which describes them."""

    architecture: str
    lam: Any
    select: str
    base: float
    width: int
    depth: int
    folds: int
    steps: int | None
    x_range: Any
    y_range: Any
    categories: Any
    barron_norm: float | None
    delta: float
    device: Any
    n_jobs: int | None
    random_state: Any

    def __post_init__(self) -> None:
        _choice("architecture", self.architecture, ARCHITECTURES)
        _choice("select", self.select, ("accuracy", "certificate"))
        if isinstance(self.lam, str):
            _choice("lam, if it is not a number,", self.lam, ("auto", "theory"))
        else:
            _at_least("lam", self.lam, 0)
        _at_least("base", self.base, 1)
        for name in ("width", "depth", "folds", *["steps"] * (self.steps is not None)):
            size(name, getattr(self, name))
        if self.folds < 2:
            raise DagnormError("folds must be at least 2. To skip validation, give lam a number.")
        gates = 1 if self.architecture == "two_layer" else self.depth
        if gates * math.log(self.base) > math.log(_LARGEST_GAIN):
            raise DagnormError(
                f"Base {self.base:g} over {gates} layers weights a path by more than "
                f"{_LARGEST_GAIN:g}, which training cannot balance. Lower base or depth."
            )
        if self.barron_norm is not None:
            _at_least("barron_norm", self.barron_norm, 0)
        check_delta(self.delta)
        if not (self.n_jobs is None or (isinstance(self.n_jobs, Integral) and self.n_jobs)):
            raise DagnormError(f"n_jobs must be a whole number other than 0, not {self.n_jobs!r}.")
        try:
            torch.zeros(1, device=self.device).cpu()
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise DagnormError(
                f"Cannot train on the device {self.device!r} ({first_line(error)}). "
                "Pass device='cpu'."
            ) from None

    def layout(self, d: int) -> NetworkSpec:
        """Return the sizes of one network on ``d`` features."""
        full = self.barron_norm is not None
        layout = NetworkSpec.plan(
            self.architecture, d, int(self.width), int(self.depth), full_state=full
        )
        if layout.size > _MOST_WEIGHTS:
            raise DagnormError(
                f"The network would have {layout.size:,} weights, past the limit of "
                f"{_MOST_WEIGHTS:,}. Lower width or depth."
            )
        return layout


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise DagnormError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}."
            f"{suggestion(str(value), choices)}"
        )


def _at_least(name: str, value: Any, least: float) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not least <= float(value) < math.inf
    ):
        raise DagnormError(f"{name} must be a finite number, at least {least}, not {value!r}.")
