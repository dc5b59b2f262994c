"""Operations without a path norm: why each is refused, and the one message that lists them all."""

import textwrap
from collections.abc import Sequence

from dagnorm._common.errors import UnsupportedModelError
from dagnorm._common.wording import argument
from dagnorm.network.ops import Node, Refused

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

_MESSAGE_WIDTH = 100
# Each reason, and the words that suggest it in an op's name. The first match counts.
_BY_WORD = {
    ATTENTION: ("attention", "transformer"),
    NORMALISATION: ("norm", "var", "std", "lrn"),
    PRODUCT: ("glu", "lstm", "gru", "pow", "prod", "trilinear"),
    "a recurrent layer is not feed-forward": ("rnn",),
    EMBEDDING: ("embedding",),
    STEEP: ("sqrt",),
    JUMP: ("hardshrink", "sign", "round", "floor", "ceil", "argmax", "argmin", "topk", "sort"),
}


def reason_for(call: str) -> str:
    """Return why an op that has no rule is refused, as far as its name tells."""
    name = call.casefold()
    for reason, words in _BY_WORD.items():
        if any(word in name for word in words):
            return reason
    return UNKNOWN


def refuse(nodes: Sequence[Node]) -> None:
    """Raise one error that lists some refused nodes, if there are any."""
    # For each reason and op, the paths where it runs. The innermost dict is an ordered set.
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
                _MESSAGE_WIDTH,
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
