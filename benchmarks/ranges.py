"""Bounds over boxes on digits classifiers, beside a plain CROWN and a gradient attack."""

from functools import cache
from itertools import pairwise
from time import process_time

import numpy as np
import torch
from harness import compare, duration, markdown, medians, print_header
from sklearn.datasets import load_digits, make_friedman1
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn import functional as F

import dagnorm as dn

SHAPE, ROWS = (1, 8, 8), 200


def mlp(*hidden: int) -> nn.Sequential:
    pairs = pairwise((64, *hidden, 10))
    layers = [module for pair in pairs for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn(*, pooled: bool) -> nn.Sequential:
    pool = [nn.MaxPool2d(2)] * pooled
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), *pool),
        *(nn.Conv2d(16, 32, 3, 1 if pooled else 2, 1), nn.ReLU(), *pool),
        *(nn.Flatten(), nn.Linear(128 if pooled else 512, 10)),
    )


MODELS = {
    "MLP, 1 × 128": lambda: mlp(128),
    "MLP, 2 × 128": lambda: mlp(128, 128),
    "MLP, 3 × 128": lambda: mlp(128, 128, 128),
    "CNN with a stride": lambda: cnn(pooled=False),
    "CNN with max pooling": lambda: cnn(pooled=True),
}


@cache
def digits() -> list[torch.Tensor]:
    """Return the training and test images, and then their labels."""
    images, labels = load_digits(return_X_y=True)
    X = torch.tensor(images / 16).float().view(-1, *SHAPE)
    return train_test_split(X, torch.tensor(labels), test_size=ROWS, random_state=0)


@cache
def trained(name: str) -> nn.Sequential:
    torch.manual_seed(0)
    model, (X, _, y, _) = MODELS[name](), digits()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(600):
        rows = torch.randint(len(X), (128,))
        optimiser.zero_grad()
        F.cross_entropy(model(X[rows]), y[rows]).backward()
        optimiser.step()
    return model.eval()


@torch.no_grad()
def crown(model, low, high, combine):
    """Return lower and upper bounds on ``combine @ model(x)`` over one box, by CROWN.

    It runs in float32 and ignores rounding. Every hidden neuron gets a backward pass, but those of
    the first layer, whose intervals are exact. A maximum lies above its input of largest lower
    bound, and below the largest upper bound unless that input tops all others.
    """
    centre, radius = (low + high)[None] / 2, (high - low)[None] / 2
    shapes, lines = [], {}

    def bounds(stop, rows):
        c, level = torch.cat([rows, -rows]), 0
        for at in reversed(range(stop)):
            layer = model[at]
            if isinstance(layer, nn.Linear):
                c, level = c @ layer.weight, level + c @ layer.bias
            elif isinstance(layer, nn.Conv2d):
                level = level + c.sum((2, 3)) @ layer.bias
                size = len(c), *shapes[at]
                c = nn.grad.conv2d_input(size, layer.weight, c, layer.stride, layer.padding)
            elif isinstance(layer, nn.Flatten):
                c = c.view(len(c), *shapes[at])
            else:
                lower, upper, intercept, *where = lines[at]
                positive = c.clamp(min=0)
                level = level + positive.flatten(1) @ intercept.flatten()
                c = positive * upper + (c - positive) * lower
                if where:
                    c = F.max_unpool2d(c, where[0].expand_as(c).contiguous(), 2)
        c = c.flatten(1)
        top = level + c @ centre.flatten() + c.abs() @ radius.flatten()
        return -top[len(rows) :], top[: len(rows)]

    x = centre
    for at, layer in enumerate(model):
        shapes.append(x.shape[1:])
        if isinstance(layer, nn.ReLU):
            if lines:
                units = torch.eye(x.numel()).view(-1, *x.shape[1:])
                low, high = (end.view_as(x) for end in bounds(at, units))
            else:
                first = model[at - 1]
                if isinstance(first, nn.Linear):
                    reach = F.linear(radius.flatten(1), first.weight.abs())
                else:
                    reach = F.conv2d(radius, first.weight.abs(), None, first.stride, first.padding)
                low, high = x - reach, x + reach
            below, above = low.clamp(max=0), high.clamp(min=0)
            chord = above / (above - below + 1e-30)
            lines[at], low, high = (chord.round(), chord, -below * chord), low - below, above
        elif isinstance(layer, nn.MaxPool2d):
            least, where = F.max_pool2d(low, 2, return_indices=True)
            others = high.flatten(2).scatter(2, where.flatten(2), -torch.inf).view_as(high)
            tops = (least >= layer(others)).float()
            lines[at] = 1, tops, (1 - tops) * layer(high), where
        x = layer(x)
    return bounds(len(model), combine)


