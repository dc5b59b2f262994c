import json
import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from certificate_cases import RNG, N, X, Y, linear, losses, regressor, values
from scipy import stats
from torch import nn

from dagnorm import DagnormError, Magnitude, UnsupportedModelError, bounds
from dagnorm.bounds.bets import variance_by_moments
from dagnorm.certificates import Certificate, certify, collect, conclude
from dagnorm.frontends import capture
from dagnorm.graph import Graph


def test_a_hold_out_shares_delta_among_its_six_statements():
    cert, loss = certify(regressor(), X, Y, sample="holdout", delta=0.1), losses(regressor())
    expected = {
        "betting": bounds.betting(loss, delta=0.035) / 2,
        "kl": bounds.kl(loss.mean(), n=N, delta=0.01) / 2,
        "bernstein": bounds.bernstein(loss.mean(), variance=loss.var(ddof=1), n=N, delta=0.005) / 2,
    }
    floor = variance_by_moments(Y.var(ddof=1), fourth=stats.moment(Y, 4), n=N, delta=0.025)
    assert values(cert) == pytest.approx(expected, rel=1e-8)
    assert cert.empirical_risk == pytest.approx(loss.mean() / 2, rel=1e-12)
    assert min(expected.values()) <= cert.risk == cert.bounds[cert.best].value
    assert cert.r2 == pytest.approx(1 - 2 * min(expected.values()) / floor)
    assert cert.informative and cert.baseline == pytest.approx(floor / 2, rel=1e-9)
    assert cert.mae == pytest.approx(bounds.betting(loss**0.5, delta=0.01), rel=1e-9)
    ranked = np.sort(loss**0.5)[int(stats.binom.isf(0.015, N, 0.9))]
    assert ranked <= cert.error_quantile < 1.02 * ranked
    others = cert.baseline_delta + cert.quantile_delta + cert.mae_delta
    assert sum(b.delta for b in cert.bounds.values()) + others == pytest.approx(0.1)


@pytest.mark.parametrize(
    "kind", [lambda m: m, lambda m: m.to_graph(), lambda m: capture(m, (3,))], ids="MGN"
)
def test_training_bounds_take_the_norms_the_constant_input_and_a_quarter_of_delta(kind):
    cert = certify(kind(regressor()), X, Y, sample="training", base=2)
    risk, sizes = losses(regressor()).mean() / 2, {"d": 4, "n": N, "delta": 0.0125}
    assert values(cert) == pytest.approx(
        {
            "a_posteriori": risk + bounds.a_posteriori(3.8, **sizes),
            "base_aware": risk + bounds.base_aware(2.7, **sizes, base=2),
            "depth_aware": risk + bounds.depth_aware(1.6, **sizes, depth=1),
        }
    )
    assert not any(bound.vacuous for bound in cert.bounds.values())
    assert cert.bounds["compression"].status == "inapplicable"
    assert (cert.best, cert.informative) == ("depth_aware", False)


def test_a_bound_past_the_largest_loss_is_called_vacuous():
    cert = certify(regressor(), X[:5000], Y[:5000], sample="training")
    assert [name for name, bound in cert.bounds.items() if bound.vacuous] == ["a_posteriori"]
    assert re.search(r"a_posteriori .* vacuous", str(cert))


def test_d_counts_a_zero_bias_and_no_absent_one():
    biased = nn.Linear(3, 1)
    nn.init.zeros_(biased.bias)
    for model, d in ((biased, 4), (linear([[0.1, 0, 0]]), 3)):
        assert certify(model, X[:9], Y[:9], sample="training").bounds["base_aware"].given["d"] == d


@pytest.mark.parametrize("sample", ["holdout", "training"])
@pytest.mark.parametrize("unit", [1e-3, 250.0])
def test_the_labels_units_change_only_the_rmse(sample, unit):
    plain = certify(regressor(), X, Y, sample=sample)
    scaled = certify(regressor(unit, unit / 2), X, unit * Y, sample=sample, y_range=(0, unit))
    assert values(scaled) == pytest.approx(values(plain))
    assert scaled.rmse == pytest.approx(unit * math.sqrt(2 * plain.risk))
    assert scaled.empirical_rmse == pytest.approx(unit * math.sqrt(losses(regressor()).mean()))


