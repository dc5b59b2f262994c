import math
from fractions import Fraction

import numpy as np
import pytest
from graph_cases import Case, chain

from dagnorm import DagnormError, Magnitude, weighted_path_norm
from dagnorm.graph import Graph
from dagnorm.graph.paths import heaviest_paths
from dagnorm.graph.symbol import edge_masses, gains, masses

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
seeds = pytest.mark.parametrize("seed", range(24))


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-12)


@seeds
@pytest.mark.parametrize(("base", "q"), [(3, 1), (1, 2), (1.5, 0.37)])
def test_sweeps_equal_the_sums_over_enumerated_paths(seed, base, q):
    case = Case(seed)
    graph = case.graph()
    sizes = np.linspace(0.5, 2, len(case.inputs))
    start = {**dict(zip(case.inputs, sizes, strict=True)), case.constant: 1.0}

    def total(paths):
        return sum((start[first] * case.mass(route, base)) ** q for first, route in paths)

    paths = case.paths()
    close(
        masses(graph.arrays, base=base, q=q, inputs=sizes),
        [total(case.routes(o)) for o in case.outputs],
    )
    close(
        masses(graph.arrays, base=base, q=q, inputs=sizes, constant=0, at=slice(None)),
        [total(p for p in case.routes(n) if p[0] != case.constant) for n in graph.nodes],
    )
    close(
        gains(graph.arrays, base=base, q=q) * sizes**q,
        [total(p for p in paths if p[0] == node) for node in case.inputs],
    )
    close(
        edge_masses(graph.arrays, base=base, q=q, inputs=sizes),
        [total(p for p in paths if edge in p[1]) for edge in range(len(case.edges))],
    )


@seeds
def test_the_sweep_equals_the_inverse_of_equation_17(seed):
    case = Case(seed, nodes=30, edges=90)
    graph = case.graph()
    ones = np.zeros(len(graph.nodes))
    ones[graph.positions([*case.inputs, *filter(None, [case.constant])])] = 1
    inverse = np.linalg.inv(np.eye(len(ones)) - graph.symbol(3, absolute=True).toarray())
    expected = (inverse @ ones)[graph.positions(case.outputs)]
    np.testing.assert_allclose(
        np.asarray(masses(graph.arrays, base=3)), expected, rtol=1e-9, atol=1e-9
    )


@seeds
def test_pruned_mass_counts_each_lost_path_once(seed):
    case = Case(seed)
    graph = case.graph()
    cut = graph.trainable & (np.arange(len(case.edges)) % 2 == 0)
    pruned = graph.arrays.with_weights(np.where(cut, 0, graph.weight)[graph.trainable])
    lost = edge_masses(graph.arrays, base=1, pruned=pruned)[cut].sum()
    close(float(lost), sum(case.mass(r, 1) for _, r in case.paths() if cut[list(r)].any()))


def test_pruned_mass_has_no_cancellation():
    edges = [("x", "y", 1e30, "param"), ("x", "y", 1e-30, "param")]
    graph = Graph.from_edges(edges, inputs=["x"], outputs=["y"])
    assert (
        edge_masses(graph.arrays, base=1, pruned=graph.arrays.with_weights([1e30, 0]))[1] == 1e-30
    )


def test_a_zero_weight_has_a_slope():
    close(chain([2.0, 0.0, -5.0]).as_module().thresholds(), [0, 10, 0])


def test_parallel_edges_never_cancel():
    edges = [("x", "y", 2, "param"), ("x", "y", -3, "fixed")]
    assert masses(Graph.from_edges(edges, inputs=["x"], outputs=["y"]).arrays, base=3).sum() == 5


@pytest.mark.parametrize("weight", [10.0, -0.1])
def test_a_chain_a_million_deep_has_the_right_logarithm(weight):
    graph = chain(np.full(10**6, weight))
    expected = 10**6 * math.log10(abs(weight))
    for q in (1, 2, 0.5):
        assert masses(graph.arrays, base=3, q=q)[0].log10 == pytest.approx(q * expected, abs=1e-8)
    assert gains(graph.arrays, base=3)[0].log10 == pytest.approx(expected, abs=1e-8)
    np.testing.assert_allclose(edge_masses(graph.arrays, base=3).log10, expected, atol=1e-8, rtol=0)


