"""Opening a model at the ops that have no path norm, which leaves the ReLU network inside it.

A bounded gate passes its operand on. Any other such op is cut: its operands become outputs, and
its result an input. Both front ends hand over a DAG that still holds its refused nodes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from dagnorm.errors import DagnormError, notify
from dagnorm.frontends.common import moves, refusal
from dagnorm.frontends.common.gates import Gated, gated
from dagnorm.frontends.common.rerun import Rerun, computable
from dagnorm.network.constants import Constant
from dagnorm.network.dag import Dag, IntegerInput, Opening
from dagnorm.network.final import final_softmaxes, without_softmax
from dagnorm.network.ops import (
    Affine,
    Convolution,
    Input,
    Linear,
    Node,
    Permute,
    Refused,
    Reshape,
    Softmax,
)

Unsupported = Literal["refuse", "open"]

_MASKED = -1e4  # a bias this low before a softmax only switches an entry off


def wants_opening(unsupported: Any) -> bool:
    if not isinstance(unsupported, str) or unsupported not in ("refuse", "open"):
        raise DagnormError(f'unsupported must be "refuse" or "open", not {unsupported!r}.')
    return unsupported == "open"


def scaled_and_shifted(
    cut: Node, scale: Constant | None, shift: Constant | None, *, by_channel: bool = False
) -> Node:
    """Apply a normalisation's learned factors after its cut, as ordinary edges.

    They broadcast over the last axes, or with ``by_channel`` hold one entry for each channel.
    """
    if by_channel:
        shape = -1, *[1] * (len(cut.shape) - 2)
        scale, shift = (c and moves.rearranged(c, lambda t: t.view(shape)) for c in (scale, shift))
    return Node(Affine((scale or 1.0,), shift), (cut,), cut.shape) if scale or shift else cut


def opened_or_refused(
    dag: Dag, also: Iterable[Node], reruns: Mapping[Node, Rerun], *, opens: bool
) -> Dag:
    """Refuse what has no path norm, or if it ``opens``, open the network there."""
    if not opens:
        final = final_softmaxes(dag)
        refusal.refuse(
            [n for n in (*dag.nodes, *also) if isinstance(n.op, Refused) and n not in final]
        )
        return dag
    if (opened := _open_dag(dag, also)) is not dag:
        opened.whole = computable(dag, reruns)
    return opened


def measured_part(dag: Dag) -> Dag:
    """Leave a final softmax out of the norm, and say so."""
    if (stripped := without_softmax(dag)) is not dag:
        notify(
            "The model ends in a softmax, which has no path norm, so the logits were measured. "
            "Bounds on the outputs include the softmax."
        )
    return stripped


def _open_dag(dag: Dag, also: Iterable[Node]) -> Dag:
    """Return the opened network, or the same DAG if it needs no opening.

    What cannot be cut is refused, along with the refused nodes in ``also``.
    """
    final = final_softmaxes(dag)
    refused = [node for node in dag.nodes if isinstance(node.op, Refused) and node not in final]
    refusal.refuse([*(node for node in refused if not refusal.can_be_cut(node)), *also])
    integers = [node for node in dag.inputs if isinstance(node.op, IntegerInput)]
    if not refused and not integers:
        return dag
    gates = {node: gate for node in refused if (gate := gated(node))}
    cuts = _Cuts(dag.nodes, {*integers, *refused} - gates.keys())
    kept, absorbed, operands = _reached(dag, cuts, gates)

    copies: dict[Node, Node] = {}
    scores = _scores(dag)
    for node in filter(kept.__contains__, dag.nodes):
        if node in cuts.nodes:
            copies[node] = Node(Input(), (), node.shape, node.origin)
        elif node in gates:
            passed = moves.with_rank(copies[gates[node].operand], len(node.shape))
            passed.origin = passed.origin or node.origin
            copies[node] = Node(Affine((gates[node].bound,)), (passed,), node.shape, node.origin)
        else:
            op = _unmasked(node.op) if node in scores else node.op
            copies[node] = Node(
                op, tuple(map(copies.__getitem__, node.inputs)), node.shape, node.origin
            )

    counted = set(map(_unmoved, dag.outputs))
    more = [node for node in dag.nodes if node in operands and node not in counted]
    places = [node for node in dag.nodes if node in absorbed or (node in gates and node in kept)]
    return Dag(
        [copies[node] for node in dag.inputs if node not in cuts.nodes],
        [copies[node] for node in (*dag.outputs, *more)],
        cuts=[copy for node, copy in copies.items() if node in cuts.nodes],
        opened=list(_openings(places, cuts, kept)),
        whole=dag,
        dtype=dag.dtype,
    )


class _Cuts:
    """Which cuts are one, because no parameter and no other input lies between them."""

    def __init__(self, nodes: Sequence[Node], cuts: set[Node]) -> None:
        self.nodes = cuts
        self.inside: dict[Node, Node | None] = {}
        """For each node that follows from one cut alone, that cut. None marks what follows from
        integer inputs alone, such as an attention mask, which may join any cut."""
        self._joined: dict[Node, Node] = {}
        calls: dict[Any, Node] = {}
        for node in nodes:
            behind = {self.group(self.inside[n]) for n in node.inputs if self.inside.get(n)}  # type: ignore[arg-type]
            alone = all(source in self.inside for source in node.inputs)
            if node in cuts:
                if alone and not behind and _reason(node) != refusal.EMBEDDING:
                    self.inside[node] = None
                    continue
                self.inside[node] = node
                sibling = calls.setdefault((node.inputs, node.path, node.call), node)
                self._joined.update(dict.fromkeys({*behind, self.group(sibling)} - {node}, node))
            elif alone and len(behind) < 2 and not _stands_apart(node):
                self.inside[node] = next(iter(behind), None)

    def group(self, cut: Node) -> Node:
        """Return the last of the cuts that are one with this."""
        path = []
        while cut in self._joined:
            path.append(cut)
            cut = self._joined[cut]
        self._joined.update(dict.fromkeys(path, cut))
        return cut


def _stands_apart(node: Node) -> bool:
    """Whether a node is an input or a gate, or has parameters."""
    own = isinstance(node.op, Input | Refused | Linear | Convolution)
    return own or any(constant.trainable for constant in node.op.constants)


def _reached(
    dag: Dag, cuts: _Cuts, gates: dict[Node, Gated]
) -> tuple[set[Node], set[Node], set[Node]]:
    """Return the nodes of the opened network, those inside its cuts, and its new outputs."""
    kept, absorbed = {*dag.outputs, *(set(dag.inputs) - cuts.nodes)}, set[Node]()
    operands: set[Node] = set()
    for node in reversed(dag.nodes):
        read: Sequence[Node] = ()
        if node in absorbed or (node in kept and node in cuts.nodes):
            absorbed |= {node, *(source for source in node.inputs if source in cuts.inside)}
            read = [source for source in node.inputs if source not in cuts.inside]
        if node in kept and node in gates:
            kept.add(gates[node].operand)
            read = gates[node].arguments
        elif node in kept and node not in cuts.nodes:
            kept.update(node.inputs)
        operands.update(map(_unmoved, read))
        kept.update(map(_unmoved, read))
    return kept, absorbed & cuts.nodes, operands


def _unmoved(node: Node) -> Node:
    """Look through changes of shape, so that an operand counts once however it is read."""
    while isinstance(node.op, Reshape | Permute):
        node = node.inputs[0]
    return node


def _scores(dag: Dag) -> set[Node]:
    """Return the nodes that reach a softmax entry by entry."""
    found: set[Node] = set()
    for node in reversed(dag.nodes):
        passes = node in found and isinstance(node.op, Affine | Reshape | Permute)
        if passes or isinstance(node.op, Softmax):
            found.update(node.inputs)
    return found


def _unmasked(op: Any) -> Any:
    """Leave an attention mask to the softmax, of which it is a part, and not count it as a bias."""
    shift = op.shift if isinstance(op, Affine) else None
    if not isinstance(shift, Constant) or not (shift.example <= _MASKED).any():
        return op
    return replace(op, shift=Constant.derived(lambda t: torch.where(t <= _MASKED, 0, t), shift))


def _openings(places: list[Node], cuts: _Cuts, kept: set[Node]) -> Iterator[Opening]:
    groups: dict[Node, list[Node]] = {}
    for node in places:
        if node in kept or cuts.inside.get(node):
            groups.setdefault(cuts.group(node), []).append(node)
    for last, members in groups.items():
        yield _named(members) if last in cuts.nodes else Opening("gate", last.call, last.path)


def _named(members: list[Node]) -> Opening:
    """Name a cut after the most telling of the ops in it."""
    reasons = {_reason(node): node for node in reversed(members)}
    roots = [node for node in members if "sqrt" in node.call.casefold()]
    softmax = refusal.PRODUCT in reasons and reasons.get(refusal.INNER_SOFTMAX)
    batch = next((n for r, n in reasons.items() if r.startswith(refusal.BATCH_STATISTICS)), None)
    candidates: dict[Any, Any] = {
        "attention": reasons.get(refusal.ATTENTION) or softmax,
        "embedding": reasons.get(refusal.EMBEDDING),
        "normalisation": reasons.get(refusal.NORMALISATION) or batch or next(iter(roots), None),
        "product": reasons.get(refusal.PRODUCT),
        "other": members[0],
    }
    return next(Opening(kind, node.call, node.path) for kind, node in candidates.items() if node)


def _reason(node: Node) -> str:
    return node.op.reason if isinstance(node.op, Refused) else ""
