"""The symbol of a network: a list of linear steps on stored tensors.

Ops describe themselves through the methods of `Symbol`, in terms of full shapes. Which positions
share an entry is worked out here, once, so that no op and no sweep has to know.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm.network import maps
from dagnorm.network.constants import Constant, Values
from dagnorm.network.position_classes import (
    Axis,
    Indices,
    PositionClasses,
    Shape,
    common,
    read_through,
    stored_shape,
)
from dagnorm.network.rule import Rule


@dataclass(frozen=True, eq=False)
class Gate:
    """A factor that stands for a nonlinearity, and so depends on the question asked."""

    value: Callable[[Rule, Values], Tensor | float]
    shape: Shape = ()
    depth: int = 1
    activation: bool = True  # otherwise a maximum


Factor = float | Tensor | Constant | Gate


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """``map(mass of the source step, abs(factor)**q)``."""

    source: int
    map: maps.Map
    factor: Factor | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """The sum of its terms, or their concatenation along an axis. A source has no terms."""

    axes: PositionClasses
    terms: tuple[Term, ...] = ()
    axis: int | None = None


def factor_value(factor: Factor, rule: Rule, values: Values) -> Tensor | float:
    """Return the signed weights that a factor has now."""
    if isinstance(factor, Constant):
        return values[factor]
    return factor.value(rule, values) if isinstance(factor, Gate) else factor


class Symbol:
    """Steps in topological order. A *site* is the index of one; site 0 is the constant input."""

    CONSTANT = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps = [Step(())]

    def axes(self, site: int) -> PositionClasses:
        return self.steps[site].axes

    def source(self, axes: PositionClasses) -> int:
        return self._append(axes)

    def combine(self, shape: Shape, links: Sequence[tuple[int, Factor]]) -> int:
        """Sum sites, each times a factor. Sites and factors broadcast to ``shape``."""
        operands = [self.axes(site) for site, _ in links]
        shapes = [getattr(factor, "shape", ()) for _, factor in links]
        axes = tuple(
            Axis.whole(size)
            if any(len(own) >= -i and own[i] > 1 for own in shapes)
            else common([own[i] for own in operands if own], size)
            for i, size in enumerate(shape, -len(shape))
        )
        terms = []
        for (site, factor), own, weights in zip(links, operands, shapes, strict=True):
            finer = (new if old.count > 1 else old for old, new in zip(own, axes, strict=False))
            site = self._refined(site, tuple(finer))
            terms.append(Term(site, maps.Scale(self._stored(site), weights), factor))
        if not any(operands):  # the constant alone has no axes to give the result
            flat = self._append(axes[len(shape) - len(shapes[0]) :], *terms)
            return self._moved(flat, axes, maps.View(shapes[0], stored_shape(axes)))
        return self._append(axes, *terms)

    def stencil(
        self,
        site: int,
        axis: int,
        taps: Indices,
        weights: NDArray[np.float64],
        *,
        maximum: bool = False,
    ) -> int:
        """Along ``axis``, give position ``o`` the sum of ``weights[o] · x[taps[o]]``."""
        axes = list(self.axes(site))
        axes[axis], table = read_through(axes[axis], taps, weights)
        factor = torch.as_tensor(weights[axes[axis].representatives].T, device=self.device)
        stencil = (maps.WindowMaximum if maximum else maps.WindowSum)(
            self._stored(site), axis, table, self.device
        )
        return self._append(tuple(axes), Term(site, stencil, factor))

    def contract(
        self, site: int, axis: int, weight: Constant, groups: int, taps: Sequence[Indices]
    ) -> int:
        """Mix the channels on ``axis``, while the last axes are read through ``taps``."""
        axes = list(self.axes(site))
        axes[axis] = Axis.whole(axes[axis].size)
        site = self._refined(site, tuple(axes))
        others = axes[:axis] + axes[axis + 1 :]
        kept = len(others) - len(taps)
        read = [(own, np.arange(own.count)[:, None]) for own in others[:kept]]
        read += map(read_through, others[kept:], taps)
        tables = [table for _, table in read]
        product = maps.Contract(self._stored(site), axis, weight.shape, groups, tables, self.device)
        axes = [own for own, _ in read]
        axes.insert(axis, Axis.whole(groups * product.matrix[1]))
        return self._append(tuple(axes), Term(site, product, weight))

    def reshape(self, site: int, shape: Shape) -> int:
        """Axes that come through whole keep their classes. Merged or split ones lose them."""
        axes = self.axes(site)
        before, after = _places([axis.size for axis in axes]), _places(shape)
        kept = {place: axis for place, axis in zip(before, axes, strict=True) if place in after}
        site = self._refined(site, tuple(kept.get(p) or Axis.whole(p[1]) for p in before))
        axes = tuple(kept.get(place) or Axis.whole(place[1]) for place in after)
        return self._moved(site, axes, maps.View(self._stored(site), stored_shape(axes)))

    def permute(self, site: int, order: Sequence[int]) -> int:
        axes = self.axes(site)
        return self._moved(site, tuple(axes[i] for i in order), maps.Transpose(order))

    def concatenate(self, sites: Sequence[int], axis: int) -> int:
        operands = [self.axes(site) for site in sites]
        shared = [
            own[0] if i == axis else common(own, own[0].size)
            for i, own in enumerate(zip(*operands, strict=True))
        ]
        terms, classes, start = [], [], 0
        for site, axes in zip(sites, operands, strict=True):
            shared[axis] = own = axes[axis]
            terms.append(
                Term(self._refined(site, tuple(shared)), maps.Part(axis, start, own.count))
            )
            classes.append(own.classes + start)
            start += own.count
        index = np.concatenate(classes)
        shared[axis] = Axis(len(index), start, index)
        return self._append(tuple(shared), *terms, axis=axis)

    def total(self, sites: Sequence[int]) -> int:
        """The sum of every neuron of the sites."""
        return self._append((), *(Term(s, maps.Total(self.axes(s), self.device)) for s in sites))

    def _refined(self, site: int, axes: PositionClasses) -> int:
        """Store a site under finer classes."""
        old = self.axes(site)
        changed = [i for i, (a, b) in enumerate(zip(old, axes, strict=True)) if a.count < b.count]
        if not changed:
            return site
        pairs = zip(old[changed[0] :], axes[changed[0] :], strict=True)
        tables = [coarse.classes[fine.representatives][:, None] for coarse, fine in pairs]
        return self._moved(site, axes, maps.Gather(self._stored(site), tables, self.device))

    def _stored(self, site: int) -> Shape:
        return stored_shape(self.axes(site))

    def _moved(self, site: int, axes: PositionClasses, map: maps.Map) -> int:
        return self._append(axes, Term(site, map))

    def _append(self, axes: PositionClasses, *terms: Term, axis: int | None = None) -> int:
        self.steps.append(Step(axes, terms, axis))
        return len(self.steps) - 1


def _places(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Name each axis by the number of blocks before it and its size, which a reshape keeps."""
    return list(zip(accumulate(shape, mul, initial=1), shape, strict=False))
