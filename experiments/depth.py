"""Where depth wins: a target that bends a sum of bends, at the same λ and number of ReLUs."""

import numpy as np
from matplotlib.figure import Figure

from dagnorm import PathNormRegressor, weighted_path_norm
from experiments.style import panels

ARCHITECTURES = "two_layer", "resnet", "densenet", "fully_connected"
INPUTS, ROWS = 4, (400, 1600, 6400, 25_600)
RELUS, LAMBDA, FRESH_ROWS = 48, 0.002, 10_000


def target(X: np.ndarray) -> np.ndarray:
    """The distance in ℓ1 from the surface of a diamond, scaled into [0, 1]."""
    return np.abs(np.abs(X).mean(axis=1) - 0.5) * 2


def trained(architecture: str, n: int) -> tuple[float, float]:
    """Return the true risk of one fit, and the J that it reached."""
    rng = np.random.default_rng(n)
    X, fresh = (rng.uniform(-1, 1, (rows, INPUTS)) for rows in (n, FRESH_ROWS))
    ranges = {"x_range": (-1, 1), "y_range": (0, 1)}
    width = RELUS // 2 if architecture == "fully_connected" else RELUS  # it is that of each layer
    model = PathNormRegressor(architecture, lam=LAMBDA, width=width, steps=600, **ranges)
    penalty = LAMBDA * float(weighted_path_norm(model.fit(X, target(X)).network_)) / n**0.5
    risk = float(np.mean((model.predict(fresh) - target(fresh)) ** 2) / 2)
    return risk, model.certificate_.empirical_risk + penalty


def draw() -> Figure:
    figure, both = panels(f"Learning the distance from a diamond in {INPUTS} dimensions", 1, 2)
    for architecture, marker in zip(ARCHITECTURES, "oD^s", strict=True):
        results = np.array([trained(architecture, n) for n in ROWS]).T
        print(
            f"{architecture}, with most rows: risk {results[0, -1]:.2g} and J {results[1, -1]:.2g}"
        )
        for panel, values in zip(both, results, strict=True):
            panel.plot(ROWS, values, marker=marker, label=architecture)
    for panel, name in zip(both, ("true risk (half the MSE)", "the objective J"), strict=True):
        panel.set(xlabel="rows, n", ylabel=name)
    both[0].legend(frameon=False)
    return figure
