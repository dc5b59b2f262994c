import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from certificate_cases import N, X, Y, linear, losses, regressor, values

from dagnorm import DagnormError, bounds
from dagnorm.certificates import (
    APriori,
    Certificate,
    Norms,
    certify,
    collect,
    collect_predictions,
    collect_training,
    conclude,
)


@pytest.fixture(scope="module")
def trained():
    return collect(regressor(shift=0), X, Y, sample="training", offset=0.5)


def test_a_code_adds_the_compression_bound_and_takes_a_share(trained):
    cert = conclude(trained, bits=100, conditions=["Ours <too>."])
    expected = bounds.betting(losses(regressor()), bits=100, delta=0.02) / 2
    assert (cert.best, cert.informative) == ("compression", True)
    assert cert.risk == pytest.approx(expected)
    assert (cert.baseline_delta, cert.bounds["base_aware"].delta) == pytest.approx((0.015, 0.005))
    assert "Ours <too>." in str(cert) and "Ours &lt;too&gt;." in cert._repr_html_()


def test_indicative_bounds_are_shown_and_are_never_the_result(trained):
    cert = conclude(trained, bits=100, indicative="The ranges were fitted.")
    assert values(cert) == values(conclude(trained, bits=100))
    assert (cert.risk, cert.best, cert.r2, cert.informative) == (0.5, None, None, False)
    assert "The ranges were fitted." in " ".join(str(cert).split())


def test_theorem_3_is_shown_with_its_caveat_or_the_reason_it_does_not_apply(trained):
    run = APriori(barron_norm=0, relus=100, lam=bounds.least_lambda(4), objective=0.25)
    cert = conclude(trained, a_priori=run)
    shown = cert.bounds["a_priori"]
    assert shown.value == pytest.approx(bounds.a_priori(0, d=4, n=N, relus=100, delta=0.0125))
    assert shown.status == "indicative" and "0.25" in shown.note and "global min" in shown.note
    assert cert.risk == conclude(trained).risk
    at_1 = collect(regressor(), X, Y, sample="training", base=1)
    for read, given, reason in (
        (trained, replace(run, lam=1), "lam of at least"),
        (trained, "No shortcuts.", "No shortcuts."),
        (at_1, run, "base 3"),
    ):
        refused = conclude(read, a_priori=given).bounds["a_priori"]
        assert refused.status == "inapplicable" and reason in refused.note
    assert conclude(at_1).bounds["base_aware"].status == "inapplicable"
    assert conclude(at_1).bounds["depth_aware"].delta == pytest.approx(0.05 / 3)


def test_json_gives_the_certificate_back_whole(trained):
    for cert in (
        certify(regressor(), X[:30], Y[:30], sample="holdout"),
        certify(regressor(), X, 9 * Y, sample="holdout", y_range=(-math.inf, math.inf)),
        conclude(trained, bits=9, a_priori=APriori(1, 3, 20, 0.1)),
        certify(linear([[1.0, 0, 0], [0, 1, 0]]), X, X[:, 0] < X[:, 1], sample="training"),
    ):
        assert (
            Certificate.from_json(json.loads(json.dumps(cert.to_json(), allow_nan=False))) == cert
        )
    for damaged in ({}, [], cert.to_json() | {"risk": "low"}, cert.to_json() | {"more": 1}):
        with pytest.raises(DagnormError, match="not a certificate"):
            Certificate.from_json(damaged)


def test_outputs_and_norms_stand_in_for_the_network(trained):
    outputs = regressor(shift=0).to_graph()(X).reshape(N, 1)
    norms = Norms.from_sweeps(4, 1, 3, 3.3, 3.3, 1.1)
    read = collect_training(outputs, Y, task="regression", norms=norms, offset=0.5)
    assert values(conclude(read, bits=9)) == pytest.approx(values(conclude(trained, bits=9)))


def test_a_code_bounds_a_classifier_too():
    read = collect(linear([[1.0, 0, 0], [0, 1, 0]]), X, X[:, 0] < X[:, 1], sample="training")
    cert = conclude(read, bits=50)
    assert cert.risk == pytest.approx(1 - (0.0125 / 2**50) ** (1 / N))


@pytest.mark.parametrize("bits", [10.5, -1, "many"])
def test_a_code_length_is_a_whole_number(trained, bits):
    with pytest.raises(DagnormError, match="bits"):
        conclude(trained, bits=bits)


def test_with_only_indicative_bounds_nothing_is_called_certified(trained):
    text = str(conclude(trained, bits=100, indicative="The ranges were fitted."))
    assert "Nothing is certified" in text and not re.search(r"at (most|least) \d", text)


def test_a_scope_is_in_the_headline_and_survives_json():
    y = np.random.default_rng(0).random(200)
    statistics = collect_predictions(y + 0.01, y, task="regression")
    cert = Certificate.from_json(conclude(statistics, scope="dated 2001 to 2009").to_json())
    assert "confidence, for rows dated 2001 to 2009, 9 in 10" in " ".join(str(cert).split())


def test_predictions_behind_a_link_function_get_no_norm_bound():
    y = np.random.default_rng(0).random(200)
    cert = conclude(collect_training(y[:, None], y, task="regression", norms=None))
    assert not cert.guaranteed
    assert "Nothing is certified" in str(cert)
