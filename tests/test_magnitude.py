import json
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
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
