import numpy as np
import pytest
import torch
from torch.nn.utils import prune

from dagnorm import DagnormError, capture
from dagnorm.architectures import (
    DenseNet,
    FullyConnected,
    ResNet,
    ShortcutNetwork,
    TwoLayer,
    check_assumption_1,
    check_assumption_2,
)
from dagnorm.graph import Graph

BUILDERS = {
    "two_layer": lambda bias: TwoLayer(3, 4, bias=bias),
    "fully_connected": lambda bias: FullyConnected(3, [4, 2, 5], bias=bias),
    "resnet": lambda bias: ResNet(3, 5, 2, 3, bias=bias),
    "densenet": lambda bias: DenseNet(3, 5, 2, 3, 3, bias=bias),
    "shortcut": lambda bias: ShortcutNetwork(
        3, [5, 7, 7], [2, 3], shortcuts=[[6, 0, 3, 1, 2], [1, 0, 2, 3, 4, 6, 5]], bias=bias
    ),
}
every = pytest.mark.parametrize("name", BUILDERS)
biases = pytest.mark.parametrize("bias", [False, True])
X = np.random.default_rng(0).normal(size=(9, 3))


def build(name, bias=False):
    torch.manual_seed(0)
    return BUILDERS[name](bias).double()


def matrix(layer):
    return layer.weight.detach().numpy()


def output(model):
    return model(torch.from_numpy(X)).detach().numpy()


def relu(z):
    return np.maximum(z, 0)


def edge_tuples(graph):
    arrays = graph.source, graph.target, graph.weight, graph.kind
    return list(zip(*(array.tolist() for array in arrays), strict=True))


def rebuilt(graph, edges):
    """The same roles on other edges, which are shuffled so that the node order changes."""
    edges = [edges[i] for i in np.random.default_rng(0).permutation(len(edges))]
    return Graph.from_edges(
        edges, inputs=graph.inputs, outputs=graph.outputs, constant=graph.constant
    )


def test_without_biases_each_is_the_papers_equation():
    net = build("two_layer")
    np.testing.assert_allclose(output(net).T, matrix(net.a) @ relu(matrix(net.W) @ X.T))
    net, h = build("fully_connected"), X.T
    for W in net.W:
        h = relu(matrix(W) @ h)
    np.testing.assert_allclose(output(net).T, matrix(net.u) @ h)
    for name, join in [("resnet", np.add), ("densenet", lambda *parts: np.vstack(parts))]:
        net = build(name)
        h = matrix(net.V) @ X.T
        for W, U in zip(net.W, net.U, strict=True):
            h = join(h, matrix(U) @ relu(matrix(W) @ h))
        np.testing.assert_allclose(output(net).T, matrix(net.u) @ h)


@every
@biases
def test_the_graph_has_the_same_function_and_parameters(name, bias):
    net = build(name, bias)
    graph = net.to_graph()
    np.testing.assert_allclose(graph(X), output(net), atol=1e-14)
    assert graph.counts.param == sum(p.numel() for p in net.parameters())
    assert graph.counts.relu == sum(net.widths)
    assert graph.depth == len(net.widths)
    assert graph.constant == (3 if bias else None)
    assert net.dimension == 3 + bias
    assert (graph.source < graph.target).all()


@pytest.mark.parametrize("name", ["resnet", "densenet"])
def test_the_symbol_is_the_block_matrix_of_examples_3_and_4(name):
    net, xi = build(name), 2.5
    blocks = [(matrix(net.V), 0 * matrix(net.V))]
    for W, U in zip(net.W, net.U, strict=True):
        m, before = matrix(W).shape
        after = before if name == "resnet" else before + 2
        padded = np.vstack([np.zeros((after - len(matrix(U)), m)), matrix(U)])
        B = np.block(
            [
                [matrix(W), np.zeros((m, m)), np.zeros((m, m))],
                [np.zeros((m, before)), xi * np.eye(m), np.zeros((m, m))],
                [np.eye(after, before), np.zeros((after, m)), padded],
            ]
        )
        fixed = np.zeros_like(B)
        fixed[2 * m :, :before] = np.eye(after, before)
        blocks.append((B, fixed))
    blocks.append((matrix(net.u), 0 * matrix(net.u)))

    graph = net.to_graph()
    expected = np.zeros((2, len(graph.nodes), len(graph.nodes)))
    row, column = 3, 0
    for block in blocks:
        height, width = block[0].shape
        expected[:, row : row + height, column : column + width] = block
        row, column = row + height, column + width
    np.testing.assert_array_equal(graph.symbol(xi).toarray(), expected[0])
    np.testing.assert_array_equal(graph.adjacency().fixed.toarray(), expected[1])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_two_layer_network_can_be_scripted(jit):
    net = build("two_layer")
    np.testing.assert_allclose(output(jit.script(net)), output(net))


