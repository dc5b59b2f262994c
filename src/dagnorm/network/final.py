"""A model's final softmax or sigmoid, which turns its logits into probabilities.

A softmax has no path norm, so norms are those of the logits. Bounds are about the model's own
outputs, and include it.

With K classes, the bounds follow from the derivative of output i by logit j:

- For a softmax it is ``p_i (δ_ij − p_j)``. The outputs change by at most half as much as the
  logits, in ℓ1 and in ℓ2. One output changes by at most ``Σ abs(Δz) / 4``, and is at most 1.
- For a log-softmax it is ``δ_ij − p_j``. The factors are K − 1 in ℓ1 and √K in ℓ2. One output
  changes by at most ``Σ abs(Δz)``, and its size is at most ``log K + Σ abs(z)``.
"""

import math

import numpy as np

from dagnorm._common.errors import UnsupportedModelError
from dagnorm.network.constants import ancestry
from dagnorm.network.dag import Dag
from dagnorm.network.ops import Affine, Concatenate, Node, Permute, Reshape, Softmax, Stencil
from dagnorm.network.windows import sliding

_MOVES = Reshape | Permute | Concatenate
_NAMES = "softmax", "log_softmax", "sigmoid", "log_sigmoid"
_ROUNDED_ONE = 1 + 2**-17  # rounded probabilities can add up to slightly more than 1
_SOFTMAX_SLOPE = 0.5  # of all the probabilities together, in ℓ1 and in ℓ2
_PROBABILITY_SLOPE = 0.25  # of one probability, in any one logit


def final_softmaxes(dag: Dag) -> list[Node]:
    """Return the softmaxes whose results are only rearranged on their way to the outputs."""
    softmaxes = [node for node in dag.nodes if isinstance(node.op, Softmax)]
    if not softmaxes:
        return []
    last = _last_ops(dag)
    return [node for node in softmaxes if node in last]


def final_activation(dag: Dag) -> str | None:
    """Name the softmax or sigmoid, or its logarithm, if all the outputs come from one kind."""
    first, *others = {_activation_name(node) for node in _last_ops(dag.whole, shared=True)}
    return first if first in _NAMES and not others else None


def without_softmax(dag: Dag) -> Dag:
    """Return the DAG whose norm is taken. Its ``whole`` still computes the model."""
    return _bypass(dag, final_softmaxes(dag), dag.whole)


def logits(dag: Dag) -> Dag:
    """Return the network of the model without its final softmaxes and sigmoids."""

    def strip(part: Dag, whole: Dag | None) -> Dag:
        ends = [
            node for node in _last_ops(part) if node.origin in origins and _activation_name(node)
        ]
        return _bypass(part, ends, whole)

    if "logits" not in dag.cache:
        origins = {node.origin for node in _last_ops(dag.whole) if _activation_name(node) in _NAMES}
        whole = strip(dag.whole, None)
        if dag.whole.run_model and not whole.run_model:
            raise UnsupportedModelError(
                "This model branches on its integer inputs, so its logits cannot be computed apart "
                "from it. Capture the model without its final activation."
            )
        dag.cache["logits"] = strip(dag, whole) if dag.opened else whole
    return dag.cache["logits"]


def softmax_slope(dag: Dag, norm: int) -> float:
    """Return the most by which final softmaxes multiply a change of the logits, in ℓ1 or ℓ2."""
    final = final_softmaxes(dag.whole)
    if not final:
        return 1.0
    slopes = [_slope(node, norm) for node in final]
    if set(_last_ops(dag.whole, shared=True)) - set(final):  # some outputs pass no softmax
        slopes.append(1.0)
    return max(slopes)


def linearise_softmax(dag: Dag, *, change: bool, each: bool) -> Dag:
    """Return a DAG whose masses bound the model's outputs, or with ``change`` how they change.

    Each final softmax is replaced by a linear op. With ``each`` the bound holds for every output,
    and otherwise only for their sum, for which it is tighter.
    """

    def linear(node: Node) -> Node:
        assert isinstance(node.op, Softmax)
        (source,), axis = node.inputs, node.op.axis
        classes = node.shape[axis]
        if not (change or node.op.log):  # probabilities are at most 1, whatever the logits
            size = 1.0 if each else _ROUNDED_ONE / classes
            return Node(Affine((), size), (), node.shape, node.origin)
        scale = _slope(node, 1)
        if each:  # an output depends on all the logits along the axis
            total = Stencil(axis, sliding(classes, 1, classes, 1, 0, 1), np.ones((1, 1)))
            source = Node(total, (source,), (*node.shape[:axis], 1, *node.shape[axis + 1 :]))
            scale = 1.0 if node.op.log else _PROBABILITY_SLOPE
        return Node(
            Affine((scale,), _ROUNDED_ONE * math.log(classes)), (source,), node.shape, node.origin
        )

    final = final_softmaxes(dag.whole)
    return dag.whole.replacing({node: linear(node) for node in final}) if final else dag


def _slope(node: Node, norm: int) -> float:
    assert isinstance(node.op, Softmax)
    classes = node.shape[node.op.axis]
    if not node.op.log:
        return _SOFTMAX_SLOPE
    return classes - 1.0 if norm == 1 else math.sqrt(classes)


def _activation_name(node: Node) -> str:
    return str(getattr(node.op, "name", "")).removesuffix("_forward")


def _last_ops(dag: Dag, *, shared: bool = False) -> list[Node]:
    """Return the nodes that become outputs by being rearranged.

    Unless ``shared``, leave out those that the model also goes on computing with.
    """
    moves = ancestry(dag.outputs, stop=lambda node: not isinstance(node.op, _MOVES))
    ends = dict.fromkeys([*dag.outputs, *(source for node in moves for source in node.inputs)])
    last = [node for node in ends if not isinstance(node.op, _MOVES)]
    if shared:
        return last
    computing = (node for node in dag.nodes if not isinstance(node.op, _MOVES))
    computed_with = set(ancestry(source for node in computing for source in node.inputs))
    return [node for node in last if node not in computed_with]


def _bypass(dag: Dag, nodes: list[Node], whole: Dag | None) -> Dag:
    """Return the DAG in which some nodes pass their input on unchanged."""
    if not nodes and whole in (None, dag.whole):
        return dag
    copies = {node: Node(Reshape(), node.inputs, node.shape, node.origin) for node in nodes}
    return dag.replacing(copies, whole)
