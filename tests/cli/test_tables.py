"""``dagnorm fit``, ``predict`` and ``certify``, from file to file."""

import io

import numpy as np
import pandas as pd
import pytest
from table_cases import houses

import dagnorm as dn

FIT = "--target", "price", "--lam", 0.003, "--width", 16


def table(rows=400, seed=0):
    X, y = houses(rows, seed)
    return X.assign(price=y)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table().to_csv("houses.csv", index=False)
    return tmp_path


@pytest.fixture
def fitted(cli):
    return cli("fit", "houses.csv", *FIT, "-o", "m.dagnorm", "--json").json


def test_fit_scores_and_certifies_on_rows_that_it_set_aside(fitted, cli):
    assert (fitted["training_rows"], fitted["certificate"]["n"]) == (320, 80)
    r2 = {name: score["r2"] for name, score in fitted["scores"].items()}
    assert r2["constant"] <= 0 < r2["linear"] < r2["network"] == fitted["holdout_r2"]
    assert fitted["features"][-1]["name"] == "noise"
    assert cli("norm", "m.dagnorm", "--json").json["weighted_path_norm"] == pytest.approx(
        fitted["weighted_path_norm"]
    )


def test_the_hold_out_chooses_nothing(fitted, cli, folder):
    changed = table()
    aside = np.random.default_rng(0).permutation(400) < 80
    changed.loc[aside, ["area", "heating", "price"]] = 999.5, "coal", -1
    changed.to_csv("other.csv", index=False)
    assert cli("fit", "other.csv", *FIT, "-o", "o.dagnorm").code == 0
    assert (folder / "o.dagnorm").read_bytes() == (folder / "m.dagnorm").read_bytes()


def test_without_a_hold_out_the_certificate_is_on_the_training_rows(cli):
    found = cli("fit", "houses.csv", *FIT, "--holdout", 0, "-o", "m.dagnorm", "--json").json
    assert (found["holdout_r2"], found["certificate"]["sample"]) == (None, "training")
    assert found["certificate"]["bounds"]["compression"]["status"] == "certified"


def test_a_european_file_gives_the_same_model_and_predictions(fitted, cli, folder):
    text = "Hauspreise 2024\r\n\r\n" + table().to_csv(index=False, sep=";", decimal=",")
    (folder / "de.csv").write_bytes(text.encode("cp1252"))
    assert cli("fit", "de.csv", *FIT, "-o", "de.dagnorm").code == 0
    assert (folder / "de.dagnorm").read_bytes() == (folder / "m.dagnorm").read_bytes()
    assert (
        cli("predict", "m.dagnorm", "de.csv").out == cli("predict", "m.dagnorm", "houses.csv").out
    )


def test_predict_writes_one_row_for_each_row_in_matching_columns_by_name(fitted, cli):
    new = table(30, seed=1)
    new.loc[4, "price"], new.loc[7, "area"] = np.nan, np.nan
    new.iloc[:, ::-1].to_csv("new.tsv", index=False, sep="\t")
    run = cli("predict", "m.dagnorm", "new.tsv")
    with pytest.warns(dn.DagnormWarning, match="'area' is missing"):
        wanted = dn.load("m.dagnorm").predict(new)
    np.testing.assert_allclose(pd.read_csv(io.StringIO(run.out))["predicted_price"], wanted)
    assert "'area' is missing in 1 row" in run.err


def test_certify_takes_new_rows_and_sees_old_ones(fitted, cli):
    table(3000, seed=1).to_csv("new.csv", index=False)
    assert cli("certify", "m.dagnorm", "new.csv", "--json").json["certificate"]["r2"] > 0.7
    run = cli("certify", "m.dagnorm", "houses.csv")
    assert "Nothing is certified" in run.out and "trained the model" in run.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fit", "houses.csv", "--target", "prize", "-o", "m"], "Did you mean 'price'"),
        (["fit", "houses.csv", "--target", "price", "-o", "houses.csv"], "overwrite"),
        (["fit", "houses.csv", "--target", "price", "-o", "no/m"], "does not exist"),
        (["fit", "houses.csv", *FIT, "-o", "m", "--holdout", 20], "Try 0.2"),
        (["predict", "houses.csv", "houses.csv"], "not a dagnorm model"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, cause, cli, folder):
    run = cli(*arguments)
    assert (run.code, run.out) == (2, "") and cause in run.err
    assert [path.name for path in folder.iterdir()] == ["houses.csv"]
