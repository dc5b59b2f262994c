"""Every route to a certificate comes to the same decision about the same rows."""

import numpy as np
import pandas as pd
import pytest

import dagnorm as dn
from dagnorm.certificates import collect, conclude

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")


def rows(seed, n=300):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.random((n, 2)), columns=["a", "b"])
    return X, X.a + rng.normal(0, 0.1, n)


@pytest.fixture(scope="module")
def model():
    return dn.PathNormRegressor(lam=0.01, steps=20, holdout=0.2, random_state=0).fit(*rows(0))


@pytest.mark.parametrize(
    "X, y, reason",
    [
        (*rows(0), "trained the model"),
        (*(pd.concat([part, part], ignore_index=True) for part in rows(1)), "copies"),
        (*(pd.concat([part, part], ignore_index=True) for part in rows(0)), "trained the model"),
    ],
)
def test_each_route_gives_the_same_reason(model, X, y, reason):
    doubt = model.certify(X, y).doubt
    assert reason in doubt
    assert dn.certify(model, X, y, sample="holdout").doubt == doubt
    with pytest.raises(dn.DagnormError) as refusal:
        model.calibrate(X, y)
    assert str(refusal.value) == doubt


def test_one_bad_shard_voids_the_whole_in_either_order(model):
    new, seen = (collect(model, *rows(seed), sample="holdout") for seed in (1, 0))
    assert conclude(new).doubt is None
    assert "trained the model" in conclude(new + seen).doubt
    assert conclude(seen + new).doubt == conclude(new + seen).doubt
