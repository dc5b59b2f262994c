"""A record, a list of records and a dict of columns are answered as a frame is."""

import pickle

import numpy as np
import pandas as pd
import pytest
from table_cases import QUICK

import dagnorm as dn
from dagnorm._common.errors import holding_notices
from dagnorm.tabular.training.block_diagonal import BlockWeights
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import weighted_sum
from dagnorm.tabular.training.weights import Weights


@pytest.fixture(scope="module")
def X():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 80, 300),
            "area": np.where(rng.random(300) < 0.1, np.nan, rng.uniform(20, 200, 300)),
            "fuel": rng.choice(["gas", "oil", "wood"], 300),
            "sold": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=300), "D"),
        }
    )


@pytest.fixture(scope="module")
def regressor(X):
    y = np.sin(X["age"] / 9) + X["area"].fillna(0) / 100 + (X["fuel"] == "gas")
    return dn.PathNormRegressor(holdout=0.3, **QUICK).fit(X, y)


@pytest.fixture(scope="module")
def classifier(X):
    return dn.PathNormClassifier(holdout=0.3, **QUICK).fit(X.to_dict("records"), X["age"] // 30)


def answer(model, rows):
    with holding_notices() as notices:
        return model.predict_table(rows, coverage=0.8, explain=True), notices


@pytest.mark.parametrize("kind", ["regressor", "classifier"])
def test_every_form_gives_the_numbers_and_notices_of_a_frame(kind, X, request):
    model = request.getfixturevalue(kind)
    frame = X[:40].assign(id=range(40)).iloc[:, ::-1].copy()
    frame.loc[0, ["age", "fuel"]] = 500, "coal"
    frame.loc[1, "fuel"] = "Gas "
    records = frame.to_dict("records")
    forms = [
        (frame, records),
        (frame, frame.to_dict("list")),
        (frame, dict(frame.items())),
        (frame[:1], records[0] | {"tags": ["new", "quiet"]}),
        (frame[:2], tuple(records[:2])),
        (frame[:2].assign(age=[30, None]), [records[0] | {"age": 30}, records[1] | {"age": None}]),
        (frame.iloc[[0, 0]].assign(age=[30, 40]), records[0] | {"age": [30, 40]}),
    ]
    for table, other in forms:
        expected, notices = answer(model, table.reset_index(drop=True))
        found, found_notices = answer(model, other)
        pd.testing.assert_frame_equal(found, expected, check_exact=True)
        assert found_notices == notices and any("coal" in notice for notice in notices)


def test_a_row_has_the_networks_own_output_alone_and_in_any_batch(regressor, X):
    rows = pd.concat([X] * 8, ignore_index=True)  # more than one batch
    rows.loc[::7, "fuel"] = "coal"
    with holding_notices():
        model = regressor._model
        outputs = model.network.forward(regressor.encode(rows)).outputs
        expected = model.target.predictions(outputs)[:, 0]
        np.testing.assert_allclose(regressor.predict(rows), expected, atol=1e-12)
        alone = [regressor.predict(record)[0] for record in rows[:9].to_dict("records")]
        np.testing.assert_allclose(alone, expected[:9], atol=1e-12)
        parts = regressor.explain(rows)
        np.testing.assert_allclose(parts.sum(axis=1), expected, atol=1e-12)
        np.testing.assert_allclose(parts[:3], regressor.explain(rows[:3]), atol=1e-12)


def test_a_faulty_record_or_dict_is_refused(regressor, X):
    record = X[:1].to_dict("records")[0]
    mistyped = {name.replace("age", "Age"): cell for name, cell in record.items()}
    for rows, message in [
        (mistyped, "no column 'age'.*Did you mean 'Age'"),
        ([record, record | {"age": "old"}], "Row 1: 'old' in the numeric column 'age'"),
        (record | {"area": np.inf}, "not a finite number"),
        ([record | {"fuel": ["gas"]}], "neither numbers, text nor dates"),
        (record | {"age": [1, 2], "area": [1, 2, 3]}, "one value for each row"),
        (dict(X.items()) | {"age": X["age"][::-1]}, "different indexes"),
        ({}, "at least one row and one column"),
    ]:
        with pytest.raises(dn.DagnormError, match=message):
            regressor.predict(rows)
    with pytest.raises(dn.DagnormError, match="in another order"):
        regressor.certify(dict(X.items()), X["age"][::-1])


def test_predicting_adds_no_weights_to_a_pickle(regressor, X):
    copy = pickle.loads(pickle.dumps(regressor))
    before = len(pickle.dumps(copy))
    with holding_notices():
        np.testing.assert_array_equal(copy.predict(X), regressor.predict(X))
    assert len(pickle.dumps(copy)) < 1.05 * before


@pytest.mark.parametrize("argument", ["order", "groups"])
def test_a_columns_name_in_place_of_its_values_gets_the_remedy(X, argument):
    with pytest.raises(dn.DagnormError, match=r"column itself, as in table\['sold'\]"):
        dn.PathNormRegressor(**QUICK).fit(X, X["age"], **{argument: "sold"})


def test_a_mean_of_deep_networks_gives_the_same_passes_block_by_block():
    rng = np.random.default_rng(0)
    spec = NetworkSpec("densenet", 4, (5, 4, 3), outputs=2)
    members = [Weights(spec, rng.normal(size=spec.size)) for _ in range(3)]
    members[1].pairs[1][0][:2, 4:] = 0  # two ReLUs that read only the inputs
    mean = weighted_sum(members, [0.5, 0.3, 0.2])
    blocks, x = BlockWeights(mean), rng.normal(size=(20, 4))
    assert len(blocks.between(0, 1).blocks) == 3
    sums = mean.forward(x).sums
    np.testing.assert_allclose(blocks.forward(x).outputs, mean.forward(x).outputs)
    gradients = [it.input_gradient(it.backward(x[:, :2], sums)) for it in (blocks, mean)]
    np.testing.assert_allclose(*gradients)