@pytest.mark.filterwarnings("error")
def test_a_dead_network_has_a_graph_and_gives_no_notice():
    net = build("resnet")
    torch.nn.init.zeros_(net.V.weight)
    assert not net.to_graph()(X).any()


def test_a_densenet_has_the_papers_shapes():
    net = DenseNet(3, 5, 2, 4, 3)
    assert [matrix(W).shape for W in net.W] == [(4, 5), (8, 7), (12, 9)]
    assert [matrix(U).shape for U in net.U] == [(2, 4), (2, 8), (2, 12)]
    assert matrix(net.u).shape == (1, 11)


def test_a_shortcut_copies_each_entry_to_its_position():
    copied = build("shortcut").S[0](torch.arange(1.0, 6))
    assert copied.tolist() == [2, 4, 5, 3, 0, 0, 1]


def test_the_graph_sees_a_step_taken_under_a_pruning_mask():
    net = build("two_layer")
    prune.l1_unstructured(net.W, "weight", 0.5)
    with torch.no_grad():
        net.W.weight_orig *= 2
    np.testing.assert_allclose(net.to_graph()(X), output(net))


@pytest.mark.parametrize(
    "make",
    [
        lambda: TwoLayer(0, 3),
        lambda: TwoLayer(3, 2.5),
        lambda: FullyConnected(3, 8),
        lambda: FullyConnected(3, []),
        lambda: ResNet(3, 5, 2, 0),
        lambda: ShortcutNetwork(3, [5, 4], [2]),
        lambda: ShortcutNetwork(3, [5, 5], [2, 2]),
        lambda: ShortcutNetwork(1, [2, 3], [2], shortcuts=[[1, 1]]),
        lambda: ShortcutNetwork(1, [2, 3], [2], shortcuts=[[0, 3]]),
        lambda: check_assumption_2(torch.nn.Linear(2, 1)),
    ],
)
def test_senseless_arguments_are_refused(make):
    with pytest.raises(DagnormError):
        make()


@every
@biases
def test_a_network_and_its_shuffled_graph_get_the_same_verdicts(name, bias):
    net = build(name, bias)
    graph = rebuilt(net.to_graph(), edge_tuples(net.to_graph()))
    assert check_assumption_1(net) and check_assumption_1(graph)
    assert check_assumption_2(net) == check_assumption_2(graph)
    for other in capture(net), capture(net).expand():
        assert check_assumption_2(other) == check_assumption_2(net)
    assert check_assumption_2(net).holds is (name != "fully_connected")


@biases
def test_a_state_needs_room_for_the_inputs_the_constant_and_the_sum(bias):
    small, enough = ResNet(3, 3 + bias, 2, 2, bias=bias), ResNet(3, 4 + bias, 2, 2, bias=bias)
    assert check_assumption_2(enough)
    for subject in (small, small.to_graph()):
        assert f"fewer than d + 1 = {4 + bias}" in check_assumption_2(subject).reason


def test_an_untrainable_input_edge_is_named():
    graph = Graph.from_edges([("x", "y", 1, "relu")], inputs=["x"], outputs=["y"])
    for check in (check_assumption_1(graph), check_assumption_2(graph)):
        assert check.holds is False
        assert "relu edge 'x' -> 'y'" in str(check)


@pytest.mark.parametrize("name", ["two_layer", "resnet", "densenet"])
@pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
def test_no_graph_that_lacks_or_adds_an_edge_is_vouched_for(name):
    graph = build(name).to_graph()
    edges = edge_tuples(graph)
    for i in range(0, len(edges), 3):
        tail, head, weight, _ = edges[i]
        for changed in ([], [edges[i]] * 2, [(tail, head, weight + 1, 1)]):
            assert not check_assumption_2(rebuilt(graph, edges[:i] + changed + edges[i + 1 :]))
    assert "cannot be told" in str(check_assumption_2(rebuilt(graph, edges[1:])))


@pytest.mark.parametrize(
    "make",
    [
        lambda: TwoLayer(3, 4, outputs=2),
        lambda: FullyConnected(3, [4, 2], outputs=2),
        lambda: ResNet(3, 5, 2, 2, outputs=2),
        lambda: DenseNet(3, 5, 2, 2, 2, outputs=2),
    ],
)
def test_several_outputs_reach_the_graph_and_leave_the_papers_setting(make):
    net = make().double()
    assert output(net).shape == (len(X), 2)
    np.testing.assert_allclose(net.to_graph()(X), output(net), atol=1e-14)
    for subject in (net, net.to_graph()):
        assert "2 outputs, not one" in str(check_assumption_2(subject))
