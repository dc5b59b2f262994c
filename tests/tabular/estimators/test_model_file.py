import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from garbling import survivors
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from table_cases import QUICK, houses

import dagnorm as dn
from dagnorm.io.model_file import VERSION

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def regressor():
    return dn.PathNormRegressor("densenet", holdout=0.2, **QUICK).fit(*houses())


@pytest.fixture
def path(regressor, tmp_path):
    regressor.save(tmp_path / "m.dagnorm")
    return tmp_path / "m.dagnorm"


def test_a_model_comes_back_whole(regressor, path):
    loaded, (X, _) = dn.load(path), houses(seed=1)
    np.testing.assert_array_equal(loaded.predict(X), regressor.predict(X))
    np.testing.assert_array_equal(loaded.lipschitz_bounds_, regressor.lipschitz_bounds_)
    np.testing.assert_array_equal(loaded.predict_interval(X), regressor.predict_interval(X))
    np.testing.assert_array_equal(loaded.feature_importances_, regressor.feature_importances_)
    assert loaded.explain(X).equals(regressor.explain(X))
    assert loaded.get_params() == regressor.get_params()
    for name in "lambda_path_", "categories_", "target_name_", "n_relus_":
        assert getattr(loaded, name) == getattr(regressor, name)
    assert loaded.certificate_.to_json() == regressor.certificate_.to_json()


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("kind", ["accuracy", "certificate"])
def test_a_file_of_each_format_version_predicts_as_it_did(version, kind):
    """Each table holds some rows, and what the release that wrote the models predicted."""
    table = pd.read_csv(FIXTURES / f"v{version}.csv", keep_default_na=False, na_values=[""])
    loaded = dn.load(FIXTURES / f"v{version}-{kind}.dagnorm")
    np.testing.assert_allclose(loaded.predict(table), table[kind], rtol=1e-12)
    assert (loaded.code_ is not None) == (kind == "certificate")
    assert loaded.certificate_.informative == (kind == "certificate")
    with pytest.warns(dn.DagnormWarning, match="trained the model"):
        loaded.certify(*houses(6000))


def test_version_2_files_keep_their_intervals_and_classes():
    table = pd.read_csv(FIXTURES / "v2.csv", keep_default_na=False, na_values=[""])
    upper = dn.load(FIXTURES / "v2-accuracy.dagnorm").predict_interval(table)[:, 1]
    np.testing.assert_allclose(upper, table["upper"], rtol=1e-12)
    classifier = dn.load(FIXTURES / "v2-classes.dagnorm")
    assert classifier.predict(table).tolist() == table["class"].tolist()
    np.testing.assert_allclose(classifier.predict_proba(table)[:, 0], table["high"], rtol=1e-9)


@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
@pytest.mark.parametrize("version", ["v3", "v4"])
def test_later_files_keep_their_losses_limits_threshold_and_groups(version):
    table = pd.read_csv(
        FIXTURES / f"{version}.csv", keep_default_na=False, na_values=[""], parse_dates=["sold"]
    )
    prices, counts, classes = (
        dn.load(FIXTURES / f"{version}-{kind}.dagnorm")
        for kind in ("accuracy", "counts", "classes")
    )
    np.testing.assert_allclose(prices.predict_interval(table)[:, 1], table["upper"], rtol=1e-12)
    np.testing.assert_allclose(counts.predict(table), table["counts"], rtol=1e-12)
    np.testing.assert_allclose(counts.predict_interval(table)[:, 1], table["most_counts"], 1e-12)
    assert "in groups" in counts.certify(table, [1] * len(table)).doubt
    assert classes.predict(table).tolist() == table["class"].tolist()
    assert classes.predict_set(table)[:, 0].tolist() == table["may_be_high"].tolist()
    np.testing.assert_allclose(classes.predict_proba(table)[:, 0], table["high"], rtol=1e-9)


@pytest.mark.parametrize("kind", ["accuracy", "certificate"])
def test_a_version_1_file_keeps_its_tensors_and_has_only_path_shares(kind, tmp_path):
    dn.load(FIXTURES / f"v1-{kind}.dagnorm").save(tmp_path / "again")
    loaded, (X, _) = dn.load(tmp_path / "again"), houses(50)
    module = loaded.network_
    for name, stored in load_file(FIXTURES / f"v1-{kind}.dagnorm").items():
        found = module.get_parameter(name).detach().numpy()[-len(stored) :]
        np.testing.assert_array_equal(found.ravel(), stored.ravel())
    outputs = module(torch.tensor(loaded.encode(X))).detach()
    np.testing.assert_allclose(loaded._model.outputs(loaded._read(X)), outputs, atol=1e-12)
    np.testing.assert_allclose(loaded.explain(X).sum(axis=1), loaded.predict(X))
    with pytest.warns(dn.DagnormWarning, match="version 1.*path_shares_"):
        np.testing.assert_array_equal(loaded.feature_importances_, loaded.path_shares_)


def test_an_argument_given_as_a_series_keeps_its_names(tmp_path):
    signs = pd.Series({"noise": -1, "area": 1})
    dn.PathNormRegressor(monotonic_cst=signs, lam=0.01, width=4).fit(*houses()).save(tmp_path / "m")
    assert dn.load(tmp_path / "m").monotonic_cst == dict(signs)


def test_a_newer_or_foreign_file_is_refused(path):
    arrays = load_file(path)
    with safe_open(path, "np") as content:
        envelope = json.loads(content.metadata()["dagnorm-model"])
    save_file(arrays, path, {"dagnorm-model": json.dumps(envelope | {"version": VERSION + 1})})
    with pytest.raises(dn.DagnormError, match=r"newer.*Upgrade"):
        dn.load(path)
    save_file(arrays, path)
    with pytest.raises(dn.DagnormError, match="not a dagnorm model"):
        dn.load(path)


def test_damage_never_changes_a_prediction(regressor, path):
    X, _ = houses(20)
    for loaded in survivors(dn.load, path, 500):
        np.testing.assert_array_equal(loaded.predict(X), regressor.predict(X))
