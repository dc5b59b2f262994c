"""The range of a table model, against its own predictions, and ``dagnorm range``."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import dagnorm as dn

FIXTURES = Path(__file__).parents[1] / "tabular/estimators/fixtures"
QUICK = {"lam": 1e-4, "width": 8, "steps": 150, "holdout": 0, "n_jobs": 1, "random_state": 0}


def cars(rows, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": rng.uniform(18, 80, rows),
            "km": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(3, 1, rows)),
            "fuel": rng.choice(np.array(["gas", "diesel", "electric", None]), rows),
            "sold": pd.Timestamp("2021-01-01")
            + pd.to_timedelta(rng.integers(0, 20_000, rows), "h"),
            "years": rng.uniform(0.2, 2, rows),
        }
    )


X = cars(800)
RISK = (
    np.sin(X.age / 9) * (X.fuel == "gas")
    + X.km.isna()
    + (X.sold.dt.day_of_week == 2)
    + np.sin(X.sold.dt.day_of_year / 58)
    + X.sold.dt.hour / 24
)
MODELS = {
    "number": lambda: dn.PathNormRegressor("densenet", **QUICK).fit(X, 100 * RISK.rename("cost")),
    "count": lambda: dn.PathNormRegressor(loss="poisson", exposure="years", **QUICK).fit(
        X, (np.exp(RISK) * X.years).round()
    ),
    "two classes": lambda: dn.PathNormClassifier("fully_connected", **QUICK).fit(X, RISK > 0.7),
    "three classes": lambda: dn.PathNormClassifier(**QUICK).fit(X, pd.qcut(RISK, 3, [*"abc"])),
}


@pytest.fixture(scope="module")
def fitted():
    return {name: fit() for name, fit in MODELS.items()}


def predictions(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows).reshape(len(rows), -1)


def assert_sound(model, found, rows):
    values = predictions(model, rows)
    assert (found.low <= values.min(0)).all() and (values.max(0) <= found.high).all()
    assert (found.low <= found.seen_low).all() and (found.seen_high <= found.high).all()
    assert predictions(model, found.argmin).diagonal() == approx(found.seen_low)
    assert predictions(model, found.argmax).diagonal() == approx(found.seen_high)


@pytest.mark.parametrize("seconds", [0, 0.2])
@pytest.mark.parametrize("name", MODELS)
def test_no_row_leaves_the_range(fitted, name, seconds):
    model, rows = fitted[name], cars(3000, seed=1)
    assert_sound(model, model.output_range(seconds=seconds), X)
    rows["age"], rows["km"] = 30 + rows.age % 10, 5 + rows.km.fillna(0) % 20
    rows["fuel"], rows["years"] = rows.fuel.where(rows.fuel == "gas", None), rows.years.clip(0.5, 1)
    rows["sold"] = pd.Timestamp("2021-12-30") + pd.to_timedelta(rows.index * 2, "min")
    box = {"age": (30, 40), "km": [5, 25], "fuel": ["gas", None], "years": (0.5, 1)}
    found = model.output_range(box | {"sold": ("2021-12-30", rows.sold.max())}, seconds)
    assert_sound(model, found, rows)
    for place in found.argmin, found.argmax:
        assert place.age.between(30, 40).all() and place.km.between(5, 25).all()
        assert place.fuel.dropna().eq("gas").all()
        assert place.sold.between(rows.sold.min(), rows.sold.max()).all()


@pytest.mark.parametrize("name", MODELS)
def test_one_row_gives_its_own_prediction(fitted, name):
    for row in X[X.km.isna()][:1], X[X.sold.dt.hour == 0][:1]:
        found = fitted[name].output_range(row.iloc[0].to_dict())
        assert (found.low, found.high) == (approx(predictions(fitted[name], row)[0], abs=1e-6),) * 2


@pytest.mark.parametrize("name", ["number", "count", "two classes"])
def test_the_compiled_search_closes_the_gap_over_numbers_gaps_and_categories(fitted, name):
    model, rows = fitted[name], cars(20_000, seed=2).assign(sold=pd.Timestamp("2021-06-01"))
    rows["years"] = rows.years.clip(X.years.min(), X.years.max())
    found = model.output_range({"sold": "2021-06-01"}, seconds=60)
    assert_sound(model, found, rows)
    span = found.seen_high - found.seen_low
    assert (found.high - found.low <= 1.0001 * span).all()


def test_splitting_finds_the_best_age_and_category(fitted):
    model, box = fitted["number"], {"km": 20, "years": 1, "sold": "2021-06-01"}
    grid = pd.MultiIndex.from_product(
        [np.linspace(X.age.min(), X.age.max(), 2000), X.fuel.unique()], names=["age", "fuel"]
    )
    values = model.predict(grid.to_frame(index=False).assign(**box)[X.columns])
    found = model.output_range(box, seconds=30)
    assert (found.low[0], found.high[0]) == approx((values.min(), values.max()), abs=0.1)


@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v[12]-*.dagnorm")), ids=lambda p: p.stem)
def test_a_model_of_an_earlier_version_has_a_range(path):
    model, rows = dn.load(path), pd.read_csv(FIXTURES / f"{path.stem[:2]}.csv")
    rows = rows[list(model.column_kinds_)]
    for name, levels in model.categories_.items():
        rows = rows[rows[name].astype(str).isin(levels)]
    assert_sound(model, model.output_range(seconds=0.05), rows)


def test_an_array_names_its_columns_by_position():
    rows = np.random.default_rng(0).random((200, 2))
    model = dn.PathNormRegressor(**QUICK).fit(rows, rows[:, 0])
    found = model.output_range({0: (0.2, 0.4)})
    assert_sound(model, found, rows[abs(rows[:, 0] - 0.3) < 0.1])
    with pytest.warns(dn.DagnormWarning, match="reaches past the values"):
        assert model.output_range({0: (0, 9)}).high < 1.5


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ({"agee": 3}, "Did you mean 'age'"),
        ({"age": (40, 30)}, "a low and then a high"),
        ({"age": (30, np.inf)}, "finite number"),
        ({"age": ["young"]}, "finite number"),
        ({"age": (30, None)}, "finite number"),
        ({"sold": (1, 2)}, "date"),
        ({"years": (0, 1)}, "above 0"),
        ({"fuel": []}, "is empty"),
        ({"fuel": ["gas", "coal"]}, "holds 'coal'"),
        ([(30, 40)], "dict"),
    ],
)
def test_a_bad_box_is_explained(fitted, box, message):
    with pytest.raises(dn.DagnormError, match=message):
        fitted["count"].output_range(box)


def test_the_command_bounds_a_saved_model(fitted, cli, tmp_path):
    fitted["number"].save(path := tmp_path / "cars.dagnorm")
    where = "--where", "age=30..40", "--where", "fuel=gas", "--where", "fuel=diesel"
    found = fitted["number"].output_range({"age": (30, 40), "fuel": ["gas", "diesel"]})
    data = cli("range", path, *where, "--json").json
    assert (data["low"], data["high"]) == (approx(found.low), approx(found.high))
    assert 30 <= data["argmax"][0]["age"] <= 40
    assert "predicted cost is proved to lie" in " ".join(cli("range", path).out.split())
    assert "--where" in cli("range", path, "--x-range", 0, 1).err
    assert "LOW..HIGH" in cli("range", path, "--where", "age=30-40").err
    assert "twice" in cli("range", path, "--where", "age=30", "--where", "age=40").err


def test_the_command_bounds_a_network_and_rounds_outward(cli, tmp_path):
    edges = [("a", "h", 1.0000001, "param"), ("b", "h", -1, "param"), ("h", "y", 1, "relu")]
    dn.Graph.from_edges(edges, inputs=["a", "b"], outputs=["y"]).to_csv(path := tmp_path / "g.csv")
    assert "and 2.00001." in cli("range", path).out
    data = cli("range", path, "--low", "-1,0.5", "--high", "1", "--seconds", 1, "--json").json
    assert (data["high"], data["argmax"]) == (approx([0.5], abs=1e-6), [[1, 0.5]])
    for flags in (
        ["--low", 0],
        ["--low", "0,0,0", "--high", 1],
        ["--x-range", 1, 0],
        ["--where", "a=1"],
    ):
        assert cli("range", path, *flags).code == 2


def test_truth_values_are_a_list_and_no_range():
    X = pd.DataFrame({"lit": np.arange(100) % 2 == 0, "x": np.linspace(0, 1, 100)})
    model = dn.PathNormRegressor(lam=1e-4, width=4).fit(X, 5 * X.lit + X.x)
    found = model.output_range({"lit": [True, False], "x": 0.5})
    both = model.predict(X[:2].assign(x=0.5))
    np.testing.assert_allclose(np.ravel([found.high, found.low]), both, atol=1e-6)


@pytest.mark.parametrize("other", [None, "c"])
@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
def test_a_declared_list_of_categories_does_not_hide_the_others_that_training_saw(other):
    X = pd.DataFrame({"kind": ["a", "b", other] * 40})
    model = dn.PathNormRegressor(categories={"kind": ["a", "b"]}, **QUICK)
    model.fit(X, [0.0, 1.0, 9.0] * 40)
    assert_sound(model, model.output_range(), X)
