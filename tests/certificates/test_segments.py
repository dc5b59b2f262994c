"""A certificate for each segment, for any model."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dagnorm as dn

RNG = np.random.default_rng(0)
ROWS = 40_000  # more than one chunk
X = pd.DataFrame({"x": RNG.random(ROWS), "shop": RNG.choice([3, 1, 2], ROWS)})
X.loc[:9, "shop"] = 9
Y = X.x + RNG.normal(0, 0.01, ROWS) * X.shop
OPTIONS = {"sample": "holdout", "y_range": (-1, 2)}


def line(rows):
    return np.asarray(rows)[:, 0]


def test_each_segment_gets_the_certificate_of_its_rows_at_its_share_of_delta():
    options = OPTIONS | {"x_range": ([0, 0], [0.9, 9])}
    cert = dn.certify(line, X, Y, by="shop", **options)
    assert list(cert.segments) == [3, 2, 1, 9]  # the worst first, and too few rows last
    for shop, part in cert.segments.items():
        own = X.shop == shop
        alone = dn.certify(line, X[own], Y[own], delta=0.05 / 4, **options)
        assert replace(part, scope=None) == alone
        assert part.has_too_few_rows == (shop == 9)
    assert replace(cert, segments={}, segmented_by=None) == dn.certify(line, X, Y, **options)
    assert "too few rows to certify '9'" in " ".join(str(cert).split())


def test_segments_pass_through_json_and_gaps_form_one():
    by = np.where(X.shop == 1, np.nan, X.shop)[:500]
    cert = dn.certify(line, X[:500].to_numpy(), Y[:500].to_numpy(), by=by, **OPTIONS)
    again = dn.Certificate.from_json(json.loads(json.dumps(cert.to_json(), allow_nan=False)))
    assert list(again.segments) == ["3", "2", "(missing)", "9"]
    assert list(again.segments.values()) == list(cert.segments.values())


def test_every_segment_reports_on_the_class_that_is_rare_in_all_rows():
    rows, y = X[:3000], Y[:3000] > 0.8
    cert = dn.certify(lambda it: line(it) > 0.8, rows, y, by=rows.x > 0.78, sample="holdout")
    assert cert.segments[True].rare_class.rows == y[rows.x > 0.78].sum() > 0.5 * y.sum()


def test_copies_void_only_the_segment_that_they_fill():
    rows = np.random.default_rng(0).permutation(np.append(np.arange(5000), np.arange(100)))
    cert = dn.certify(line, X.iloc[rows], Y.iloc[rows], by=rows < 100, **OPTIONS)
    assert cert.segments[False].guaranteed and not cert.segments[True].guaranteed


@pytest.mark.parametrize(
    ("rows", "labels", "by", "message"),
    [
        (X, Y, "shops", "Did you mean 'shop'"),
        (X, Y, "x", "past the limit of 1,000"),
        (X, Y, [1, 2], "one value for each row"),
        (X, Y, X.shop[::-1], "another order"),
        (X.to_numpy(), Y, "shop", "no DataFrame"),
        ([(X, Y)], None, X.shop, "stream"),
    ],
)
def test_bad_segments_are_refused(rows, labels, by, message):
    with pytest.raises(dn.DagnormError, match=message):
        dn.certify(line, rows, labels, by=by, **OPTIONS)


def test_a_table_of_scores_gets_totals_by_segment_and_its_names_stay_text(cli, tmp_path):
    name, rng = "<b>[red]$x_$", np.random.default_rng(1)
    table = pd.DataFrame({"risk": rng.random(3000) / 5, "area": [name, "b", "c"] * 1000})
    table["lost"] = rng.random(3000) < table.risk * np.where(table.area == name, 3, 1)
    table.to_csv(tmp_path / "t.csv", index=False)
    flags = "--predictions", "risk", "--target", "lost", "--by", "area"
    run = cli("certify", tmp_path / "t.csv", *flags, "--json", "--report", tmp_path / "p.html")
    segments, page = run.json["certificate"]["segments"], (tmp_path / "p.html").read_text()
    own = table[table.area == name]
    assert next(iter(segments)) == name
    assert segments[name]["totals"][0]["ratio"] == pytest.approx(own.lost.sum() / own.risk.sum())
    assert "<td>&lt;b&gt;[red]$x_$</td>" in page and "<b>" not in page and page.count("<img") == 2
