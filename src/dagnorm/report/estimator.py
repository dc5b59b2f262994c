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
from dagnorm.io.tables.new_columns import read_new_columns
from dagnorm.io.tables.schema import Schema

LOG_LINK_LOSSES = "poisson", "gamma", "tweedie"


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
    def path_shares_(self) -> Floats: ...
    @property
    def schema_(self) -> Schema: ...
    @property
    def explain(self) -> Callable[..., pd.DataFrame]: ...
    def get_params(self) -> dict[str, Any]: ...
    def predict(self, X: Any) -> NDArray[np.generic]: ...


def check_fitted(estimator: object) -> None:
    if not hasattr(estimator, "lambda_path_"):
        raise DagnormError(
            f"This {type(estimator).__name__} is not a fitted PathNormRegressor or "
            "PathNormClassifier. Call fit first; from a pipeline, pass its last step."
        )


def has_log_link(estimator: FittedEstimator) -> bool:
    return estimator.get_params().get("loss") in LOG_LINK_LOSSES


def exposure_name(estimator: FittedEstimator) -> str | None:
    name = estimator.get_params().get("exposure")
    return None if name is None else str(name)


def own_columns(estimator: FittedEstimator, X: Any) -> pd.DataFrame:
    """Return the columns that the estimator reads, typed and named as it has them."""
    check_fitted(estimator)
    schema, named = estimator.schema_, hasattr(estimator, "feature_names_in_")
    typed = read_new_columns(X, schema.columns, named=named, estimator=type(estimator).__name__)
    return typed.to_frame().set_axis(list(estimator.column_kinds_), axis=1)
