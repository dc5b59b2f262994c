"""Bounds on how fast the outputs move with the inputs, proved in docs/background/methods.md."""

import math
from typing import Any, Literal

from dagnorm._common.errors import DagnormError, import_extra
from dagnorm._common.magnitude import Magnitude, upper_bound
from dagnorm.measure.norms import check_per
from dagnorm.measure.results import Per
from dagnorm.measure.subject import Measurable, MeasurableGraph, Subject, measurable
from dagnorm.network.collector import collector_paused
from dagnorm.network.rule import Rule

Norm = Literal["inf", 2]

_MOST_NODES = 2**13  # ellipsoids are not tried on a larger graph


def lipschitz_bound(
    subject: Subject,
    example: Any = None,
    *,
    per: Per = None,
    tight: bool = False,
    norm: Norm = "inf",
) -> Any:
    """Return an L with ``‖f(x) − f(x′)‖₁ ≤ L ‖x − x′‖∞`` for all inputs, as a `Magnitude`.

    By default L is the path mass, which has parts that add up: ``per="input"`` returns the ``m_j``
    of ``‖f(x) − f(x′)‖₁ ≤ Σ m_j abs(x_j − x′_j)``, and ``per="output"`` a constant for each output.

    ``tight=True`` returns the least of several bounds, from singular values and from a sweep of
    ellipsoids. ``norm=2`` does the same for ``‖f(x) − f(x′)‖₂ ≤ L ‖x − x′‖₂``. It is always tight.
    """
    euclidean = is_euclidean(norm)
    if not tight and not euclidean:
        check_per(per)
        with collector_paused():
            return measurable(subject, example).bound(Rule("lipschitz"), per)
    if per is not None:
        raise DagnormError(
            "Only the default bound has parts that add up. Leave out per, or tight and norm."
        )
    import_extra("torch", extra="torch", feature="The tight Lipschitz bound")
    measured = measurable(subject, example)
    measured.refuse_unbounded("A Lipschitz bound")
    least = min(_by_layers(measured, euclidean), _by_ellipsoids(measured, euclidean))
    return upper_bound(Magnitude(least) * measured.softmax_slope(2 if euclidean else 1))


def is_euclidean(norm: Norm) -> bool:
    if norm not in ("inf", math.inf, 2):
        raise DagnormError(f'norm must be "inf" or 2, not {norm!r}.')
    return norm == 2


def _by_ellipsoids(measured: Measurable, euclidean: bool) -> float:
    """Bound the logits' slope, or return infinity if the layers are too large."""
    from dagnorm.measure.ellipsoids import WIDEST, ellipsoid_bound
    from dagnorm.network.flat.from_dag import dag_program
    from dagnorm.network.flat.from_graph import graph_program

    if isinstance(measured, MeasurableGraph):
        if len(measured.network.nodes) <= _MOST_NODES:
            return ellipsoid_bound(graph_program(measured.network), euclidean=euclidean)
    elif all(node.size <= WIDEST for node in measured.dag.nodes):
        return ellipsoid_bound(dag_program(measured.dag), euclidean=euclidean)
    return math.inf


def _by_layers(measured: Measurable, euclidean: bool) -> float:
    """Bound the logits' slope by path masses and the layers' singular values."""
    from dagnorm.measure.changes import neuron_changes

    changes = neuron_changes(measured, euclidean=euclidean)
    each, length = changes.outputs()
    if not euclidean:
        return min(each.sum(), length * math.sqrt(len(each)))
    # Schur's test gives √(heaviest output · heaviest input). The heaviest input has at least the
    # mean mass. If even that is no better than the length, skip the sweep that finds it.
    if (each.largest() * each.sum() / changes.inputs) ** 0.5 > length:
        return length
    heaviest_input = measured.mass(Rule("lipschitz"), "input").largest()
    return min(length, (each.largest() * heaviest_input) ** 0.5)
