"""The scikit-learn regressor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from dagnorm._common.arrays import Floats
from dagnorm._common.declared_ranges import Range
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument
from dagnorm.tabular.estimators.base import PathNormEstimator
from dagnorm.tabular.targets import REGRESSION_TARGETS, Target, Tweedie
from dagnorm.tabular.training.settings import check_at_least, check_choice


@dataclass(eq=False, repr=False, kw_only=True)
class PathNormRegressor(RegressorMixin, PathNormEstimator):
    """A small ReLU network that predicts a number, with a certificate and intervals.

    ``X`` is an array or a DataFrame, and may hold categories, dates and missing values. Training
    penalises the path norm P. With a number for ``lam``, one network minimises the paper's
    ``J = R_S + λ P/√n`` (equation 25), where ``R_S`` is half the MSE on the unit scale. By default
    the model is a mean of cross-validated networks, which are regularised in further ways.

    Args:
        architecture: ``"auto"``, which gives a DenseNet where depth validates and else two layers;
            or ``"two_layer"``, ``"fully_connected"``, ``"resnet"`` or ``"densenet"``.
        monotonic_cst: By column, 1 if the prediction must never fall as the column rises, and −1
            if it must never rise. Or one such sign for each column, with 0 for no constraint.
        loss: ``"squared_error"``; ``"poisson"``, ``"gamma"`` or ``"tweedie"``, which have a log
            link; or ``"quantile"``.
        power: The Tweedie power, from 1 to 2.
        quantile: The quantile that the quantile loss predicts.
        exposure: Under a log link, a column that multiplies the prediction and is no feature.
        holdout: The share of rows set aside, which give ``certificate_`` and the intervals.
        lam: λ as a number, ``"auto"`` to choose it, or ``"theory"`` for Theorem 3's λ*.
        select: What is chosen for: cross-validated ``"accuracy"``, or the compression
            ``"certificate"``, which needs no hold-out and keeps a small quantised network.
        base: The factor by which a ReLU weights the paths through it.
        width: The most ReLUs in each layer or block of each network that is trained.
        depth: The hidden layers or blocks, but for ``"two_layer"``.
        folds: The folds of the cross-validation.
        steps: The optimiser's steps at each λ. By default they grow with the rows, and with need.
        seconds: A time limit for the fit, which then returns the best model so far. The first
            fit after installing also compiles the trainer, which does not count.
        x_range: ``(low, high)`` for all numeric columns, or a dict of such pairs by column.
        y_range: ``(low, high)`` for the labels. Labels and predictions are clipped to it.
        categories: A dict that lists the categories of each column that has them.
        barron_norm: The target's Barron norm on [0, 1]^d, to show Theorem 3 in the certificate.
        delta: The probability that ``certificate_`` fails.
        device: Where to train. The fitted model is on the CPU.
        n_jobs: The threads or joblib workers, by default every core. They do not change the result.
        verbose: Show a progress bar on standard error.
        random_state: The same seed gives the same model, unless ``seconds`` cuts the fit short.

    Attributes:
        network_: A float64 copy of the network, without dead neurons. It reads `encode`'s features.
        n_relus_: Its ReLUs.
        layer_widths_: The ReLUs in each layer or block.
        lam_: The λ that was used.
        lambda_path_: A `LambdaPath`: the error, norm and size at each λ that was tried.
        feature_importances_: Each column's share of the effect on the predictions.
        path_shares_: Each column's share of the mass of the paths from the inputs.
        lipschitz_bounds_: For each column, the most that the prediction moves per unit of it, or
            between two of its categories or dates, or between its only value and a missing one.
            Under a log link, the most that the logarithm of the predicted rate moves.
        monotone_: By column, 1 or −1 where the weights prove that the prediction never falls, or
            never rises, as the column rises.
        certificate_: The `Certificate` from the hold-out or `calibrate`. Without either it is on
            the training rows, and only indicative unless ``select="certificate"`` or all ranges
            and categories were declared.
        schema_: How each column was read. `read_table` takes it, to read new rows alike.
        categories_: The categories that are known, by column. None stands for a missing one.
        target_name_: The name of the labels, if they came as a named Series. Else None.
        groups_name_: The name of the groups, if they came as a named Series. Else None.
        code_: Under ``select="certificate"``, the bits that decode to the network. Else None.
    """

    loss: str = "squared_error"
    power: float = 1.5
    quantile: float = 0.5
    exposure: str | int | None = None
    y_range: Range | None = None
    barron_norm: float | None = None

    def predict(self, X: Any) -> Floats:
        """Return a prediction for each row.

        ``X`` may also be a record, a list of records or a dict of columns. Those and a DataFrame
        are matched by name.
        """
        return self._answer(X).predictions[:, 0]

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Floats:
        """Return, as (rows, 2), intervals that hold a new label with probability ``coverage``.

        They need ``holdout`` or `calibrate`. A row that the calibration says nothing about, such
        as one with a later date, gets an unbounded interval. Under the Poisson loss, whole labels
        give whole ends.
        """
        return self._answer(X, coverage=coverage).covered

    def explain(self, X: Any) -> pd.DataFrame:
        """Split each prediction into a ``baseline`` and a part for each column, which add up to it.

        The baseline is the prediction at the mean of the training rows' features.
        """
        return self._explain(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def _checked_target(self) -> Target:
        check_choice(argument("loss"), self.loss, tuple(REGRESSION_TARGETS))
        target = REGRESSION_TARGETS[self.loss].from_settings(self)
        if self.barron_norm is not None:
            check_at_least("barron_norm", self.barron_norm, 0)
        if self.exposure is not None and not isinstance(target, Tweedie):
            raise DagnormError(
                f"{argument('exposure')} needs a loss with a log link, and {self.loss} has none. "
                f"Pass {argument('loss', 'poisson')}, gamma or tweedie."
            )
        if self.select == "certificate" and not target.norm_bounds_apply:
            raise DagnormError(
                f"{argument('select', 'certificate')} is for the squared error and for classes. "
                f"With the {self.loss} loss, use {argument('holdout', 0.2)}."
            )
        for name, loss in ("power", "tweedie"), ("quantile", "quantile"):
            if self.loss != loss and getattr(self, name) != getattr(PathNormRegressor, name):
                notify(f"{argument(name)} has no effect without {argument('loss', loss)}.")
        return target