@seeds
@pytest.mark.parametrize("q", [1, 2, 3])
def test_weights_of_any_size_agree_with_exact_fractions(seed, q):
    case, rng = Case(seed), np.random.default_rng(seed)
    shifts = rng.choice([-1060, -600, -255, -130, 0, 0, 130, 255, 600, 1015], len(case.edges))
    case.edges = [
        (a, b, w if kind == "relu" else math.ldexp(w, int(shift)), kind)
        for (a, b, w, kind), shift in zip(case.edges, shifts, strict=True)
    ]
    factor = [Fraction(3 if kind == "relu" else abs(w)) for _, _, w, kind in case.edges]
    graph = case.graph()
    for node, mass in zip(
        graph.nodes, masses(graph.arrays, base=3, q=q, at=slice(None)), strict=True
    ):
        exact = sum(math.prod(factor[e] for e in route) ** q for _, route in case.routes(node))
        assert abs(Fraction(mass.mantissa) * Fraction(2) ** mass.exponent - exact) * 10**13 <= exact


@pytest.mark.parametrize("shift", [-600, 600])
@pytest.mark.parametrize("q", [1, 2, 0.3, 7.5])
def test_rescaling_a_channel_changes_nothing(shift, q):
    def norm(scale):
        edges = [("x", "a", 2 * scale, "param"), ("a", "b", 1, "relu"), ("x", "y", 0.7, "fixed")]
        edges.append(("b", "y", -0.3 / scale, "param"))
        return float(
            masses(Graph.from_edges(edges, inputs=["x"], outputs=["y"]).arrays, base=3, q=q)[0]
        )

    assert norm(2.0**shift) == pytest.approx(1.8**q + 0.7**q, rel=1e-12)


def test_input_masses_and_the_base_may_leave_the_float_range():
    mass = masses(chain([1.0, 1.0], [2, 2]).arrays, base=1e200, q=4, inputs=[1e-300])[0]
    assert mass.log10 == pytest.approx(400, abs=1e-9)


@pytest.mark.parametrize(
    "options",
    [{"q": 0}, {"q": 1e-300}, {"q": math.inf}, {"base": -1}, {"base": math.nan},
     {"x_range": (1, 0)}, {"x_range": (0, [1, 2])}],
)  # fmt: skip
def test_senseless_options_are_refused(options):
    with pytest.raises(DagnormError):
        weighted_path_norm(chain([1.0]), **options)


@seeds
def test_listed_paths_are_the_enumerated_ones(seed):
    case = Case(seed)
    graph = case.graph()
    paths = graph.paths(base=2)
    assert sorted((p.nodes[0], p.edges) for p in paths) == sorted(case.paths())
    for path in paths:
        assert path.nodes[1:] == tuple(case.edges[e][1] for e in path.edges)
        assert float(path.mass) == pytest.approx(case.mass(path.edges, 2))
    assert graph.depth == max((p.relus for p in paths), default=0)


@seeds
@pytest.mark.parametrize("k", [1, 7, 10_000])
def test_the_heaviest_paths_head_the_sorted_list(seed, k):
    case = Case(seed)
    sizes = dict(zip(case.inputs, [0.5, 0.0, 4.0], strict=False))
    weighed = {path: sizes.get(path[0], 1) * case.mass(path[1], 3) for path in case.paths()}
    expected = sorted((weighed[path] for path in case.paths() if weighed[path]), reverse=True)[:k]
    found = heaviest_paths(case.graph().arrays, k, base=3, inputs=list(sizes.values()))
    close([float(path.mass) for path in found], expected)
    close([weighed[path.nodes[0], path.edges] for path in found], expected)


def test_the_heaviest_of_too_many_paths_to_list():
    steps = np.repeat(np.arange(3000), 2)
    weights = np.tile([4.0, 1.0], 3000)
    weights[101] = 2
    graph = Graph.from_arrays(steps, steps + 1, weights, 0 * steps, inputs=[0], outputs=[3000])
    found = heaviest_paths(graph.arrays, 3, base=3)
    assert [path.mass for path in found] == [Magnitude(1, e) for e in (6000, 5999, 5998)]
    assert 101 in found[1].edges
    with pytest.raises(DagnormError, match="e\\+903 paths"):
        graph.paths()
