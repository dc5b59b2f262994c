"""Definitions 4 to 9 and Proposition 1, against recursion over the edges and dense matrices."""

import numpy as np
import pytest
import torch
from graph_cases import Case, chain

import dagnorm as dn

SEEDS = range(12)


def dense(case, graph, entry):
    matrix = np.zeros((len(graph.nodes),) * 2)
    for tail, head, weight, kind in case.edges:
        matrix[graph.nodes.index(head), graph.nodes.index(tail)] += entry(weight, kind)
    return matrix


@pytest.mark.parametrize("seed", SEEDS)
def test_a_batch_is_evaluated_as_the_definition_says(seed):
    case = Case(seed)
    X = np.random.default_rng(seed).normal(size=(70, len(case.inputs)))  # more than one tile
    np.testing.assert_allclose(case.graph()(X), [case.evaluate(x) for x in X], atol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_adjacency_matrix_its_symbol_and_the_edge_counts(seed):
    case = Case(seed)
    graph = case.graph()
    for name in "param", "fixed", "relu":
        wanted = dense(case, graph, lambda w, kind, name=name: w * (kind == name))
        np.testing.assert_allclose(getattr(graph.adjacency(), name).toarray(), wanted)
        assert getattr(graph.counts, name) == sum(edge[3] == name for edge in case.edges)
    signed = dense(case, graph, lambda w, kind: 5 if kind == "relu" else w)
    absolute = dense(case, graph, lambda w, kind: 5 if kind == "relu" else abs(w))
    np.testing.assert_allclose(graph.symbol(5).toarray(), signed)
    np.testing.assert_allclose(graph.symbol(5, absolute=True).toarray(), absolute)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_iterates_reach_the_fixed_point_within_the_difference_bound(seed):
    case = Case(seed)
    graph, x = case.graph(), case.X[0]
    z = list(graph.iterates(x))
    np.testing.assert_allclose(z[-1], graph.fixed_point(x), atol=1e-12)
    np.testing.assert_allclose(z[-1], z[0] + graph.adjacency() @ z[-1], atol=1e-12)
    np.testing.assert_allclose(z[-1][graph.positions(case.outputs)], case.evaluate(x), atol=1e-12)
    for s in range(len(z) - 1):
        assert np.abs(z[s + 1] - z[s]).max() <= graph.difference_bound(x, s) + 1e-12
    assert graph.difference_bound(x, len(z)) == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_the_nilpotency_index_is_the_first_power_to_vanish(seed):
    case = Case(seed)
    graph = case.graph()
    pattern, index = dense(case, graph, lambda w, kind: 1), graph.nilpotency_index
    assert np.linalg.matrix_power(pattern, index - 1).any()
    assert not np.linalg.matrix_power(pattern, index).any()


def test_a_chain_a_million_deep_evaluates():
    graph = chain(np.ones(10**6), np.arange(10**6) % 2 * 2)
    assert graph([[2.0], [-2.0]]).tolist() == [[2.0], [0.0]]
    assert (graph.depth, graph.nilpotency_index) == (500_000, 10**6 + 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_networkx_holds_the_whole_graph(seed):
    networkx = pytest.importorskip("networkx")
    case = Case(seed)
    digraph = case.graph().to_networkx()
    assert networkx.dag_longest_path_length(digraph, weight=None) + 1 == (
        case.graph().nilpotency_index
    )
    np.testing.assert_allclose(dn.Graph.from_networkx(digraph)(case.X), case.graph()(case.X))


@pytest.mark.parametrize("seed", range(6))
def test_the_modules_gradients_match_finite_differences(seed):
    case = Case(seed)
    case.edges = [(tail, head, weight or 0.5, kind) for tail, head, weight, kind in case.edges]
    module = case.graph().as_module()
    X = torch.tensor(case.X, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, _: module(x), (X, module.weight))
    assert torch.autograd.gradcheck(lambda _: module.path_norm(3), (module.weight,))


def test_a_second_derivative_is_an_error_and_not_zero():
    module = Case(0).graph().as_module()
    for value in module.path_norm(), module(torch.tensor(Case(0).X)).sum():
        loss = value + module.weight.square().sum()
        (slope,) = torch.autograd.grad(loss, module.weight, create_graph=True)
        with pytest.raises(dn.DagnormError, match="second derivative"):
            slope.sum().backward()


def test_a_module_trains_its_trainable_edges_and_leaves_the_graph_alone():
    edges = [("x", "h", 0.5, "param"), ("h", "r", None, "relu"), ("r", "y", 2.0, "fixed")]
    graph = dn.Graph.from_edges(edges, inputs=["x"], outputs=["y"])
    module, x = graph.as_module(), torch.linspace(-1, 1, 9)[:, None]
    optimiser = torch.optim.SGD(module.parameters(), lr=0.3)
    for _ in range(60):
        optimiser.zero_grad()
        (module(x) - 6 * x.relu()).square().mean().backward()
        optimiser.step()
    np.testing.assert_allclose(module.to_graph().weight, [3, 1, 2], rtol=1e-5)
    assert graph.weight.tolist() == [0.5, 1, 2]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ([("y", "a", 1, "param"), ("a", "h", 1, "param")], "cycle: 'h' -> 'y' -> 'a' -> 'h'"),
        ([("h", "h", 1, "param")], "cycle: 'h' -> 'h'"),
        ([("h", "y", 2, "relu")], "Edge 2 .* ReLU edge of weight 2"),
        ([("h", "y", float("nan"), "fixed")], "NaN or infinite weight"),
        ([("h", "y", 1, "parm")], "Did you mean 'param'"),
        ([("h", "x", 1, "param")], "leads into an input"),
        ([("h", "y", 1)], r"\(source, target, weight, kind\)"),
    ],
)
def test_a_bad_edge_is_named(extra, cause):
    edges = [("x", "h", 1, "param"), ("h", "y", 1, "relu"), *extra]
    with pytest.raises(dn.DagnormError, match=cause):
        dn.Graph.from_edges(edges, inputs=["x"], outputs=["y"])


def test_scattered_node_numbers_take_no_memory():
    graph = dn.Graph.from_arrays([10**15], [7], [-2.0], [0], inputs=[10**15], outputs=[7])
    assert graph([[3.0]]).tolist() == [[-6.0]]
