"""How tight the Lipschitz bounds are on trained models, and what they cost."""

import math

import torch
from harness import compare, markdown, print_header
from networks import built, forward
from ranges import MODELS, SHAPE, digits, trained
from torch import nn

import dagnorm as dn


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
    X = torch.cat(digits()[:2])
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 10)
    kinds = "slope seen", "product of operator norms", "`norm=2`"
    print_header(
        "Digits model",
        *(f"ℓ2: {kind}" for kind in kinds),
        *(f"ℓ∞ to ℓ1: {kind}" for kind in (*kinds[:2], "default", "`tight=True`")),
    )
    for name in MODELS:
        model = trained(name)
        net, product = dn.capture(model, SHAPE), operator_product(model)
        jacobian = torch.func.jacrev(lambda x, model=model: model(x[None])[0])
        slopes = torch.vmap(jacobian)(X).detach().flatten(2)
        figures = (
            torch.linalg.matrix_norm(slopes, 2).max(),
            product,
            dn.lipschitz_bound(net, norm=2),
            max((signs @ part).abs().sum(2).max() for part in slopes.split(100)),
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
