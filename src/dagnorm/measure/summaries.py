"""The size and depth of a network."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from dagnorm.graph import EdgeCounts, Graph
from dagnorm.measure.subject import Subject, resolve
from dagnorm.network import paths
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule


@dataclass(frozen=True)
class Summary:
    inputs: int
    """The scalars in one row of input, without the constant."""
    outputs: int
    uses_constant: bool
    """Whether a bias edge exists, even a zero one, or an activation has an offset."""
    relu_depth: int
    """The most activations on one path."""
    depth: int
    """The most gates on one path: its activations, and ⌈log2 k⌉ for each maximum of k values."""
    nonlinear: int
    """The neurons that are an activation or a maximum. For a graph, its ReLU edges."""
    parameters: int
    """The trainable numbers that the measured outputs depend on. Tied ones count once."""
    edges: EdgeCounts | None = None
    """A graph's edges by kind."""

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "edges": self.edges and self.edges.to_json()}


def summary(subject: Subject, example: Any = None) -> Summary:
    """Count a network's inputs, outputs, depth, nonlinear neurons and parameters."""
    target = resolve(subject, example)
    if isinstance(target, Graph):
        counts = target.counts
        return Summary(
            inputs=len(target.inputs),
            outputs=len(target.outputs),
            uses_constant=target.constant is not None,
            relu_depth=target.depth,
            depth=target.depth,
            nonlinear=counts.relu,
            parameters=counts.param,
            edges=counts,
        )
    flow = MassQuery(target, Rule("norm"))
    return Summary(
        inputs=sum(node.size for node in target.inputs),
        outputs=sum(node.size for node in target.outputs),
        uses_constant=target.uses_constant,
        relu_depth=paths.depth(flow, maxima=False),
        depth=paths.depth(flow, maxima=True),
        nonlinear=sum(node.size for node in target.nodes if node.op.nonlinear),
        parameters=sum(math.prod(c.shape) for c in target.program if c.trainable and c.name),
    )