def test_an_offset_is_free_and_the_rmse_keeps_the_labels_units():
    read = collect(
        regressor(shift=0), X, 10 + 4 * Y, sample="training", y_range=(10, 14), offset=0.5
    )
    cert = conclude(read)
    assert float(cert.bounds["base_aware"].given["norm"]) == pytest.approx(3.3)
    assert cert.empirical_rmse == pytest.approx(4 * math.sqrt(losses(regressor()).mean()))


def test_a_declared_x_range_weighs_each_input_and_clips_it():
    model, low, high = linear([[0.1, -0.2, 0.3]]), np.array([-5, 0, -0.5]), np.array([2, 0.5, 0.1])
    cert = certify(model, 3 * X, Y, sample="training", x_range=(low, high))
    inside = (3 * X).clip(low, high)
    assert 0.75 <= cert.bounds["depth_aware"].given["norm"] <= 0.75 + 1e-10
    assert cert.clipped_inputs == (inside != 3 * X).any(axis=1).sum()
    assert cert.empirical_risk == pytest.approx(losses(model, inside).mean() / 2)


def test_hold_out_inputs_pass_untouched_and_declared_labels_are_clipped():
    rows, labels = [[50.0], [20], [900]], [0.5, 0.1, 2]
    cert = certify(lambda x: x[:, 0] / 100, rows, labels, sample="holdout", y_range=(0, 1))
    assert cert.empirical_risk == pytest.approx(0.01 / 6)
    assert (cert.clipped_inputs, cert.clipped_labels) == (0, 1)
    assert "In 1 row, the label lies outside" in str(cert)


@pytest.mark.parametrize(
    "form",
    [
        lambda X, y: (X, y[:, None]),
        lambda X, y: (X.tolist(), y.tolist()),
        lambda X, y: (np.asfortranarray(X[::-1]), y[::-1]),
        lambda X, y: (torch.tensor(X, requires_grad=True), torch.tensor(y)),
        lambda X, y: (pd.DataFrame(X, index=np.arange(500)[::-1] + 9), pd.Series(y)),
        lambda X, y: (torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y)),),
        lambda X, y: (zip(np.array_split(X, 7), np.array_split(y, 7), strict=True),),
    ],
)
@pytest.mark.parametrize("sample", ["holdout", "training"])
def test_the_form_of_the_data_does_not_matter(form, sample):
    cert = certify(regressor().float(), *form(X[:500], Y[:500]), sample=sample, batch_size=499)
    assert cert.n == 500
    assert cert.empirical_risk == pytest.approx(losses(regressor())[:500].mean() / 2, rel=1e-5)


def test_a_model_in_train_mode_is_run_in_eval_mode_and_left_as_it_was():
    torch.manual_seed(0)
    layers = (
        nn.Linear(3, 8),
        nn.BatchNorm1d(8),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Linear(8, 1),
    )
    model = nn.Sequential(*layers).double()
    model[2].eval()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    flags, random = [m.training for m in model.modules()], torch.get_rng_state()
    subjects = [(model, "holdout"), (model, "training"), (capture(model, (3,)), "training")]
    certs = [certify(subject, X, Y, sample=sample) for subject, sample in subjects]
    assert flags == [m.training for m in model.modules()]
    assert all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    expected = losses(model.eval()).mean() / 2
    assert [cert.empirical_risk for cert in certs] == pytest.approx([expected] * 3)


def test_a_model_that_writes_to_its_input_does_not_reach_the_data():
    rows = X[:50].copy()
    certify(nn.Sequential(nn.ReLU(inplace=True), regressor()), rows, Y[:50], sample="holdout")
    assert np.array_equal(rows, X[:50])


