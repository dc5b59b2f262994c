"""Someone who has a model file and knows a row but for one cell learns little about that cell."""

import base64
from pathlib import Path

import numpy as np
import pytest
from table_cases import houses

import dagnorm as dn
from dagnorm.certificates.copies import _positions, _row_hashes
from dagnorm.io.model_file import read_model

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
QUICK = {"lam": 0.01, "width": 8, "steps": 50, "n_jobs": 1}


def people(rows, seed=0):
    """The first column is the secret."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.integers(2, size=rows), rng.random((rows, 3))]
    return X, X[:, 1] + 0.02 * X[:, 0] + rng.normal(size=rows)


def with_other_secret(X):
    return np.c_[1 - X[:, 0], X[:, 1:]]


def share_right(for_truth, for_other):
    """Guess the value with more evidence, and toss a coin where they tie."""
    return 0.5 + np.sign(1.0 * for_truth - for_other).mean() / 2


def bits_set(path, columns):
    seen = read_model(path)[2]["seen"]
    bits = np.unpackbits(np.frombuffer(base64.b64decode(seen["bits"]), np.uint8))
    hashes = _row_hashes(columns, np.float32)
    return sum(bits[at] for at in _positions(hashes, seen["probes"], len(bits)))


def test_the_remembered_rows_allow_at_most_60_right_guesses_in_100(tmp_path):
    (X, y), path = people(10_000), tmp_path / "m"
    dn.PathNormRegressor(holdout=0, **QUICK).fit(X, y).save(path)
    assert 0.55 < share_right(bits_set(path, X.T), bits_set(path, with_other_secret(X).T)) <= 0.6
    loaded = dn.load(path)
    assert "trained the model" in loaded.certify(X[:400], y[:400]).doubt
    assert loaded.certify(*people(400, seed=1)).guaranteed
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_an_older_file_loses_its_exact_filter_when_it_is_saved_again(tmp_path):
    old, new = Path(__file__).parent / "fixtures" / "v3-certificate.dagnorm", tmp_path / "m"
    model, (X, y) = dn.load(old), houses(6000)
    model.save(new)
    truth = model._read(X)
    if model._fitted.seen.with_labels:
        truth = [*truth, y]
    other = [truth[0] + 1, *truth[1:]]
    assert share_right(bits_set(old, truth), bits_set(old, other)) > 0.95
    assert share_right(bits_set(new, truth), bits_set(new, other)) <= 0.6
    assert "trained the model" in dn.load(new).certify(X[:400], y[:400]).doubt


@pytest.mark.parametrize("rows", [200, 6000])
def test_few_calibration_rows_can_be_looked_up_by_their_scores(rows, tmp_path):
    X, y = people(rows, seed=1)
    model = dn.PathNormRegressor(holdout=0, **QUICK).fit(*people(40)).calibrate(X, y)
    model.save(tmp_path / "m")
    stored = read_model(tmp_path / "m")[1]["calibration.scores"]
    errors = np.sort(np.abs(model.predict(X) - y))  # the scores, after a fit on so few rows
    found = np.isclose(errors[:, None], stored, rtol=1e-12, atol=0).any(axis=1)
    assert found.sum() == len(stored) <= 0.03 * rows
    loaded = dn.load(tmp_path / "m")
    for coverage in 0.5, 0.8, 0.9, 0.95, 0.99, 0.123, 0.937:
        exact, thinned = (np.diff(it.predict_interval(X, coverage)) for it in (model, loaded))
        assert (thinned >= exact).all() if coverage in (0.123, 0.937) else (thinned == exact).all()


def test_a_file_does_not_rank_numbered_groups_by_their_predictions(tmp_path):
    X, y = people(300)
    dn.PathNormRegressor(**QUICK).fit(X, y, groups=np.arange(300)).save(tmp_path / "m")
    assert read_model(tmp_path / "m")[2]["groups"]["signs"] is None
