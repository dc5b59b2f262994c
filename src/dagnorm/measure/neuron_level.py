"""The measurements of a `Graph`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm.arrays import Floats, Mask
from dagnorm.errors import DagnormError
from dagnorm.graph import PARAM, RELU, Graph, paths, symbol
from dagnorm.graph.edges import Positions
from dagnorm.magnitude import Magnitude, Magnitudes
from dagnorm.measure.allocation import Totals, layer_scores
from dagnorm.measure.neuron_changes import NeuronChanges
from dagnorm.measure.protocol import Measurable, Per
from dagnorm.measure.prunable import Prunable, Spared, corners, mask_weight
from dagnorm.measure.results import LayerMass, Summary
from dagnorm.network.attribution import NO_SHARES
from dagnorm.network.rule import Rule
from dagnorm.ranges import Range, read_range
from dagnorm.wording import argument

_MOST_LAYERS = 200


class NeuronLevel(Measurable):
    """``module`` is the one that the graph was read from, which then gets the pruning mask."""

    def __init__(self, graph: Graph, x_range: Range, module: nn.Module | None) -> None:
        self.network, self.arrays, self.module = graph, graph.arrays, module
        given = (-1, 1) if x_range is None else x_range
        self.ranges = [read_range(given, self.arrays.edges.inputs.shape, "x_range")]
        self.inputs = np.abs(self.ranges[0]).max(axis=0)

    def refuse_opened(self, what: str) -> None:
        """A graph is always whole."""

    def mass(self, rule: Rule, per: Per = None, *, single: bool = False) -> Any:
        if per == "input":
            return (
                symbol.gains(self.arrays, base=rule.base, q=rule.q)
                * Magnitudes(self.inputs) ** rule.q
            )
        masses = symbol.masses(
            self.arrays, base=rule.base, q=rule.q, inputs=self.inputs, constant=rule.constant
        )
        return masses if per else masses.sum()

    def layers(self, rule: Rule) -> Iterator[LayerMass]:
        """Group the heads of the ReLU edges by depth, between the inputs and the outputs."""
        masses = symbol.masses(self.arrays, base=rule.base, inputs=self.inputs, at=slice(None))
        edges, depths = self.arrays.edges, self.network.node_depths
        heads = np.unique(edges.target[edges.kind == RELU])
        heads = heads[depths[heads] > 0]
        step = -(-max(1, int(depths.max())) // _MOST_LAYERS)  # a very deep graph skips some
        levels = np.unique(depths[heads])[::step]
        groups = [(f"depth {level}", "relu", heads[depths[heads] == level]) for level in levels]
        groups = [("input", "input", edges.inputs), *groups, ("output", "output", edges.outputs)]
        before = Magnitude()
        for name, op, nodes in groups:
            mass = masses[nodes].sum()
            yield LayerMass(name, op, len(nodes), mass, mass / before if before else None)
            before = mass

    def heaviest(self, rule: Rule, k: int) -> Iterator[tuple[tuple[str, ...], Magnitude]]:
        for path in paths.heaviest_paths(self.arrays, k, base=rule.base, inputs=self.inputs):
            yield tuple(map(str, path.nodes)), path.mass

    def shares(self, rule: Rule, *, single: bool) -> dict[str, Tensor]:
        if not (norm := self.mass(rule)):
            raise DagnormError(NO_SHARES)
        masses = symbol.edge_masses(self.arrays, base=rule.base, inputs=self.inputs)
        return {"weight": torch.tensor(np.asarray(masses[self.network.trainable] * (1 / norm)))}

    def changes(self, *, euclidean: bool) -> NeuronChanges:
        return NeuronChanges(self.network, euclidean=euclidean)

    def summary(self) -> Summary:
        graph, counts = self.network, self.network.counts
        return Summary(
            inputs=len(graph.inputs),
            outputs=len(graph.outputs),
            uses_constant=graph.constant is not None,
            relu_depth=graph.depth,
            depth=graph.depth,
            nonlinear=counts.relu,
            parameters=counts.param,
            edges=counts,
        )

    def prunable(self, exclude: Sequence[Spared]) -> Prunable:
        if exclude:
            raise DagnormError(
                f"A graph has no named layers for {argument('exclude')}. Make the edges that must "
                "stay fixed ones."
            )
        return _GraphWeights(self)


class _GraphWeights(Prunable):
    def __init__(self, level: NeuronLevel) -> None:
        self.level, self.arrays, self.trainable = level, level.arrays, level.network.trainable
        self.theta = self.arrays.edges.weight[self.trainable]
        self.sizes = {"weight": len(self.theta)}

    def unmasked(self) -> Mask:
        return self.theta != 0

    def outputs(self) -> list[Floats]:
        with np.errstate(all="ignore"):
            return [self.level.network(*corners(self.level.ranges))]

    def scores(self, kept: Mask, q: float = 1) -> Floats:
        left = self.arrays.with_weights(self.theta * kept)
        return symbol.edge_masses(left, base=1, q=q, inputs=self.level.inputs)[self.trainable].log10

    def layer_scores(self, kept: Mask) -> Floats:
        """A layer is the edges whose heads lie equally many trainable edges deep."""
        csr, edges, scores = self.arrays.forward, self.arrays.edges, self.scores(kept, q=2)
        tails, heads = edges.source[self.trainable], edges.target[self.trainable]
        depths = csr.longest(np.zeros(len(csr.row)), 1.0 * (csr.kind == PARAM))[csr.row[heads]]
        layers = (depths - 1) // np.ceil(depths.max() / _MOST_LAYERS)
        order = np.argsort(layers, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(layers[order])) + 1):
            shares = 10 ** (scores[own] - scores[own].max(initial=-1e300))
            scores[own] = layer_scores(shares, [_by_node(tails[own]), _by_node(heads[own])])
        return scores

    def change(self, kept: Mask) -> Magnitude:
        left = self.arrays.with_weights(self.theta * kept)
        masses = symbol.edge_masses(self.arrays, base=1, inputs=self.level.inputs, pruned=left)
        return masses[self.trainable][~kept].sum()

    def apply(self, kept: Mask) -> None:
        if self.level.module is None:
            self.level.network.set_weights(np.where(kept, self.theta, 0))
        else:
            mask_weight(self.level.module, "weight", kept)


def _by_node(nodes: Positions) -> Totals:
    group = np.unique(nodes, return_inverse=True)[1]
    return lambda entries: np.bincount(group, entries).astype(float)[group]
