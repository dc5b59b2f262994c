"""Opening a saved estimator of either kind."""

from dagnorm.io.disk import PathLike
from dagnorm.tabular.estimators.classifier import PathNormClassifier
from dagnorm.tabular.estimators.regressor import PathNormRegressor
from dagnorm.tabular.estimators.saving import load_fit
from dagnorm.tabular.targets import ManyClasses


def load(path: PathLike) -> PathNormRegressor | PathNormClassifier:
    """Read a model that an estimator's ``save`` or ``dagnorm fit`` wrote. No code is run."""
    fitted, parameters = load_fit(path)
    target = fitted.model.target
    estimator = PathNormClassifier() if target.class_texts else PathNormRegressor()
    known = estimator.get_params()
    estimator.set_params(**{name: value for name, value in parameters.items() if name in known})
    if isinstance(target, ManyClasses):  # older files may list a threshold that was never in use
        estimator.set_params(threshold=target.threshold)
    estimator._adopt(fitted)
    estimator._fitted_params = estimator.get_params()
    return estimator
