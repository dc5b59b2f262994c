"""One question put to a network: a rule, the input masses and the weights, ready to sweep.

`MassQuery.total` is the path norm. It runs a `QuickSweep`, and a `WideSweep` if that underflows.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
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
from dagnorm.network.position_classes import Axis, PositionClasses, common_classes, stored_shape
from dagnorm.network.quick import QuickSweep
from dagnorm.network.rule import Rule
from dagnorm.network.scaled_sum import Band, ScaledSum
from dagnorm.network.sweep import WideSweep
from dagnorm.network.symbol import Symbol, Term

_T = TypeVar("_T")
_GAINS_AT_ONCE = 2**22  # entries of gradient that are computed before any is handed on


@dataclass(frozen=True)
class SymbolPlan:
    """A symbol, with the site of each node and of the summed outputs."""

    symbol: Symbol
    sites: dict[Node, int]
    end: int


def _plan_symbol(
    dag: Dag, inputs: Sequence[PositionClasses], device: torch.device, *, total_only: bool
) -> SymbolPlan:
    """Return the symbol for inputs with these classes. It is built once, and kept on the DAG."""
    key = (device, total_only, *inputs)
    if key not in dag.cache:
        symbol = Symbol(device, _gain_classes(dag) if total_only else {})
        sites = {node: symbol.source(axes) for node, axes in zip(dag.inputs, inputs, strict=True)}
        for node in dag.nodes:
            if node not in sites:
                sites[node] = node.op.add_to_symbol(node, symbol, [sites[n] for n in node.inputs])
        end = symbol.total([sites[node] for node in dag.outputs])
        dag.cache[key] = SymbolPlan(symbol, sites, end)
    return dag.cache[key]


def _gain_classes(dag: Dag) -> dict[Node, PositionClasses]:
    """Return, for the last nodes, the classes of positions that must have equal gain.

    Every output has gain 1. The search goes back from there until all positions differ.
    """
    found = {}
    # For each node, the classes that follow from each of its readers.
    pending = {node: [tuple(map(Axis.uniform, node.shape))] for node in dag.outputs}
    unknown: set[Node] = set()  # some reader of these gives no classes
    for node in reversed(dag.nodes):
        from_readers = pending.pop(node, None)
        of_inputs = None
        if from_readers and node not in unknown:
            axes = tuple(map(common_classes, zip(*from_readers, strict=True), node.shape))
            shares_gains = any(axis.count < axis.size for axis in axes)
            # A vector of channels shares nothing, but a global pool may lie before it.
            is_vector = node.size == max(node.shape, default=1)
            if shares_gains or is_vector:
                found[node] = axes
                of_inputs = node.op.input_gain_classes(node, axes)
        if of_inputs is None:
            unknown.update(node.inputs)
        else:
            for source, axes in zip(node.inputs, of_inputs, strict=True):
                pending.setdefault(source, []).append(axes)
        if not pending:
            break
    return found


class MassQuery:
    """The masses and gains of a network. No result here has its q-th root taken.

    Args:
        dag: The network.
        rule: What stands for the nonlinearities.
        inputs: The mass of each entry of each input, by default 1.
        values: The weights, by default the model's current ones.
        float32: Lets `total` and `weight_gains` work in float32.
        every_position: Stores each position of the inputs apart, as `by_input` needs.
        total_only: Averages masses over positions of equal gain. That is faster, but then only
            `total`, `weight_gains` and `lost` may be asked.
    """

    def __init__(
        self,
        dag: Dag,
        rule: Rule,
        *,
        inputs: Sequence[NDArray[np.float64]] | None = None,
        values: Values | None = None,
        float32: bool = False,
        every_position: bool = False,
        total_only: bool = False,
    ) -> None:
        self.dag, self.rule = dag, rule
        self.values = dag.values() if values is None else values
        self.device = _sweep_device(self.values, dag.weights)

        input_classes, input_masses = [], {}
        for i, node in enumerate(dag.inputs):
            given = None if inputs is None else inputs[i]
            classes, input_masses[node] = _compress_input(given, node, every_position)
            input_classes.append(classes)
        self.plan = _plan_symbol(dag, input_classes, self.device, total_only=total_only)
        self.factors = self.plan.symbol.factors(rule, self.values)
        self._source_masses = {self.plan.sites[n]: mass for n, mass in input_masses.items()}
        self._source_masses[Symbol.CONSTANT] = np.array(rule.constant_mass)

        self._all_masses: dict[int, ScaledSum] = {}
        self._quick: QuickSweep | None = None
        self._quick_dtypes = [torch.float64]  # tried from the end, and dropped when they fail
        if float32 and _float32_is_exact(self.device):
            self._quick_dtypes.append(torch.float32)

    @cached_property
    def sweep(self) -> WideSweep:
        """The sweep that has no limit on range. A total tries the quick one first."""
        return WideSweep(self.plan.symbol, self.rule, self.factors)

    @cached_property
    def sources(self) -> dict[int, ScaledSum]:
        """The mass of each input, and of the constant."""
        return {
            site: scaled_sum.of_tensor(torch.tensor(mass, device=self.device), self.rule.q)
            for site, mass in self._source_masses.items()
        }

    def total(self, *, keep: bool = False) -> Magnitude:
        """Return the summed mass of the outputs.

        ``keep`` holds on to every node's mass, so that `weight_gains` need not sweep again.
        """
        total = self._try_quick(lambda quick: quick.total(keep=keep))
        if total is not None:
            return total
        with self.sweep_context():
            masses = self._masses() if keep else self.sweep.masses(self.sources, keep=())
            return scaled_sum.to_magnitude(masses[self.plan.end])

    def node_total(self, node: Node) -> Magnitude:
        """Return the summed mass of a node's neurons."""
        site = self.plan.sites[node]
        with self.sweep_context():
            total = Term(site, Total(self.plan.symbol.axes(site), self.device))
            return scaled_sum.to_magnitude(self.sweep.carry(total, self._masses()[site]))

    def node_length(self, node: Node) -> Magnitude:
        """Return a bound on the Euclidean length of a node's masses, exact for a single band."""
        site = self.plan.sites[node]
        total = Total(self.plan.symbol.axes(site), self.device)
        with self.sweep_context():
            bands = self._masses()[site]
            roots = [Band(total.forward(b.values**2, None).sqrt(), b.exponent) for b in bands]
            return scaled_sum.to_magnitude(roots)

    def by_neuron(self, node: Node) -> Magnitudes:
        """Return the mass of each of a node's neurons."""
        with self.sweep_context():
            return self._at_all_positions([node], [self._masses()[self.plan.sites[node]]])

    def by_output(self) -> Magnitudes:
        """Return the mass of each output."""
        sites = [self.plan.sites[node] for node in self.dag.outputs]
        with self.sweep_context():
            masses = self.sweep.masses(self.sources, keep=sites)
            return self._at_all_positions(self.dag.outputs, [masses[site] for site in sites])

    def by_input(self) -> Magnitudes:
        """Return the mass of the paths that start at each input entry. Needs `every_position`."""
        sites = [self.plan.sites[node] for node in self.dag.inputs]
        with self.sweep_context():
            found = {s: g for s, g in self.sweep.gains(self.plan.end, Magnitude(1)) if s in sites}
            gains = [found.get(site) or scaled_sum.of_number(Magnitude()) for site in sites]
            masses = self._at_all_positions(self.dag.inputs, [self.sources[site] for site in sites])
            return masses * self._at_all_positions(self.dag.inputs, gains)

    def weight_gains(
        self, terms: Sequence[Term], scale: Magnitude, *, shares: bool
    ) -> Iterator[tuple[Term, Tensor]]:
        """Yield ``scale · ∂total/∂abs(w)`` for some terms, times ``abs(w)`` with ``shares``."""
        results = self._try_quick(lambda quick: quick.weight_gains(terms, scale, shares=shares))
        if results is None:
            results = self._wide_weight_gains(terms, scale, shares)
        # Results are made in batches, since a context that stays open across a yield would also
        # switch autograd off in the caller.
        while True:
            batch, entries = [], 0
            with self.sweep_context():
                for term, gain in results:
                    batch.append((term, gain))
                    entries += gain.numel()
                    if entries >= _GAINS_AT_ONCE:
                        break
            yield from batch
            if entries < _GAINS_AT_ONCE:
                return

    def weight_shares(self, weights: Container[object]) -> Iterator[tuple[Constant, Tensor]]:
        """Yield for each use of some weights the share of the total that passes each entry.

        If the total is 0, so are the shares.
        """
        total = self.total(keep=True)
        terms = [term for term in self.factors if term.factor in weights]
        for term, share in self.weight_gains(terms, 1 / total if total else total, shares=True):
            assert isinstance(term.factor, Constant)
            yield term.factor, share

    def lost(self, kept: Mapping[Constant, Tensor]) -> Magnitude:
        """Return the mass that goes when some weights are multiplied by masks of 0 and 1.

        A path counts at the first masked edge on it, so nothing is subtracted and nothing cancels.
        """
        symbol, full = self.plan.symbol, self.values
        terms = [term for term in self.factors if term.factor in kept]
        with self.sweep_context():
            left = full | {weight: full[weight] * mask for weight, mask in kept.items()}
            removed = full | {weight: full[weight] - left[weight] for weight in kept}
            over_left = WideSweep(symbol, self.rule, symbol.factors(self.rule, left))
            over_removed = WideSweep(symbol, self.rule, symbol.factors(self.rule, removed))

            # A lost path runs over kept edges, then over one removed edge, and then over any.
            arriving = over_left.masses(self.sources, keep={term.source for term in terms})
            crossing = {term: over_removed.carry(term, arriving[term.source]) for term in terms}
            zeros = {
                site: scaled_sum.of_tensor(torch.zeros_like(mass[0].values), 1)
                for site, mass in self.sources.items()
            }
            masses = self.sweep.masses(zeros, keep=(), extra=crossing)
            return scaled_sum.to_magnitude(masses[self.plan.end])

    @contextmanager
    def sweep_context(self) -> Iterator[None]:
        """Keep autograd and autocast out of a sweep, and name the weight behind a NaN."""
        try:
            with torch.no_grad(), without_autocast():
                yield
        except scaled_sum.NotFiniteError:
            raise not_finite(self.values, self.dag.weights) from None

    def _try_quick(self, ask: Callable[[QuickSweep], _T]) -> _T | None:
        """Ask the quick sweep in each dtype until its range suffices. Return None if none does."""
        with self.sweep_context():
            while self._quick_dtypes:
                try:
                    if self._quick is None:
                        dtype = self._quick_dtypes[-1]
                        self._quick = QuickSweep(
                            self.plan.symbol, self.rule, self.factors, self._source_masses, dtype
                        )
                    return ask(self._quick)
                except ArithmeticError:
                    self._quick = None
                    self._quick_dtypes.pop()
        return None

    def _wide_weight_gains(
        self, terms: Sequence[Term], scale: Magnitude, shares: bool
    ) -> Iterator[tuple[Term, Tensor]]:
        wanted = set(terms)
        for site, gain in self.sweep.gains(self.plan.end, scale):
            for term in self.plan.symbol.steps[site].terms:
                if term not in wanted:
                    continue
                wanted.remove(term)
                mass = self._masses()[term.source]
                yield term, self.sweep.weight_gain(term, mass, gain, shares=shares)
            if not wanted:
                return

    def _masses(self) -> dict[int, ScaledSum]:
        """Return the mass of every site, from one wide sweep that is kept."""
        if not self._all_masses:
            self._all_masses = self.sweep.masses(self.sources, keep=range(self.plan.end))
        return self._all_masses

    def _at_all_positions(self, nodes: Sequence[Node], masses: Sequence[ScaledSum]) -> Magnitudes:
        """Expand stored masses to all positions: one in a row's shape, several end to end."""
        mantissas, exponents = [], []
        for node, mass in zip(nodes, masses, strict=True):
            axes = self.plan.symbol.axes(self.plan.sites[node])
            stored, shape = scaled_sum.to_magnitudes(mass), stored_shape(axes)
            index = np.ix_(*(axis.classes for axis in axes))
            mantissas.append(np.broadcast_to(stored.mantissas, shape)[index].ravel())
            exponents.append(np.broadcast_to(stored.exponents, shape)[index].ravel())
        joined = Magnitudes(np.concatenate(mantissas), np.concatenate(exponents))
        if len(nodes) > 1:
            return joined
        return joined.reshape(*(row_shape(nodes[0]) or (1,)))


