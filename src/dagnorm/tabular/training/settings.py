"""The arguments that choose and train the network. They are also those of both estimators."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from dagnorm._common.errors import DagnormError, first_line, import_extra, suggestion
from dagnorm._common.wording import argument
from dagnorm.tabular.training.spec import ARCHITECTURES

_LARGEST_GAIN = 1e12  # of a path through the ReLUs, so that float32 holds the thresholds
_LEAST_SECONDS = 0.01


@dataclass(eq=False, repr=False)
class TrainingSettings:
    """`PathNormRegressor` describes each. As scikit-learn asks, only a fit checks them."""

    architecture: str = "auto"
    _: KW_ONLY
    monotonic_cst: Any = None
    lam: float | str = "auto"
    base: float = 3
    width: int = 64
    depth: int = 2
    folds: int = 3
    steps: int | None = None
    seconds: float | None = None
    device: Any = "cpu"
    n_jobs: int | None = None
    verbose: bool = False


def check_training_settings(settings: TrainingSettings) -> None:
    check_choice(argument("architecture"), settings.architecture, ("auto", *ARCHITECTURES))
    if isinstance(settings.lam, str):
        check_choice(f"{argument('lam')}, if it is not a number,", settings.lam, ("auto", "theory"))
    else:
        check_at_least("lam", settings.lam, 0)
    check_at_least("base", settings.base, 1)
    for name in "width", "depth", "folds":
        check_at_least(name, getattr(settings, name), 1, Integral)
    if settings.steps is not None:
        check_at_least("steps", settings.steps, 1, Integral)
    if settings.seconds is not None:
        check_at_least("seconds", settings.seconds, _LEAST_SECONDS)
    if settings.folds < 2:
        raise DagnormError("folds must be at least 2. To skip validation, give lam a number.")
    layers = 1 if settings.architecture == "two_layer" else settings.depth
    if layers * math.log(settings.base) > math.log(_LARGEST_GAIN):
        raise DagnormError(
            f"Base {settings.base:g} over {layers} layers weights a path by more than "
            f"{_LARGEST_GAIN:g}, which training cannot balance. Lower {argument('base')} or "
            f"{argument('depth')}."
        )
    jobs = settings.n_jobs
    if jobs is not None and (not isinstance(jobs, Integral) or jobs == 0):
        raise DagnormError(
            f"{argument('n_jobs')} must be a whole number other than 0, not {jobs!r}."
        )
    if str(settings.device) != "cpu":
        _check_device(settings.device)


def _check_device(device: Any) -> None:
    torch = import_extra("torch", extra="torch", feature=f"Training on the device {device!r}")
    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise DagnormError(
            f"Cannot train on the device {device!r} ({first_line(error)}). "
            f"Pass {argument('device', 'cpu')}."
        ) from None


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise DagnormError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}."
            f"{suggestion(str(value), choices)}"
        )


def check_at_least(name: str, value: Any, least: float, kind: type = Real) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and least <= value < math.inf):
        number = "whole" if kind is Integral else "finite"
        raise DagnormError(
            f"{argument(name)} must be a {number} number, at least {least}, not {value!r}."
        )
