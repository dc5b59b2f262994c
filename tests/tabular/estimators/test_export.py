"""Exported table models, run by onnxruntime alone, against the estimator's own predictions."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from onnx_cases import onnx, onnxruntime

import dagnorm as dn
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.targets import Mean
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.spec import ARCHITECTURES, NetworkSpec
from dagnorm.tabular.training.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")

FIXTURES = Path(__file__).parent / "fixtures"


def table(rows, new=False):
    """Every kind of column. New rows also leave the ranges, and hold unseen and missing values."""
    rng, spread = np.random.default_rng(new), 1 + new
    days = pd.to_timedelta(rng.uniform(-900, 900, rows) * spread, "D")
    X = pd.DataFrame(
        {
            "size": rng.normal(size=rows) * spread,
            "prediction": np.where(rng.random(rows) < 0.2, np.nan, rng.random(rows) * 1e9),
            "Wärme art": rng.choice(["gas", "öl", None, *["new"] * new], rows),
            "shop": pd.Categorical(rng.integers(400 * spread, size=rows)),
            "lit": rng.random(rows) < 0.5,
            "when": pd.Timestamp("1970-06-01") + days.round("s"),
            "same": 7.0 * spread,
            "empty": rng.random(rows) if new else np.nan,
        }
    )
    return X.mask(rng.random(X.shape) < 0.05 * new * (X.dtypes != np.dtype(bool)).to_numpy())


def served(path, X):
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, inputs = onnxruntime.InferenceSession(path, options), {}
    for port, (name, cells) in zip(session.get_inputs(), X.items(), strict=True):
        if cells.dtype.kind == "M":
            cells = (cells - pd.Timestamp(0)) / pd.Timedelta(days=1)
        if cells.dtype.kind in "fib":
            inputs[str(name)] = cells.to_numpy(float)[:, None]
        else:
            texts = ["" if pd.isna(cell) else str(cell) for cell in cells]
            inputs[str(name)] = np.array(texts, object).reshape(-1, 1)
        assert port.name == str(name)
    return session.run(None, inputs)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_feature_reaches_a_network_without_zeros(architecture, tmp_path):
    X, new = table(1500), table(500, new=True)
    plain = Encoding.fit(X)
    encoding = plain.refine(plain.read(X), [5] * X.shape[1])
    assert encoding.columns[0].knots and encoding.columns[3].pooled
    spec = NetworkSpec.plan(architecture, encoding.size, 6, 3, 1)
    weights = Weights(spec, np.random.default_rng(0).normal(size=spec.size)).scale_outputs(1e-3)
    model = Model(
        encoding, Mean(-5, 95), weights, LambdaPath((1,), (0,), (0,), (0,), 0, "training")
    )
    estimator = dn.PathNormRegressor(lam=1, steps=1).fit(X, X["size"])
    estimator._adopt(replace(estimator._fitted, model=model, centre=np.zeros(encoding.size)))
    estimator.to_onnx(tmp_path / "m.onnx", explain=True)
    wanted = model.predict(encoding.read(new))
    assert len(np.unique(wanted)) > 250
    prediction, explanation = served(tmp_path / "m.onnx", new)
    np.testing.assert_allclose(prediction, wanted, rtol=0, atol=1e-10)
    np.testing.assert_allclose(explanation, estimator.explain(new), rtol=0, atol=1e-9)


def test_a_fitted_regressor_takes_any_number_of_rows(tmp_path):
    X, new = table(300), table(300, new=True)
    model = dn.PathNormRegressor(lam=1e-3, width=8).fit(X, X["size"].abs() + X.lit)
    model.to_onnx(tmp_path / "m.onnx")
    for rows in 300, 1, 0:
        (found,) = served(tmp_path / "m.onnx", new[:rows])
        np.testing.assert_allclose(found, model.predict(new)[:rows, None], rtol=0, atol=1e-10)


@pytest.mark.parametrize("classes", [[False, True], [7, 3, 5], ["yes", "no", "vielleicht"]])
def test_a_classifier_gives_its_probabilities_and_its_labels(classes, tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).random((200, 3)))
    y = np.array(classes)[X.to_numpy()[:, : len(classes)].argmax(1)]
    model = dn.PathNormClassifier(lam=1e-3, width=8).fit(X.to_numpy(), y)
    model.to_onnx(tmp_path / "m.onnx")
    probabilities, labels = served(tmp_path / "m.onnx", X)
    np.testing.assert_allclose(probabilities, model.predict_proba(X.to_numpy()), atol=1e-10)
    assert labels.tolist() == model.predict(X.to_numpy()).tolist()
    (entry,) = onnx.load(tmp_path / "m.onnx").metadata_props
    assert json.loads(entry.value) == sorted(classes)


@pytest.mark.parametrize(
    "options",
    [{}, {"loss": "quantile"}, {"loss": "poisson", "exposure": "years"}, {"loss": "tweedie"}],
    ids=str,
)
def test_intervals_and_explanations_equal_the_librarys(options, tmp_path):
    X, new = (table(1200, it).assign(years=np.linspace(0.1, 2, 1200)) for it in (False, True))
    y = np.random.default_rng(0).poisson(X.years * np.exp(X["size"] + X.lit))
    model = dn.PathNormRegressor(lam=0.01, width=8, holdout=0.2, **options).fit(X, y)
    model.to_onnx(tmp_path / "m.onnx", coverage=0.8, explain=True)
    found, intervals = np.hstack(served(tmp_path / "m.onnx", new)), model.predict_interval(new, 0.8)
    assert 0.1 < np.isinf(intervals[:, 1]).mean() < 0.9
    wanted = np.column_stack([model.predict(new), intervals, model.explain(new)])
    np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("count", "threshold", "label"), [(2, 0.2, None), (2, None, 0), (4, None, None)]
)
def test_sets_and_explanations_equal_the_librarys(count, threshold, label, tmp_path):
    X, new = table(800), table(300, new=True)
    y = np.digitize(X["size"] + np.random.default_rng(1).normal(size=800), [-1, 0, 1][: count - 1])
    model = dn.PathNormClassifier(lam=0.01, width=8, holdout=0.3, threshold=threshold).fit(X, y)
    model.to_onnx(tmp_path / "m.onnx", coverage=0.8, explain=True, label=label)
    _, labels, sets, explanation = served(tmp_path / "m.onnx", new)
    assert (labels == model.predict(new)).all() and (sets == model.predict_set(new, 0.8)).all()
    np.testing.assert_allclose(explanation, model.explain(new, label), atol=1e-10)


@pytest.mark.parametrize(
    ("x_unit", "y_unit"), [(1, 1e-50), (1e-50, 1), (1e60, 1e60), (1, 1 + 1e-8), (1, 0.123456789)]
)
def test_the_export_equals_predict_at_any_scale(x_unit, y_unit, tmp_path):
    """onnxruntime simplifies graphs by their constants as float32."""
    X = pd.DataFrame({"x": np.linspace(0.5, 1.5, 200) * x_unit})
    model = dn.PathNormRegressor(lam=1e-3, width=4).fit(X, np.linspace(1, 2, 200) * y_unit)
    model.to_onnx(tmp_path / "m.onnx")
    np.testing.assert_allclose(served(tmp_path / "m.onnx", X)[0][:, 0], model.predict(X), 1e-12)


def test_a_category_may_be_spelled_as_another_type_would_be(tmp_path):
    X = pd.DataFrame({"k": pd.Categorical([1, 2, None] * 20)})
    model = dn.PathNormRegressor(lam=1e-4, width=4).fit(X, [1, 5, 9] * 20)
    model.to_onnx(tmp_path / "m.onnx")
    (found,) = served(tmp_path / "m.onnx", pd.DataFrame({"k": ["1.0", "2", "nan"]}))
    np.testing.assert_allclose(found[:, 0], model.predict(X[:3]))


@pytest.mark.parametrize("kind", ["accuracy", "certificate"])
def test_the_command_exports_a_version_1_file(kind, cli, tmp_path):
    rows, path = (
        pd.read_csv(FIXTURES / "v1.csv", keep_default_na=False, na_values=""),
        tmp_path / "m.onnx",
    )
    found = cli("export", FIXTURES / f"v1-{kind}.dagnorm", "-o", path, "--json").json
    assert list(found["outputs"]) == ["prediction"]
    np.testing.assert_allclose(served(path, rows[list(found["inputs"])])[0][:, 0], rows[kind])


@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
@pytest.mark.parametrize("ordered", [False, True])
def test_other_spellings_of_a_category_are_read_as_predict_reads_them(ordered, tmp_path):
    levels = ["gas", "Heat Pump", "öl", "a+b (c)", "Twin", "twin", "7", "012", "True", "St. Ives."]
    codes = np.arange(550) % 11 - 1
    X = pd.DataFrame({"kind": pd.Categorical.from_codes(codes, levels, ordered=ordered)})
    model = dn.PathNormRegressor(lam=1e-4, width=8, monotonic_cst={"kind": int(ordered)})
    model.fit(X, codes).to_onnx(tmp_path / "m.onnx", explain=True)
    styles = str, str.upper, str.swapcase, "{:<20}".format, "\t {}\r\n".format, "\xa0{}.".format
    texts = [style(level) for level in levels for style in styles]
    texts += [
        "heat_pump",
        "HEAT   pump",
        "heatpump",
        "007",
        "7.00",
        "70",
        "12",
        "0012",
        "1",
        "gass",
    ]
    new = pd.DataFrame({"kind": [*texts, "", "   ", "NA", "N/A", "st. ives", "aab c"]})
    found = served(tmp_path / "m.onnx", new)[0][:, 0]
    assert new.kind[~np.isclose(found, model.predict(new))].tolist() == []


@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
def test_padding_is_ignored_among_many_levels(tmp_path):
    shops = [f"Shop number {i}" for i in range(700)]
    X = pd.DataFrame({"shop": shops})
    model = dn.PathNormRegressor(lam=1e-5, width=4, categories={"shop": shops})
    model.fit(X, np.arange(700.0)).to_onnx(tmp_path / "m.onnx")
    (found,) = served(tmp_path / "m.onnx", X + "  ")
    np.testing.assert_allclose(found[:, 0], model.predict(X), atol=1e-9)
