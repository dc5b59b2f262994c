"""Verdicts, against exact integer programs, closed forms and the model's own outputs."""

import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from box_cases import exact_minimum, mlp
from network_cases import Forward, lifted, linear
from torch import nn

import dagnorm as dn
from dagnorm.verification import clock, dag_splitting, frontier, search
from dagnorm.verification.attack import Attack
from dagnorm.verification.compiled import reduction

pytestmark = pytest.mark.filterwarnings("ignore:The model ends in a softmax")
MARGIN = 1e-4  # above the integer program's own tolerance


@pytest.fixture
def no_attack(monkeypatch):
    """Leave the counterexamples to branch and bound, where a wrong bound would lose them."""
    monkeypatch.setattr(Attack, "run", lambda *_: None)


def assert_counterexample(model, found, low, high, A, b):
    assert found.verdict == "violated", found.headline
    x = found.counterexample
    assert ((low <= x) & (x <= high)).all()
    outputs = model(torch.from_numpy(x)[None])[0].detach().numpy()
    assert outputs == pytest.approx(found.outputs, abs=1e-12) and (A @ outputs <= b).all()


def assert_decides_either_side(subject, model, low, high, A, least):
    safe, unsafe = np.full(len(A), least - MARGIN), np.full(len(A), least + MARGIN)
    assert dn.verify(subject, dn.Property(low, high, [(A, safe)])).verdict == "holds"
    found = dn.verify(subject, dn.Property(low, high, [(A, unsafe)]))
    assert_counterexample(model, found, low, high, A, unsafe)


def random_case(widths, rows, seed):
    rng = np.random.default_rng(seed)
    model, low = mlp(*widths, seed=seed), rng.uniform(-2, 0, widths[0])
    high = low + rng.uniform(1, 3, widths[0])
    high[0] = low[0] if seed % 2 else high[0]
    A = rng.normal(size=(rows, widths[-1]))
    return model, low, high, A, exact_minimum(model, low, high, A, np.zeros(rows))


@pytest.mark.usefixtures("no_attack")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "widths", [(2, 6, 5, 4, 3), (5, 8, 6, 3), (11, 1, 5, 3), (16, 8, 3), (14, 4, 4, 3, 3)], ids=str
)
def test_thresholds_either_side_of_the_true_extreme(widths, rows, seed):
    model, *case = random_case(widths, rows, seed)
    assert_decides_either_side(dn.capture(model, widths[:1]), model, *case)


@pytest.mark.usefixtures("no_attack")
@pytest.mark.parametrize("seed", range(3))
def test_the_general_sweep_gives_the_same_verdicts(seed, monkeypatch):
    monkeypatch.setattr(search, "has_only_relus", lambda _: False)
    model, *case = random_case((2, 6, 5, 3), 1 + seed, seed)
    assert_decides_either_side(model, model, *case)


@pytest.mark.usefixtures("no_attack")
def test_a_dag_that_is_too_large_is_compiled_on_smaller_boxes(monkeypatch):
    monkeypatch.setattr(reduction, "_MOST_WEIGHTS", 40)
    model, *case = random_case((3, 8, 6, 2), 2, 0)
    assert_decides_either_side(model, model, *case)


@pytest.mark.usefixtures("no_attack")
@pytest.mark.parametrize("inputs", [3, 14])
def test_a_densenet_and_its_graph_agree_with_the_same_function_as_a_chain(inputs):
    """Inputs above 0 pass through a ReLU unchanged, so a chain can carry them along."""
    torch.manual_seed(0)
    first, second, last = (nn.Linear(inputs + 4 * k, 4).double() for k in range(3))

    def forward(m, x):
        for block in m.first, m.second:
            x = torch.cat([x, block(x).relu()], 1)
        return m.last(x)

    chain = nn.Sequential()
    for block in first, second:
        layer = nn.Linear(size := block.in_features, size + 4).double()
        layer.weight.data = torch.cat([torch.eye(size), block.weight.data])
        layer.bias.data = torch.cat([torch.zeros(size), block.bias.data])
        chain.extend([layer, nn.ReLU()])
    low, high, A = np.zeros(inputs), np.full(inputs, 2.0), np.array([[1.0, -1, 0, 0], [0, 0, 1, 0]])
    least = exact_minimum(chain.append(last), low, high, A, np.zeros(2))
    dense = Forward(forward, first=first, second=second, last=last)
    for subject in dense, dn.capture(dense, (inputs,)).expand():
        assert_decides_either_side(subject, dense, low, high, A, least)


