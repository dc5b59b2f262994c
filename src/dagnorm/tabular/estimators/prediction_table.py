"""Predictions, intervals or sets, and explanations as one table with named columns."""

import numpy as np
import pandas as pd

from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.prediction import PredictionResult
from dagnorm.tabular.targets import ManyClasses


def prediction_table(
    fitted: Fitted, result: PredictionResult, index: pd.Index | None
) -> pd.DataFrame:
    """Return what an estimator's ``predict_table`` does."""
    target = fitted.model.target
    name = "prediction" if fitted.target_name is None else f"predicted_{fitted.target_name}"
    columns: dict[str, np.ndarray] = {}

    def add(names: list[str], values: np.ndarray | None) -> None:
        if values is not None:
            columns.update(zip(names, values.T, strict=True))

    if isinstance(target, ManyClasses):
        columns[name] = target.predicted_labels(result.predictions)
        add([f"probability_{label}" for label in target.class_texts], result.predictions)
        add([f"in_set_{label}" for label in target.class_texts], result.covered)
    else:
        add([name], result.predictions)
        add(["lower", "upper"], result.covered)
    effects = [f"effect_{column}" for column in fitted.model.encoding.names]
    add(["baseline", *effects], result.explanation)
    return pd.DataFrame(columns, index)
