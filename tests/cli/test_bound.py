import subprocess
import sys

import pytest

from dagnorm import bounds


def ask(cli, line):
    return cli("bound", *line.split(), "--json").json


def needed(document):
    return {(need["bound"], need["what"]): need["count"] for need in document["needs"]}


def test_the_worked_values_come_with_their_terms(cli):
    document = ask(cli, "--norm 6 --barron-norm 1 --relus 100 --d 11 --n 1e5")
    values = {name: bound["value"] for name, bound in document["bounds"].items()}
    assert values == pytest.approx(
        {
            "approximation": 0.015,
            "rademacher": 0.14152722387499125,
            "a_posteriori": 0.3403440512099541,
            "a_priori": 0.6960523513380508,
            "base_aware": 0.10385136624065519,
        },
        rel=1e-12,
    )
    assert document["least_lambda"] == pytest.approx(15.271832669444393, rel=1e-12)
    for name, bound in document["bounds"].items():
        assert sum(bound["terms"].values()) == pytest.approx(bound["value"])
        assert bound["vacuous"] == (name == "a_priori")
    assert any("global minimum" in note for note in document["notes"])


def test_a_norm_serves_only_the_bounds_that_its_base_allows(cli):
    found = ask(cli, "--norm 2 --base 1 --depth 1 --d 11 --n 100000")["bounds"]
    assert list(found) == ["depth_aware"]
    assert found["depth_aware"]["value"] == pytest.approx(0.03902639602936216)
    assert list(ask(cli, "--norm 2 --base 2 --d 11 --n 100")["bounds"]) == ["base_aware"]


def test_risks_are_half_the_mse_unless_there_are_classes(cli):
    regression = ask(cli, "--holdout-risk 0.01 --n 1000 --loss-variance 1e-4 --label-variance 0.08")
    assert regression["bounds"]["kl"]["value"] == pytest.approx(0.032813206374887896 / 2)
    bernstein = bounds.bernstein(0.02, variance=4e-4, n=1000) / 2
    assert regression["bounds"]["bernstein"]["value"] == pytest.approx(bernstein)
    assert 0 < regression["r2"] < 1 - 0.0328 / 0.08
    errors = ask(cli, "--holdout-risk 0.02 --classes 3 --n 1000")
    assert errors["bounds"]["kl"]["value"] == pytest.approx(0.032813206374887896)


def test_margin_and_compression_bounds_include_the_training_risk(cli):
    found = ask(cli, "--norm 6 --margin 2 --classes 3 --d 5 --n 1e6 --training-risk 0.1")["bounds"]
    gap = bounds.base_aware_margin(6, margin=2, classes=3, d=5, n=10**6)
    assert found["base_aware"]["value"] == pytest.approx(0.1 + gap)
    found = ask(cli, "--bits 10 --training-risk 0 --n 100")["bounds"]
    assert found["compression"]["value"] == pytest.approx((1 - (0.05 / 1024) ** 0.01) / 2)


def test_it_says_what_a_risk_needs(cli):
    assert needed(ask(cli, "--norm 6 --d 10 --risk 0.125"))["a_posteriori", "rows"] == 719_154
    counts = needed(ask(cli, "--barron-norm 3 --d 11 --risk 0.05 --width 4"))
    assert counts["approximation", "relus"] == 270
    assert counts["approximation", "blocks"] == 12
    rows = counts["a_priori", "rows"]
    assert bounds.a_priori(3, d=11, n=rows, relus=540) == pytest.approx(0.05)
    counts = needed(ask(cli, f"--barron-norm 3 --d 11 --n {rows} --risk 0.05 --width 4"))
    assert (counts["a_priori", "relus"], counts["a_priori", "blocks"]) == (540, 16)


def test_text_rounds_up_and_names_what_is_vacuous_or_out_of_reach(cli):
    out = cli("bound", "--norm", 6, "-d", 11, "-n", 100000).out
    assert "0.3404" in out and "complexity 0.3381 + confidence 0.002288" in out
    line = "--barron-norm 3 --blocks 5 --width 4 --d 3 --n 9 --risk 0.05"
    out = cli("bound", *line.split()).out
    assert "(vacuous)" in out and "out of reach" in out and "global minimum" in out


def test_a_norm_beyond_a_float_is_vacuous(cli):
    document = ask(cli, "--norm 1e400 --d 3 --n 10 --risk 0.1")
    assert document["given"]["norm"] == {"log10": pytest.approx(400), "value": None}
    assert all(bound["vacuous"] for bound in document["bounds"].values())
    assert set(needed(document).values()) == {None}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--barron-norm"),
        ("--norm 6 --n 10", "--d"),
        ("--norm 6 --d 3", "--n or --risk"),
        ("--norm nan --d 3 --n 10", "--norm"),
        ("--norm -1 --d 3 --n 10", "--norm"),
        ("--norm 1 --d 0 --n 10", "--d"),
        ("--norm 1 --d 3 --n 2.5", "whole number"),
        ("--norm 1 --d 3 --n 10 --delta 95", "delta"),
        ("--norm 1 --d 3 --n 10 --base 1", "--depth"),
        ("--norm 1 --d 3 --n 10 --classes 3", "--margin"),
        ("--norm 1 --d 3 --risk 0", "--risk"),
        ("--norm 1 --d 3 --risk nan", "--risk"),
        ("--holdout-risk 0.7 --n 10", "half the MSE"),
        ("--holdout-risk 0.1 --n 1 --loss-variance 0", "at least 2"),
        ("--barron-norm 1 --relus 3 --n 10", "--d"),
        ("--barron-norm 1 --relus 3 --blocks 2 --width 1", "not both"),
        ("--barron-norm 1 --relus 3 --n 10 --d 3 --lam 1", "lam of at least"),
        ("--barron-norm 1 --risk 0.1 --d 3 --lam 1", "lam of at least"),
    ],
)
def test_bad_input_exits_2_with_a_remedy(cli, line, message):
    run = cli("bound", *line.split(), "--json")
    assert (run.code, run.out) == (2, "")
    assert message in run.err


def test_it_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "dagnorm", "bound"]
    run = subprocess.run([*command, "--norm=6", "--d=3", "--n=9"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == 0 and "dagnorm.bounds" in loaded
    assert not loaded & {"torch", "numba", "sklearn"}
