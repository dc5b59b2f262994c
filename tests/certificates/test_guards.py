import numpy as np
import pandas as pd
import pytest
import torch
from certificate_cases import N, X, Y, linear, regressor
from torch import nn

from dagnorm import DagnormError
from dagnorm.certificates import certify

CLASSES = {"task": "classification"}


def holed(array, value):
    array = array.copy()
    array[5000] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"y": Y[:-1]}, "one label for each row"),
        ({"X": pd.DataFrame(X), "y": pd.Series(Y)[::-1]}, "order"),
        ({"model": lambda x: np.full(len(x), 2**62), "y": np.full(N, 2**62 + 1)} | CLASSES, "text"),
        ({"y": None}, "labels are missing"),
        ({"y": np.eye(2)[np.zeros(N, int)]}, "one-hot"),
        ({"y": np.full(N, "cat")}, "real numbers"),
        ({"X": holed(X, np.nan)}, "X is NaN or infinite in row 5000"),
        ({"y": holed(Y, np.inf)}, "y is NaN or infinite in row 5000"),
        ({"y": np.ma.masked_array(Y, np.arange(N) == 5000)}, "y is NaN"),
        ({"y": holed(Y, 1.5)}, "y_range"),
        ({"X": holed(X, 1.5), "sample": "training"}, "x_range"),
        ({"X": X[:, :2]}, "fails on a batch"),
        ({"y_range": (1, 1)}, "y_range"),
        ({"x_range": (1, 0)}, "x_range"),
        ({"sample": "test"}, "sample must be"),
        ({"task": "ranking"}, "task must be"),
        ({"delta": 1}, "delta"),
        ({"base": 0.5}, "base"),
        ({"batch_size": 0}, "batch_size"),
        ({"model": "model.pt"}, "cannot be called"),
        ({"model": linear([[np.nan, 0, 0]])}, "output is NaN"),
        ({"model": lambda x: x.mean()}, "for each row"),
        ({"model": nn.BatchNorm1d(3, track_running_stats=False)}, "not independent"),
        ({"model": lambda x: x[:, 0] / abs(x[:, 0]).sum() * 1e3}, "not independent"),
        ({"model": lambda x: x[0] - x[0].mean(), "X": pd.DataFrame(X)}, "not independent"),
        ({"model": nn.LSTM(3, 1)}, "returns a tuple"),
        ({"model": lambda x: x}, "classes 0 to 2"),
        ({"model": lambda x: x, "y": np.full(N, 3)}, "classes 0 to 2"),
        ({"model": lambda x: x, "y": np.full(N, -1)}, "classes 0 to 2"),
        ({"model": lambda x: x, "task": "regression"}, "one output"),
        ({"model": lambda x: x, "y_range": (0, 2)}, "y_range is for regression"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    with pytest.raises(DagnormError, match=message):
        certify(**{"model": regressor(), "X": X, "y": Y, "sample": "holdout"} | change)


def test_a_module_that_is_random_in_eval_mode_is_refused():
    class Careless(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x.repeat(1, 20)).sum(dim=1)

    torch.manual_seed(0)
    with pytest.raises(DagnormError, match="dropout"):
        certify(Careless(), X, Y, sample="holdout")
