"""Operations without a path norm: why each is refused, and the one message that lists them all."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dagnorm.errors import UnsupportedModelError, notify
from dagnorm.network.constants import Values, ancestry
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Concatenate, Edges, Node, Op, Permute, Reshape
from dagnorm.network.position_classes import Indices
from dagnorm.network.symbol import Symbol
from dagnorm.wording import argument

PRODUCT = "a product of two input-dependent values, as in gating or attention, has no path norm"
ATTENTION = "attention multiplies values that both depend on the input, which has no path norm"
NORMALISATION = "it divides by a statistic of the input, which has no path norm"
BATCH_STATISTICS = (
    "batch norm without running statistics divides by a statistic of the batch; "
    "build it with track_running_stats=True and let it follow eval mode"
)
KERNEL = "the kernel or the bias of a convolution depends on the input"
DIVISION = "a division by a value that depends on the input has no path norm"
RANDOM = "it draws random numbers even in eval mode; make it follow self.training"
STEEP = "its slope is unbounded, so it has no path norm"
NOT_FLOAT = "its result is not a float, so it is not continuous and has no path norm"
JUMP = "it is not continuous, so it has no path norm"
INNER_SOFTMAX = "a softmax is stripped only at the very end; inside a model it has no path norm"
ESCAPE = (
    "a value that depends on the input leaves for Python or NumPy, where a branch on it cannot "
    "be followed; keep it in tensors"
)
EMBEDDING = "a lookup by an integer input has no path norm; measure the layers after it"
UNKNOWN = "there is no rule for it; if it is an activation, see dagnorm.register_activation"
OPENING = "to open the model there, and measure the ReLU network inside it"

_BY_WORD = {
    ATTENTION: ("attention", "transformer"),
    NORMALISATION: ("norm", "var", "std", "lrn"),
    PRODUCT: ("glu", "lstm", "gru", "pow", "prod", "trilinear"),
    "a recurrent layer is not feed-forward": ("rnn",),
    EMBEDDING: ("embedding",),
    JUMP: ("hardshrink", "sign", "round", "floor", "ceil", "argmax", "argmin", "topk", "sort"),
}


def reason_for(call: str) -> str:
    """Return why an op that has no rule is refused, as far as its name tells."""
    name = call.casefold()
    found = (reason for reason, words in _BY_WORD.items() if any(word in name for word in words))
    return next(found, UNKNOWN)


@dataclass(frozen=True, eq=False)
class Refused(Op):
    """A stand-in that lets a front end read on. It counts only if an output depends on it."""

    reason: str

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        raise UnsupportedModelError(
            f"This network was opened at {node.call} in {node.path}, which it cannot evaluate. "
            "Run the model itself."
        )

    def carry(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        raise UnsupportedModelError(self.reason)

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        raise UnsupportedModelError(self.reason)


@dataclass(frozen=True, eq=False)
class Softmax(Refused):
    """A softmax or log-softmax. It computes, so that a capture can be checked before the strip."""

    axis: int
    log: bool

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        return (torch.log_softmax if self.log else torch.softmax)(inputs[0], self.axis + 1)


def other_softmax(x: Node, *, log: bool) -> Node:
    """Return the logarithm of a softmax, or the exponential of a log-softmax."""
    if not isinstance(x.op, Softmax) or x.op.log == log:
        raise UnsupportedModelError(STEEP)
    return Node(Softmax(x.op.reason, x.op.axis, log), x.inputs, x.shape)


def refuse_unsupported(dag: Dag, also: Iterable[Node] = ()) -> None:
    """Raise one error that lists every refused op behind an output, and those in ``also``."""
    final = final_softmaxes(dag)
    refuse([n for n in (*dag.nodes, *also) if isinstance(n.op, Refused) and n not in final])


def refuse(nodes: Sequence[Node]) -> None:
    """Raise one error that lists some refused nodes, if there are any."""
    places: dict[str, dict[str, dict[str, None]]] = {}
    for node in nodes:
        assert isinstance(node.op, Refused)
        paths = places.setdefault(node.op.reason, {}).setdefault(node.call, {})
        paths[node.path or "the model's own forward"] = None
    if not places:
        return
    lines = ["This model cannot be measured."]
    for reason, calls in places.items():
        lines.append(f"- {reason[0].upper()}{reason[1:]}:")
        for call, paths in calls.items():
            lines += textwrap.wrap(
                f"{call} in {', '.join(paths)}",
                100,
                initial_indent="    ",
                subsequent_indent="      ",
                break_long_words=False,
                break_on_hyphens=False,
            )
    lines.append("Replace these, or measure a part of the model that does without them.")
    if all(map(can_be_cut, nodes)):
        lines.append(f"Or pass {argument('unsupported', 'open')} {OPENING}.")
    raise UnsupportedModelError("\n".join(lines))


def can_be_cut(node: Node) -> bool:
    """Whether a refused node is a function of operands that are known."""
    assert isinstance(node.op, Refused)
    return bool(node.inputs) and node.op.reason not in (ESCAPE, RANDOM)


def strip_softmax(dag: Dag) -> None:
    """Let each final softmax pass its logits through, and say so."""
    final = [*final_softmaxes(dag), *final_softmaxes(dag.whole)]
    for node in final:
        node.op = Reshape()
    if final:
        notify("The model ends in a softmax, which was stripped: the logits were measured.")


def final_softmaxes(dag: Dag) -> list[Node]:
    ends = Reshape | Permute | Concatenate
    inner = set(
        ancestry(n for node in dag.nodes if not isinstance(node.op, ends) for n in node.inputs)
    )
    return [node for node in dag.nodes if isinstance(node.op, Softmax) and node not in inner]
