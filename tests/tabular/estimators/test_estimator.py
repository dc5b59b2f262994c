import numpy as np
import pytest
import torch
from sklearn.utils.estimator_checks import parametrize_with_checks
from table_cases import QUICK, houses

import dagnorm as dn
from dagnorm.tabular.training.spec import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore:Some values lie outside")

SMALL = {"width": 8, "folds": 2, "steps": 25}
REPEATED_ROWS = {"check_sample_weight_equivalence_on_dense_data": "batches differ"}


@parametrize_with_checks(
    [dn.PathNormRegressor(**SMALL), dn.PathNormClassifier(**SMALL)],
    expected_failed_checks=lambda _: REPEATED_ROWS,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def fitted(request):
    return dn.PathNormRegressor(request.param, **QUICK | {"width": 16, "steps": 150}).fit(*houses())


def test_each_architecture_learns_a_bend_and_a_category(fitted):
    assert fitted.score(*houses(seed=1)) > 0.95  # a linear model reaches 0.88
    assert fitted.feature_importances_.sum() == pytest.approx(1)
    assert fitted.feature_names_in_[fitted.feature_importances_.argmin()] == "noise"


def test_the_network_is_the_model_and_has_no_dead_neuron(fitted):
    X, y = houses()
    output = fitted.network_(torch.tensor(fitted.encode(X)))[:, 0].detach().numpy()
    np.testing.assert_allclose(fitted.predict(X), y.min() + np.ptp(y) * (output + 0.5))
    graph = fitted.network_.to_graph()
    through = np.asarray(dn.graph.symbol.edge_masses(graph.arrays, base=1))[graph.kind == 2]
    assert np.count_nonzero(through) == fitted.n_relus_
    assert len(through) - fitted.n_relus_ < fitted.depth  # an emptied layer keeps one neuron


def test_the_lipschitz_bounds_hold_in_the_users_units(fitted):
    X, _ = houses(2000, seed=2)
    X = X.dropna()
    bounds = dict(zip(X.columns, fitted.lipschitz_bounds_, strict=True))
    for name in "area", "age", "noise":
        moved = fitted.predict(X.assign(**{name: X[name] + 0.5})) - fitted.predict(X)
        assert np.abs(moved).max() <= 0.5 * bounds[name] + 1e-9
    moved = fitted.predict(X.assign(heating="gas")) - fitted.predict(X)
    assert 40 < np.abs(moved).max() <= bounds["heating"] + 1e-9
    areas = np.linspace(X.area.min(), X.area.max(), 4000)
    along = fitted.predict(X.iloc[[0] * len(areas)].assign(area=areas))
    steepest = np.abs(np.diff(along) / np.diff(areas)).max()
    assert 3 <= steepest <= bounds["area"] < 3 * steepest


def test_the_path_falls_in_lambda_and_keeps_its_least_error(fitted):
    path = fitted.lambda_path_
    assert (np.diff(path.lam) < 0).all() and path.norm[0] < path.norm[-1]
    assert fitted.lam_ == path.lam[np.argmin(path.error)]


def test_a_fitted_encoding_leaves_the_training_bounds_indicative(fitted):
    assert (fitted.certificate_.best, fitted.certificate_.informative) == (None, False)
    assert "certified" not in {bound.status for bound in fitted.certificate_.bounds.values()}
    assert 0.7 < fitted.certify(*houses(3000, seed=1)).r2 < fitted.score(*houses(20_000, seed=2))
    with pytest.warns(dn.DagnormWarning, match="trained the model"):
        assert fitted.certify(*houses()).best is None


def test_columns_go_by_name_and_an_unseen_category_is_zeros(fitted):
    X, _ = houses(20, seed=1)
    np.testing.assert_array_equal(fitted.predict(X.iloc[:, ::-1].assign(more=1)), fitted.predict(X))
    with pytest.warns(dn.DagnormWarning, match="unseen category in 20 rows.*'coal'"):
        assert not fitted.encode(X.assign(heating="coal"))[:, -3:].any()
    with pytest.raises(dn.DagnormError, match=r"no column 'area'.*Did you mean 'Area'"):
        fitted.predict(X.rename(columns={"area": "Area"}))


def test_the_seed_alone_decides_the_model():
    X, y = houses(1200)
    state = torch.get_rng_state()
    first, again, other = (
        dn.PathNormRegressor(**QUICK | {"folds": 4, "steps": 20} | more).fit(X, y).predict(X)
        for more in ({}, {"n_jobs": 2}, {"random_state": 1})
    )
    assert (first == again).all() and (first != other).any()
    assert torch.equal(state, torch.get_rng_state())


def test_lambda_is_in_the_papers_units():
    x = np.tile([[1.0], [0.0]], (200, 1))
    regressor = dn.PathNormRegressor(lam=0.4, x_range=(-1, 1), y_range=(0, 1), steps=400)
    # One ReLU of slope w has J = (0.4 − w)²/4 + 3λw/√n, which is least here.
    slope = 0.4 - 2 * 3 * 0.4 / 20
    regressor.fit(x, 0.5 + 0.4 * x[:, 0])
    objective = regressor.certificate_.empirical_risk
    objective += 0.4 / 20 * float(dn.weighted_path_norm(regressor.network_, (1,)))
    without_bias = (0.4 - slope) ** 2 / 4 + 0.4 / 20 * 3 * slope
    assert 0.8 * without_bias < objective <= without_bias * 1.01


def test_the_theorys_lambda_warns_of_the_zero_network_and_reports_theorem_3():
    target, X = dn.barron.squared_ridge(5), np.random.default_rng(0).random((300, 5))
    ranges = {"x_range": (0, 1), "y_range": (0, 1)}
    regressor = dn.PathNormRegressor("resnet", lam="theory", barron_norm=3, **ranges)
    with pytest.warns(dn.DagnormWarning, match="zero network"):
        regressor.fit(X, target(X))
    assert regressor.lam_ == dn.bounds.least_lambda(6) and (regressor.predict(X) == 0.5).all()
    bound = regressor.certificate_.bounds["a_priori"]
    assert bound.status == "indicative" and "global" in bound.note
    assert bound.value >= dn.bounds.a_priori(3.5, d=6, n=300, relus=64, delta=0.05)
    assert regressor.certificate_.bounds["base_aware"].status == "certified"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "resnt"}, "Did you mean 'resnet'"),
        ({"lam": -1}, "lam must be"),
        ({"folds": 1}, "folds must be at least 2"),
        ({"x_range": {"aera": (0, 1)}}, "Did you mean 'area'"),
        ({"device": "nowhere"}, "device"),
    ],
)
def test_a_bad_setting_gets_a_remedy(options, cause):
    with pytest.raises(dn.DagnormError, match=cause):
        dn.PathNormRegressor(**options).fit(*houses(20))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_on_the_gpu():
    regressor = dn.PathNormRegressor(device="cuda", **QUICK | {"width": 16}).fit(*houses())
    assert regressor.score(*houses(seed=1)) > 0.95
