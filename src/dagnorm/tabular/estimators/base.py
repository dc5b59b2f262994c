"""All that the regressor and the classifier share."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, needing_torch, notify
from dagnorm._common.wording import argument
from dagnorm.bounds.arguments import check_delta
from dagnorm.certificates import Certificate
from dagnorm.certificates.eligibility import RowFacts, one_row_of_each
from dagnorm.certificates.predictors import ReportedRows, report_rows
from dagnorm.certificates.records import Shift
from dagnorm.certificates.segments import Segments, check_not_labels
from dagnorm.io.disk import PathLike
from dagnorm.io.tables.frames import as_frame, check_same_order, row_index
from dagnorm.tabular.estimators.groups import Groups
from dagnorm.tabular.estimators.inputs import (
    TrainingTable,
    read_groups,
    read_new_values,
    read_training_table,
)
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.new_rows import (
    calibrate_on_new_rows,
    certify_new_rows,
    column_shifts,
)
from dagnorm.tabular.estimators.outliers import outlier_notice
from dagnorm.tabular.estimators.prediction import PredictionRequest, PredictionResult, predict_rows
from dagnorm.tabular.estimators.prediction_table import prediction_table
from dagnorm.tabular.estimators.saving import save_fit
from dagnorm.tabular.estimators.settings import Settings, check_settings
from dagnorm.tabular.estimators.wrappers import fitting_wrapper
from dagnorm.tabular.features.columns import Categorical
from dagnorm.tabular.features.encoding import ColumnValues, take_rows
from dagnorm.tabular.targets import Target, TwoClasses
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.monotone import proved_directions, read_constraints

if TYPE_CHECKING:
    from dagnorm.architectures import Architecture
    from dagnorm.tabular.training.training_set import TrainingSet
    from dagnorm.verification.ranges import OutputRange


class PathNormEstimator(Settings, BaseEstimator):
    """A small ReLU network of a table, with a certificate. See `PathNormRegressor`."""

    _fitted: Fitted
    _fitted_params: dict[str, Any]  # the arguments in effect, whatever `set_params` did since

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, order: Any = None
    ) -> Self:
        """Encode the table, choose λ, train, and certify.

        Args:
            sample_weight: Each row's weight in the loss. A row of weight zero trains nothing.
            groups: Each row's group, such as its patient. Whole groups are held out, and the
                certificate is about a row of a new group.
            order: Each row's time or other place in an order. The model is scored on the latest
                rows, and then fitted again on all. Its scores are measured and not certified.
                A column that rises along the order has its trend continued as far ahead as the
                hold-out reached.
        """
        self._fit(X, y, sample_weight, groups, order)
        return self

    def predict_table(
        self, X: Any, coverage: float | None = None, explain: bool = False, label: Any = None
    ) -> pd.DataFrame:
        """Return the table that ``dagnorm predict`` writes, from one pass over the rows.

        It has the prediction, and for a classifier ``probability_CLASS`` for each class.

        Args:
            coverage: Adds the intervals as ``lower`` and ``upper``, or sets as ``in_set_CLASS``.
            explain: Adds ``baseline``, and ``effect_COLUMN`` for each column.
            label: The class to explain on every row, in place of the predicted one.
        """
        result = self._answer(X, coverage=coverage, explain=explain, label=label)
        return prediction_table(self._fitted, result, row_index(X))

    def encode(self, X: Any) -> Floats:
        """Return the features that ``network_`` reads. On the training rows they lie in [−1, 1].

        Under the squared error or the quantile loss, its output plus 1/2 is the prediction on the
        unit scale, after an asinh link for a quantile of long-tailed labels. Under a log link it is
        the logarithm of the predicted rate, less a constant. A classifier's outputs are logits: one
        for each class, or for two classes the second's.
        """
        values = self._read(X)
        return np.concatenate([batch.dense() for batch in self._model.encoding.batches(values)])

    def output_range(
        self, ranges: Mapping[Any, Any] | None = None, seconds: float = 0
    ) -> OutputRange:
        """Prove how low and how high the prediction, or each class's probability, can go.

        Args:
            ranges: By column, a pair of ends, one value, or a list of categories. A column that is
                left out ranges over what training saw, missing values included.
            seconds: The most time to spend on bringing the proved and the reached ends together.
        """
        from dagnorm.tabular.estimators.output_range import table_range

        check_is_fitted(self)
        # A list of categories that was declared, or made from some of the rows, may miss others.
        some_rows = self.select == "certificate"
        partly_listed = self._fitted.model.encoding.names if some_rows else self.categories or ()
        return table_range(self._fitted, ranges, seconds, set(map(str, partly_listed)))

    def certify(
        self, X: Any, y: Any, groups: Any = None, *, delta: float | None = None, by: Any = None
    ) -> Certificate:
        """Bound the true error from rows that were not used for training or tuning.

        With ``groups``, one row of each counts. If the rows cannot support a guarantee, as when
        training rows are among them, their scores are only measured, and the result says why.
        It has ``failed`` if a total is off by more than a quarter, or if ``certificate_`` or the
        intervals or sets did not hold on these rows.

        Args:
            by: The name of a column of ``X``, or a label for each row. The result's ``segments``
                then have a certificate for each level. Choose it without looking at the errors.
        """
        delta = self.delta if delta is None else delta
        check_delta(delta)
        values, labels, row_groups = self._read_new_rows(X, y, groups)
        segments = None
        if by is not None:
            segments = Segments.read(by, as_frame(X), len(labels))
            check_not_labels(segments.column, self.target_name_)
        class_weight = self._fitted_params.get("class_weight")
        return certify_new_rows(
            self._fitted, values, labels, row_groups, segments, delta, class_weight
        )

    def shifts(
        self, X: Any, groups: Any = None, *, delta: float | None = None
    ) -> tuple[Shift, ...]:
        """Return the columns that have shifted since training, the largest effect first.

        It needs no labels. If none has shifted, one is named with probability at most ``delta``.
        With ``groups``, one row of each counts.
        """
        delta = self.delta if delta is None else delta
        check_delta(delta)
        check_same_order(X, groups=groups)
        values = self._read(X)
        if (row_groups := read_groups(groups, len(values[0]))) is not None:
            values = take_rows(values, one_row_of_each(row_groups.codes))
        elif self._fitted.groups is not None:
            raise DagnormError(
                "The model was fitted on rows in groups, and rows of one group are not "
                f"independent. Pass each row's group as {argument('groups')}."
            )
        found = column_shifts(self._fitted, values, delta, self._fitted_params.get("class_weight"))
        if found is None:
            raise DagnormError(
                "A version 1 model file does not hold the columns' distributions, so it cannot "
                "tell a shift. Fit the model again, or certify it on rows with labels."
            )
        return found

    def calibrate(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Take ``certificate_`` and the intervals or sets from these rows, as from a hold-out.

        They must not have been used for training or tuning. A classifier also takes up its present
        ``threshold``.
        """
        values, labels, row_groups = self._read_new_rows(X, y, groups)
        threshold = getattr(self, "threshold", None)  # only a classifier has one
        self._adopt(
            calibrate_on_new_rows(self._fitted, values, labels, row_groups, self.delta, threshold)
        )
        taken_up = self._fitted_params.keys() & {"delta", "threshold"}
        self._fitted_params = self._fitted_params | {it: getattr(self, it) for it in taken_up}
        return self

    def save(self, path: PathLike) -> None:
        """Write the model, its encoding, certificate and calibration to one file, for `load`.

        The file holds the arguments that the model was fitted or calibrated with.
        """
        check_is_fitted(self)
        if getattr(self, "threshold", None) != self._fitted_params.get("threshold"):
            notify("The new threshold is not in use, so it is not saved. Call calibrate or fit.")
        save_fit(path, self._fitted, self._fitted_params)

    def to_onnx(
        self,
        path: PathLike,
        coverage: float | None = None,
        explain: bool = False,
        label: Any = None,
    ) -> None:
        """Write the whole model for onnxruntime, with a (rows, 1) input for each column.

        Args:
            coverage: Adds the intervals as ``lower`` and ``upper``, or the sets as ``set``.
            explain: Adds ``explanation``, with the columns of `explain`.
            label: The class to explain on every row, in place of the predicted one.
        """
        from dagnorm.tabular.estimators.export import write_onnx

        check_is_fitted(self)
        write_onnx(self._fitted, path, PredictionRequest(coverage, explain, label))

    @property
    def network_(self) -> Architecture:
        """A float64 PyTorch copy of the network. It is built, and torch loaded, on first use."""
        network = self._model.network
        with needing_torch("network_"):
            from dagnorm.tabular.training.modules import as_module

        if not self._module:
            self._module.append(as_module(network))
        return self._module[0]

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of the effect on the predictions for the training rows."""
        check_is_fitted(self)
        if notice := self._fitted.importances_notice:
            notify(notice)
        return self._fitted.importances

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__()) | self._wrapper_state()
        return state | {"_module": []} if "_module" in state else state

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        vars(clone).update(self._wrapper_state())
        return clone

    def _wrapper_state(self) -> dict[str, str]:
        """Return what a copy needs to know, in any worker, that a wrapper is fitting it."""
        wrapper = vars(self).get("_wrapper") or fitting_wrapper(self)
        return {"_wrapper": wrapper} if wrapper else {}

    def _checked_target(self) -> Target:
        """Check the subclass's own arguments, and return the target that they ask for."""
        raise NotImplementedError

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, order: Any
    ) -> tuple[TrainingTable, Model, TrainingSet]:
        """Fit. Return what `evaluate` needs: the table, the scored model and its training set."""
        started = time.monotonic()
        check_settings(self)
        target = self._checked_target()
        if y is None:
            raise DagnormError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        table = read_training_table(X, y, sample_weight, groups, order, target, self)
        if notice := outlier_notice(table, target, y):
            notify(notice)
        from dagnorm.tabular.estimators.fitting import fit_table  # loads Numba

        wrapper = self.__dict__.pop("_wrapper", None) or fitting_wrapper(self)
        fitted, model, data = fit_table(table, target, self, started, wrapper)
        self._adopt(fitted)
        self._fitted_params = self.get_params(deep=False)
        return table, model, data

    @property
    def _checked_fit(self) -> Fitted:
        if "_fitted" not in vars(self):  # the check itself takes a tenth of one row's prediction
            check_is_fitted(self)
        return self._fitted

    @property
    def _model(self) -> Model:
        return self._checked_fit.model

    def _read(self, X: Any) -> ColumnValues:
        values = read_new_values(X, self._checked_fit, type(self).__name__)
        return [np.asarray(cells, float) for cells in values]

    def _read_new_rows(
        self, X: Any, y: Any, groups: Any
    ) -> tuple[ColumnValues, Floats, Groups | None]:
        check_same_order(X, y=y, groups=groups)
        values = self._read(X)
        rows = len(values[0])
        return values, self._read_labels(y, rows), read_groups(groups, rows)

    def _read_labels(self, y: Any, rows: int) -> Floats:
        target = self._model.target
        return target.encode(target.read(y, rows, self.schema_.target)[0])

    def _answer(self, X: Any, **request: Any) -> PredictionResult:
        """Make one pass over the rows. The keywords are the fields of `PredictionRequest`."""
        fitted = self._checked_fit
        values = read_new_values(X, fitted, type(self).__name__)
        facts = RowFacts(groups_missing=fitted.groups is not None, ordered=fitted.ordered)
        report_rows(ReportedRows(fitted.seen, values, self._read_labels, facts))
        return predict_rows(fitted, values, PredictionRequest(**request))

    def _explain(self, X: Any, label: Any = None) -> pd.DataFrame:
        explanation = self._answer(X, explain=True, label=label).explanation
        return pd.DataFrame(explanation, row_index(X), self._explanation_columns, copy=False)

    @property
    def _explanation_columns(self) -> list[str]:
        names = self.column_kinds_
        return ["baseline", *(f"{it} (column)" if it == "baseline" else it for it in names)]

    def _label_range(self) -> tuple[float, float] | None:
        """Tell `dagnorm.certify` the range that the labels are clipped to."""
        return self._model.target.label_range

    def _proved_directions(self) -> dict[Any, int]:
        """Return ``monotone_``. An unused column is listed only if it was given a constraint."""
        model, names = self._model, self._model.encoding.names
        if model.target.outputs > 1:
            return {}
        asked = [0] * len(names)
        with suppress(DagnormError):  # the argument may have been changed since the fit
            asked = read_constraints(self.monotonic_cst, names)
        rising, falling = proved_directions(model.encoding, model.network)
        signs = np.where(rising & falling, asked, rising.astype(int) - falling).tolist()
        keys = names if self._fitted.named else [int(it) if it.isdecimal() else it for it in names]
        return {key: sign for key, sign in zip(keys, signs, strict=True) if sign}

    def _adopt(self, fitted: Fitted) -> None:
        """Keep a fit, and set the public attributes from it."""
        model, columns = fitted.model, fitted.model.encoding.columns
        self._fitted = fitted
        self._module: list[Architecture] = []  # network_ is kept here once it is built
        self.n_relus_ = model.network.relus
        self.layer_widths_ = tuple(model.network.spec.widths)
        self.lambda_path_ = model.path
        self.lam_ = model.path.lam[model.path.chosen]
        self.path_shares_ = model.path_shares(fitted.base)
        self.lipschitz_bounds_ = model.lipschitz_bounds()
        self.monotone_ = self._proved_directions()
        self.certificate_ = fitted.certificate
        self.code_ = model.code
        self.categories_ = {
            c.name: [*c.levels, *c.pooled] for c in columns if isinstance(c, Categorical)
        }
        self.schema_ = fitted.full_schema
        self.column_kinds_ = {column.name: column.kind for column in columns}
        self.target_name_ = fitted.target_name
        self.groups_name_ = None if fitted.groups is None else fitted.groups.column
        self.rarer_class_ = None
        if isinstance(model.target, TwoClasses):
            self.rarer_class_ = model.target.classes[model.target.rarer]
        self.n_features_in_ = len(columns)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.named:
            self.feature_names_in_ = np.array(model.encoding.names, dtype=object)
