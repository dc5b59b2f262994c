"""The scikit-learn regressor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from dagnorm.arrays import Floats
from dagnorm.estimators.base import PathNormEstimator
from dagnorm.estimators.labels import NumberLabels
from dagnorm.ranges import Range, read_label_range


class PathNormRegressor(RegressorMixin, PathNormEstimator):
    """A ReLU network that minimises ``J = R_S + λ P/√n`` (equation 25), with a certificate.

    ``R_S`` is half the MSE with labels on the unit scale, and P is the weighted path norm.
    ``X`` is an array or a DataFrame, and may hold categories, dates and missing values.

    Args:
        architecture: ``"two_layer"``, ``"fully_connected"``, ``"resnet"`` or ``"densenet"``.
        lam: λ as a number, ``"auto"`` to choose it, or ``"theory"`` for Theorem 3's λ*.
        select: What is chosen for: cross-validated ``"accuracy"``, or the compression
            ``"certificate"``, which needs no hold-out and keeps a small quantised network.
        base: The factor by which a ReLU weights the paths through it.
        width: The ReLUs of each network that is trained, or of each fully connected layer.
        depth: The hidden layers or blocks, but for ``"two_layer"``.
        folds: The folds of the cross-validation. The model is a mean of their networks.
        steps: The optimiser's steps at each λ. By default they grow with the rows, and with need.
        holdout: The share of rows set aside, which give ``certificate_`` and the intervals.
        x_range: ``(low, high)`` for all numeric columns, or a dict of such pairs by column.
        y_range: ``(low, high)`` for the labels. Values are clipped to their ranges.
        categories: A dict that lists the categories of each column that has them.
        barron_norm: The target's Barron norm on [0, 1]^d, to show Theorem 3 in the certificate.
        delta: The probability that ``certificate_`` fails.
        device: Where to train. The fitted model is on the CPU.
        n_jobs: The threads or joblib workers, by default every core. They do not change the result.
        random_state: The same seed gives the same model.

    Attributes:
        network_: A float64 copy of the network, without dead neurons. It reads `encode`'s features.
        n_relus_: Its ReLUs.
        lam_: The λ that was used.
        lambda_path_: A `LambdaPath`: the error, norm and size at each λ that was tried.
        feature_importances_: Each column's share of the effect on the predictions.
        path_shares_: Each column's share of the mass of the paths from the inputs.
        lipschitz_bounds_: For each column, the most that the prediction moves per unit of it, or
            between two of its categories or dates, or between its only value and a missing one.
        certificate_: The `Certificate` from the hold-out or `calibrate`. Without either it is on
            the training rows, and only indicative unless ``select="certificate"`` or all ranges
            and categories were declared.
        categories_: The categories that are known, by column. None stands for a missing one.
        target_name_: The name of the labels, if they came as a named Series. Else None.
        code_: Under ``select="certificate"``, the bits that decode to the network. Else None.
    """

    def __init__(
        self,
        architecture: str = "two_layer",
        *,
        lam: float | str = "auto",
        select: str = "accuracy",
        base: float = 3,
        width: int = 64,
        depth: int = 2,
        folds: int = 5,
        steps: int | None = None,
        holdout: float = 0.0,
        x_range: Range | Mapping[Any, Range] | None = None,
        y_range: Range | None = None,
        categories: Mapping[Any, Sequence[Any]] | None = None,
        barron_norm: float | None = None,
        delta: float = 0.05,
        device: Any = "cpu",
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.architecture = architecture
        self.lam = lam
        self.select = select
        self.base = base
        self.width = width
        self.depth = depth
        self.folds = folds
        self.steps = steps
        self.holdout = holdout
        self.x_range = x_range
        self.y_range = y_range
        self.categories = categories
        self.barron_norm = barron_norm
        self.delta = delta
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state

    def predict(self, X: Any) -> Floats:
        """Return a prediction for each row. A DataFrame's columns are matched by name."""
        return self._model.predict(self._read(X, predicting=True))[:, 0]

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Floats:
        """Return, as (rows, 2), intervals that hold a new label with probability ``coverage``.

        They are wider where the model errs more, and need ``holdout`` or `calibrate`.
        """
        model, calibration = self._model, self._calibration()
        values = self._read(X, predicting=True)
        scales = model.error_scales(values, self._fitted.error_scale)
        return calibration.intervals(model.predict(values)[:, 0], scales, coverage)

    def explain(self, X: Any) -> pd.DataFrame:
        """Split each prediction into a ``baseline`` and a part for each column, which add up to it.

        The baseline is the prediction at the mean of the training rows' features.
        """
        return self._explain(X, lambda predictions: np.zeros(len(predictions), np.intp))

    def _fit_labels(
        self, y: Any, rows: int, training: NDArray[np.intp], encoding: NDArray[np.intp]
    ) -> tuple[NumberLabels, Floats]:
        y = NumberLabels.read(y, rows)
        if self.y_range is None:
            return NumberLabels.fit(y[encoding]), y
        return NumberLabels(*read_label_range(self.y_range)), y
