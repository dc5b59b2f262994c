"""The fit routine: proximal Adam on equation 25, for a stack of any architecture."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm.optim.proximal import proximal_step
from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.stack import Stack
from dagnorm.trainer.surgery import mean_network, revive

_REFRESH = 8  # steps between new thresholds, which move slowly
_WARM_UP = 10


@contextmanager
def repeatable() -> Iterator[None]:
    """Compute on one thread and without autocast, so that sums are taken in one order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Problem:
    """``J = R_S + λ P/√n`` on features in [−1, 1] and labels in [−1/2, 1/2].

    The members learn ``y / spread``, which has variance 1 and so suits one learning rate on
    every table. That divides J by ``spread²`` and leaves its minimisers alone.
    """

    x: NDArray[np.float32]
    y: NDArray[np.float64]
    spread: float
    n: int
    base: float
    device: str

    def tensors(self) -> tuple[Tensor, Tensor]:
        # Workers get read-only memory maps, which torch will not wrap.
        x = torch.from_numpy(np.require(self.x, requirements=["C", "W"]))
        return x.to(self.device), torch.tensor(self.y / self.spread).to(self.device, x.dtype)

    def network(self, teams: list[FoldGroup]) -> Stack:
        """Return the mean of all members, on the scale of the labels."""
        mean = mean_network([team.stack for team in teams])
        for tensor in mean.pairs[-1]:
            tensor *= self.spread
        return mean


@dataclass(frozen=True)
class FoldGroup:
    """Members that train together, on the CPU between tasks.

    Weights that are 0 in ``allowed`` stay zero. ``folds`` names the fold that each member leaves
    out, with row i in fold ``i mod fold_count``; without it every member learns from every row.
    """

    stack: Stack
    allowed: Stack
    folds: range | None = None
    fold_count: int = 1

    @classmethod
    def untrained(cls, layout: NetworkSpec, members: int, problem: Problem) -> FoldGroup:
        stack = Stack(layout, torch.zeros(members, layout.size, dtype=torch.float32))
        stack.pairs[-1][1].fill_(problem.y.mean() / problem.spread)
        return cls(stack, stack.like(torch.ones_like(stack.flat)))

    def learns_from(self, rows: Tensor) -> Tensor:
        """Mark, as (members, rows), the rows that each member trains on."""
        folds = [-1] * len(self.stack) if self.folds is None else list(self.folds)
        return rows % self.fold_count != rows.new_tensor(folds)[:, None]


def descend(
    team: FoldGroup, problem: Problem, lam: float, steps: int, seed: int, *, grow: bool = True
) -> tuple[FoldGroup, NDArray[np.float64]]:
    """Train from where the team stands, first replacing dead neurons if it may ``grow``.

    Also return the squared error, on the labels' scale, on each row that a member left out.
    """
    with repeatable():
        x, y = problem.tensors()
        generator = torch.Generator().manual_seed(seed)
        stack = team.stack.like(team.stack.flat.to(x.device, copy=True))
        allowed = team.allowed.like(team.allowed.flat.to(x.device))
        if grow:
            revive(stack, allowed, x, generator)
        gradient, thresholds = stack.blank(), stack.blank()
        strength = lam / (problem.spread * math.sqrt(problem.n))
        lr = min(max(3.2 / steps, 0.004), 0.05)  # short runs must travel as far as long ones
        state: dict[str, Any] = {}
        for step, (rows, labels, shares) in enumerate(_batches(team, x, y, steps, generator)):
            if step % _REFRESH == 0:
                stack.measure(problem.base, thresholds)
            if step % 128 == 127:
                _flush(state)
            output, reads = stack.forward(rows)
            stack.backward(output.sub_(labels).mul_(shares), reads, gradient)
            rate = lr * min(1, (step + 1) / _WARM_UP, 2 * (1 - step / steps))
            proximal_step(
                stack.flat, gradient.flat.mul_(allowed.flat), thresholds.flat, state,
                strength=strength, lr=rate, betas=(0.9, 0.99), eps=1e-8,
            )  # fmt: skip
        errors = np.zeros(len(y))
        for member, fold in enumerate(team.folds or ()):
            left_out = slice(fold, None, team.fold_count)
            output = stack.like(stack.flat[member, None]).predict(x[left_out])[0]
            predicted = np.clip(output.cpu().double().numpy() * problem.spread, -0.5, 0.5)
            errors[left_out] = (predicted - problem.y[left_out]) ** 2
        return replace(team, stack=stack.like(stack.flat.cpu())), errors


def batch_rows(n: int) -> int:
    return min(n, 128 if n < 20_000 else 256)


def _batches(
    team: FoldGroup, x: Tensor, y: Tensor, steps: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield features, labels, and each row's share in each member's loss."""
    size = batch_rows(len(x))
    while steps > 0:
        epochs = range(-(-min(steps, 64) * size // len(x)))
        order = torch.cat([torch.randperm(len(x), generator=generator) for _ in epochs])
        order = order[: min(steps, len(order) // size) * size].view(-1, size).to(x.device)
        steps -= len(order)
        for block in order.split(64):
            shares = team.learns_from(block.flatten()).to(x.dtype)
            shares /= shares.mean(1, keepdim=True).clamp(min=1e-3) * size
            shares = shares.view(len(shares), 1, -1, size).permute(2, 0, 1, 3)
            yield from zip(x[block], y[block], shares, strict=True)


def _flush(state: dict[str, Any]) -> None:
    """Zero the moments of dead weights before they decay to subnormal numbers, which are slow."""
    for name in ("exp_avg", "exp_avg_sq"):
        state[name] = torch.nn.functional.hardshrink(state[name], 1e-30)
