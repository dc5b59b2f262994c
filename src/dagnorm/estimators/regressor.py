"""The scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from dagnorm.arrays import Floats
from dagnorm.bounds.arguments import check_delta
from dagnorm.certificates import Certificate, conclude
from dagnorm.errors import DagnormError, notify
from dagnorm.estimators.fitting import Fitted, fit_table
from dagnorm.estimators.saving import load_fit, save_fit
from dagnorm.estimators.settings import Settings
from dagnorm.files.disk import PathLike
from dagnorm.ranges import Range
from dagnorm.tables.encoding import ColumnValues
from dagnorm.tables.features import Categorical
from dagnorm.tables.frames import as_frame, as_labels, has_names, matched
from dagnorm.trainer.surgery import relu_count

__all__ = ["PathNormRegressor", "load"]

_NOT_NEW = (
    "Some of these rows trained the model, so they are no hold-out and certify nothing. Give "
    "only rows that it has not seen."
)


class PathNormRegressor(RegressorMixin, BaseEstimator):
    """A ReLU network that minimises ``J = R_S + λ P/√n`` (equation 25), with a certificate.

    ``R_S`` is half the MSE with labels on the unit scale, and P is the weighted path norm.
    ``X`` is an array of numbers or a DataFrame, which may hold categories and missing values.

    Args:
        architecture: ``"two_layer"``, ``"fully_connected"``, ``"resnet"`` or ``"densenet"``.
        lam: λ as a number, ``"auto"`` to choose it, or ``"theory"`` for Theorem 3's λ*.
        select: What is chosen for: cross-validated ``"accuracy"``, or the compression
            ``"certificate"``, which needs no hold-out and keeps a small quantised network.
        base: The factor by which a ReLU weights the paths through it.
        width: The ReLUs of each network that is trained, or of each fully connected layer.
        depth: The hidden layers or blocks, but for ``"two_layer"``.
        folds: The folds of the cross-validation. The model is the mean of their networks.
        steps: The optimiser's steps at each λ. By default they grow with the rows.
        x_range: ``(low, high)`` for all numeric columns, or a dict of such pairs by column.
        y_range: ``(low, high)`` for the labels. Values are clipped to their ranges.
        categories: A dict that lists the categories of each column that has them.
        barron_norm: The target's Barron norm on [0, 1]^d, to show Theorem 3 in the certificate.
        delta: The probability that ``certificate_`` fails.
        device: Where to train. The fitted model is on the CPU.
        n_jobs: The joblib workers of the cross-validation. They do not change the result.
        random_state: The same seed gives the same model.

    Attributes:
        network_: A float64 copy of the network, without dead neurons. It reads `encode`'s features.
        n_relus_: Its ReLUs.
        lam_: The λ that was used.
        lambda_path_: A `LambdaPath`: the error, norm and size at each λ that was tried.
        feature_importances_: Each column's share of the mass of the paths from the inputs.
        lipschitz_bounds_: For each column, the most that the prediction moves per unit of it, or
            between two of its categories.
        certificate_: The `Certificate` on the training rows. It is only indicative unless
            ``select="certificate"``, or all ranges and categories were declared.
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
        self.x_range = x_range
        self.y_range = y_range
        self.categories = categories
        self.barron_norm = barron_norm
        self.delta = delta
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> PathNormRegressor:
        """Encode the table, choose λ, train, and certify on the training rows."""
        settings, frame = Settings(**self.get_params(deep=False)), as_frame(X)
        labels = as_labels(y, len(frame))
        results = fit_table(frame, labels, settings, _seed(self.random_state))
        target = y.name if isinstance(y, pd.Series) and isinstance(y.name, str) else None
        return self._adopt(Fitted(*results, float(self.base), target, has_names(frame)))

    def predict(self, X: Any) -> Floats:
        """Return a prediction for each row. A DataFrame's columns are matched by name."""
        values = self._read(X)
        return self._fitted.model.predict(values)

    def encode(self, X: Any) -> Floats:
        """Return the features in [−1, 1] that ``network_`` reads.

        Its output plus 1/2, clipped to [0, 1], is the prediction on the unit scale.
        """
        values = self._read(X)
        return np.concatenate([batch for _, batch in self._fitted.model.encoding.batches(values)])

    def certify(self, X: Any, y: Any, *, delta: float | None = None) -> Certificate:
        """Bound the true risk from hold-out rows, which must have chosen nothing.

        If training rows are recognised among them, the bounds are only indicative.
        """
        delta = self.delta if delta is None else delta
        check_delta(delta)
        values = self._read(X)
        labels = as_labels(y, len(values[0]))
        statistics = self._fitted.model.statistics(values, labels, "holdout", self._fitted.base)
        if reused := self._fitted.seen.among(values, labels):
            notify(_NOT_NEW)
        return conclude(statistics, delta=delta, indicative=_NOT_NEW if reused else None)

    def save(self, path: PathLike) -> None:
        """Write the model, its encoding and its certificate to one file, for `load`."""
        check_is_fitted(self)
        save_fit(path, self._fitted, self.get_params(deep=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read(self, X: Any) -> ColumnValues:
        check_is_fitted(self)
        encoding = self._fitted.model.encoding
        return encoding.read(matched(as_frame(X), encoding.names, named=self._fitted.named))

    def _adopt(self, fitted: Fitted) -> PathNormRegressor:
        model, self._fitted = fitted.model, fitted
        self.network_ = model.module()
        self.n_relus_ = relu_count(model.network)
        self.lambda_path_ = fitted.path
        self.lam_ = fitted.path.lam[fitted.path.chosen]
        self.feature_importances_ = model.importances(fitted.base)
        self.lipschitz_bounds_ = model.lipschitz_bounds()
        self.certificate_ = fitted.certificate
        self.code_ = model.code
        self.categories_ = {
            c.name: list(c.levels) for c in model.encoding.columns if isinstance(c, Categorical)
        }
        self.target_name_ = fitted.target
        self.n_features_in_ = len(model.encoding.columns)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.named:
            self.feature_names_in_ = np.array(model.encoding.names, dtype=object)
        return self


def load(path: PathLike) -> PathNormRegressor:
    """Read a model that `PathNormRegressor.save` or ``dagnorm fit`` wrote. No code is run."""
    fitted, parameters = load_fit(path)
    known = PathNormRegressor().get_params()
    return PathNormRegressor(**{k: v for k, v in parameters.items() if k in known})._adopt(fitted)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    try:
        return int(check_random_state(random_state).randint(2**31 - 1))
    except ValueError:
        raise DagnormError(
            f"random_state must be None, a generator or a whole number from 0 to 2**32 - 1, not "
            f"{random_state!r}."
        ) from None
