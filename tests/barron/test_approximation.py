import numpy as np
import pytest
import torch

from dagnorm import DagnormError, barron, bounds
from dagnorm.architectures import DenseNet, FullyConnected, ResNet, ShortcutNetwork, TwoLayer
from dagnorm.barron import BarronFunction


def finite_measure(d):
    rng = np.random.default_rng(1)
    a, w, b = rng.normal(size=7), rng.normal(size=(7, d)), rng.normal(size=7)
    return BarronFunction.from_measure(a, w, b, probabilities=rng.dirichlet(np.ones(7)))


TARGETS = {
    "squared_ridge": barron.squared_ridge,
    "squared_coordinates": lambda d: barron.squared_coordinates(d, [0.5, 0, 0.2, 0.3]),
    "cosine_ridge": lambda d: barron.cosine_ridge(d, [0.25, 0.75], k=3),
    "block_ratio": lambda d: barron.block_ratio(d, block=2),
    "finite_measure": finite_measure,
}
ARCHITECTURES = {
    "two_layer": lambda: TwoLayer(5, 14),
    "one_hidden_layer": lambda: FullyConnected(5, [12]),
    "resnet": lambda: ResNet(5, 6, 3, 4),
    "roomy_resnet": lambda: ResNet(5, 9, 5, 5),
    "densenet": lambda: DenseNet(5, 6, 1, 2, 3),
    "wide_densenet": lambda: DenseNet(5, 8, 3, 2, 4),
    "permuted": lambda: ShortcutNetwork(
        5, [6, 6, 8, 8], [5, 4, 3], shortcuts=[[5, 0, 3, 1, 4, 2], [7, 1, 0, 3, 5, 6], None]
    ),
}


def outputs(network, X):
    with torch.no_grad():
        return network(torch.from_numpy(X))[:, 0].numpy()


def enumerated_norm(network, base):
    return sum(float(path.mass) for path in network.to_graph().paths(base=base))


def cube(rows, d):
    return np.random.default_rng(0).random((rows, d))


def test_closed_forms_and_exact_norms():
    x = np.array([[0.2, 0.6, 0.8, 0.4], [0.9, 0.5, 0, 0], [0, 0, 0, 0]])
    expected = {
        "squared_ridge": (3, [0.16, 0.49, 0]),
        "squared_coordinates": (3, [0.196, 0.405, 0]),
        "cosine_ridge": (13.5 * np.pi, [0.5, (1 - np.cos(1.8 * np.pi)) / 2, 0]),
        "block_ratio": (1.5, [0.16 / 1.2, 0.7, 0]),
    }
    for name, (norm, values) in expected.items():
        target = TARGETS[name](4)
        assert target.exact and target.norm == pytest.approx(norm)
        assert target(x) == pytest.approx(values)


@pytest.mark.parametrize("name", list(TARGETS)[:4])
def test_no_representation_can_have_a_smaller_norm(name):
    """Along a line any representation pays at least the integral of |f''(r)| (1 + r)."""
    target, r = TARGETS[name](4), np.linspace(0, 1, 20_001)
    line = np.column_stack([r, r, *[np.ones_like(r) if name == "block_ratio" else r] * 2])
    bends = np.abs(np.diff(target(line), 2)) / r[1]
    assert bends @ (1 + r[1:-1]) == pytest.approx(target.norm, rel=1e-3)


@pytest.mark.parametrize("make", TARGETS.values(), ids=TARGETS)
def test_a_sample_converges_to_its_target_at_the_targets_norm(make):
    target, X, relus = make(5), cube(100, 5), 100_000
    risk = np.mean((outputs(target.sample(relus), X) - target(X)) ** 2) / 2
    assert risk <= bounds.approximation(target.norm, relus=relus) / 3
    assert enumerated_norm(target.sample(9), 3) == pytest.approx(3 * target.norm)


