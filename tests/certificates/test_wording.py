"""What a certificate says, and that it says no more than it proved."""

import math
import re

import numpy as np
import pytest

from dagnorm.certificates import Certificate, collect_predictions, conclude
from dagnorm.certificates.display import verdict


def rows(n, noise=5.0, unit=1.0):
    rng = np.random.default_rng(0)
    predictions = rng.uniform(20, 80, n)
    return unit * predictions, unit * (predictions + rng.normal(0, noise, n))


def certified(predictions, y, y_range=(0, 100), **options):
    read = collect_predictions(predictions, y, task="regression", y_range=y_range)
    return conclude(read, **options)


def numbers(pattern, text):
    found = re.findall(pattern + r" (-?[\d,]*\.?\d+)", " ".join(text.split()))
    return [float(number.replace(",", "")) for number in found]


@pytest.mark.parametrize("unit", [1e-3, 1, 12_345])
def test_the_quantile_leads_and_printed_bounds_are_on_the_safe_side(unit):
    predictions, y = rows(3000, unit=unit)
    cert = certified(predictions, y, (0, 100 * unit))
    text = str(cert)
    assert text.splitlines()[1].startswith("With 95% confidence, 9 in 10 predictions are within")
    printed = [*numbers("are within", verdict(cert)), *numbers("at most", text)]
    for shown, bound in zip(printed, (cert.error_quantile, cert.mae, cert.rmse), strict=True):
        assert bound <= shown < 1.01 * bound
    assert all(cert.r2 - 0.001 < shown <= cert.r2 for shown in numbers("at least", text))
    constant = np.quantile(abs(y - y.mean()), 0.9)
    assert numbers("figure is", text) == pytest.approx([constant], rel=0.02)
    assert "e+" not in text and "deviation" not in text and "deviation" in cert.details()


def test_too_few_rows_for_the_quantile():
    few, enough = certified(*rows(46)), certified(*rows(47))
    assert few.error_quantile is None and "needs 47 hold-out rows, and there are 46" in verdict(few)
    assert enough.error_quantile == abs(np.subtract(*rows(47))).max()


def test_in_place_of_a_negative_r2_it_says_how_many_rows_would_do():
    cert = certified(*rows(100))
    needed = cert.rows_to_beat_a_constant
    assert cert.r2 < 0 and not numbers("at least", str(cert))
    assert f"about {needed} rows" in verdict(cert)
    assert certified(*rows(int(1.2 * needed))).informative
    assert not certified(*rows(int(0.8 * needed))).informative
    predictions, y = rows(100)
    assert "no better than a constant" in verdict(certified(predictions[::-1], y))


def test_the_range_is_named_and_clipping_that_matters_is_shown():
    predictions, y = rows(5000)
    plain = certified(predictions, y)
    assert "clipped to the range 0 to 100" in verdict(plain) and "without" not in str(plain)
    y[0] = 1e4
    predictions[0] = 90
    cert = certified(predictions, y)
    errors = predictions - y
    assert cert.measured.rmse == pytest.approx(np.sqrt((errors**2).mean()))
    assert cert.measured.r2 == pytest.approx(1 - (errors**2).mean() / y.var())
    assert cert.measured.r2 < 0.1 < 0.8 < cert.r2
    assert numbers("with it, and", verdict(cert)) == pytest.approx([cert.measured.r2], rel=0.01)
    assert "measured without clipping" in str(cert) and "1 label outside" in str(cert)


def test_the_quantile_needs_no_range_and_clips_nothing():
    predictions, y = rows(500)
    assert (
        certified(predictions, y, (49, 51)).error_quantile
        == certified(predictions, y).error_quantile
    )
    cert = certified(predictions, y, (-math.inf, math.inf))
    assert cert.error_quantile == np.sort(abs(predictions - y))[461]
    assert (cert.mae, cert.rmse, cert.r2, cert.risk) == (None, None, None, math.inf)
    assert "needs a range" in str(cert) and "clipped" not in str(cert)


def test_infinite_predictions_leave_no_quantile():
    cert = certified(np.full(99, np.inf), rows(99)[1], np.array([-np.inf, np.inf]))
    assert cert.error_quantile is None and "infinite" in verdict(cert)
    assert Certificate.from_json(cert.to_json()) == cert


def test_an_indicative_certificate_only_measures():
    cert = certified(*rows(500), indicative="Groups were held out.")
    assert verdict(cert) == "Nothing is certified. Groups were held out."
    assert (cert.error_quantile, cert.mae, cert.r2) == (None,) * 3
    assert not re.search(r"at (most|least)|confidence", str(cert))


def test_a_classifier_is_compared_with_naming_one_class():
    y = np.arange(1000) % 2
    read = collect_predictions(y ^ (np.arange(1000) < 20), y, task="classification", classes=3)
    assert verdict(conclude(read, delta=0.05 / 0.75)).endswith(
        "at most 2.9% of predictions are wrong. Always naming one class is wrong at least 44.9% of "
        "the time."
    )
