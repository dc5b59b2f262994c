"""The simple predictors that a fit is shown beside, and their scores."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormWarning
from dagnorm.estimators.labels import NumberLabels
from dagnorm.tables.encoding import Encoding

_RIDGE_CELLS = 10**7


@dataclass(frozen=True)
class Score:
    """What predictions measure on some rows. There is no R² where all labels are equal."""

    r2: float | None
    rmse: float

    @classmethod
    def of(cls, predicted: Floats, y: Floats) -> Score:
        unit = float(np.abs([predicted, y]).max()) or 1.0  # so that no square overflows
        mse = float(np.mean((predicted / unit - y / unit) ** 2))
        variance = float(np.var(y / unit)) if y.min() < y.max() else 0.0
        return cls(1 - mse / variance if variance else None, unit * math.sqrt(mse))


def baselines(X: pd.DataFrame, y: Floats, X_new: pd.DataFrame) -> dict[str, Floats]:
    """Predict ``X_new`` by the mean label, and by ridge regression on the plain encoding.

    The ridge penalty is validated by leaving one out, on random rows of a very large table.
    """
    encoding, labels = Encoding.fit(X), NumberLabels.fit(y)
    targets = labels.targets(y)[:, 0]
    rows = np.random.default_rng(0).permutation(len(y))[: _RIDGE_CELLS // encoding.size]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DagnormWarning)  # the model gives the same notices
        known, new = encoding.read(X.iloc[rows]), encoding.read(X_new)
    ridge = RidgeCV(np.logspace(-4, 4, 17))
    ridge.fit(encoding.lookup(known).dense(), targets[rows])
    linear = np.concatenate([ridge.predict(batch.dense()) for batch in encoding.batches(new)])
    constant = np.full(len(X_new), targets.mean())
    return {"linear": labels.predictions(linear), "constant": labels.predictions(constant)}
