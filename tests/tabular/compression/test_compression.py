"""The code is a prefix code, and the search finds short ones."""

from dataclasses import replace
from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dagnorm as dn
from dagnorm.tabular.compression import decode, with_ranked_levels
from dagnorm.tabular.compression.arithmetic import geometric, natural, subset
from dagnorm.tabular.compression.code import Code
from dagnorm.tabular.compression.ridges import Ridges, SearchRows
from dagnorm.tabular.compression.rounding import Rounder
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.losses import SquaredError

CODE = Code((1, 4, 2, 1), (False, True, False, False), outputs=3)
NUMBERS = st.builds(lambda m, e: m * 2.0**e, st.integers(-40, 40), st.integers(-12, 4))


@st.composite
def coded_ridges(draw):
    def rows(cells, width, count):
        row = st.lists(cells, min_size=width, max_size=width).filter(any)
        return np.array([draw(row) for _ in range(count)], float).reshape(count, width)

    counts = draw(st.lists(st.integers(1, 3), max_size=3))
    owners = np.repeat(np.arange(len(counts)), counts)
    places = np.array([draw(st.integers(0, 63)) / 64 for _ in owners])
    offsets = np.array(draw(st.lists(NUMBERS, min_size=3, max_size=3)))
    directions = rows(st.integers(-9, 30) | st.just(0), 8, len(counts))
    return Ridges(directions, owners, places, rows(NUMBERS, 3, len(owners)), offsets)


@given(coded_ridges(), st.text("01", max_size=60))
def test_the_bits_decode_to_the_network_whatever_follows_them(coded, tail):
    bits = CODE.encode(coded)
    for ending in tail, "", "1" * 99:
        decoded = CODE.decode(bits + ending)
        assert np.array_equal(decoded.flat, coded.flat)
        assert np.array_equal(decoded.owners, coded.owners)
    assert CODE.length(coded) - 1e-6 <= len(bits) <= CODE.length(coded) + 2


@given(coded_ridges())
def test_leaving_unused_features_out_changes_neither_bits_nor_knots(coded):
    kept = np.flatnonzero(coded.directions.any(axis=0) | (np.arange(8) == 2))
    fewer, code = replace(coded, directions=coded.directions[:, kept]), replace(CODE, kept=(*kept,))
    assert code.encode(fewer) == CODE.encode(coded)
    assert np.array_equal(code.to_network(fewer).knots, CODE.to_network(coded).knots)


@pytest.mark.parametrize(
    "choices",
    [
        [natural(m) for m in range(1, 30)],
        [geometric(m) for m in range(30)],
        sorted(subset(pair, 5) for pair in product(range(5), repeat=2) if pair[0] < pair[1]),
    ],
)
def test_the_options_of_a_choice_lie_side_by_side(choices):
    end = Fraction(0)
    for start, size, total in choices:
        assert Fraction(start, total) == end
        end += Fraction(size, total)
    assert 0.95 < end <= 1


def test_a_knot_far_left_of_the_rows_is_rounded_without_moving_the_line():
    x = np.linspace(-1, 1, 500)[None]
    sample = SearchRows(x, 0.25 * x, np.full(500, 1 / 500), SquaredError())
    line = Ridges(
        np.ones((1, 1)), np.array([0]), np.array([-40.0]), np.array([[0.25]]), np.array([-10.0])
    )
    code = Code((1,), (False,), outputs=1)
    coded = Rounder(sample, code, price=1e-4)(line)
    assert np.array_equal(coded.flat, [1, 0, 0.5, -0.25])


def shops(n, seed=0):
    """Thirty shops that each add their own amount, and a size that counts above a half."""
    rng = np.random.default_rng(seed)
    shop, size = rng.integers(30, size=n), rng.random(n)
    X = pd.DataFrame(
        {"shop": [f"s{7 * k % 30}" for k in shop], "size": size, "noise": rng.random(n)}
    )
    return X, shop / 15 + 4 * np.maximum(size - 0.5, 0) + rng.normal(0, 0.1, n)


def test_levels_are_sorted_by_their_effect_unless_they_were_declared():
    X, y = shops(3000)
    plain = Encoding.fit(X)
    ranked = with_ranked_levels(plain, {}, X, y[:, None])
    assert ranked.columns[0].levels == tuple(f"s{7 * k % 30}" for k in range(30))
    assert with_ranked_levels(plain, {"shop"}, X, y[:, None]) == plain


@pytest.mark.parametrize(("architecture", "lam"), [("two_layer", "auto"), ("densenet", 0.003)])
def test_the_certified_network_is_the_one_that_the_bits_decode_to(architecture, lam):
    model = dn.PathNormRegressor(architecture, select="certificate", lam=lam, width=4, steps=60)
    cert, (X, y) = model.fit(*shops(6000)).certificate_, shops(20_000, seed=1)
    assert (cert.n, cert.best) == (4800, "compression")
    assert cert.bounds["compression"].given["bits"] == len(model.code_)
    assert cert.r2 < model.score(X, y)
    # A weight for each shop would take more bits than this.
    assert lam != "auto" or (len(model.code_) < 70 and cert.r2 > 0.7)
    outputs = decode(model.code_ + "0110", model._model.encoding, 1).predict(model.encode(X))
    low, high = cert.y_range
    expected = low + (outputs[:, 0] + 0.5) * (high - low)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-12)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_is_certified_by_its_code_and_keeps_honest_probabilities(classes):
    X, y = shops(9000)
    labels = pd.qcut(y, classes, labels=False)
    model = dn.PathNormClassifier(select="certificate", width=1, steps=30)
    cert = model.fit(X[:2000], labels[:2000]).certificate_
    error = 1 - model.score(X[3000:], labels[3000:])
    assert cert.best == "compression" and error < cert.risk < 0.7 * cert.baseline
    assert 1 - model.predict_proba(X[3000:]).max(axis=1).mean() == pytest.approx(error, abs=0.04)


@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("X", "y"),
    [
        (np.ones((40, 2)), np.arange(40.0)),
        (np.arange(40.0)[:, None], np.ones(40)),
        (np.random.default_rng(0).random((10, 400)), np.arange(10.0)),
    ],
    ids=["constant columns", "constant labels", "wide"],
)
def test_tables_that_hold_nothing_give_a_constant(X, y):
    model = dn.PathNormRegressor(select="certificate", steps=10).fit(X, y)
    assert model.n_relus_ == 0 and not model.certificate_.informative


def test_a_wide_table_is_screened_and_too_many_classes_are_refused():
    X = np.random.default_rng(0).random((3000, 300))
    model = dn.PathNormRegressor(select="certificate", width=2, steps=30).fit(X, X[:, 277])
    assert model.score(X, X[:, 277]) > 0.99
    with pytest.raises(dn.DagnormError, match="up to 32 classes"):
        dn.PathNormClassifier(select="certificate").fit(X[:, :2], np.arange(3000) % 40)
