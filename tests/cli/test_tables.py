"""``dagnorm fit``, ``predict`` and ``certify``, from file to file."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from table_cases import QUICK, houses

import dagnorm as dn

FIT = "--target", "price", "--lam", 0.003, "--width", 16, "--jobs", 1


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


def test_the_hold_out_chooses_nothing(fitted, cli):
    changed = table()
    aside = np.random.default_rng(0).permutation(400) < 80
    changed.loc[aside, ["area", "heating", "price"]] = 999.5, "coal", -1
    changed.to_csv("other.csv", index=False)
    assert cli("fit", "other.csv", *FIT, "-o", "o.dagnorm").code == 0
    ours, other = (dn.load(name).predict(table()[~aside]) for name in ("m.dagnorm", "o.dagnorm"))
    np.testing.assert_array_equal(ours, other)


def test_without_a_hold_out_the_certificate_is_on_the_training_rows(cli):
    flags = "--target", "price", "--holdout", 0, "--select", "certificate", "--jobs", 1
    found = cli("fit", "houses.csv", *flags, "-o", "m.dagnorm", "--json").json
    assert (found["holdout_r2"], found["certificate"]["sample"]) == (None, "training")
    assert found["certificate"]["bounds"]["compression"]["status"] == "certified"


def test_a_european_file_gives_the_same_model_and_predictions(fitted, cli, folder):
    text = "Hauspreise 2024\r\n\r\n" + table().to_csv(index=False, sep=";", decimal=",")
    (folder / "de.csv").write_bytes(text.encode("cp1252"))
    assert cli("fit", "de.csv", *FIT, "-o", "de.dagnorm").code == 0
    assert (
        cli("predict", "de.dagnorm", "houses.csv").out == cli("predict", "m.dagnorm", "de.csv").out
    )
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


def written(run):
    assert run.code == 0, run.err
    return pd.read_csv(io.StringIO(run.out), dtype={"ref": str})


def test_the_library_gives_what_the_command_does_and_the_file_keeps_the_certificate(fitted):
    rows = dn.read_table("houses.csv", target="price")
    regressor = dn.PathNormRegressor(lam=0.003, width=16, holdout=0.2)
    found = dn.evaluate(regressor, rows.drop(columns="price"), rows["price"]).to_json()
    assert (found["scores"], found["features"]) == (fitted["scores"], fitted["features"])
    assert dn.load("m.dagnorm").certificate_.to_json() == fitted["certificate"]
    assert fitted["certificate"]["measured"]["mae"] == pytest.approx(
        found["scores"]["network"]["mae"]
    )


def test_the_workings_are_printed_only_on_request(cli):
    short, long = (
        cli("fit", "houses.csv", *FIT, "-o", "m", *flag).out for flag in ([], ["--details"])
    )
    assert "9 in 10" in short and "λ" not in short and "λ" in long


def test_predict_keeps_ids_and_adds_intervals_and_explanations(fitted, cli):
    new = table(600, seed=1).assign(ref=["007", "=1+1", "1e3"] * 200)
    new.to_csv("new.csv", index=False)
    flags = "--keep", "ref", "--coverage", 0.9, "--explain"
    found = written(cli("predict", "m.dagnorm", "new.csv", *flags))
    assert list(found)[:5] == ["ref", "predicted_price", "lower", "upper", "baseline"]
    assert found["ref"][:3].tolist() == ["007", "'=1+1", "1e3"]
    assert 0.8 < new["price"].between(found["lower"], found["upper"]).mean() < 0.98
    np.testing.assert_allclose(found.iloc[:, 4:].sum(axis=1), found["predicted_price"])
    as_json = cli("predict", "m.dagnorm", "new.csv", *flags, "--json").json
    np.testing.assert_allclose(as_json["intervals"], found[["lower", "upper"]])
    assert as_json["kept"]["ref"] == new["ref"].tolist()


def test_intervals_without_a_hold_out_name_the_flag_that_gives_one(cli):
    X, y = houses()
    dn.PathNormRegressor(**QUICK).fit(X, y).save("m")
    assert "with --holdout" in cli("predict", "m", "houses.csv", "--coverage", 0.9).err


def test_predict_loads_no_library_that_it_does_not_need(fitted):
    script = (
        "import atexit, sys; from dagnorm.cli.app import main;"
        "heavy = {'torch', 'numba', 'matplotlib', 'sklearn'};"
        "atexit.register(lambda: print(heavy & set(sys.modules)));"
        "main('predict m.dagnorm - -o p.csv --explain --coverage 0.8'.split())"
    )
    piped = table().to_csv(index=False).encode()
    run = subprocess.run([sys.executable, "-c", script], input=piped, capture_output=True)
    assert (run.returncode, run.stdout.strip(), len(pd.read_csv("p.csv"))) == (0, b"set()", 400)


@pytest.mark.parametrize(
    ("labels", "flags"),
    [
        (["cheap", "fair", "dear"], []),
        ([False, True], []),
        ([2, 10], ["--task", "classification"]),
        (["01", "02"], ["--task", "classification"]),
    ],
)
def test_classes_are_fitted_predicted_and_certified(labels, flags, cli):
    for name, seed in ("a.csv", 0), ("b.csv", 1):
        rows = table(seed=seed)
        rows["price"] = pd.qcut(rows["price"], len(labels), labels).astype(str)
        rows.to_csv(name, index=False)
    found = cli("fit", "a.csv", *FIT, *flags, "-o", "m", "--json").json
    assert (found["classes"], found["holdout_r2"]) == (list(map(str, sorted(labels))), None)
    loss = {name: score["log_loss"] for name, score in found["scores"].items()}
    assert max(loss["network"], loss["linear"]) < loss["constant"]
    out = pd.read_csv(io.StringIO(cli("predict", "m", "b.csv", "--coverage", 0.9).out), dtype=str)
    wrong = (out["predicted_price"] != rows["price"]).mean()
    assert wrong == pytest.approx(
        cli("certify", "m", "b.csv", "--json").json["certificate"]["empirical_risk"]
    )
    assert wrong < 0.25
    shares = out[[f"probability_{label}" for label in labels]].astype(float)
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    assert np.mean([out[f"in_set_{y}"][i] == "True" for i, y in enumerate(rows["price"])]) > 0.8


def test_a_boolean_or_0_1_target_may_be_numbers(cli):
    table().assign(price=lambda t: t["price"] > 400, flag=np.arange(400) % 2).to_csv("t.csv")
    assert (
        cli("fit", "t.csv", *FIT, "--task", "regression", "-o", "m", "--json").json["holdout_r2"]
        > 0.5
    )
    assert (
        "--task classification" in cli("fit", "t.csv", *FIT[2:], "--target", "flag", "-o", "m").err
    )


def test_rows_of_weight_zero_train_neither_the_model_nor_the_baselines(cli):
    rows = table().assign(w=np.arange(400) % 2)
    rows.loc[(rows["w"] == 0) & (np.random.default_rng(0).permutation(400) >= 80), "price"] = 1e6
    rows.to_csv("t.csv", index=False)
    found = cli("fit", "t.csv", *FIT, "--weight", "w", "-o", "m", "--json").json
    assert found["scores"]["linear"]["r2"] > 0.7 and found["holdout_r2"] > 0.7
    assert "w" not in [feature["name"] for feature in found["features"]]


@pytest.mark.parametrize("flags", [("--group", "street"), ("--order-by", "sold")])
def test_whole_groups_or_the_latest_rows_are_held_out(flags, cli):
    """The label is a jump for each street, which rows of other streets or days cannot show."""
    street = np.arange(400) // 20
    rows = table().assign(street=street, sold=pd.Timestamp("2020") + pd.to_timedelta(street, "D"))
    rows["price"] = np.random.default_rng(1).normal(size=20)[street] + 3 * (street > 15) * (
        "sold" in flags
    )
    rows.loc[0, "price"] = np.nan
    rows.iloc[::-1].assign(street=lambda t: "s" + t["street"].astype(str)).to_csv(
        "t.csv", index=False
    )
    at_random = cli("fit", "t.csv", *FIT, "-o", "m", "--json").json
    found = cli("fit", "t.csv", *FIT, *flags, "-o", "m", "--json").json
    assert found["holdout_r2"] < 0.5 < 0.8 < at_random["holdout_r2"]
    assert found["holdout_rows"] in (79, 80) and not found["certificate"]["informative"]
    assert found["certificate"]["n"] == (4 if "--group" in flags else 80)


def test_copies_of_the_table_are_noticed_once_and_discrete_rows_not_at_all(cli):
    pd.concat([table(100)] * 4).to_csv("t.csv", index=False)
    run = cli("fit", "t.csv", *FIT, "-o", "m")
    assert run.err.count("are copies") == 1 and "Nothing is certified" in run.out
    coarse = table().assign(area=lambda t: t["area"] // 50, price=lambda t: t["price"] // 200)
    coarse[["area", "heating", "price"]].to_csv("t.csv", index=False)
    run = cli("fit", "t.csv", *FIT, "-o", "m")
    assert "copies" not in run.err and "confidence" in run.out


def test_a_table_with_too_many_columns_is_refused_at_its_header(cli, folder):
    (folder / "t.csv").write_text("price" + "".join(f",c{j}" for j in range(10_001)) + "\nbroken\n")
    assert "past the limit" in cli("fit", "t.csv", *FIT, "-o", "m").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fit", "houses.csv", "--target", "prize", "-o", "m"], "Did you mean 'price'"),
        (["fit", "houses.csv", "--target", "price", "-o", "houses.csv"], "houses.csv promises"),
        (["fit", "houses.csv", "--target", "price", "-o", "no/m"], "does not exist"),
        (["fit", "houses.csv", *FIT, "-o", "m", "--holdout", 20], "Try 0.2"),
        (
            ["fit", "houses.csv", "-o", "m", "--target", "heating", "--task", "regression"],
            "line 2",
        ),
        (
            ["fit", "houses.csv", "-o", "m", "--target", "heating", "--y-range", 0, 1],
            "classes",
        ),
        (["fit", "houses.csv", *FIT, "-o", "m", "--task", "ranking"], "--task must be"),
        (["fit", "houses.csv", *FIT[:2], "-o", "m", "--width", 0], "--width must be"),
        (["fit", "houses.csv", *FIT, "-o", "m", "--weight", "age"], "line 2: 'age' is missing"),
        (["fit", "houses.csv", *FIT, "-o", "m", "--order-by", "heating"], "numbers or dates"),
        (["fit", "houses.csv", *FIT, "-o", "m", "--group", "Price"], "is the target"),
        (["predict", "houses.csv", "houses.csv"], "not a dagnorm model"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, cause, cli, folder):
    run = cli(*arguments)
    assert (run.code, run.out) == (2, "") and cause in run.err
    assert [path.name for path in folder.iterdir()] == ["houses.csv"]


def test_a_loss_and_an_exposure_reach_the_model_and_an_error_names_the_line(cli):
    rows = table().assign(years=0.5 + np.arange(400) % 3, price=lambda t: t["price"] // 200)
    rows.to_csv("t.csv", index=False)
    flags = "fit", "t.csv", *FIT, "--loss", "poisson", "--exposure", "years", "-o", "m"
    assert "Poisson deviance" in " ".join(cli(*flags).out.split())
    assert (dn.load("m").loss, dn.load("m").exposure) == ("poisson", "years")
    rows.assign(area=rows["area"] + 0.01, price=3 * rows["price"]).to_csv("new.csv", index=False)
    run = cli("certify", "m", "new.csv")
    ratio = 3 * rows["price"].sum() / dn.load("m").predict(pd.read_csv("new.csv")).sum()
    assert run.code == 1 and f"Actual over predicted is {ratio:.2f}" in run.out
    rows.assign(years=rows["years"].mask(rows.index == 3, 0)).to_csv("t.csv", index=False)
    assert "line 5 has 0" in cli(*flags).err and "line 5 has 0" in cli("predict", "m", "t.csv").err


def test_of_two_classes_the_rarer_is_explained_on_every_row(cli):
    table().assign(price=lambda t: t["price"] > 600).to_csv("t.csv", index=False)
    cli("fit", "t.csv", *FIT, "--threshold", 0.2, "-o", "m")
    found = cli("predict", "m", "t.csv", "--explain", "--json").json
    chances = np.array(found["probabilities"])[:, found["classes"].index(found["explained_class"])]
    np.testing.assert_allclose(np.sum([*found["explanations"].values()], 0), chances, atol=1e-12)
    assert found["predictions"].count(found["predictions"][chances.argmax()]) == sum(chances > 0.2)


def test_an_unbounded_interval_is_inf_in_a_table_and_null_in_json(cli):
    cli("fit", "houses.csv", *FIT, "-o", "m")
    table(2).assign(area=[100, 5000]).to_csv("t.csv", index=False)
    flags = "predict", "m", "t.csv", "--coverage", 0.9
    assert cli(*flags, "--json").json["intervals"][1] == [0, None]
    assert cli(*flags).out.split()[-1].endswith(",inf")


@pytest.mark.parametrize(("name", "value"), [("lam", 0.003), ("select", "certificate")])
def test_without_a_hold_out_the_command_and_the_library_write_the_same_model(name, value, cli):
    flags = "--target", "price", "--width", 16, "--jobs", 1, f"--{name}", value
    cli("fit", "houses.csv", *flags, "--holdout", 0, "-o", "m")
    rows = dn.read_table("houses.csv", target="price")
    model = dn.PathNormRegressor(width=16, **{name: value})
    dn.evaluate(model, X := rows.drop(columns="price"), rows["price"])
    assert (dn.load("m").predict(X) == model.predict(X)).all()
    assert dn.load("m").certificate_.to_json() == model.certificate_.to_json()


@pytest.mark.parametrize(
    "flags",
    [
        "--quantile 0.5",
        "--loss gamma --power 1.2",
        "--architecture two_layer --depth 3",
        "--lam 0.01 --depth 3",
        "--select certificate --lam 0.01",
        "--select certificate --architecture resnet",
        "--json --details",
    ],
)
def test_fit_refuses_a_flag_that_would_have_no_effect(flags, cli):
    result = cli("fit", "houses.csv", "--target", "price", "-o", "m", *flags.split())
    assert result.code == 2 and "no effect" in result.err


def test_fit_names_the_line_of_an_outlier_and_hints_at_two_classes(cli, folder):
    rows = table()
    rows.loc[6, "price"] = 1000 * rows.price.max()
    rows.to_csv(folder / "t.csv", index=False)
    assert "line 8" in cli("fit", "t.csv", *FIT, "-o", "m").out
    rows.assign(price=1 + np.arange(len(rows)) % 2).to_csv(folder / "t.csv", index=False)
    assert "only 1 and 2" in cli("fit", "t.csv", *FIT, "-o", "m").err
