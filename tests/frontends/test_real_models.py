"""Published architectures, with the sizes and ops that they really have."""

import math
from collections import Counter

import pytest
import torch
from network_cases import Forward, norm_of, scrambled, symbol_of
from pytest import approx
from torch import nn
from torch.nn import functional as F

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore:The model's own output overflows")

IMAGE = 3, 64, 64
# Surgery swaps modules, so it serves the models whose nonlinearities are all modules.
BY_SURGERY = [
    "alexnet", "vgg16_bn", "resnet152", "resnext50_32x4d", "squeezenet1_1", "mnasnet1_0",
    "shufflenet_v2_x1_0", "regnet_x_400mf",
]  # fmt: skip


def vision(name, **options):
    """Build a model with cheap, well-scaled weights: torchvision's own take seconds to draw."""
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        model = models.get_model(name, **options)
    model = model.to_empty(device="cpu").eval()
    noise = torch.rand(100_003, generator=torch.manual_seed(0))
    for key, tensor in model.state_dict().items():
        values = noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].view_as(tensor)
        if tensor.ndim > 1:
            tensor.copy_(values.sub_(0.5).mul_(3 / math.sqrt(tensor[0].numel())))
        else:
            tensor.copy_(values + 0.5 if key.endswith(("var", "weight")) else values / 5 - 0.1)
    return model


@pytest.mark.parametrize("name", BY_SURGERY)
def test_a_torchvision_model_has_the_norm_of_its_symbol(name):
    model = torchvision_regnet() if "regnet" in name else vision(name)
    net = dn.capture(model, IMAGE)
    found, single = dn.path_norm(net), dn.path_norm(net, dtype=torch.float32)
    with torch.no_grad():
        mass = symbol_of(model.double(), base=1)(torch.ones(1, *IMAGE, dtype=torch.float64))
    assert found.log10 == approx(math.log10(mass.sum()), abs=1e-9)
    assert single.log10 == approx(found.log10, abs=1e-5)


def torchvision_regnet():
    """Its constructor reads tensors, so it cannot be built on the meta device."""
    return pytest.importorskip("torchvision.models").regnet_x_400mf().eval()


@pytest.mark.parametrize(
    ("name", "shape", "options", "depth"),
    [
        ("densenet121", IMAGE, {}, 121),
        ("googlenet", IMAGE, {"init_weights": False, "transform_input": True}, 21),
        ("inception_v3", (3, 75, 75), {"init_weights": False}, 47),
        ("mobilenet_v2", IMAGE, {}, 35),
        ("fcn_resnet50", (3, 32, 32), {"weights_backbone": None, "aux_loss": True}, 50),
        ("r3d_18", (3, 4, 32, 32), {}, 17),
    ],
)
def test_a_torchvision_model_measures(name, shape, options, depth):
    model = vision(name, **options)
    net = dn.capture(model, shape)
    x = torch.rand(2, *shape, generator=torch.manual_seed(1))
    with torch.no_grad():
        ours, theirs = net(x), model(x)
    theirs = tuple(theirs.values()) if isinstance(theirs, dict) else theirs
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert dn.summary(net).relu_depth == depth
    assert 0 < dn.lipschitz_bound(net) < dn.path_norm(net) < dn.weighted_path_norm(net)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("vit_b_16", {"image_size": 32}, ["ttention", "layer_norm in", "encoder.ln"]),
        ("efficientnet_b0", {}, ["gating", "mul in features.1.0.block.1"]),
    ],
)
def test_attention_and_gating_are_refused_in_one_readable_message(name, options, words):
    with pytest.raises(dn.UnsupportedModelError) as error:
        dn.capture(vision(name, **options), (3, 32, 32))
    assert all(word in str(error.value) for word in words)
    assert len(str(error.value).splitlines()) < 30


def test_pretrained_resnet18_has_the_published_norms():
    """The two values at base 1 agree with pathnorm-pytorch, by Gonon et al."""
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    net = dn.capture(model, (3, 224, 224))
    assert dn.path_norm(net).log10 == approx(32.8565971605005, abs=1e-9)
    assert dn.path_norm(net, q=2).log10 == approx(6.489208610364062, abs=1e-9)
    assert dn.weighted_path_norm(net).log10 == approx(42.87061570836415, abs=1e-9)


def test_a_transformers_resnet_measures_with_its_dataclass_output():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    model = scrambled(transformers.ResNetForImageClassification(config)).double().eval()
    mass = symbol_of(model)(torch.ones(1, *IMAGE, dtype=torch.float64)).logits.sum().item()
    assert float(dn.weighted_path_norm(model, IMAGE)) == approx(mass, rel=1e-11)


