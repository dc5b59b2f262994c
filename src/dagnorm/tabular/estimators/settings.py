"""The arguments that the regressor and the classifier share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from dagnorm._common.declared_ranges import Range
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument
from dagnorm.bounds.arguments import check_delta
from dagnorm.tabular.training.settings import (
    TrainingSettings,
    check_choice,
    check_training_settings,
)

RandomState = int | np.random.RandomState | np.random.Generator | None


@dataclass(eq=False, repr=False, kw_only=True)
class Settings(TrainingSettings):
    """`PathNormRegressor` describes each."""

    select: str = "accuracy"
    holdout: float = 0.0
    x_range: Range | Mapping[Any, Range] | None = None
    categories: Mapping[Any, Sequence[Any]] | None = None
    delta: float = 0.05
    random_state: RandomState = 0


def check_settings(settings: Settings) -> None:
    check_training_settings(settings)
    check_choice(argument("select"), settings.select, ("accuracy", "certificate"))
    check_delta(settings.delta)
    share = settings.holdout
    if not (isinstance(share, Real) and 0 <= float(share) < 1):
        name = argument("holdout")
        raise DagnormError(f"{name} is a share, from 0 to below 1, not {share!r}. Try 0.2.")
