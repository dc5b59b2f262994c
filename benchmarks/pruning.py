"""Accuracy against sparsity on scikit-learn's digits, beside global magnitude pruning."""

import copy
from itertools import pairwise

import numpy as np
import torch
from harness import markdown, print_header
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.utils import prune

import dagnorm as dn

SEEDS, SPARSITIES = 5, (0, 0.5, 0.7, 0.8, 0.9, 0.95)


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


def by_magnitude(model, amount):
    weights = [(layer, "weight") for layer in model[::2]]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=amount)


def by_saliency(model, amount):
    dn.prune(model, (64,), amount=amount, x_range=(0, 1))


def against_magnitude():
    images, labels = load_digits(return_X_y=True)
    data = torch.tensor(images / 16).float(), torch.tensor(labels)
    X, X_test, y, y_test = train_test_split(*data, test_size=0.25, random_state=0)

    def accuracy(model, method, amount):
        method(model := copy.deepcopy(model), amount)
        return (model(X_test).argmax(1) == y_test).double().mean().item()

    torch.manual_seed(0)
    models = [trained(X, y) for _ in range(SEEDS)]
    groups = models, list(map(rescaled, models))
    print_header("Sparsity", "Magnitude", "Saliency", "Magnitude, rescaled", "Saliency, rescaled")
    for amount in SPARSITIES:
        runs = [
            [accuracy(model, method, amount) for model in group]
            for group in groups
            for method in (by_magnitude, by_saliency)
        ]
        print(markdown(f"{amount:.0%}", *(f"{np.mean(r):.3f} ± {np.std(r):.3f}" for r in runs)))
