"""Smaller models: `shrink` beside Torch-Pruning, and the recipe for `ProximalAdam`."""

import copy
import math
from functools import partial

import numpy as np
import torch
from harness import markdown, medians, print_header
from pruning import digits

import dagnorm as dn

SEEDS = 3
MODELS = {"CNN": (digits.cnn, 600), "Residual network": (digits.resnet, 300)}


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def by_magnitude(model, ratio):
    """Remove that share of each layer's channels, by Torch-Pruning's magnitude importance."""
    import torch_pruning

    model, importance = copy.deepcopy(model), torch_pruning.importance.GroupMagnitudeImportance()
    torch_pruning.pruner.BasePruner(
        model, digits.X[:1], importance, pruning_ratio=ratio, ignored_layers=[model[-1]]
    ).step()
    return model


def before_and_after(model):
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    schedule = partial(_cosine, optimiser, 100)
    return digits.accuracy(model), digits.accuracy(
        digits.train(model, 100, optimiser, schedule=schedule)
    )


def _cosine(optimiser, steps, step):
    optimiser.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / steps)) / 2


def against_torch_pruning():
    print_header(
        "Model",
        "Parameters",
        "dagnorm",
        "Torch-Pruning",
        "dagnorm, retrained",
        "Torch-Pruning, retrained",
    )
    for name, (build, steps) in MODELS.items():
        models = [digits.trained(build, steps, seed) for seed in range(SEEDS)]
        for ratio in 0.3, 0.5, 0.76:
            theirs = [by_magnitude(model, ratio) for model in models]
            amount = 1 - size(theirs[0]) / size(models[0])
            ours = [dn.shrink(model, digits.SHAPE, amount) for model in models]
            scores = np.mean([[*map(before_and_after, own)] for own in (ours, theirs)], axis=1)
            sizes = f"{size(theirs[0]):,} of {size(models[0]):,}"
            print(markdown(name, sizes, *(f"{s:.1%}" for s in scores.T.ravel())), flush=True)


@torch.no_grad()
def by_half():
    import timm
    from torchvision import models

    print_header("Model", "Parameters left", "Time, over the whole model's")
    X = torch.randn(2, 3, 224, 224)
    for name, dense in {
        "ResNet-18": timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
        "MobileNetV2": models.mobilenet_v2().eval(),
        "DenseNet-121": models.densenet121().eval(),
    }.items():
        small = dn.shrink(dense, X, amount=0.5)
        ours, whole = medians(partial(small, X), partial(dense, X), repeats=3)
        print(markdown(name, f"{size(small) / size(dense):.0%}", f"{ours / whole:.2f}"), flush=True)


def recipe(steps=600):
    print_header(
        "Model", "Without the penalty", "ProximalAdam", "Weights at 0", "Penalty in the loss"
    )
    for name, build in {
        "MLP": digits.mlp,
        "CNN": digits.cnn,
        "Residual network": digits.resnet,
    }.items():
        plain, ours, theirs = (
            _follow_recipe(build, steps, way) for way in ("none", "proximal", "loss")
        )
        weights = torch.cat([p.flatten() for p in ours.parameters() if p.ndim > 1])
        scores = [
            *map(digits.accuracy, (plain, ours)),
            (weights == 0).float().mean(),
            digits.accuracy(theirs),
        ]
        print(markdown(name, *(f"{s:.1%}" for s in scores)), flush=True)


def _follow_recipe(build, steps, way):
    torch.manual_seed(0)
    model = build()
    penalty = dn.PathPenalty(model, digits.SHAPE, log=True)
    optimiser = torch.optim.Adam(model.parameters())
    if way == "proximal":
        optimiser = dn.ProximalAdam(model.parameters(), penalty, strength=0)
    group = optimiser.param_groups[0]

    def schedule(step):
        group["strength"] = 0.05 * min(1, 3 * step / steps)
        _cosine(optimiser, steps, step)

    def term():
        return group["strength"] * penalty() if way == "loss" else 0

    return digits.train(model, steps, optimiser, term, schedule)
