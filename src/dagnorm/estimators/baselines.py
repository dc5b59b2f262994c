"""The simple predictors that a fit is shown beside: a constant, and a penalised linear model."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

from dagnorm.arrays import Floats
from dagnorm.estimators.labels import Labels, NumberLabels
from dagnorm.features.encoding import Encoding

_MOST_CELLS, _MOST_ROWS, _MOST_STEPS = 10**7, 100_000, 100
_PENALTIES = np.logspace(4, -2, 7)
_SPARSE_SHARE = 0.2


def baselines(
    labels: Labels, X: pd.DataFrame, y: Floats, weights: Floats, X_new: pd.DataFrame
) -> dict[str, Floats]:
    """Predict ``X_new``, as one column of numbers or as each class's probability.

    The linear model is ridge or logistic regression on the plain encoding, with its penalty
    validated on a fifth of the rows. It takes a bounded number of steps on a bounded sample, so
    its time is linear in the table's size.
    """
    encoding = Encoding.fit(X)
    most = min(_MOST_CELLS // max(X.shape[1], labels.outputs), _MOST_ROWS)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))[:most]
    x = _matrix(encoding, X.iloc[rows])
    # Scale up a number that fills little of its range. Categories keep their 0 and 1.
    spread = np.sqrt(np.maximum((x * x).mean(axis=0) - x.mean(axis=0) ** 2, 0))
    ordered = np.array([encoding.columns[j].kind != "category" for j in encoding.owners])
    scale = np.where(ordered, 0.5 / np.maximum(spread, 0.05), 1).astype(np.float32)
    if isinstance(labels, NumberLabels):
        y = labels.targets(y)[:, 0]
        constant = labels.predictions(np.full((1, 1), np.average(y, weights=weights)))
    else:
        constant = np.bincount(y.astype(int), weights, len(labels.classes))[None] / weights.sum()
    predict = _linear(labels, x * scale, y[rows], weights[rows] / weights[rows].mean())
    linear = constant if predict is None else predict(_matrix(encoding, X_new) * scale)
    shape = len(X_new), constant.shape[1]
    return {"linear": np.broadcast_to(linear, shape), "constant": np.broadcast_to(constant, shape)}


def _matrix(encoding: Encoding, frame: pd.DataFrame) -> Any:
    batches = (batch.dense().astype(np.float32) for batch in encoding.batches(encoding.read(frame)))
    if frame.shape[1] > _SPARSE_SHARE * encoding.size:
        return np.concatenate(list(batches))
    return sparse.vstack(list(map(sparse.csr_array, batches)), "csr")


def _linear(labels: Labels, x: Any, y: Floats, weights: Floats) -> Any:
    """Return the predicting function, or None if too few labels differ to choose one."""
    if len(np.unique(y[(fifth := max(len(y) // 5, 1)) :])) < 2:
        return None
    numbers = isinstance(labels, NumberLabels)
    model = (
        Ridge(solver="lsqr", max_iter=_MOST_STEPS, tol=1e-4)
        if numbers
        else LogisticRegression(max_iter=_MOST_STEPS, warm_start=True)
    )

    def fit(penalty: float, rows: slice) -> None:
        model.set_params(**{"alpha": penalty} if numbers else {"C": 1 / penalty})
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about the steps
            model.fit(x[rows], y[rows], weights[rows])

    def predict(new: Any) -> Floats:
        if isinstance(labels, NumberLabels):
            return labels.predictions(model.predict(new)[:, None].astype(float))
        shares = np.zeros((new.shape[0], len(labels.classes)))
        shares[:, model.classes_.astype(int)] = model.predict_proba(new)
        return shares / shares.sum(axis=1, keepdims=True)

    losses: list[float] = []
    for penalty in _PENALTIES:
        fit(penalty, slice(fifth, None))
        if numbers:
            loss = (model.predict(x[:fifth]) - y[:fifth]) ** 2
        else:
            loss = -np.log(predict(x[:fifth])[np.arange(fifth), y[:fifth].astype(int)] + 1e-9)
        losses.append(float(loss @ weights[:fifth]))
        if losses[-1] > 1.02 * min(losses):
            break
    model = model if numbers else LogisticRegression(max_iter=3 * _MOST_STEPS)
    fit(_PENALTIES[np.argmin(losses)], slice(None))
    return predict