@pytest.mark.usefixtures("no_attack")
@pytest.mark.parametrize("widths", [(4, 10, 8, 2), (16, 12, 2)], ids=str)
def test_threads_and_a_full_memory_change_no_verdict(widths, monkeypatch):
    monkeypatch.setattr(frontier, "_MOST_BYTES", 0)
    monkeypatch.setattr(dag_splitting, "_load_kernel", lambda: 3)
    model, low, high, A, least = random_case(widths, 1, 0)
    safe, unsafe = [(A, [least - MARGIN * k]) for k in range(1, 6)], (A, [least + MARGIN])
    assert dn.verify(model, dn.Property(low, high, safe)).verdict == "holds"
    found = dn.verify(model, dn.Property(low, high, [*safe, unsafe]))
    assert_counterexample(model, found, low, high, *unsafe)


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.LeakyReLU(), nn.MaxPool1d(1)], ids=str)
def test_other_ops_are_decided_beside_a_fine_grid(activation):
    model, low, high = mlp(2, 6, 6, 1).insert(1, activation), -np.ones(2), np.ones(2)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 500, dtype=torch.float64)] * 2)
    least = model(grid).min().item()
    assert dn.verify(model, dn.Property(low, high, [([[1]], [least - 0.005])])).verdict == "holds"
    found = dn.verify(model, dn.Property(low, high, [([[1]], [least + 1e-5])]))
    assert_counterexample(model, found, low, high, np.eye(1), least + 1e-5)


def test_a_comparison_of_probabilities_is_decided_on_the_logits():
    model, low, high, *_ = random_case((20, 8, 2), 1, 0)
    A = np.array([[1.0, -1.0]])
    model[-1].bias.data[0] += MARGIN - exact_minimum(model, low, high, A, [0])
    claim, probabilities = dn.Property(low, high, [(A, [0])]), nn.Sequential(model, nn.Softmax(1))
    assert dn.verify(probabilities, claim).verdict == "holds"
    model[-1].bias.data[0] -= 2 * MARGIN
    assert_counterexample(probabilities, dn.verify(probabilities, claim), low, high, A, 0)


def test_every_box_of_a_list_must_hold():
    model = linear([1.0])
    claims = [dn.Property([k], [k + 0.5], [([[-1]], [-6.25])]) for k in range(7)]
    assert dn.verify(model, claims[:6]).verdict == "holds"
    assert 6.25 <= dn.verify(model, claims).counterexample[0] <= 6.5


def test_a_counterexample_has_the_models_own_type_and_shape():
    model = Forward(lambda m, a, b: m.f(a.flatten(1)) + b, f=linear([1.0, 1, 1, 1]).float())
    claim = dn.Property(0, (0.1, 1), [([[-1]], [-1.39])])
    found = dn.verify(dn.capture(model, ((2, 2), (1,))), claim)
    a, b = found.counterexample
    assert (a.shape, b.shape, a.dtype, found.outputs.dtype) == ((2, 2), (1,), "float32", "float32")
    assert a.astype(float).max() <= 0.1  # the nearest float32 is above 0.1
    assert model(torch.tensor(a)[None], torch.tensor(b)[None]).item() == found.outputs[0] >= 1.39


def absorbing():
    """The identity in exact arithmetic, and 0 on [0, 1] in float32."""
    layers = linear([1.0], bias=[2.0**26]), nn.ReLU(), linear([1.0], bias=[-(2.0**26)])
    return nn.Sequential(*layers).float()