@pytest.mark.filterwarnings("ignore:The model computes in half precision")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_models_own_rounding_never_lowers_the_training_risk(dtype):
    model = regressor().to(dtype)
    own = model(torch.tensor(X).to(dtype))[:, 0].detach().double().numpy()
    for labels in (Y, own.clip(0, 1)):  # The second would hide all of the rounding.
        cert = certify(model, X, labels, sample="training")
        exact = losses(regressor().to(dtype).double(), y=labels)
        assert 2 * cert.empirical_risk >= (1 - 1e-3) * exact.mean() > 0
        assert cert.guaranteed == (dtype == torch.float32)
    assert certify(model, X, own.clip(0, 1), sample="holdout").empirical_risk < 1e-15


def test_a_model_without_a_path_norm_is_certified_on_a_hold_out_only():
    gated = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1))
    for model in (gated, lambda x: x[:, 0] ** 2):
        assert certify(model, X, Y, sample="holdout").risk < 0.5
        with pytest.raises(UnsupportedModelError, match="sample='holdout'"):
            certify(model, X, Y, sample="training")


def test_token_ids_stay_integers():
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.eye(3)), nn.Flatten())
    tokens = RNG.integers(3, size=100)
    assert certify(model, tokens[:, None], tokens, sample="holdout").empirical_risk == 0