def test_a_small_u_net():
    def forward(self, x):
        top = self.top(x)
        middle = self.middle(self.pool(top))
        bottom = F.interpolate(self.bottom(self.pool(middle)), scale_factor=2, mode="bilinear")
        return self.head(torch.cat([top, self.up(torch.cat([middle, bottom], 1))], 1))

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    parts = {"top": block(1, 4), "middle": block(4, 8), "bottom": block(8, 8)}
    parts |= {"up": nn.ConvTranspose2d(16, 4, 2, 2), "head": nn.Conv2d(8, 2, 1)}
    model = scrambled(Forward(forward, pool=nn.MaxPool2d(2), **parts))
    wanted = norm_of(model, (1, 32, 24))
    assert float(dn.weighted_path_norm(model, (1, 32, 24))) == approx(wanted, rel=1e-11)


def test_an_audio_network_on_a_long_signal():
    front = nn.Conv1d(1, 8, 80, 16), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(3)
    back = nn.Conv1d(8, 8, 3, dilation=4, padding=4), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
    model = scrambled(nn.Sequential(*front, *back, nn.Flatten(), nn.Linear(8, 5)))
    wanted = norm_of(model, (1, 16_000))
    assert float(dn.weighted_path_norm(model, (1, 16_000))) == approx(wanted, rel=1e-11)


def kinds_opened(model, example, x, **options):
    """Open a model, compare what it evaluates with the model's output, and count the openings."""
    net = dn.capture(model.eval(), example, unsupported="open", **options)
    with torch.no_grad():
        theirs = model(x)
        torch.testing.assert_close(net(x), getattr(theirs, "logits", theirs), rtol=1e-3, atol=1e-3)
    assert 0 < dn.path_norm(net).log10 < math.inf
    return Counter(opening.kind for opening in net.opened)


def small_swin(models, **options):
    return models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], **options)


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (lambda _: vision("efficientnet_b0"), {"gate": 16}),
        (lambda _: vision("mobilenet_v3_small"), {"gate": 9}),
        (lambda models: models.regnet_y_400mf(), {"gate": 16}),
        (
            lambda models: models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)]),
            {"normalisation": 4},
        ),
        (
            lambda models: scrambled(models.VisionTransformer(32, 8, 2, 2, 8, 16)),
            {"normalisation": 5, "attention": 2},
        ),
        (small_swin, {"normalisation": 11, "product": 4, "attention": 4}),
        (
            lambda models: small_swin(models, block=models.swin_transformer.SwinTransformerBlockV2),
            {"normalisation": 15, "attention": 4},
        ),
        (
            lambda models: models.MaxVit((32, 32), 8, 4, [16], [1], 8, 0.0),
            {"gate": 1, "normalisation": 5, "product": 2, "attention": 2},
        ),
    ],
)
def test_each_other_torchvision_family_opens(build, kinds):
    model = build(pytest.importorskip("torchvision.models"))
    assert kinds_opened(model, (3, 32, 32), torch.rand(2, 3, 32, 32)) == kinds


@pytest.mark.parametrize(
    ("name", "options", "kinds"),
    [
        ("hgnetv2_b0", {}, set()),
        ("test_efficientnet", {}, {"gate"}),
        ("test_convnext", {}, {"normalisation"}),
        ("test_vit", {"img_size": 32}, {"normalisation", "attention"}),
        (
            "swin_tiny_patch4_window7_224",
            {
                "img_size": 32,
                "embed_dim": 12,
                "depths": (2, 2),
                "num_heads": (2, 2),
                "window_size": 4,
            },
            {"normalisation", "product", "attention"},
        ),
    ],
)
def test_a_timm_model_opens(name, options, kinds):
    model = pytest.importorskip("timm").create_model(name, **options)
    assert set(kinds_opened(model, (3, 32, 32), torch.rand(2, 3, 32, 32))) == kinds


def test_gpt2_opens_from_token_ids_to_one_norm_with_either_attention():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config), torch.tensor([[7, 49, 0, 3], [1, 1, 8, 2]])
    norms = []
    for attention in "sdpa", "eager":
        model.set_attn_implementation(attention)
        kinds = kinds_opened(model, ids, ids.flip(1), output="logits")
        assert kinds == {"embedding": 1, "normalisation": 5, "attention": 2}
        norms.append(float(dn.path_norm(dn.capture(model, ids, unsupported="open"))))
    assert norms[0] == approx(norms[1])
