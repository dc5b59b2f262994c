"""One question put to a network: a rule, the input masses and the weights, ready to sweep."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm._common.magnitude import Magnitude, Magnitudes
from dagnorm.network import scaled_sum
from dagnorm.network.constants import Constant, Values, not_finite, without_autocast
from dagnorm.network.dag import Dag, row_shape
from dagnorm.network.devices import CPU, float64_device
from dagnorm.network.maps import Total
from dagnorm.network.ops import Node
from dagnorm.network.position_classes import Axis, PositionClasses, common, stored_shape
from dagnorm.network.quick import QuickSweep
from dagnorm.network.rule import Rule
from dagnorm.network.scaled_sum import Band, ScaledSum
from dagnorm.network.sweep import Sweep
from dagnorm.network.symbol import Symbol, Term

_T = TypeVar("_T")
_GAINS_AT_ONCE = 2**22


@dataclass(frozen=True)
class SymbolPlan:
    """A symbol, with the site of each node and of the summed outputs."""

    symbol: Symbol
    sites: dict[Node, int]
    end: int


def _planned(
    dag: Dag, inputs: Sequence[PositionClasses], device: torch.device, *, total_only: bool
) -> SymbolPlan:
    """Return the symbol for inputs with these classes, which is made once for each network."""
    key = (device, total_only, *inputs)
    if key not in dag.cache:
        symbol = Symbol(device, _gain_classes(dag) if total_only else {})
        sites = dict(zip(dag.inputs, map(symbol.source, inputs), strict=True))
        for node in dag.nodes:
            if node not in sites:
                sites[node] = node.op.carry(node, symbol, [sites[n] for n in node.inputs])
        dag.cache[key] = SymbolPlan(
            symbol, sites, symbol.total([sites[node] for node in dag.outputs])
        )
    return dag.cache[key]


def _gain_classes(dag: Dag) -> dict[Node, PositionClasses]:
    """Return the classes of equal gain of the last nodes, back to where all positions differ."""
    found = {}
    pending = {node: [tuple(map(Axis.flat, node.shape))] for node in dag.outputs}
    unknown: set[Node] = set()
    for node in reversed(dag.nodes):
        back = None
        if (asked := pending.pop(node, None)) and node not in unknown:
            axes = tuple(map(common, zip(*asked, strict=True), node.shape))
            # A lone axis of channels may still come from a global pool.
            if any(a.count < a.size for a in axes) or node.size == max(node.shape, default=1):
                found[node], back = axes, node.op.carry_back(node, axes)
        if back is None:
            unknown.update(node.inputs)
        else:
            for source, axes in zip(node.inputs, back, strict=True):
                pending.setdefault(source, []).append(axes)
        if not pending:
            break
    return found


class MassQuery:
    """The masses and gains of a network. No result here has its q-th root taken.

    ``inputs`` holds the mass of each input entry, by default 1. ``plain`` stores every position
    apart, as `by_input` needs. ``total_only`` is faster, but then only `total`, `weight_gains` and
    `lost` may be asked. ``single`` lets `total` and `weight_gains` work in float32.
    """

    def __init__(
        self,
        dag: Dag,
        rule: Rule,
        *,
        inputs: Sequence[NDArray[np.float64]] | None = None,
        values: Values | None = None,
        single: bool = False,
        plain: bool = False,
        total_only: bool = False,
    ) -> None:
        self.dag, self.rule = dag, rule
        self.values = dag.values() if values is None else values
        self.device = _device(self.values, dag.weights)
        given = [None] * len(dag.inputs) if inputs is None else inputs
        stored = [_stored(m, node, plain) for m, node in zip(given, dag.inputs, strict=True)]
        self.plan = _planned(dag, [axes for axes, _ in stored], self.device, total_only=total_only)
        self.factors = self.plan.symbol.factors(rule, self.values)
        self._starts = {self.plan.sites[n]: m for n, (_, m) in zip(dag.inputs, stored, strict=True)}
        self._starts[Symbol.CONSTANT] = np.array(rule.constant)
        self._kept: dict[int, ScaledSum] = {}
        self._dtypes = [torch.float64]  # left for the quick sweep to try, from the end
        self._dtypes += [torch.float32] * (single and _float32_is_exact(self.device))
        self._quick: QuickSweep | None = None

    @cached_property
    def sweep(self) -> Sweep:
        """The sweep that has no limit on range. A total tries the quick one first."""
        return Sweep(self.plan.symbol, self.rule, self.factors)

    @cached_property
    def sources(self) -> dict[int, ScaledSum]:
        """The mass of each input, and of the constant."""
        return {
            site: scaled_sum.of_tensor(torch.tensor(mass, device=self.device), self.rule.q)
            for site, mass in self._starts.items()
        }

    def total(self, *, keep: bool = False) -> Magnitude:
        """Return the summed mass of the outputs. ``keep`` saves a sweep for what follows."""
        if (total := self._quickly(lambda quick: quick.total(keep=keep))) is not None:
            return total
        with self.sweeping():
            masses = self._masses() if keep else self.sweep.masses(self.sources, keep=())
            return scaled_sum.to_magnitude(masses[self.plan.end])

    def node_total(self, node: Node) -> Magnitude:
        """Return the summed mass of a node's neurons."""
        site = self.plan.sites[node]
        with self.sweeping():
            total = Term(site, Total(self.plan.symbol.axes(site), self.device))
            return scaled_sum.to_magnitude(self.sweep.carry(total, self._masses()[site]))

    def node_length(self, node: Node) -> Magnitude:
        """Return a bound on the Euclidean length of a node's masses, exact for a single band."""
        site = self.plan.sites[node]
        total = Total(self.plan.symbol.axes(site), self.device)
        with self.sweeping():
            bands = self._masses()[site]
            roots = [Band(total.forward(b.values**2, None).sqrt(), b.exponent) for b in bands]
            return scaled_sum.to_magnitude(roots)

    def by_neuron(self, node: Node) -> Magnitudes:
        with self.sweeping():
            return self._joined([node], [self._masses()[self.plan.sites[node]]])

    def by_output(self) -> Magnitudes:
        sites = [self.plan.sites[node] for node in self.dag.outputs]
        with self.sweeping():
            masses = self.sweep.masses(self.sources, keep=sites)
            return self._joined(self.dag.outputs, [masses[site] for site in sites])

    def by_input(self) -> Magnitudes:
        """Return the mass of the paths that start at each input entry. The query is ``plain``."""
        sites = [self.plan.sites[node] for node in self.dag.inputs]
        with self.sweeping():
            found = {s: g for s, g in self.sweep.gains(self.plan.end, Magnitude(1)) if s in sites}
            gains = [found.get(site) or scaled_sum.of_number(Magnitude()) for site in sites]
            masses = self._joined(self.dag.inputs, [self.sources[site] for site in sites])
            return masses * self._joined(self.dag.inputs, gains)

    def weight_gains(
        self, terms: Sequence[Term], scale: Magnitude, *, shares: bool
    ) -> Iterator[tuple[Term, Tensor]]:
        """Yield ``scale · ∂total/∂abs(w)`` for some terms, times ``abs(w)`` with ``shares``."""
        results = self._quickly(lambda quick: quick.weight_gains(terms, scale, shares=shares))
        results = results or self._plain_weight_gains(terms, scale, shares)
        while True:
            found, entries = [], 0
            # The context must not stay open across a yield, where it would leak to the caller.
            with self.sweeping():
                while entries < _GAINS_AT_ONCE and (result := next(results, None)):
                    found.append(result)
                    entries += result[1].numel()
            yield from found
            if entries < _GAINS_AT_ONCE:
                return

    def lost(self, kept: Mapping[Constant, Tensor]) -> Magnitude:
        """Return the mass that goes when some weights are multiplied by masks of 0 and 1.

        A path counts at the first masked edge on it, so nothing is subtracted and nothing cancels.
        """
        symbol, full = self.plan.symbol, self.values
        with self.sweeping():
            left = {**full, **{weight: full[weight] * mask for weight, mask in kept.items()}}
            cut = {**full, **{weight: full[weight] - left[weight] for weight in kept}}
            terms = [t for t in self.factors if t.factor in kept]
            arriving = Sweep(symbol, self.rule, symbol.factors(self.rule, left)).masses(
                self.sources, keep={term.source for term in terms}
            )
            across = Sweep(symbol, self.rule, symbol.factors(self.rule, cut))
            extra = {term: across.carry(term, arriving[term.source]) for term in terms}
            nothing = {
                site: scaled_sum.of_tensor(0 * m[0].values, 1) for site, m in self.sources.items()
            }
            return scaled_sum.to_magnitude(
                self.sweep.masses(nothing, keep=(), extra=extra)[self.plan.end]
            )

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Keep autograd and autocast out of a sweep, and name the weight behind a NaN."""
        try:
            with torch.no_grad(), without_autocast():
                yield
        except scaled_sum.NotFiniteError:
            raise not_finite(self.values, self.dag.weights) from None

    def _quickly(self, ask: Callable[[QuickSweep], _T]) -> _T | None:
        """Ask the quick sweep in each dtype until its range suffices. Return None if none does."""
        with self.sweeping():
            while self._dtypes:
                try:
                    self._quick = self._quick or QuickSweep(
                        self.plan.symbol, self.rule, self.factors, self._starts, self._dtypes[-1]
                    )
                    return ask(self._quick)
                except ArithmeticError:
                    self._quick, self._dtypes = None, self._dtypes[:-1]
        return None

    def _plain_weight_gains(
        self, terms: Sequence[Term], scale: Magnitude, shares: bool
    ) -> Iterator[tuple[Term, Tensor]]:
        wanted = set(terms)
        for site, gain in self.sweep.gains(self.plan.end, scale):
            for term in filter(wanted.__contains__, self.plan.symbol.steps[site].terms):
                wanted.remove(term)
                mass = self._masses()[term.source]
                yield term, self.sweep.weight_gain(term, mass, gain, shares=shares)
            if not wanted:
                return

    def _masses(self) -> dict[int, ScaledSum]:
        if not self._kept:
            self._kept = self.sweep.masses(self.sources, keep=range(self.plan.end))
        return self._kept

    def _joined(self, nodes: Sequence[Node], masses: Sequence[ScaledSum]) -> Magnitudes:
        """Expand stored tensors to all positions: one in a row's shape, several end to end."""
        parts = []
        for node, mass in zip(nodes, masses, strict=True):
            axes, stored = (
                self.plan.symbol.axes(self.plan.sites[node]),
                scaled_sum.to_magnitudes(mass),
            )
            index = np.ix_(*(axis.classes for axis in axes))
            arrays = stored.mantissas, stored.exponents
            parts.append([np.broadcast_to(a, stored_shape(axes))[index].ravel() for a in arrays])
        joined = Magnitudes(*map(np.concatenate, zip(*parts, strict=True)))
        return joined.reshape(*row_shape(nodes[0]) or (1,)) if len(nodes) == 1 else joined