def test_a_finite_measure_is_its_weighted_sum():
    target = BarronFunction.from_measure(
        [2, -4], [[1, -1], [0.5, 0]], [0, 1], probabilities=[0.75, 0.25]
    )
    assert target([[1, 0], [0, 1]]) == pytest.approx([1.5 - 1.5, -1])
    assert (target.norm, target.exact) == (pytest.approx(4.5), False)
    assert not outputs(BarronFunction.from_measure([1], [[0, 0]]).sample(3), cube(4, 2)).any()


def test_a_sampler_gives_the_expectation_under_its_measure():
    def sampler(rng, draws):
        return np.full(draws, 2.0), np.ones((draws, 1)), -rng.random(draws)

    target, X = BarronFunction.from_sampler(sampler), cube(50, 1)
    assert target(X) == pytest.approx(X[:, 0] ** 2, abs=0.02)
    assert target.norm == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize("make", ARCHITECTURES.values(), ids=ARCHITECTURES)
@pytest.mark.parametrize("trained", [False, True])
def test_the_construction_keeps_the_function_and_the_norm(make, trained):
    torch.manual_seed(0)
    source = TwoLayer(5, 12).double() if trained else TARGETS["block_ratio"](5).sample(12)
    template, X = make(), 4 * cube(200, 5) - 2
    before = [parameter.clone() for parameter in template.parameters()]
    network = barron.construct(source, template)
    assert type(network) is type(template)
    assert np.abs(outputs(network, X) - outputs(source, X)).max() < 1e-10
    assert all(map(torch.equal, before, template.parameters()))
    for base in (1, 3):
        mass = network.to_graph().as_module().path_norm(base).item()
        assert mass == pytest.approx(enumerated_norm(source, base), rel=1e-10)


@pytest.mark.parametrize("d", [10, 100, 1000])
def test_the_error_falls_like_one_over_the_relus_at_any_d(d):
    target, X, widths = barron.squared_ridge(d), cube(48, d), [8, 32, 128]
    risks = [
        np.mean([(outputs(target.sample(N, seed), X) - target(X)) ** 2 for seed in range(200)]) / 2
        for N in widths
    ]
    assert np.polyfit(np.log(widths), np.log(risks), 1)[0] == pytest.approx(-1, abs=0.15)
    assert all(np.less(risks, [bounds.approximation(3, relus=N) / 3 for N in widths]))


def test_sampling_is_seeded_and_leaves_torchs_random_state_alone():
    target, state = barron.cosine_ridge(3), torch.get_rng_state()
    first, again, other = (target.sample(8, seed).W.bias for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (lambda: FullyConnected(5, [20, 20]), "Assumption 2"),
        (lambda: ResNet(5, 7, 4, 4, outputs=2), "2 outputs"),
        (lambda: ResNet(5, 7, 4, 4).to_graph(), "cannot take a Graph"),
        (lambda: ResNet(5, 5, 4, 4), "at least 6"),
        (lambda: ResNet(4, 6, 4, 4), "d = 5"),
        (lambda: ResNet(5, 6, 2, 2), "12 ReLUs"),
        (lambda: ResNet(5, 6, 4, 4, bias=False), "bias=True"),
    ],
)
def test_an_architecture_that_cannot_hold_the_source_is_refused(template, message):
    with pytest.raises(DagnormError, match=message):
        barron.construct(barron.squared_ridge(5).sample(12), template())


@pytest.mark.parametrize(
    "call",
    [
        lambda: barron.squared_ridge(3, [0.5, 0.6]),
        lambda: barron.squared_ridge(1, [0.5, 0.5]),
        lambda: barron.squared_ridge(2)([[0.5, -0.5]]),
        lambda: barron.squared_ridge(2)([0.5, 0.5]),
        lambda: barron.cosine_ridge(2, k=1.5),
        lambda: barron.block_ratio(3, block=2),
        lambda: BarronFunction.from_measure([1, 2], [[1.0]]),
        lambda: BarronFunction.from_measure([np.nan], [[1.0]]),
        lambda: BarronFunction.from_measure([1], [[1.0]], probabilities=[0.5, 0.5]),
        lambda: BarronFunction.from_sampler(lambda rng, draws: rng.random(draws)),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(DagnormError):
        call()
