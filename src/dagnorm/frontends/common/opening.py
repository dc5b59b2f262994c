"""Opening a model at the ops that have no path norm, which leaves the ReLU network inside it.

A product with a bounded gate passes its other operand on. Any other such op is *cut*: its operands
become outputs, and its result an input. docs/opening.md states the rules. They are written so that
a fused op and its spelled-out form, as an exporter writes it, give the same network.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np
import torch

from dagnorm._common.errors import DagnormError, notify
from dagnorm.frontends.common import moves, refusal
from dagnorm.frontends.common.rerun import Rerun, computable
from dagnorm.frontends.common.spelled import fixed_numbers, is_step
from dagnorm.network.constants import Constant, ancestry, constants_in
from dagnorm.network.dag import Dag, IntegerInput, Opening
from dagnorm.network.final import final_softmaxes, without_softmax
from dagnorm.network.ops import (
    Activation,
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
_UNIT_BOUND = 1 + 1e-6  # 1, but for the rounding of a factor such as 1/6
_Range = tuple[float, float]
_GATE_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}


def wants_opening(unsupported: object) -> bool:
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
        if scale is not None:
            scale = moves.rearranged(scale, lambda tensor: tensor.view(shape))
        if shift is not None:
            shift = moves.rearranged(shift, lambda tensor: tensor.view(shape))
    if scale is None and shift is None:
        return cut
    return Node(Affine((scale or 1.0,), shift), (cut,), cut.shape)


def opened_or_refused(
    dag: Dag, also: Iterable[Node], reruns: Mapping[Node, Rerun], *, opens: bool
) -> Dag:
    """Refuse the ops that have no path norm, or if it ``opens``, open the network there.

    The nodes in ``also`` are refused in any case. A DAG that needs no opening is returned as it is.
    """
    final = final_softmaxes(dag)
    refused = [node for node in dag.nodes if isinstance(node.op, Refused) and node not in final]
    obstacles = [node for node in refused if not (opens and refusal.can_be_cut(node))]
    refusal.refuse([*obstacles, *also])
    if not refused and not any(isinstance(node.op, IntegerInput) for node in dag.inputs):
        return dag
    opened = _Opener(_with_biases_unmasked(dag, reruns)).opened_dag()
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


class _Opener:
    """Opens a DAG in two passes: backward to find what stays, and then forward to copy that."""

    def __init__(self, dag: Dag) -> None:
        self.dag = dag
        self.scores = _scores(dag)
        final = final_softmaxes(dag)
        self.places = [
            node
            for node in dag.nodes
            if isinstance(node.op, Refused | IntegerInput) and node not in final
        ]
        self.gates = {node: gate for node in self.places if (gate := _match_gated_product(node))}
        self.cuts = _Cuts(dag.nodes, set(self.places) - self.gates.keys())

        self.kept = {*dag.outputs, *(set(dag.inputs) - self.cuts.nodes)}
        """The nodes that the opened network has a copy of."""
        self.absorbed: set[Node] = set()
        """The nodes inside a cut whose result is used."""
        self.new_outputs: set[Node] = set()
        """The operands of those cuts, and the arguments of the gates."""
        self.score_scales: dict[Node, float] = {}
        """For a product that gives attention scores, the fixed factor taken from its operands."""
        for node in reversed(dag.nodes):
            self._visit(node)

    def opened_dag(self) -> Dag:
        dag = self.dag
        copies: dict[Node, Node] = {}
        cut_results = []
        for node in dag.nodes:
            if node not in self.kept:
                continue
            if node in self.cuts.nodes:
                copy = Node(Input(), (), node.shape, node.origin)
                cut_results.append(copy)
                if (scale := self.score_scales.get(node, 1.0)) != 1:
                    copy = Node(Affine((scale,)), (copy,), node.shape, node.origin)
                copies[node] = copy
            else:
                copies[node] = self._copy(node, copies)

        added = self.new_outputs - set(map(_unmoved, dag.outputs))
        outputs = [*dag.outputs, *(node for node in dag.nodes if node in added)]
        return Dag(
            [copies[node] for node in dag.inputs if node not in self.cuts.nodes],
            [copies[node] for node in outputs],
            cuts=cut_results,
            opened=self._openings(),
            dtype=dag.dtype,
        )

    def _visit(self, node: Node) -> None:
        """Mark what a node needs. All the nodes that read it have been visited already."""
        is_kept = node in self.kept
        outputs: list[Node] = []
        if node in self.absorbed or (is_kept and node in self.cuts.nodes):
            outputs = self._absorb(node)
        if is_kept and node in self.gates:
            self.kept.add(self.gates[node].operand)
            outputs = self.gates[node].arguments
        elif is_kept and node not in self.cuts.nodes:
            self.kept.update(x for x in node.inputs if not self._is_mask_of(node, x))
        self.new_outputs.update(map(_unmoved, outputs))
        self.kept.update(map(_unmoved, outputs))

    def _absorb(self, node: Node) -> list[Node]:
        """Make a node part of its cut, and return the operands that it reads from outside."""
        self.absorbed.add(node)
        self.absorbed.update(source for source in node.inputs if source in self.cuts.inside)
        operands = [source for source in node.inputs if source not in self.cuts.inside]
        kind = self.cuts.opening(node).kind
        if kind == "normalisation":
            return list(map(_uncentred, operands))
        if kind == "attention" or (kind == "product" and node in self.scores):
            unscaled = list(map(_unscaled, operands))
            if kind == "product":
                self.score_scales[node] = math.prod(factor for _, factor in unscaled)
            return [source for source, _ in unscaled]
        return operands

    def _is_mask_of(self, node: Node, source: Node) -> bool:
        """Whether a node adds an attention mask, the source, to the scores of a softmax."""
        return node in self.scores and self.cuts.is_mask(source)

    def _copy(self, node: Node, copies: Mapping[Node, Node]) -> Node:
        """Copy a node that is no cut, given the copies of the earlier ones."""
        if node in self.gates:
            gate = self.gates[node]
            operand = moves.with_rank(copies[gate.operand], len(node.shape))
            operand.origin = operand.origin or node.origin
            return Node(Affine((gate.bound,)), (operand,), node.shape, node.origin)
        op, inputs = node.op, [copies.get(source) for source in node.inputs]
        if node in self.scores and isinstance(op, Affine):
            inputs = [None if self.cuts.is_mask(x) else copies[x] for x in node.inputs]
            op = _unmasked(op, inputs)
        return Node(op, tuple(filter(None, inputs)), node.shape, node.origin)

    def _openings(self) -> list[Opening]:
        """List the gates and cuts that were used, in the order in which the model runs them."""
        openings = {}
        for node in self.places:
            if node in self.gates and node in self.kept:
                openings[node] = Opening("gate", node.call, node.path)
            elif node in self.absorbed and (node in self.kept or not self.cuts.is_mask(node)):
                openings.setdefault(self.cuts.group(node), self.cuts.opening(node))
        return list(openings.values())


class _Cuts:
    """Groups the cut ops. Two are one cut if no parameter and no other input lies between them."""

    def __init__(self, nodes: Sequence[Node], cuts: set[Node]) -> None:
        self.nodes = cuts
        self.inside: dict[Node, Node | None] = {}
        """For each node that follows from one cut alone, that cut. None marks what follows from
        integer inputs alone, such as an attention mask, which may join any cut."""
        self._joined: dict[Node, Node] = {}  # leads from a cut to a later one of its group
        first_results: dict[tuple[tuple[Node, ...], str, str], Node] = {}  # of each call
        for node in nodes:
            earlier_cuts = {self.group(cut) for x in node.inputs if (cut := self.inside.get(x))}
            all_inside = all(source in self.inside for source in node.inputs)
            if node not in cuts:
                if all_inside and len(earlier_cuts) < 2 and not _separates_cuts(node):
                    self.inside[node] = next(iter(earlier_cuts), None)
            elif all_inside and not earlier_cuts and _reason(node) != refusal.EMBEDDING:
                self.inside[node] = None
            else:
                self.inside[node] = node
                # The results of one call, such as an LSTM's outputs and states, are one cut too.
                sibling = first_results.setdefault((node.inputs, node.path, node.call), node)
                for other in {*earlier_cuts, self.group(sibling)} - {node}:
                    self._joined[other] = node
        members: dict[Node, list[Node]] = {}
        for node in filter(cuts.__contains__, nodes):
            members.setdefault(self.group(node), []).append(node)
        self._openings = {last: _describe_cut(group) for last, group in members.items()}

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
    while True:
        node = _unmoved(node)
        op = node.op
        if len(node.inputs) != 1:
            return node, scale
        if isinstance(op, Affine) and op.shift is None and not op.constants:
            scale *= cast(float, op.scales[0])
        elif not _repeats_input(node):
            return node, scale
        node = node.inputs[0]


def _repeats_input(node: Node) -> bool:
    """Whether a node holds each entry of its input at least once, and nothing else."""
    op = node.op
    if not (isinstance(op, Stencil) and op.copies):
        return False
    return set(op.taps.line) == set(range(node.inputs[0].shape[op.axis]))


def _uncentred(node: Node) -> Node:
    """Look through ``x − mean(x)``, which belongs to the normalisation that reads it."""
    node = _unmoved(node)
    op = node.op
    if not isinstance(op, Affine) or op.scales != (1, -1) or op.uses_constant:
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


def _describe_cut(members: list[Node]) -> Opening:
    """Name a cut by what its ops do together: attention, say, rather than a product."""
    first: dict[str, Node] = {}  # the first member that was refused for each reason
    for node in members:
        first.setdefault(_reason(node), node)

    attention = first.get(refusal.ATTENTION)
    if attention is None and refusal.PRODUCT in first:
        attention = first.get(refusal.INNER_SOFTMAX)
    normalisations = [
        *(node for node in members if _reason(node) == refusal.NORMALISATION),
        *(node for node in members if _reason(node).startswith(refusal.BATCH_STATISTICS)),
        *(node for node in members if "sqrt" in node.call.casefold()),
    ]
    if attention:
        return Opening("attention", attention.call, attention.path)
    if embedding := first.get(refusal.EMBEDDING):
        return Opening("embedding", embedding.call, embedding.path)
    if normalisations:
        return Opening("normalisation", normalisations[0].call, normalisations[0].path)
    if product := first.get(refusal.PRODUCT):
        return Opening("product", product.call, product.path)
    return Opening("other", members[0].call, members[0].path)


def _reason(node: Node) -> str:
    return node.op.reason if isinstance(node.op, Refused) else ""


class _Gated(NamedTuple):
    """``operand · g``, where ``abs(g) ≤ bound`` whatever the activations' ``arguments`` are."""

    operand: Node
    bound: float
    arguments: list[Node]


