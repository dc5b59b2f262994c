"""Theorems 2 and 3: the true risk of trained networks against their rows, at three dimensions."""

import numpy as np
from matplotlib.figure import Figure

from dagnorm import PathNormRegressor, barron, bounds
from dagnorm.tabular.training.spec import ARCHITECTURES
from experiments.style import PAPER, panels

DIMENSIONS, ROWS = (10, 100, 1000), (100, 400, 1600, 6400, 25_600)
RELUS, LAMBDA, FRESH_ROWS = 32, 0.01, 10_000


def trained(architecture: str, target: barron.BarronFunction, n: int) -> tuple[float, float]:
    """Return the true risk of one fit, and Theorem 2's bound on it."""
    rng = np.random.default_rng(n)
    X, fresh = (rng.random((rows, target.d), np.float32) for rows in (n, FRESH_ROWS))
    regressor = PathNormRegressor(
        architecture,
        # Each further ReLU on a path triples its norm, and only shortcuts get round that.
        lam=LAMBDA / 3 if architecture == "fully_connected" else LAMBDA,
        width=RELUS,
        steps=300,
        x_range=(0, 1),
        y_range=(0, 1),
    ).fit(X, target(X))
    risk = float(np.mean((regressor.predict(fresh) - target(fresh)) ** 2) / 2)
    return risk, regressor.certificate_.bounds["a_posteriori"].value


def draw() -> Figure:
    figure, by_dimension = panels("Learning a target of Barron norm 1.5", 1, 3)
    for d, panel in zip(DIMENSIONS, by_dimension, strict=True):
        target = barron.block_ratio(d)
        a_priori = [bounds.a_priori(target.norm + 0.5, d=d + 1, n=n, relus=RELUS) for n in ROWS]
        panel.plot(ROWS, a_priori, **PAPER, label="Theorem 3, at λ*")
        panel.plot([], [], color="black", linestyle=":", label="Theorem 2, for each fit")
        for architecture, marker in zip(ARCHITECTURES, "osD^", strict=True):
            risks, a_posteriori = zip(
                *(trained(architecture, target, n) for n in ROWS), strict=True
            )
            print(
                f"d = {d}, {architecture}: risk from {risks[0]:.2g} to {risks[-1]:.2g}, where "
                f"Theorem 2 ends at {a_posteriori[-1]:.2g} and Theorem 3 at {a_priori[-1]:.2g}"
            )
            (line,) = panel.plot(ROWS, risks, marker=marker, label=architecture)
            panel.plot(ROWS, a_posteriori, linestyle=":", color=line.get_color())
        panel.axhspan(0.5, 1e3, color="black", alpha=0.06, linewidth=0, label="vacuous")
        panel.set(title=f"d = {d:,}", xlabel="rows, n", ylim=(1e-7, 2e2))
    by_dimension[0].set(ylabel="true risk (half the MSE)")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
