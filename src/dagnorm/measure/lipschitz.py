"""Bounds on how fast the outputs move with the inputs."""

from typing import Any

from dagnorm.measure.norms import Per, swept
from dagnorm.measure.subject import Subject
from dagnorm.network.rule import Rule


def lipschitz_bound(subject: Subject, example: Any = None, *, per: Per = None) -> Any:
    """Return an L with ``‖f(x) − f(x′)‖₁ ≤ L ‖x − x′‖∞`` for all inputs, as a `Magnitude`.

    ``per="input"`` returns the ``m_j`` of ``‖f(x) − f(x′)‖₁ ≤ Σ m_j abs(x_j − x′_j)``, and
    ``per="output"`` a constant for each output. Either sums to L.
    """
    return swept(subject, example, Rule("lipschitz"), False, None, per)
