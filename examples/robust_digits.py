"""Train a digits classifier with and without the path penalty, and certify it against noise.

The true accuracy under attack lies between the certified figure and that of one real attack. The
two are close for both models, so the gain from the penalty is real, and not only easier to prove.
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import cross_entropy

import dagnorm as dn

EPSILON = 0.02  # the most by which any pixel may change, on a scale from 0 to 1

images, labels = load_digits(return_X_y=True)
X, X_new, y, y_new = train_test_split(
    torch.tensor(images / 16).float(), torch.tensor(labels), test_size=0.3, random_state=0
)


def trained(strength):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    penalty = dn.PathPenalty(model, (64,))
    optimiser = dn.ProximalAdam(model.parameters(), penalty, strength=strength, lr=0.02)
    for _ in range(500):
        optimiser.zero_grad()
        cross_entropy(model(X), y).backward()
        optimiser.step()
    return model


def survives_attack(model):
    """Climb the loss by projected gradient steps, and say which rows stay right throughout."""
    noise, right = torch.zeros_like(X_new), torch.ones(len(X_new), dtype=torch.bool)
    for _ in range(20):
        scores = model(X_new + noise.requires_grad_())
        right &= scores.argmax(1) == y_new
        (slope,) = torch.autograd.grad(cross_entropy(scores, y_new), noise)
        noise = (noise.detach() + EPSILON / 4 * slope.sign()).clamp(-EPSILON, EPSILON)
    return right.numpy()


for name, strength in ("With the penalty", 1.5e-4), ("Without it", 0):
    model = trained(strength)
    right = (model(X_new).argmax(1) == y_new).numpy()
    certified = right & (dn.certified_radius(model, X_new) > EPSILON)
    print(
        f"{name}: {right.mean():.1%} right. At ε = {EPSILON}, {certified.mean():.1%} are certified "
        f"right, and {survives_attack(model).mean():.1%} survive an attack."
    )
