import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import dagnorm as dn
from dagnorm.tabular.features.columns import Numeric
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.monotone import proved_directions
from dagnorm.tabular.training.spec import ARCHITECTURES, NetworkSpec
from dagnorm.tabular.training.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore:Some values lie outside")
QUICK = {"folds": 2, "steps": 60, "width": 16}
ASKED = {"age": 1, "km": -1}


def cars(rows=600, seed=0):
    """The label dips along both constrained columns, so a free model is not monotone."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.random((rows, 3)), columns=["age", "km", "free"])
    X["fuel"] = rng.choice(["gas", "diesel"], rows)
    y = X.age * (1 + X.free) - X.km + 0.2 * np.sin(12 * X.age) + 0.2 * np.sin(12 * X.km)
    return X, y + np.sin(6 * X.free) + (X.fuel == "gas")


def worst_step(predict, column, sign, probes=20_000):
    """Return the furthest that a prediction moves the wrong way as the column rises."""
    X, rng = cars(probes, seed=1)[0], np.random.default_rng(2)
    X[column] = 1.4 * X[column] - 0.2
    higher = X.assign(**{column: X[column] + 10 ** rng.uniform(-4, 0, probes)})
    return (sign * (predict(X) - predict(higher))).max()


@pytest.mark.parametrize("lam", ["auto", 0.002])
@pytest.mark.parametrize("architecture", ["auto", *ARCHITECTURES])
def test_constraints_hold_at_any_depth_and_the_model_still_learns(architecture, lam):
    model = dn.PathNormRegressor(architecture, lam=lam, depth=3, monotonic_cst=ASKED, **QUICK)
    assert model.fit(*cars()).monotone_ == ASKED
    assert all(worst_step(model.predict, *pair) < 1e-12 for pair in ASKED.items())
    assert model.score(*cars(seed=3)) > 0.8


def test_a_free_model_of_those_rows_is_neither_monotone_nor_said_to_be():
    model = dn.PathNormRegressor(**QUICK).fit(*cars())
    assert model.monotone_ == {}
    assert worst_step(model.predict, "age", 1) > 0.01


def test_a_million_probes_find_no_violation():
    model = dn.PathNormRegressor("densenet", monotonic_cst=ASKED, **QUICK).fit(*cars())
    assert worst_step(model.predict, "age", 1, probes=10**6) < 1e-12


def test_the_second_class_follows_the_constraints_also_after_loading(tmp_path):
    X, y = cars()
    model = dn.PathNormClassifier(monotonic_cst=ASKED, **QUICK).fit(X, np.where(y > 0.7, "b", "a"))
    model.save(tmp_path / "model")
    loaded = dn.load(tmp_path / "model")
    assert loaded.monotone_ == ASKED
    assert worst_step(lambda rows: loaded.predict_proba(rows)[:, 1], "km", -1) < 1e-12


def test_an_array_takes_a_sign_for_each_column_and_a_contrary_one_is_kept():
    X, y = cars()
    model = dn.PathNormRegressor(loss="poisson", monotonic_cst=[-1, -1, 0], **QUICK)
    assert model.fit(X.to_numpy()[:, :3].astype(float), np.exp(y)).monotone_ == {0: -1, 1: -1}


def test_dates_truth_values_and_columns_with_gaps_can_be_constrained():
    X, y = cars()
    X = X.assign(
        age=pd.Timestamp("2020") + pd.to_timedelta((X.age * 1000).round(), "D"),
        km=X.km.mask(X.free > 0.9),
        fuel=X.fuel == "gas",
    )
    asked = ASKED | {"fuel": 1}
    model = dn.PathNormRegressor(monotonic_cst=asked, **QUICK).fit(X, y)
    days = X.iloc[[0] * 1000].assign(age=pd.date_range("2020", periods=1000))
    assert model.monotone_ == asked
    assert np.diff(model.predict(days)).min() > -1e-12 < np.ptp(model.predict(days)) - 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monotonic_cst": {"agee": 1}}, "'agee', which is not a column.*'age'"),
        ({"monotonic_cst": {"fuel": 1}}, "has no order"),
        ({"monotonic_cst": {"age": 2}}, "Use 1 for rising"),
        ({"monotonic_cst": [1, 0]}, "each of the 4 columns"),
        ({"monotonic_cst": ASKED, "select": "certificate"}, "use holdout"),
        ({"monotonic_cst": ASKED, "loss": "poisson", "exposure": "km"}, "the exposure 'km'"),
    ],
)
def test_constraints_without_a_meaning_are_refused(options, message):
    X, y = cars()
    with pytest.raises(dn.DagnormError, match=message):
        dn.PathNormRegressor(**options).fit(X, np.exp(y))


def test_three_classes_are_refused():
    with pytest.raises(dn.DagnormError, match="there are 3 classes"):
        dn.PathNormClassifier(monotonic_cst=ASKED).fit(cars()[0], np.arange(600) % 3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_sweep_never_claims_what_a_random_network_breaks(architecture):
    encoding = Encoding((Numeric("a", 0, 1, 0.5, knots=(0, 0.3, 1, 2)), Numeric("b", 0, 1, 0.5)))
    spec, rng, proofs = NetworkSpec.plan(architecture, 5, 3, 2, 1), np.random.default_rng(0), 0
    grid = [it.ravel() for it in np.meshgrid(np.linspace(-1, 3, 60), np.linspace(0, 1, 9))]
    for _ in range(200):
        network = Weights(spec, rng.normal(0.8, size=spec.size) * (rng.random(spec.size) < 0.6))
        steps = np.diff(network.predict(encoding.features(grid)).reshape(9, 60))
        (never_falls, _), (never_rises, _) = proved_directions(encoding, network)
        assert not (never_falls and steps.min() < -1e-12)
        assert not (never_rises and steps.max() > 1e-12)
        proofs += never_falls != never_rises
    assert proofs > 10


def test_the_sweep_adds_up_a_line_and_its_ramps():
    encoding = Encoding((Numeric("a", 0, 1, 0.5, knots=(0, 0.5, 1)),))
    for ramp, expected in (-0.4, True), (-0.6, False):  # a ramp is twice as steep as the line
        network = Weights(NetworkSpec("two_layer", 3, (1,)), np.array([1, ramp, 0, 5, 1, 0]))
        assert proved_directions(encoding, network)[0][0] == expected


def test_the_command_states_the_proof(tmp_path):
    from dagnorm.cli.app import app

    X, y = cars(200)
    X.assign(price=y).to_csv(tmp_path / "cars.csv", index=False)
    command = ["fit", str(tmp_path / "cars.csv"), "--target", "price", "-o", str(tmp_path / "m")]
    command += ["--monotone", "age=1", "--monotone", "km=-1", "--lam", "0.002"]
    text = " ".join(CliRunner().invoke(app, command).stdout.split())
    assert "the prediction never falls as age rises; never rises as km rises" in text
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["monotone"] == ASKED
