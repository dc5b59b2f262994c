"""The symbol of a network: a list of linear steps on stored tensors.

Ops describe themselves through the methods of `Symbol`, in terms of full shapes. Which positions
share an entry is worked out here, once, so that no op and no sweep has to know.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm.network import maps
from dagnorm.network.constants import Constant, Values
from dagnorm.network.contract import Contract
from dagnorm.network.position_classes import (
    Axis,
    PositionClasses,
    Reading,
    Shape,
    class_means,
    common,
    read_through,
    reshaped,
    stored_shape,
)
from dagnorm.network.readers import MeanReader, RowReader, TableReader
from dagnorm.network.rule import Rule
from dagnorm.network.windows import ENTRIES_AT_ONCE, Windows, sliding

_WORTH_AVERAGING = 2**18  # multiplications saved


@dataclass(frozen=True, eq=False)
class Gate:
    """A factor that stands for a nonlinearity, and so depends on the question asked."""

    value: Callable[[Rule, Values], Tensor | float]
    shape: Shape = ()
    depth: int = 1
    activation: bool = True  # otherwise a maximum


Factor = float | Tensor | Constant | Gate


@dataclass(eq=False, slots=True)
class Term:
    """``map(mass of the source step, abs(factor)**q)``."""

    source: int
    map: maps.Map
    factor: Factor | None = None


class LinearStep(NamedTuple):
    """The sum of its terms, or their concatenation along an axis. A source has no terms."""

    axes: PositionClasses
    stored: Shape
    terms: tuple[Term, ...] = ()
    axis: int | None = None


def factor_value(factor: Any, rule: Rule, values: Values) -> Tensor | float:
    """Return the signed weights that a factor has now."""
    if isinstance(factor, Constant):
        return values[factor]
    return factor.value(rule, values) if isinstance(factor, Gate) else factor


class Symbol:
    """Steps in topological order. A *site* is the index of one; site 0 is the constant input.

    ``gain_classes`` names, for some nodes, the positions whose gain is equal. Averaging masses over
    those changes neither the total nor its gradient, and can spare most of a product. The masses
    of later neurons are then only averages.
    """

    CONSTANT = 0

    def __init__(self, device: torch.device, gain_classes: Mapping[Any, PositionClasses]) -> None:
        self.device, self.gain_classes = device, gain_classes
        self.steps = [LinearStep((), ())]
        self._known: dict[tuple[Any, ...], Any] = {}  # deep models repeat the same few shapes
        self._joined: dict[tuple[int, ...], int] = {}

    @cached_property
    def _weighted_terms(self) -> list[Term]:
        return [term for step in self.steps for term in step.terms if term.factor is not None]

    @cached_property
    def last_reads(self) -> list[list[int]]:
        """For each step, the sites that no later one reads."""
        last = {term.source: site for site, step in enumerate(self.steps) for term in step.terms}
        found: list[list[int]] = [[] for _ in self.steps]
        for source, site in last.items():
            found[site].append(source)
        return found

    def factors(self, rule: Rule, values: Values) -> dict[Term, Tensor | float]:
        """Return the signed weights that each term has now."""
        return {term: factor_value(term.factor, rule, values) for term in self._weighted_terms}

    def axes(self, site: int) -> PositionClasses:
        return self.steps[site].axes

    def source(self, axes: PositionClasses) -> int:
        return self._append(axes)

    def combine(self, shape: Shape, links: Sequence[tuple[int, Factor]]) -> int:
        """Sum sites, each times a factor. Sites and factors broadcast to ``shape``."""
        operands = tuple([(self.steps[s].axes, getattr(f, "shape", ())) for s, f in links])
        axes, inputs = self._once(_summed_axes, shape, operands)
        terms = [
            Term(self._refined(site, finer), scale, None if _is_one(factor) else factor)
            for (site, factor), (finer, scale) in zip(links, inputs, strict=True)
        ]
        if any(own for own, _ in operands):
            return self._append(axes, *terms)
        weights = operands[0][1]  # the constant alone has no axes to give the result
        flat = self._append(axes[len(shape) - len(weights) :], *terms)
        return self._append(axes, Term(flat, maps.View(weights, stored_shape(axes))))

    def stencil(
        self,
        site: int,
        axis: int,
        windows: Windows,
        weights: NDArray[np.float64] | None = None,
        *,
        maximum: bool = False,
    ) -> int:
        """Along ``axis``, sum each window, times ``weights`` of shape (outputs, taps or 1)."""
        axes, source = list(self.axes(site)), self.steps[site].stored
        axes[axis], reading = read_through(axes[axis], windows, weights)
        reader = TableReader((source[axis],), [reading], self.device)
        target, factor = stored_shape(tuple(axes)), None
        if weights is None and windows.width == 1:
            return self._append(
                tuple(axes), Term(site, maps.Gather(source, target, [axis], reader))
            )
        if weights is not None:
            factor = torch.as_tensor(weights[reading.chosen, :, None], device=self.device)
        kind = maps.WindowMaximum if maximum else maps.WindowSum
        return self._append(tuple(axes), Term(site, kind(source, target, axis, reader), factor))

    def contract(
        self,
        site: int,
        axis: int,
        weight: Constant,
        groups: int,
        windows: tuple[Windows, ...],
        gains: PositionClasses | None,
    ) -> int:
        """Mix the channels on ``axis``, while the last axes are read through ``windows``."""
        own = self.axes(site)
        own = (*own[:axis], Axis.whole(own[axis].size), *own[axis + 1 :])
        inputs = own[:axis] + own[axis + 1 :]
        kept = (sliding(a.size, a.size, 1, 1, 0, 1) for a in inputs[: len(inputs) - len(windows)])
        windows = (*kept, *windows)
        outputs, reader = self._once(self._reader, inputs, windows)
        if gains:
            pairs = zip(outputs, gains[:axis] + gains[axis + 1 :], strict=True)
            fewest = tuple(min(pair, key=lambda a: a.count) for pair in pairs)
            worth = _worth_averaging(inputs, outputs, fewest, weight.shape, groups)
            if worth and (means := self._once(_means, inputs, windows, fewest, self.device)):
                outputs, reader = fewest, means
        axes = (*outputs[:axis], Axis.whole(weight.shape[0]), *outputs[axis:])
        shapes = stored_shape(own), stored_shape(axes)
        product = self._once(Contract, *shapes, axis, weight.shape, groups, reader)
        return self._append(axes, Term(self._refined(site, own), product, weight))

    def reshape(self, site: int, shape: Shape) -> int:
        before, after = reshaped(self.axes(site), shape)
        view = maps.View(stored_shape(before), stored_shape(after))
        return self._append(after, Term(self._refined(site, before), view))

    def permute(self, site: int, order: Sequence[int]) -> int:
        axes = self.axes(site)
        return self._append(tuple(axes[i] for i in order), Term(site, maps.Transpose(order)))

    def concatenate(self, sites: Sequence[int], axis: int) -> int:
        key = (axis, *sites)
        if key[:-1] in self._joined:  # a growing list, as in a DenseNet, is not joined anew
            sites = [self._joined[key[:-1]], sites[-1]]
        operands = [self.axes(site) for site in sites]
        shared = [
            own[0] if i == axis else self._once(common, own, own[0].size)
            for i, own in enumerate(zip(*operands, strict=True))
        ]
        terms, classes, start = [], [], 0
        for site, axes in zip(sites, operands, strict=True):
            shared[axis] = own = axes[axis]
            part = maps.Part(axis, start, own.count)
            terms.append(Term(self._refined(site, tuple(shared)), part))
            classes.append(own.classes + start)
            start += own.count
        shared[axis] = Axis.of_index(np.concatenate(classes), start)
        self._joined[key] = self._append(tuple(shared), *terms, axis=axis)
        return self._joined[key]

    def total(self, sites: Sequence[int]) -> int:
        """The sum of every neuron of the sites."""
        return self._append((), *(Term(s, maps.Total(self.axes(s), self.device)) for s in sites))

    def _refined(self, site: int, axes: PositionClasses) -> int:
        """Store a site under finer classes."""
        old = self.steps[site].axes
        if old == axes:
            return site
        return self._append(axes, Term(site, self._once(_refinement, old, axes, self.device)))

    def _reader(
        self, inputs: PositionClasses, windows: Sequence[Windows]
    ) -> tuple[PositionClasses, RowReader]:
        """Return the classes of the outputs of windows along each axis, and what reads them."""
        pairs = list(zip(inputs, windows, strict=True))
        if all(own is sliding(axis.size, axis.size, 1, 1, 0, 1) for axis, own in pairs):
            return inputs, RowReader()
        outputs, readings = zip(*(self._once(read_through, *pair) for pair in pairs), strict=True)
        return outputs, TableReader(stored_shape(inputs), readings, self.device)

    def _once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        key = (function.__name__, *arguments)  # a bound method would keep the symbol in a cycle
        if (found := self._known.get(key)) is None:
            found = self._known[key] = function(*arguments)
        return found

    def _append(self, axes: PositionClasses, *terms: Term, axis: int | None = None) -> int:
        self.steps.append(LinearStep(axes, stored_shape(axes), terms, axis))
        return len(self.steps) - 1


def _is_one(factor: Factor) -> bool:
    return isinstance(factor, float) and factor == 1


def _summed_axes(
    shape: Shape, operands: Sequence[tuple[PositionClasses, Shape]]
) -> tuple[PositionClasses, list[tuple[PositionClasses, maps.Scale]]]:
    """Return the classes of a sum, and for each operand the classes that it needs and its map."""
    given = {own for own, _ in operands if own} or {tuple(map(Axis.flat, shape))}
    axes = list(map(common, zip(*given, strict=True), shape))
    for _, weights in operands:
        for i, size in enumerate(weights, -len(weights)):
            if size > 1:
                axes[i] = Axis.whole(size)
    inputs = []
    for own, weights in operands:
        finer = tuple([new if old.count > 1 else old for old, new in zip(own, axes, strict=False)])
        inputs.append((finer, maps.Scale(stored_shape(finer), weights)))
    return tuple(axes), inputs


def _refinement(old: PositionClasses, new: PositionClasses, device: torch.device) -> maps.Map:
    changed = [i for i, (a, b) in enumerate(zip(old, new, strict=True)) if a.count < b.count]
    if not changed:
        return maps.Map()
    readings = [Reading.picking(old[i].classes[new[i].representatives]) for i in changed]
    reader = TableReader(tuple(old[i].count for i in changed), readings, device)
    return maps.Gather(stored_shape(old), stored_shape(new), changed, reader)


def _worth_averaging(
    inputs: PositionClasses,
    fine: PositionClasses,
    coarse: PositionClasses,
    weights: Shape,
    groups: int,
) -> bool:
    """For each weight, a product costs one multiplication a position, and the means some more."""
    read, before, after = (math.prod(stored_shape(axes)) for axes in (inputs, fine, coarse))
    saved = 0.8 * before - after * (1 + read * groups / weights[0])
    fits = after * read * math.prod(weights[2:]) <= ENTRIES_AT_ONCE
    return fits and saved * math.prod(weights) > _WORTH_AVERAGING


def _means(
    inputs: PositionClasses,
    windows: Sequence[Windows],
    outputs: PositionClasses,
    device: torch.device,
) -> MeanReader | None:
    means: Any = list(map(class_means, inputs, windows, outputs))
    return None if any(along is None for along in means) else MeanReader(means, device)
