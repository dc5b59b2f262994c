"""The cost of measuring real models, and of training with the penalty."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
from harness import compare, markdown, peak_memory
from torch import Tensor, nn

import dagnorm as dn

FORWARD = "forward"


def built(name: str) -> nn.Module:
    torch.manual_seed(0)
    return torchvision.models.get_model(name).eval()


def forward(model: nn.Module, shape: tuple[int, ...]) -> Callable[[], Tensor]:
    x = torch.randn(1, *shape)
    return torch.no_grad()(lambda: model(x))


def captured(title: str, name: str, side: int, dtype: torch.dtype, target: float | None) -> None:
    model, shape = built(name), (3, side, side)
    net = dn.capture(model, shape)
    error = abs(dn.weighted_path_norm(net, dtype=dtype).log10 - dn.weighted_path_norm(net).log10)
    if error > 1e-5:
        raise AssertionError(f"{title}: log10 is off by {error:g} in {dtype}")
    compare(
        f"{title} at {side}, captured, {str(dtype).removeprefix('torch.')}",
        lambda: dn.weighted_path_norm(net, dtype=dtype),
        FORWARD,
        forward(model, shape),
        target=target,
        repeats=15,
    )


def norms() -> None:
    captured("ResNet-50", "resnet50", 224, torch.float64, 1.5)
    captured("ResNet-50", "resnet50", 224, torch.float32, 0.8)
    captured("ResNet-50", "resnet50", 512, torch.float32, 0.3)
    captured("VGG-16", "vgg16", 224, torch.float64, 1)
    captured("MobileNetV2", "mobilenet_v2", 224, torch.float64, 3)
    captured("AlexNet", "alexnet", 224, torch.float64, None)
    captured("DenseNet-121", "densenet121", 224, torch.float64, None)


def bare_and_saliency() -> None:
    model, shape = built("resnet50"), (3, 224, 224)
    compare(
        "ResNet-50 at 224 from the bare module, float64, self-check included",
        lambda: dn.weighted_path_norm(model, shape),
        FORWARD,
        forward(model, shape),
        target=5,
    )
    net = dn.capture(model, shape)
    compare(
        "Saliency of ResNet-50, captured",
        lambda: dn.saliency(net),
        "its norm",
        lambda: dn.path_norm(net),
        target=3,
    )


def memory() -> None:
    model = built("vgg16")
    net = dn.capture(model, (3, 224, 224))
    weights = sum(p.numel() * p.element_size() for p in model.parameters())
    extra = peak_memory(lambda: dn.weighted_path_norm(net))
    cells = f"its weights, {weights / 2**20:,.0f} MiB", f"{extra / weights:.2f}"
    print(markdown("Extra memory for VGG-16's norm", "", *cells, f"{extra / 2**20:,.0f} MiB"))


def step(model: nn.Module, x: Tensor, y: Tensor, make_penalty: Any = None) -> Callable[[], None]:
    model = copy.deepcopy(model).train()
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    penalty = make_penalty and make_penalty(model, x)

    def run() -> None:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        (loss if penalty is None else loss + 1e-3 * penalty()).backward()
        optimiser.step()

    return run


def by_hand(mlp: nn.Sequential, x: Tensor) -> Callable[[], Tensor]:
    """Return the penalty as a script would write it: for this model alone, and free to overflow."""

    def penalty() -> Tensor:
        mass = torch.ones(x.shape[1])
        for layer in mlp:
            linear = isinstance(layer, nn.Linear)
            mass = torch.addmv(layer.bias.abs(), layer.weight.abs(), mass) if linear else 3 * mass
        return mass.sum().log()

    return penalty


def training() -> None:
    layers = [module for _ in range(3) for module in (nn.Linear(512, 512), nn.ReLU())]
    mlp, ours = nn.Sequential(*layers, nn.Linear(512, 10)), partial(dn.PathPenalty, log=True)
    for title, model, shape, penalty, target, repeats in (
        ("ResNet-18, batch 64, 112 pixels", built("resnet18"), (64, 3, 112, 112), ours, 1.08, 21),
        ("MLP of 3 layers of 512, batch 256", mlp, (256, 512), ours, 1.3, 301),
        ("the same MLP, with a hand-written penalty", mlp, (256, 512), by_hand, None, 301),
    ):
        x, y = torch.randn(shape), torch.randint(10, shape[:1])
        compare(
            f"SGD step with the penalty: {title}",
            step(model, x, y, penalty),
            "plain step",
            step(model, x, y),
            target=target,
            repeats=repeats,
        )


def depth() -> None:
    def work(layers: int) -> Callable[[], object]:
        model = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(64, 64), nn.ReLU())))
        return lambda: dn.weighted_path_norm(model, (64,))

    name = "2,000 layers of 64 from the bare module"
    compare(name, work(2000), "200 layers", work(200), repeats=3)
