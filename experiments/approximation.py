"""Theorem 1: the error of the constructed networks against their ReLUs, at three dimensions."""

import numpy as np
import torch
from matplotlib.figure import Figure

from dagnorm import barron, bounds
from dagnorm.architectures import Architecture, DenseNet, ResNet, TwoLayer
from experiments.style import OURS, PAPER, panels, slope

DIMENSIONS = (10, 100, 1000)
DENSE_SHAPES = ((1, 3), (2, 4), (4, 5), (1, 16), (8, 10), (2, 32))  # width m, blocks L
RESNET_BLOCKS = (1, 3, 8, 20, 50, 128)
DRAWS, ROWS = 60, 64


def architectures(d: int) -> dict[str, list[Architecture]]:
    return {
        "two-layer": [TwoLayer(d, 4**power) for power in range(1, 6)],
        "ResNet": [ResNet(d, d + 2, 8, blocks) for blocks in RESNET_BLOCKS],
        "DenseNet": [DenseNet(d, d + 2, 1, width, blocks) for width, blocks in DENSE_SHAPES],
    }


@torch.no_grad()
def mean_risk(
    target: barron.BarronFunction, shape: Architecture, rng: np.random.Generator
) -> float:
    """Average over fresh neurons and fresh inputs, checking each construction on the way."""
    risks = []
    for _ in range(DRAWS):
        source, X = target.sample(sum(shape.widths), rng), rng.random((ROWS, target.d))
        values = barron.construct(source, shape)(torch.from_numpy(X))
        torch.testing.assert_close(values, source(torch.from_numpy(X)), rtol=0, atol=1e-10)
        risks.append(np.mean((values[:, 0].numpy() - target(X)) ** 2) / 2)
    return float(np.mean(risks))


def draw() -> Figure:
    figure, (*by_dimension, dense) = panels("Approximating a target of Barron norm 3", 2, 2)
    rng, ends = np.random.default_rng(0), [4, 1056]
    sizes = [blocks**2 * width for width, blocks in DENSE_SHAPES]
    for d, panel in zip(DIMENSIONS, by_dimension, strict=True):
        # Every input matters, and the variance does not fade with d.
        v = np.arange(1.0, d + 1) ** -2
        target = barron.squared_coordinates(d, v / v.sum())
        theorem = np.array([bounds.approximation(target.norm, relus=N) for N in ends])
        panel.plot(ends, theorem, **PAPER, label="Theorem 1: 3B²/(2N)")
        panel.plot(ends, theorem / 3, **OURS, label="ours: B²/(2N)")
        for (name, shapes), marker in zip(architectures(d).items(), "os^", strict=True):
            relus = [sum(shape.widths) for shape in shapes]
            risks = [mean_risk(target, shape, rng) for shape in shapes]
            fitted, level = slope(relus, risks), np.mean(np.multiply(relus, risks))
            print(f"d = {d}, {name}: slope {fitted:.2f}, N · risk {level:.3f}")
            panel.plot(relus, risks, marker=marker, label=f"{name}, slope {fitted:.2f}")
            if name == "DenseNet":
                colour = f"C{3 + len(dense.lines)}"
                label = f"d = {d:,}, slope {slope(sizes, risks):.2f}"
                dense.plot(sizes, risks, marker=marker, color=colour, label=label)
        panel.set(title=f"d = {d:,}", xlabel="ReLUs, N")
    dense.plot(sizes, 3 * target.norm**2 / np.array(sizes), **PAPER, label="Theorem 1: 3B²/(L²m)")
    dense.set(title="DenseNet of L blocks and width m", xlabel="L²m")
    for panel in figure.axes:
        panel.set(ylabel="risk (half the MSE)", ylim=(1e-5, 1e2))
        panel.legend(fontsize=8, loc="upper right", frameon=False)
    return figure
