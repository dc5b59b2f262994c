"""Opening a model at the ops that have no path norm, which leaves the ReLU network inside it.

A product with a bounded gate passes its other operand on. Any other such op is *cut*: its operands
become outputs, and its result an input. docs/opening.md states the rules. They are written so that
a fused op and its spelled-out form, as an exporter writes it, give the same network.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch

from dagnorm._common.errors import DagnormError, notify
from dagnorm.frontends.common import moves, refusal
from dagnorm.frontends.common.rerun import Rerun, computable
from dagnorm.frontends.common.spelled import is_step
from dagnorm.network.constants import Constant, ancestry, constants_in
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
    Stencil,
)

Unsupported = Literal["refuse", "open"]

_MASKED = -1e4  # a bias this low before a softmax only switches an entry off
_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}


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
    """Refuse the ops that have no path norm, or if it ``opens``, open the network there.

    The nodes in ``also`` are refused in any case. A DAG that needs no opening is returned as it is.
    """
    final = final_softmaxes(dag)
    refused = [node for node in dag.nodes if isinstance(node.op, Refused) and node not in final]
    refusal.refuse([*(n for n in refused if not (opens and refusal.can_be_cut(n))), *also])
    if not refused and not any(isinstance(node.op, IntegerInput) for node in dag.inputs):
        return dag
    opened = _opened(_with_biases_unmasked(dag, reruns))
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


def _with_biases_unmasked(dag: Dag, reruns: Mapping[Node, Rerun]) -> Dag:
    """Read ``where(mask, learned bias, −∞)`` before a softmax as the bias, as T5 needs."""
    biases = {}
    for node in _scores(dag) & reruns.keys():
        rerun = reruns[node]
        learned = [c for c in constants_in([*rerun.arguments.values()]) if c.trainable]
        if len(learned) == 1 and set(rerun.dtypes.values()) == {torch.bool}:
            biases[node] = Node(Affine((), learned[0]), (), node.shape, node.origin)
    return dag.replacing(biases) if biases else dag


def _opened(dag: Dag) -> Dag:
    final, scores = final_softmaxes(dag), _scores(dag)
    places = [n for n in dag.nodes if isinstance(n.op, Refused | IntegerInput) and n not in final]
    gates = {node: gate for node in places if (gate := _gated(node))}
    cuts = _Cuts(dag.nodes, set(places) - gates.keys())

    # Going backward, find the nodes that stay, those inside the cuts, and the new outputs.
    kept, absorbed = {*dag.outputs, *(set(dag.inputs) - cuts.nodes)}, set[Node]()
    operands: set[Node] = set()
    scales: dict[Node, float] = {}
    for node in reversed(dag.nodes):
        read: list[Node] = []
        if node in absorbed or (node in kept and node in cuts.nodes):
            absorbed |= {node, *(source for source in node.inputs if source in cuts.inside)}
            read = [source for source in node.inputs if source not in cuts.inside]
            kind = cuts.opening(node).kind
            if kind == "attention" or (kind == "product" and node in scores):
                read, factors = [_unscaled(n)[0] for n in read], [_unscaled(n)[1] for n in read]
                scales[node] = math.prod(factors) if kind == "product" else 1.0
            elif kind == "normalisation":
                read = list(map(_uncentred, read))
        if node in kept and node in gates:
            kept.add(gates[node].operand)
            read = gates[node].arguments
        elif node in kept and node not in cuts.nodes:
            kept.update(n for n in node.inputs if not (node in scores and cuts.is_mask(n)))
        operands.update(map(_unmoved, read))
        kept.update(map(_unmoved, read))

    copies: dict[Node, Node] = {}
    starts = []
    for node in filter(kept.__contains__, dag.nodes):
        op, inputs = node.op, [copies.get(source) for source in node.inputs]
        if node in cuts.nodes:
            starts.append(Node(Input(), (), node.shape, node.origin))
            op, inputs = Affine((scales.get(node, 1.0),)), [starts[-1]]
            if scales.get(node, 1.0) == 1:
                copies[node] = starts[-1]
                continue
        elif node in gates:
            passed = moves.with_rank(copies[gates[node].operand], len(node.shape))
            passed.origin = passed.origin or node.origin
            op, inputs = Affine((gates[node].bound,)), [passed]
        elif node in scores and isinstance(op, Affine):
            inputs = [None if cuts.is_mask(n) else copies[n] for n in node.inputs]
            op = _unmasked(op, inputs)
        copies[node] = Node(op, tuple(filter(None, inputs)), node.shape, node.origin)

    counted = set(map(_unmoved, dag.outputs))
    more = [node for node in dag.nodes if node in operands and node not in counted]
    openings = {}
    for node in places:
        if node in gates and node in kept:
            openings[node] = Opening("gate", node.call, node.path)
        elif node in absorbed and (node in kept or cuts.inside[node]):
            openings.setdefault(cuts.group(node), cuts.opening(node))
    return Dag(
        [copies[node] for node in dag.inputs if node not in cuts.nodes],
        [copies[node] for node in (*dag.outputs, *more)],
        cuts=starts,
        opened=list(openings.values()),
        dtype=dag.dtype,
    )


class _Cuts:
    """Groups the cut ops. Two are one cut if no parameter and no other input lies between them."""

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
            elif alone and len(behind) < 2 and not _separates_cuts(node):
                self.inside[node] = next(iter(behind), None)
        members: dict[Node, list[Node]] = {}
        for node in filter(cuts.__contains__, nodes):
            members.setdefault(self.group(node), []).append(node)
        self._openings = {last: _named(group) for last, group in members.items()}

    def is_mask(self, node: Node) -> bool:
        """Whether a node follows from integer inputs alone."""
        return node in self.inside and self.inside[node] is None

    def opening(self, node: Node) -> Opening:
        """Describe the cut that a node lies inside."""
        return self._openings.get(self.group(self.inside[node] or node), Opening("other", "", ""))

    def group(self, cut: Node) -> Node:
        """Return the last of the cuts that are one with this."""
        path = []
        while cut in self._joined:
            path.append(cut)
            cut = self._joined[cut]
        self._joined.update(dict.fromkeys(path, cut))
        return cut


def _separates_cuts(node: Node) -> bool:
    """Whether a node is an input or a gate, or has parameters, and so is part of no cut."""
    own = isinstance(node.op, Input | Refused | Linear | Convolution)
    return own or any(constant.trainable for constant in node.op.constants)


def _unmoved(node: Node) -> Node:
    """Look through changes of shape, so that an operand counts once however it is read."""
    while isinstance(node.op, Reshape | Permute):
        node = node.inputs[0]
    return node


def _unscaled(node: Node) -> tuple[Node, float]:
    """Look through what belongs to attention: its fixed scale, and repeats of shared heads."""
    scale = 1.0
    while len((node := _unmoved(node)).inputs) == 1:
        op, (source,) = node.op, node.inputs
        if isinstance(op, Affine) and op.shift is None and not op.constants:
            scale *= cast(float, op.scales[0])
        elif not (
            isinstance(op, Stencil)
            and op.copies
            and set(op.taps.line) == set(range(source.shape[op.axis]))
        ):
            break
        node = source
    return node, scale


def _uncentred(node: Node) -> Node:
    """Look through ``x − mean(x)``, which belongs to the normalisation that reads it."""
    if getattr((node := _unmoved(node)).op, "scales", None) != (1, -1) or node.op.uses_constant:
        return node
    x, mean = map(_unmoved, node.inputs)
    while isinstance(mean.op, Stencil) and mean is not x and mean.op.taps.outputs == 1:
        mean = _unmoved(mean.inputs[0])
    return x if mean is x else node


def _scores(dag: Dag) -> set[Node]:
    """Return the nodes that reach a softmax entry by entry."""
    found: set[Node] = set()
    for node in reversed(dag.nodes):
        passes = node in found and isinstance(node.op, Affine | Reshape | Permute)
        if passes or isinstance(node.op, Softmax):
            found.update(node.inputs)
    return found


def _unmasked(op: Affine, inputs: list[Node | None]) -> Affine:
    """Leave an attention mask to the softmax, of which it is a part, and give it no mass.

    It is either a very low bias, or an input that follows from integers, given here as None.
    """
    shift, scales = op.shift, tuple(s for s, x in zip(op.scales, inputs, strict=True) if x)
    if isinstance(shift, Constant) and (shift.example <= _MASKED).any():
        shift = Constant.derived(lambda t: torch.where(t <= _MASKED, 0, t), shift)
    return Affine(scales, shift)


def _named(members: list[Node]) -> Opening:
    """Name a cut by what its ops do together: attention, say, rather than a product."""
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


class _Gated(NamedTuple):
    """``operand · g``, where ``abs(g) ≤ bound`` whatever the activations' ``arguments`` are."""

    operand: Node
    bound: float
    arguments: list[Node]


