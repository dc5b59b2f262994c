"""Three small classifiers of scikit-learn's digits, and a loop that trains them."""

import copy
from functools import cache

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

SHAPE = (1, 8, 8)
_images, _labels = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(
    torch.tensor(_images / 16).float().view(-1, *SHAPE), torch.tensor(_labels), random_state=0
)


def mlp():
    hidden = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


def cnn():
    """It has 38,282 parameters."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def _normed(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(*_normed(width, width), nn.ReLU(), *_normed(width, width))

    def forward(self, x):
        return (x + super().forward(x)).relu()


def resnet():
    return nn.Sequential(
        *(*_normed(1, 16), nn.ReLU(), Block(16)),
        *(*_normed(16, 32, stride=2), nn.ReLU(), Block(32)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


def train(model, steps, optimiser=None, penalty=lambda: 0, schedule=lambda step: None):
    optimiser = optimiser or torch.optim.Adam(model.parameters(), 3e-3)
    model.train()
    batches = torch.randint(len(X), (steps, 64), generator=torch.Generator().manual_seed(0))
    for step, rows in enumerate(batches):
        schedule(step)
        optimiser.zero_grad()
        (nn.functional.cross_entropy(model(X[rows]), y[rows]) + penalty()).backward()
        optimiser.step()
    return model.eval()


@cache
def _trained(build, steps, seed):
    torch.manual_seed(seed)
    return train(build(), steps)


def trained(build, steps=150, seed=0):
    return copy.deepcopy(_trained(build, steps, seed))


@torch.no_grad()
def accuracy(model):
    return (model.eval()(X_test).argmax(1) == y_test).double().mean().item()