def _compress_input(
    mass: NDArray[np.float64] | None, node: Node, every_position: bool
) -> tuple[PositionClasses, NDArray[np.float64]]:
    """Return an input's classes and its masses, with one entry along each axis of equal mass."""
    if mass is None and not every_position:
        return tuple(map(Axis.uniform, node.shape)), np.ones([1] * len(node.shape))
    mass = np.broadcast_to(1.0 if mass is None else mass, node.shape)
    if not every_position:
        for axis in range(mass.ndim):
            first = mass[(slice(None),) * axis + (slice(1),)]
            if mass.strides[axis] == 0 or (mass == first).all():
                mass = first
    sizes = zip(node.shape, mass.shape, strict=True)
    return tuple(Axis.uniform(n) if kept == 1 else Axis.distinct(n) for n, kept in sizes), mass


def _sweep_device(values: Values, weights: Sequence[Constant]) -> torch.device:
    """Sweep where the weights are, unless that device has no float64."""
    devices = (values[weight].device for weight in weights if not values[weight].is_cpu)
    return float64_device(next(devices, CPU))


def _float32_is_exact(device: torch.device) -> bool:
    """Whether float32 products keep all 24 bits. A user may have allowed TF32 or bfloat16."""
    if not hasattr(torch.backends.mkldnn, "matmul"):  # before torch 2.9, one setting covers all
        return torch.get_float32_matmul_precision() == "highest"
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")