def _gated(node: Node) -> _Gated | None:
    """Return the parts of an entrywise product in which exactly one side is a gate."""
    if not is_step("product", node) or len(node.inputs) != 2:
        return None
    a, b = node.inputs
    found = [gate for gate in (_as_gate(a, b), _as_gate(b, a)) if gate]
    return found[0] if len(found) == 1 else None


def _as_gate(operand: Node, gate: Node) -> _Gated | None:
    """Carry the range of bounded activations through movements and fixed numbers."""
    steps = ancestry([gate], stop=lambda node: not _is_fixed_map(node))
    sources = [
        n
        for n in dict.fromkeys([gate, *(n for s in steps for n in s.inputs)])
        if not _is_fixed_map(n)
    ]
    ranges: dict[Node, Any] = {source: _range(source) for source in sources}
    if not sources or None in ranges.values():
        return None
    for step in steps:
        ranges[step] = _mapped(step, [ranges[source] for source in step.inputs])
    bound = float(max(map(abs, ranges[gate])))
    # ReLU6 is an ordinary activation. Brought down to 1, it is a hard sigmoid spelled out.
    if not bound <= 1 + 1e-6 and any(is_step("clamp", source) for source in sources):
        return None
    return _Gated(operand, bound, [source.inputs[0] for source in sources])


def _is_fixed_map(node: Node) -> bool:
    if isinstance(node.op, Stencil):
        return bool(np.all(node.op.weights >= 0))
    return not node.op.constants and (node.op.copies or isinstance(node.op, Affine))


def _range(node: Node) -> tuple[float, float] | None:
    op: Any = node.op
    if isinstance(op, Softmax):
        return None if op.log else (0, 1)
    if is_step("clamp", node):
        return op.arguments if None not in op.arguments else None
    return next((ends for name, ends in _RANGES.items() if is_step(name, node)), None)


def _mapped(node: Node, ranges: list[tuple[float, float]]) -> tuple[float, float]:
    op: Any = node.op
    if isinstance(node.op, Affine):
        low = high = op.shift or 0.0
        for scale, ends in zip(op.scales, ranges, strict=True):
            low, high = (
                low + min(scale * end for end in ends),
                high + max(scale * end for end in ends),
            )
        return low, high
    if isinstance(op, Stencil):
        sums = op.compute(node, [torch.ones(1, *node.inputs[0].shape, dtype=torch.float64)], {})
        corners = [float(total) * end for total in sums.aminmax() for end in ranges[0]]
        return min(corners), max(corners)
    return min(low for low, _ in ranges), max(high for _, high in ranges)
