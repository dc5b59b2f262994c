"""The symbol of a network: a list of linear steps on stored tensors.

A *stored* tensor has one entry for each class of positions of equal mass (``position_classes``).
Ops describe themselves through the methods of `Symbol`, in terms of full shapes. Which positions
share an entry is worked out here, once, so that no op and no sweep has to know.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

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
    common_classes,
    read_through,
    reshape_classes,
    stored_shape,
)
from dagnorm.network.readers import MeanReader, RowReader, TableReader
from dagnorm.network.rule import Rule
from dagnorm.network.windows import ENTRIES_AT_ONCE, Windows, identity_windows

_T = TypeVar("_T")

_WORTH_AVERAGING = 2**18  # the multiplications that averaging must save to pay for its overhead
_COST_DISCOUNT = 0.8  # averaging must beat this share of the cost of the full product


@dataclass(frozen=True, eq=False)
class NonlinearFactor:
    """A factor that stands for a nonlinearity, and so depends on the question asked."""

    value: Callable[[Rule, Values], Tensor | float]
    shape: Shape = ()
    depth: int = 1  # how many ReLUs in a row it counts as
    activation: bool = True  # otherwise a maximum


Factor = float | Tensor | Constant | NonlinearFactor


@dataclass(eq=False, slots=True)
class Term:
    """``map(mass of the source step, abs(factor)**q)``."""

    source: int
    map: maps.SymbolMap
    factor: Factor | None = None


class LinearStep(NamedTuple):
    """The sum of its terms, or their concatenation along an axis. A source has no terms."""

    axes: PositionClasses
    stored: Shape  # the number of classes along each axis
    terms: tuple[Term, ...] = ()
    axis: int | None = None  # set for a concatenation


def factor_value(factor: Factor, rule: Rule, values: Values) -> Tensor | float:
    """Return the signed weights that a factor has now."""
    if isinstance(factor, Constant):
        return values[factor]
    if isinstance(factor, NonlinearFactor):
        return factor.value(rule, values)
    return factor


def factor_shape(factor: Factor) -> Shape:
    """Return the shape of a factor's value, which is () for a number."""
    return getattr(factor, "shape", ())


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
        self._cache: dict[tuple[Any, ...], Any] = {}  # deep models repeat the same few shapes
        self._concatenations: dict[tuple[int, ...], int] = {}

    @cached_property
    def _term_factors(self) -> list[tuple[Term, Factor]]:
        terms = (term for step in self.steps for term in step.terms)
        return [(term, term.factor) for term in terms if term.factor is not None]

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
        return {term: factor_value(factor, rule, values) for term, factor in self._term_factors}

    def axes(self, site: int) -> PositionClasses:
        """Return the classes along each axis of a site."""
        return self.steps[site].axes

    def source(self, axes: PositionClasses) -> int:
        """Add a step whose mass is given from outside. Like those below, return its site."""
        return self._append(axes)

    def combine(self, shape: Shape, links: Sequence[tuple[int, Factor]]) -> int:
        """Sum sites, each times a factor. Sites and factors broadcast to ``shape``."""
        operands = tuple([(self.steps[site].axes, factor_shape(factor)) for site, factor in links])
        axes, inputs = self._cached(_classes_of_sum, shape, operands)
        terms = [
            Term(self._refine(site, finer), multiply, None if _is_one(factor) else factor)
            for (site, factor), (finer, multiply) in zip(links, inputs, strict=True)
        ]
        if any(source_axes for source_axes, _ in operands):
            return self._append(axes, *terms)
        # Only the constant input is read. It has no axes, so the sum has those of its factor, and
        # a view adds the missing ones.
        weights = operands[0][1]
        bias = self._append(axes[len(shape) - len(weights) :], *terms)
        return self._append(axes, Term(bias, maps.View(weights, stored_shape(axes))))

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
        """Mix the channels on ``axis``, while the last axes are read through ``windows``.

        ``gains`` holds the result's classes of equal gain, if masses may be averaged over them.
        """
        given = self.axes(site)
        before, after = given[:axis], given[axis + 1 :]
        source = (*before, Axis.distinct(given[axis].size), *after)

        # The other axes are positions. Those without windows of their own pass through.
        inputs = before + after
        passing = inputs[: len(inputs) - len(windows)]
        windows = (*(identity_windows(along.size) for along in passing), *windows)
        outputs, reader = self._cached(self._window_reader, inputs, windows)

        if gains:
            pairs = zip(outputs, gains[:axis] + gains[axis + 1 :], strict=True)
            fewest = tuple(min(pair, key=lambda along: along.count) for pair in pairs)
            if _worth_averaging(inputs, outputs, fewest, weight.shape, groups):
                means = self._cached(_mean_reader, inputs, windows, fewest, self.device)
                if means is not None:
                    outputs, reader = fewest, means

        target = (*outputs[:axis], Axis.distinct(weight.shape[0]), *outputs[axis:])
        shapes = stored_shape(source), stored_shape(target)
        product = self._cached(Contract, *shapes, axis, weight.shape, groups, reader)
        return self._append(target, Term(self._refine(site, source), product, weight))

    def reshape(self, site: int, shape: Shape) -> int:
        before, after = reshape_classes(self.axes(site), shape)
        view = maps.View(stored_shape(before), stored_shape(after))
        return self._append(after, Term(self._refine(site, before), view))

    def permute(self, site: int, order: Sequence[int]) -> int:
        axes = self.axes(site)
        return self._append(tuple(axes[i] for i in order), Term(site, maps.Transpose(order)))

    def concatenate(self, sites: Sequence[int], axis: int) -> int:
        """Join sites along an axis."""
        key = (axis, *sites)
        # A DenseNet joins the same list again with one more item. Reuse the earlier result.
        if key[:-1] in self._concatenations:
            sites = [self._concatenations[key[:-1]], sites[-1]]
        operands = [self.axes(site) for site in sites]
        axes = [
            along[0] if i == axis else self._cached(common_classes, along, along[0].size)
            for i, along in enumerate(zip(*operands, strict=True))
        ]
        terms, classes, start = [], [], 0
        for site, operand in zip(sites, operands, strict=True):
            piece = operand[axis]
            axes[axis] = piece
            terms.append(Term(self._refine(site, tuple(axes)), maps.Part(axis, start, piece.count)))
            classes.append(piece.classes + start)
            start += piece.count
        axes[axis] = Axis.of_index(np.concatenate(classes), start)
        self._concatenations[key] = self._append(tuple(axes), *terms, axis=axis)
        return self._concatenations[key]

    def total(self, sites: Sequence[int]) -> int:
        """Sum every neuron of the sites."""
        return self._append((), *(Term(s, maps.Total(self.axes(s), self.device)) for s in sites))

    def _refine(self, site: int, axes: PositionClasses) -> int:
        """Store a site under finer classes."""
        old = self.steps[site].axes
        if old == axes:
            return site
        return self._append(axes, Term(site, self._cached(_refinement, old, axes, self.device)))

    def _window_reader(
        self, inputs: PositionClasses, windows: Sequence[Windows]
    ) -> tuple[PositionClasses, RowReader]:
        """Return the classes of the outputs of windows along each axis, and what reads them."""
        pairs = list(zip(inputs, windows, strict=True))
        if all(along is identity_windows(axis.size) for axis, along in pairs):
            return inputs, RowReader()
        outputs, readings = zip(*(self._cached(read_through, *pair) for pair in pairs), strict=True)
        return outputs, TableReader(stored_shape(inputs), readings, self.device)

    def _cached(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Return ``function(*arguments)``, which is computed once for this symbol."""
        key = (function.__name__, *arguments)  # a bound method would keep the symbol in a cycle
        if (found := self._cache.get(key)) is None:
            found = self._cache[key] = function(*arguments)
        return found

    def _append(self, axes: PositionClasses, *terms: Term, axis: int | None = None) -> int:
        self.steps.append(LinearStep(axes, stored_shape(axes), terms, axis))
        return len(self.steps) - 1


def _is_one(factor: Factor) -> bool:
    return isinstance(factor, float) and factor == 1


def _classes_of_sum(
    shape: Shape, operands: Sequence[tuple[PositionClasses, Shape]]
) -> tuple[PositionClasses, list[tuple[PositionClasses, maps.Multiply]]]:
    """Return the classes of a sum, and for each operand the classes that it needs and its map.

    An operand is the classes of a site with the shape of its factor.
    """
    given = {source for source, _ in operands if source} or {tuple(map(Axis.uniform, shape))}
    axes = list(map(common_classes, zip(*given, strict=True), shape))
    for _, weights in operands:
        for i, size in enumerate(weights, -len(weights)):
            if size > 1:  # the factor varies along this axis
                axes[i] = Axis.distinct(size)
    inputs = []
    for source, weights in operands:
        # An axis with one class broadcasts, and needs no finer ones.
        pairs = zip(source, axes, strict=False)
        finer = tuple([new if old.count > 1 else old for old, new in pairs])
        inputs.append((finer, maps.Multiply(stored_shape(finer), weights)))
    return tuple(axes), inputs


def _refinement(old: PositionClasses, new: PositionClasses, device: torch.device) -> maps.SymbolMap:
    """Return the map that copies each old class's entry to the new classes within it."""
    changed = [i for i, (a, b) in enumerate(zip(old, new, strict=True)) if a.count < b.count]
    if not changed:
        return maps.SymbolMap()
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
    """Return whether a product is cheaper for the ``coarse`` classes of outputs than the ``fine``.

    For each weight it costs one multiplication a class, and taking the means costs some more.
    """
    read, before, after = (math.prod(stored_shape(axes)) for axes in (inputs, fine, coarse))
    saved = _COST_DISCOUNT * before - after * (1 + read * groups / weights[0])
    fits = after * read * math.prod(weights[2:]) <= ENTRIES_AT_ONCE
    return fits and saved * math.prod(weights) > _WORTH_AVERAGING


def _mean_reader(
    inputs: PositionClasses,
    windows: Sequence[Windows],
    outputs: PositionClasses,
    device: torch.device,
) -> MeanReader | None:
    """Return the reader that averages over the classes of the outputs, unless it is too large."""
    means = []
    for along in map(class_means, inputs, windows, outputs):
        if along is None:
            return None
        means.append(along)
    return MeanReader(means, device)
