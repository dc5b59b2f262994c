import math
import pickle
import sys
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, strategies as st

from dagnorm import DagnormError, Magnitude, bounds
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.bounds.sharper import radius

SIZES = {"d": 11, "n": 100_000}
NORM_BOUNDS = [
    (bounds.rademacher, {}),
    (bounds.base_aware_rademacher, {}),
    (bounds.depth_aware_rademacher, {"depth": 3}),
    (bounds.a_posteriori, {}),
    (bounds.a_priori, {"relus": 100}),
    (bounds.densenet_a_priori, {"width": 2, "blocks": 3}),
    (bounds.base_aware, {}),
    (bounds.depth_aware, {"depth": 3}),
    (bounds.base_aware_margin, {"margin": 0.5, "classes": 3}),
    (bounds.depth_aware_margin, {"margin": 0.5, "classes": 3, "depth": 3}),
]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (lambda: bounds.least_lambda(11), 15.271832669444393),
        (lambda: bounds.rademacher(6, **SIZES), 0.14152722387499125),
        (lambda: bounds.a_posteriori(6, **SIZES, delta=0.05), 0.3403440512099541),
        (lambda: bounds.a_priori(1, **SIZES, relus=100, delta=0.05), 0.6960523513380508),
        (lambda: bounds.base_aware(6, **SIZES, delta=0.05, base=3), 0.10385136624065519),
        (lambda: bounds.depth_aware(2, **SIZES, delta=0.05, depth=1), 0.03902639602936216),
        (lambda: bounds.kl_up(0.02, math.log(20) / 1000), 0.032813206374887896),
        (lambda: bounds.kl(0.02, n=1000), 0.032813206374887896),
    ],
)
def test_worked_values(value, expected):
    assert type(value()) is float
    assert expected <= value() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("bound", "more"), NORM_BOUNDS)
def test_any_kind_of_number_gives_the_same_bound(bound, more):
    plain = bound(6, **SIZES, **more)
    assert bound(Magnitude(6), d=np.int32(11), n=1e5, **more) == plain
    assert bound(np.float32(6), **SIZES, **more) == plain
    assert pickle.loads(pickle.dumps(bound)) is bound


@pytest.mark.parametrize(("bound", "more"), NORM_BOUNDS)
@pytest.mark.parametrize("norm", [1e200, sys.float_info.max, math.inf, 10**400, Magnitude(1, 9999)])
def test_a_huge_norm_gives_a_vacuous_bound(bound, more, norm):
    assert bound(norm, **SIZES, **more) > 1e190


@pytest.mark.parametrize(("bound", "more"), NORM_BOUNDS)
def test_bounds_grow_with_the_norm_from_zero(bound, more):
    values = [bound(norm, **SIZES, **more) for norm in (0, Magnitude(1, -9999), 0.01, 1, 1.5)]
    assert values == sorted(values)
    assert values[0] >= 0 and values[1] > 0


@pytest.mark.parametrize(("bound", "more"), NORM_BOUNDS)
@pytest.mark.parametrize(
    ("norm", "change"),
    [(-1, {}), (math.nan, {}), ("6", {}), (1, {"n": 0}), (1, {"n": 2.5}), (1, {"d": 0})],
)
def test_bad_numbers_are_refused(bound, more, norm, change):
    with pytest.raises(DagnormError, match="must be"):
        bound(norm, **SIZES | change, **more)


@pytest.mark.parametrize("delta", [0, 1, 95, math.nan])
def test_delta_is_a_probability(delta):
    with pytest.raises(DagnormError, match="delta"):
        bounds.a_posteriori(1, **SIZES, delta=delta)


def test_hypotheses_are_enforced():
    with pytest.raises(DagnormError, match="lam of at least"):
        bounds.a_priori(1, **SIZES, relus=10, lam=15)
    with pytest.raises(DagnormError, match="depth-aware"):
        bounds.base_aware(1, **SIZES, base=1.2)
    assert math.isfinite(bounds.base_aware(1, **SIZES, base=1.21, delta=5e-324))


def test_terms_add_up_to_the_bound():
    arguments = {**SIZES, "relus": 50, "lam": 20, "epsilon": 0.25}
    terms = bounds.a_priori.terms(2, **arguments)
    assert terms["approximation"] == pytest.approx(3 * 4 / 100)
    assert terms["complexity"] == pytest.approx(13 * (20 + 15.271832669444393) / 1e5**0.5)
    assert terms["optimisation"] == 0.25
    assert bounds.a_priori(2, **arguments) == pytest.approx(sum(terms.values()))


def test_theorem_6_is_twice_the_complexity_plus_a_hoeffding_term():
    value = bounds.uniform_deviation(0.1, n=200, delta=2 / math.e**4, largest_loss=3)
    assert value == pytest.approx(0.2 + 0.3)


def test_corollary_1_counts_each_blocks_relus():
    assert bounds.densenet_a_priori(2, **SIZES, width=3, blocks=4) == bounds.a_priori(
        2, **SIZES, relus=3 + 6 + 9 + 12
    )


@pytest.mark.parametrize("j", [0, 1, 109, 132, 700, 9000])
def test_the_grid_point_is_the_first_to_reach_the_norm(j):
    def complexity(norm):
        return bounds.base_aware.terms(norm, **SIZES)["complexity"]

    assert radius(j) == pytest.approx(0.01 * 1.05**j, rel=1e-12)
    assert complexity(radius(j) / 1.049) == complexity(radius(j))
    assert complexity(math.nextafter(radius(j), math.inf)) == pytest.approx(
        1.05 * complexity(radius(j))
    )