def test_what_only_exact_arithmetic_violates_is_unknown():
    found = dn.verify(absorbing(), dn.Property([0], [1], [([[-1]], [-0.5])]))
    assert (found.verdict, found.counterexample) == ("unknown", None)
    assert "not as the model rounds" in found.headline and not found.timed_out


def test_a_proof_says_whether_it_covers_rounding():
    claim = dn.Property([0.75], [1], [([[1]], [0.5])])
    exact = dn.verify(absorbing(), claim)
    assert exact.verdict == "holds" and "exact arithmetic" in str(exact)
    assert dn.verify(absorbing(), claim, rounding=True).verdict != "holds"
    covered = dn.verify(linear([1.0]).float(), claim, rounding=True)
    assert covered.verdict == "holds" and "exact arithmetic" not in covered.headline


def test_a_box_without_a_number_of_the_models_type_has_no_counterexample():
    found = dn.verify(linear([1.0]).float(), dn.Property([0.1], [0.1], [([[1]], [1])]))
    assert found.verdict == "unknown" and "no float32 number" in found.headline


def test_a_bound_of_exactly_zero_is_no_proof():
    model = nn.Sequential(linear([-1.0]), nn.ReLU()).float()
    assert dn.verify(model, dn.Property([0.1], [0.1], [([[1]], [0])])).verdict == "unknown"


def test_an_output_that_only_touches_the_unsafe_set_violates():
    model = nn.Sequential(linear([1.0]), nn.ReLU())
    assert dn.verify(model, dn.Property([-1], [1], [([[1]], [0])])).verdict == "violated"


def test_an_overflow_proves_nothing():
    model = nn.Sequential(linear([1e3]), lifted(lambda x: x - x)).half()
    claim = dn.Property([0], [100], [([[-1]], [-1])])
    assert dn.verify(model, claim, seconds=0.2, rounding=True).verdict == "unknown"


def hard_claim():
    """It is true, and far beyond any search."""
    return mlp(40, 80, 80, 80, 1), dn.Property(np.full(40, -1), 1, [([[1]], [-0.6])])


def test_the_search_stops_when_its_time_is_up(monkeypatch):
    ticks = itertools.count(0, 0.001)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    found = dn.verify(*hard_claim(), seconds=1)
    assert (found.verdict, found.timed_out) == ("unknown", True) and 1 <= found.seconds < 1.2


def test_ctrl_c_leaves_no_thread_running(monkeypatch):
    calls, explore, before = itertools.count(), dag_splitting.explore, threading.active_count()

    def interrupted(*arguments):
        if next(calls) > 10 and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        return explore(*arguments)

    monkeypatch.setattr(dag_splitting, "explore", interrupted)
    with pytest.raises(KeyboardInterrupt):
        dn.verify(*hard_claim(), seconds=60)
    assert threading.active_count() == before


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        (dn.Property(0, 1, []), "one or more pairs"),
        (dn.Property(0, 1, ([[1, 0, 0]], [0])), "one or more pairs"),
        (dn.Property(0, 1, [([[1, 0]], [0])]), "each of the 3 outputs"),
        (dn.Property(0, 1, [([[1, 0, 0]], [0, 1])]), "one entry for each row"),
        (dn.Property(0, 1, [([[1, 0, 0]], [np.nan])]), "must be finite"),
        (dn.Property(1, 0, [([[1, 0, 0]], [0])]), "box is empty"),
        (dn.Property(0, np.inf, [([[1, 0, 0]], [0])]), "must be bounded"),
        ((0, 1), "dagnorm.Property"),
        ("missing.vnnlib", "no VNN-LIB file"),
    ],
)
def test_a_bad_property_is_explained(claim, message):
    with pytest.raises(dn.DagnormError, match=message):
        dn.verify(dn.capture(mlp(2, 3), (2,)), claim)
