"""A model in use: its totals, its segments, and the columns that have shifted."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from table_cases import houses

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
QUICK = {"lam": 0.01, "width": 8, "steps": 300, "n_jobs": 1, "holdout": 0.25}
FIXTURES = Path(__file__).parent / "fixtures"


def loans(n, seed, south=0.0, north=0.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"balance": rng.normal(size=n), "income": rng.normal(size=n)})
    X["region"] = rng.choice(["north", "south"], n, p=[0.85, 0.15])
    logits = 1.5 * X.balance - 3 + np.where(X.region == "south", south, north)
    return X, pd.Series(rng.random(n) < expit(logits), name="lost")


def sales(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({name: rng.random(n) for name in ("strong", "weak")})
    X["shop"] = rng.choice(["a", "b"], n)
    y = 20 + 10 * X.strong + 3 * X.weak + 4 * (X.shop == "b") + rng.normal(0, 0.3, n)
    return X, y.rename("sold")


@pytest.fixture(scope="module")
def credit():
    return dn.PathNormClassifier(threshold=0.1, **QUICK).fit(*loans(8000, 0))


@pytest.fixture(scope="module")
def seller(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "m.dagnorm"
    dn.PathNormRegressor(**QUICK).fit(*sales(4000, 0)).save(path)
    return dn.load(path)


def test_doubled_defaults_fail_and_lead_the_verdict(credit):
    X, y = loans(4000, 1, south=1.1, north=1.1)
    cert = credit.certify(X, y)
    ratio = y.sum() / credit.predict_proba(X)[:, 1].sum()
    assert cert.failed and cert.totals[0].ratio == pytest.approx(ratio) and ratio > 1.7
    status, lead = str(cert).splitlines()[1:3]
    assert status.startswith("FAILED") and lead.startswith(f"Actual over predicted is {ratio:.2f}")
    assert "guarantee held" not in " ".join(str(cert).split())
    assert dn.Certificate.from_json(json.loads(json.dumps(cert.to_json()))) == cert


def test_prices_three_times_too_high_fail():
    def policies(n, seed, times=1.0):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame({"bonus": rng.random(n), "years": rng.uniform(0.05, 1, n)})
        return X, rng.poisson(times * 0.04 * np.exp(1.6 * X.bonus) * X.years)

    model = dn.PathNormRegressor(loss="poisson", exposure="years", **QUICK).fit(*policies(8000, 0))
    cheap, usual = model.certify(*policies(5000, 1, 0.3)), model.certify(*policies(5000, 1))
    assert cheap.failed and cheap.totals[0].ratio_margin[1] < 0.5 and not usual.failed
    assert "predictions are within" not in " ".join(str(usual).split())
    X, _ = policies(1000, 2)
    assert model.shifts(X.assign(years=12 * X.years))[0].column == "years"


@pytest.mark.parametrize("weights", ["balanced", {True: 8}])
def test_class_weights_are_no_drift(weights, tmp_path):
    dn.PathNormClassifier(class_weight=weights, **QUICK).fit(*loans(8000, 0)).save(tmp_path / "m")
    model, (X, y) = dn.load(tmp_path / "m"), loans(8000, 1)
    assert model.predict_proba(X)[:, 1].sum() > 2 * y.sum()
    assert model.certify(X, y).totals[0].ratio == pytest.approx(1, abs=0.2)


def test_each_of_many_classes_has_a_total_and_a_quantile_has_none():
    (X, y), (new, truth) = sales(2000, 0), sales(1000, 1)
    model = dn.PathNormClassifier(**QUICK).fit(X, np.digitize(y, [26, 31]))
    labels = np.digitize(truth, [26, 33])
    cert = model.certify(new, labels, by="shop")
    assert [it.actual for it in cert.totals] == np.bincount(labels).tolist()
    assert [it.predicted for it in cert.totals] == pytest.approx(model.predict_proba(new).sum(0))
    assert cert.totals[2].outcome == "broken" and "Rows of each class" in str(cert)
    quantile = dn.PathNormRegressor(loss="quantile", quantile=0.9, **QUICK).fit(X, y)
    assert not quantile.certify(new, truth, by="shop").totals


def test_one_bad_segment_fails_where_the_whole_does_not(credit):
    X, y = loans(6000, 1, south=1.2, north=-0.2)
    cert = credit.certify(X, y, by="region")
    assert cert.totals[0].outcome == "held" and cert.failed
    assert [(it, part.failed) for it, part in cert.segments.items()] == [
        ("south", True),
        ("north", False),
    ]
    assert cert.segments["south"].totals[0].actual == y[X.region == "south"].sum()
    with pytest.raises(dn.DagnormError, match="names the labels"):
        credit.certify(X, y, by=y)


def test_without_drift_failures_and_shifts_are_rare(credit):
    found = [credit.certify(*loans(600, seed), by="region") for seed in range(1, 41)]
    assert sum(cert.failed for cert in found) <= 4
    assert sum(bool(cert.shifts) for cert in found) <= 4


def test_shifts_are_ranked_by_their_true_effects(seller):
    X, _ = sales(3000, 1)
    X = X.assign(strong=0.7 * X.strong + 0.3, weak=0.4 * X.weak, shop="b")
    shifts = seller.shifts(X)
    assert [it.column for it in shifts] == ["shop", "strong", "weak"]
    assert [it.mean_effect for it in shifts] == pytest.approx([2, 1.5, -0.9], rel=0.15)
    assert shifts[0].change.startswith("'b' from") and shifts[0].change.endswith("100% of rows")


def test_a_change_of_spread_gaps_and_new_levels_are_shifts(seller):
    X, _ = sales(3000, 1)
    (narrower,) = seller.shifts(X.assign(strong=0.25 + X.strong / 2))
    assert narrower.effect == pytest.approx(1.25, rel=0.15) and abs(narrower.mean_effect) < 0.2
    (gaps,) = seller.shifts(X.assign(weak=X.weak.mask(X.index % 2 == 0)))
    assert gaps.change == "missing from 0% to 50% of rows"
    (renamed,) = seller.shifts(X.assign(shop=X.shop.replace("b", "c")))
    assert renamed.change.startswith("unseen or rare levels from 0% to")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_earlier_files_get_totals_segments_and_the_shifts_that_they_can(version):
    model, (X, y) = dn.load(FIXTURES / f"v{version}-certificate.dagnorm"), houses(2000, seed=1)
    cert = model.certify(X, 2 * y, by="heating")
    assert cert.failed and len(cert.segments) == 3
    if version == 1:
        assert cert.shifts is None
        with pytest.raises(dn.DagnormError, match="version 1"):
            model.shifts(X)
        return
    assert cert.shifts == ()
    larger = X.assign(area=X.area / 2 + 100, heating="gas")
    area, heating = model.shifts(larger)
    assert (area.column, heating.column) == ("area", "heating")
    assert area.mean_effect == pytest.approx(3 * 40, rel=0.15)


def test_the_command_exits_1_on_a_failure_and_takes_rows_without_labels(seller, cli, tmp_path):
    files, (X, y) = (tmp_path / "m", tmp_path / "t.csv"), sales(500, 1)
    seller.save(files[0])
    X.assign(sold=y + 3).to_csv(files[1], index=False)
    run = cli("certify", *files, "--by", "shop", "--json", "--report", tmp_path / "p.html")
    assert run.code == 1 and json.loads(run.out)["certificate"]["failed"]
    assert "FAILED" in (tmp_path / "p.html").read_text()
    for table in X.assign(sold=np.nan), X:
        table.assign(shop="a").to_csv(files[1], index=False)
        assert [it["column"] for it in cli("certify", *files, "--json").json["shifts"]] == ["shop"]
    assert cli("certify", *files, "--target", "sold").code == 2
    assert "--by needs labels" in cli("certify", *files, "--by", "shop").err
