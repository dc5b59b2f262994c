"""What the pictures and the report read from a fitted estimator of `dagnorm.tabular`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm.certificates import Certificate


class PathRecord(Protocol):
    """The fields of a `LambdaPath`."""

    @property
    def lam(self) -> Sequence[float]: ...
    @property
    def error(self) -> Sequence[float]: ...
    @property
    def norm(self) -> Sequence[float]: ...
    @property
    def size(self) -> Sequence[int]: ...
    @property
    def chosen(self) -> int: ...
    @property
    def criterion(self) -> str: ...
    def to_json(self) -> dict[str, Any]: ...


class FittedEstimator(Protocol):
    """A `PathNormRegressor` or a `PathNormClassifier`, which describe these members."""

    @property
    def certificate_(self) -> Certificate: ...
    @property
    def target_name_(self) -> str | None: ...
    @property
    def column_kinds_(self) -> Mapping[str, str]: ...
    @property
    def feature_importances_(self) -> Floats: ...
    @property
    def lambda_path_(self) -> PathRecord: ...
    @property
    def explain(self) -> Callable[..., pd.DataFrame]: ...
    @property
    def _importances_are_effects(self) -> bool: ...
    def get_params(self) -> dict[str, Any]: ...
    def predict(self, X: Any) -> NDArray[np.generic]: ...
    def _typed(self, X: Any) -> pd.DataFrame: ...


def check_fitted(estimator: object) -> None:
    if not hasattr(estimator, "lambda_path_"):
        raise DagnormError(
            f"This {type(estimator).__name__} is not a fitted PathNormRegressor or "
            "PathNormClassifier. Call fit first; from a pipeline, pass its last step."
        )