def _stored(
    mass: NDArray[np.float64] | None, node: Node, plain: bool
) -> tuple[PositionClasses, NDArray[np.float64]]:
    """Keep one entry along each axis of an input on which its mass does not vary."""
    if mass is None and not plain:
        return tuple(map(Axis.flat, node.shape)), np.ones([1] * len(node.shape))
    mass = np.broadcast_to(1.0 if mass is None else mass, node.shape)
    for axis in range(0 if plain else mass.ndim):
        first = mass[(slice(None),) * axis + (slice(1),)]
        if mass.strides[axis] == 0 or (mass == first).all():
            mass = first
    sizes = zip(node.shape, mass.shape, strict=True)
    return tuple(Axis.flat(n) if kept == 1 else Axis.whole(n) for n, kept in sizes), mass


def _device(values: Values, weights: Sequence[Constant]) -> torch.device:
    """Sweep where the weights are, unless that device has no float64."""
    devices = (values[weight].device for weight in weights if not values[weight].is_cpu)
    return float64_device(next(devices, CPU))


def _float32_is_exact(device: torch.device) -> bool:
    """Whether float32 products keep all 24 bits. A user may have allowed TF32 or bfloat16."""
    if not hasattr(torch.backends.mkldnn, "matmul"):  # before torch 2.9, one setting covers all
        return torch.get_float32_matmul_precision() == "highest"
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")
