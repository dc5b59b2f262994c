"""Opening a saved estimator of either kind."""

from dagnorm.estimators.classifier import PathNormClassifier
from dagnorm.estimators.regressor import PathNormRegressor
from dagnorm.estimators.saving import load_fit
from dagnorm.files.disk import PathLike


def load(path: PathLike) -> PathNormRegressor | PathNormClassifier:
    """Read a model that an estimator's ``save`` or ``dagnorm fit`` wrote. No code is run."""
    fitted, parameters = load_fit(path)
    estimator = PathNormClassifier() if fitted.model.task.class_texts else PathNormRegressor()
    known = estimator.get_params()
    estimator.set_params(**{name: value for name, value in parameters.items() if name in known})
    estimator._adopt(fitted)
    return estimator