def _match_gated_product(node: Node) -> _Gated | None:
    """Return the parts of an entrywise product in which exactly one side is a gate."""
    if not is_step("product", node) or len(node.inputs) != 2:
        return None
    a, b = node.inputs
    found = [gate for gate in (_as_gate(a, b), _as_gate(b, a)) if gate]
    return found[0] if len(found) == 1 else None


def _as_gate(operand: Node, gate: Node) -> _Gated | None:
    """Carry the range of bounded activations through movements and fixed numbers."""
    steps = ancestry([gate], stop=lambda node: not _is_fixed_map(node))
    read = dict.fromkeys([gate, *(source for step in steps for source in step.inputs)])
    sources = [node for node in read if not _is_fixed_map(node)]
    ranges = {source: ends for source in sources if (ends := _activation_range(source))}
    if not sources or len(ranges) < len(sources):
        return None
    for step in steps:
        ranges[step] = _range_after(step, [ranges[source] for source in step.inputs])
    bound = float(max(map(abs, ranges[gate])))
    # ReLU6 is an ordinary activation. Scaled down to 1, it is a hard sigmoid spelled out.
    if not bound <= _UNIT_BOUND and any(is_step("clamp", source) for source in sources):
        return None
    return _Gated(operand, bound, [source.inputs[0] for source in sources])


