from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, strategies as st

from dagnorm.certificates.tallies import Histogram, exact_sum

FLOATS = st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=60)


@given(FLOATS)
def test_a_sum_of_any_floats_is_exact(values):
    exact = sum(map(Fraction, values))
    assert exact_sum(np.array(values)) == exact


@given(FLOATS, st.integers(8, 70))
def test_a_histogram_never_understates_a_rank_however_it_was_merged(values, limit):
    values = np.array(values)
    whole = Histogram.of(values, limit)
    merged = sum((Histogram.of(part, limit) for part in np.array_split(values, 2)), Histogram())
    ranked = [whole.value_at_rank(k + 1) for k in range(len(values))]
    assert ranked == [merged.value_at_rank(k + 1) for k in range(len(values))]
    assert len(whole.keys) <= limit and (ranked >= np.sort(values)).all()
    assert len(values) > limit or ranked == sorted(values)


@pytest.mark.parametrize(("centre", "unit"), [(0, 1), (2020, 3), (-1e9, 1e4), (0, 1e-200)])
def test_bins_stay_fine_wherever_the_values_lie(centre, unit):
    values = np.append(centre + unit * np.random.default_rng(0).normal(size=50_000), 1e300)
    assert Histogram.of(values, 384).least_radius(45_000) / unit == pytest.approx(1.645, rel=0.05)


def test_a_top_bin_that_reaches_past_the_floats_ends_at_infinity():
    values = np.array([0, 1, 3, 513, 8e6, 4e19, 9e21, 3e24, 5e303])
    assert Histogram.of(values, 4).value_at_rank(len(values)) >= 5e303
