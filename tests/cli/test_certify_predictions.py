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
    assert dn.Certificate.from_json(found) == expected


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
        (GUESS / 100, 1 * HIGH, ["--task", "classification"], "classes were expected"),
        (np.where(np.arange(2000) == 5, np.nan, GUESS), PRICE, [], "Line 7 has a label and no"),
        (GUESS, PRICE, ["--y-range", 5, 5], "--y-range must"),
        (GUESS, PRICE, ["model.dagnorm"], "Give a model and a table, or"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(certify, guess, truth, options, message):
    run = certify(guess, truth, *options)
    assert run.code == 2 and message in " ".join(run.err.split())
