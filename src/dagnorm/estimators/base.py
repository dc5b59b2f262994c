"""All that the regressor and the classifier share."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from dagnorm.arrays import Floats
from dagnorm.bounds.arguments import check_delta
from dagnorm.certificates import Certificate
from dagnorm.errors import DagnormError, DagnormWarning, notify
from dagnorm.estimators.explanation import explain
from dagnorm.estimators.guarantees import on_holdout
from dagnorm.estimators.holdout import find_copies
from dagnorm.estimators.intervals import Calibration, calibrated
from dagnorm.estimators.labels import Labels, read_weights
from dagnorm.estimators.model import Fitted, Model
from dagnorm.estimators.saving import save_fit
from dagnorm.estimators.seen import NOT_NEW
from dagnorm.estimators.settings import Settings
from dagnorm.features.columns import Categorical
from dagnorm.features.encoding import ColumnValues
from dagnorm.files.disk import PathLike
from dagnorm.tables.frames import as_frame, matched

if TYPE_CHECKING:
    from dagnorm.architectures import Architecture


class PathNormEstimator(BaseEstimator):
    """A ReLU network of a table that minimises ``J = R_S + λ P/√n``. See `PathNormRegressor`."""

    delta: float
    random_state: Any
    _fitted: Fitted

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, order: Any = None
    ) -> Self:
        """Encode the table, choose λ, train, and certify.

        Args:
            sample_weight: Each row's weight in the loss. A row of weight zero trains nothing.
            groups: Each row's group. A group stays inside one fold, and on one side of the
                hold-out.
            order: Each row's time or other place in an order. The hold-out takes the last rows.

        Rows in groups or in an order are not independent, so they give no guarantee.
        """
        from dagnorm.estimators.fitting import FitInput, fit_table  # loads Numba

        settings, frame = Settings(**self.get_params(deep=False)), as_frame(X)
        if y is None:
            raise DagnormError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        target = y.name if isinstance(y, pd.Series) and isinstance(y.name, str) else None
        weights, seed = read_weights(sample_weight, len(frame)), _seed(self.random_state)
        table = FitInput(frame, weights, groups, order, target, is_classifier(self))
        split_seed = int(self.random_state) if isinstance(self.random_state, Integral) else seed
        fitted, held = fit_table(
            table, partial(self._fit_labels, y, len(frame)), settings, seed, split_seed
        )
        self._adopt(fitted)
        self._held = held
        return self

    def encode(self, X: Any) -> Floats:
        """Return the features in [−1, 1] that ``network_`` reads.

        A regressor's output plus 1/2, clipped to [0, 1], is the prediction on the unit scale. A
        classifier's outputs are logits: one for each class, or for two classes the second's.
        """
        values = self._read(X)
        return np.concatenate([batch.dense() for batch in self._model.encoding.batches(values)])

    def certify(self, X: Any, y: Any, *, delta: float | None = None) -> Certificate:
        """Bound the true error from rows that were not used for training or tuning.

        If training rows are recognised among them, the bounds are only indicative.
        """
        return self._on_holdout(X, y, self.delta if delta is None else delta)[0]

    def calibrate(self, X: Any, y: Any) -> Self:
        """Take ``certificate_`` and the intervals or sets from these rows, as from a hold-out.

        They must not have been used for training or tuning.
        """
        certificate, calibration = self._on_holdout(X, y, self.delta, refuse_seen=True)
        self._fitted = replace(self._fitted, certificate=certificate, calibration=calibration)
        self.certificate_ = certificate
        return self

    def save(self, path: PathLike) -> None:
        """Write the model, its encoding, certificate and calibration to one file, for `load`."""
        check_is_fitted(self)
        save_fit(path, self._fitted, self.get_params(deep=False))

    def to_onnx(self, path: PathLike) -> None:
        """Write the whole model for onnxruntime, with a (rows, 1) input for each column."""
        from dagnorm.estimators.export import write_onnx

        write_onnx(self._model, path)

    @property
    def network_(self) -> Architecture:
        """A float64 PyTorch copy of the network. It is built, and torch loaded, on first use."""
        from dagnorm.trainer.modules import as_module

        network = self._model.network
        if not self._module:
            self._module.append(as_module(network))
        return self._module[0]

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of the effect on the predictions for the training rows."""
        check_is_fitted(self)
        if self._fitted.importances is None:
            notify(
                "A version 1 model file does not hold the columns' effects on the data, so "
                "feature_importances_ gives path_shares_. Fit the model again to get them."
            )
            return self.path_shares_
        return self._fitted.importances

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"_module": []} if "_module" in state else state

    def _fit_labels(
        self, y: Any, rows: int, training: NDArray[np.intp], encoding: NDArray[np.intp]
    ) -> tuple[Labels, Floats]:
        """Return the labels' kind, from the rows that may decide it, and all labels as floats."""
        raise NotImplementedError

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        return self._fitted.model

    def _calibration(self) -> Calibration:
        check_is_fitted(self)
        calibration = calibrated(self._fitted.calibration)
        if doubt := self.certificate_.doubt:
            notify(f"The coverage is not guaranteed. {doubt}")
        return calibration

    def _read(self, X: Any, *, predicting: bool = False) -> ColumnValues:
        encoding, name = self._model.encoding, type(self).__name__
        values = encoding.read(
            matched(as_frame(X), encoding.names, named=self._fitted.named, estimator=name)
        )
        if predicting:
            encoding.note_clipping(values)
        return values

    def _explain(self, X: Any, choose: Any) -> pd.DataFrame:
        """Explain the prediction that ``choose`` picks for each row from the model's."""
        values, model = self._read(X, predicting=True), self._model
        centre = self._fitted.centre
        if centre is None:  # a version 1 file: start from the medians and the commonest levels
            typical = [
                np.array([getattr(column, "fill", 0.0)]) for column in model.encoding.columns
            ]
            centre = model.encoding.lookup(typical).dense()[0]
        baseline, parts = explain(model, values, centre, choose(model.predict(values)))
        names = [
            f"{name} (column)" if name == "baseline" else name for name in model.encoding.names
        ]
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(np.column_stack([baseline, parts]), index, ["baseline", *names])

    def _on_holdout(
        self, X: Any, y: Any, delta: float, *, refuse_seen: bool = False
    ) -> tuple[Certificate, Calibration]:
        check_delta(delta)
        values = self._read(X)
        labels, doubt = self._model.labels.read(y, len(values[0])), None
        if self._fitted.seen.among(values, labels):
            if refuse_seen:
                raise DagnormError(NOT_NEW)
            notify(doubt := NOT_NEW)
        elif copies := find_copies(values, labels):
            notify(copies.notice)
            doubt = copies.reason
        return on_holdout(self._model, self._fitted.error_scale, values, labels, delta, doubt)

    def _holdout_facts(self, X: Any, y: Any) -> tuple[tuple[float, float] | None, str | None]:
        """Tell `dagnorm.certify` the labels' range, and whether these rows trained the model."""
        with warnings.catch_warnings(action="ignore", category=DagnormWarning):
            values = self._read(X)
            labels = self._model.labels.read(y, len(values[0]))
        return self._model.labels.range, NOT_NEW if self._fitted.seen.among(
            values, labels
        ) else None

    def _adopt(self, fitted: Fitted) -> None:
        model, columns = fitted.model, fitted.model.encoding.columns
        self._fitted = fitted
        self._module: list[Architecture] = []
        self.n_relus_ = model.network.relus
        self.lambda_path_ = fitted.path
        self.lam_ = fitted.path.lam[fitted.path.chosen]
        self.path_shares_ = model.path_shares(fitted.base)
        self.lipschitz_bounds_ = model.lipschitz_bounds()
        self.certificate_ = fitted.certificate
        self.code_ = model.code
        self.categories_ = {
            c.name: [*c.levels, *c.pooled] for c in columns if isinstance(c, Categorical)
        }
        self.column_kinds_ = {column.name: column.kind for column in columns}
        self.target_name_ = fitted.target
        self.n_features_in_ = len(columns)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.named:
            self.feature_names_in_ = np.array(model.encoding.names, dtype=object)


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