@pytest.mark.parametrize("depth", [0, 1, 127, 129, 3000])
def test_the_depth_constant_follows_its_recurrence(depth):
    growth = Decimal(1)
    for _ in range(depth):
        growth = (growth * (2 * growth + 1)).sqrt()
    exact = float((2 * (22 * growth).ln()).sqrt())
    value = bounds.depth_aware_rademacher(1, d=11, n=1, depth=depth)
    assert exact <= value == pytest.approx(exact, rel=1e-12)


@pytest.mark.parametrize(
    ("margin_bound", "plain", "more"),
    [
        (bounds.base_aware_margin, bounds.base_aware, {"base": 2}),
        (bounds.depth_aware_margin, bounds.depth_aware, {"depth": 2}),
    ],
)
def test_a_margin_bound_is_twice_the_plain_one_with_dk_inputs(margin_bound, plain, more):
    value = margin_bound(6, margin=0.25, classes=4, d=5, n=999, **more)
    assert value == pytest.approx(2 * plain(24, d=20, n=999, **more))


def divergence(q, p):
    with localcontext(prec=400):
        q, p = Decimal(q), Decimal(p)
        return sum(a * (a / b).ln() for a, b in ((q, p), (1 - q, 1 - p)) if a)


@given(st.floats(0, 1), st.floats(-14, 1).map(lambda power: 10**power))
def test_kl_roots_are_tight_and_on_the_outer_side(q, budget):
    up, low = bounds.kl_up(q, budget), bounds.kl_low(q, budget)
    assert 0 <= low <= q <= up <= 1
    assert up == 1 or divergence(q, up) >= budget
    assert low == 0 or divergence(q, low) >= budget
    assert divergence(q, max(q, up * (1 - 1e-12))) <= budget
    assert low < 1e-300 or divergence(q, min(q, low * (1 + 1e-10))) <= budget


def test_closed_forms_without_errors():
    assert bounds.kl(0, n=100) == pytest.approx(1 - 0.05 ** (1 / 100))
    assert bounds.compression(0, bits=10, n=100) == pytest.approx(1 - (0.05 / 1024) ** (1 / 100))
    assert bounds.compression(0.1, bits=10**400, n=100) == 1
    assert bounds.baseline_error(0, classes=4, n=100) == pytest.approx((0.05 / 4) ** (1 / 100))
    assert bounds.baseline_error(1, classes=4, n=100) == 0
    assert bounds.variance_low(0.5, n=3) == pytest.approx(0.05 / 2)


def test_bernstein_by_hand():
    value = bounds.bernstein(0.1, variance=0.02, n=100, delta=2 / math.e**4)
    assert value == pytest.approx(0.1 + 0.04 + 28 / 297)


def test_r2_is_below_the_plug_in_value_and_tends_to_it():
    assert bounds.r2(0.01, variance=0.1, n=100) < bounds.r2(0.01, variance=0.1, n=10**4) < 0.9
    assert bounds.r2(0.01, variance=0.1, n=10**14) == pytest.approx(0.9)
    assert bounds.r2(0.01, variance=0, n=100) is None


def test_theorem_2_first_beats_the_constant_predictor_at_719154_rows():
    assert bounds.rows_needed(bounds.a_posteriori, 6, d=10, risk=1 / 8) == 719_154


@given(st.floats(0.01, 50), st.floats(1e-3, 0.5), st.integers(1, 20))
def test_inverse_answers_are_the_least_that_suffice(norm, risk, width):
    n = bounds.rows_needed(bounds.base_aware, norm, d=7, risk=risk)
    assert bounds.base_aware(norm, d=7, n=n) <= risk < bounds.base_aware(norm, d=7, n=n - 1)
    relus = bounds.relus_needed(norm, risk=risk)
    assert relus - 1 < 1.5 * norm**2 / risk * (1 + 1e-12) <= relus * (1 + 1e-11)
    blocks = bounds.blocks_needed(norm, risk=risk, width=width)
    assert width * sum(range(blocks)) < relus <= width * sum(range(blocks + 1))


def test_inverse_questions_reach_theorem_3_and_the_hold_out_bounds():
    sample = {"d": 10, "n": 10**9}
    relus = bounds.relus_needed(3, risk=0.05, **sample)
    assert bounds.a_priori(3, relus=relus, **sample) <= 0.05
    assert bounds.a_priori(3, relus=relus - 1, **sample) > 0.05
    assert bounds.rows_needed(bounds.kl, 0, risk=0.05) == math.ceil(math.log(0.05, 0.95))
    assert bounds.rows_needed(bounds.bernstein, 0, variance=0, risk=100) == 2


def test_an_unreachable_risk_is_refused_with_the_floor():
    with pytest.raises(DagnormError, match=r"No number of rows.*0\.135"):
        bounds.rows_needed(bounds.a_priori, 3, d=10, relus=100, risk=0.1)
    with pytest.raises(DagnormError, match="No number of ReLUs"):
        bounds.relus_needed(3, risk=0.1, d=10, n=100)


@given(st.floats(allow_nan=False, min_value=-1e300, max_value=1e300))
def test_printing_rounds_outward(value):
    assert float(text_below(value)) <= value <= float(text_above(value))
    assert float(text_above(value)) - float(text_below(value)) <= 1.1e-3 * abs(value) + 1e-323
