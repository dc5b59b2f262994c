"""Models from both of PyTorch's exporters, against onnxruntime and the capture."""

import pytest
import torch
from network_cases import Forward, Residual, lifted, random_model, scrambled
from onnx_cases import agreeing
from torch import nn
from torch.nn import functional as F

import dagnorm as dn

pytest.importorskip("onnxscript")
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize("dynamo", [False, True]),
]


def exported(model, shape, folder, dynamo, *, rows=None, **options):
    """Export with a symbolic batch size, or with one of ``rows``."""
    example, path = (torch.randn(rows or 2, *shape),), folder / "model.onnx"
    if rows is None and dynamo:
        options["dynamic_shapes"] = torch.export.ShapesCollection()
        options["dynamic_shapes"][example[0]] = {0: torch.export.Dim.DYNAMIC}
    elif rows is None:
        options |= {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model.eval(), example, path, dynamo=dynamo, verbose=False, **options)
    return path


def assert_measures_alike(network, model, shape):
    captured = dn.capture(model, shape)
    for measure in dn.weighted_path_norm, dn.path_norm, dn.lipschitz_bound, dn.output_bound:
        assert measure(network).log10 == pytest.approx(measure(captured).log10, abs=1e-6)


def activations():
    kinds = [nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(), nn.ELU(0.5), nn.GELU(), nn.SiLU()]
    kinds += [nn.GELU("tanh"), nn.Hardswish(), nn.Hardsigmoid(), nn.Tanh(), nn.Sigmoid()]
    kinds += [nn.Softplus(), nn.Mish(), nn.SELU(), nn.Hardtanh(-2, 3)]
    layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 2), kind) for kind in kinds)
    return Forward(lambda m, x: torch.cat([layer(x) for layer in m.layers], 1), layers=layers), (4,)


def images():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        Residual(nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2), nn.ReLU()),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1),
        nn.AvgPool2d(2),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        lifted(lambda x: F.pad(x[:, :, 1::2], (1, 0)).transpose(2, 3).mean(2)),
        lifted(lambda x: x.view(x.size(0), -1)),
        nn.Linear(10, 3),
    )
    return model, (2, 8, 9)


@pytest.mark.parametrize("build", [activations, images])
def test_a_file_has_the_function_and_the_norms_of_its_model(build, dynamo, tmp_path):
    model, shape = build()
    network = agreeing(exported(scrambled(model), shape, tmp_path, dynamo))
    assert_measures_alike(network, model, shape)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_fixed_batch_is_measured_as_one_row(rows, dynamo, tmp_path):
    model, shape = images()
    path = exported(model, shape, tmp_path, dynamo, rows=rows)
    assert_measures_alike(agreeing(path, rows=rows), model, shape)


def test_folding_batch_norm_keeps_the_function_and_never_raises_the_norm(dynamo, tmp_path):
    if dynamo and torch.__version__ < "2.7":
        pytest.skip("this torch's new exporter fails on a batch norm")
    model = scrambled(nn.Sequential(nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.ReLU()))
    network = agreeing(exported(model, (2, 5), tmp_path, dynamo))
    assert dn.path_norm(network) < dn.path_norm(model, (2, 5))
    assert dn.lipschitz_bound(network).log10 == pytest.approx(
        dn.lipschitz_bound(model, (2, 5)).log10, abs=1e-6
    )


def test_a_random_network_computes_what_onnxruntime_does(dynamo, tmp_path):
    model, shape = random_model(5)
    network = agreeing(exported(model.float(), shape, tmp_path, dynamo))
    assert dn.path_norm(network) <= dn.path_norm(model, shape) * 1.00001


def test_a_final_softmax_is_stripped_and_layer_norm_is_refused(dynamo, tmp_path):
    first = nn.Linear(4, 3)
    with pytest.warns(dn.DagnormWarning, match="logits"):
        network = dn.load_onnx(
            exported(nn.Sequential(first, nn.Softmax(1)), (4,), tmp_path, dynamo)
        )
    assert_measures_alike(network.logits, first, (4,))
    with pytest.raises(dn.UnsupportedModelError, match="statistic of the input"):
        dn.load_onnx(exported(nn.Sequential(first, nn.LayerNorm(3)), (4,), tmp_path, dynamo))
