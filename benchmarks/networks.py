"""The cost of measuring real models, and of training with the penalty."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import torch
import torchvision
from torch import Tensor, nn

import dagnorm as dn

FORWARD = "forward"
compare = partial(harness.compare, clock=time.process_time)


def measuring() -> None:
    """Run on one thread, whose CPU time other work on the machine hardly disturbs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for benchmark in norms, bare_and_saliency, memory, depth:
        benchmark()
    torch.set_num_threads(threads)


def built(name: str) -> nn.Module:
    torch.manual_seed(0)
    return torchvision.models.get_model(name).eval()


def forward(model: nn.Module, shape: tuple[int, ...]) -> Callable[[], Tensor]:
    x = torch.randn(1, *shape)
    return torch.no_grad()(lambda: model(x))


def captured(title: str, name: str, dtype: torch.dtype, side: int = 224) -> None:
    model, shape = built(name), (3, side, side)
    net = dn.capture(model, shape)
    error = abs(dn.weighted_path_norm(net, dtype=dtype).log10 - dn.weighted_path_norm(net).log10)
    if error > 1e-5:
        raise AssertionError(f"{title}: log10 is off by {error:g} in {dtype}")
    compare(
        f"{title}, captured"
        + ", float32" * (dtype == torch.float32)
        + f", {side} pixels" * (side != 224),
        lambda: dn.weighted_path_norm(net, dtype=dtype),
        FORWARD,
        forward(model, shape),
        repeats=15,
    )


def norms() -> None:
    captured("ResNet-50", "resnet50", torch.float64)
    captured("ResNet-50", "resnet50", torch.float32)
    captured("ResNet-50", "resnet50", torch.float32, side=512)
    captured("DenseNet-121", "densenet121", torch.float64)
    captured("MobileNetV2", "mobilenet_v2", torch.float64)
    captured("VGG-16", "vgg16", torch.float64)
    captured("AlexNet", "alexnet", torch.float64)


def bare(title: str, name: str, *, check: bool = True) -> None:
    model, shape = built(name), (3, 224, 224)
    compare(
        f"{title} from the bare module" + ", `check=False`" * (not check),
        lambda: dn.weighted_path_norm(dn.capture(model, shape, check=check)),
        FORWARD,
        forward(model, shape),
    )


def bare_and_saliency() -> None:
    bare("ResNet-50", "resnet50")
    bare("ResNet-50", "resnet50", check=False)
    bare("DenseNet-121", "densenet121")
    bare("MobileNetV2", "mobilenet_v2")
    net = dn.capture(built("resnet50"), (3, 224, 224))
    name = "Saliency of ResNet-50, captured"
    compare(name, lambda: dn.saliency(net), "its norm", lambda: dn.path_norm(net))


def memory() -> None:
    """Long kernels, where a table of length times kernel would take gigabytes."""
    for layer, name, length in (
        (nn.Conv1d(1, 4, 1024), "Conv1d(1, 4, 1024)", 160_000),
        (nn.AvgPool1d(4000, 1), "AvgPool1d(4000, 1)", 48_000),
        (nn.AvgPool1d(4000, 1, 2000), "AvgPool1d(4000, 1, padding=2000)", 48_000),
    ):
        work = partial(dn.path_norm, layer, (1, length))
        name = f"`{name}` on {length:,} samples, from the bare module"
        compare(name, work, FORWARD, forward(layer, (1, length)), repeats=3)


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
    for title, model, shape, penalty, repeats in (
        ("ResNet-18, batch 64, 112 pixels", built("resnet18"), (64, 3, 112, 112), ours, 9),
        ("MLP of 3 layers of 512, batch 256", mlp, (256, 512), ours, 301),
        ("the same MLP, with a hand-written penalty", mlp, (256, 512), by_hand, 301),
    ):
        x, y = torch.randn(shape), torch.randint(10, shape[:1])
        harness.compare(
            f"SGD step with the penalty: {title}",
            step(model, x, y, penalty),
            "plain step",
            step(model, x, y),
            repeats=repeats,
        )


class Writes(nn.Module):
    """A recurrence that writes each step into its output."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        out, state = torch.zeros_like(x), x[:, 0]
        for t in range(x.shape[1]):
            out[:, t] = state = self.cell(state + x[:, t]).relu()
        return out


def depth() -> None:
    def work(layers: int) -> Callable[[], object]:
        model = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(64, 64), nn.ReLU())))
        return lambda: dn.weighted_path_norm(model, (64,))

    name = "2,000 layers of 64 from the bare module"
    compare(name, work(2000), "200 layers", work(200), repeats=3)
    long, short = (partial(dn.path_norm, Writes(), (steps, 8)) for steps in (400, 100))
    compare("A loop of 400 writes from the bare module", long, "100 writes", short, repeats=3)
