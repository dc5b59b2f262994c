"""Train a braking controller, prove one property of it and refute another.

The network reads the distance to an obstacle and the speed, each scaled to [0, 1], and gives the
braking force. The picture, ``controller.png``, splits the inputs into boxes by what was proved.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.patches import Patch, Rectangle
from torch import nn

import dagnorm as dn

HARD = 0.5  # the force from which braking counts as hard
TOO_SOFT, TOO_HARD = [([[1]], [HARD])], [([[-1]], [-HARD])]  # force ≤ 0.5, and force ≥ 0.5
STYLES = {
    "Proved: it brakes hard": "#f2b48c",
    "Proved: it does not": "#a9cce8",
    "It does both": "#e4e4e4",
}

torch.manual_seed(0)
states = torch.rand(2000, 2)
distance, speed = states.T
force = (0.5 * speed**2 / (distance + 0.1)).clamp(max=1)[:, None]  # enough to stop in time
model = nn.Sequential(nn.Linear(2, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 1))
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(400):
    optimiser.zero_grad()
    nn.functional.mse_loss(model(states), force).backward()
    optimiser.step()
net = dn.capture(model, (2,))

claims = {
    "Near and fast: it always brakes hard": dn.Property([0, 0.75], [0.2, 1], TOO_SOFT),
    "Past half the distance: it never does": dn.Property([0.5, 0], [1, 1], TOO_HARD),
}
results = {words: dn.verify(net, claim) for words, claim in claims.items()}
for words, found in results.items():
    print(found.document(words), end="\n\n")


def boxes(low, high, depth):
    """Yield each box with what holds on it. A box on which neither holds is cut in four."""
    for label, unsafe in zip(STYLES, (TOO_SOFT, TOO_HARD), strict=False):
        if dn.verify(net, dn.Property(low, high, unsafe)).verdict == "holds":
            yield low, high, label
            return
    if depth == 0:
        yield low, high, "It does both"
        return
    half = (high - low) / 2
    for corner in np.ndindex(2, 2):
        yield from boxes(low + half * corner, low + half * corner + half, depth - 1)


figure, axes = plt.subplots(figsize=(7.5, 5), layout="constrained")
for low, high, label in boxes(np.zeros(2), np.ones(2), depth=5):
    axes.add_patch(Rectangle(low, *(high - low), facecolor=STYLES[label], edgecolor="white"))
legend = [Patch(color=colour, label=label) for label, colour in STYLES.items()]
for (words, claim), line in zip(claims.items(), ("-", "--"), strict=True):
    found, size = results[words], np.subtract(claim.high, claim.low)
    label = f"{words}\n({found.verdict})"
    outline = Rectangle(claim.low, *size, fill=False, ls=line, lw=2, clip_on=False, label=label)
    legend.append(axes.add_patch(outline))
    if found.counterexample is not None:
        legend += axes.plot(
            *found.counterexample, "kX", ms=10, clip_on=False, label="Counterexample"
        )
axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Distance", ylabel="Speed", aspect="equal")
axes.legend(handles=legend, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=9)
figure.savefig("controller.png", dpi=110, bbox_inches="tight")
print("Wrote controller.png")
