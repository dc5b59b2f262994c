import json
import math
import pickle
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st

from dagnorm import DagnormError, Magnitude, Magnitudes

magnitudes = st.builds(Magnitude, st.floats(0.5, 1), st.integers(-5000, 5000))


def exact(magnitude):
    return Fraction(magnitude.mantissa) * Fraction(2) ** magnitude.exponent


@given(magnitudes, magnitudes)
def test_arithmetic_and_order_agree_with_fractions(a, b):
    x, y = exact(a), exact(b)
    for ours, wanted in (a + b, x + y), (a * b, x * y), (a / b, x / y), (a**3, x**3):
        assert float(exact(ours) / wanted) == pytest.approx(1, rel=1e-14)
    assert (a < b, a == b, a > b) == (x < y, x == y, x > y)


@given(magnitudes)
def test_text_that_is_rounded_up_is_never_below(a):
    assert 1 - 1e-15 <= Fraction(Decimal(a.rounded_up(3))) / exact(a) <= 1.011


@pytest.mark.parametrize(
    ("number", "text", "document"),
    [
        (Magnitude(), "0", {"log10": None, "value": 0}),
        (Magnitude(100), "100", {"log10": 2, "value": 100}),
        (Magnitude(10**400), "1e+400", {"log10": pytest.approx(400), "value": None}),
        (1 / Magnitude(10**400), "1e-400", {"log10": pytest.approx(-400), "value": None}),
    ],
)
def test_printing_and_json(number, text, document):
    assert str(number) == text
    assert json.loads(json.dumps(number.to_json(), allow_nan=False)) == document


def test_it_compares_with_any_number():
    huge = Magnitude(1, 5000)
    assert -1 < Magnitude() < 1e-300 < 1e308 < huge < math.inf == float(huge)
    assert not any([huge < math.nan, huge > math.nan, huge >= math.nan, huge == math.nan])


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_only_finite_sizes_are_magnitudes(bad):
    with pytest.raises(DagnormError):
        Magnitude(bad)


def test_an_array_keeps_entries_that_floats_lose():
    array = Magnitudes([1, 0, 3], [4000, 0, -4000])
    assert np.asarray(array).tolist() == [math.inf, 0, 0]
    assert list(array) == [Magnitude(1, 4000), 0, Magnitude(3, -4000)]
    assert (array**0.5)[0] == Magnitude(1, 2000)
    assert array.sum() == array[0]


def test_it_logs_like_a_float():
    a, b = Magnitude(12.375), Magnitude(2)
    assert (np.log(a), round(a), round(a, 1), a.item()) == (np.log(12.375), 12, 12.4, 12.375)
    assert (a - b, b - a, 1 - b, b - 1, b + -3, -1 * b) == (10.375, -10.375, -1, 1, -1, -2)
    assert (json.dumps(a), f"{a:.3}", (b * np.ones(2)).tolist()) == ("12.375", "12.4", [2, 2])
    column = pd.DataFrame([{"norm": a}, {"norm": b}])["norm"]
    assert column.dtype == float and column.diff()[1] == -10.375


def test_numpy_and_pickle_keep_what_a_float_cannot_hold():
    huge = Magnitude(3, 5000)
    assert np.log2(huge) == pytest.approx(5000 + math.log2(3))
    assert np.float64(2) * huge - huge == pickle.loads(pickle.dumps(huge)) != 2 * huge
    assert np.float64(1e308) < huge < np.float64("inf") and np.sqrt(huge**2) == huge


def test_it_mixes_with_tensors_infinities_and_columns_as_a_float_does():
    m, loss = Magnitude(2000), torch.ones((), requires_grad=True)
    (m * loss + loss / m).backward()
    assert loss.grad == pytest.approx(2000.0005)
    assert m + math.inf == math.inf and math.isnan(m * math.nan) and f"{m:,.0f}" == "2,000"
    assert (m - pd.Series([1, 2])).tolist() == (pd.Series([3999, 3998]) - m).tolist()
    assert np.mean([m, m]) == np.array([m])[0] == 2000


def test_a_value_that_no_float_holds_is_never_taken_for_one():
    huge, tiny = Magnitude(3, 5000), Magnitude(3, -5000)
    assert np.argmax([huge, 2 * huge]) == np.argmax([tiny, 2 * tiny]) == 1
    assert pd.Series([2 * huge, huge, Magnitude(1, 6000)]).idxmin() == 1
    assert str(huge) in pd.Series([huge, Magnitude(2)]).to_csv()
    for loses_it in huge.item, lambda: 1 - huge, lambda: huge * np.ones(2):
        with pytest.raises(ValueError, match="too large for a float"):
            loses_it()


def test_a_pickle_that_restores_the_fields_afterwards_keeps_its_value():
    class Stored:
        def __reduce__(self):
            return object.__new__, (Magnitude,), (None, {"mantissa": 0.75, "exponent": 2})

    assert float(pickle.loads(pickle.dumps(Stored()))) == 3
    assert isinstance(pickle.loads(pickle.dumps(Magnitude(3))), float)