def margins(label):
    return torch.eye(10)[label] - torch.eye(10)[torch.arange(10) != label]


def survives_attack(model, X, y, epsilon):
    """Descend each margin in turn by projected gradient steps, and say which rows stay right."""
    right = torch.ones(len(X), dtype=torch.bool)
    for shift in range(1, 10):
        noise = torch.zeros_like(X)
        for step in range(15):
            scores = model(X + noise.requires_grad_())
            right &= scores.argmax(1) == y
            gap = F.nll_loss(scores, y) - F.nll_loss(scores, (y + shift) % 10)
            (slope,) = torch.autograd.grad(gap, noise)
            noise = (noise.detach() + epsilon * 0.75**step * slope.sign()).clamp(-epsilon, epsilon)
    return right


def certified_accuracy() -> None:
    _, X, _, y = digits()
    print_header("Digits model", "Right", "ε", "Certified by us", "By CROWN", "Survive an attack")
    for name in MODELS:
        model = trained(name)
        right, radii = model(X).argmax(1) == y, torch.tensor(dn.certified_radius(model, X))
        for epsilon in 0.02, 0.05:
            boxes = zip(X - epsilon, X + epsilon, map(margins, y), strict=True)
            theirs = torch.stack([crown(model, *box)[0].min() > 0 for box in boxes])
            marks = right, right & (radii > epsilon), theirs, survives_attack(model, X, y, epsilon)
            first, *others = (f"{mark.float().mean():.1%}" for mark in marks)
            print(markdown(name, first, str(epsilon), *others), flush=True)


@threadpool_limits.wrap(1)
def cost() -> None:
    _, X, _, y = digits()
    box = X[0] - 0.02, X[0] + 0.02, margins(y[0])
    print_header()
    for name in MODELS:
        model = trained(name)
        net = dn.capture(model, SHAPE)
        compare(
            f"One box, {name}",
            lambda net=net: dn.output_range(net, *box),
            "CROWN",
            lambda model=model: crown(model, *box),
            repeats=31,
            clock=process_time,
        )
    print_header("Radii of 200 rows", "Time for a row", "In our boxes", "In CROWN's boxes")
    for name in list(MODELS)[-2:]:
        model = trained(name)
        net = dn.capture(model, SHAPE)
        (row,) = medians(lambda net=net: dn.certified_radius(net, X), repeats=1, clock=process_time)
        ours, theirs = medians(
            lambda net=net: dn.output_range(net, *box),
            lambda model=model: crown(model, *box),
            clock=process_time,
        )
        row /= len(X)
        print(markdown(name, duration(row), f"{row / ours:.1f}", f"{row / theirs:.1f}"), flush=True)


def table_model() -> None:
    rng = np.random.default_rng(0)
    a, b, c, d, e = (X := rng.uniform(-1, 1, (6000, 5))).T
    waves = np.sin(3 * a * b) + np.cos(2 * (c + d)) * e - (X**2).sum(1) / 2
    tables = {
        "Friedman-1": make_friedman1(4000, 5, noise=0.3, random_state=0),
        "Waves on a dome": (X, waves + rng.normal(0, 0.02, len(X))),
    }
    print_header("Five columns", "ReLUs", "Gap after 0 s", "Seconds for a gap of 1%")
    for name, table in tables.items():
        model = dn.PathNormRegressor(random_state=0).fit(*table)
        exact = model.output_range(seconds=30)
        span = exact.seen_high - exact.seen_low

        def gap(seconds, model=model, span=span):
            found = model.output_range(seconds=seconds)
            return np.max([found.high - found.seen_high, found.seen_low - found.low] / span)

        enough = next(seconds for seconds in 0.02 * 1.2 ** np.arange(50) if gap(seconds) <= 0.01)
        print(markdown(name, str(model.n_relus_), f"{gap(0):.0%}", f"{enough:.2g}"), flush=True)
