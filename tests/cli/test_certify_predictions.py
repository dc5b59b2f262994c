"""``dagnorm certify`` on a table of predictions, with no model."""

import numpy as np
import pandas as pd
import pytest

import dagnorm as dn

RNG = np.random.default_rng(0)
GUESS = RNG.uniform(20, 80, 2000).round(2)
PRICE = (GUESS + RNG.normal(0, 3, 2000)).round(2)
WRONG = np.arange(2000) % 10 == 0
HIGH = GUESS > 50


@pytest.fixture
def certify(cli, tmp_path):
    def run(guess, truth, *options):
        pd.DataFrame({"truth": truth, "note": "-", "guess": guess}).to_csv(tmp_path / "t.csv")
        columns = "--predictions", "guess", "--target", "truth"
        return cli("certify", tmp_path / "t.csv", *columns, *options)

    return run


def test_numbers_get_the_certificate_that_the_library_gives(certify):
    expected = dn.certify(np.asarray, GUESS, PRICE, sample="holdout", y_range=(0, 100))
    found = certify(GUESS, PRICE, "--y-range", 0, 100, "--json").json["certificate"]
    assert dn.Certificate.from_json(found | {"totals": []}) == expected


def test_without_a_range_only_the_quantile_is_certified(certify, tmp_path):
    run = certify(GUESS, PRICE, "--report", tmp_path / "page.html")
    assert "9 in 10 predictions are within 5" in run.out and "--y-range" in run.out
    assert "at least" not in run.out and run.code == 0


def test_the_terms_are_behind_details_and_folded_on_the_page(certify, tmp_path):
    options = GUESS, PRICE, "--y-range", 0, 100
    assert "deviation" not in certify(*options, "--report", tmp_path / "page.html").out
    shown, folded = (tmp_path / "page.html").read_text().split("<details")
    assert "deviation" not in shown and "deviation" in folded
    assert "deviation" in certify(*options, "--details").out


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["no", "yes"], []),
        ([False, True], []),
        (["1", "other"], []),
        ([3, 7], ["--task", "classification"]),
    ],
)
def test_classes(certify, names, options):
    guess, truth = (np.array(names)[high.astype(int)] for high in (HIGH ^ WRONG, HIGH))
    assert certify(guess, truth, *options, "--json").json["certificate"]["empirical_risk"] == 0.1


@pytest.mark.parametrize(
    ("guess", "truth", "options", "message"),
    [
        (1 * HIGH, 1 * HIGH, [], "--task"),
        (GUESS / 100, GUESS // 20, ["--task", "classification"], "for two classes"),
        (GUESS / 100, np.where(HIGH, "bad", "good"), [], "Pass --positive"),
        (GUESS / 100, HIGH, ["--positive", "maybe"], "is no label"),
        (GUESS / 100, HIGH, ["--threshold", "nan"], "finite"),
        (GUESS, PRICE, ["--task", "regression", "--threshold", 1], "takes no"),
        (np.where(np.arange(2000) == 5, np.nan, GUESS), PRICE, [], "Line 7 has a label and no"),
        (GUESS, PRICE, ["--y-range", 5, 5], "--y-range must"),
        (GUESS, PRICE, ["model.dagnorm"], "Give a model and a table, or"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(certify, guess, truth, options, message):
    run = certify(guess, truth, *options)
    assert run.code == 2 and message in " ".join(run.err.split())


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["no", "yes"], []),
        ([False, True], []),
        ([0, 1], ["--task", "classification"]),
        (["good", "bad"], ["--positive", "bad"]),
        ([1, 0], ["--positive", 0]),
    ],
)
def test_scores_get_the_bounds_that_the_library_gives(certify, names, options):
    event, scores = PRICE > 72, GUESS / 140
    expected = dn.certify(np.asarray, scores, event, sample="holdout", task="classification")
    found = certify(scores, np.array(names)[1 * event], *options, "--json").json["certificate"]
    assert found["auc"] == pytest.approx(expected.auc, abs=1e-3) and found["auc"] > 0.9
    assert found["rare_class"]["found"] == np.sum(event & (scores > 0.5))
    assert found["recall"] == pytest.approx(expected.recall, abs=0.01)


def test_a_threshold_trades_precision_for_recall(certify):
    low, high = (
        certify(GUESS, PRICE > 72, "--threshold", at, "--json").json["certificate"]
        for at in (65, 75)
    )
    assert low["recall"] > 0.9 > high["recall"] and low["precision"] < high["precision"]


def test_the_other_columns_tell_copies_from_different_rows(cli, tmp_path):
    def run(rows):
        rows.reset_index(drop=True).to_csv(tmp_path / "t.csv")
        return cli("certify", tmp_path / "t.csv", "--predictions", "guess", "--target", "truth").out

    classes = pd.DataFrame({"guess": HIGH ^ WRONG, "truth": HIGH, "size": GUESS, "cost": PRICE})
    assert "are copies" in run(classes[:100].sample(900, replace=True, random_state=0))
    cycling = pd.DataFrame({"guess": 0.5, "truth": np.arange(2000) % 40, "size": RNG.random(2000)})
    assert "confidence" in run(classes) and "confidence" in run(cycling)
    assert "are copies" in run(
        pd.DataFrame({"guess": GUESS, "truth": PRICE}).iloc[[*range(50)] * 9]
    )


def test_one_row_of_each_group_counts(cli, tmp_path):
    rows = pd.DataFrame({"guess": GUESS, "truth": PRICE, "street": np.arange(2000) // 20})
    rows.to_csv(tmp_path / "t.csv", index=False)
    columns = "--predictions", "guess", "--target", "truth", "--group", "street"
    out = " ".join(cli("certify", tmp_path / "t.csv", *columns).out.split())
    assert "on 100 hold-out rows" in out and "for rows from new groups" in out
