"""Checking whether a network meets the paper's two assumptions, and if not, why."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from dagnorm._common.errors import DagnormError
from dagnorm.architectures.base import Architecture
from dagnorm.architectures.shortcut import ShortcutNetwork

if TYPE_CHECKING:
    from dagnorm.graph import Graph
    from dagnorm.network import Network


@dataclass(frozen=True)
class AssumptionCheck:
    """The result of a check. It is truthy only if the assumption holds.

    Attributes:
        assumption: The assumption's number, 1 or 2.
        holds: True or False, or None if the check could not decide.
        reason: Why it fails or is undecided, or None if it holds.
    """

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
        """Return the attributes as a dict."""
        return asdict(self)


def check_assumption_1(network: Architecture | Graph | Network) -> AssumptionCheck:
    """Check Assumption 1: every edge that leaves an input, or the constant, is trainable.

    ``network`` is one of the paper's architectures, a `Graph` or a `Network`. The result is truthy
    if the assumption holds, and otherwise its ``reason`` names an edge that breaks it.
    """
    if isinstance(network, Architecture):
        return AssumptionCheck(1, True)
    from dagnorm.architectures.recognise import untrainable_input_edge

    reason = untrainable_input_edge(_as_graph(network))
    return AssumptionCheck(1, reason is None, reason)


def check_assumption_2(network: Architecture | Graph | Network) -> AssumptionCheck:
    """Check Assumption 2: the network has shortcuts, and states of at least ``d + 1`` entries.

    The form is ``h_0 = V x``, ``h_l = S_l h_{l−1} + U_l relu(W_l h_{l−1})``, ``f = u · h_L``, and
    a two-layer network counts as its one-block case. ``d`` counts the constant input.

    ``network`` is one of the paper's architectures, a `Graph` or a `Network`. The last two are
    recognised, in any node order, if they have the edges that ``to_graph`` or ``expand`` gives for
    such a network. Otherwise the result's ``holds`` is None.
    """
    if isinstance(network, Architecture):
        state = network.states[0] if isinstance(network, ShortcutNetwork) else None
        reason = _assumption_2_violation(
            network.outputs, len(network.widths), state, network.d, network.has_bias
        )
        return AssumptionCheck(2, reason is None, reason)
    from dagnorm.architectures.recognise import UnrecognisedError, recognise

    graph = _as_graph(network)
    if not (first := check_assumption_1(graph)):
        return AssumptionCheck(2, False, first.reason)
    try:
        layers, state = recognise(graph) if len(graph.outputs) == 1 else (0, None)
    except UnrecognisedError as error:
        return AssumptionCheck(2, None, f"the graph is not laid out as a shortcut network: {error}")
    reason = _assumption_2_violation(
        len(graph.outputs), layers, state, len(graph.inputs), graph.constant is not None
    )
    return AssumptionCheck(2, reason is None, reason)


def _assumption_2_violation(
    outputs: int, layers: int, state: int | None, d: int, bias: bool
) -> str | None:
    """Return what breaks Assumption 2, or None. ``state`` is None where there are no shortcuts."""
    if outputs != 1:
        return f"the graph has {outputs} outputs, not one"
    if state is None and layers > 1:
        return f"no fixed shortcut passes the {layers} fully connected layers"
    if state is not None and state <= d + bias:  # no later state is smaller
        counted = " (d counts the constant input of the biases)" if bias else ""
        return f"the state h_0 has {state} entries, fewer than d + 1 = {d + bias + 1}{counted}"
    return None


def _as_graph(network: object) -> Graph:
    from dagnorm.graph import Graph
    from dagnorm.network.core import Network, current_dag
    from dagnorm.network.dag import refuse_opened

    if isinstance(network, Graph):
        return network
    if isinstance(network, Network):
        refuse_opened(current_dag(network), "A check of the assumptions")
        return network.expand()
    raise DagnormError(
        f"The assumptions concern an architecture, a Graph or a Network, not a "
        f"{type(network).__name__}. Pass capture(model, example), or module.to_graph()."
    )
