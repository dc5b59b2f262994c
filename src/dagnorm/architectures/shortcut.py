"""The shortcut network of Assumption 2, and its cases ResNet and DenseNet (equations 3, 4)."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm._common.errors import DagnormError
from dagnorm.architectures.base import Architecture, check_size, check_sizes


class Copy(nn.Module):
    """The fixed map ``S_l``: entry ``i`` goes to ``positions[i]``, and the other entries are 0."""

    gather: Tensor | None

    def __init__(self, before: int, after: int, positions: Sequence[int] | None) -> None:
        super().__init__()
        if after < before:
            raise DagnormError(
                f"A state of {before} entries cannot be copied into one of {after}. "
                "Give states that never shrink."
            )
        leading = np.arange(before)
        chosen = leading if positions is None else np.asarray(positions)
        unused = np.setdiff1d(np.arange(after), chosen) if chosen.dtype.kind in "iu" else None
        if unused is None or chosen.shape != (before,) or len(unused) != after - before:
            raise DagnormError(
                f"A shortcut from {before} entries to {after} must list {before} different "
                f"positions from 0 to {after - 1}: where each entry is copied to."
            )
        self.positions: tuple[int, ...] = tuple(chosen.tolist())
        self.padding = after - before
        gather = None  # padding alone is enough if every entry keeps its place
        if (chosen != leading).any():
            gather = torch.from_numpy(np.argsort(np.concatenate([chosen, unused])))
        self.register_buffer("gather", gather, persistent=False)

    def forward(self, h: Tensor) -> Tensor:
        if self.padding:
            h = nn.functional.pad(h, (0, self.padding))
        return h if self.gather is None else h[..., self.gather]


class ShortcutNetwork(Architecture):
    """The general network with shortcuts, of which `ResNet` and `DenseNet` are special cases.

    It computes ``h_0 = V x``, ``h_l = S_l h_{l−1} + U_l relu(W_l h_{l−1})`` and ``f = u · h_L``.
    ``S_l`` is a fixed copy. ``U[l]`` adds to the last ``U[l].out_features`` entries of the state:
    all of them, except in a `DenseNet`, where it writes only the new ones.

    Args:
        d: The number of inputs.
        states: The sizes of the states ``h_0`` to ``h_L``, which must not shrink.
        widths: The number of ReLUs in each of the L blocks.
        shortcuts: ``shortcuts[l][i]`` is the position to which block ``l`` copies entry ``i``. By
            default each entry keeps its place.
        bias: Whether every trainable map has a bias. The paper's have none.
        outputs: The number of outputs.
    """

    def __init__(
        self,
        d: int,
        states: Iterable[int],
        widths: Iterable[int],
        *,
        shortcuts: Sequence[Sequence[int] | None] | None = None,
        bias: bool = True,
        outputs: int = 1,
    ) -> None:
        super().__init__(d, bias, outputs)
        self.states, self.widths = check_sizes("states", states), check_sizes("widths", widths)
        blocks = len(self.widths)
        shortcuts = [None] * blocks if shortcuts is None else shortcuts
        if len(self.states) != blocks + 1 or len(shortcuts) != blocks:
            raise DagnormError(
                f"{blocks} widths need {blocks + 1} states and {blocks} shortcuts, not "
                f"{len(self.states)} and {len(shortcuts)}. Give a state before each block and "
                "one after the last."
            )
        self.V = nn.Linear(self.d, self.states[0], bias)
        self.W, self.U, self.S = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for (before, after), width, positions in zip(
            pairwise(self.states), self.widths, shortcuts, strict=True
        ):
            self.W.append(nn.Linear(before, width, bias))
            self.U.append(nn.Linear(width, self._branch_size(before, after), bias))
            self.S.append(Copy(before, after, positions))
        self.u = nn.Linear(self.states[-1], self.outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        h = self.V(x)
        for W, U, S in zip(self.W, self.U, self.S, strict=True):
            h = self._next_state(S, h, U(torch.relu(W(h))))
        return self.u(h)

    def _branch_size(self, before: int, after: int) -> int:
        """Return the number of outputs of U, in a block between states of these sizes."""
        return after

    def _next_state(self, S: nn.Module, h: Tensor, branch: Tensor) -> Tensor:
        return S(h) + branch


class ResNet(ShortcutNetwork):
    """A residual network: ``h_l = h_{l−1} + U_l relu(W_l h_{l−1})`` (equation 3).

    Args:
        d: The number of inputs.
        state: The size D of every state ``h_l``.
        width: The number m of ReLUs in each block.
        blocks: The number L of blocks.
        bias: Whether every trainable map has a bias. The paper's have none.
        outputs: The number of outputs.
    """

    def __init__(
        self, d: int, state: int, width: int, blocks: int, *, bias: bool = True, outputs: int = 1
    ) -> None:
        state = check_size("state", state)
        width = check_size("width", width)
        blocks = check_size("blocks", blocks)
        super().__init__(d, [state] * (blocks + 1), [width] * blocks, bias=bias, outputs=outputs)


class DenseNet(ShortcutNetwork):
    """A densely connected network: ``h_l = (h_{l−1}, U_l relu(W_l h_{l−1}))`` (equation 4).

    Args:
        d: The number of inputs.
        state: The size k0 of the first state ``h_0``.
        growth: The number k of entries that each block appends to the state.
        width: The paper's m. Block l, counted from 1, has ``l · width`` ReLUs.
        blocks: The number L of blocks.
        bias: Whether every trainable map has a bias. The paper's have none.
        outputs: The number of outputs.
    """

    def __init__(
        self,
        d: int,
        state: int,
        growth: int,
        width: int,
        blocks: int,
        *,
        bias: bool = True,
        outputs: int = 1,
    ) -> None:
        state = check_size("state", state)
        growth = check_size("growth", growth)
        width = check_size("width", width)
        blocks = check_size("blocks", blocks)
        states = [state + block * growth for block in range(blocks + 1)]
        widths = [block * width for block in range(1, blocks + 1)]
        super().__init__(d, states, widths, bias=bias, outputs=outputs)

    def _branch_size(self, before: int, after: int) -> int:
        return after - before

    def _next_state(self, S: nn.Module, h: Tensor, branch: Tensor) -> Tensor:
        return torch.cat([h, branch], dim=-1)