def _is_fixed_map(node: Node) -> bool:
    """Whether a node is a movement, an average or a sum with fixed numbers."""
    if isinstance(node.op, Stencil):
        return bool(np.all(node.op.weights >= 0))
    return not node.op.constants and (node.op.copies or isinstance(node.op, Affine))


def _activation_range(node: Node) -> _Range | None:
    """Return the least and the greatest value of a bounded activation or a softmax."""
    op = node.op
    if isinstance(op, Softmax):
        return None if op.log else (0, 1)
    if isinstance(op, Activation) and is_step("clamp", node):
        low, high = op.arguments
        return None if low is None or high is None else (low, high)
    return next((ends for name, ends in _GATE_RANGES.items() if is_step(name, node)), None)


def _range_after(node: Node, ranges: list[_Range]) -> _Range:
    """Return the range of a node that passes `_is_fixed_map`, given the range of each input."""
    op = node.op
    if isinstance(op, Affine):
        scales, shift = fixed_numbers(op)
        low = high = shift
        for scale, ends in zip(scales, ranges, strict=True):
            low += min(scale * end for end in ends)
            high += max(scale * end for end in ends)
        return low, high
    if isinstance(op, Stencil):
        sums = op.compute(node, [torch.ones(1, *node.inputs[0].shape, dtype=torch.float64)], {})
        corners = [float(total) * end for total in sums.aminmax() for end in ranges[0]]
        return min(corners), max(corners)
    return min(low for low, _ in ranges), max(high for _, high in ranges)
