"""Checks of the paper's two assumptions, which say what fails."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from dagnorm.architectures.base import Architecture
from dagnorm.architectures.plain import FullyConnected, TwoLayer
from dagnorm.architectures.shortcut import ShortcutNetwork
from dagnorm.errors import DagnormError

if TYPE_CHECKING:
    from dagnorm.graph import Graph


@dataclass(frozen=True)
class AssumptionCheck:
    """True only if the assumption holds. ``holds`` is None where that cannot be told."""

    assumption: int
    holds: bool | None
    reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.holds)

    def __str__(self) -> str:
        if self.holds:
            return f"Assumption {self.assumption} holds."
        verdict = "cannot be told" if self.holds is None else "fails"
        return f"Assumption {self.assumption} {verdict}: {self.reason}."

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def check_assumption_1(network: Architecture | Graph) -> AssumptionCheck:
    """Check that every edge that leaves an input, or the constant, is trainable."""
    if isinstance(network, TwoLayer | FullyConnected | ShortcutNetwork):
        return AssumptionCheck(1, True)
    from dagnorm.architectures.recognise import untrainable_input_edge

    reason = untrainable_input_edge(_graph(network))
    return AssumptionCheck(1, reason is None, reason)


def check_assumption_2(network: Architecture | Graph) -> AssumptionCheck:
    """Check for shortcut connections, with states of at least ``d + 1`` entries.

    The form is ``h_0 = V x``, ``h_l = S_l h_{l−1} + U_l relu(W_l h_{l−1})``, ``f = u · h_L``, and
    a two-layer network counts as its one-block case. ``d`` counts the constant input. A graph is
    recognised, in any node order, if it has the edges that ``to_graph`` gives such a network.
    """
    if isinstance(network, Architecture) and network.outputs != 1:
        return AssumptionCheck(2, False, f"the network has {network.outputs} outputs, not one")
    if isinstance(network, ShortcutNetwork):
        return _check_state(network.states[0], network.dimension, network.has_bias)
    if isinstance(network, TwoLayer | FullyConnected):
        return _check_layers(len(network.widths))
    from dagnorm.architectures.recognise import UnrecognisedError, recognise

    graph = _graph(network)
    if not (first := check_assumption_1(graph)):
        return AssumptionCheck(2, False, first.reason)
    if len(graph.outputs) != 1:
        return AssumptionCheck(2, False, f"the graph has {len(graph.outputs)} outputs, not one")
    try:
        form = recognise(graph)
    except UnrecognisedError as error:
        return AssumptionCheck(2, None, f"the graph is not laid out as a shortcut network: {error}")
    if form.state is None:
        return _check_layers(form.layers)
    bias = graph.constant is not None
    return _check_state(form.state, len(graph.inputs) + bias, bias)


def _check_state(state: int, d: int, bias: bool) -> AssumptionCheck:
    if state > d:  # no later state is smaller
        return AssumptionCheck(2, True)
    counted = " (d counts the constant input of the biases)" if bias else ""
    reason = f"the state h_0 has {state} entries, fewer than d + 1 = {d + 1}{counted}"
    return AssumptionCheck(2, False, reason)


def _check_layers(layers: int) -> AssumptionCheck:
    if layers == 1:
        return AssumptionCheck(2, True)
    return AssumptionCheck(
        2, False, f"no fixed shortcut passes the {layers} fully connected layers"
    )


def _graph(network: object) -> Graph:
    from dagnorm.graph import Graph

    if isinstance(network, Graph):
        return network
    raise DagnormError(
        f"The assumptions concern an architecture or a Graph, not a {type(network).__name__}."
        " Pass capture(model, example).expand(), or module.to_graph()."
    )
