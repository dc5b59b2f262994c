"""Bounds on how fast the outputs move with the inputs. docs/lipschitz.md has the proofs."""

import math
from typing import Any, Literal

from dagnorm.errors import DagnormError
from dagnorm.magnitude import upper_bound
from dagnorm.measure.changes import neuron_changes
from dagnorm.measure.norms import swept
from dagnorm.measure.subject import Measurable, Per, Subject, measurable
from dagnorm.network.rule import Rule


def lipschitz_bound(
    subject: Subject,
    example: Any = None,
    *,
    per: Per = None,
    tight: bool = False,
    norm: Literal["inf", 2] = "inf",
) -> Any:
    """Return an L with ``‖f(x) − f(x′)‖₁ ≤ L ‖x − x′‖∞`` for all inputs, as a `Magnitude`.

    By default L is the path mass, which has parts that add up: ``per="input"`` returns the ``m_j``
    of ``‖f(x) − f(x′)‖₁ ≤ Σ m_j abs(x_j − x′_j)``, and ``per="output"`` a constant for each output.

    ``tight=True`` returns the least of several bounds, with the layers' singular values among
    them. ``norm=2`` does the same for ``‖f(x) − f(x′)‖₂ ≤ L ‖x − x′‖₂``, and is always tight.
    """
    if norm not in ("inf", math.inf, 2):
        raise DagnormError(f'norm must be "inf" or 2, not {norm!r}.')
    if not tight and norm != 2:
        return swept(subject, example, Rule("lipschitz"), False, None, per)
    if per is not None:
        raise DagnormError(
            "Only the default bound has parts that add up. Leave out per, or tight and norm."
        )
    network = measurable(subject, example)
    network.refuse_unbounded("A Lipschitz bound")
    return upper_bound(_tight(network, norm) * network.softmax_slope(2 if norm == 2 else 1))


def _tight(network: Measurable, norm: Literal["inf", 2]) -> Any:
    """Return the least of several bounds on the logits."""
    changes = neuron_changes(network, euclidean=norm == 2)
    each, length = changes.outputs()
    if norm != 2:
        return min(each.sum(), length * math.sqrt(len(each)))
    # The heaviest input has at least the mean mass, which often spares the sweep that finds it.
    if (each.largest() * each.sum() / changes.inputs) ** 0.5 > length:
        return length
    return min(length, (each.largest() * network.mass(Rule("lipschitz"), "input").largest()) ** 0.5)
