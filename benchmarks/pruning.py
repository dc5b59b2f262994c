"""Pruning without retraining, beside magnitude pruning: pretrained ResNets, and MLPs on digits."""

import copy
from functools import partial
from itertools import pairwise

import numpy as np
import timm
import torch
from harness import markdown, print_header
from sklearn.datasets import load_digits, load_sample_images
from sklearn.model_selection import train_test_split
from torch import nn

import dagnorm as dn

SEEDS, SPARSITIES = 5, (0, 0.5, 0.7, 0.8, 0.9, 0.95)
RESNETS, AMOUNTS, CROPS, SIDE = ("resnet18.a1_in1k", "resnet50.a1_in1k"), (0.1, 0.3), 32, 224


def by_magnitude(model, shape, amount, *, lamp=False):
    """Rank by the squared weight. LAMP divides that by the sum of its layer's larger ones."""
    weights = [m.weight.data for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    scores = [weight.double().numpy().ravel() ** 2 for weight in weights]
    for score in scores if lamp else ():
        order = np.argsort(score)[::-1]
        score[order] /= score[order].cumsum()
    cut = np.quantile(np.concatenate(scores), amount)
    for weight, score in zip(weights, scores, strict=True):
        weight *= torch.from_numpy(score >= cut).view(weight.shape)


def by_paths(model, shape, amount, **options):
    dn.prune(model, shape, amount=amount, **options)


METHODS = {
    "dagnorm": by_paths,
    "Magnitude": by_magnitude,
    "Magnitude with LAMP": partial(by_magnitude, lamp=True),
    'dagnorm, `allocation="global"`': partial(by_paths, allocation="global"),
}


def pruned(model, method, shape, amount):
    method(model := copy.deepcopy(model), shape, amount)
    return model


def photo_crops():
    photos, rng = load_sample_images().images, np.random.default_rng(1)
    corners = rng.integers(np.subtract(photos[0].shape[:2], SIDE), size=(CROPS, 2))
    crops = [photos[i % 2][y : y + SIDE, x : x + SIDE] for i, (y, x) in enumerate(corners)]
    scaled = (np.stack(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(scaled).float().permute(0, 3, 1, 2)


@torch.no_grad()
def divergences(dense, X):
    """Yield each amount with the KL divergence from the dense model that each method causes."""
    before = dense(X).log_softmax(1)
    for amount in AMOUNTS:
        models = (pruned(dense, method, tuple(X.shape[1:]), amount) for method in METHODS.values())
        after = (model(X).log_softmax(1) for model in models)
        yield amount, [(before.exp() * (before - logs)).sum(1).mean() for logs in after]


def pretrained():
    print_header("Model", "Sparsity", *METHODS)
    for name in RESNETS:
        dense = timm.create_model(name, pretrained=True).eval()
        for amount, row in divergences(dense, photo_crops()):
            print(markdown(name, f"{amount:.0%}", *(f"{kl:.2g}" for kl in row)), flush=True)


def trained(X, y):
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=1e-4)
    for _ in range(60):
        for rows in torch.randperm(len(X)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
            optimiser.step()
    return model


def rescaled(model):
    """Return the same function, with each hidden neuron scaled by a power of 2 from 1/16 to 16."""
    model = copy.deepcopy(model)
    for before, after in pairwise(model[::2]):
        scale = 2.0 ** torch.randint(-4, 5, before.bias.shape)
        before.weight.data *= scale[:, None]
        before.bias.data *= scale
        after.weight.data /= scale
    return model


def against_magnitude():
    images, labels = load_digits(return_X_y=True)
    data = torch.tensor(images / 16).float(), torch.tensor(labels)
    X, X_test, y, y_test = train_test_split(*data, test_size=0.25, random_state=0)

    def accuracy(model):
        return (model(X_test).argmax(1) == y_test).double().mean().item()

    torch.manual_seed(0)
    models = [trained(X, y) for _ in range(SEEDS)]
    print_header("Neurons", "Sparsity", *METHODS)
    groups = ("As trained", models, SPARSITIES), ("Rescaled", [*map(rescaled, models)], (0.5, 0.8))
    for name, group, amounts in groups:
        for amount in amounts:
            runs = [
                [accuracy(pruned(model, method, (64,), amount)) for model in group]
                for method in METHODS.values()
            ]
            cells = (f"{np.mean(run):.3f} ± {np.std(run):.3f}" for run in runs)
            print(markdown(name, f"{amount:.0%}", *cells))
