"""Ranges and radii are about the model as its user runs it: its shapes, its type, its runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from box_cases import mlp
from network_cases import Forward, linear
from torch import nn

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore:The model ends in a softmax")


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (mlp(3, 8, 2).append(nn.Softmax(1)), (1, 3)),
        (mlp(3, 8, 2), (1, 3)),
        (Forward(lambda m, x: m.f(x - x.amax(1, keepdim=True)), f=mlp(3, 2)), (1, 3)),
        (nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2)).double(), (1, 2, 3, 3)),
    ],
)
def test_ends_may_be_a_batch_of_one(model, shape):
    x = torch.rand(shape, dtype=torch.float64, generator=torch.manual_seed(0))
    found, outputs = dn.output_range(model, x, x), model(x).detach().numpy().ravel()
    assert found.low.ravel() == pytest.approx(outputs) == found.high.ravel()


def test_a_single_channel_is_no_batch_axis():
    model = nn.Sequential(nn.Conv1d(1, 3, 2), nn.Softmax(1)).double()
    x = torch.tensor([[0.5, -1.0, 2.0]], dtype=torch.float64)
    assert dn.output_range(model, x, x).high == pytest.approx(model(x[None])[0].detach().numpy())


def test_a_batch_axis_that_would_change_the_function_is_refused():
    model = mlp(3, 2).append(nn.Softmax(1))
    with pytest.raises(dn.DagnormError, match="a batch of 5"):
        dn.output_range(model, np.zeros((5, 3)), np.ones((5, 3)))
    with pytest.raises(dn.DagnormError, match="includes the batch axis"):
        dn.output_range(dn.capture(model, (1, 3)), 0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reached_value_is_the_models_own_at_a_point_in_the_box(dtype):
    model = mlp(4, 16, 3).to(dtype)
    found = dn.output_range(model, np.full(4, -0.3), np.full(4, 0.1))
    for points, reached in (found.argmin, found.seen_low), (found.argmax, found.seen_high):
        x = torch.tensor(points).to(dtype)
        assert ((x.double() >= -0.3) & (x.double() <= 0.1)).all()
        assert [model(x[[k]])[0, k].item() for k in range(3)] == reached.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_reached_values_are_those_of_the_model_at_the_time_of_the_call(dtype):
    model = mlp(4, 16, 3).insert(1, nn.BatchNorm1d(16)).to(dtype).eval()
    net = dn.capture(model, (4,))
    expected, found = dn.output_range(net, -1, 1).seen_high, dn.output_range(net, -1, 1)
    model[0].weight.data.mul_(5)
    assert found.seen_high == pytest.approx(expected, abs=1e-6)


def test_a_value_that_only_exact_arithmetic_gives_is_not_reached():
    absorbing = linear([1.0], bias=[2.0**26]), nn.ReLU(), linear([1.0], bias=[-(2.0**26)])
    assert dn.output_range(nn.Sequential(*absorbing).float(), [0], [1]).seen_high == [0]


@pytest.mark.parametrize("end", [nn.Softmax(1), nn.Sigmoid(), nn.Tanh()], ids=str)
def test_an_overflow_before_a_bounded_function_leaves_no_bound(end):
    model = nn.Sequential(linear([2e3, -2e3], [1.0, 1.0]), end).half()
    assert dn.output_range(model, [0, 0], [99, 99]).high[0] == np.inf


def test_the_module_of_a_graph_rounds_to_its_own_type():
    edges = [("x", "a", 1.0, "param"), ("one", "a", 512.0, "param"), ("one", "b", 512.0, "param")]
    graph = dn.Graph.from_edges(edges, inputs=["x"], outputs=["b", "a"], constant="one")
    x = torch.tensor([[1e-5]])
    for module in graph.as_module().float(), graph.as_module():
        assert module(x).tolist() == [[512, 512]]
        assert dn.certified_radius(module, x) == [0]
        assert dn.output_range(module, x[0], x[0]).low[1] <= 512


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.cat([m.f(x).softmax(1), m.f(-x).softmax(1)], 1),
        lambda m, x: torch.cat([m.f(x).softmax(1), x], 1),
        lambda m, x: m.f(x).view(-1, 2, 2).softmax(2).flatten(1),
    ],
)
def test_a_radius_needs_one_softmax_over_all_the_scores(forward):
    with pytest.raises(dn.DagnormError, match="one softmax over all"):
        dn.certified_radius(Forward(forward, f=mlp(1, 4)), [[0.5]])


@pytest.mark.parametrize(
    "operator", ["Sigmoid", "Tanh", "HardSigmoid", "Softplus", "Elu", "Selu", "Mish", "Gelu"]
)
def test_a_range_holds_for_the_approximations_of_onnxruntime(operator, tmp_path):
    x, y = ([onnx.helper.make_tensor_value_info(name, 1, ["n", 1])] for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node(operator, ["x"], ["y"])], "g", x, y)
    opsets, path = [onnx.helper.make_opsetid("", 20)], str(tmp_path / "m.onnx")
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    session, network = onnxruntime.InferenceSession(path), dn.load_onnx(path)
    for low, high in (-25, -12), (-12, -6), (-0.01, 0.01), (6, 12), (12, 25):
        rows = np.linspace(low, high, 200_001, dtype=np.float32)[:, None]
        (outputs,), found = session.run(None, {"x": rows}), dn.output_range(network, low, high)
        assert found.low[0] <= outputs.min() and outputs.max() <= found.high[0]
