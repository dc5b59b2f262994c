"""Train a classifier of digits with the penalty, prune it, shrink it and certify it."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import dagnorm as dn

images, labels = load_digits(return_X_y=True)
X, X_new, y, y_new = train_test_split(
    torch.tensor(images / 16).float(), torch.tensor(labels), test_size=0.4, random_state=0
)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
penalty = dn.PathPenalty(model, (64,))
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(400):
    optimiser.zero_grad()
    (nn.functional.cross_entropy(model(X), y) + 2e-5 * penalty()).backward()
    optimiser.step()
print("weighted path norm:", dn.weighted_path_norm(model, (64,)))

pruning = dn.prune(model, (64,), tolerance=1.0, x_range=(0, 1))
print(
    f"{pruning.sparsity:.0%} pruned; logits move by at most {pruning.output_change.rounded_up(3)}"
)
small = dn.shrink(model, (64,))
print(f"{small[0].out_features} of 64 hidden neurons are left, with the same outputs")
print(dn.certify(small, X_new, y_new, sample="holdout"))
