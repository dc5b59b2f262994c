"""`seconds` and `verbose`. The clock here counts the optimiser's steps, so no test is timed."""

import time

import numpy as np
import pytest
from sklearn.datasets import make_friedman1

import dagnorm as dn
from dagnorm.tabular.training.run import Run

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")

SECONDS_PER_STEP = 0.001
X, Y = make_friedman1(1500, noise=0.5, random_state=0)


@pytest.fixture
def rates(monkeypatch):
    """Let time pass only in steps. Return a list that receives the rates of each run."""
    runs, stretches, now = [], Run.stretches, [0.0]

    def counting(run):
        runs.append([])
        for first_step, stretch in stretches(run):
            runs[-1].extend(stretch)
            now[0] += SECONDS_PER_STEP * len(stretch)
            yield first_step, stretch

    monkeypatch.setattr(Run, "stretches", counting)
    for clock in "monotonic", "perf_counter":
        monkeypatch.setattr(time, clock, lambda: now[0])
    return runs


@pytest.mark.parametrize(
    "options", [{}, {"lam": 1e-3}, {"lam": 1e-3, "architecture": "densenet"}], ids=str
)
def test_a_fit_ends_in_time_with_a_whole_model(rates, options):
    model = dn.PathNormRegressor(seconds=3, steps=2000, holdout=0.2, n_jobs=1, **options)
    model.fit(X[:1000], Y[:1000])
    assert 1.5 < time.monotonic() < 3
    assert model.score(X[1000:], Y[1000:]) > 0.8
    assert np.isfinite(model.predict_interval(X[:5])).all()


def test_a_shortened_run_still_lowers_its_rate_to_nothing(rates):
    dn.PathNormRegressor(seconds=2, lam=1e-3, steps=5000, n_jobs=1).fit(X, Y)
    longest = max(rates, key=len)
    assert len(longest) < 2000 and longest[-1] < 0.05 * max(longest)


def test_a_limit_that_is_not_reached_changes_nothing(rates):
    free, limited = (
        dn.PathNormRegressor(seconds=seconds, steps=40, n_jobs=1).fit(X[:300], Y[:300])
        for seconds in (None, 1000)
    )
    np.testing.assert_array_equal(free.predict(X), limited.predict(X))


@pytest.mark.parametrize("select", ["accuracy", "certificate"])
def test_even_a_limit_that_has_passed_gives_a_model(rates, select):
    with pytest.warns(dn.DagnormWarning, match="may take longer than seconds=0.01"):
        model = dn.PathNormRegressor(seconds=0.01, select=select, n_jobs=1).fit(X, Y)
    assert np.mean((model.predict(X) - Y) ** 2) < 1.1 * Y.var()


@pytest.mark.parametrize("seconds", [0, -1, "30", float("nan")])
def test_a_wrong_limit_is_refused(seconds):
    with pytest.raises(dn.DagnormError, match="seconds"):
        dn.PathNormRegressor(seconds=seconds).fit(X, Y)


def test_only_a_verbose_fit_shows_a_bar(capsys):
    dn.PathNormRegressor(steps=5).fit(X[:40], Y[:40])
    assert capsys.readouterr() == ("", "")
    dn.PathNormRegressor(steps=5, verbose=True).fit(X[:40], Y[:40])
    output, bar = capsys.readouterr()
    assert not output and "Fitting [" in bar and bar.endswith("100%\n") and "\x1b" not in bar
