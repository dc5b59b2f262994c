"""How tight the Lipschitz bounds are on trained models, and what they cost."""

import math
from itertools import pairwise

import torch
from harness import compare, markdown, print_header
from networks import built, forward
from sklearn.datasets import load_digits
from torch import nn

import dagnorm as dn

SHAPE = (1, 8, 8)


def mlp(*widths: int) -> nn.Sequential:
    layers = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn() -> nn.Sequential:
    first, second = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
    blocks = [module for layer in (first, second) for module in (layer, nn.ReLU(), nn.MaxPool2d(2))]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128, 10))


def train(model: nn.Module, X: torch.Tensor, y: torch.Tensor, strength: float) -> None:
    penalty = dn.PathPenalty(model, SHAPE)
    optimiser = dn.ProximalAdam(model.parameters(), penalty, strength=strength, lr=0.01)
    for _ in range(600):
        rows = torch.randint(len(X), (128,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
        optimiser.step()


def operator_product(model: nn.Sequential) -> float:
    """The textbook bound, with each convolution written out as a matrix."""
    x, product = torch.zeros(1, *SHAPE), 1.0
    for layer in model:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            matrix = torch.func.jacfwd(layer)(x).reshape(-1, x.numel())
            product *= torch.linalg.matrix_norm(matrix, 2).item()
        x = layer(x)
    return product


def tightness() -> None:
    images, labels = load_digits(return_X_y=True)
    X, y = torch.tensor(images / 16).float().view(-1, *SHAPE), torch.tensor(labels)
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 10)
    kinds = "slope seen", "product of operator norms", "`norm=2`"
    print_header(
        "Digits model",
        *(f"ℓ2: {kind}" for kind in kinds),
        *(f"ℓ∞ to ℓ1: {kind}" for kind in (*kinds[:2], "default", "`tight=True`")),
    )
    for name, make, strength in (
        ("MLP, one hidden layer", lambda: mlp(64, 64, 10), 0),
        ("MLP, three hidden layers", lambda: mlp(64, 128, 128, 128, 10), 0),
        ("CNN with max pooling", cnn, 0),
        ("MLP, one hidden layer, with the penalty", lambda: mlp(64, 64, 10), 1e-4),
    ):
        torch.manual_seed(0)
        train(model := make(), X, y, strength)
        net, product = dn.capture(model, SHAPE), operator_product(model)
        jacobian = torch.func.jacrev(lambda x, model=model: model(x[None])[0])
        slopes = torch.vmap(jacobian)(X[:500]).detach().flatten(2)
        figures = (
            torch.linalg.matrix_norm(slopes, 2).max(),
            product,
            dn.lipschitz_bound(net, norm=2),
            (signs @ slopes).abs().sum(2).max(),
            product * math.sqrt(64 * 10),
            dn.lipschitz_bound(net),
            dn.lipschitz_bound(net, tight=True),
        )
        print(markdown(name, *(f"{float(figure):,.1f}" for figure in figures)), flush=True)


def cost() -> None:
    print_header()
    for title, name in ("ResNet-18", "resnet18"), ("ResNet-50", "resnet50"):
        model, shape = built(name), (3, 224, 224)
        net = dn.capture(model, shape)
        tight, default = dn.lipschitz_bound(net, tight=True), dn.lipschitz_bound(net)
        compare(
            f"{title}, `tight=True`: {tight.rounded_up(2)}, from {default.rounded_up(2)}",
            lambda net=net: dn.lipschitz_bound(net, tight=True),
            "forward",
            forward(model, shape),
            repeats=3,
        )
