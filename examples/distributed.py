"""The penalty and the proximal optimiser under DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Plain ``python`` runs one process on the joined batches, and ends with the same weights. The penalty
depends on the weights alone, so every rank computes the same one and it needs no communication.
"""

import argparse
import os

import torch
from torch import distributed, nn

import dagnorm as dn


def train(rank: int, ranks: int, *, proximal: bool) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 1)).double()
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    penalty = dn.PathPenalty(wrapped, (20,))
    if proximal:
        optimiser = dn.ProximalAdam(wrapped.parameters(), penalty, strength=2e-3, lr=0.02)
    else:
        optimiser = torch.optim.Adam(wrapped.parameters(), lr=0.02)
    for _ in range(150):
        x = torch.randn(128, 20, dtype=torch.float64)[rank::ranks]
        loss = (wrapped(x) - x[:, :1].abs()).square().mean() / 2
        optimiser.zero_grad()
        (loss if proximal else loss + 2e-3 * penalty()).backward()
        optimiser.step()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", metavar="FILE", help="write both models' weights here")
    destination = parser.parse_args().save
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        distributed.init_process_group("gloo")
    models = {"penalty": train(rank, ranks, proximal=False)}
    models["proximal"] = train(rank, ranks, proximal=True)
    if rank == 0:
        for name, model in models.items():
            zeros = sum(int((p == 0).sum()) for p in model.parameters())
            print(f"{name}: norm {dn.weighted_path_norm(model, (20,))}, {zeros} weights are zero")
        if destination:
            torch.save({name: model.state_dict() for name, model in models.items()}, destination)
    if ranks > 1:
        distributed.destroy_process_group()
