"""Suggesting a loss or a threshold that suits the labels better than the default."""

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.wording import argument
from dagnorm.report.loss_wording import RARE_SHARE

_SKEWED_AMOUNTS = 1.5  # an exponential distribution has a skewness of 2
_SKEWED_COUNTS = 0.3
_LARGEST_MEDIAN_COUNT = 100


def loss_advice(y: Floats) -> str:
    """Name a loss that may suit these labels better than the squared error, if there is one."""
    has_two_values = np.isin(y, [y.min(), y.max()]).all()  # those are classes
    if y.min() < 0 or has_two_values:
        return ""
    centred = y / y.max() - np.mean(y / y.max())  # scaled, so that no cube overflows
    skewness = np.mean(centred**3) / np.mean(centred**2) ** 1.5
    are_whole = not (y % 1).any()
    are_small = y.min() <= 1 < y.max() and np.median(y) < _LARGEST_MEDIAN_COUNT
    if are_whole and are_small and skewness > _SKEWED_COUNTS:
        kind, loss = "counts", "poisson"
    elif skewness > _SKEWED_AMOUNTS and y.min() == 0:
        kind, loss = "skewed amounts with zeros", "tweedie"
    elif skewness > _SKEWED_AMOUNTS:
        kind, loss = "skewed amounts", "gamma"
    else:
        return ""
    return f"The labels look like {kind}, which {argument('loss', loss)} may fit better."


def threshold_advice(rarer_class: str, share: float) -> str:
    """Suggest a threshold, if the rarer of two classes is so rare that it is seldom predicted."""
    if share >= RARE_SHARE:
        return ""
    return (
        f"{rarer_class!r} is rare. To find more of it, lower the threshold: "
        f"{argument('threshold', float(f'{share:.2g}'))} flags each row of above-average risk."
    )
