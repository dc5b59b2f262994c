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

    layout: PositionClasses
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

    def layout(self, site: int) -> PositionClasses:
        return self.steps[site].layout

    def source(self, layout: PositionClasses) -> int:
        return self._append(layout)

    def combine(self, shape: Shape, links: Sequence[tuple[int, Factor]]) -> int:
        """Sum sites, each times a factor. Sites and factors broadcast to ``shape``."""
        layouts = [self.layout(site) for site, _ in links]
        shapes = [getattr(factor, "shape", ()) for _, factor in links]
        layout = tuple(
            Axis.whole(size)
            if any(len(own) >= -i and own[i] > 1 for own in shapes)
            else common([own[i] for own in layouts if own], size)
            for i, size in enumerate(shape, -len(shape))
        )
        terms = []
        for (site, factor), own, weights in zip(links, layouts, shapes, strict=True):
            finer = (new if old.count > 1 else old for old, new in zip(own, layout, strict=False))
            site = self._refined(site, tuple(finer))
            terms.append(Term(site, maps.Scale(self._stored(site), weights), factor))
        if not any(layouts):  # the constant alone has no axes to give the result
            flat = self._append(layout[len(shape) - len(shapes[0]) :], *terms)
            return self._moved(flat, layout, maps.Reshape(shapes[0], stored_shape(layout)))
        return self._append(layout, *terms)

    def stencil(self, site: int, axis: int, taps: Indices, weights: NDArray[np.float64]) -> int:
        """Along ``axis``, give position ``o`` the sum of ``weights[o] · x[taps[o]]``."""
        layout = list(self.layout(site))
        layout[axis], table = read_through(layout[axis], taps, weights)
        factor = torch.as_tensor(weights[layout[axis].representatives].T, device=self.device)
        stencil = maps.Stencil(self._stored(site), axis, table, self.device)
        return self._append(tuple(layout), Term(site, stencil, factor))

    def contract(
        self, site: int, axis: int, weight: Constant, groups: int, taps: Sequence[Indices]
    ) -> int:
        """Mix the channels on ``axis``, while the last axes are read through ``taps``."""
        layout = list(self.layout(site))
        layout[axis] = Axis.whole(layout[axis].size)
        site = self._refined(site, tuple(layout))
        others = layout[:axis] + layout[axis + 1 :]
        kept = len(others) - len(taps)
        read = [(own, np.arange(own.count)[:, None]) for own in others[:kept]]
        read += map(read_through, others[kept:], taps)
        tables = [table for _, table in read]
        product = maps.Contract(self._stored(site), axis, weight.shape, groups, tables, self.device)
        layout = [own for own, _ in read]
        layout.insert(axis, Axis.whole(groups * product.matrix[1]))
        return self._append(tuple(layout), Term(site, product, weight))

    def reshape(self, site: int, shape: Shape) -> int:
        """Axes that come through whole keep their classes. Merged or split ones lose them."""
        layout = self.layout(site)
        before, after = _places([axis.size for axis in layout]), _places(shape)
        kept = {place: axis for place, axis in zip(before, layout, strict=True) if place in after}
        site = self._refined(site, tuple(kept.get(p) or Axis.whole(p[1]) for p in before))
        layout = tuple(kept.get(place) or Axis.whole(place[1]) for place in after)
        return self._moved(site, layout, maps.Reshape(self._stored(site), stored_shape(layout)))

    def permute(self, site: int, order: Sequence[int]) -> int:
        layout = self.layout(site)
        return self._moved(site, tuple(layout[i] for i in order), maps.Permute(order))

    def concatenate(self, sites: Sequence[int], axis: int) -> int:
        layouts = [self.layout(site) for site in sites]
        shared = [
            own[0] if i == axis else common(own, own[0].size)
            for i, own in enumerate(zip(*layouts, strict=True))
        ]
        terms, classes, start = [], [], 0
        for site, layout in zip(sites, layouts, strict=True):
            shared[axis] = own = layout[axis]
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
        return self._append((), *(Term(s, maps.Total(self.layout(s), self.device)) for s in sites))

    def _refined(self, site: int, layout: PositionClasses) -> int:
        """Store a site under finer classes."""
        old = self.layout(site)
        changed = [i for i, (a, b) in enumerate(zip(old, layout, strict=True)) if a.count < b.count]
        if not changed:
            return site
        pairs = zip(old[changed[0] :], layout[changed[0] :], strict=True)
        tables = [coarse.classes[fine.representatives][:, None] for coarse, fine in pairs]
        return self._moved(site, layout, maps.Gather(self._stored(site), tables, self.device))

    def _stored(self, site: int) -> Shape:
        return stored_shape(self.layout(site))

    def _moved(self, site: int, layout: PositionClasses, map: maps.Map) -> int:
        return self._append(layout, Term(site, map))

    def _append(self, layout: PositionClasses, *terms: Term, axis: int | None = None) -> int:
        self.steps.append(Step(layout, terms, axis))
        return len(self.steps) - 1


def _places(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Name each axis by the number of blocks before it and its size, which a reshape keeps."""
    return list(zip(accumulate(shape, mul, initial=1), shape, strict=False))
