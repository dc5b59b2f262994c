"""Several networks of one layout, run together in batched matrix products.

At the sizes that tables need, the cost of a training step is mostly the overhead of each call
into torch. So the members share every call, all weights lie in one tensor, and the backward
pass is written out, which also gives the thresholds when it runs on the symbol.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dagnorm.trainer.spec import INPUT, OUTPUT, NetworkSpec

_CHUNK_ROWS = 4096


class Stack:
    """``flat`` holds one member in each row. ``pairs`` views it as each layer's weight and bias.

    Values have the shape (members, neurons, rows).
    """

    def __init__(self, layout: NetworkSpec, flat: Tensor) -> None:
        self.layout, self.flat = layout, flat
        pieces = flat.split([rows * columns for rows, columns in layout.shapes], dim=1)
        views = [p.unflatten(1, shape) for p, shape in zip(pieces, layout.shapes, strict=True)]
        self.pairs = list(zip(views[::2], views[1::2], strict=True))

    def __reduce__(self) -> tuple[type[Stack], tuple[NetworkSpec, Tensor]]:
        # A clone owns its storage, and the views are made again on the other side.
        return Stack, (self.layout, self.flat.clone())

    def __len__(self) -> int:
        return len(self.flat)

    def like(self, flat: Tensor) -> Stack:
        return Stack(self.layout, flat)

    def forward(self, x: Tensor, base: float | None = None) -> tuple[Tensor, list[Tensor]]:
        """Return the output on ``x`` (rows, d), and what each layer read.

        Given a ``base``, each ReLU becomes multiplication by it.
        """
        values, reads = {INPUT: x.T.expand(len(self), -1, -1)}, []
        for layer, (weight, bias) in zip(self.layout.layers, self.pairs, strict=True):
            reads.append(values[layer.source])
            z = torch.baddbmm(bias, weight, reads[-1])
            if layer.relu:
                z = z.relu_() if base is None else z.mul_(base)
            if layer.rows.start:
                z = torch.cat([values[layer.target], z], dim=1)
            elif layer.target in values:
                z += values[layer.target]
            values[layer.target] = z
        return values[OUTPUT], reads

    def backward(
        self, slope: Tensor, reads: list[Tensor], into: Stack, base: float | None = None
    ) -> None:
        """Write the gradient ``into`` a stack, given the ``slope`` at the output of `forward`."""
        slopes = {OUTPUT: slope}
        for i in reversed(range(len(reads))):
            layer, weight = self.layout.layers[i], self.pairs[i][0]
            slope = slopes[layer.target]
            if slope.shape[1] != layer.fan_out:
                slope = slope[:, layer.rows]
            if layer.relu:  # the next layer is the one that read its values
                slope = _through_relu(slope, reads[i + 1], 0) if base is None else slope * base
            into.pairs[i][0].copy_(torch.bmm(slope, reads[i].mT))
            torch.sum(slope, 2, keepdim=True, out=into.pairs[i][1])
            if layer.source != INPUT:
                slope = weight.mT * slope if layer.fan_out == 1 else torch.bmm(weight.mT, slope)
                if layer.source in slopes:
                    slope += slopes[layer.source][:, : layer.fan_in]
                slopes[layer.source] = slope

    def predict(self, x: Tensor) -> Tensor:
        """Return each member's output on any number of rows, as (members, rows)."""
        return torch.cat([self.forward(rows)[0][:, 0] for rows in x.split(_CHUNK_ROWS)], dim=1)

    def measure(self, base: float, thresholds: Stack) -> Tensor:
        """Return each member's path norm, and write ``∂P/∂|w|`` into ``thresholds``."""
        symbol = self.like(self.flat.abs())
        norms, masses = symbol.forward(self.flat.new_ones(1, self.layout.d), base)
        symbol.backward(torch.ones_like(norms), masses, thresholds, base)
        return norms.flatten()

    def norm(self, base: float) -> float:
        """Return the path norm of a stack of one."""
        return float(self.measure(base, self.blank()))

    def blank(self) -> Stack:
        return self.like(torch.zeros_like(self.flat))


_through_relu = torch.ops.aten.threshold_backward.default