def test_an_opened_network_is_certified_on_a_hold_out_only():
    layers = nn.Embedding.from_pretrained(torch.eye(3)), nn.LayerNorm(3), nn.Flatten()
    tokens = RNG.integers(3, size=(100, 1))
    opened = capture(nn.Sequential(*layers), torch.tensor(tokens[:2]), unsupported="open")
    assert certify(opened, tokens, tokens, sample="holdout").empirical_risk == 0
    with pytest.raises(UnsupportedModelError, match="opened network"):
        certify(opened, tokens, tokens, sample="training", x_range=(0, 2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("sample", ["holdout", "training"])
def test_it_follows_the_models_device(sample):
    here, there = (certify(m, X, Y, sample=sample) for m in (regressor(), regressor().cuda()))
    assert values(there) == pytest.approx(values(here))


def test_a_classifier_shares_delta_with_the_baseline_and_a_tie_is_an_error():
    scores = np.array([[2, 1, 0], [0, 1, 1], [0, 0, 3], [5, 0, 0], [np.inf, np.inf, 0]] * 200)
    labels, rows = np.array([0, 1, 2, 2, 0] * 200), np.arange(1000)
    cert = certify(lambda index: scores[index], rows, labels, sample="holdout")
    assert cert.empirical_risk == 0.6 and cert.r2 is None and cert.rmse is None
    assert stats.binom.cdf(600, 1000, cert.risk) == pytest.approx(0.0375)
    assert (
        cert.risk < cert.bounds["kl"].value == pytest.approx(bounds.kl(0.6, n=1000, delta=0.0375))
    )
    assert cert.baseline == pytest.approx(
        bounds.baseline_error(0.4, classes=3, n=1000, delta=0.0125)
    )
    assert not cert.informative


def test_one_pass_finds_the_margin_that_a_search_finds():
    weight = np.array([[2.0, 0, 0], [0, 2, 0], [-1, -1, 0.5]])
    scores = X @ weight.T
    labels = np.where(RNG.random(N) < 0.02, 0, scores.argmax(axis=1))
    own = scores[np.arange(N), labels]
    margins = own - np.where(np.arange(3) == labels[:, None], -np.inf, scores).max(axis=1)
    cert = certify(linear(weight.tolist()), X, labels, sample="training", batch_size=777)
    sizes = {"classes": 3, "d": 3, "n": N, "delta": 0.05 / 3}
    for name, formula, more in (
        ("base_aware", bounds.base_aware_margin, {}),
        ("depth_aware", bounds.depth_aware_margin, {"depth": 0}),
    ):
        searched = {
            gamma: np.clip(1 - margins / gamma, 0, 1).mean()
            + formula(6.5, margin=gamma, **sizes, **more)
            for gamma in 6.5 * (1 + 1e-9) / (0.01 * 1.05 ** np.arange(200))
        }
        best = min(searched, key=searched.get)
        assert cert.bounds[name].value == pytest.approx(searched[best])
        assert float(cert.bounds[name].given["margin"]) == pytest.approx(best)
    assert cert.empirical_risk < cert.risk < 1


@pytest.mark.parametrize("scale", [1, 1e40])
def test_a_vacuous_margin_bound_is_shown_at_the_margin_that_the_model_has(scale):
    model, labels = linear([[3.0, 0, scale], [0, 3, 0]]), X[:99, 0] < X[:99, 1]
    cert = certify(model, X[:99] * [1, 1, 0], labels, sample="training")
    margins = 3 * abs(X[:99, 0] - X[:99, 1])
    for bound in cert.bounds.values():
        gamma = float(bound.given["margin"])
        assert bound.vacuous and gamma == pytest.approx(np.median(margins), rel=0.05)
        assert bound.terms["ramp loss"] == pytest.approx((1 - margins / gamma).clip(0).mean())


@pytest.mark.parametrize("sample", ["holdout", "training"])
def test_a_single_logit_is_the_outputs_0_and_f(sample):
    labels = X[:, 0] > 0.05
    one = certify(linear([[3.0, 0, 0]]), X, labels, sample=sample, task="classification")
    two = certify(linear([[0.0, 0, 0], [3, 0, 0]]), X, labels, sample=sample)
    assert (one.empirical_risk, one.baseline) == (two.empirical_risk, two.baseline)
    assert one.informative and (
        one.risk < two.risk if sample == "training" else one.risk == two.risk
    )
    with pytest.raises(DagnormError, match="task="):
        certify(linear([[3.0, 0, 0]]), X, labels, sample=sample)
    assert certify(linear([[3.0, 0, 0]]), X, labels, sample=sample, task="regression").r2 < 1


@pytest.mark.parametrize("sample", ["holdout", "training"])
def test_one_row_has_no_variance_and_spends_no_delta_on_it(sample):
    cert = certify(regressor(), X[:1], Y[:1], sample=sample)
    assert (cert.r2, cert.informative, cert.baseline_delta) == (None, False, 0)
    assert sum(bound.delta for bound in cert.bounds.values()) < 0.05 + 1e-12
    assert "does not apply" in cert.details()


def test_constant_labels_have_no_r2():
    cert = certify(lambda x: np.full(len(x), 0.3), X, np.full(N, 0.3), sample="holdout")
    assert (cert.r2, cert.baseline, cert.informative) == (None, 0, False)


@pytest.mark.parametrize(("outputs", "labels", "largest"), [(1, Y, 0.5), (2, Y > 0.5, 1)])
@pytest.mark.parametrize("weight", [0.0, 1e200])
def test_extreme_norms_give_plain_answers(outputs, labels, largest, weight):
    edges = [("x", "a", weight, "param"), ("a", "b", 1e200, "param"), ("b", "r", 1, "relu")]
    edges += [("r", k, 1e-50, "param") for k in range(outputs)]
    graph = Graph.from_edges(edges, inputs=["x"], outputs=range(outputs))
    cert = certify(graph, -np.abs(X[:, 0]) * 1e-150, labels, sample="training")
    again = Certificate.from_json(json.loads(json.dumps(cert.to_json(), allow_nan=False)))
    assert values(again) == values(cert) and not cert.informative
    if weight:
        assert (cert.risk, cert.best) == (largest, None) and "Vacuous: no bound" in str(cert)
        assert again.bounds["base_aware"].given["norm"] > Magnitude.from_log10(350)


@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_margins_are_those_of_the_logits_behind_a_final_softmax(dtype):
    logits, labels = linear([[3.0, 0, 0], [0, 3, 0]], dtype), X[:, 0] < X[:, 1]
    plain, soft = (
        certify(model, X, labels, sample="training")
        for model in (logits, nn.Sequential(logits, nn.Softmax(dim=1)))
    )
    assert values(soft) == pytest.approx(values(plain))
