"""Theorem 5 and our two bounds, above the complexity that optimisation finds."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from dagnorm import barron, bounds
from dagnorm.architectures import FullyConnected, ResNet
from experiments.style import OURS, PAPER, panels, slope

N, D, DEPTH, WIDTH = 128, 16, 2, 4
Point = tuple[int, int, int]  # rows, inputs, depth


def corners(n: int, d: int) -> np.ndarray:
    """Inputs at the corners of [−1, 1]^d, where the bounds are hardest pressed."""
    return np.random.default_rng([n, d]).choice([-1.0, 1.0], (n, d))


def compare(panel: Axes, name: str, x: Sequence[int], points: list[Point], base: int) -> None:
    if base == 3:
        paper = [bounds.rademacher(1, d=d, n=n) for n, d, _ in points]
        ours = [bounds.base_aware_rademacher(1, d=d, n=n) for n, d, _ in points]
        panel.plot(x, paper, **PAPER, label="Theorem 5")
    else:
        ours = [bounds.depth_aware_rademacher(1, d=d, n=n, depth=depth) for n, d, depth in points]
    panel.plot(x, ours, **OURS, label="ours: base-aware" if base == 3 else "ours: depth-aware")
    linear = [barron.linear_rademacher(corners(n, d)).value for n, d, _ in points]
    panel.plot(x, linear, ":", color="grey", label="linear class")

    families = {"ResNet": lambda d, depth: ResNet(d, WIDTH, WIDTH, depth, bias=False)}
    if base == 1:
        families["fully connected"] = lambda d, depth: FullyConnected(d, [8] * depth, bias=False)
    for family, build in families.items():
        found = [
            barron.estimate_rademacher(
                build(d, depth), corners(n, d), base=base, steps=100, seed=seed
            )
            for seed, (n, d, depth) in enumerate(points)
        ]
        values, errors = np.array([(item.value, item.standard_error) for item in found]).T
        shares = values / ours
        print(
            f"{family} at base {base} against {name}: slope {slope(x, values):.2f}, "
            f"{shares.min():.2f} to {shares.max():.2f} of our bound"
        )
        panel.errorbar(x, values, 2 * errors, marker="o", capsize=2, label=f"{family}, estimate")
    panel.set(title=f"Against {name}, base {base}", xlabel=name, ylabel="Rademacher complexity")
    panel.set(xticks=x, ylim=(0.02, 4))
    panel.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    panel.legend(fontsize=8, loc="upper right", frameon=False, ncols=2)


def draw() -> Figure:
    title = f"Networks of norm 1, with n = {N}, d = {D} and depth {DEPTH} unless varied"
    figure, (rows, inputs, deep, classical) = panels(title, 2, 2)
    counts, dimensions, depths = [32, 128, 512, 2048], [2, 16, 128, 1024], [1, 2, 4, 8]
    compare(rows, "n", counts, [(n, D, DEPTH) for n in counts], base=3)
    compare(inputs, "d", dimensions, [(N, d, DEPTH) for d in dimensions], base=3)
    for panel, base in ((deep, 3), (classical, 1)):
        compare(panel, "depth", depths, [(N, D, depth) for depth in depths], base)
    return figure
