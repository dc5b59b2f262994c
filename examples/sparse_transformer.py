"""Train a small transformer on digits with the penalty of its opened network, and count zeros."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import dagnorm as dn


class Transformer(nn.Module):
    """Reads the 8 rows of an image as 8 tokens."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed, self.position = nn.Linear(8, width), nn.Parameter(torch.randn(8, width) / 10)
        block = nn.TransformerEncoderLayer(
            width, 4, 2 * width, 0, batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8 * width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(x) + self.position).flatten(1))


digits = load_digits()
X, y = torch.tensor(digits.images / 16, dtype=torch.float32), torch.tensor(digits.target)
for strength in 0, 1e-4:
    torch.manual_seed(0)
    model = Transformer()
    net = dn.capture(model, (8, 8), unsupported="open")
    penalty = dn.PathPenalty(net, base=1)
    optimiser = dn.ProximalAdam(model.parameters(), penalty, strength=strength, lr=5e-3)
    for _ in range(200):
        rows = torch.randint(1400, (64,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
        optimiser.step()
    weights = torch.cat([p.flatten() for p in model.blocks.parameters() if p.ndim == 2])
    accuracy = (model(X[1400:]).argmax(1) == y[1400:]).float().mean()
    print(
        f"strength {strength:g}: test accuracy {accuracy:.1%}, norm of the opened network "
        f"{dn.path_norm(net):.3g}, {(weights == 0).float().mean():.0%} of the blocks' weights are 0"
    )
