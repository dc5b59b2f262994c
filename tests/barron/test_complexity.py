from itertools import product

import numpy as np
import pytest

from dagnorm import DagnormError, barron, bounds
from dagnorm.architectures import FullyConnected, ResNet, TwoLayer
from dagnorm.graph import Graph

X = np.random.default_rng(0).uniform(-1, 1, (30, 2))


def random_graph(seed):
    """Two inputs, a constant, parallel edges, orphans, and nodes that sum several ReLUs."""
    rng, edges = np.random.default_rng(seed), []
    for head in range(3, 10):
        for tail in rng.integers(head, size=rng.integers(2 * (head == 9), 4)).tolist():
            kind = "param" if tail < 3 else ("param", "fixed", "relu")[rng.integers(3)]
            edges.append((tail, head, 1.0 if kind == "relu" else rng.normal(), kind))
    edges += [(start, 8, rng.normal(), "param") for start in range(3)]
    return Graph.from_edges(edges, inputs=[0, 1], outputs=[9], constant=2)


def norm(graph):
    return sum(float(path.mass) for path in graph.paths(base=3))


@pytest.mark.parametrize("seed", range(25))
def test_lemma_2_rebuilds_the_function_within_the_norm(seed):
    graph = random_graph(seed)
    parts = barron.decompose(graph)
    value = X @ parts.linear + parts.constant
    budget = np.abs(parts.linear).sum() + abs(parts.constant)
    for node, coefficient, mass in zip(parts.nodes, parts.coefficients, parts.norms, strict=True):
        inner = parts.subnetwork(node)
        assert float(mass) == pytest.approx(norm(inner))
        value += coefficient * np.maximum(inner(X)[:, 0], 0)
        budget += 3 * abs(coefficient) * norm(inner)
    assert value == pytest.approx(graph(X)[:, 0]) == parts(X)
    assert float(parts.budget) == pytest.approx(budget)
    assert budget <= norm(graph) * (1 + 1e-12)


def test_lemma_2_is_strict_where_paths_cancel_and_takes_one_of_several_outputs():
    edges = [("x", "y", 2, "param"), ("x", "y", -1.5, "param"), ("y", "z", 1, "relu")]
    graph = Graph.from_edges(edges, inputs=["x"], outputs=["y", "z"])
    assert barron.decompose(graph, "y").budget == 0.5
    assert barron.decompose(graph, "z").budget == 3 * 3.5
    with pytest.raises(DagnormError, match="2 outputs"):
        barron.decompose(graph)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("extra", [0, 1, 5])
def test_lemma_1_pads_and_scales(seed, extra):
    graph = random_graph(seed)
    padded, scaled = barron.pad(graph, len(graph.nodes) + extra), barron.scale(graph, extra / 2)
    assert len(set(padded.nodes)) == len(graph.nodes) + extra
    assert np.array_equal(padded(X), graph(X)) and norm(padded) == pytest.approx(norm(graph))
    assert scaled.counts == graph.counts
    assert scaled(X) == pytest.approx(extra / 2 * graph(X))
    assert norm(scaled) == pytest.approx(extra / 2 * norm(graph))


def test_lemma_1_refuses_what_it_does_not_cover():
    bare = Graph.from_edges([("x", "y", 1, "relu")], inputs=["x"], outputs=["y"])
    with pytest.raises(DagnormError, match="Assumption 1"):
        barron.scale(bare, 2)
    with pytest.raises(DagnormError, match="at least 0"):
        barron.scale(random_graph(0), -1)
    with pytest.raises(DagnormError, match="at least 2"):
        barron.pad(bare, 1)


def test_the_linear_class_matches_enumeration_and_a_closed_form():
    rows = X[:8]
    by_hand = np.mean([np.abs(signs @ rows).max() for signs in product([-1, 1], repeat=8)]) / 8
    exact = barron.linear_rademacher(rows, norm=3)
    assert (exact.value, exact.standard_error) == (pytest.approx(3 * by_hand), 0)
    walk = barron.linear_rademacher(np.ones((900, 1)))
    assert abs(walk.value - np.sqrt(2 / np.pi / 900)) < 4 * walk.standard_error < 0.002


def test_the_ascent_attains_a_supremum_that_is_known_and_never_passes_it():
    """On n equal rows a two-layer network of norm Q reaches Q |sum of signs| / (base n)."""
    line = np.ones((1, 1))
    found = barron.estimate_rademacher(TwoLayer(1, 6, bias=False), line, norm=6, draws=2, steps=80)
    assert 1.99 < found.value <= 2 + 1e-12


@pytest.mark.parametrize("base", [1, 3])
@pytest.mark.parametrize("make", [lambda: ResNet(6, 4, 3, 2), lambda: FullyConnected(6, [4] * 3)])
def test_the_estimate_lies_under_the_bounds(make, base):
    rows, sizes = np.random.default_rng(0).choice([-1.0, 1.0], (64, 6)), {"d": 7, "n": 64}
    found = barron.estimate_rademacher(make(), rows, base=base, draws=4, steps=60, restarts=1)
    if base == 1:
        assert 0.05 < found.value < bounds.depth_aware_rademacher(1, **sizes, depth=3)
    else:
        ours = bounds.base_aware_rademacher(1, **sizes)
        assert 0.02 < found.value < ours < bounds.rademacher(1, **sizes) / 2.9
